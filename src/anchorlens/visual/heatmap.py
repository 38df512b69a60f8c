"""A matrix as colours, where a missing cell is grey and never the colour of 0."""

from typing import Literal

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from anchorlens.visual.canvas import font_size
from anchorlens.visual.lettering import literal


def draw_heatmap(
    axes: Axes,
    values: Float[np.ndarray, "row column"],
    *,
    colours: str,
    limits: tuple[float, float],
    origin: Literal["lower", "upper"] = "lower",
    scale_label: str | None = None,
) -> None:
    """Draw `values`, with a colour scale in the right margin if it has a label."""
    image = axes.imshow(
        values,
        cmap=colormaps[colours].with_extremes(bad="#bdbdbd"),
        vmin=limits[0],
        vmax=limits[1],
        origin=origin,
        aspect="auto",
        interpolation="none",
    )
    axes.grid(False)
    axes.spines[:].set_visible(True)
    if scale_label:
        scale = axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
        scale.set_label(scale_label, fontsize=font_size(), **literal())
        scale.ax.tick_params(labelsize=font_size("ytick.labelsize"))


def draw_signed(
    axes: Axes,
    values: Float[np.ndarray, "row column"],
    label: str,
    *,
    limit: float | None = None,
    origin: Literal["lower", "upper"] = "lower",
) -> None:
    """Changes: red for a fall, white for none and blue for a rise."""
    limit = limit or largest(values)
    draw_heatmap(axes, values, colours="RdBu", limits=(-limit, limit), origin=origin, scale_label=label)


def largest(values: np.ndarray) -> float:
    """The end of a colour scale: the largest magnitude, or 1 where all are 0."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def whole_ticks(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))

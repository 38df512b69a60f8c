"""Where a figure is drawn: the user's axes or size, and the sets whose colours it must keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

from anchorlens.core.errors import AnchorlensError

USUAL_FONT_SIZE = 10.5  # points
_COLUMN_FONT_SIZE = 8.0
_COLUMN_WIDTH = 4.5  # inches; up to this, a figure is for one column of a paper


@dataclass(frozen=True)
class Canvas:
    axes: tuple[Axes, ...] = ()
    width: float | None = None  # inches
    height: float | None = None
    sets: tuple[str, ...] = ()  # all those of the study, drawn or not, so that each keeps its colour

    @property
    def has_fixed_size(self) -> bool:
        """Whether the user has fixed the room, so that a note cannot add to it."""
        return bool(self.axes or self.width)

    def font_size(self, setting: Any = "axes.labelsize") -> float:
        """In points: the user's value of that Matplotlib setting, or else ours, which is smaller in a narrow figure."""
        if is_set_by_user(setting) or is_set_by_user("font.size"):
            return FontProperties(size=rcParams[setting]).get_size_in_points()
        width = width_in_inches(self.axes[0]) if self.axes else self.width
        size = _COLUMN_FONT_SIZE if width and width <= _COLUMN_WIDTH else USUAL_FONT_SIZE
        is_title_or_label = setting.startswith(("axes", "figure"))
        return size if is_title_or_label else size - 1


def users_canvas(ax: Any, figsize: Any) -> Canvas:
    """The canvas that a public plot's `ax` and `figsize` ask for."""
    if ax is not None:
        all_axes = tuple(np.ravel(np.array(ax, dtype=object)))
        if not all_axes or not all(isinstance(axes, Axes) for axes in all_axes):
            raise AnchorlensError(f"ax must be Matplotlib axes, or a list of them, not {ax!r}.")
        if figsize is not None:
            raise AnchorlensError("Give ax or figsize, not both: your axes have their size already.")
        return Canvas(all_axes)
    if figsize is not None:
        width, height = _checked_size(figsize)
        return Canvas(width=width, height=height)
    if is_set_by_user("figure.figsize"):
        return Canvas(width=rcParams["figure.figsize"][0])
    return Canvas()


def is_set_by_user(setting: Any) -> bool:
    """Whether the user has changed one of Matplotlib's settings. Our own style applies only to the others."""
    return bool(rcParams[setting] != rcParamsDefault[setting])


def width_in_inches(axes: Axes) -> float:
    return axes.bbox.width / axes.figure.dpi


def _checked_size(figsize: Any) -> tuple[float, float | None]:
    size: list[Any] = list(figsize) if isinstance(figsize, Sequence | np.ndarray) else [figsize, None]
    if len(size) == 2:
        width, height = size
        if _is_length(width) and (height is None or _is_length(height)):
            return width, height
    raise AnchorlensError(f"figsize must be (width, height) in inches, or a width alone, not {figsize!r}.")


def _is_length(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < inf

"""A colour for each data set, which it keeps in all the figures of a study."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.colors import to_hex, to_rgba_array

from anchorlens.visual.canvas import is_set_by_user
from anchorlens.visual.chart import Chart

# Okabe and Ito's colour-blind safe palette without its pale yellow, then three of Paul Tol's muted colours.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777"),
    *("#882255", "#999933", "#332288"),
)
GREY = "#7a7a7a"
SHADE = "#E69F00"
SHADE_OPACITY = 0.25
_BRIGHTNESS = (0.3, 0.59, 0.11)  # of red, green and blue


def colours_of(chart: Chart, study_sets: Iterable[str]) -> dict[str, str]:
    """The colour of everything that the chart names. A set's depends on its place among all the sets, by name."""
    named = {series.dataset for panel in chart.panels for series in panel.series}
    named |= {key.dataset for block in chart.legend.blocks for key in block if key.dataset is not None}
    names = {*study_sets, *chart.sets} | (named - chart.colours.keys())
    palette = _palette(len(names))
    set_colours = {name: to_hex(palette[rank]) for rank, name in enumerate(sorted(names))}
    return set_colours | dict(chart.colours)


def _palette(n_sets: int) -> Sequence[Any]:
    """The first that has enough colours: the user's, or ours with as many more as are needed."""
    if is_set_by_user("axes.prop_cycle"):
        users_colours = rcParams["axes.prop_cycle"].by_key().get("color", [])
        if len(users_colours) >= n_sets:
            return users_colours
    if len(PALETTE) >= n_sets:
        return PALETTE
    return _extended_palette(n_sets)


def _extended_palette(n_colours: int) -> list[str]:
    """Each further colour is the one that lies furthest from all before it, so that no run of them looks alike."""
    candidates = np.array(list(product(np.linspace(0.1, 0.85, 8), repeat=3)))
    brightness = candidates @ _BRIGHTNESS
    candidates = candidates[
        (brightness > 0.2) & (brightness < 0.65)
    ]  # visible on a white page and on a dark one
    colours = to_rgba_array(PALETTE)[:, :3]
    while len(colours) < n_colours:
        distances = np.linalg.norm(candidates[:, None] - colours, axis=-1).min(axis=1)
        colours = np.vstack([colours, candidates[distances.argmax()]])
    return [to_hex(colour) for colour in colours]

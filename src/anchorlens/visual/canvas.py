"""Where a figure is drawn: the user's axes or size, and the sets whose colours it must keep."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import rcParams, rcParamsDefault
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

from anchorlens.core.errors import AnchorlensError

_COLUMN_WIDTH = 4.5  # inches; up to this, a figure is for one column of a paper
_COLUMN_FONT = 8.0


@dataclass(frozen=True)
class Canvas:
    axes: tuple[Axes, ...] = ()
    width: float | None = None
    height: float | None = None
    sets: tuple[str, ...] = ()  # all those of the study, drawn or not, so that each keeps its colour

    @property
    def is_authors(self) -> bool:
        """Whether the user has fixed the room, so that a note cannot add to it."""
        return bool(self.axes or self.width)


_CURRENT: ContextVar[Canvas | None] = ContextVar("canvas", default=None)


def current() -> Canvas:
    return _CURRENT.get() or Canvas()


@contextmanager
def drawing_on(canvas: Canvas) -> Iterator[None]:
    """Every panel, colour and note made inside follows `canvas`."""
    token = _CURRENT.set(canvas)
    try:
        yield
    finally:
        _CURRENT.reset(token)


def users_canvas(ax: Any, figsize: Any) -> Canvas:
    if ax is not None:
        axes = tuple(np.ravel(np.array(ax, dtype=object)))
        if not axes or not all(isinstance(one, Axes) for one in axes):
            raise AnchorlensError(f"ax must be Matplotlib axes, or a list of them, not {ax!r}.")
        if figsize is not None:
            raise AnchorlensError("Give ax or figsize, not both: your axes have their size already.")
        return Canvas(axes)
    if figsize is None:
        return Canvas(width=rcParams["figure.figsize"][0] if is_users("figure.figsize") else None)
    size = list(figsize) if isinstance(figsize, Sequence | np.ndarray) else [figsize, None]
    given = size[:1] if size[1:] == [None] else size
    if len(size) != 2 or not all(isinstance(one, Real) and 0 < float(one) < inf for one in given):
        raise AnchorlensError(
            f"figsize must be (width, height) in inches, or a width alone, not {figsize!r}."
        )
    return Canvas((), size[0], size[1])


def is_users(setting: Any) -> bool:
    """Whether the user has changed one of Matplotlib's settings. Our own style applies only to the others."""
    return bool(rcParams[setting] != rcParamsDefault[setting])


def font_size(setting: Any = "axes.labelsize") -> float:
    """In points: the user's setting, or else ours, which is smaller in a narrow figure."""
    if is_users(setting) or is_users("font.size"):
        return FontProperties(size=rcParams[setting]).get_size_in_points()
    canvas = current()
    width = canvas.axes[0].bbox.width / canvas.axes[0].figure.dpi if canvas.axes else canvas.width
    size = _COLUMN_FONT if width and width <= _COLUMN_WIDTH else 10.5
    return size if setting.startswith(("axes", "figure")) else size - 1

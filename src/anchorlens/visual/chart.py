"""A figure as data. It says what is shown, and leaves colours, fonts and room to whatever draws it."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

# The lengths of a line's dashes and gaps in turn, in line widths.
Dashes = tuple[float, ...]
SOLID: Dashes = ()
DASHED: Dashes = (4, 2)
DOTTED: Dashes = (1, 1.4)
DASH_DOT: Dashes = (5, 1.3, 1, 1.3)


@dataclass(frozen=True)
class Style:
    """How one kind of series looks, whichever set it is of."""

    label: str = ""
    dashes: Dashes = SOLID
    _: KW_ONLY
    marker: str = "o"
    marker_size: float = 3.5
    filled: bool = True  # of the marker, or of a histogram
    mark_every_step: bool = False  # otherwise only a point that has no neighbour to draw a line to


@dataclass(frozen=True, eq=False)
class Series:
    """One set's values, with their intervals and sample sizes. NaN is a gap."""

    dataset: str  # it decides the colour: a data set, or a name in `Chart.colours`
    style: Style
    steps: Float[np.ndarray, " step"]
    value: Float[np.ndarray, " step"]
    low: Float[np.ndarray, " step"]
    high: Float[np.ndarray, " step"]
    n: Float[np.ndarray, " step"]


@dataclass(frozen=True)
class Ticks:
    """Labels in place of an axis's numbers."""

    labels: Sequence[str]
    _: KW_ONLY
    positions: Sequence[float] | None = None  # by default 0, 1, 2, ...
    rotation: Literal[0, 45, 90] = 0
    at_most: int | None = None  # of more labels than this, only every second, third, ... is written
    make_room: bool = False  # add the longest label's length to the arrangement's margin


@dataclass(frozen=True)
class Axis:
    label: str = ""
    _: KW_ONLY
    limits: tuple[float | None, float | None] = (None, None)  # None fits that end to the data
    ticks: Ticks | Literal["auto", "percent", "hidden"] = "auto"
    log: bool = False  # a logarithmic axis needs both of its limits


@dataclass(frozen=True, eq=False)
class Panel:
    """What every kind of panel has."""

    title: str
    _: KW_ONLY
    x: Axis = Axis()
    y: Axis = Axis()
    series: Sequence[Series] = ()
    levels: Sequence[float] = ()  # reference lines, at these values
    dataset: str | None = None  # the set that the whole panel is about, if there is one
    run: str | None = None  # the title of the run that it is about, in a figure that can have several
    reads_probe: bool = True  # so it cannot show a set that has none
    y_group: str | None = None  # panels of one group have the same y limits
    why_empty: str = ""  # written in the panel if it has nothing to show

    @property
    def is_empty(self) -> bool:
        return not self.series


@dataclass(frozen=True, eq=False, kw_only=True)
class LinePanel(Panel):
    """Each series is a line with a band. Its steps, such as layers, are on the x axis."""

    shaded: Sequence[float] = ()  # the steps that have a shaded background


@dataclass(frozen=True, eq=False, kw_only=True)
class PointPanel(Panel):
    """Each series is points with intervals. Values run along the x axis, and the y axis's `Ticks` name the rows."""

    row_name: str = "row"  # what the rows are, for the header of a CSV

    @property
    def rows(self) -> Sequence[str]:
        assert isinstance(self.y.ticks, Ticks)
        return self.y.ticks.labels


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram(Panel):
    """Each series has a count for each bin, and its steps are the bins' centres."""

    edges: Sequence[float] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class HeatMap(Panel):
    """A matrix as colours. A missing cell is grey, and never the colour of 0."""

    values: Float[np.ndarray, "row column"]
    value_label: str
    value_limits: tuple[float, float]
    colour_map: Literal["RdBu", "Blues"] = "RdBu"
    first_row_on_top: bool = False
    write_values: bool = False  # in the cells, in place of a colour scale
    boxed: Sequence[tuple[int, int]] = ()  # the row and column of each cell that gets a frame

    @property
    def is_empty(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class BlankPanel(Panel):
    """No axes: only the title and `why_empty`."""


@dataclass(frozen=True)
class Key:
    """One entry of a legend."""

    label: str
    _: KW_ONLY
    dataset: str | None = None  # whose colour it has; None is the colour of text
    style: Style = Style()
    sample: Literal["line", "swatch", "shade"] = "line"


@dataclass(frozen=True)
class Legend:
    blocks: Sequence[Sequence[Key]] = ()  # a block's keys stay together in one column
    short: Sequence[Sequence[Key]] = ()  # says the same in fewer keys, where there is little room

    @property
    def styles(self) -> list[str]:
        """The labels of the styles of line that it explains."""
        labels = [key.style.label for block in self.blocks for key in block]
        return list(dict.fromkeys(filter(None, labels)))


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """How the panels lie in a grid. Lengths are in inches, at our usual font size."""

    max_columns: int = 4
    panel_size: tuple[float, float] | None = None  # if the canvas leaves it free
    share_y: bool = False  # one y axis for all panels, labelled only on the left
    side_margin: float = 0.8  # what the labels beside a panel take
    bottom_margin: float = 0.55

    def columns(self, n_panels: int) -> int:
        return even_columns(n_panels, self.max_columns)


@dataclass(frozen=True, eq=False)
class Chart:
    panels: Sequence[Panel]
    _: KW_ONLY
    heading: str = ""
    legend: Legend = Legend()
    notes: Sequence[str] = ()  # warnings that a reader must see with the figure
    definitions: Sequence[
        str
    ] = ()  # what its names and marks mean. They are left out where the room is fixed
    why_missing: str = "there are too few examples"  # said of a set in the legend that has no estimate
    arrangement: Arrangement = Arrangement()
    sets: Sequence[str] = ()  # sets that keep a colour to themselves, whether or not they are shown
    colours: Mapping[str, str] = field(default_factory=dict)  # for series that are not of a data set

    def with_notes(self, notes: Iterable[str]) -> "Chart":
        return replace(self, notes=(*self.notes, *notes))

    def digest(self) -> str:
        """A hash of everything in the chart. It is the same in every process."""
        content = json.dumps(self, default=_as_json)
        return hashlib.sha256(content.encode()).hexdigest()


def even_columns(n_panels: int, max_columns: int) -> int:
    """The fewest columns that need no more rows than `max_columns` do, so that the last row is as full as can be."""
    n_rows = math.ceil(n_panels / max_columns)
    return math.ceil(n_panels / n_rows)


def _as_json(part: Any) -> Any:
    if isinstance(part, np.ndarray | np.generic):
        return part.tolist()
    if is_dataclass(part):
        content = {entry.name: getattr(part, entry.name) for entry in fields(part)}
        return [type(part).__name__, content]
    if isinstance(part, Mapping):
        return dict(part)
    return list(part)

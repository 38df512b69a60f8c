"""What a run knows, as a record and plain tables: what the store saves and the report draws."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, NotRequired, TypeAlias, TypedDict

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from anchorlens.core.errors import AnchorlensError, check_choice

TOKENS = "tokens"  # the extra table that holds the text of each token id
CORRECTIONS = "corrections"  # the one that logs what `relabel` changed

Tables = dict[str, pd.DataFrame]
Names = str | Sequence[str] | None
By: TypeAlias = str | pd.Series  # a column of the examples, or values with their index
Size = float | tuple[float, float | None] | None  # inches: a width, or a width and a height


def listed_names(names: Names) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(names)


class Record(TypedDict):
    """run.json. docs/run-folder.md describes the entries. Older folders lack those that are not required."""

    format_version: int
    settings: dict[str, Any]
    functions: dict[str, str | None]
    packages: dict[str, str]
    model: dict[str, Any]
    datasets: dict[str, dict[str, Any]]
    reader: NotRequired[dict[str, Any] | None]
    given_probes: NotRequired[dict[str, Any]]
    shard_sizes: NotRequired[dict[str, int]]
    relabelled: NotRequired[str]
    interventions: NotRequired[dict[str, dict[str, Any]]]
    generations: NotRequired[dict[str, dict[str, Any]]]
    routes: NotRequired[dict[str, list[dict[str, Any]]]]
    seconds: NotRequired[dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class AttentionSample:
    """One example's attention at one layer, clean and knocked out, small enough to keep with a run."""

    dataset: str
    id: str
    pathway: str
    layer: int
    tokens: list[str]
    question_positions: list[int]  # indices into `tokens`, like the next field
    answer_positions: list[int]
    heads: list[int]
    clean: list[list[list[float]]]  # head, query, key
    knocked_out: list[list[list[float]]]


@dataclass(frozen=True, kw_only=True)
class Results:
    """The tables of one run. docs/run-folder.md lists their columns."""

    record: Record
    examples: pd.DataFrame
    effects: pd.DataFrame
    scores: pd.DataFrame
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    attention: list[AttentionSample] = field(default_factory=list)
    # The analyses' tables, and the tokens' texts.
    extras: Tables = field(default_factory=dict)
    # These follow from the tables above.
    curves: pd.DataFrame = field(default_factory=pd.DataFrame)
    overview: pd.DataFrame = field(default_factory=pd.DataFrame)
    findings: pd.DataFrame = field(default_factory=pd.DataFrame)
    controls: dict[str, pd.DataFrame] = field(default_factory=dict)
    damaged: tuple[str, ...] = ()  # the folder's files that could not be used

    @property
    def interventions(self) -> dict[str, dict[str, Any]]:
        """The record of each condition that the user has added."""
        return self.record.get("interventions", {})

    @property
    def model_name(self) -> str:
        """Without its owner or folder, as in a figure's title."""
        return PurePath(self.record["model"]["name"]).name

    @property
    def layers(self) -> list[int]:
        """Those that have a probe: all of the model's, unless probes were given for only some."""
        given = self.record.get("given_probes")
        return given["layers"] if given else list(range(self.record["model"]["n_layers"]))

    @property
    def has_given_probes(self) -> bool:
        return "given_probes" in self.record

    @property
    def has_given_directions(self) -> bool:
        """Whether the probes are the user's own, whose training rows the run cannot know."""
        return self.has_given_probes and self.record["given_probes"]["study"] is None

    @property
    def block(self) -> str:
        """What the run's knockout blocks."""
        return self.record["settings"].get("block", "question")

    @property
    def has_random_control(self) -> bool:
        """Up to a07340d, a run that blocked the context had none."""
        return "condition" in self.curves and bool((self.curves["condition"] == "random").any())

    def datasets(self, chosen: Names = None, *, probed: bool = True) -> list[str]:
        """The chosen sets' names, once each. By default all of them, or with `probed` all that have a probe."""
        records = self.record["datasets"]
        names = list(records) if chosen is None else listed_names(chosen)
        if not names:
            raise AnchorlensError("datasets must name at least one set, or be None for all of them.")
        for name in names:
            check_choice("dataset", name, records)
        lacking = [name for name in names if probed and records[name]["no_probe"]]
        if lacking and (chosen is not None or lacking == names):
            raise AnchorlensError(f"{lacking[0]} has no probe: {records[lacking[0]]['no_probe']}")
        return [name for name in dict.fromkeys(names) if name not in lacking]

    def parts_of(self, datasets: Collection[str]) -> list[str]:
        """These sets, or in a split figure the groups that come from them."""
        return [
            name for name, entry in self.record["datasets"].items() if entry.get("part_of", name) in datasets
        ]

    def probed(self) -> list[str]:
        """The sets that have a probe, which may be none."""
        return [name for name, entry in self.record["datasets"].items() if not entry["no_probe"]]

    @property
    def has_summaries(self) -> bool:
        return not self.overview.empty

    def without_summaries(self) -> "Results":
        """Marks the tables that follow from the others as out of date."""
        return replace(self, overview=pd.DataFrame())

    def with_rows(self, table: str, rows: pd.DataFrame, keys: Sequence[str]) -> "Results":
        """These results with `rows` in the effects or an extra table, in place of any with the same `keys`."""
        old = self.effects if table == "effects" else self.extras.get(table)
        if old is not None and len(old):
            merged = old[list(keys)].merge(rows[list(keys)].drop_duplicates(), how="left", indicator=True)
            is_kept = (merged["_merge"] == "left_only").to_numpy()
            rows = pd.concat([old[is_kept], rows], ignore_index=True)
        if table == "effects":
            return replace(self, effects=rows)
        return replace(self, extras=self.extras | {table: rows})


Runs = Sequence[tuple[str, Results]]  # each run of a figure, with its title


def titled_notes(runs: Runs, title: str, notes: Iterable[str]) -> list[str]:
    """One run's notes, which say whose they are if the figure has several runs."""
    return [f"{title}, {note}" if len(runs) > 1 else note for note in notes]


class Experiment:
    """The result of one experiment.

    Attributes:
        table: Its numbers, as a DataFrame.
        curves: For an intervention or a sweep, the means by layer and pathway, with 95% intervals. Those of a sweep
            are over the examples that all its spans have. For `generate` and `steer`, the means over the new answers.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        draw: Callable[..., Figure],
        *,
        curves: pd.DataFrame | None = None,
        results: Results | None = None,
    ) -> None:
        self.table = table
        self.curves = curves
        self._results = results
        self._draw = draw

    def plot(
        self, *, by: By | None = None, datasets: Names = None, ax: Any = None, figsize: Size = None
    ) -> Figure:
        """Draw the experiment's figure. The options are those of [`Study.plot_delta_p`][anchorlens.Study.plot_delta_p].

        For a sweep, `by="pathway"` gives each pathway a panel.
        """
        if "dataset" in self.table:
            for name in listed_names(datasets):
                check_choice("dataset", name, self.table["dataset"].unique())
        options = {"by": by, "datasets": datasets, "ax": ax, "figsize": figsize}
        return self._draw(**{name: value for name, value in options.items() if value is not None})

    def __repr__(self) -> str:
        return f"<Experiment with {len(self.table):,} rows: see .table and .plot()>"

    def _repr_png_(self) -> object:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]

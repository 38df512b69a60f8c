"""What every analysis is. docs/extending.md has a complete example."""

import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, ClassVar, Literal, NamedTuple

import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import SENTENCE, STATEMENT
from anchorlens.core.results import Record, Results, Tables
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.runner import Runner
from anchorlens.stats.claims import Claim
from anchorlens.store.cache import Cache
from anchorlens.store.contents import RUN_TABLES
from anchorlens.visual.chart import Chart

Section = Literal["main", "circuits", "further"]

NO_QUESTION = "it needs a question, and a statement has none"

_FOLDERS = ("patching", "analysis", "detectors")
_REGISTRY: dict[str, type["Analysis"]] = {}


class Exhibit(NamedTuple):
    """A figure of the report."""

    title: str
    caption: str
    chart: Chart


@dataclass(frozen=True, kw_only=True)
class Analysis:
    """A frozen value whose fields are its options. A subclass with a `name` is registered.

    A new one sets the first four attributes, and writes `run` and `chart`. The rest have defaults.

    Attributes:
        name: That of its `Study` method.
        tables: The tables that it saves, each with its key columns. New rows replace those with the same keys.
        title: Of its figure in the report.
        caption: What that figure means.
        summaries: The tables that `summarise` makes from the first of `tables`.
        result: The table that the user gets as `.table`. By default the first of `tables`.
        claims: Those that it adds to the findings.
        section: Its part of the report. A "main" one is also saved as a picture.
        order: Its place among the analyses, in the report and in the findings.
        extra_splits: What `by=` takes beside the columns of the examples. `split_chart` draws those.
        reuses_rows: Whether `stored` can give its rows without running it again.
        gets_probe_warnings: Whether the warnings on weak probes are added to its charts.
    """

    name: ClassVar[str]
    tables: ClassVar[Mapping[str, Sequence[str]]]
    title: ClassVar[str]
    caption: ClassVar[str]
    summaries: ClassVar[Sequence[str]] = ()
    result: ClassVar[str | None] = None
    claims: ClassVar[Sequence[Claim[Any]]] = ()
    section: ClassVar[Section] = "further"
    order: ClassVar[int] = 100
    extra_splits: ClassVar[Sequence[str]] = ()
    reuses_rows: ClassVar[bool] = False
    gets_probe_warnings: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        others = [analysis for name, analysis in _REGISTRY.items() if name != cls.name]
        taken = {*RUN_TABLES, *(table for analysis in others for table in analysis.saved_tables())}
        for table in cls.saved_tables():
            if table in taken or not re.fullmatch(r"\w+", table):
                raise TypeError(
                    f"{cls.__name__} cannot call a table {table!r}: the name is taken, or is no word."
                )
        _REGISTRY[cls.name] = cls

    @classmethod
    def saved_tables(cls) -> list[str]:
        """Those that it has to itself. Any analysis may add rows to the effects."""
        return [name for name in (*cls.tables, *cls.summaries) if name != "effects"]

    @classmethod
    def first_table(cls) -> str:
        return next(iter(cls.tables))

    # Running

    @property
    def needs_probe(self) -> bool:
        return True

    def obstacle(self, examples: ExampleSet) -> str | None:
        """Why it leaves out this whole set, if it does."""
        return None

    def check(self, sets: Sequence[ExampleSet]) -> None:
        """Raise, before any pass, if it cannot run on these sets."""

    def run(self, examples: ExampleSet) -> Tables:
        """One set's rows of each table. A table that `tables` does not name goes to the result, and is not saved."""
        raise NotImplementedError(f"{type(self).__name__} needs a run method, or an add_to of its own.")

    def stored(self, results: Results, examples: ExampleSet) -> Tables | None:
        """What `run` would give, if the results hold it already."""
        return None

    def add_to(self, draft: "Draft", sets: Sequence[ExampleSet]) -> Tables:
        """Run each set, add its rows to the draft as soon as they are done, and return them all."""
        parts = []
        for examples in sets:
            tables = self.stored(draft.results, examples)
            if tables is None:
                tables = self.run(examples)
                draft.update(self.merged(draft.results, tables))
            parts.append(tables)
        return stacked(parts)

    def merged(self, results: Results, tables: Tables) -> Results:
        """The results with these rows, and without what they outdate."""
        outdated = set(self.summaries) - tables.keys()
        extras = {name: table for name, table in results.extras.items() if name not in outdated}
        results = replace(results, extras=extras)
        for name, rows in tables.items():
            if name in self.tables:
                results = results.with_rows(name, rows, self.tables[name])
        return results.without_summaries() if self.claims or "effects" in tables else results

    def precompute(self, examples: ExampleSet, share: slice) -> None:
        """For an analysis within `run`: cache a `share` of the shards that need the folds but no probe."""

    def in_call(self, token: str) -> "Analysis":
        """The same, with `token` in place of anything that it drew at random. Ranks that share a call get one token."""
        return self

    def work_ahead(self, results: Results, examples: ExampleSet) -> None:
        """Cache a set's shards before their turn, on a rank that would otherwise wait."""
        if type(self).run is not Analysis.run and self.stored(results, examples) is None:
            self.run(examples)

    def tidy(self, saved: Record, cache: Cache) -> None:
        """Called last, also after an error, with the record as it stands in the folder."""

    # Summarising

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        """The `summaries`, with no pass of the model. It is called again for each split of a figure."""
        return {}

    @classmethod
    def has_run(cls, results: Results) -> bool:
        """Any one table counts, since the others may be damaged."""
        return not results.extras.keys().isdisjoint(cls.saved_tables())

    @classmethod
    def warnings(cls, results: Results) -> Iterable[str]:
        """Sentences for `Study.warnings`."""
        return ()

    @classmethod
    def left_out(cls, results: Results) -> pd.DataFrame | None:
        """The `dataset`, `id` and `skipped` of the examples that the report counts as left out."""
        columns = ["dataset", "id", "skipped"]
        table = results.extras.get(cls.first_table())
        return table[columns] if table is not None and set(columns) <= set(table) else None

    def narrowed(self, results: Results, tables: Tables) -> Results:
        """The results with one call's `tables` alone, which is what that call's figure shows."""
        extras = {name: table for name, table in tables.items() if name != "effects"}
        results = replace(results, extras=extras)
        if not extras.keys() >= set(self.summaries):
            results = replace(results, extras=extras | self.summarise(results))
        return results

    def curves(self, results: Results, tables: Tables) -> pd.DataFrame | None:
        """The result's `.curves`."""
        return None

    # Showing

    @classmethod
    def chart(cls, results: Results) -> Chart:
        raise NotImplementedError(f"{cls.__name__} needs a chart method.")

    @classmethod
    def can_chart(cls, results: Results) -> bool:
        """Whether no table that `chart` reads is lost."""
        return results.extras.keys() >= set(cls.saved_tables())

    @classmethod
    def split_chart(cls, results: Results, by: str) -> Chart:
        raise NotImplementedError(f"{cls.__name__} has extra_splits, and needs a split_chart method.")

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        """Its figures in the report, once it has run."""
        if cls.can_chart(results):
            yield Exhibit(cls.title, cls.caption, cls.chart(results))


@dataclass(frozen=True, kw_only=True)
class Conditions(Analysis):
    """An analysis whose rows are further `conditions` of the effects table. The run's curves summarise them."""

    tables = {"effects": ("dataset", "condition")}
    conditions: ClassVar[Sequence[str]]

    @classmethod
    def has_run(cls, results: Results) -> bool:
        return not set(results.curves.get("condition", ())).isdisjoint(cls.conditions)

    def curves(self, results: Results, tables: Tables) -> pd.DataFrame:
        return results.curves.merge(tables["effects"][["dataset", "condition"]].drop_duplicates())


class Draft:
    """A study's results while analyses add to them. `checkpoint` saves them, and returns them with their summaries."""

    def __init__(
        self, results: Results, runner: Runner, checkpoint: Callable[[Results], Results] | None = None
    ) -> None:
        self.results = results
        self.runner = runner
        self._checkpoint = checkpoint

    def examples(self, *datasets: str) -> ExampleSet:
        return ExampleSet.from_results(self.results, datasets, self.runner)

    def update(self, results: Results) -> None:
        self.results = results
        # Computing all the intervals again costs more than a stop would lose: the passes are in the cache.
        if self._checkpoint and results.has_summaries:
            self.results = self._checkpoint(results)


def registered() -> list[type[Analysis]]:
    """Every analysis, in their order."""
    _import_analyses()
    return sorted(_REGISTRY.values(), key=lambda analysis: (analysis.order, analysis.name))


def registered_as(name: str) -> type[Analysis]:
    _import_analyses()
    return _REGISTRY[name]


@cache
def _import_analyses() -> None:
    """So that the registry does not depend on what happens to have been imported."""
    for folder in _FOLDERS:
        package = import_module(f"anchorlens.{folder}")
        for module in pkgutil.iter_modules(package.__path__):
            import_module(f"{package.__name__}.{module.name}")


def stacked(parts: Sequence[Tables]) -> Tables:
    """Each table's rows from all the parts."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: pd.concat([part[name] for part in parts if name in part], ignore_index=True) for name in names
    }


def without_obstacles(analysis: Analysis, sets: Sequence[ExampleSet]) -> list[ExampleSet]:
    """The sets that it can run on. The others are named, and it is an error if none is left."""
    reasons = [analysis.obstacle(examples) for examples in sets]
    if all(reasons):
        raise AnchorlensError(f"{analysis.name} cannot run on {sets[0].name}: {reasons[0]}.")
    for examples, reason in zip(sets, reasons, strict=True):
        if reason:
            examples.say(f"{analysis.name} is skipped: {reason}.")
    return [examples for examples, reason in zip(sets, reasons, strict=True) if not reason]


def needs_short_answers(examples: ExampleSet) -> str | None:
    """The obstacle of an analysis that has the model answer again."""
    if examples.kind == STATEMENT:
        return NO_QUESTION
    if examples.kind == SENTENCE:
        return "it has the model answer again, and the sentences of a new response have no labels"
    return None


def check_applies(sets: Sequence[ExampleSet], prepare: Callable[[ExampleSet], Callable[..., Any]]) -> None:
    """Raise if the function that `prepare` gives for a set skips every example of every set."""
    reasons = Counter[str]()
    for examples in sets:
        items, skipped = examples.prepare(prepare(examples))
        if items:
            return
        reasons.update(skipped.values())
    raise applies_to_none("This experiment", reasons)


def applies_to_none(what: str, reasons: Counter[str]) -> AnchorlensError:
    """`reasons` counts the skipped examples."""
    causes = "; ".join(f"{reason} ({count:,} skipped)" for reason, count in reasons.most_common())
    return AnchorlensError(f"{what} applies to no example: {causes or 'every row was skipped'}.")

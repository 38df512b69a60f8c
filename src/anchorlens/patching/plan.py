"""What the experiments on a data set share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import pandas as pd

from anchorlens.analysis.sweeps import EVERY_QUERY
from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example, span_names
from anchorlens.core.settings import Reads
from anchorlens.engine.passes import Block, Pass
from anchorlens.patching.measure import Measure
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Knockout, Spans

Tables = dict[str, pd.DataFrame]


@dataclass(frozen=True, kw_only=True)
class Plan(ABC):
    """One experiment. Its rows replace those with the same `keys`. Verdicts and pathways are those at `read_layer`."""

    keys: ClassVar[tuple[str, ...]]
    readout: Reads
    read_layer: int

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, get_args(Reads))

    def measure(self, examples: ExampleSet) -> Measure:
        if self.readout == "answer":
            return Measure(range(examples.n_layers))
        return Measure(range(self.read_layer + 1), examples.probes, examples.settings.site)

    def check(self, sets: Sequence[ExampleSet]) -> None:
        """Raise, before any pass, if the experiment applies to no example."""
        reasons = Counter[str]()
        for examples in sets:
            usable, skipped = examples.passes(self.prepare(examples))
            if usable:
                return
            reasons.update(skipped.values())
        reason = reasons.most_common(1)[0][0] if reasons else "every row was skipped"
        raise AnchorlensError(f"This experiment applies to no example: {reason}.")

    @abstractmethod
    def prepare(self, examples: ExampleSet) -> Callable[[Example], Any]:
        """Gives what the experiment needs of an example, or raises `Skip`. It runs no pass."""

    @abstractmethod
    def run(self, examples: ExampleSet) -> Tables:
        """One set's rows of each of the experiment's tables."""


@dataclass(frozen=True, kw_only=True)
class Blocking(Plan):
    """An experiment that hides `span` from `queries`, or from every later token."""

    span: Spans
    queries: Spans | None

    def __post_init__(self) -> None:
        super().__post_init__()
        settled = Knockout(self.span, queries=self.queries)
        object.__setattr__(self, "span", settled.span)
        object.__setattr__(self, "queries", settled.queries)

    @property
    def columns(self) -> dict[str, Any]:
        queries = "+".join(span_names(self.queries)) if self.queries else EVERY_QUERY
        return {"span": "+".join(span_names(self.span)), "queries": queries}

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Pass]:
        """The pass with the knockout in every layer."""
        measure, apply = self.measure(examples), Knockout(self.span, queries=self.queries).bind(examples)

        def blocked(example: Example) -> Pass:
            edit = apply(measure.as_read(example)).edit
            if not isinstance(edit, Block) or (edit.queries and max(edit.queries) <= min(edit.keys)):
                raise Skip(f"nothing that is read or blocked comes after the {self.columns['span']}")
            return measure.ask(example, edit)

        return blocked


def several(name: str, given: Any) -> list[Any]:
    """The values of an option that takes one value or a list."""
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not found:
        raise AnchorlensError(f"{name} must hold at least one value.")
    return found

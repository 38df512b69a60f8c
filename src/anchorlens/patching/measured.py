"""What the sweeps, the search for heads and the causal trace share: a readout, and for some a span to hide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, get_args

import pandas as pd

from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example, span_names
from anchorlens.core.results import Results
from anchorlens.core.settings import Reads, settle
from anchorlens.engine.passes import Pass
from anchorlens.patching.measure import Measure
from anchorlens.pipeline.analysis import Analysis, check_applies
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import NOT_READ, Knockout, Spans
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.stats.tables import of_type

EVERY_QUERY = "all"
BLOCKING_COLUMNS = of_type("string", "span queries readout") | {"read_layer": "Int64"}


@dataclass(frozen=True, kw_only=True)
class Measured(Analysis):
    """Reads the probe at `read_layer`, or the answer's probability. Verdicts and pathways are those of that layer."""

    section = "circuits"
    gets_probe_warnings = False  # the answer's probability needs none
    has_pathways: ClassVar[bool] = False  # whether `read_layer` has a use under the answer readout
    readout: Reads
    read_layer: int | None

    def __post_init__(self) -> None:
        check_choice("readout", self.readout, get_args(Reads))

    @property
    def needs_probe(self) -> bool:
        return self.readout == "probe"

    def verdict_layer(self, examples: ExampleSet) -> int:
        """`read_layer`, checked, or the default one."""
        return examples.probed_layer("read_layer", self.read_layer)

    def measure(self, examples: ExampleSet) -> Measure:
        if self.readout == "answer":
            return Measure(range(examples.n_layers))
        layers = range(self.verdict_layer(examples) + 1)
        return Measure(layers, examples.probes, examples.settings.site, examples.settings.position)

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Any]:
        """Gives what the analysis needs of an example, or raises `Skip`. It runs no pass."""
        raise NotImplementedError

    def check(self, sets: Sequence[ExampleSet]) -> None:
        self.verdict_layer(sets[0])  # which checks its range
        if self.read_layer is not None and self.readout == "answer":
            if not self.has_pathways:
                raise AnchorlensError(
                    'The answer readout reads no probe, so read_layer would do nothing. Set readout="probe".'
                )
            for examples in sets:
                if not examples.probes:
                    examples.say("there is no probe, so read_layer chooses no verdicts or pathways.")
        check_applies(sets, self.prepare)


@dataclass(frozen=True, kw_only=True)
class Blocking(Measured):
    """Hides `span` from `queries`, or from every later token."""

    span: Spans
    queries: Spans | None

    def __post_init__(self) -> None:
        super().__post_init__()
        knockout = Knockout(self.span, queries=self.queries)  # which checks them, and makes tuples of lists
        settle(self, span=knockout.span, queries=knockout.queries)

    @property
    def span_columns(self) -> dict[str, Any]:
        queries = "+".join(span_names(self.queries)) if self.queries else EVERY_QUERY
        return {"span": "+".join(span_names(self.span)), "queries": queries}

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Pass]:
        """The pass with the knockout in every layer."""
        measure = self.measure(examples)
        knock_out = Knockout(self.span, queries=self.queries).bind(examples)

        def blocked(example: Example) -> Pass:
            edit: Any = knock_out(measure.as_read(example)).edit
            is_one_layer = measure.probes and len(measure.layers) == 1
            read = set(example.read_positions(measure.position))
            if is_one_layer and edit.queries and read.isdisjoint(edit.queries):
                raise Skip(NOT_READ)
            return measure.ask(example, edit)

        return blocked


def notes_on_read_probes(results: Results, table: pd.DataFrame) -> list[str]:
    """The warnings for the sets whose probe these rows read."""
    return probe_notes(results, set(table.loc[table["readout"] == "probe", "dataset"]))


def span_words(spans: str) -> str:
    """A table's span, such as "subject+last_prompt_token", in words."""
    wording = {"random": "random tokens", "restated": "restated subject"}
    return " and ".join(wording.get(name, name.replace("_", " ")) for name in spans.split("+"))

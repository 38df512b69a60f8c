"""Sweeps over a data set: an edit in each layer alone, or in a window round it, and the change downstream.

Patching follows Meng et al. (arXiv:2202.05262), and knockout in windows Geva et al. (arXiv:2304.14767).
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from anchorlens.analysis.sweeps import KNOCKOUTS, PATCHES
from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import Example, span_names
from anchorlens.core.settings import Site, Source, Span, check_integer
from anchorlens.engine.passes import Pass
from anchorlens.patching.measure import sweep, windows
from anchorlens.patching.plan import Blocking, Plan, Tables
from anchorlens.pipeline.example_set import SMALL_SHARD, ExampleSet
from anchorlens.pipeline.interventions import Patch
from anchorlens.stats.pathways import delta_p
from anchorlens.stats.tables import KNOCKOUT_COLUMNS, PATCH_COLUMNS, from_rows


@dataclass(frozen=True, kw_only=True)
class PatchSweep(Plan):
    keys = PATCHES.keys
    span: Span
    site: Site
    source: Source

    def __post_init__(self) -> None:
        super().__post_init__()
        span_names([self.span])
        Patch(self.span, site=self.site, source=self.source)  # which checks them
        if self.readout == "probe" and self.read_layer == 0:
            raise AnchorlensError("read_layer must be at least 1: the patched layers lie below it.")

    def check(self, sets: Sequence[ExampleSet]) -> None:
        if self.span == "answer" and (
            self.readout == "answer" or sets[0].settings.position == "before_answer"
        ):
            raise AnchorlensError(
                "This readout comes before the answer appears, so patching the answer cannot change it. "
                'Use span="question" or "last_prompt_token".'
            )
        if any(examples.examples for examples in sets):
            super().check(sets)

    def prepare(self, examples: ExampleSet) -> Callable[[Example], Example]:
        measure = self.measure(examples)

        def as_read(example: Example) -> Example:
            if not (read := measure.as_read(example)).span(self.span):
                raise Skip(f"no token of the {self.span} up to the one that is read")
            return read

        return as_read

    def run(self, examples: ExampleSet) -> Tables:
        measure, as_read = self.measure(examples), self.prepare(examples)
        layers = measure.layers[:-1] if self.readout == "probe" else measure.layers
        donors = examples.patch_donors(self.span, self.read_layer)
        apply = Patch(self.span, site=self.site, layers=layers, source=self.source).bind(examples, donors)

        def patched(example: Example) -> Pass:
            return measure.ask(example, apply(as_read(example)).edit)

        def lent(example: Example) -> dict[str, Any]:
            if self.source != "donor":
                return {}
            donor = donors(read := as_read(example))
            return {"donor": donor.id, "stretched": len(donor.span(self.span)) != len(read.span(self.span))}

        rows = _sweep_rows(self, examples, "patch", patched, windows(layers, 1), lent)
        table = from_rows(
            (asdict(self) | row | {"patched_layer": row.get("layer")} for row in rows), PATCH_COLUMNS
        )
        if count := table.loc[table["stretched"].fillna(False), "id"].nunique():
            examples.say(
                f"{count} of {len(examples.rows)} donors of the {self.span} are stretched to its length."
            )
        return {PATCHES.table: table}


@dataclass(frozen=True, kw_only=True)
class KnockoutSweep(Blocking):
    keys = KNOCKOUTS.keys
    window: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("window", self.window, 1)

    def run(self, examples: ExampleSet) -> Tables:
        swept = windows(self.measure(examples).layers, self.window)
        rows = _sweep_rows(self, examples, "knockout_sweep", self.prepare(examples), swept)
        about = asdict(self) | self.columns
        return {KNOCKOUTS.table: from_rows((about | row for row in rows), KNOCKOUT_COLUMNS)}


def _sweep_rows(
    plan: Plan,
    examples: ExampleSet,
    step: str,
    edited: Callable[[Example], Pass],
    swept: Sequence[range],
    describe: Callable[[Example], dict[str, Any]] = lambda example: {},
) -> Iterator[dict[str, Any]]:
    """A row for each example and window, or one that says why the example was skipped."""
    measure, (passes, skipped) = plan.measure(examples), examples.passes(edited)
    inputs = [measure.readout, list(map(list, swept))]
    scores = examples.compute(
        step, passes, lambda engine, own: sweep(engine, own, swept, measure.readout), inputs, SMALL_SHARD
    )
    examples.say_skipped(f"the {step.replace('_', ' ')}", Counter(skipped.values()))
    pathways = examples.under_knockout("pathway")[:, plan.read_layer] if examples.probes else None
    for row, example in sorted(enumerate(examples.examples), key=lambda pair: pair[1].token_ids):
        about = examples.about(row) | {"pathway": None if pathways is None else pathways[row]}
        if row in skipped:
            yield about | {"skipped": skipped[row]}
            continue
        found = measure.probability(scores[row])
        before, after = found[0], found[1:]
        deltas = delta_p(before, after) if plan.readout == "probe" else 100 * (after - before)
        about |= describe(example) | {"before": before}
        for layer, window in enumerate(swept):
            where = {"layer": layer, "first_layer": window[0], "last_layer": window[-1]}
            yield about | where | {"after": after[layer], "delta": deltas[layer]}

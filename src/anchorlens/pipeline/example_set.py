"""A data set's usable examples, their activations under any intervention, and what the probes say of those."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import Example, from_table, kind_of, span_names
from anchorlens.core.results import Results
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Settings, Site, check_integer
from anchorlens.engine.passes import Pass
from anchorlens.pipeline.conditions import OWN_CONDITIONS, built_in
from anchorlens.pipeline.donors import Donors, patch_donors
from anchorlens.pipeline.interventions import Intervention, Spans
from anchorlens.pipeline.runner import Computed, Runner
from anchorlens.pipeline.shards import SMALL_SHARD, Shards, split_into_shards
from anchorlens.pipeline.tasks import Item, ReadActivations, SumActivations, Task, probed_pass
from anchorlens.probes import Probes
from anchorlens.stats.layers import choose_probed_layer
from anchorlens.stats.pathways import effects_table, says_right
from anchorlens.stats.tables import to_wide, usable


class ConditionActivations(NamedTuple):
    """The probed activations under an intervention. `skipped` says by row why it does not apply."""

    computed: Computed
    n_rows: int
    d_model: int
    skipped: dict[int, str]

    def layer(self, layer: int) -> Float[Tensor, "example d_model"]:
        """In float32 and in the examples' order, with NaN for a skipped one."""
        activations = torch.full((self.n_rows, self.d_model), torch.nan)
        if self.computed.numbers:
            activations[sorted(self.computed.numbers)] = self.computed.layer(layer).float()
        activations[list(self.skipped)] = torch.nan
        return activations


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """`rows` are unskipped rows of the examples table. `probes` and `knockout`, its effects, come once fitted.

    A sample has the set that it was drawn from as its `parent`, and the `limit` that was asked for. While it
    `is_generating`, an intervention is bound to it for the model to answer under, and not for the probe to read.
    """

    name: str
    rows: pd.DataFrame
    shards: Shards
    runner: Runner
    probes: Probes | None = None
    knockout: pd.DataFrame | None = None
    parent: "ExampleSet | None" = None
    limit: int | None = None
    is_generating: bool = False
    _computed: dict[str, Computed] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, name: str, table: pd.DataFrame, runner: Runner, **fitted: Any) -> "ExampleSet":
        """The usable rows of one or more sets, in the shards in which they were answered."""
        table = table.reset_index(drop=True)
        rows = usable(table)
        row_number = {label: number for number, label in enumerate(rows.index)}
        shards = []
        for dataset, set_rows in table.groupby("dataset", sort=False):
            for shard in split_into_shards(set_rows.itertuples(), runner.shard_sizes.get(str(dataset))):
                shards.append([row_number[label] for label in set_rows.index[shard] if label in row_number])
        return cls(name, rows.reset_index(drop=True), shards, runner, **fitted)

    @classmethod
    def from_results(cls, results: Results, names: Sequence[str], runner: Runner) -> "ExampleSet":
        """Some of a run's sets, one after another. A single one comes with its probes, if it has any."""
        table = pd.concat([results.examples[results.examples["dataset"] == name] for name in names])
        name = ", ".join(names)
        if len(names) > 1 or name not in results.probed():
            return cls.of(name, table, runner)
        effects = results.effects
        knockout = effects[(effects["dataset"] == name) & (effects["condition"] == "knockout")]
        return cls.of(name, table, runner, probes=Probes.stored(results.probes, name), knockout=knockout)

    @cached_property
    def examples(self) -> list[Example]:
        return from_table(self.rows)

    @property
    def whole(self) -> "ExampleSet":
        """The set that this sample was drawn from."""
        return self.parent or self

    @property
    def settings(self) -> Settings:
        return self.runner.settings

    @property
    def model(self) -> dict[str, Any]:
        """The model's entry in run.json, with `n_heads` and `d_model` among others."""
        return self.runner.model.record or {}

    @property
    def n_layers(self) -> int:
        return self.model["n_layers"]

    @property
    def layers(self) -> list[int]:
        """Those that have a probe: all of the model's, unless probes were given for only some."""
        given = self.runner.given_probes
        return given.layers if given else list(range(self.n_layers))

    @property
    def kind(self) -> str | None:
        """SENTENCE or STATEMENT if any example is one, and None for short answers."""
        return kind_of(self.rows)

    def probed_layer(self, option: str, layer: int | None) -> int:
        """The layer, checked, or by default the one with a probe that is nearest to two thirds of the way up."""
        return choose_probed_layer(option, layer, self.n_layers, self.layers)

    def say(self, text: str) -> None:
        self.runner.progress.say(f"{self.name}: {text}")

    def say_skipped(self, what: str, skipped: Mapping[int, str]) -> None:
        for reason, count in Counter(skipped.values()).items():
            self.say(f"{what} skips {count} of {len(self.rows)} examples: {reason}.")

    def say_lacking(self, spans: Spans) -> None:
        """An example that has only some of several spans is not skipped, so it is counted here."""
        names = span_names(spans)
        if len(names) == 1:
            return
        for name in names:
            if count := sum(not example.span(name) for example in self.examples):
                self.say(f"{count} of {len(self.rows)} examples have no token of the span {name!r}.")

    def check_reads_answer(self, experiment: str) -> None:
        if self.settings.position == "before_answer":
            raise AnchorlensError(
                f"{experiment} needs a probe that reads the answer, and this run's reads the token before it."
            )

    def sample(self, limit: int | None) -> "ExampleSet":
        if limit is None:
            return self
        limit = check_integer("limit", limit, 1)
        draws = [generator(self.settings.seed, "sample", id).random() for id in self.rows["id"]]
        rows = self.rows.iloc[np.sort(np.argsort(draws)[:limit])].reset_index(drop=True)
        shards = split_into_shards(rows.itertuples())
        return replace(self, rows=rows, shards=shards, parent=self.whole, limit=limit)

    def identify(self, row: int) -> dict[str, Any]:
        """The columns that every table of examples has."""
        example = self.examples[row]
        return {"dataset": example.dataset, "id": example.id, "group": example.group}

    def under_knockout(self, column: str) -> Shaped[np.ndarray, "example layer"]:
        """A column of the knockout's effects, for all of the model's layers. One with no probe is NaN."""
        assert self.knockout is not None
        by_layer = to_wide(self.knockout, column, self.rows["id"], "layer")
        return by_layer.reindex(columns=range(self.n_layers)).to_numpy()

    def patch_donors(self, span: Spans, layer: int | None = None) -> Donors:
        """Donors come from the whole set, so that an example's result does not depend on the sample."""
        whole = self.whole
        verdicts = {}
        if self.probes:
            p_clean = whole.under_knockout("p_clean")[:, self.probed_layer("layer", layer)]
            verdicts = dict(zip(whole.rows["id"], says_right(p_clean).tolist(), strict=True))
        return patch_donors(whole.examples, span, verdicts, self.settings.seed)

    def prepare(self, prepare: Callable[[Example], Item]) -> tuple[dict[int, Item], dict[int, str]]:
        """By row: what `prepare` makes of each example, and the reason wherever it raises `Skip`."""
        items = {}
        skipped = {}
        for row, example in enumerate(self.examples):
            try:
                items[row] = prepare(example)
            except Skip as reason:
                skipped[row] = str(reason)
        return items, skipped

    def compute(
        self,
        task: Task[Item],
        items: Mapping[int, Item] | Sequence[Item],
        shard_size: int | None = None,
        *,
        delay: float = 0,
    ) -> Computed:
        """A task on an item for every row, or on those of some rows by their numbers, with a progress bar."""
        if not isinstance(items, Mapping):
            items = dict(zip(range(len(self.rows)), items, strict=True))
        rows = list(items)
        shards = split_into_shards([self.examples[row] for row in rows], shard_size)
        shards = [[rows[index] for index in shard] for shard in shards]
        label = f"{self.name}: {task.kind.replace('_', ' ')}"
        return self.runner.compute(task, items, shards, label=label, delay=delay)

    def mean(self, site: Site, span: Spans) -> Float[Tensor, "layer 1 d_model"]:
        """The clean activation's mean over the span's tokens in all examples."""
        passes = {
            row: Pass(example.probed_tokens(), read=tuple(example.span(span)))
            for row, example in enumerate(self.examples)
            if example.span(span)
        }
        total = torch.zeros(self.n_layers, 1, self.model["d_model"])
        for shard in self.compute(SumActivations(site), passes, SMALL_SHARD).shards():
            total += shard["sum"]
        n_tokens = sum(len(span_pass.read) for span_pass in passes.values())
        return total / max(n_tokens, 1)

    def read(self, condition: str, layer: int) -> Float[Tensor, "example d_model"]:
        """One layer's probed activations under "clean", "knockout" or "random", in the model's dtype."""
        if condition not in self._computed:
            self._computed[condition] = self.activations(condition, delay=1).computed
        return self._computed[condition].layer(layer)

    def activations(
        self, condition: str, intervention: Intervention | None = None, *, delay: float = 0
    ) -> ConditionActivations:
        """The probed activations under an intervention, by default the built-in one that `condition` names."""
        intervention = intervention or built_in(self.settings)[condition]
        passes, skipped = self.prepare(intervention.bind(self))
        if condition in OWN_CONDITIONS:  # these keep a place for every example
            passes |= {row: probed_pass(self.examples[row], self.settings.position) for row in skipped}
        if condition == "knockout":  # every example takes its pathway from it
            skipped = {}
        task = ReadActivations(self.settings.site, intervention.shard_prefix or ReadActivations.prefix)
        shards = [[row for row in shard if row in passes] for shard in self.shards]
        label = f"{self.name}: {condition}"
        computed = self.runner.compute(task, passes, shards, step=condition, label=label, delay=delay)
        return ConditionActivations(computed, len(self.rows), self.model["d_model"], skipped)

    def effects(
        self, condition: str, intervention: Intervention | None = None, *, delay: float = 0
    ) -> tuple[pd.DataFrame, dict[int, str]]:
        """The condition's rows of the effects table, and by row why it skipped any example."""
        assert self.probes is not None
        computed, _, _, skipped = self.activations(condition, intervention, delay=delay)
        rows = sorted(computed.numbers)
        fold = self.rows["fold"].to_numpy(int)[rows]
        p_after = np.full((len(self.rows), self.n_layers), np.nan)
        if rows:
            for layer in self.layers:
                p_after[rows, layer] = self.probes.p_right(layer, fold, computed.layer(layer))
        kept = [row for row in rows if row not in skipped]
        cells = np.ix_(kept, self.layers)
        p_clean = self.under_knockout("p_clean")[cells]
        p_knockout = self.under_knockout("p_after")[cells]
        ids = self.rows["id"][kept]
        table = effects_table(self.name, ids, condition, p_clean, p_after[cells], p_knockout, self.layers)
        return table, skipped

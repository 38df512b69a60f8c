"""A data set's usable examples, their activations under any intervention, and what the probes say of those."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import Example, from_table
from anchorlens.core.results import Results
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Settings, Site, check_integer
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass
from anchorlens.engine.readouts import Activations
from anchorlens.pipeline.donors import Donors, patch_donors
from anchorlens.pipeline.interventions import OWN_CONDITIONS, Intervention, Spans, built_in
from anchorlens.pipeline.runner import Runner, Shards, split_into_shards
from anchorlens.probes import Probes
from anchorlens.stats.pathways import effects_table, says_right
from anchorlens.store.cache import Cache, Tensors

Job = TypeVar("Job")

SMALL_SHARD = 64  # for work that holds the activations of whole spans


def choose_layer(name: str, given: int | None, n_layers: int) -> int:
    """By default two thirds of the way up: fixed in advance, so that no label chooses it."""
    return check_integer(
        name, min(2 * n_layers // 3, n_layers - 1) if given is None else given, 0, n_layers - 1
    )


class Stored(NamedTuple):
    """A condition's activations in the cache. `skipped` says by row why the intervention does not apply."""

    cache: Cache
    shards: list[str]
    rows: list[int]  # the row of each stored activation, shard after shard
    skipped: dict[int, str]

    def layer(self, layer: int) -> Float[Tensor, "row d_model"]:
        """One layer of the stored rows, in the examples' order."""
        return torch.cat([self.cache.load_layer(name, layer) for name in self.shards])[np.argsort(self.rows)]


@dataclass(frozen=True, eq=False)
class ExampleSet:
    """`rows` are unskipped rows of the examples table. `probes` and `knockout`, its effects, come once fitted."""

    name: str
    rows: pd.DataFrame
    shards: Shards
    runner: Runner
    probes: Probes | None = None
    knockout: pd.DataFrame | None = None
    parent: "ExampleSet | None" = None
    _stored: dict[str, Stored] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, name: str, table: pd.DataFrame, runner: Runner, **fitted: Any) -> "ExampleSet":
        """The usable rows of one or more sets, in the shards in which they were answered."""
        table, shards = table.reset_index(drop=True), []
        good = table["skipped"].isna()
        place = (good.cumsum() - 1).where(good, -1)
        for dataset, own in table.groupby("dataset", sort=False):
            split = split_into_shards(own.itertuples(), runner.shard_sizes.get(str(dataset)))
            parts = [place[own.index[part]] for part in split]
            shards += [part[part >= 0].tolist() for part in parts]
        return cls(name, table[good].reset_index(drop=True), shards, runner, **fitted)

    @classmethod
    def from_results(cls, results: Results, names: Sequence[str], runner: Runner) -> "ExampleSet":
        """Some of a run's sets, one after another. A single one comes with its probes, if it has any."""
        table = pd.concat([results.examples[results.examples["dataset"] == name] for name in names])
        if len(names) > 1 or results.record["datasets"][names[0]]["no_probe"]:
            return cls.of(", ".join(names), table, runner)
        knockout = results.effects.query("dataset == @names[0] and condition == 'knockout'")
        probes = Probes.stored(results.probes, names[0])
        return cls.of(names[0], table, runner, probes=probes, knockout=knockout)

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
        return self.runner.model.record or {}

    @property
    def n_layers(self) -> int:
        return self.model["n_layers"]

    def say(self, text: str) -> None:
        self.runner.progress.say(f"{self.name}: {text}")

    def check_reads_answer(self, experiment: str) -> None:
        if self.settings.position == "before_answer":
            raise AnchorlensError(
                f"{experiment} needs a probe that reads the answer, and this run's reads the token before it."
            )

    def sample(self, limit: int | None) -> "ExampleSet":
        if limit is None:
            return self
        keys = [generator(self.settings.seed, "sample", id).random() for id in self.rows["id"]]
        return self._part(
            self.name, self.rows.iloc[np.sort(np.argsort(keys)[: check_integer("limit", limit, 1)])]
        )

    def parts(self, table: pd.DataFrame) -> list["ExampleSet"]:
        """A set for each value in the `part` column of a table of examples, named after it."""
        own = table[(table["dataset"] == self.name) & table["id"].isin(self.rows["id"])]
        return [
            self._part(str(name), self.rows[self.rows["id"].isin(rows["id"])].assign(dataset=name))
            for name, rows in own.groupby("part", sort=False)
        ]

    def _part(self, name: str, rows: pd.DataFrame) -> "ExampleSet":
        rows = rows.reset_index(drop=True)
        return replace(
            self, name=name, rows=rows, shards=split_into_shards(rows.itertuples()), parent=self.whole
        )

    def under_knockout(self, column: str) -> np.ndarray:
        """A column of the knockout's effects, as [example, layer]."""
        assert self.knockout is not None
        return self.knockout.pivot(index="id", columns="layer", values=column).loc[self.rows["id"]].to_numpy()

    def patch_donors(self, span: Spans, layer: int | None = None) -> Donors:
        """Donors come from the whole set, so that an example's result does not depend on the sample."""
        whole, layer = self.whole, choose_layer("layer", layer, self.n_layers)
        right = says_right(whole.under_knockout("p_clean")[:, layer]).tolist() if self.probes else []
        verdicts = dict(zip(whole.rows["id"], right, strict=False))
        return patch_donors(whole.examples, span, verdicts, self.settings.seed)

    def mean(self, site: Site, span: Spans) -> Float[Tensor, "layer 1 d_model"]:
        """The clean activation's mean over the span's tokens in all examples."""
        having = [example for example in self.examples if example.span(span)]
        total = torch.zeros(self.n_layers, 1, self.model["d_model"])

        def add(shard: list[Example]) -> list[int]:
            passes = [Pass(example.probed_tokens(), read=tuple(example.span(span))) for example in shard]

            def work(engine: Engine) -> Tensors:
                found = engine.run(passes, Activations(site, layers=range(self.n_layers)))
                return {"sum": torch.stack([own.float().sum(1, keepdim=True) for own in found]).sum(0)}

            total.add_(self.runner.cached("mean", [site, passes], work)["sum"])
            return [len(one.read) for one in passes]

        counts = self.runner.map(f"{self.name}: mean", having, add, split_into_shards(having, SMALL_SHARD))
        return total / max(sum(counts), 1)

    def read(self, condition: str, layer: int) -> Float[Tensor, "example d_model"]:
        """One layer under one of the run's own conditions."""
        if condition not in self._stored:
            self._stored[condition] = self.store(condition, delay=1)
        return self._stored[condition].layer(layer)

    def passes(self, apply: Callable[[Example], Job]) -> tuple[dict[int, Job], dict[int, str]]:
        """By row: the pass of each example that has one, and why each other has none."""
        passes, skipped = {}, {}
        for row, example in enumerate(self.examples):
            try:
                passes[row] = apply(example)
            except Skip as reason:
                skipped[row] = str(reason)
        return passes, skipped

    def compute(
        self,
        step: str,
        jobs: Mapping[int, Job],
        work: Callable[[Engine, list[Job]], Tensor],
        inputs: object,
        size: int,
        delay: float = 0,
    ) -> dict[int, np.ndarray]:
        """By row, what `work` gives for each job, `size` at a time. The jobs and `inputs` must determine it."""

        def shard(own: list[Job]) -> np.ndarray:
            return self.runner.cached(step, [inputs, own], lambda engine: {"found": work(engine, own)})[
                "found"
            ].numpy()

        shards = split_into_shards([self.examples[row] for row in jobs], size)
        found = self.runner.map(
            f"{self.name}: {step.replace('_', ' ')}", list(jobs.values()), shard, shards, delay
        )
        return dict(zip(jobs, found, strict=True))

    def about(self, row: int) -> dict[str, Any]:
        """What every table of examples says of this one."""
        example = self.examples[row]
        return {"dataset": example.dataset, "id": example.id, "group": example.group}

    def store(self, condition: str, intervention: Intervention | None = None, delay: float = 0) -> Stored:
        """See that the cache holds the probed activations under an intervention, by default the built-in one."""
        intervention = intervention or built_in(self.settings)[condition]
        passes, skipped = self.passes(intervention.bind(self))
        if condition in OWN_CONDITIONS:  # these keep a place for every example
            passes |= {row: Pass(self.examples[row].probed_tokens()) for row in skipped}
        shards = [[row for row in shard if row in passes] for shard in self.shards]
        kind = getattr(intervention, "token", "activations")
        return self.store_passes(condition, passes, shards, delay, kind)._replace(skipped=skipped)

    def store_passes(
        self, step: str, passes: Mapping[int, Pass], shards: Shards, delay: float, kind: str = "activations"
    ) -> Stored:
        """The same for any numbered passes. `shards` holds their numbers."""
        names = []

        def work(rows: list[int]) -> list[int]:
            names.append(self._shard(step, kind, [passes[row] for row in rows]))
            return rows

        self.runner.map(f"{self.name}: {step}", range(max(passes, default=0) + 1), work, shards, delay)
        return Stored(self.runner.cache, names, [row for shard in shards for row in shard], {})

    def effects(
        self, condition: str, intervention: Intervention | None = None, delay: float = 0
    ) -> tuple[pd.DataFrame, Counter[str]]:
        """The condition's rows of the effects table, and how many examples it skipped for each reason."""
        assert self.probes is not None
        stored = self.store(condition, intervention, delay)
        rows = sorted(stored.rows)
        after, fold = np.full((len(self.rows), self.n_layers), np.nan), self.rows["fold"].to_numpy(int)[rows]
        for layer in range(self.n_layers if rows else 0):
            after[rows, layer] = self.probes.p_right(layer, fold, stored.layer(layer))
        kept = [row for row in rows if row not in stored.skipped]
        clean, knocked = (self.under_knockout(column)[kept] for column in ("p_clean", "p_after"))
        table = effects_table(self.name, self.rows["id"][kept], condition, clean, after[kept], knocked)
        return table, Counter(stored.skipped.values())

    def say_skipped(self, what: str, reasons: Counter[str]) -> None:
        for reason, count in reasons.items():
            self.say(f"{what} skips {count} of {len(self.rows)} examples: {reason}.")

    def _shard(self, step: str, kind: str, passes: Sequence[Pass]) -> str:
        site = self.settings.site

        def work(engine: Engine, chosen: Sequence[int]) -> Tensors:
            return {
                "activations": torch.cat(engine.run([passes[at] for at in chosen], Activations(site)), dim=1)
            }

        # Passes that only hide tokens have the short key of format 1, so that its caches are still found.
        modes = {getattr(one.edit, "mode", None) for one in passes if one.edit} or {False}
        plain = len(modes) == 1 and all(one.hidden is not None for one in passes)
        key = [modes.pop(), [(one.tokens, one.hidden) for one in passes]] if plain else [passes]
        return self.runner.ensure(step, kind, [site, *key], work, [[site, one] for one in passes])

"""The passes that find which heads carry a span to the readout. heads.py has the tables and the chart.

The method is ours, and uses the integrated gradients of Sundararajan et al. (arXiv:1703.01365).

1. Each head gets a gate, which moves its pattern from clean (0) to knocked out (1).
2. A head's effect is the gradient of the score on its gate, integrated as all gates go from 0 to 1 together. So the
   effects add up to the full knockout's. The integral gets more steps until they do.
3. The largest heads are knocked out alone.
4. The examples are halved. The top k heads of each half are knocked out together in the other, as are k random heads.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int

from anchorlens.core.seeding import generator
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Fade
from anchorlens.engine.readouts import Gradient, Readout
from anchorlens.patching.measure import Measure, compare
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.tasks import Task
from anchorlens.store.cache import Tensors

_FEWEST_STEPS = 2
_MOST_STEPS = 32
_CLOSE_ENOUGH = 0.03
_TOGETHER = (1, 2, 3, 5, 10, 20, 50, 100, 200, 500)
_SHARD = 64
_EXACT_SHARD = 8

Effects = Float[np.ndarray, "example head"]  # a head is its index in a flattened [layer, head] array
ByExample = Float[np.ndarray, " example"]


class Search(NamedTuple):
    """What the search finds for each example."""

    clean: ByExample
    full: ByExample  # the full knockout's change of the clean score
    effects: Effects
    steps: Int[np.ndarray, " example"]
    exact: Effects  # NaN for a head that was not knocked out alone
    chosen_elsewhere: Bool[np.ndarray, "example head"]  # the top heads of the other half
    halves: Int[np.ndarray, " example"]
    sizes: list[int]
    top: Float[np.ndarray, "example size"]
    random: Float[np.ndarray, "example size"]


@dataclass(frozen=True)
class _HeadTask(Task[Any]):
    """Its passes hold the full knockout. `shape` counts the layers and the heads in each."""

    readout: Readout
    shape: tuple[int, int]


@dataclass(frozen=True)
class FullKnockout(_HeadTask):
    kind = "full_knockout"

    def compute(self, engine: Engine, items: list[Any]) -> Tensors:
        return {"scores": compare(engine, items, [[blocked.edit] for blocked in items], self.readout)}

    def released_inputs(self, items: list[Any]) -> object:
        return [[self.readout, self.shape, ()], items]


@dataclass(frozen=True)
class IntegrateGradients(_HeadTask):
    """By Gauss's rule, which needs fewer steps than even ones."""

    kind = "screening_heads"
    steps: int

    def compute(self, engine: Engine, items: list[Any]) -> Tensors:
        points, weights = np.polynomial.legendre.leggauss(self.steps)
        faded = []
        for blocked, point in product(items, points):
            gates = torch.full(self.shape, (point + 1) / 2, dtype=torch.float32)
            faded.append(replace(blocked, edit=Fade(blocked.edit, gates)))
        slopes = torch.stack(engine.run(faded, Gradient(self.readout, torch.flatten)))
        by_step = slopes.double().unflatten(0, (len(items), self.steps))
        return {"effects": torch.from_numpy(weights / 2) @ by_step}

    def released_inputs(self, items: list[Any]) -> object:
        return [[self.readout, self.shape, self.steps], items]


@dataclass(frozen=True)
class KnockOutHeads(_HeadTask):
    """An item is a pass and its own sets of heads. The `shared` sets are knocked out in every pass, before those."""

    kind = "checking_heads"
    shared: list[list[int]]

    def compute(self, engine: Engine, items: list[Any]) -> Tensors:
        pairs = list(product(*map(range, self.shape)))
        edits = []
        for blocked, head_sets in items:
            edits.append(
                [blocked.edit.in_heads(pairs[head] for head in heads) for heads in self.shared + head_sets]
            )
        return {"scores": compare(engine, [blocked for blocked, _ in items], edits, self.readout)}

    def released_inputs(self, items: list[Any]) -> object:
        return [[self.readout, self.shape, self.shared], items]


def ranking(effects: Float[np.ndarray, " head"]) -> Int[np.ndarray, " head"]:
    """The heads that push furthest in the direction of their sum come first."""
    return np.argsort(-effects if effects.sum() > 0 else effects, kind="stable")


class HeadSearch:
    """The search among the examples of one verdict. `passes` hold the full knockout of each of their rows."""

    def __init__(self, examples: ExampleSet, measure: Measure, passes: dict[int, Any]) -> None:
        self.examples = examples
        self.passes = passes
        self.readout = measure.readout
        self.shape = (len(measure.layers), examples.model["n_heads"])
        self.n_heads = math.prod(self.shape)

    def run(self, top: int, exact: bool) -> Search:
        clean, blocked = self._compute(FullKnockout(self.readout, self.shape), self.passes).T
        full = blocked - clean
        effects, steps = self._screen(full)
        mean = effects.mean(0)
        top = min(top, self.n_heads)
        halves = self._halves()
        # With a single subject there is no other half. Its own heads stand in, and it is too small for a curve.
        other_means = [effects[halves != half].mean(0) if halves.any() else mean for half in (0, 1)]
        chosen_elsewhere = np.zeros(effects.shape, bool)
        if halves.any():
            for index, half in enumerate(halves):
                chosen_elsewhere[index, _largest(other_means[half], top)] = True

        checked = np.arange(self.n_heads) if exact else _largest(mean, top)
        sizes = [*(size for size in _TOGETHER if size < top), top]
        alone, together, by_chance = self._knock_out(checked, [other_means[half] for half in halves], sizes)
        exact_effects = np.full(effects.shape, np.nan)
        exact_effects[:, checked] = alone
        return Search(
            clean, full, effects, steps, exact_effects, chosen_elsewhere, halves, sizes, together, by_chance
        )

    def _screen(self, full: ByExample) -> tuple[Effects, Int[np.ndarray, " example"]]:
        """The effects, and the steps that each example took. Those that add up worst get more steps first."""
        rows = np.array(list(self.passes))
        steps = np.full(len(full), _FEWEST_STEPS)
        effects = self._integrate(rows, _FEWEST_STEPS)
        # Where the examples' effects cancel out, no number of steps need come within a share of their mean.
        allowed = _CLOSE_ENOUGH * max(abs(full.mean()), 0.1 * np.abs(full).mean())
        while True:
            errors = effects.sum(1) - full
            worst = _largest(np.where(steps < _MOST_STEPS, errors, 0), math.ceil(len(full) / 8))
            worst = worst[steps[worst] < _MOST_STEPS]
            if not abs(errors.mean()) > allowed or not len(worst):
                return effects, steps
            steps[worst] *= 2
            for n_steps in np.unique(steps[worst]).tolist():
                again = worst[steps[worst] == n_steps]
                effects[again] = self._integrate(rows[again], n_steps, delay=2)

    def _integrate(self, rows: Int[np.ndarray, " example"], steps: int, delay: float = 0) -> Effects:
        passes = {row: self.passes[row] for row in rows.tolist()}
        return self._compute(IntegrateGradients(self.readout, self.shape, steps), passes, delay=delay)

    def _halves(self) -> Int[np.ndarray, " example"]:
        """0 or 1 for each example. A subject's examples stay together."""
        seed = self.examples.settings.seed
        groups = [str(self.examples.examples[row].group) for row in self.passes]
        order = sorted(set(groups), key=lambda group: generator(seed, "half", group).random())
        half_of = {group: index % 2 for index, group in enumerate(order)}
        return np.array([half_of[group] for group in groups])

    def _knock_out(
        self,
        alone: Int[np.ndarray, " head"],
        choosers: Sequence[Float[np.ndarray, " head"]],
        sizes: list[int],
    ) -> list[Float[np.ndarray, "example knockout"]]:
        """The exact effects of each head `alone`, of the top heads by each example's chooser, and of random heads."""
        items = {}
        for (row, blocked), chooser in zip(self.passes.items(), choosers, strict=True):
            random = generator(self.examples.settings.seed, "heads", self.examples.examples[row].id)
            orders = (ranking(chooser).tolist(), random.sample(range(self.n_heads), sizes[-1]))
            items[row] = (blocked, [order[:size] for order in orders for size in sizes])
        task = KnockOutHeads(self.readout, self.shape, [[head] for head in alone.tolist()])
        scores = self._compute(task, items, _EXACT_SHARD)
        return np.split(scores[:, 1:] - scores[:, :1], [len(alone), len(alone) + len(sizes)], axis=1)

    def _compute(
        self, task: _HeadTask, items: Mapping[int, Any], shard_size: int = _SHARD, delay: float = 0
    ) -> Float[np.ndarray, "item value"]:
        values = self.examples.compute(task, items, shard_size, delay=delay).by_item()
        return np.stack([values[row].numpy() for row in items])


def _largest(effects: Float[np.ndarray, " head"], count: int) -> Int[np.ndarray, " count"]:
    return np.argsort(-np.abs(effects), kind="stable")[:count]

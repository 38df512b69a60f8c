"""Which heads carry a span to the readout.

The method is ours, and uses the integrated gradients of Sundararajan et al. (arXiv:1703.01365).

1. Each head gets a gate, which moves its pattern from clean (0) to knocked out (1).
2. A head's effect is the gradient of the score on its gate, integrated as all gates go from 0 to 1 together. So the
   effects add up to the full knockout's. The integral gets more steps until they do.
3. The largest heads are knocked out alone.
4. The examples are halved. The top k heads of each half are knocked out together in the other, as are k random heads.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.analysis import heads as analysis
from anchorlens.core.errors import check_choice
from anchorlens.core.seeding import generator
from anchorlens.core.settings import check_integer
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Fade
from anchorlens.engine.readouts import Gradient
from anchorlens.patching.measure import Measure, compare
from anchorlens.patching.plan import Blocking, Tables
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.estimates import ratio
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.pathways import says_right
from anchorlens.stats.tables import HEAD_COLUMNS, HEAD_SCORE_COLUMNS, build, from_rows

_FEWEST_STEPS, _MOST_STEPS = 2, 32
_CLOSE_ENOUGH = 0.03
_TOGETHER = (1, 2, 3, 5, 10, 20, 50, 100, 200, 500)
_SHARD, _EXACT_SHARD = 64, 8


@dataclass(frozen=True, kw_only=True)
class HeadSearch(Blocking):
    keys = analysis.KEYS
    top: int
    exact: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("top", self.top, 1)
        check_choice("exact", self.exact, (False, True))

    def run(self, examples: ExampleSet) -> Tables:
        measure, (passes, skipped) = self.measure(examples), examples.passes(self.prepare(examples))
        examples.say_skipped("the search for heads", Counter(skipped.values()))
        verdicts = np.full(len(examples.rows), "all")
        if measure.probes:
            verdicts = np.where(
                says_right(examples.under_knockout("p_clean")[:, self.read_layer]), "right", "wrong"
            )
        about, maps = self.columns | measure.columns, []
        scores = [about | examples.about(row) | {"skipped": why} for row, why in skipped.items()]
        for verdict in sorted(set(verdicts[list(passes)].tolist())):
            own = {row: one for row, one in passes.items() if verdicts[row] == verdict}
            by_head, by_example = _Search(examples, measure, own).run(self.top, self.exact)
            maps.append(about | by_head | {"dataset": examples.name, "verdict": verdict})
            scores += [about | row | {"verdict": verdict} for row in by_example]
        return {
            analysis.HEADS: build(maps, HEAD_COLUMNS),
            analysis.SCORES: from_rows(scores, HEAD_SCORE_COLUMNS),
        }


class _Search:
    """The search among the examples of one verdict. `passes` hold the full knockout. A head is an index of `pairs`."""

    def __init__(self, examples: ExampleSet, measure: Measure, passes: dict[int, Any]) -> None:
        self.examples, self.readout, self.passes = examples, measure.readout, passes
        self.shape = (len(measure.layers), examples.model["n_heads"])
        self.pairs = list(product(*map(range, self.shape)))
        self.groups = [str(examples.examples[row].group) for row in passes]

    def run(self, top: int, exact: bool) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
        """The map's columns, and the rows of the examples."""
        clean, full = self.full_knockout()
        effects, steps = self.screen(full)
        top, halves, mean = min(top, len(self.pairs)), self.halves(), effects.mean(0)
        sizes = [*(k for k in _TOGETHER if k < top), top]
        # With a single subject there is no other half. Its own heads stand in, and it is too small for a curve.
        others = [effects[halves != half].mean(0) if halves.any() else mean for half in (0, 1)]
        checked = np.arange(len(mean)) if exact else _largest(mean, top)
        by_head = np.full(effects.shape, np.nan)
        by_head[:, checked], together, by_chance = self.check(
            checked, [others[half] for half in halves], sizes
        )
        chosen = (
            np.stack([np.isin(np.arange(len(mean)), _largest(one, top)) for one in others])[halves]
            & halves.any()
        )
        held_out = ratio(np.where(chosen, by_head, 0).sum(0), chosen.sum(0))
        interval, (layer, head) = Bootstrap(self.groups).mean(effects).interval(), np.array(self.pairs).T
        columns = {"layer": layer, "head": head, "effect": mean, "low": interval.low, "high": interval.high}
        columns |= {
            "exact": by_head.mean(0),
            "held_out": held_out,
            "full": full.mean(),
            "n": len(full),
            "steps": steps,
        }
        return columns, (
            self.examples.about(row)
            | {"half": halves[at], "clean": clean[at], "full": full[at], "total": effects[at].sum()}
            | {"k": k, "top": together[at, size], "random": by_chance[at, size]}
            for at, row in enumerate(self.passes)
            for size, k in enumerate(sizes)
        )

    def full_knockout(self) -> tuple[Float[np.ndarray, " example"], Float[np.ndarray, " example"]]:
        """The clean score, and the knockout's change of it."""

        def work(engine: Engine, passes: list[Any]) -> Tensor:
            return compare(engine, passes, [[one.edit] for one in passes], self.readout)

        clean, after = self._compute("full_knockout", self.passes, work, (), _SHARD).T
        return clean, after - clean

    def screen(self, full: Float[np.ndarray, " example"]) -> tuple[Float[np.ndarray, "example head"], float]:
        """The effects, and the mean number of steps. The examples that add up worst get more steps first."""
        rows, steps = np.array(list(self.passes)), np.full(len(full), _FEWEST_STEPS)
        effects = self.integrate(rows, _FEWEST_STEPS)
        # Where the examples' effects cancel out, no number of steps need come within a share of their mean.
        allowed = _CLOSE_ENOUGH * max(abs(full.mean()), 0.1 * np.abs(full).mean())
        while abs((errors := effects.sum(1) - full).mean()) > allowed:
            worst = _largest(np.where(steps < _MOST_STEPS, errors, 0), math.ceil(len(full) / 8))
            if not len(worst := worst[steps[worst] < _MOST_STEPS]):
                break
            steps[worst] *= 2
            for count in np.unique(steps[worst]).tolist():
                own = worst[steps[worst] == count]
                effects[own] = self.integrate(rows[own], count, delay=2)
        return effects, float(steps.mean())

    def integrate(
        self, rows: Int[np.ndarray, " example"], steps: int, delay: float = 0
    ) -> Float[np.ndarray, "example head"]:
        """By Gauss's rule, which needs fewer steps than even ones."""
        points, weights = np.polynomial.legendre.leggauss(steps)

        def work(engine: Engine, passes: list[Any]) -> Tensor:
            faded = [
                replace(one, edit=Fade(one.edit, torch.full(self.shape, (at + 1) / 2, dtype=torch.float32)))
                for one, at in product(passes, points)
            ]
            slopes = torch.stack(engine.run(faded, Gradient(self.readout, torch.flatten)))
            return torch.from_numpy(weights / 2) @ slopes.double().unflatten(0, (len(passes), steps))

        jobs = {row: self.passes[row] for row in rows.tolist()}
        return self._compute("screening_heads", jobs, work, steps, _SHARD, delay)

    def halves(self) -> Int[np.ndarray, " example"]:
        """0 or 1 for each example. A subject's examples stay together."""
        seed = self.examples.settings.seed
        order = sorted(set(self.groups), key=lambda group: generator(seed, "half", group).random())
        half = {group: at % 2 for at, group in enumerate(order)}
        return np.array([half[group] for group in self.groups])

    def check(
        self,
        alone: Int[np.ndarray, " head"],
        choosers: Sequence[Float[np.ndarray, " head"]],
        sizes: list[int],
    ) -> list[Float[np.ndarray, "example knockout"]]:
        """The exact effects of each head `alone`, of the top heads by each example's chooser, and of random heads."""
        singles, jobs = [[head] for head in alone.tolist()], {}
        for (row, one), chooser in zip(self.passes.items(), choosers, strict=True):
            draw = generator(self.examples.settings.seed, "heads", self.examples.examples[row].id)
            orders = (analysis.ranking(chooser).tolist(), draw.sample(range(len(self.pairs)), sizes[-1]))
            jobs[row] = (one, [order[:k] for order in orders for k in sizes])

        def work(engine: Engine, own: list[Any]) -> Tensor:
            edits = [
                [one.edit.in_heads(self.pairs[head] for head in heads) for heads in singles + sets]
                for one, sets in own
            ]
            return compare(engine, [one for one, _ in own], edits, self.readout)

        scores = self._compute("checking_heads", jobs, work, singles, _EXACT_SHARD)
        return np.split(scores[:, 1:] - scores[:, :1], [len(alone), len(alone) + len(sizes)], axis=1)

    def _compute(
        self, step: str, jobs: dict[int, Any], work: Any, inputs: object, size: int, delay: float = 0
    ) -> np.ndarray:
        found = self.examples.compute(step, jobs, work, [self.readout, self.shape, inputs], size, delay)
        return np.stack(list(found.values()))


def _largest(effects: Float[np.ndarray, " head"], count: int) -> Int[np.ndarray, " count"]:
    return np.argsort(-np.abs(effects), kind="stable")[:count]

"""Pathway Reweighting: a probe on the pass with attention from answer to question times 1 + g·a − (1 − g)·b.

From Luo et al. (arXiv:2601.07422). The model is frozen throughout.

1. a and b, one of each per layer, start at 0. They take a fixed number of Adam steps on the plain probe's
   cross-entropy. Each example is read by a probe that never saw it: one that had would have no error to fix.
2. The probe is fitted again on the reweighted activations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Position, Site
from anchorlens.detectors.platt import Features, Scores, Weights, calibrated
from anchorlens.detectors.training import Fit, Method, Training, p_q_anchored
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass, Scale, Target, alike
from anchorlens.engine.readouts import Activations, Gradient, ProbeLoss
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.tasks import Task, probed_pass
from anchorlens.probes.crossfit import cross_fit, project
from anchorlens.store.cache import Tensors

STEPS = 16
EXAMPLES_A_STEP = 32
LEARNING_RATE = 0.05
_GROUP_SIZE = 16

Strengths = Float[Tensor, "2 layer"]  # a and b, from layer 0 up to the one that is read


@dataclass(frozen=True)
class ReadReweighted(Task[list[Pass]]):
    """An item is one example's pass under each variant. Each is read at that variant's layer."""

    kind = "reweighted"
    site: Site
    layers: list[int]

    @property
    def _readout(self) -> Activations:
        return Activations(self.site, layers=sorted(set(self.layers)))

    def compute(self, engine: Engine, items: list[list[Pass]]) -> Tensors:
        readout = self._readout
        by_pass = torch.stack(
            [span.mean(1, keepdim=True) for span in engine.run(list(chain(*items)), readout)]
        )
        by_example = by_pass.unflatten(0, (len(items), -1))
        layer_indices = [sorted(set(self.layers)).index(layer) for layer in self.layers]
        return {"activations": by_example[:, range(len(self.layers)), layer_indices, 0].contiguous()}

    def released_inputs(self, items: list[list[Pass]]) -> object:
        return [self._readout, list(chain(*items))]


@dataclass(frozen=True)
class StrengthGradients(Task[tuple[int, Example]]):
    """Each split's gradient of the loss, summed over its training examples. An item is a row and its example.

    `row_roles` holds, for each split, every row's gate, the probe that scores it, and whether it trains.
    """

    kind = "strengths"
    site: Site
    strengths: list[Strengths]
    probes: list[Float[Tensor, "probe feature_and_bias"]]
    row_roles: list[Float[Tensor, "3 row"]]
    position: Position = "answer"

    def compute(self, engine: Engine, items: list[tuple[int, Example]]) -> Tensors:
        layers = [strengths.shape[1] - 1 for strengths in self.strengths]
        passes = []
        gates = []
        for (row, example), split in product(items, range(len(self.strengths))):
            gate, scorer, trains = self.row_roles[split][:, row].tolist()
            if trains:
                probe = self.probes[split][int(scorer)]
                target = Target(layers[split], probe[:-1], float(probe[-1]), bool(example.correct))
                passes.append(_pass(example, self.position, self.strengths[split], gate, target))
                gates.append((split, gate))
        readout = Gradient(ProbeLoss(self.site, layers=sorted(set(layers))), torch.flatten)
        totals = [torch.zeros_like(strengths) for strengths in self.strengths]
        for (split, gate), on_factor in zip(gates, engine.run(passes, readout), strict=True):
            # The chain rule, through factor = 1 + g·a − (1 − g)·b.
            totals[split] += torch.stack([gate * on_factor, (gate - 1) * on_factor])
        return {str(split): total for split, total in enumerate(totals)}

    def released_inputs(self, items: list[tuple[int, Example]]) -> object:
        if self.position == "mean":
            return None
        rows, examples = zip(*items, strict=True)
        return [self.site, rows, examples, self.strengths, self.probes, self.row_roles]


def fit(training: Training) -> list[Fit]:
    learned = Learner(training).learn()
    variants = [(strengths, plain.p_q) for strengths, plain in zip(learned, training.plains, strict=True)]
    by_split = reweighted(training.examples, variants)
    fits = []
    for plain, strengths, activations in zip(training.plains, learned, by_split, strict=True):
        [probe] = cross_fit(training.fitter(activations), [plain.split], penalty=plain.penalty)
        weights = {"strengths": strengths.numpy(), "reweighted_probe": probe.final}
        fits.append(Fit(weights, probe.held_out(activations)[:, None]))
    return fits


def features(weights: Weights, examples: ExampleSet) -> Features:
    strengths = torch.tensor(weights["strengths"])
    gates = p_q_anchored(weights, examples)
    [activations] = reweighted(examples, [(strengths, gates)])
    return project(weights["reweighted_probe"][None], activations)


def reweighted(
    examples: ExampleSet, variants: Sequence[tuple[Strengths, Scores]]
) -> Float[Tensor, "variant example d_model"]:
    """Every example's probed activation, under each variant's strengths and gates, at that variant's layer."""
    task = ReadReweighted(examples.settings.site, [strengths.shape[1] - 1 for strengths, _ in variants])
    passes = [
        [_pass(example, examples.settings.position, strengths, gates[row]) for strengths, gates in variants]
        for row, example in enumerate(examples.examples)
    ]
    computed = examples.runner.compute(
        task, passes, examples.shards, label=f"{examples.name}: reweighted pass"
    )
    return torch.stack(list(computed.by_item().values()), dim=1)


class Learner:
    """Trains the strengths of all splits in the same passes. A split's loss has only its training rows."""

    def __init__(self, training: Training) -> None:
        self.examples = training.examples
        self.plains = training.plains
        # Calibrated, or the strengths would be spent on making an underconfident probe surer.
        self.weights = [torch.tensor(calibrated(plain.probe, plain.logit).weights) for plain in self.plains]
        self.strengths = [torch.zeros(2, plain.layer + 1) for plain in self.plains]
        self._row_roles = [
            torch.tensor(np.stack([plain.p_q, plain.split.scorer, plain.split.train]))
            for plain in self.plains
        ]

    def learn(self) -> list[Strengths]:
        optimiser = torch.optim.Adam(self.strengths, lr=LEARNING_RATE)
        with self.examples.runner.progress.bar(f"{self.examples.name}: reweighting", STEPS, "step") as bar:
            for rows in self._steps():
                for strengths, gradient in zip(self.strengths, self.gradients(rows), strict=True):
                    strengths.grad = gradient
                optimiser.step()
                for strengths in self.strengths:
                    strengths.clamp_(min=0)
                    strengths[1].clamp_(max=1)  # b above 1 would make attention negative
                bar.update()
        return [strengths.detach() for strengths in self.strengths]

    def gradients(self, rows: Sequence[int]) -> list[Strengths]:
        """They go through the cache, so a stop loses one step at most."""
        settings = self.examples.settings
        task = StrengthGradients(
            settings.site, self.strengths, self.weights, self._row_roles, settings.position
        )
        items = [(row, self.examples.examples[row]) for row in rows]
        [shard] = self.examples.runner.compute(task, items).shards()
        return [shard[str(split)] for split in range(len(self.plains))]

    def _steps(self) -> Iterator[list[int]]:
        """The rows of each step, in a seeded order that no label affects. Answers that start together run faster."""
        examples = self.examples.examples
        tokens = [example.probed_tokens() for example in examples]
        shapes = []  # where the answer starts, and roughly how many tokens follow
        for example, ids in zip(examples, tokens, strict=True):
            start = example.answer_positions[0]
            shapes.append((start, (len(ids) - start) // 5))
        order = sorted(range(len(examples)), key=lambda row: (shapes[row], len(tokens[row]), tokens[row]))
        groups = []
        for indices in alike(shapes[row] for row in order):
            rows = [order[index] for index in indices]
            for first in range(0, len(rows), _GROUP_SIZE):
                groups.append(rows[first : first + _GROUP_SIZE])
        generator(self.examples.settings.probe_seed, "reweighting").shuffle(groups)
        stream = cycle(groups)
        for _ in range(STEPS):
            step: list[int] = []
            while len(step) < min(EXAMPLES_A_STEP, len(examples)):
                step += next(stream)
            yield step


def _pass(
    example: Example, position: Position, strengths: Strengths, gate: float, target: Target | None = None
) -> Pass:
    factor = 1 + float(gate) * strengths[0] - (1 - float(gate)) * strengths[1]
    edit = Scale(example.answer_positions, example.blocked_positions, factor[:, None, None, None])
    return probed_pass(example, position, edit, target)


METHODS = {
    "reweighting": Method(
        features,
        fit,
        passes=2,
        runs_model=True,
        uses_spans=True,
        edits_answer=True,
        meaning="a probe on a pass with rescaled attention from the answer to the question",
    )
}

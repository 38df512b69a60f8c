"""Pathway Reweighting: a probe on the pass with attention from answer to question times 1 + g·a − (1 − g)·b.

From Luo et al. (arXiv:2601.07422). The model is frozen throughout.

1. a and b, one of each per layer, start at 0. They take a fixed number of Adam steps on the plain probe's
   cross-entropy. Each example is read by a probe that never saw it: one that had would have no error to fix.
2. The probe is fitted again on the reweighted activations.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle, product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.detectors.platt import Features, Scores, Weights, calibrated
from anchorlens.detectors.training import Fit, Method, Training, p_q_anchored
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass, Scale, Target, alike
from anchorlens.engine.readouts import Activations, Gradient, ProbeLoss
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import cross_fit, project
from anchorlens.store.cache import Tensors

STEPS = 16
EXAMPLES_A_STEP = 32
LEARNING_RATE = 0.05
_GROUP = 16

Strengths = Float[Tensor, "2 layer"]  # a and b, from layer 0 up to the one that is read


def fit(training: Training) -> list[Fit]:
    examples, learner, fits = training.examples, Learner(training), []
    learned = learner.learn()
    variants = [(own, plain.p_q) for own, plain in zip(learned, training.plains, strict=True)]
    for index, found in enumerate(reweighted(examples, variants)):
        plain = training.plains[index]
        [probe] = cross_fit(training.fitter(found), [plain.split], penalty=plain.penalty)
        weights = {"strengths": learned[index].numpy(), "reweighted_probe": probe.final}
        fits.append(Fit(weights, probe.held_out(found)[:, None]))
    return fits


def features(weights: Weights, examples: ExampleSet) -> Features:
    variant = torch.tensor(weights["strengths"]), p_q_anchored(weights, examples)
    return project(weights["reweighted_probe"][None], reweighted(examples, [variant])[0])


def reweighted(
    examples: ExampleSet, variants: Sequence[tuple[Strengths, Scores]]
) -> Float[Tensor, "variant example d_model"]:
    """Every example's probed activation, under each variant's strengths and gates, at that variant's layer."""
    layers = [strengths.shape[1] - 1 for strengths, _ in variants]
    read = sorted(set(layers))
    readout = Activations(examples.settings.site, layers=read)

    def work(rows: list[int]) -> Tensor:
        passes = [_pass(examples.examples[row], own, gate[row]) for row in rows for own, gate in variants]

        def compute(engine: Engine) -> Tensors:
            found = torch.stack(engine.run(passes, readout)).unflatten(0, (len(rows), -1))
            return {
                "activations": found[:, range(len(layers)), list(map(read.index, layers)), 0].contiguous()
            }

        return examples.runner.cached("reweighted", [readout, passes], compute)["activations"]

    label, rows = f"{examples.name}: reweighted pass", range(len(examples.rows))
    return torch.stack(examples.runner.map(label, rows, work, examples.shards), dim=1)


class Learner:
    """Trains the strengths of all splits in the same passes. A split's loss has only its training rows."""

    def __init__(self, training: Training) -> None:
        self.examples, self.plains = training.examples, training.plains
        # Calibrated, or the strengths would be spent on making an underconfident probe surer.
        self.weights = [torch.tensor(calibrated(plain.probe, plain.logit).weights) for plain in self.plains]
        self.strengths = [torch.zeros(2, plain.layer + 1) for plain in self.plains]

    def learn(self) -> list[Strengths]:
        """Each step's gradients go through the cache, so a stop loses one step at most."""
        optimiser, runner = torch.optim.Adam(self.strengths, lr=LEARNING_RATE), self.examples.runner
        by_row = [
            torch.tensor(np.stack([plain.p_q, plain.split.scorer, plain.split.train]))
            for plain in self.plains
        ]

        def work(rows: list[int], engine: Engine) -> Tensors:
            return {str(index): own for index, own in enumerate(self.gradients(engine, rows))}

        with runner.progress.bar(f"{self.examples.name}: reweighting", STEPS, "step") as bar:
            for rows in self._steps():
                chosen = [self.examples.examples[row] for row in rows]
                inputs = [runner.settings.site, rows, chosen, self.strengths, self.weights, by_row]
                gradients = runner.cached("strengths", inputs, partial(work, rows))
                for index, strengths in enumerate(self.strengths):
                    strengths.grad = gradients[str(index)]
                optimiser.step()
                for strengths in self.strengths:
                    strengths.clamp_(min=0)[1].clamp_(max=1)  # b above 1 would make attention negative
                bar.update()
        return [strengths.detach() for strengths in self.strengths]

    def gradients(self, engine: Engine, rows: Sequence[int]) -> list[Strengths]:
        """Each split's gradient of the loss, summed over its training examples among `rows`."""
        passes, cells, totals = [], [], [torch.zeros_like(strengths) for strengths in self.strengths]
        for row, (index, plain) in product(rows, enumerate(self.plains)):
            if plain.split.train[row]:
                example, line = self.examples.examples[row], self.weights[index][plain.split.scorer[row]]
                target = Target(plain.layer, line[:-1], float(line[-1]), bool(example.correct))
                passes.append(_pass(example, self.strengths[index], plain.p_q[row], target))
                cells.append((row, index))
        layers = sorted({plain.layer for plain in self.plains})
        readout = Gradient(ProbeLoss(self.examples.settings.site, layers=layers), torch.flatten)
        for (row, index), on_factor in zip(cells, engine.run(passes, readout), strict=True):
            gate = float(self.plains[index].p_q[row])
            totals[index] += torch.stack([gate * on_factor, (gate - 1) * on_factor])
        return totals

    def _steps(self) -> Iterator[list[int]]:
        """The rows of each step, in a seeded order that no label affects. Answers that start together run faster."""
        examples = self.examples.examples
        tokens = [example.probed_tokens() for example in examples]
        starts = [example.answer_positions[0] for example in examples]
        kinds = [(start, (len(own) - start) // 5) for own, start in zip(tokens, starts, strict=True)]
        order = sorted(range(len(examples)), key=lambda row: (kinds[row], len(tokens[row]), tokens[row]))
        groups = [
            [order[at] for at in same[first : first + _GROUP]]
            for same in alike(kinds[row] for row in order)
            for first in range(0, len(same), _GROUP)
        ]
        generator(self.examples.settings.probe_seed, "reweighting").shuffle(groups)
        stream = cycle(groups)
        for _ in range(STEPS):
            step: list[int] = []
            while len(step) < min(EXAMPLES_A_STEP, len(examples)):
                step += next(stream)
            yield step


def _pass(example: Example, strengths: Strengths, gate: float, target: Target | None = None) -> Pass:
    factor = 1 + float(gate) * strengths[0] - (1 - float(gate)) * strengths[1]
    edit = Scale(example.answer_positions, example.blocked_positions, factor[:, None, None, None])
    return Pass(example.probed_tokens(), edit, target=target)


METHODS = {
    "reweighting": Method(features, fit, passes=2, runs_model=True, uses_spans=True, edits_answer=True)
}

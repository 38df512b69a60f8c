"""Pathway Reweighting: a probe on the pass with attention from answer to question times 1 + g·a − (1 − g)·b.

1. a and b, one of each a layer, start at 0. They take a fixed number of Adam steps on the plain probe's
   cross-entropy. Each example is read by a probe that never saw it: one that had would have no error to fix.
2. The probe is fitted again on the reweighted activations. The model is frozen throughout.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import cycle

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features, Weights, calibrated, fit_probes, project
from anchorlens.detectors.reweighted_pass import Passage, Variant, batches, read
from anchorlens.detectors.training import Fit, Training, p_q_anchored
from anchorlens.seeding import generator
from anchorlens.store.cache import Tensors

STEPS = 16
EXAMPLES_A_STEP = 32
LEARNING_RATE = 0.05
_BATCHES_A_SHARD = 32


def fit(training: Training) -> list[Fit]:
    evidence, passages = training.evidence, _passages(training.evidence)
    learner = Learner(training, passages)
    strengths = evidence.cache.load(evidence.cache.ensure("strengths", learner.inputs(), learner.learn))
    variants = [Variant(strengths[str(index)], basis.p_q) for index, basis in enumerate(training.bases)]
    fits = []
    for basis, variant, found in zip(
        training.bases, variants, reweighted(evidence, passages, variants).unbind(1), strict=True
    ):
        probe = fit_probes(training.solver(found), [basis.split], training.correct, penalty=basis.penalty)[0]
        weights = {"strengths": variant.strengths.numpy(), "reweighted_probe": probe.final}
        fits.append(Fit(weights, probe.held_out(found)[:, None]))
    return fits


def features(weights: Weights, evidence: Evidence) -> Features:
    variant = Variant(torch.tensor(weights["strengths"]), p_q_anchored(weights, evidence))
    return project(
        weights["reweighted_probe"][None], reweighted(evidence, _passages(evidence), [variant])[:, 0]
    )


def reweighted(
    evidence: Evidence, passages: list[Passage], variants: list[Variant]
) -> Float[Tensor, "example variant d_model"]:
    """Every example's probed activation under every variant, shard by shard through the cache."""
    site, parts, found = evidence.settings.site, batches(passages), []

    def work(examples: Sequence[int]) -> list[Tensor]:
        cells = [(example, variant) for example in examples for variant in range(len(variants))]
        return list(read(evidence.engine(), site, passages, variants, cells).split(len(variants)))

    def compute(shard: list[list[int]]) -> Tensors:
        rows = [row for batch in shard for row in evidence.engine().in_chunks(batch, work)]
        return {"activations": torch.stack(rows)}

    with evidence.progress.bar(f"{evidence.name}: reweighted pass", len(passages)) as bar:
        for first in range(0, len(parts), _BATCHES_A_SHARD):
            shard = parts[first : first + _BATCHES_A_SHARD]
            members = [example for batch in shard for example in batch]
            inputs = [
                site,
                [astuple(passages[example]) for example in members],
                [(variant.strengths.tolist(), variant.gate[members].tolist()) for variant in variants],
            ]
            name = evidence.cache.ensure("reweighted", inputs, partial(compute, shard))
            found.append(evidence.cache.load(name)["activations"])
            bar.update(len(members))
    return torch.cat(found)[np.argsort([example for batch in parts for example in batch])]


class Learner:
    """Trains the strengths of all splits in the same passes. A split's loss has only its training rows."""

    def __init__(self, training: Training, passages: list[Passage]) -> None:
        self.evidence, self.bases, self.correct = training.evidence, training.bases, training.correct
        self.passages = passages
        # Calibrated, or the strengths would be spent on making an underconfident probe surer.
        self.lines = [
            calibrated(basis.probe, basis.logit, self.correct, basis.split.train).lines
            for basis in self.bases
        ]
        self.variants = [
            Variant(torch.zeros(2, basis.layer + 1, requires_grad=True), basis.p_q) for basis in self.bases
        ]

    def inputs(self) -> list[object]:
        """All that the strengths depend on, to name them in the cache."""
        arrays = [self.correct, *self.lines]
        arrays += [part for basis in self.bases for part in (basis.p_q, basis.split.scorer)]
        return [
            (STEPS, EXAMPLES_A_STEP, LEARNING_RATE, self.evidence.settings.site),
            (self.evidence.settings.probe_seed, [basis.layer for basis in self.bases]),
            [astuple(passage) for passage in self.passages],
            hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest(),
        ]

    def learn(self) -> Tensors:
        strengths = [variant.strengths for variant in self.variants]
        optimiser = torch.optim.Adam(strengths, lr=LEARNING_RATE)
        with self.evidence.progress.bar(f"{self.evidence.name}: reweighting", STEPS, "step") as bar:
            for step in self._steps():
                found = [
                    gradients
                    for batch in step
                    for gradients in self.evidence.engine().in_chunks(batch, self.gradients)
                ]
                for index, part in enumerate(strengths):
                    part.grad = torch.stack([gradients[index] for gradients in found]).sum(dim=0)
                optimiser.step()
                with torch.no_grad():
                    for part in strengths:
                        part.clamp_(min=0)[1].clamp_(max=1)  # b above 1 would make attention negative
                bar.update()
        return {str(index): part.detach() for index, part in enumerate(strengths)}

    def gradients(self, examples: Sequence[int]) -> list[list[Tensor]]:
        """Each split's gradient of the summed loss, in equal shares for the examples."""
        strengths = [variant.strengths for variant in self.variants]
        with torch.enable_grad():
            # Not backward(), which would also leave gradients on the model's weights.
            found = torch.autograd.grad(self.loss(examples), strengths, materialize_grads=True)
        return [[gradient / len(examples) for gradient in found]] * len(examples)

    def loss(self, examples: Sequence[int]) -> Float[Tensor, ""]:
        cells = [
            (example, index)
            for example in examples
            for index, basis in enumerate(self.bases)
            if basis.split.train[example]
        ]
        engine, site = self.evidence.engine(), self.evidence.settings.site
        found = read(engine, site, self.passages, self.variants, cells, grad=True)
        lines = torch.tensor(
            np.stack([self.lines[index][self.bases[index].split.scorer[example]] for example, index in cells])
        )
        labels = torch.tensor([float(self.correct[example]) for example, _ in cells], dtype=torch.float64)
        logits = (found.double() * lines[:, :-1]).sum(dim=-1) + lines[:, -1]
        return binary_cross_entropy_with_logits(logits, labels, reduction="sum")

    def _steps(self) -> Iterator[list[list[int]]]:
        """The batches of each step, in a seeded order that no label affects."""
        parts = batches(self.passages)
        generator(self.evidence.settings.probe_seed, "reweighting").shuffle(parts)
        stream = cycle(parts)
        for _ in range(STEPS):
            step: list[list[int]] = []
            while sum(map(len, step)) < min(EXAMPLES_A_STEP, len(self.passages)):
                step.append(next(stream))
            yield step


def _passages(evidence: Evidence) -> list[Passage]:
    return [Passage.of(example) for example in evidence.rows.itertuples()]

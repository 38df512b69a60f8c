"""Mixture-of-Probes: p = g·p_Q + (1 − g)·p_A, with g the predicted P(Q-anchored), and its three ablations.

From Luo et al. (arXiv:2601.07422). The gate and both experts are calibrated first. Class-balanced experts
would forget that one pathway is right far more often than the other, and their mean would be no probability.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import log_expit, logit

from anchorlens.core.seeding import generator
from anchorlens.detectors.platt import Features, Scores, Weights, apply_platt, calibrated, fit_platt
from anchorlens.detectors.training import Fit, Method, PlainProbe, Training, read_probes
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import CrossProbe, Mask, cross_fit


@dataclass(frozen=True)
class Mixture:
    """Without `split_experts`, both experts train on every row."""

    gate: Literal["pathway", "random", "confidence"] = "pathway"
    split_experts: bool = True

    def fit(self, training: Training) -> list[Fit]:
        return [self._fit(training, plain) for plain in training.plains]

    def features(self, weights: Weights, examples: ExampleSet) -> Features:
        probe, gate, q, a = read_probes(weights, examples, "probe", "gate", "expert_q", "expert_a").T
        return _mix(self._route(weights, examples, probe, gate), q, a)

    def _fit(self, training: Training, plain: PlainProbe) -> Fit:
        clean = training.examples.read("clean", plain.layer)
        fitter = training.fitter(clean)

        def expert(members: Mask) -> CrossProbe:
            split = replace(plain.split, among=members)
            if not split.can_fit:
                return calibrated(plain.probe, plain.logit)
            probe = plain.probe
            if self.split_experts:
                [probe] = cross_fit(fitter, [split], penalty=plain.penalty)
            return calibrated(probe, probe.held_out(clean), members)

        expert_q = expert(plain.q_anchored)
        expert_a = expert(~plain.q_anchored)
        weights = {"expert_q": expert_q.final, "expert_a": expert_a.final}
        if self.gate == "confidence":
            weights["confidence_gate"] = fit_platt(
                _confidence(plain.logit), plain.q_anchored, plain.split.train
            )
        gate = self._route(weights, training.examples, plain.logit, plain.gate.held_out(clean))
        return Fit(weights, _mix(gate, expert_q.held_out(clean), expert_a.held_out(clean)))

    def _route(self, weights: Weights, examples: ExampleSet, probe: Scores, gate: Scores) -> Scores:
        """The logit of g, from the logits of the plain probe and of the pathway gate."""
        if self.gate == "confidence":
            return apply_platt(weights["confidence_gate"], _confidence(probe))
        if self.gate == "random":
            seed = examples.settings.seed
            return logit([generator(seed, "gate", text).random() for text in examples.rows["question"]])
        return gate


def _confidence(probe: Scores) -> Features:
    """A slope and a bias for each side of the probe's threshold: flips may favour either verdict, or weak verdicts."""
    return np.column_stack([probe, np.abs(probe), probe > 0])


def _mix(gate: Scores, q: Scores, a: Scores) -> Features:
    """The mixture's logit from its parts' logits, exact even where they saturate."""
    log_right = np.logaddexp(log_expit(gate) + log_expit(q), log_expit(-gate) + log_expit(a))
    log_wrong = np.logaddexp(log_expit(gate) + log_expit(-q), log_expit(-gate) + log_expit(-a))
    return (log_right - log_wrong)[:, None]


_VARIANTS = {
    "mixture": (Mixture(), "a probe for each pathway, mixed by a gate that predicts the pathway"),
    "mixture_random_gate": (Mixture(gate="random"), "a probe for each pathway, mixed at random"),
    "mixture_unsplit": (
        Mixture(split_experts=False),
        "two probes trained on all examples, mixed by the predicted pathway",
    ),
    "mixture_confidence_gate": (
        Mixture(gate="confidence"),
        "a probe for each pathway, mixed by the plain probe's score",
    ),
}
METHODS = {
    name: Method(variant.features, variant.fit, meaning=meaning)
    for name, (variant, meaning) in _VARIANTS.items()
}

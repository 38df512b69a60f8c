"""Mixture-of-Probes: p = g·p_Q + (1 − g)·p_A, with g the predicted P(Q-anchored), and its three ablations.

The gate and both experts are calibrated first. Class-balanced experts would forget that one pathway is right
far more often than the other, and their mean would be no probability.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import log_expit, logit

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import (
    CrossProbe,
    Features,
    Mask,
    Scores,
    Weights,
    apply_head,
    calibrated,
    can_fit,
    fit_head,
    fit_probes,
)
from anchorlens.detectors.training import Basis, Fit, Training, read_lines
from anchorlens.seeding import generator


@dataclass(frozen=True)
class Mixture:
    """`gate` is "pathway", "random" or "confidence". Without `split_experts`, both train on every row."""

    gate: str = "pathway"
    split_experts: bool = True

    def fit(self, training: Training) -> list[Fit]:
        return [self._fit(training, basis) for basis in training.bases]

    def features(self, weights: Weights, evidence: Evidence) -> Features:
        probe, gate, q, a = read_lines(weights, evidence, "probe", "gate", "expert_q", "expert_a").T
        return _mix(self._route(weights, evidence, probe, gate), q, a)

    def _fit(self, training: Training, basis: Basis) -> Fit:
        clean = training.evidence.read("clean", basis.layer)
        solver = training.solver(clean)

        def expert(members: Mask) -> CrossProbe:
            if not can_fit(basis.split, training.correct, members):
                return calibrated(basis.probe, basis.logit, training.correct, basis.split.train)
            probe = basis.probe
            if self.split_experts:
                probe = fit_probes(
                    solver, [basis.split], training.correct, penalty=basis.penalty, among=members
                )[0]
            return calibrated(probe, probe.held_out(clean), training.correct, basis.split.train & members)

        q, a = expert(basis.q_anchored), expert(~basis.q_anchored)
        weights = {"expert_q": q.final, "expert_a": a.final}
        if self.gate == "confidence":
            weights["confidence_gate"] = fit_head(
                _confidence(basis.logit), basis.q_anchored, basis.split.train
            )
        gate = self._route(weights, training.evidence, basis.logit, basis.gate.held_out(clean))
        return Fit(weights, _mix(gate, q.held_out(clean), a.held_out(clean)))

    def _route(self, weights: Weights, evidence: Evidence, probe: Scores, gate: Scores) -> Scores:
        if self.gate == "confidence":
            return apply_head(weights["confidence_gate"], _confidence(probe))
        if self.gate == "random":
            seed = evidence.settings.seed
            return logit([generator(seed, "gate", text).random() for text in evidence.rows["question"]])
        return gate


def _confidence(probe: Scores) -> Features:
    """One line on each side of the probe's threshold: flips may favour either verdict, or weak verdicts."""
    return np.column_stack([probe, np.abs(probe), probe > 0])


def _mix(gate: Scores, q: Scores, a: Scores) -> Features:
    """The mixture's logit from its parts' logits, exact even where they saturate."""
    right, wrong = (
        np.logaddexp(log_expit(gate) + log_expit(sign * q), log_expit(-gate) + log_expit(sign * a))
        for sign in (1, -1)
    )
    return (right - wrong)[:, None]

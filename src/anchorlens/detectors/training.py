"""The shared choices, each made inside a training set: layer, penalty, pathway labels and gate."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from anchorlens.analysis.intervals import auc_within
from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import (
    CrossProbe,
    Features,
    Mask,
    Scores,
    Split,
    Weights,
    calibrated,
    can_fit,
    fit_probes,
    project,
    smoothed_log_odds,
)
from anchorlens.probes.solver import LogisticSolver

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1)


class Fit(NamedTuple):
    """A detector before its head, with each row's features from models that never saw the row's fold."""

    weights: Weights
    features: Features


@dataclass(frozen=True)
class Basis:
    """One training set's plain probe and gate. Every score is held out. The run's pathways are not used."""

    split: Split
    layer: int
    penalty: float
    probe: CrossProbe
    logit: Scores
    q_anchored: Mask  # whether knockout flips the held-out verdict
    gate: CrossProbe
    p_q: Scores

    @property
    def weights(self) -> Weights:
        return {
            "layer": np.array([self.layer]),
            "penalty": np.array([self.penalty]),
            "probe": self.probe.final,
            "gate": self.gate.final,
        }


class Training:
    """Several training sets among the same rows. They are fitted together, as they share most of the work."""

    def __init__(self, evidence: Evidence, splits: list[Split]) -> None:
        self.evidence, self.splits = evidence, splits
        self.correct: Mask = evidence.rows["correct"].to_numpy(dtype=bool)

    def solver(self, activations: Float[Tensor, "row d_model"]) -> LogisticSolver:
        return LogisticSolver(activations, device=self.evidence.device)

    @cached_property
    def bases(self) -> list[Basis]:
        """For each split: the best layer at the run's penalty, then the best penalty at that layer."""
        evidence, aucs = self.evidence, []
        with evidence.progress.bar(f"{evidence.name}: choosing a layer", evidence.n_layers, "layer") as bar:
            for layer in range(evidence.n_layers):
                clean = evidence.read("clean", layer)
                probes = fit_probes(
                    self.solver(clean), self.splits, self.correct, penalty=evidence.settings.penalty
                )
                aucs.append([self._inner_auc(probe, clean) for probe in probes])
                bar.update()
        best = np.argmax(aucs, axis=0).tolist()
        return [self._basis(split, layer) for split, layer in zip(self.splits, best, strict=True)]

    def without_last(self) -> "Training":
        """The same choices for all splits but the last."""
        fewer = Training(self.evidence, self.splits[:-1])
        fewer.bases = self.bases[:-1]
        return fewer

    def _inner_auc(self, probe: CrossProbe, clean: Tensor) -> float:
        train = probe.split.train
        return auc_within(self.correct[train], probe.held_out(clean)[train], None)

    def _basis(self, split: Split, layer: int) -> Basis:
        clean = self.evidence.read("clean", layer)
        solver = self.solver(clean)
        candidates = {
            penalty: fit_probes(solver, [split], self.correct, penalty=penalty)[0]
            for penalty in sorted({*PENALTIES, self.evidence.settings.penalty})
        }
        penalty, probe = max(candidates.items(), key=lambda item: self._inner_auc(item[1], clean))
        logit = probe.held_out(clean)
        q_anchored = (logit > 0) != (probe.held_out(self.evidence.read("knockout", layer)) > 0)
        if can_fit(split, q_anchored):
            gate = fit_probes(solver, [split], q_anchored, penalty=penalty)[0]
            gate = calibrated(gate, gate.held_out(clean), q_anchored, split.train)
        else:
            gate = CrossProbe(split, np.zeros_like(probe.lines))
            gate.lines[:, -1] = smoothed_log_odds(q_anchored[split.train])
        return Basis(split, layer, penalty, probe, logit, q_anchored, gate, expit(gate.held_out(clean)))


def read_lines(weights: Weights, evidence: Evidence, *names: str) -> Features:
    """The logits of the named lines, on the clean activations of the detector's layer."""
    clean = evidence.read("clean", int(weights["layer"][0]))
    return project(np.stack([weights[name] for name in names]), clean)


def p_q_anchored(weights: Weights, evidence: Evidence) -> Scores:
    return expit(read_lines(weights, evidence, "gate")[:, 0])

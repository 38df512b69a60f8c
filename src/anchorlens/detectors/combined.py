"""Our detector: probes at many layers, what knockout changes in them, and the token probabilities."""

import numpy as np
from torch import Tensor

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features, Weights, fit_probes, project
from anchorlens.detectors.training import Fit, Training

PROBE_PENALTY = 1e-3
HEAD_PENALTY = 0.1
_MOST_LAYERS = 8


def fit(training: Training) -> list[Fit]:
    evidence = training.evidence
    layers = _layers(evidence.n_layers)
    lines, scores = [], []
    with evidence.progress.bar(f"{evidence.name}: combined", len(layers), "layer") as bar:
        for layer in layers:
            for view in _views(evidence, layer):
                probes = fit_probes(
                    training.solver(view), training.splits, training.correct, penalty=PROBE_PENALTY
                )
                lines.append([probe.final for probe in probes])
                scores.append([probe.held_out(view) for probe in probes])
            bar.update()
    return [
        Fit({"layers": layers, "layer_probes": own_lines}, _stack(evidence, own_scores, len(layers)))
        for own_lines, own_scores in zip(np.swapaxes(lines, 0, 1), np.swapaxes(scores, 0, 1), strict=True)
    ]


def features(weights: Weights, evidence: Evidence) -> Features:
    views = (view for layer in weights["layers"] for view in _views(evidence, layer))
    scores = [
        project(line[None], view)[:, 0] for line, view in zip(weights["layer_probes"], views, strict=True)
    ]
    return _stack(evidence, np.array(scores), len(weights["layers"]))


def _layers(n_layers: int) -> np.ndarray:
    return np.unique(np.linspace(n_layers // 3, n_layers - 1, _MOST_LAYERS).round().astype(int))


def _views(evidence: Evidence, layer: int) -> list[Tensor]:
    clean, knocked = (evidence.read(condition, int(layer)).float() for condition in ("clean", "knockout"))
    return [clean, clean - knocked]


def _stack(evidence: Evidence, scores: np.ndarray, n_layers: int) -> Features:
    tokens = evidence.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([scores.reshape(n_layers, -1, len(tokens)).mean(axis=0).T, tokens])

"""Our detector: probes at the best few layers, what knockout changes there, and the token probabilities.

The design was settled on a development sample that shares no question or subject with the reported one.
"""

import numpy as np
from jaxtyping import Float
from torch import Tensor

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features, Weights, fit_probes, project
from anchorlens.detectors.training import Basis, Fit, Training

N_LAYERS = 3


def fit(training: Training) -> list[Fit]:
    return [_fit(training, basis) for basis in training.bases]


def features(weights: Weights, evidence: Evidence) -> Features:
    views = _views(evidence, weights["layers"].tolist())
    lines = weights["layer_probes"]
    return _stack(
        evidence, [project(line[None], view)[:, 0] for line, view in zip(lines, views, strict=True)]
    )


def _fit(training: Training, basis: Basis) -> Fit:
    layers, lines, scores = basis.ranking[:N_LAYERS], [], []
    for view in _views(training.evidence, layers):
        [probe] = fit_probes(training.solver(view), [basis.split], training.correct, penalty=basis.penalty)
        lines.append(probe.final)
        scores.append(probe.held_out(view))
    return Fit(
        {"layers": np.array(layers), "layer_probes": np.stack(lines)}, _stack(training.evidence, scores)
    )


def _views(evidence: Evidence, layers: list[int]) -> list[Float[Tensor, "row d_model"]]:
    """The clean activations of each layer, and then what knockout takes from them."""
    clean = [evidence.read("clean", layer).float() for layer in layers]
    knocked = [evidence.read("knockout", layer).float() for layer in layers]
    return clean + [before - after for before, after in zip(clean, knocked, strict=True)]


def _stack(evidence: Evidence, scores: list[np.ndarray]) -> Features:
    """Each view's mean logit over the layers, beside how sure the model was of the answer's tokens."""
    tokens = evidence.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([*np.reshape(scores, (2, -1, len(tokens))).mean(axis=1), tokens])

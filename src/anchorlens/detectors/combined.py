"""Our detector: probes at all the later layers, clean and knocked out, beside the token probabilities.

The design was settled on a development sample that shares no question or subject with the reported one. There,
averaging the layers did better than picking the best few, as a pick from few right answers is noisy.
"""

from itertools import product

import numpy as np
from jaxtyping import Float

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features, Weights, fit_probes, project
from anchorlens.detectors.training import Fit, Training

_CONDITIONS = ("clean", "knockout")


def fit(training: Training) -> list[Fit]:
    evidence, bases = training.evidence, training.bases
    layers = np.arange(evidence.n_layers // 2, evidence.n_layers)
    views = list(product(_CONDITIONS, layers.tolist()))
    lines: list[list[np.ndarray]] = [[] for _ in bases]
    scores = np.zeros((len(bases), len(views), len(evidence.rows)))
    with evidence.progress.bar(f"{evidence.name}: combined", len(views), "probe") as bar:
        for view, (condition, layer) in enumerate(views):
            activations = evidence.read(condition, layer)
            solver = training.solver(activations)
            for penalty in sorted({basis.penalty for basis in bases}):
                alike = [index for index, basis in enumerate(bases) if basis.penalty == penalty]
                splits = [bases[index].split for index in alike]
                probes = fit_probes(solver, splits, training.correct, penalty=penalty)
                for index, probe in zip(alike, probes, strict=True):
                    lines[index].append(probe.final)
                    scores[index, view] = probe.held_out(activations)
            bar.update()
    return [
        Fit({"layers": layers, "layer_probes": np.stack(own_lines)}, _stack(evidence, own_scores))
        for own_lines, own_scores in zip(lines, scores, strict=True)
    ]


def features(weights: Weights, evidence: Evidence) -> Features:
    views = product(_CONDITIONS, weights["layers"].tolist())
    scores = [
        project(line[None], evidence.read(*view))[:, 0]
        for line, view in zip(weights["layer_probes"], views, strict=True)
    ]
    return _stack(evidence, np.stack(scores))


def _stack(evidence: Evidence, scores: Float[np.ndarray, "view row"]) -> Features:
    """Each condition's mean logit over the layers, beside how sure the model was of the answer's tokens."""
    tokens = evidence.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([*scores.reshape(len(_CONDITIONS), -1, len(tokens)).mean(axis=1), tokens])

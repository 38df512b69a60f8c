"""Our detector: probes at all the later layers, clean and knocked out, beside the token probabilities.

The design was settled on a development sample that shares no question or subject with the reported one. There,
averaging the layers did better than picking the best few, as a pick from few right answers is noisy.
"""

from itertools import product

import numpy as np
from jaxtyping import Float

from anchorlens.detectors.heads import Features, Weights
from anchorlens.detectors.training import Fit, Method, Training
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import cross_fit, project

_CONDITIONS = ("clean", "knockout")


def fit(training: Training) -> list[Fit]:
    examples, plains = training.examples, training.plains
    layers = np.arange(examples.n_layers // 2, examples.n_layers)
    views = list(product(_CONDITIONS, layers.tolist()))
    lines: list[list[np.ndarray]] = [[] for _ in plains]
    scores = np.zeros((len(plains), len(views), len(examples.rows)))
    with examples.runner.progress.bar(f"{examples.name}: combined", len(views), "probe") as bar:
        for view, (condition, layer) in enumerate(views):
            activations = examples.read(condition, layer)
            fitter = training.fitter(activations)
            for penalty in sorted({plain.penalty for plain in plains}):
                alike = [index for index, plain in enumerate(plains) if plain.penalty == penalty]
                splits = [plains[index].split for index in alike]
                probes = cross_fit(fitter, splits, penalty=penalty)
                for index, probe in zip(alike, probes, strict=True):
                    lines[index].append(probe.final)
                    scores[index, view] = probe.held_out(activations)
            bar.update()
    return [
        Fit({"layers": layers, "layer_probes": np.stack(own_lines)}, _stack(examples, own_scores))
        for own_lines, own_scores in zip(lines, scores, strict=True)
    ]


def features(weights: Weights, examples: ExampleSet) -> Features:
    views = product(_CONDITIONS, weights["layers"].tolist())
    scores = [
        project(line[None], examples.read(*view))[:, 0]
        for line, view in zip(weights["layer_probes"], views, strict=True)
    ]
    return _stack(examples, np.stack(scores))


def _stack(examples: ExampleSet, scores: Float[np.ndarray, "view row"]) -> Features:
    """Each condition's mean logit over the layers, beside how sure the model was of the answer's tokens."""
    tokens = examples.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([*scores.reshape(len(_CONDITIONS), -1, len(tokens)).mean(axis=1), tokens])


METHODS = {"combined": Method(features, fit, passes=2, uses_spans=True)}

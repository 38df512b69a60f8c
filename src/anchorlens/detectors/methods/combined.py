"""Our detector: probes at all the later layers, clean and knocked out, beside the token probabilities.

A set has few right answers, so all sets train the probes together. Each set also has an expert of its own, and a
gate guesses which set a question is like. The design was settled on a development sample that shares no question
or subject with the reported one. There, averaging the layers did better than picking the best few.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from anchorlens.detectors.platt import Features, Weights
from anchorlens.detectors.training import Fit, Method, PlainProbe, Training
from anchorlens.engine.passes import alike
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import Split, cross_fit, held_out, project
from anchorlens.stats.layers import later_half

_CONDITIONS = ("clean", "knockout")
Lines = Float[np.ndarray, "layer probe feature_and_bias"]
Logits = Float[np.ndarray, "probe row"]


def fit(training: Training) -> list[Fit]:
    examples, plains = training.examples, training.plains
    layers = np.arange(examples.n_layers)[later_half(examples.n_layers)]
    experts, gates = zip(*(_by_set(examples, plain.split) for plain in plains), strict=True)
    shared = [[plain.split] for plain in plains]
    clean = _fit_layers(
        training, "clean", layers, [own + more for own, more in zip(shared, experts, strict=True)]
    )
    knockout, fits = _fit_layers(training, "knockout", layers, shared), []
    for plain, (lines, logits), (blind_lines, blind), splits in zip(
        plains, clean, knockout, gates, strict=True
    ):
        weights = {"layers": layers, "layer_probes": np.vstack([lines[:, 0], blind_lines[:, 0]])}
        columns = [logits[0], blind[0]]
        if splits:
            weights["set_experts"] = lines[:, 1:]
            weights["set_gates"], likeness = _fit_gates(training, plain, splits)
            columns.append(_routed(logits[1:], likeness))
        fits.append(Fit(weights, _with_confidence(examples, columns)))
    return fits


def features(weights: Weights, examples: ExampleSet) -> Features:
    """A detector that was trained on one set, or by the first release, has no experts."""

    def mean_logits(condition: str, lines: Lines) -> Logits:
        pairs = zip(lines, weights["layers"].tolist(), strict=True)
        return np.mean([project(own, examples.read(condition, layer)).T for own, layer in pairs], axis=0)

    by_condition = zip(_CONDITIONS, np.split(weights["layer_probes"][:, None], 2), strict=True)
    columns = [mean_logits(condition, lines)[0] for condition, lines in by_condition]
    if "set_experts" in weights:
        likeness = project(weights["set_gates"], examples.read("clean", int(weights["layer"][0]))).T
        columns.append(_routed(mean_logits("clean", weights["set_experts"]), likeness))
    return _with_confidence(examples, columns)


def _by_set(examples: ExampleSet, split: Split) -> tuple[list[Split], list[Split]]:
    """An expert's split and a gate's for each set that can train both, if there are several such sets."""
    sets = examples.rows["dataset"]
    members = [(sets == name).to_numpy(bool) for name in sets.unique()]
    pairs = [(replace(split, among=own), replace(split, labels=own)) for own in members]
    able = [(expert, gate) for expert, gate in pairs if expert.can_fit and gate.can_fit]
    return ([expert for expert, _ in able], [gate for _, gate in able]) if len(able) > 1 else ([], [])


def _fit_layers(
    training: Training, condition: str, layers: np.ndarray, splits: list[list[Split]]
) -> list[tuple[Lines, Logits]]:
    """For each training set's splits: their probes, and their held-out logits averaged over the layers."""
    examples, penalties = training.examples, [plain.penalty for plain in training.plains]
    lines: list[list[np.ndarray]] = [[] for _ in splits]
    logits = [np.zeros((len(own), len(examples.rows))) for own in splits]
    with examples.runner.progress.bar(f"{examples.name}: combined, {condition}", len(layers), "layer") as bar:
        for layer in layers.tolist():
            activations = examples.read(condition, layer)
            fitter = training.fitter(activations)
            for indices in alike(penalties):
                together = [one for at in indices for one in splits[at]]
                found = iter(cross_fit(fitter, together, penalty=penalties[indices[0]]))
                for at in indices:
                    probes = [next(found) for _ in splits[at]]
                    lines[at].append(np.stack([probe.final for probe in probes]))
                    logits[at] += held_out(probes, activations) / len(layers)
            bar.update()
    return list(zip(map(np.stack, lines), logits, strict=True))


def _fit_gates(training: Training, plain: PlainProbe, splits: list[Split]) -> tuple[np.ndarray, Logits]:
    clean = training.examples.read("clean", plain.layer)
    gates = cross_fit(training.fitter(clean), splits, penalty=training.examples.settings.penalty)
    return np.stack([gate.final for gate in gates]), held_out(gates, clean)


def _routed(experts: Logits, likeness: Logits) -> Float[np.ndarray, " row"]:
    return (softmax(likeness, axis=0) * experts).sum(axis=0)


def _with_confidence(examples: ExampleSet, columns: list[np.ndarray]) -> Features:
    """Beside how sure the model was of the answer's tokens."""
    tokens = examples.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([*columns, tokens])


METHODS = {"combined": Method(features, fit, passes=2, uses_spans=True, pools_sets=True)}

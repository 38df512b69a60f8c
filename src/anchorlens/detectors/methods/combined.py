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

LayerProbes = Float[np.ndarray, "layer probe feature_and_bias"]
Logits = Float[np.ndarray, "probe row"]


def fit(training: Training) -> list[Fit]:
    examples = training.examples
    layers = np.arange(examples.n_layers)[later_half(examples.n_layers)]
    # For each training set, the probe that all sets share comes first, and then any experts.
    clean_splits = []
    knockout_splits = []
    gate_splits = []
    for plain in training.plains:
        experts, gates = _splits_by_set(examples, plain.split)
        clean_splits.append([plain.split, *experts])
        knockout_splits.append([plain.split])
        gate_splits.append(gates)
    clean = _fit_layers(training, "clean", layers, clean_splits)
    knockout = _fit_layers(training, "knockout", layers, knockout_splits)

    fits = []
    for index, plain in enumerate(training.plains):
        clean_probes, clean_logits = clean[index]
        knockout_probes, knockout_logits = knockout[index]
        weights = {"layers": layers, "layer_probes": np.vstack([clean_probes[:, 0], knockout_probes[:, 0]])}
        columns = [clean_logits[0], knockout_logits[0]]
        if gate_splits[index]:
            gate_weights, gate_logits = _fit_gates(training, plain, gate_splits[index])
            weights["set_experts"] = clean_probes[:, 1:]
            weights["set_gates"] = gate_weights
            columns.append(_routed(clean_logits[1:], gate_logits))
        fits.append(Fit(weights, _with_confidence(examples, columns)))
    return fits


def features(weights: Weights, examples: ExampleSet) -> Features:
    """A detector that was trained on one set, or by the first release, has no experts."""

    def mean_logits(condition: str, probes: LayerProbes) -> Logits:
        by_layer = []
        for layer, layer_probes in zip(weights["layers"].tolist(), probes, strict=True):
            by_layer.append(project(layer_probes, examples.read(condition, layer)).T)
        return np.mean(by_layer, axis=0)

    clean_probes, knockout_probes = np.split(weights["layer_probes"][:, None], 2)
    columns = [mean_logits("clean", clean_probes)[0], mean_logits("knockout", knockout_probes)[0]]
    if "set_experts" in weights:
        clean = examples.read("clean", int(weights["layer"][0]))
        gate_logits = project(weights["set_gates"], clean).T
        columns.append(_routed(mean_logits("clean", weights["set_experts"]), gate_logits))
    return _with_confidence(examples, columns)


def _splits_by_set(examples: ExampleSet, split: Split) -> tuple[list[Split], list[Split]]:
    """An expert's split and a gate's for each set that can train both, if there are several such sets."""
    sets = examples.rows["dataset"]
    experts = []
    gates = []
    for name in sets.unique():
        in_set = (sets == name).to_numpy(bool)
        expert = replace(split, among=in_set)
        gate = replace(split, labels=in_set)
        if expert.can_fit and gate.can_fit:
            experts.append(expert)
            gates.append(gate)
    if len(experts) < 2:
        return [], []
    return experts, gates


def _fit_layers(
    training: Training, condition: str, layers: np.ndarray, splits: list[list[Split]]
) -> list[tuple[LayerProbes, Logits]]:
    """For each training set's splits: their probes, and their held-out logits averaged over the layers."""
    examples = training.examples
    penalties = [plain.penalty for plain in training.plains]
    weights: list[list[np.ndarray]] = [[] for _ in splits]
    logits = [np.zeros((len(its_splits), len(examples.rows))) for its_splits in splits]
    with examples.runner.progress.bar(f"{examples.name}: combined, {condition}", len(layers), "layer") as bar:
        for layer in layers.tolist():
            activations = examples.read(condition, layer)
            fitter = training.fitter(activations)
            # Training sets that chose the same penalty are fitted in one call.
            for indices in alike(penalties):
                together = [split for index in indices for split in splits[index]]
                fitted = iter(cross_fit(fitter, together, penalty=penalties[indices[0]]))
                for index in indices:
                    probes = [next(fitted) for _ in splits[index]]
                    weights[index].append(np.stack([probe.final for probe in probes]))
                    logits[index] += held_out(probes, activations) / len(layers)
            bar.update()
    return list(zip(map(np.stack, weights), logits, strict=True))


def _fit_gates(training: Training, plain: PlainProbe, splits: list[Split]) -> tuple[np.ndarray, Logits]:
    clean = training.examples.read("clean", plain.layer)
    gates = cross_fit(training.fitter(clean), splits, penalty=training.examples.settings.penalty)
    return np.stack([gate.final for gate in gates]), held_out(gates, clean)


def _routed(expert_logits: Logits, gate_logits: Logits) -> Float[np.ndarray, " row"]:
    """The experts' mean, weighted by how much each row is like each expert's set."""
    return (softmax(gate_logits, axis=0) * expert_logits).sum(axis=0)


def _with_confidence(examples: ExampleSet, columns: list[np.ndarray]) -> Features:
    """The columns, and beside them how sure the model was of the answer's tokens."""
    tokens = examples.rows[["min_logprob", "mean_logprob", "entropy"]].to_numpy(dtype=float)
    return np.column_stack([*columns, tokens])


METHODS = {
    "combined": Method(
        features,
        fit,
        passes=2,
        uses_spans=True,
        pools_sets=True,
        meaning="probes on the clean and the knocked-out pass, with the model's confidence",
    )
}

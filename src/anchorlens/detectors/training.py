"""What a detector is, and the choices that all share inside a training set: layer, penalty, pathways and gate."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from anchorlens.detectors.platt import Features, Scores, Weights, calibrated, smoothed_log_odds
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import CrossProbe, Mask, Split, cross_fit, project
from anchorlens.probes.fitters import Fitter, fitter
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.ties import groups_of
from anchorlens.stats.intervals import auc_within

PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1)


class Fit(NamedTuple):
    """A detector before Platt scaling, with each row's features from models that never saw the row's fold."""

    weights: Weights
    features: Features


@dataclass(frozen=True)
class Method:
    """A detector makes a few features, and Platt scaling turns them into a calibrated P(right).

    `features` gives them for new examples. `fit` gives one `Fit` per split, and is left out if nothing is trained.
    """

    features: Callable[[Weights, ExampleSet], Features]
    fit: Callable[["Training"], list[Fit]] | None = None
    passes: int = 1  # over an example, counting the one that gives the answer
    runs_model: bool = False  # needs a pass that a run does not make
    only_when_named: bool = False  # so costly that `detect` leaves it out by default
    answers_again: bool = False  # so it cannot judge a sentence or a statement
    uses_spans: bool = False
    edits_answer: bool = False  # so it cannot change a probe that reads the token before the answer
    pools_sets: bool = False  # is compared on one set after training on all the chosen ones
    meaning: str = ""  # what it reads, as the figures say after its name


@dataclass(frozen=True)
class PlainProbe:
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
    """Several training sets among the same examples. They are fitted together, as they share most of the work."""

    def __init__(self, examples: ExampleSet, splits: list[Split]) -> None:
        self.examples = examples
        self.splits = splits
        self.correct = splits[0].labels

    def fitter(self, activations: Float[Tensor, "row d_model"]) -> Fitter:
        """For probes of the run's kind."""
        return fitter(self.examples.settings, activations, self.examples.runner.model.device)

    @cached_property
    def plains(self) -> list[PlainProbe]:
        """For each split: the best layer at the run's penalty, then the best penalty at that layer."""
        examples = self.examples
        progress = examples.runner.progress
        aucs = []
        with progress.bar(f"{examples.name}: choosing a layer", examples.n_layers, "layer") as bar:
            for layer in range(examples.n_layers):
                clean = examples.read("clean", layer)
                probes = cross_fit(self.fitter(clean), self.splits, penalty=examples.settings.penalty)
                aucs.append([_inner_auc(probe, clean) for probe in probes])
                bar.update()
        best_layers = np.argmax(aucs, axis=0).tolist()
        return [self._plain(split, layer) for split, layer in zip(self.splits, best_layers, strict=True)]

    def without_last(self) -> "Training":
        """The same choices for all splits but the last."""
        fewer = Training(self.examples, self.splits[:-1])
        fewer.plains = self.plains[:-1]
        return fewer

    def _plain(self, split: Split, layer: int) -> PlainProbe:
        settings = self.examples.settings
        clean = self.examples.read("clean", layer)
        fit = self.fitter(clean)
        penalties = {settings.penalty}
        if settings.probe == "logistic":
            penalties.update(PENALTIES)
        candidates = {penalty: cross_fit(fit, [split], penalty=penalty)[0] for penalty in sorted(penalties)}
        penalty = max(candidates, key=lambda penalty: _inner_auc(candidates[penalty], clean))
        probe = candidates[penalty]

        logit = probe.held_out(clean)
        knockout_logit = probe.held_out(self.examples.read("knockout", layer))
        q_anchored = (logit > 0) != (knockout_logit > 0)
        pathways = replace(split, labels=q_anchored)
        if pathways.can_fit:
            [gate] = cross_fit(fit, [pathways], penalty=penalty)
            gate = calibrated(gate, gate.held_out(clean))
        else:
            # One pathway is too rare to learn, so the gate gives every row the base rate.
            gate = CrossProbe(pathways, np.zeros_like(probe.weights))
            gate.weights[:, -1] = smoothed_log_odds(q_anchored[split.train])
        return PlainProbe(split, layer, penalty, probe, logit, q_anchored, gate, expit(gate.held_out(clean)))


def whole_groups(examples: ExampleSet) -> list[str]:
    """Each row's group. With several sets they are joined afresh, as a subject may be in more than one."""
    rows = examples.rows
    if rows["dataset"].nunique() == 1:
        return rows["group"].tolist()
    sets = [set_rows for _, set_rows in rows.groupby("dataset", sort=False)]
    return groups_of(sets, rows["dataset"] + "/" + rows["group"])


def whole_split(examples: ExampleSet) -> Split:
    """All the examples as one training set. Several sets get new folds."""
    rows = examples.rows
    settings = examples.settings
    fold = rows["fold"].to_numpy(dtype=int)
    correct = rows["correct"].to_numpy(dtype=bool)
    if rows["dataset"].nunique() > 1:
        fold = assign_folds(whole_groups(examples), correct, n_folds=settings.folds, seed=settings.probe_seed)
    return Split(np.ones_like(correct), fold, correct)


def _inner_auc(probe: CrossProbe, clean: Tensor) -> float:
    train = probe.split.train
    return auc_within(probe.split.labels[train], probe.held_out(clean)[train], None)


def read_probes(weights: Weights, examples: ExampleSet, *names: str) -> Features:
    """The logits of the named probes, on the clean activations of the detector's layer."""
    clean = examples.read("clean", int(weights["layer"][0]))
    return project(np.stack([weights[name] for name in names]), clean)


def p_q_anchored(weights: Weights, examples: ExampleSet) -> Scores:
    return expit(read_probes(weights, examples, "gate")[:, 0])

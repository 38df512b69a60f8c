"""Scoring a set with given probes: which of them scores each row, and the controls that need no refitting.

The folds are laid out as for fitted probes, so that `fold` is still an example's row of the weights. First come
the folds of each source set that has seen some row. Then come the run's own folds, which all hold the mean probe,
and serve the baselines, the donors and the pathway probe.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from torch import Tensor

from anchorlens.core.settings import Settings
from anchorlens.probes.crossfit import MIN_PER_CLASS
from anchorlens.probes.folds import assign_folds
from anchorlens.probes.given import GivenProbes, HeldOut
from anchorlens.probes.layers import FittedSet, Probes, Read, score_table
from anchorlens.probes.solver import LogisticSolver, logits
from anchorlens.probes.ties import Ties
from anchorlens.stats.intervals import auc_within
from anchorlens.stats.layers import choose_probed_layer
from anchorlens.stats.pathways import flipped

SEEN_BY_ALL = "every given probe was fitted on its question, its subject or its fold_group"


class Placement(NamedTuple):
    """The probes of one set, and the fold of each of its rows."""

    fold: Int[np.ndarray, " example"]
    probes: Probes
    best_layers: list[int | None]  # by fold, where the study chose one
    seen: dict[str, int]  # how many rows each source set has seen
    is_new: Bool[np.ndarray, " example"]


def seen_by_all(given: GivenProbes, dataset: str, examples: pd.DataFrame) -> Bool[np.ndarray, " example"]:
    """The rows that are tied to two folds of a source set, so that none of its probes can score them."""
    found_in = [given.held_out(dataset, ties) for ties in Ties.of(examples)]
    return np.array([held_out is not None and len(held_out.folds) > 1 for held_out in found_in], bool)


def place(
    given: GivenProbes, dataset: str, examples: pd.DataFrame, settings: Settings, n_layers: int
) -> Placement:
    """For usable `examples`, none of which is `seen_by_all`."""
    by_row = _held_out_by_row(given, dataset, examples)
    counts = Counter(held_out.source for held_out in by_row if held_out)
    seen = {source: counts[source] for source in given.sets if source in counts}
    parts = []
    best_layers: list[int | None] = []
    first_fold = {}
    for source in seen:
        first_fold[source] = len(best_layers)
        parts.append(given.of_folds(source, n_layers))
        best_layers += given.sets[source].best_layers
    fold = np.zeros(len(examples), dtype=np.int64)
    for row, held_out in enumerate(by_row):
        if held_out:
            [source_fold] = held_out.folds
            fold[row] = first_fold[held_out.source] + source_fold

    is_new = np.array([held_out is None for held_out in by_row])
    if is_new.any():
        groups = examples["group"].to_numpy(dtype=object)[is_new]
        correct = examples["correct"].to_numpy(dtype=bool)[is_new]
        new_fold = assign_folds(groups, correct, n_folds=settings.folds, seed=[settings.probe_seed, 0])
        fold[is_new] = len(best_layers) + new_fold
        parts += [given.mean(dataset, n_layers)] * settings.folds
        best_layers += [given.best_layer(dataset)] * settings.folds
    return Placement(fold, Probes.joined(parts), best_layers, seen, is_new)


def _held_out_by_row(given: GivenProbes, dataset: str, examples: pd.DataFrame) -> list[HeldOut | None]:
    """A row that no probe has seen goes with the seen rows of its group, if those lie in one fold."""
    by_row = [given.held_out(dataset, ties) for ties in Ties.of(examples)]
    by_group = defaultdict(set)
    for group, held_out in zip(examples["group"], by_row, strict=True):
        if held_out:
            by_group[group].add(held_out)
    for row, group in enumerate(examples["group"]):
        if len(by_group[group]) == 1:
            [by_row[row]] = by_group[group]
    return by_row


def score_set(
    examples: pd.DataFrame,
    placement: Placement,
    read: Read,
    settings: Settings,
    device: str | torch.device = "cpu",
    on_layer: Callable[[], object] = lambda: None,
) -> FittedSet:
    """What `fit_set` gives, for the layers that have a probe. There are no pathways under other fold splits."""
    fold = placement.fold
    probes = placement.probes
    by_layer = []
    for layer in probes.layers:
        activations = read("clean", layer)
        before = probes.p_right(layer, fold, activations)
        after = probes.p_right(layer, fold, read("knockout", layer))
        p_pathway = _p_pathway(activations, flipped(before, after), placement, settings, device)
        by_layer.append((before, after, p_pathway))
        on_layer()
    clean, knockout, p_pathway = (np.column_stack(arrays) for arrays in zip(*by_layer, strict=True))
    correct = examples["correct"].to_numpy(dtype=bool)
    columns = {
        "p_clean": clean,
        "chosen": _best_layers(clean, correct, placement)[fold, None] == np.array(probes.layers),
        "p_shuffled": clean,
        "shuffled_label": _shuffled(examples["id"], correct, settings.probe_seed).repeat(len(probes.layers)),
        "pathway": np.where(flipped(clean, knockout), "Q", "A"),
        "pathway_seed1": np.full(clean.shape, None),
        "pathway_seed2": np.full(clean.shape, None),
        "p_pathway": p_pathway,
    }
    scores = score_table(examples, probes.layers, columns)
    scores = scores.astype({"pathway_seed1": "string", "pathway_seed2": "string"})
    return FittedSet(fold, probes, clean, knockout, scores)


def _best_layers(
    p: Float[np.ndarray, "example layer"], correct: Bool[np.ndarray, " example"], placement: Placement
) -> Int[np.ndarray, " fold"]:
    """The study's choice, or else the layer with the best AUC on the other folds."""
    layers = placement.probes.layers
    fallback = choose_probed_layer("layer", None, placement.probes.n_layers, layers)
    best_layers = []
    for fold, layer in enumerate(placement.best_layers):
        if layer is None:
            others = placement.fold != fold
            aucs = np.array([auc_within(correct[others], column, None) for column in p[others].T])
            layer = fallback if np.isnan(aucs).all() else layers[aucs.argmax()]
        best_layers.append(layer)
    return np.array(best_layers)


def _p_pathway(
    clean: Float[Tensor, "example d_model"],
    flips: Bool[np.ndarray, " example"],
    placement: Placement,
    settings: Settings,
    device: str | torch.device,
) -> Float[np.ndarray, " example"]:
    """The self-awareness control. It learns from new rows alone, whose pathways all come from one probe."""
    folds, scorer = np.unique(placement.fold, return_inverse=True)
    train = placement.is_new & (placement.fold != folds[:, None])
    if min((train & side).sum(axis=1).min() for side in (flips, ~flips)) < MIN_PER_CLASS:
        return np.full(len(flips), np.nan)
    labels = np.tile(flips, (len(folds), 1))
    weight, bias = LogisticSolver(clean, device=device).fit(train, labels, penalty=settings.penalty)
    return expit(logits(clean, weight, bias).numpy()[np.arange(len(flips)), scorer])


def _shuffled(
    ids: pd.Series, correct: Bool[np.ndarray, " example"], seed: int
) -> Bool[np.ndarray, " example"]:
    """Over the whole set, since a fold may hold a single row; in id order, so that row order does not matter."""
    by_id = np.argsort(ids.to_numpy(dtype=object), kind="stable")
    shuffled = correct.copy()
    shuffled[by_id] = np.random.default_rng([seed, 3]).permutation(correct[by_id])
    return shuffled

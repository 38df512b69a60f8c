"""Cross-fitted probes for one data set, one layer at a time, with the probes that its controls need.

At each layer one solve fits, for every fold, the probe itself, a probe on shuffled labels and probes under
two other fold splits; and for every pair of folds, a probe that saw neither. The last kind scores each
training set from the inside, which picks the best layer and labels the pathway probe's training rows
without the held-out fold.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from scipy.special import expit
from scipy.stats import rankdata
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.probes.folds import NoProbe, assign_folds, check_enough
from anchorlens.probes.solver import LogisticSolver, float64_device, logits

CONDITIONS = ("clean", "knockout", "random")
MIN_PER_PATHWAY = 5  # training rows of each pathway, for the pathway probe


@dataclass(frozen=True)
class FittedSet:
    """One set's probes. Row f of `weight` and `bias` scores the examples of fold f, and never saw them."""

    fold: Int[np.ndarray, " example"]
    weight: Float[Tensor, "fold layer d_model"]
    bias: Float[Tensor, "fold layer"]
    p: dict[str, Float[np.ndarray, "example layer"]]
    scores: pd.DataFrame


def fit_set(
    examples: pd.DataFrame,
    read: Callable[[str, int], Float[Tensor, "example d_model"]],
    *,
    n_layers: int,
    penalty: float,
    n_folds: int,
    seed: int,
    device: str | torch.device = "cpu",
    on_layer: Callable[[int], object] | None = None,
) -> FittedSet:
    """Fit the probes of one set's usable `examples`, or raise `NoProbe`.

    `read(condition, layer)` gives activations in the order of `examples`, and is called once for each layer
    and each of `CONDITIONS`. `on_layer(layer)` is called when a layer is finished.
    """
    plan = _Plan(examples, n_folds=n_folds, seed=seed)
    layers = []
    for layer in range(n_layers):
        layers.append(_fit_layer(plan, read, layer, penalty=penalty, device=device))
        if on_layer is not None:
            on_layer(layer)

    def stacked(name: str) -> np.ndarray:
        return np.stack([fitted[name] for fitted in layers], axis=1)

    best_layer = stacked("inner_auc").argmax(axis=1)
    by_layer = {
        "p_clean": stacked("clean"),
        "chosen": best_layer[plan.fold, None] == np.arange(n_layers),
        "p_shuffled": stacked("shuffled"),
        "shuffled_label": plan.shuffled.repeat(n_layers),
        **{name: np.where(stacked(name), "Q", "A") for name in ("pathway", "pathway_seed1", "pathway_seed2")},
        "p_pathway": stacked("p_pathway"),
    }
    keys = examples[["dataset", "id"]].iloc[np.arange(len(examples)).repeat(n_layers)].reset_index(drop=True)
    scores = keys.assign(
        layer=np.tile(np.arange(n_layers), len(examples)), **{name: v.ravel() for name, v in by_layer.items()}
    )
    return FittedSet(
        fold=plan.fold,
        weight=torch.from_numpy(stacked("weight")),
        bias=torch.from_numpy(stacked("bias")),
        p={condition: stacked(condition) for condition in CONDITIONS},
        scores=scores,
    )


def apply(
    weight: Float[Tensor, "fold layer d_model"],
    bias: Float[Tensor, "fold layer"],
    fold: Int[np.ndarray, " example"],
    activations: Float[Tensor, "example layer d_model"],
) -> Float[np.ndarray, "example layer"]:
    """P(right) of each example at each layer, from the probes that never saw its fold."""
    fold = np.asarray(fold, dtype=np.int64)
    expected = (len(fold), *weight.shape[1:])
    if tuple(activations.shape) != expected:
        raise AnchorlensError(f"The activations have shape {tuple(activations.shape)}, not {expected}.")
    if ((fold < 0) | (fold >= len(weight))).any():
        raise AnchorlensError(f"Folds must be between 0 and {len(weight) - 1}.")
    layers = (logits(activations[:, k], weight[:, k], bias[:, k]).numpy() for k in range(weight.shape[1]))
    return expit(np.stack([scores[np.arange(len(fold)), fold] for scores in layers], axis=1))


class _Plan:
    """The training rows and labels of every probe, and which probe scores each row. All layers share it."""

    def __init__(self, examples: pd.DataFrame, *, n_folds: int, seed: int) -> None:
        groups = examples["group"].to_numpy(dtype=object)
        self.correct = examples["correct"].to_numpy(dtype=bool)
        check_enough(groups, self.correct, n_folds=n_folds)
        splits = [assign_folds(groups, self.correct, n_folds=n_folds, seed=[seed, k]) for k in range(3)]
        self.fold = splits[0]
        self.shuffled = _shuffle_within_folds(examples["id"], self.correct, self.fold, seed=seed)

        held_out = np.arange(n_folds)[:, None]
        self.outer_train = self.fold != held_out
        train = [split != held_out for split in splits] + [self.outer_train]
        self.scorer = {
            name: block * n_folds + fold
            for block, (name, fold) in enumerate(
                zip(
                    ("pathway", "pathway_seed1", "pathway_seed2", "shuffled"),
                    [*splits, self.fold],
                    strict=True,
                )
            )
        }
        pair = np.zeros((n_folds, n_folds), dtype=np.int64)
        for index, (a, b) in enumerate(combinations(range(n_folds), 2), start=4 * n_folds):
            pair[a, b] = pair[b, a] = index
            train.append((self.outer_train[a] & self.outer_train[b])[None])
        self.inner_scorer = pair[:, self.fold]  # [outer fold, row]; meaningful on that fold's training rows
        self.train = np.concatenate(train)
        self.labels = np.tile(self.correct, (len(self.train), 1))
        self.labels[3 * n_folds : 4 * n_folds] = self.shuffled
        if _rarer_class(self.train, self.labels).min() == 0:
            raise NoProbe(
                f"The {self.correct.sum()} right and {(~self.correct).sum()} wrong answers cannot be spread "
                f"over {n_folds} folds with each subject kept in one: add questions about other subjects."
            )


def _fit_layer(
    plan: _Plan, read: Callable[[str, int], Tensor], layer: int, *, penalty: float, device: str | torch.device
) -> dict[str, np.ndarray]:
    rows, n_folds = np.arange(len(plan.fold)), len(plan.outer_train)

    def checked(condition: str) -> Tensor:
        activations = read(condition, layer)
        if activations.ndim != 2 or len(activations) != len(rows):
            raise AnchorlensError(
                f"The {condition} activations of layer {layer} have shape {tuple(activations.shape)}, "
                f"but there are {len(rows)} examples."
            )
        return activations.to(float64_device(device))

    features = checked("clean")
    solver = LogisticSolver(features, device=device)
    # Rounded first, so that the saved probes give the very numbers that are reported.
    weight, bias = (part.float() for part in solver.fit(plan.train, plan.labels, penalty=penalty))
    clean = expit(logits(features, weight, bias).numpy())
    knockout = expit(logits(checked("knockout"), weight, bias).numpy())
    random = expit(logits(checked("random"), weight[:n_folds], bias[:n_folds]).numpy())
    flipped = (clean > 0.5) != (knockout > 0.5)

    p_pathway = np.full(len(rows), np.nan)
    inner_flipped = flipped[rows, plan.inner_scorer]
    if _rarer_class(plan.outer_train, inner_flipped).min() >= MIN_PER_PATHWAY:
        pathway_probes = solver.fit(plan.outer_train, inner_flipped, penalty=penalty)
        p_pathway = expit(logits(features, *pathway_probes).numpy()[rows, plan.fold])
    return {
        "weight": weight[:n_folds].numpy().copy(),
        "bias": bias[:n_folds].numpy().copy(),
        "clean": clean[rows, plan.fold],
        "knockout": knockout[rows, plan.fold],
        "random": random[rows, plan.fold],
        "shuffled": clean[rows, plan.scorer["shuffled"]],
        **{name: flipped[rows, probe] for name, probe in plan.scorer.items() if name != "shuffled"},
        "p_pathway": p_pathway,
        "inner_auc": _auc(clean[rows, plan.inner_scorer], plan.correct, plan.outer_train),
    }


def _shuffle_within_folds(ids: pd.Series, labels: np.ndarray, fold: np.ndarray, *, seed: int) -> np.ndarray:
    """Within folds, so that the folds stay stratified; in id order, so that row order does not matter."""
    rng = np.random.default_rng([seed, 3])
    by_id = np.argsort(ids.to_numpy(dtype=object), kind="stable")
    shuffled = labels.copy()
    for value in np.unique(fold):
        members = by_id[fold[by_id] == value]
        shuffled[members] = rng.permutation(labels[members])
    return shuffled


def _rarer_class(
    train: Bool[np.ndarray, "problem row"], labels: Bool[np.ndarray, "problem row"]
) -> Int[np.ndarray, " problem"]:
    return np.minimum((train & labels).sum(axis=1), (train & ~labels).sum(axis=1))


def _auc(
    p: Float[np.ndarray, "problem row"],
    labels: Bool[np.ndarray, " row"],
    used: Bool[np.ndarray, "problem row"],
) -> Float[np.ndarray, " problem"]:
    ranks = rankdata(np.where(used, p, np.inf), axis=1)
    positives, negatives = (used & labels).sum(axis=1), (used & ~labels).sum(axis=1)
    return ((ranks * (used & labels)).sum(axis=1) / positives - (positives + 1) / 2) / negatives

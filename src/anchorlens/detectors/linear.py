"""The two linear pieces of every detector: probes on activations, and calibrated heads on a few numbers.

Both are kept as a line: the weights for the raw features, then the bias.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from anchorlens.probes.solver import LogisticSolver, logits

Line = Float[np.ndarray, " feature_and_bias"]
Mask = Bool[np.ndarray, " row"]
Scores = Float[np.ndarray, " row"]
Features = Float[np.ndarray, "row feature"]
Weights = dict[str, np.ndarray]  # all that a fitted detector needs to score new rows

MIN_PER_CLASS = 5  # training rows, for a gate or an expert


@dataclass(frozen=True)
class Split:
    """A training set, with the problems that score every row from the outside.

    Each problem but the last leaves one training fold out, and scores that fold. The last trains on all of
    `train`, and scores the other rows. No problem sees a row outside `train`.
    """

    train: Mask
    fold: Int[np.ndarray, " row"]

    @cached_property
    def problems(self) -> Bool[np.ndarray, "problem row"]:
        return np.vstack([self.train & (self.fold != self._inner_folds[:, None]), self.train])

    @cached_property
    def scorer(self) -> Int[np.ndarray, " row"]:
        return np.where(self.train, np.searchsorted(self._inner_folds, self.fold), len(self._inner_folds))

    @property
    def _inner_folds(self) -> np.ndarray:
        return np.unique(self.fold[self.train])


@dataclass(frozen=True)
class CrossProbe:
    """One probe for each problem of a split."""

    split: Split
    lines: Float[np.ndarray, "problem feature_and_bias"]

    @property
    def final(self) -> Line:
        """The probe that saw the whole training set."""
        return self.lines[-1]

    def held_out(self, activations: Float[Tensor, "row d_model"]) -> Scores:
        """Each row's logit from a probe that never saw its fold."""
        return project(self.lines, activations)[np.arange(len(activations)), self.split.scorer]


def fit_probes(
    solver: LogisticSolver, splits: list[Split], labels: Mask, *, penalty: float, among: Mask | None = None
) -> list[CrossProbe]:
    """A class-balanced probe for each split, on its rows `among`. Shared problems are solved once."""
    masks = [split.problems if among is None else split.problems & among for split in splits]
    distinct = {mask.tobytes(): mask for problems in masks for mask in problems}
    weight, bias = solver.fit(np.stack(list(distinct.values())), labels[None], penalty=penalty)
    lines = dict(zip(distinct, np.column_stack([weight.numpy(), bias.numpy()]), strict=True))
    return [
        CrossProbe(split, np.stack([lines[mask.tobytes()] for mask in problems]))
        for split, problems in zip(splits, masks, strict=True)
    ]


def can_fit(split: Split, labels: Mask, among: Mask | None = None) -> bool:
    """Whether the training set has enough of both classes, and each of its problems has some."""
    masks = split.problems if among is None else split.problems & among
    rarer = np.minimum((masks & labels).sum(axis=1), (masks & ~labels).sum(axis=1))
    return bool(rarer.min() > 0 and rarer[-1] >= MIN_PER_CLASS)


def project(
    lines: Float[np.ndarray, "line feature_and_bias"], activations: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, "row line"]:
    return logits(activations, torch.tensor(lines[:, :-1]), torch.tensor(lines[:, -1])).numpy()


def fit_head(features: Features, labels: Mask, train: Mask) -> Line:
    """Logistic regression with the classes at their true rates, so that it gives probabilities.

    On one feature this is Platt scaling. Rows with NaN are left out, and with one class it is a constant.
    """
    used = train & np.isfinite(features).all(axis=1)
    known, truth = features[used], labels[used]
    if truth.all() or not truth.any():
        return np.append(np.zeros(features.shape[1]), smoothed_log_odds(truth))
    mean, std = known.mean(axis=0), known.std(axis=0)
    scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-9)
    model = LogisticRegression(solver="newton-cholesky", tol=1e-8)
    weight = model.fit((known - mean) * scale, truth).coef_[0] * scale
    return np.append(weight, model.intercept_[0] - weight @ mean)


def apply_head(line: Line, features: Features) -> Scores:
    return features @ line[:-1] + line[-1]


def calibrated(probe: CrossProbe, scores: Scores, labels: Mask, train: Mask) -> CrossProbe:
    """The probe with Platt scaling folded in, fitted on its held-out `scores` for the rows in `train`."""
    slope, shift = fit_head(scores[:, None], labels, train)
    lines = slope * probe.lines
    lines[:, -1] += shift
    return CrossProbe(probe.split, lines)


def smoothed_log_odds(labels: Mask) -> float:
    return float(np.log((labels.sum() + 0.5) / ((~labels).sum() + 0.5)))

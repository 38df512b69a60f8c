"""Cross-fitting: every row is scored by a probe that never saw its fold.

A probe's weights are kept as one vector: those for the raw activations, then the bias. A "problem" is one probe
to fit, given by its training rows and its labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.probes.fitters import Fitter
from anchorlens.probes.solver import logits

ProbeWeights = Float[np.ndarray, " feature_and_bias"]
Mask = Bool[np.ndarray, " row"]

MIN_PER_CLASS = 5  # training rows, for a probe on pathways or on one pathway's examples


@dataclass(frozen=True)
class Split:
    """A training set in folds, and the probes to fit so that no row is scored by one that trained on it.

    There is one problem for each fold of `train`, which leaves that fold out and scores it. A last problem trains
    on all of `train`, and scores the rows outside it. No problem trains on a row outside `train` or `among`.
    """

    train: Mask
    fold: Int[np.ndarray, " row"]
    labels: Mask
    among: Mask | bool = True

    @cached_property
    def problems(self) -> Bool[np.ndarray, "problem row"]:
        """The training rows of each problem."""
        without_a_fold = self.train & (self.fold != self._inner_folds[:, None])
        return np.vstack([without_a_fold, self.train]) & self.among

    @cached_property
    def scorer(self) -> Int[np.ndarray, " row"]:
        """The problem whose probe scores each row."""
        return np.where(self.train, np.searchsorted(self._inner_folds, self.fold), len(self._inner_folds))

    @property
    def rarer_class(self) -> Int[np.ndarray, " problem"]:
        """How many training rows each problem has of its rarer class."""
        positives = (self.problems & self.labels).sum(axis=1)
        negatives = (self.problems & ~self.labels).sum(axis=1)
        return np.minimum(positives, negatives)

    @property
    def can_fit(self) -> bool:
        """Whether the training set has enough of both classes, and each of its problems has some."""
        return bool(self.rarer_class.min() > 0 and self.rarer_class[-1] >= MIN_PER_CLASS)

    def nested(self) -> list["Split"]:
        """The training set of each fold, in which choices can be made without that fold."""
        return [replace(self, train=self.train & (self.fold != fold)) for fold in self._inner_folds]

    @property
    def _inner_folds(self) -> np.ndarray:
        return np.unique(self.fold[self.train])


@dataclass(frozen=True)
class CrossProbe:
    """One probe for each problem of a split."""

    split: Split
    weights: Float[np.ndarray, "problem feature_and_bias"]

    @property
    def final(self) -> ProbeWeights:
        """The probe that saw the whole training set."""
        return self.weights[-1]

    def held_out(self, activations: Float[Tensor, "row d_model"]) -> Float[np.ndarray, " row"]:
        return held_out([self], activations)[0]


def cross_fit(fit: Fitter, splits: Sequence[Split], *, penalty: float) -> list[CrossProbe]:
    """The probes of all splits, from one call of the fitter. A problem that several share is solved once."""
    # As bytes, a problem's training rows and labels can be the key of a dict.
    problems_by_split = [
        [(rows.tobytes(), split.labels.tobytes()) for rows in split.problems] for split in splits
    ]
    distinct = list(dict.fromkeys(chain.from_iterable(problems_by_split)))
    train = np.array([np.frombuffer(rows, bool) for rows, _ in distinct])
    labels = np.array([np.frombuffer(labels, bool) for _, labels in distinct])
    solved = torch.column_stack(fit(train, labels, penalty=penalty))
    # Rounded as they are saved, so that saved probes give the very numbers that are reported.
    weights_of = dict(zip(distinct, solved.float().double().numpy(), strict=True))
    return [
        CrossProbe(split, np.stack([weights_of[problem] for problem in problems]))
        for split, problems in zip(splits, problems_by_split, strict=True)
    ]


def held_out(
    probes: Sequence[CrossProbe], activations: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, "probe row"]:
    """Each row's logit from the problem of each probe that never saw its fold."""
    all_logits = project(np.concatenate([probe.weights for probe in probes]), activations)
    first_columns = np.cumsum([0, *(len(probe.weights) for probe in probes[:-1])])
    columns = first_columns[:, None] + [probe.split.scorer for probe in probes]
    return all_logits[np.arange(len(all_logits)), columns]


def project(
    weights: Float[np.ndarray, "probe feature_and_bias"], activations: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, "row probe"]:
    """Every probe's logit for every row."""
    return logits(activations, torch.tensor(weights[:, :-1]), torch.tensor(weights[:, -1])).numpy()

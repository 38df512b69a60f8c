"""Cross-fitting: every row is scored by a probe that never saw its fold.

A probe is kept as a line: the weights for the raw activations, then the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
    """A training set, with the problems that score every row from the outside.

    Each problem but the last leaves one training fold out, and scores that fold. The last trains on all of
    `train`, and scores the other rows. No problem sees a row outside `train`, or outside `among`.
    """

    train: Mask
    fold: Int[np.ndarray, " row"]
    labels: Mask
    among: Mask | bool = True

    @cached_property
    def problems(self) -> Bool[np.ndarray, "problem row"]:
        return np.vstack([self.train & (self.fold != self._inner_folds[:, None]), self.train]) & self.among

    @cached_property
    def scorer(self) -> Int[np.ndarray, " row"]:
        return np.where(self.train, np.searchsorted(self._inner_folds, self.fold), len(self._inner_folds))

    @property
    def rarer_class(self) -> Int[np.ndarray, " problem"]:
        return np.minimum(*((self.problems & side).sum(axis=1) for side in (self.labels, ~self.labels)))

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
    keys = [[(mask.tobytes(), split.labels.tobytes()) for mask in split.problems] for split in splits]
    distinct = list(dict.fromkeys(key for own in keys for key in own))
    train, labels = np.array([[np.frombuffer(part, bool) for part in key] for key in distinct]).swapaxes(0, 1)
    # Rounded as they are saved, so that saved probes give the very numbers that are reported.
    solved = torch.column_stack(fit(train, labels, penalty=penalty)).float().double().numpy()
    lines = dict(zip(distinct, solved, strict=True))
    return [
        CrossProbe(split, np.stack([lines[key] for key in own]))
        for split, own in zip(splits, keys, strict=True)
    ]


def held_out(
    probes: Sequence[CrossProbe], activations: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, "probe row"]:
    """Each row's logit from the problem of each probe that never saw its fold."""
    every = project(np.concatenate([probe.weights for probe in probes]), activations)
    firsts = np.cumsum([0, *(len(probe.weights) for probe in probes[:-1])])
    return every[np.arange(len(every)), firsts[:, None] + [probe.split.scorer for probe in probes]]


def project(
    lines: Float[np.ndarray, "line feature_and_bias"], activations: Float[Tensor, "row d_model"]
) -> Float[np.ndarray, "row line"]:
    return logits(activations, torch.tensor(lines[:, :-1]), torch.tensor(lines[:, -1])).numpy()

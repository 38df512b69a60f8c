"""A seeded bootstrap over whole subject groups, for means, contrasts and AUC.

Resamples are drawn once, as a count for each group, so a mean over all of them is one matrix product and
all statistics of one `Bootstrap` are paired. Values are [example] or [example, column]; NaN means absent.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.sparse import csr_array

from anchorlens.stats.estimates import MIN_GROUPS, Estimate, Interval, difference, ratio

N_DRAWS = 1000
Values = Float[np.ndarray, "example *column"]
Labels = Bool[np.ndarray, "example *column"]


class Bootstrap:
    """Resamples of the `groups` that the examples belong to. The order of the examples does not matter.

    The resamples follow from the groups' names and the seed, so two bootstraps of the same groups are paired too.
    """

    def __init__(self, groups: Iterable[str], *, seed: int = 0, n_draws: int = N_DRAWS) -> None:
        names, self._group = np.unique(np.array(list(groups), dtype=object), return_inverse=True)
        n_groups = len(names)
        n = len(self._group)
        self._members = csr_array((np.ones(n), (self._group, np.arange(n))), shape=(n_groups, n))
        rng = np.random.default_rng(seed)
        self._counts = np.empty((n_groups, n_draws), dtype=np.float32)  # how often a draw picks each group
        for start in range(0, n_draws, 50):
            block = self._counts[:, start : start + 50]
            width = block.shape[1]
            picks = rng.integers(max(n_groups, 1), size=(n_groups, width))
            cells = picks * width + np.arange(width)  # as indices into the flattened block
            block[:] = np.bincount(cells.ravel(), minlength=block.size).reshape(block.shape)
        self._inflation = np.sqrt(n_groups / max(n_groups - 1, 1))  # Bessel's correction

    def mean(self, values: Values, *, where: Labels | None = None) -> Estimate:
        """The mean over the examples `where` it is true."""
        values, used = _present(values, where)
        sizes = self._members @ used
        value = ratio(np.where(used, values, 0).sum(axis=0), used.sum(axis=0))
        residuals = self._members @ np.where(used, values - value, 0)  # centred, so float32 sums are safe
        replicates = value + ratio(self._resampled(residuals), self._resampled(sizes))
        return self._estimate(value, replicates, used.sum(axis=0), sizes)

    def rate(self, values: Values, *, where: Labels | None = None) -> Estimate:
        """The mean of values between 0 and 1. Its interval keeps a width at 0 and at 1."""
        return replace(self.mean(values, where=where), bounds=(0, 1), proportion=True)

    def rate_difference(self, first: Values, second: Values) -> Estimate:
        """The paired difference of two rates, over the examples that have both."""
        return replace(self.mean(np.asarray(first, float) - np.asarray(second, float)), bounds=(-1, 1))

    def contrast(
        self, values: Values, side: Labels, *, strata: Labels | None = None, proportion: bool = False
    ) -> tuple[Interval, float]:
        """The mean where `side` is true less the mean where it is false, and the smaller side's groups.

        The sides are compared inside each column and each of the two `strata`, and these differences are
        averaged with Mantel-Haenszel weights: a comparison that lacks one side counts for nothing.
        """
        values, used = _present(values, np.ones_like(side, dtype=bool))
        side = _columns(side).astype(bool)
        if strata is not None:
            used = np.hstack([used & _columns(strata), used & ~_columns(strata)])
            values = np.tile(values, 2)
            side = np.tile(side, 2)
        masks = [used & side, used & ~side]
        sizes = [self._members @ mask for mask in masks]

        def totals(by_group: np.ndarray) -> np.ndarray:  # the sample's, then each resample's
            return np.vstack([by_group.sum(axis=0), self._resampled(by_group)])

        counts = [totals(size) for size in sizes]
        sides = []
        for this, other in ((0, 1), (1, 0)):
            weight = np.nan_to_num(ratio(counts[other], counts[0] + counts[1]))
            sums = totals(self._members @ np.where(masks[this], values, 0))
            mean = ratio((weight * sums).sum(axis=1), (weight * counts[this]).sum(axis=1))[:, None]
            estimate = self._estimate(mean[0], mean[1:], np.zeros(1, int), sizes[this] @ weight[0, :, None])
            if proportion:
                estimate = replace(estimate, bounds=(0, 1), proportion=True)
            sides.append(estimate)
        has_both_sides = (counts[0][0] > 0) & (counts[1][0] > 0)
        compared = used[:, has_both_sides].any(axis=1).sum(keepdims=True)
        fewest_groups = min(float(estimate.groups[0]) for estimate in sides)
        return difference(*sides)._replace(n=compared), fewest_groups

    def gap(self, values: Values, side: Bool[np.ndarray, " example"], strata: Iterable[str]) -> Estimate:
        """For each column, the mean where `side` is true less that where it is false, inside each stratum.

        The differences are averaged with Mantel-Haenszel weights. No value may be absent.
        """
        values = _columns(values)
        n = len(side)
        cell = 2 * _codes(strata, n) + side  # so cell ^ 1 is the other side of the same stratum
        cells = csr_array((np.ones(n), (cell, np.arange(n))), shape=(2 * (cell.max() // 2 + 1), n))

        def weights(counts: Float[np.ndarray, "example draw"]) -> Float[np.ndarray, "example draw"]:
            sizes = cells @ counts
            this_side = sizes[cell]
            other_side = sizes[cell ^ 1]
            weight = counts * np.nan_to_num(ratio(other_side, this_side + other_side))
            return np.where(side[:, None], 1, -1) * ratio(weight, weight[side].sum(axis=0))

        sample = weights(np.ones((n, 1)))
        blocks = np.array_split(self._counts, 10, axis=1)
        replicates = np.vstack([weights(block[self._group]).T @ values for block in blocks])
        sizes = [self._members @ np.nan_to_num(np.abs(sample) * rows[:, None]) for rows in (side, ~side)]
        smaller = min(sizes, key=lambda size: (np.count_nonzero(size) >= MIN_GROUPS, _effective(size)[0]))
        compared = np.full(values.shape[1], np.count_nonzero(np.nan_to_num(sample)))
        return self._estimate((sample.T @ values)[0], replicates, compared, smaller.repeat(len(compared), 1))

    def slope(self, values: Values, regressor: Values, cells: Iterable[object]) -> Estimate:
        """For each column, the least-squares slope of `values` on `regressor`, with an intercept for each cell.

        It is 0 where the regressor does not vary inside any cell. No value may be absent.
        """
        values = _columns(values)
        regressor = _columns(regressor)
        codes = _codes(cells, len(values))
        # Each has the sample's sum about the cells' means, then each resample's.
        covariation = np.zeros((1 + self._counts.shape[1], values.shape[1]))
        variation = np.zeros_like(covariation)
        for rows in pd.Series(codes).groupby(codes).indices.values():
            counts = np.vstack([np.ones(len(rows)), self._counts[self._group[rows]].T])
            size = counts.sum(axis=1, keepdims=True).clip(min=1)
            x = regressor[rows] - regressor[rows].mean(axis=0)
            y = values[rows] - values[rows].mean(axis=0)
            x_total = counts @ x
            covariation += counts @ (x * y) - x_total * (counts @ y) / size
            variation += counts @ (x * x) - x_total * x_total / size
        rounding = 1e-12 * (regressor**2).sum(axis=0)
        slopes = np.nan_to_num(ratio(covariation, np.where(variation > rounding, variation, 0)))
        sizes = self._members @ np.ones_like(values)
        return self._estimate(slopes[0], slopes[1:], np.full(values.shape[1], len(values)), sizes)

    def auc(self, labels: Labels, scores: Values, *, strata: Iterable[object] | None = None) -> Estimate:
        """The chance that a positive outscores a negative; with `strata`, a negative of its own stratum."""
        scores, labels = np.broadcast_arrays(_columns(scores).astype(float), _columns(labels).astype(bool))
        codes = _codes(strata, len(scores))
        n_columns = scores.shape[1]
        value = np.full(n_columns, np.nan)
        n = np.zeros(n_columns, int)
        groups = np.zeros(n_columns)
        replicates = np.full((self._counts.shape[1], n_columns), np.nan)
        for column in range(n_columns):
            pairs = _Pairs(labels[:, column], scores[:, column], codes)
            n[column] = len(pairs.positives) + len(pairs.negatives)
            sizes = [np.bincount(self._group[rows]) for rows in (pairs.positives, pairs.negatives)]
            if min(np.count_nonzero(size) for size in sizes) < MIN_GROUPS:
                continue
            value[column] = pairs.auc()
            groups[column] = min(_effective(size) for size in sizes)
            replicates[:, column] = pairs.resampled(self._counts, self._group)
        replicates = value + (replicates - value) * self._inflation
        return Estimate(value, replicates, n, groups, bounds=(0, 1), proportion=True, unseen_effect=0.5)

    def auc_gain(self, labels: Labels, scores: Values, baseline: Values) -> Estimate:
        """The paired gain in AUC of `scores` over `baseline`, on the examples that have both."""
        scores, baseline = np.broadcast_arrays(_columns(scores), _columns(baseline))
        absent = np.isnan(scores) | np.isnan(baseline)
        first, second = (self.auc(labels, np.where(absent, np.nan, part)) for part in (scores, baseline))
        return first - second

    def _resampled(self, by_group: np.ndarray) -> Float[np.ndarray, "draw column"]:
        return (self._counts.T @ by_group.astype(np.float32)).astype(float)

    def _estimate(
        self, value: np.ndarray, replicates: np.ndarray, n: np.ndarray, sizes: np.ndarray
    ) -> Estimate:
        value = np.where(np.count_nonzero(sizes, axis=0) >= MIN_GROUPS, value, np.nan)
        return Estimate(value, value + (replicates - value) * self._inflation, n, _effective(sizes))


def auc_within(
    labels: Bool[np.ndarray, " example"],
    scores: Float[np.ndarray, " example"],
    strata: Iterable[object] | None,
) -> float:
    """AUC over the pairs that share a stratum (all pairs for None). NaN if there is no such pair."""
    scores = np.asarray(scores, dtype=float)
    return _Pairs(np.asarray(labels, dtype=bool), scores, _codes(strata, len(scores))).auc()


class _Pairs:
    """Sorts the negatives by stratum and score, so that those below a positive are one run of them.

    For each positive, the negatives of its stratum run from `start` to `end`. Those before `below` have a lower
    score, and those from there to `through` an equal one.
    """

    def __init__(self, labels: np.ndarray, scores: np.ndarray, strata: np.ndarray) -> None:
        known = ~np.isnan(scores) & (strata >= 0)
        known &= np.isin(strata, strata[known & labels]) & np.isin(strata, strata[known & ~labels])
        # A key is a score's rank, above a floor that keeps the strata apart.
        floor = strata * (len(scores) + 1)
        key = floor + np.unique(scores, return_inverse=True)[1]
        self.positives = np.flatnonzero(known & labels)
        negatives = np.flatnonzero(known & ~labels)
        self.negatives = negatives[np.argsort(key[negatives], kind="stable")]
        positive_key = key[self.positives]
        positive_floor = floor[self.positives]
        limits = [positive_floor, positive_key, positive_key + 1, positive_floor + len(scores) + 1]
        self.start, self.below, self.through, self.end = np.searchsorted(key[self.negatives], limits)

    def auc(self) -> float:
        wins = (self.below + self.through) / 2 - self.start
        return float(ratio(wins.sum(), (self.end - self.start).sum()))

    def resampled(self, counts: Float[np.ndarray, "group draw"], group: np.ndarray) -> np.ndarray:
        """The AUC of each resample."""
        aucs = []
        width = max(16, 2**19 // len(group))
        ties = not np.array_equal(self.below, self.through)
        for first in range(0, counts.shape[1], width):
            block = counts[:, first : first + width]
            running = np.zeros((len(self.negatives) + 1, block.shape[1]), dtype=np.float32)
            np.cumsum(block[group[self.negatives]], axis=0, out=running[1:])
            beaten = (running[self.below] + running[self.through]) / 2 if ties else running[self.below]
            weight = block[group[self.positives]]
            if self.start.any() or (self.end < len(self.negatives)).any():
                earlier = np.einsum("pd,pd->d", weight, running[self.start], dtype=float)
                pairs = np.einsum("pd,pd->d", weight, running[self.end], dtype=float) - earlier
            else:
                earlier = 0
                pairs = weight.sum(axis=0) * running[-1].astype(float)
            wins = np.einsum("pd,pd->d", weight, beaten, dtype=float) - earlier
            aucs.append(ratio(wins, pairs))
        return np.concatenate(aucs)


def _columns(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values)
    return values[:, None] if values.ndim == 1 else values


def _present(values: Values, where: Labels | None) -> tuple[np.ndarray, np.ndarray]:
    values = _columns(values).astype(float)
    used = ~np.isnan(values)
    if where is not None:
        used = used & _columns(where)
    return np.broadcast_to(values, used.shape), used


def _codes(strata: Iterable[object] | None, n: int) -> np.ndarray:
    """A number for each stratum, and -1 where it is missing."""
    if strata is None:
        return np.zeros(n, dtype=int)
    return pd.factorize(pd.Series(list(strata), dtype=object))[0]


def _effective(sizes: np.ndarray) -> np.ndarray:
    """Kish's effective number of groups of these sizes."""
    return np.nan_to_num(ratio(sizes.sum(axis=0) ** 2, (sizes**2).sum(axis=0)))

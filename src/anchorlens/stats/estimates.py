"""A statistic with its bootstrap replicates, and the rules that turn them into a 95% interval.

Plain percentile intervals are too narrow for small or skewed groups, and have no width at all for a rate
of 0% or 100%. These take the standard error and the skew from the replicates instead, with Student's t.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

MIN_GROUPS = 5  # with fewer, an estimate is NaN
Z = 1.959964


class Interval(NamedTuple):
    """An estimate, its 95% interval and the number of examples: arrays with one entry per column."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: np.ndarray

    def scaled(self, factor: float, *, origin: float = 0) -> "Interval":
        """In other units: a positive `factor` times the distance from `origin`."""
        value, low, high = (factor * (part - origin) for part in self[:3])
        return Interval(value, low, high, self.n)


@dataclass(frozen=True)
class Estimate:
    """Statistics of one `Bootstrap`, one per column. Those of the same `Bootstrap` are paired."""

    value: Float[np.ndarray, " column"]
    replicates: Float[np.ndarray, "draw column"]  # NaN where a resample leaves the statistic undefined
    n: np.ndarray
    groups: np.ndarray  # the effective number (Kish's): a few large groups count for less than their number
    bounds: tuple[float, float] | None = None  # of one observation, if it has any
    proportion: bool = False
    # 0.5 for an AUC, where an unforeseen example scores at chance and not at a bound.
    unseen_effect: float = 1

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The paired difference of two statistics of the same examples."""
        return Estimate(
            self.value - other.value,
            self.replicates - other.replicates,
            np.minimum(self.n, other.n),
            np.minimum(self.groups, other.groups),
        )

    def __mul__(self, other: "Estimate") -> "Estimate":
        """The product of two statistics of the same examples."""
        return Estimate(
            self.value * other.value,
            self.replicates * other.replicates,
            np.minimum(self.n, other.n),
            np.minimum(self.groups, other.groups),
        )

    def average(self, columns: np.ndarray) -> "Estimate":
        """The mean of some columns, as one column. With none it is NaN."""
        return replace(
            self,
            value=_mean(self.value[columns, None]),
            replicates=_mean(self.replicates[:, columns].T)[:, None],
            n=self.n[columns].max(initial=0, keepdims=True),
            groups=np.nan_to_num(_mean(self.groups[columns, None])),
        )

    @property
    def t(self) -> Float[np.ndarray, " column"]:
        """Student's t for a 95% interval."""
        return stdtrit(np.maximum(self.groups - 1, 1), 0.975)

    def take(self, columns: slice) -> "Estimate":
        parts = {name: getattr(self, name)[..., columns] for name in ("value", "replicates", "n", "groups")}
        return replace(self, **parts)

    def any_above_zero(self) -> bool:
        """Whether some column is above 0, by a test that errs no more often than that of a single interval."""
        deviation = _deviations(self)
        spread = np.sqrt(_mean(deviation * deviation))
        largest = np.nan_to_num(ratio(deviation, spread)).max(axis=1)
        return bool((self.value > spread * np.quantile(largest, 0.975) * self.t / Z).any())

    def against_chance(self) -> "Estimate":
        """For testing a cross-fitted AUC against 0.5, with twice the variance.

        Every two folds train on each other, so a chance pattern that they share counts twice. Resampling
        fixed scores misses this, and would find a signal in meaningless labels one time in ten.
        """
        return replace(self, replicates=self.value + (self.replicates - self.value) * np.sqrt(2))

    def interval(self) -> Interval:
        """The 95% interval of each column."""
        deviation = _deviations(self)
        square = deviation * deviation
        variance = _mean(square)
        t = self.t
        if self.proportion:
            low, high = _wilson(self.value, variance, t)
        else:
            # The bootstrap-t's first-order correction for skew, applied only where it widens the interval.
            skew = np.nan_to_num(ratio(_mean(square * deviation), variance**1.5))
            shift = skew * (2 * Z**2 + 1) / 6
            low = self.value - np.sqrt(variance) * (t - np.minimum(shift, 0))
            high = self.value + np.sqrt(variance) * (t + np.maximum(shift, 0))
        if self.bounds is not None:
            # This share of groups could lie at either bound and still be missing from the sample.
            unseen = self.unseen_effect * Z**2 / (self.groups + Z**2)
            low = np.minimum(low, self.value + unseen * (self.bounds[0] - self.value)).clip(*self.bounds)
            high = np.maximum(high, self.value + unseen * (self.bounds[1] - self.value)).clip(*self.bounds)
        return Interval(self.value, low, high, self.n)


def difference(first: Estimate, second: Estimate) -> Interval:
    """`first` less `second` for different examples, combining the two intervals as Newcombe's method does."""
    a = first.interval()
    b = second.interval()
    x = _deviations(first)
    y = _deviations(second)
    correlation = np.nan_to_num(ratio(_mean(x * y), np.sqrt(_mean(x * x) * _mean(y * y)))).clip(-1, 1)

    def reach(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return np.sqrt(np.maximum(u**2 + v**2 - 2 * correlation * u * v, 0))

    value = a.value - b.value
    below = reach(a.value - a.low, b.high - b.value)
    above = reach(a.high - a.value, b.value - b.low)
    return Interval(value, value - below, value + above, a.n + b.n)


def quotient(top: Estimate, bottom: Estimate) -> Interval:
    """`top` over `bottom` for the same examples, with Fieller's interval. NaN unless `bottom` is clearly above 0.

    The interval holds each r for which that of `top` − r·`bottom` holds 0.
    """
    x = _deviations(top)
    y = _deviations(bottom)
    t2 = bottom.t**2
    # Its ends are the roots of a·r² − 2b·r + c.
    a = np.where(bottom.value > 0, bottom.value**2 - t2 * _mean(y * y), np.nan)
    b = top.value * bottom.value - t2 * _mean(x * y)
    c = top.value**2 - t2 * _mean(x * x)
    half = np.sqrt(np.maximum(b**2 - a * c, 0))
    value = np.where(a > 0, ratio(top.value, bottom.value), np.nan)
    # Rounding could leave the value just outside an interval of no width.
    low = np.minimum(ratio(b - half, a), value)
    high = np.maximum(ratio(b + half, a), value)
    return Interval(value, low, high, top.n)


def linearised_quotient(top: Estimate, bottom: Estimate) -> Estimate:
    """`top` over `bottom`, in a form that can be subtracted from another. `bottom` must be clearly above 0.

    The replicates are those of the delta method. Their own quotients would explode where `bottom` comes near 0.
    """
    value = ratio(top.value, bottom.value)
    replicates = value + ratio(top.replicates - value * bottom.replicates, bottom.value)
    return Estimate(value, replicates, top.n, np.minimum(top.groups, bottom.groups))


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Division that gives NaN, and no warning, where the denominator is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def _deviations(estimate: Estimate) -> Float[np.ndarray, "draw column"]:
    return estimate.replicates - _mean(estimate.replicates)


def _mean(values: np.ndarray) -> np.ndarray:
    known = ~np.isnan(values)
    return ratio(np.where(known, values, 0).sum(axis=0), known.sum(axis=0))


def _wilson(p: np.ndarray, variance: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's interval, for the number of independent trials that would give this variance."""
    k = np.nan_to_num(ratio(t**2 * variance, p * (1 - p)))
    half = np.sqrt(np.maximum(k * p * (1 - p) + k**2 / 4, 0))
    return (p + k / 2 - half) / (1 + k), (p + k / 2 + half) / (1 + k)

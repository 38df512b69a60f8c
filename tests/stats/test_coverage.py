"""How often the 95% intervals hold the truth. `pytest -s` prints the figures that the docs quote."""

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from anchorlens.stats.intervals import Bootstrap

TRIALS = 1000  # one a column


class World:
    """Groups of 1 to 5 examples, which share half of the variance of every variable."""

    def __init__(self, n_groups):
        self.rng = np.random.default_rng(0)
        self.group = np.arange(n_groups).repeat(self.rng.integers(1, 6, n_groups))
        self.bootstrap = Bootstrap(self.group.astype(str))

    def normal(self):
        shared = self.rng.normal(size=(self.group[-1] + 1, TRIALS))[self.group]
        return (shared + self.rng.normal(size=shared.shape)) / np.sqrt(2)

    def chance(self, p):
        return self.normal() < ndtri(p)


def mean(w):
    return w.bootstrap.mean(w.normal()).interval(), 0


def skewed_mean(w):
    return w.bootstrap.mean(ndtr(w.normal()) ** 4, where=w.chance(0.7)).interval(), 1 / 5


def rate(w, p=0.3):
    return w.bootstrap.rate(w.chance(p)).interval(), p


def rare_rate(w):
    return rate(w, 0.03)


def paired_rates(w):
    shared = w.normal()
    first, second = ((shared + w.normal()) / np.sqrt(2) < ndtri(p) for p in (0.4, 0.2))
    return w.bootstrap.rate_difference(first, second).interval(), 0.2


def auc(w):
    labels = w.chance(0.4)
    return w.bootstrap.auc(labels, w.normal() + 1.2 * labels).interval(), ndtr(1.2 / np.sqrt(2))


def auc_within_strata(w):
    labels, strata = w.chance(0.4), w.group % 3
    scores = w.normal() + 1.2 * labels + 5 * strata[:, None]
    return w.bootstrap.auc(labels, scores, strata=strata).interval(), ndtr(1.2 / np.sqrt(2))


def auc_gain(w):
    labels, shared = w.chance(0.4), w.normal()
    first, second = ((shared + w.normal()) / np.sqrt(2) + shift * labels for shift in (1.2, 0.8))
    truth = ndtr(1.2 / np.sqrt(2)) - ndtr(0.8 / np.sqrt(2))
    return w.bootstrap.auc_gain(labels, first, second).interval(), truth


def contrast_within_verdict(w):
    verdict = w.chance(0.5)
    q = w.chance(np.where(verdict, 0.7, 0.2))
    correct = w.chance(0.2 + 0.4 * verdict + 0.15 * q)
    trials = [
        w.bootstrap.contrast(correct[:, k], q[:, k], strata=verdict[:, k], proportion=True)[0]
        for k in range(TRIALS)
    ]
    return np.concatenate(trials, axis=1), 0.15


STATISTICS = [mean, skewed_mean, rate, rare_rate, paired_rates, auc, auc_within_strata, auc_gain]


@pytest.mark.full
@pytest.mark.parametrize("statistic", [*STATISTICS, contrast_within_verdict])
@pytest.mark.parametrize(("n_groups", "most"), [(12, 100), (30, 100), (120, 98)])
def test_coverage(statistic, n_groups, most):
    """With few groups an interval may be too wide, but never too narrow."""
    (value, low, high, _), truth = statistic(World(n_groups))
    estimated = ~np.isnan(value)
    coverage = 100 * ((low <= truth) & (truth <= high))[estimated].mean()
    print(f"\n{statistic.__name__}, {n_groups} groups: {coverage:.1f}% of {estimated.sum()}")
    assert estimated.sum() > TRIALS / 2
    assert 92 <= coverage <= most

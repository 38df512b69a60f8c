"""A threshold with a guarantee, by Learn then Test (Angelopoulos et al., arXiv:2110.01052).

An answer is accepted if its score reaches the threshold. The risk is the share of accepted answers that are wrong, and
the coverage the share of all answers that are accepted.
"""

import math
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtr, betainc

Thresholds = Float[np.ndarray, " threshold"]

_COVERAGES = np.linspace(0.02, 1, 50)
_SIZES = np.unique(np.geomspace(1, 1e7, 1500).astype(int))


class Scored(NamedTuple):
    """Independent examples. One with a score of NaN is never accepted."""

    score: Float[np.ndarray, " example"]
    correct: Bool[np.ndarray, " example"]

    def counts(self, thresholds: Thresholds) -> tuple[Int[np.ndarray, " threshold"], ...]:
        """How many each threshold accepts, and how many of those are wrong."""
        is_accepted = self.score >= thresholds[:, None]
        return is_accepted.sum(axis=1), (is_accepted & ~self.correct).sum(axis=1)

    def p_values(self, thresholds: Thresholds, risk: float) -> Thresholds:
        """The exact chance of so few wrong answers, if the true risk were just above `risk`."""
        accepted, wrong = self.counts(thresholds)
        return bdtr(wrong, accepted, risk)

    def thresholds(self) -> Thresholds:
        """From the highest down, in steps of equal coverage."""
        known = self.score[np.isfinite(self.score)]
        return np.unique(np.quantile(known, 1 - _COVERAGES, method="lower"))[::-1] if len(known) else known


def testing_order(training: Scored, risk: float) -> Thresholds:
    """Downwards from the threshold that looks surest in the training set. A higher one accepts too few to pass."""
    thresholds = training.thresholds()
    return thresholds[training.p_values(thresholds, risk).argmin() :] if len(thresholds) else thresholds


def certify(order: Thresholds, set_aside: Scored, risk: float, confidence: float) -> float | None:
    """The last threshold to pass before one fails. Stopping there is what spares a correction for many tests."""
    tested = zip(order.tolist(), set_aside.p_values(order, risk), strict=True)
    passed = list(takewhile(lambda test: test[1] <= 1 - confidence, tested))
    return passed[-1][0] if passed else None


def fewest_accepted(risk: float, confidence: float) -> int:
    """How many accepted answers a certificate needs, if none of them is wrong."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-risk))


def examples_needed(scored: Scored, risk: float, confidence: float) -> int | None:
    """About how many examples like these would pass a test half the time. None if no threshold looks safe enough."""
    accepted, wrong = scored.counts(scored.thresholds())
    # One more wrong answer than was seen, or a handful of right ones would promise a risk of 0.
    rates = (wrong + 1) / (accepted + 1)
    sizes = []
    for n_accepted, rate in zip(accepted, rates, strict=True):
        # The binomial distribution function, for a count that need not be whole.
        p_values = betainc(np.maximum(_SIZES * (1 - rate), 1e-9), _SIZES * rate + 1, 1 - risk)
        if rate < risk and (p_values <= 1 - confidence).any():
            sizes.append(_SIZES[p_values <= 1 - confidence][0] * len(scored.score) / n_accepted)
    return math.ceil(min(sizes)) if sizes else None

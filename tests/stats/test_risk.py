"""Certified thresholds: their guarantee by simulation, and MAPIE as a second route."""

import operator

import numpy as np
import pytest
from mapie.risk_control import BinaryClassificationController
from scipy.stats import binom

from anchorlens.stats import risk as risks
from anchorlens.stats.risk import Scored, certify, examples_needed, fewest_accepted

CHANCES = {  # of a right answer, by score
    "calibrated": lambda score: score,
    "just too risky": lambda score: np.full_like(score, 0.79),
    "worst at the top": lambda score: np.where(score > 0.95, 0.3, np.minimum(1, 0.4 + score)),
}


def draw(rng, n, chance=CHANCES["calibrated"]):
    score = rng.random(n)
    return Scored(score, rng.random(n) < chance(score))


def certified(rng, n, chance=CHANCES["calibrated"]):
    order = risks.testing_order(draw(rng, n, chance), 0.2)
    return certify(order, draw(rng, n, chance), 0.2, 0.9)


@pytest.mark.parametrize("n", [150, 1000])
@pytest.mark.parametrize("name", CHANCES)
def test_the_risk_is_exceeded_no_more_often_than_promised(name, n):
    rng = np.random.default_rng(0)
    thresholds = [certified(rng, n, CHANCES[name]) for _ in range(1000)]
    found = [threshold for threshold in thresholds if threshold is not None]
    exceeded = sum(1 - CHANCES[name](np.linspace(threshold, 1, 2000)).mean() > 0.2 for threshold in found)
    print(f"{name}, {n} examples: {len(found)} of 1,000 have a threshold, and {exceeded} exceed the risk")
    assert exceeded <= 100
    if name == "calibrated" and n == 1000:  # the best threshold is 0.6
        assert len(found) > 950 and np.median(found) < 0.7


@pytest.mark.filterwarnings("ignore::UserWarning")  # MAPIE warns of risks that are not monotonic
def test_mapie_certifies_the_same_threshold():
    rng = np.random.default_rng(1)
    ours, theirs = [], []
    for n in (30, 60, 100, 200, 400, 800) * 3:
        order = risks.testing_order(draw(rng, n), 0.2)
        tested = draw(rng, n)
        controller = BinaryClassificationController(
            lambda scores: np.column_stack([1 - scores[:, 0], scores[:, 0]]),
            "precision",
            target_level=0.8,
            confidence_level=0.9,
            list_predict_params=order,
            fwer_method="fixed_sequence",
        )
        controller.calibrate(tested.score[:, None], tested.correct.astype(int))
        ours.append(certify(order, tested, 0.2, 0.9))
        theirs.append(min(controller.valid_predict_params, default=None))
        if (
            ours[-1] != theirs[-1]
        ):  # MAPIE rounds n × risk up, and floating point can make that one error more
            [accepted], [wrong] = tested.counts(order[[len(controller.valid_predict_params)]])
            assert np.ceil(accepted * (1 - (accepted - wrong) / accepted)) == wrong + 1
            assert ours[-1] < (theirs[-1] or np.inf)
    assert sum(map(operator.eq, ours, theirs)) >= 15
    assert None in ours and len(set(ours)) > 5


def test_ten_percent_takes_22_accepted_answers_with_no_error():
    assert fewest_accepted(0.1, 0.9) == 22
    for n, expected in ((21, None), (22, 0.5)):
        assert certify(np.array([0.5]), Scored(np.ones(n), np.ones(n, bool)), 0.1, 0.9) == expected
    unscored = Scored(np.append(np.ones(21), np.nan), np.ones(22, bool))
    assert certify(np.array([2, 0.5]), unscored, 0.1, 0.9) is None


def test_the_examples_needed_pass_about_half_the_time():
    steady = Scored(np.ones(10_000), np.arange(10_000) >= 1500)
    needed = examples_needed(steady, 0.2, 0.9)
    most_wrong = binom.ppf(0.1, needed, 0.2) - 1
    assert 0.35 < binom.cdf(most_wrong, needed, 0.15) < 0.75
    assert examples_needed(steady, 0.15, 0.9) is None

"""The fixed rule that judges steering, on answers whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from anchorlens.analysis.steering_curves import SteeringCurves
from anchorlens.stats.grid import Grid

N = 200


def statuses(accuracy, *, strengths=(-2, 2), controls=2, seed=0):
    """`accuracy(direction, strength)` is the chance of a right answer. Easy examples are easy under every push."""
    rng = np.random.default_rng(seed)
    ids = [str(index) for index in range(N)]
    hardness = rng.random(N)

    def answers(direction, strength):
        correct = np.where(rng.random(N) < 0.2, rng.random(N), hardness) < accuracy(direction, strength)
        cells = {"id": ids, "layer": 1, "direction": direction, "strength": strength, "response": "x"}
        return pd.DataFrame(cells).assign(correct=correct, outcome=np.where(correct, "right", "wrong"))

    steered = [answers("probe", strength) for strength in strengths]
    steered += [answers(f"random_{index}", sign * 2) for index in range(controls) for sign in (-1, 1)]
    examples = pd.DataFrame({"id": ids, "group": ids, "correct": hardness < 0.5})
    extras = {"steered": pd.concat(steered), "unsteered": answers(None, 0)}
    run = SimpleNamespace(grid=Grid("Set", examples, pd.Series([0, 1])), extras=extras)
    effects = [claim.measure(run) for claim in SteeringCurves.claims]
    return [effect and effect.status == "supported" for effect in effects]


def along(**slopes):
    return lambda direction, strength: 0.5 + slopes.get(direction or "", 0) * strength


def test_a_direction_that_helps_is_found():
    assert statuses(along(probe=0.12)) == [True, True]
    assert statuses(along(probe=0.12), strengths=[2]) == [True, True]
    assert statuses(along(probe=-0.12)) == [False, False]


def test_one_that_only_harms_from_behind_is_causal_and_no_gain():
    def only_harms(direction, strength):
        return 0.15 if direction == "probe" and strength < 0 else 0.5

    assert statuses(only_harms) == [True, False]
    assert statuses(only_harms, strengths=[-2]) == [True, None]


@pytest.mark.parametrize("slope", [0.12, -0.12])
def test_a_random_direction_that_does_as_much_at_either_sign_undoes_it(slope):
    assert statuses(along(probe=0.12, random_1=slope)) == [False, False]


def test_with_no_controls_only_the_gain_is_judged():
    assert statuses(along(probe=0.12), controls=0) == [None, True]


def test_a_direction_with_no_effect_is_seldom_found():
    assert np.sum([statuses(along(), seed=seed) for seed in range(15)]) == 0

"""The shares of the signal, on made-up logits whose truth is known. `pytest -s` prints the figures of the docs."""

import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

from anchorlens import Settings, probes
from anchorlens.analysis.sources import source_tables
from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.pipeline.donors import source_donors
from anchorlens.pipeline.probe_warnings import below_chance
from anchorlens.stats.intervals import Bootstrap

NULL_RUNS = int(os.environ.get("NULL_RUNS", 20))
SHARE_RUNS = int(os.environ.get("SHARE_RUNS", 50))
NO_DONOR = -1
SOURCES = ["answer", "question", "match"]


def tables(correct, group, relation, clean, knockout, answer, question, donor):
    n, n_layers = clean.shape
    ids = np.array([f"{at:05}" for at in range(n)])
    examples = pd.DataFrame(
        {"dataset": "set", "id": ids, "correct": correct, "group": group, "relation": relation}
    )
    logits = {"z_clean": clean, "z_knockout": knockout, "z_own_answer": answer, "z_own_question": question}
    logits["z_donor"] = clean[donor]
    scores = pd.DataFrame(
        {
            "dataset": "set",
            "id": ids.repeat(n_layers),
            "layer": np.tile(np.arange(n_layers), n),
            "skipped": np.where(donor == NO_DONOR, "no donor", None).repeat(n_layers),
            "cut": "answer",
            "crosses_cut": False,
        }
        | {name: values.ravel() for name, values in logits.items()}
    )
    return source_tables(examples, scores)


def test_the_gap_is_the_mantel_haenszel_mean_written_by_hand():
    # Relation a: 6 right at 3 and 6 wrong at 1, weight 3. b: 2 right at 10 and 8 wrong at 4, weight 1.6. c: one side.
    side = np.array([True] * 6 + [False] * 6 + [True] * 2 + [False] * 8 + [True] * 3)
    values = np.repeat([3.0, 1, 10, 4, 99], [6, 6, 2, 8, 3])
    gap = Bootstrap(map(str, range(25))).gap(values, side, np.repeat(["a", "b", "c"], [12, 10, 3]))
    assert gap.value[0] == pytest.approx((3 * 2 + 1.6 * 6) / 4.6)
    assert gap.n[0] == 22


def test_the_slope_is_that_of_least_squares_in_the_sample_and_in_every_resample():
    rng = np.random.default_rng(0)
    group, cell = rng.integers(25, size=60), rng.integers(4, size=60)
    x = rng.normal(size=(60, 2)) + cell[:, None]
    y = x * [2, -1] + rng.normal(size=(60, 2)) - 3 * cell[:, None]
    bootstrap = Bootstrap(f"{number:02}" for number in group)
    slope = bootstrap.slope(y, x, cell)

    def least_squares(rows, column):
        design = np.column_stack([x[rows, column], np.eye(4)[cell[rows]]])
        return np.linalg.lstsq(design, y[rows, column])[0][0]

    expected = np.array([least_squares(np.arange(60), column) for column in range(2)])
    np.testing.assert_allclose(slope.value, expected)
    n_groups = len(set(group))
    for draw in range(5):
        rows = np.arange(60).repeat(bootstrap._counts[bootstrap._group, draw].astype(int))
        deviation = np.array([least_squares(rows, column) for column in range(2)]) - expected
        np.testing.assert_allclose(
            slope.replicates[draw] - expected, deviation * np.sqrt(n_groups / (n_groups - 1))
        )
    assert bootstrap.slope(y, np.ones_like(x) * cell[:, None] / 3, cell).value.tolist() == [0, 0]


def test_a_probe_that_reads_only_the_answer_gives_the_question_nothing_whatever_the_donors():
    """As at layer 0. Here the donors of right answers score far lower than those of wrong ones."""
    rng = np.random.default_rng(0)
    correct = np.arange(200) % 2 == 0
    clean = (correct + rng.normal(size=200))[:, None]
    donor = np.where(rng.random(200) < 0.4, np.arange(200) ^ 1, rng.permutation(200))
    assert clean[donor][correct].mean() - clean[donor][~correct].mean() < -0.25
    found = tables(correct, np.arange(200).astype(str), None, clean, clean, clean, clean[donor], donor)
    shares = found["sources"].set_index("source").loc[SOURCES]
    np.testing.assert_allclose(shares[["share", "low", "high"]].T, [[1, 0, 0]] * 3, atol=1e-6)
    np.testing.assert_allclose(shares["knockout_share"], 0, atol=1e-6)


def labelled_groups(rng, n_groups, rate):
    """Groups of 1 to 5 in three relations, and a source of noise that a group shares half of."""
    group = np.arange(n_groups).repeat(rng.integers(1, 6, n_groups))

    def noise(*width):
        return (rng.normal(size=(n_groups, *width))[group] + rng.normal(size=(len(group), *width))) / np.sqrt(
            2
        )

    correct = noise() + 0.4 * (group % 3 - 1) < np.quantile(rng.normal(size=9999), rate)
    return group, correct, noise


def draw_donors(rng, group, fold):
    rows = [
        Example(id=str(row), question="", group=str(number), fold=int(fold[row]), relation=str(number % 3))
        for row, number in enumerate(group)
    ]
    draw = source_donors(rows, int(rng.integers(1e9)))
    donors = np.full(len(rows), NO_DONOR)
    for index, row in enumerate(rows):
        with suppress(Skip):
            donors[index] = int(draw(row).id)
    return donors


def made_up_logits(rng, n_groups, rate):
    """z = f(answer) + g(question) + h(both), with real donors."""
    truth = np.array([0.3, 0.1, 0.6])
    group, correct, noise = labelled_groups(rng, n_groups, rate)
    f, g, h = (2 * share * correct + 0.6 * noise() + group % 3 for share in truth)
    donor = draw_donors(rng, group, group % 5)
    crossed = [f + g[donor] + 0.6 * noise(), f[donor] + g + 0.6 * noise()]
    return group, correct, [f + g + h, f + 0.6 * noise(), *crossed], donor, truth


def logits_of_real_probes(rng, n_groups, rate):
    """The same with vectors, read by cross-fitted probes. The truth is what those probes would give on new examples."""
    group, correct, noise = labelled_groups(rng, n_groups, rate)
    shifts = np.eye(3, 24) * np.array([1.4, 0.8, 2.0])[:, None]
    f, g, h = (correct[:, None] * shift + 0.6 * noise(24) for shift in shifts)
    examples = pd.DataFrame({"dataset": "set", "id": np.arange(len(group)).astype(str), "correct": correct})
    fitted = probes.fit_set(
        examples.assign(group=group.astype(str)), lambda *_: torch.tensor(f + g + h), Settings(), 1
    )
    donor = draw_donors(rng, group, fitted.fold)
    crossed = [f + g[donor] + 0.6 * noise(24), f[donor] + g + 0.6 * noise(24)]
    states = [f + g + h, f + 0.6 * np.sqrt(2) * noise(24), *crossed]
    logits = [fitted.probes.logit(0, fitted.fold, torch.tensor(state)) for state in states]
    gaps = shifts @ fitted.probes.weight[fitted.fold, 0].double().mean(0).numpy()
    return group, correct, logits, donor, gaps / gaps.sum()


@pytest.mark.full
@pytest.mark.parametrize("world", [made_up_logits, logits_of_real_probes])
@pytest.mark.parametrize(("n_groups", "rate"), [(120, 0.5), (300, 0.1)])
def test_the_intervals_hold_the_truth_about_95_times_in_100(world, n_groups, rate):
    rng = np.random.default_rng(0)
    covered, errors = [], []
    for _ in range(SHARE_RUNS):
        group, correct, logits, donor, truth = world(rng, n_groups, rate)
        found = tables(
            correct, group.astype(str), (group % 3).astype(str), *(z[:, None] for z in logits), donor
        )
        shares = found["sources"].set_index("source").loc[SOURCES]
        value, low, high = (
            np.r_[shares[end], shares[f"knockout_{end}"].iloc[0]] for end in ("share", "low", "high")
        )
        truth = np.r_[truth, 1 - truth[0]]
        covered.append((low <= truth) & (truth <= high))
        errors.append(value - truth)
    coverage, bias = np.mean(covered, axis=0), np.mean(errors, axis=0)
    print(f"\n{world.__name__}, {n_groups} groups, {rate:.0%} right, {SHARE_RUNS} runs")
    print(f"Answer, question, match, knockout: coverage {(100 * coverage).round(1)}, bias {bias.round(3)}")
    assert (np.abs(coverage - 0.95) <= 3 * np.sqrt(0.95 * 0.05 / SHARE_RUNS)).all()
    assert np.abs(bias).max() < 0.05


def test_a_share_is_never_clipped_and_a_layer_without_a_gap_has_none():
    rng = np.random.default_rng(0)
    correct = np.arange(200) % 2 == 0
    clean = correct[:, None] * [2.0, 0, -2] + rng.normal(size=(200, 3))
    clean[:, 1] = rng.normal(size=100).repeat(2)
    found = tables(
        correct,
        np.arange(200).astype(str),
        None,
        clean,
        0 * clean,
        1.5 * clean,
        0.25 * clean,
        rng.permutation(200),
    )
    shares = found["sources"].pivot(index="layer", columns="source", values="share")
    assert shares.loc[0].to_dict() == pytest.approx({"answer": 1.5, "question": 0.25, "match": -0.75})
    assert shares.loc[1:].isna().all(axis=None)
    assert found["sources"]["knockout_share"].dropna().tolist() == pytest.approx([1] * 3)


def probed(correct, group, states):
    examples = pd.DataFrame({"dataset": "set", "id": np.arange(len(group)).astype(str), "group": group})
    fitted = probes.fit_set(
        examples.assign(correct=correct),
        lambda _, layer: torch.tensor(states[:, layer]),
        Settings(),
        states.shape[1],
    )
    value, _, high, _ = Bootstrap(group).auc(correct, fitted.clean).interval()
    auc = pd.DataFrame({"dataset": "set", "predictor": "probe", "auc": value, "auc_high": high})
    results = SimpleNamespace(controls={"auc": auc.assign(layer=auc.index)}, has_given_probes=False)
    return logit(fitted.clean), below_chance(results)


@pytest.mark.full
def test_shuffled_labels_give_no_share_and_no_warning_through_the_real_probes():
    with_share = warned = 0
    for seed in range(NULL_RUNS):
        rng = np.random.default_rng(seed)
        correct, group = rng.random(240) < 0.4, (np.arange(240) // 2).astype(str)
        z, warning = probed(correct, group, rng.normal(size=(240, 1, 16)) + rng.normal(size=(240, 12, 16)))
        found = tables(correct, group, None, z, z, z, z, rng.permutation(240))
        with_share += any(table["share"].notna().any() for table in found.values())
        warned += bool(warning)
    print(
        f"\nOf {NULL_RUNS} runs, {with_share} have a share at some layer and {warned} are called below chance"
    )
    assert max(with_share, warned) <= 0.05 * NULL_RUNS


def test_pairs_split_over_folds_are_below_chance_and_the_warning_names_the_remedy():
    rng = np.random.default_rng(0)
    correct, pair = np.arange(300) % 2 == 0, np.arange(300) // 2
    states = rng.normal(size=(150, 2, 200))[pair] + 0.1 * rng.normal(size=(300, 2, 200))
    assert "fold_group" in probed(correct, np.arange(300).astype(str), states)[1]["set"]
    assert not probed(correct, pair.astype(str), states)[1]

"""The shares of the signal, on made-up logits whose truth is known. `pytest -s` prints the figures of the docs."""

import os
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

from anchorlens import Settings, probes
from anchorlens.analysis.sources import source_tables
from anchorlens.core.example import Example
from anchorlens.pipeline.donors import source_donors
from anchorlens.pipeline.probe_warnings import below_chance
from anchorlens.stats.intervals import Bootstrap

NULL_RUNS = int(os.environ.get("NULL_RUNS", 20))


def tables(correct, group, relation, clean, knockout, answer, question):
    n, n_layers = clean.shape
    ids = np.array([f"{at:05}" for at in range(n)])
    examples = pd.DataFrame(
        {"dataset": "set", "id": ids, "correct": correct, "group": group, "relation": relation}
    )
    logits = {"z_clean": clean, "z_knockout": knockout, "z_own_answer": answer, "z_own_question": question}
    scores = pd.DataFrame(
        {
            "dataset": "set",
            "id": ids.repeat(n_layers),
            "layer": np.tile(np.arange(n_layers), n),
            "skipped": None,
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


def world(rng, n_groups, rate, truth):
    """z = f(answer) + g(question) + h(both), with real donors. Groups share half of each term's noise."""
    group = np.arange(n_groups).repeat(rng.integers(1, 6, n_groups))
    relation, n = group % 3, len(group)

    def noise():
        return (rng.normal(size=n_groups)[group] + rng.normal(size=n)) / np.sqrt(2)

    correct = noise() + 0.4 * (relation - 1) < np.quantile(rng.normal(size=9999), rate)
    f, g, h = (2 * share * correct + 0.6 * noise() + relation for share in truth)
    rows = [
        Example(id=str(at), question="", group=str(own), fold=int(own % 5), relation=str(own % 3))
        for at, own in enumerate(group)
    ]
    draw = source_donors(rows, int(rng.integers(1e9)))
    donor = np.array([int(draw(row).id) for row in rows])
    crossed = [f + g[donor] + 0.6 * noise(), f[donor] + g + 0.6 * noise()]
    logits = [z[:, None] for z in (f + g + h, f + 0.6 * noise(), *crossed)]
    return tables(correct, group.astype(str), relation.astype(str), *logits)["sources"].set_index("source")


@pytest.mark.full
@pytest.mark.parametrize(("n_groups", "rate"), [(120, 0.5), (300, 0.1)])
def test_the_intervals_hold_the_truth_about_95_times_in_100(n_groups, rate):
    rng, truth = np.random.default_rng(0), np.array([0.3, 0.1, 0.6])
    found = [world(rng, n_groups, rate, truth) for _ in range(int(os.environ.get("SHARE_RUNS", 400)))]
    low, high = (
        np.array([[*one[end], one[f"knockout_{end}"].iloc[0]] for one in found]) for end in ("low", "high")
    )
    coverage = 100 * ((low <= [*truth, 0.7]) & (high >= [*truth, 0.7])).mean(axis=0)
    print(f"\n{n_groups} groups, {rate:.0%} right: answer, question, match, knockout: {coverage.round(1)}")
    assert ((coverage >= 92) & (coverage <= 98)).all()


def test_a_share_is_never_clipped_and_a_layer_without_a_gap_has_none():
    rng = np.random.default_rng(0)
    correct = np.arange(200) % 2 == 0
    clean = correct[:, None] * [2.0, 0, -2] + rng.normal(size=(200, 3))
    clean[:, 1] = rng.normal(size=100).repeat(2)
    found = tables(correct, np.arange(200).astype(str), None, clean, 0 * clean, 1.5 * clean, 0.25 * clean)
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
        found = tables(correct, group, None, z, z, z, z)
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

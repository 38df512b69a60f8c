"""The detectors that need no model, on synthetic activations."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from anchorlens.detectors.compare import Comparison, pool
from anchorlens.detectors.metrics import calibration_error
from anchorlens.detectors.platt import apply_platt, fit_platt
from anchorlens.detectors.registry import METHODS, predict, train
from anchorlens.detectors.training import Training, p_q_anchored
from anchorlens.probes.crossfit import Split

FREE = [name for name in METHODS if not METHODS[name].runs_model]


@pytest.fixture(scope="module")
def comparison(planted):
    return Comparison(planted(1200))


@pytest.fixture(scope="module")
def table(comparison):
    return comparison.tables(FREE)["detectors"].set_index("detector")


def test_the_mixture_beats_the_probe_and_its_ablations_on_two_planted_pathways(table):
    assert table.loc["mixture", "gain"] > 4
    assert table.loc["mixture", "gain_low"] > 2
    for ablation in ("mixture_random_gate", "mixture_unsplit", "mixture_confidence_gate"):
        assert table.loc["mixture", "auc"] > table.loc[ablation, "auc"] + 0.03


def test_the_informative_layer_and_the_planted_pathway_are_found(comparison):
    planted_q = comparison.examples.rows["planted_q"]
    for plain in comparison.training.plains:
        assert plain.layer == 1
        assert roc_auc_score(planted_q, plain.p_q) > 0.95


def test_every_detector_is_at_chance_on_meaningless_labels(planted):
    # Wide enough that a probe which saw its test rows would score far above chance.
    found = Comparison(planted(800, meaningless=True, width=100)).tables(FREE)["detectors"]
    assert list(found["detector"].sort_values()) == sorted(FREE)
    assert (found["auc"] - 0.5).abs().max() < 0.08


def test_a_fold_s_labels_do_not_affect_its_scores(planted):
    examples = planted(300)
    held_out = (examples.rows["fold"] == 0).to_numpy()
    changed = replace(examples, rows=examples.rows.assign(correct=examples.rows["correct"] ^ held_out))
    before, after = Comparison(examples), Comparison(changed)
    for name in FREE:
        np.testing.assert_allclose(before.scores(name)[held_out], after.scores(name)[held_out], atol=1e-3)
    assert np.abs(before.scores("probe") - after.scores("probe"))[~held_out].max() > 0.05


def test_the_probe_equals_nested_scikit_learn(comparison):
    plain, correct = comparison.training.plains[0], comparison.training.correct
    x, fold = comparison.examples.read("clean", plain.layer).numpy().astype(float), comparison.fold

    def logits(train, test):
        model = LogisticRegression(C=plain.penalty, class_weight="balanced", tol=1e-10)
        return make_pipeline(StandardScaler(), model).fit(x[train], correct[train]).decision_function(x[test])

    inner = np.zeros(len(x))
    for other in (1, 2, 3):
        inner[fold == other] = logits((fold != 0) & (fold != other), fold == other)
    platt = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-10))
    platt.fit(inner[fold != 0, None], correct[fold != 0])
    expected = platt.predict_proba(logits(fold != 0, fold == 0)[:, None])[:, 1]
    np.testing.assert_allclose(comparison.scores("probe")[fold == 0], expected, atol=1e-3)


@pytest.mark.parametrize("name", FREE)
def test_the_kept_weights_give_the_held_out_scores(comparison, name):
    training = Training(comparison.examples, comparison.training.splits[:1])
    training.plains = comparison.training.plains[:1]
    [(weights, _)], test = train(name, training), comparison.fold == 0
    found = predict(name, weights, comparison.examples)
    np.testing.assert_allclose(found[test], comparison.scores(name)[test], atol=1e-3)


def joined(first, second):
    both = {
        name: torch.cat([own, second.activations[name]], dim=1) for name, own in first.activations.items()
    }
    return replace(first, rows=pd.concat([first.rows, second.rows], ignore_index=True), activations=both)


def test_combined_learns_from_other_sets_and_keeps_an_expert_for_a_set_that_differs(planted):
    small, large = planted(80, name="Small", width=60), planted(600, seed=1, name="Large", width=60)

    def auc(examples, pooled):
        return Comparison(examples, pooled).tables(["combined"])["detectors"]["auc"].iloc[-1]

    assert auc(small, pool(joined(small, large))) > auc(small, None) + 0.05
    # Here the label points the other way, and a feature tells the two sets apart.
    opposed = planted(600, seed=2, name="Opposed", width=60)
    for states in opposed.activations.values():
        states[..., 1:3] *= -1
        states[..., 3] += 8
    plain = roc_auc_score(opposed.rows["correct"], Comparison(opposed).scores("probe"))
    assert plain > 0.7
    assert auc(opposed, pool(joined(opposed, large))) > plain - 0.02


def test_the_pooled_detector_never_sees_a_question_that_it_scores_and_its_weights_repeat_its_scores(planted):
    first, second = (
        planted(200, meaningless=True, width=100),
        planted(200, meaningless=True, width=100, name="Copy"),
    )
    second.rows["question"], second.rows["fold"] = first.rows["question"], (first.rows["fold"] + 1) % 4
    pooled = pool(joined(first, second))
    assert (pooled.fold[:200] == pooled.fold[200:]).all()
    assert roc_auc_score(pooled.training.correct, pooled.scores("combined")) < 0.62
    weights, held_out = train("combined", pooled.training)[0][0], pooled.fold == 0
    assert weights["set_experts"].shape == (1, 2, 101)
    found = predict("combined", weights, pooled.examples)
    np.testing.assert_allclose(found[held_out], pooled.scores("combined")[held_out], atol=1e-3)
    assert pool(first) is None


def test_the_mixture_follows_its_formula(comparison):
    examples = comparison.examples
    weights, _ = train("mixture", comparison.training)[0]
    x, g = examples.read("clean", 1).numpy(), p_q_anchored(weights, examples)
    p_q, p_a = (expit(apply_platt(weights[name], x)) for name in ("expert_q", "expert_a"))
    found = expit(METHODS["mixture"].features(weights, examples)[:, 0])
    np.testing.assert_allclose(found, g * p_q + (1 - g) * p_a, atol=1e-9)


def test_with_one_pathway_the_mixture_is_the_plain_probe(planted):
    examples = planted(300)
    unmoved = Comparison(
        replace(examples, activations=dict.fromkeys(("clean", "knockout"), examples.activations["clean"]))
    )
    for name in ("mixture", "mixture_random_gate", "mixture_confidence_gate"):
        np.testing.assert_allclose(unmoved.scores(name), unmoved.scores("probe"), atol=1e-6)
    assert unmoved.training.plains[0].p_q.max() < 0.01


def test_scores_are_calibrated_although_the_classes_are_not_balanced(comparison, table):
    for name in FREE:
        assert comparison.scores(name).mean() == pytest.approx(comparison.training.correct.mean(), abs=0.015)
    assert table["ece"].max() < 0.05


def test_the_table_agrees_with_scikit_learn(comparison, table):
    rows, p = comparison.examples.rows.assign(p=comparison.scores("combined")), comparison.scores("combined")
    auc, row = roc_auc_score(rows["correct"], p), table.loc["combined"]
    assert row["auc"] == pytest.approx(auc)
    assert row["gain"] == pytest.approx(100 * (auc - table.loc["probe", "auc"]))
    assert row["auc_low"] < auc < row["auc_high"]
    parts = [part for _, part in rows.groupby("relation")]
    within = [roc_auc_score(part["correct"], part["p"]) for part in parts]
    pairs = [part["correct"].sum() * (~part["correct"]).sum() for part in parts]
    assert row["auc_within_relation"] == pytest.approx(np.average(within, weights=pairs))
    share, mean = calibration_curve(rows["correct"], p, n_bins=10)
    counts = np.histogram(p, np.linspace(0, 1, 11))[0]
    assert row["ece"] == pytest.approx(np.average(np.abs(share - mean), weights=counts[counts > 0]))
    assert table.loc["probe", ["gain", "gain_low", "gain_high"]].eq(0).all()


def test_transfer_leaves_out_shared_questions(comparison, planted, table):
    other = planted(400, seed=1, name="Other")
    copies = other.rows.index < 200
    rows = other.rows.assign(
        question=other.rows["question"].mask(copies, comparison.examples.rows["question"]),
        correct=other.rows["correct"] ^ copies,  # counted, these would bring the AUC down to chance
    )
    auc = comparison.transfer(["mixture"], [replace(other, rows=rows)]).set_index("tested_on")["auc"]
    assert auc["Planted"] == pytest.approx(table.loc["mixture", "auc"])
    assert auc["Other"] > 0.8


def test_no_problem_of_a_split_sees_the_rows_that_it_scores():
    fold = np.arange(20) % 4
    split = Split(fold != 2, fold, fold > 0)
    assert not split.problems[:, fold == 2].any()
    for row in range(20):
        assert not split.problems[split.scorer[row], fold == fold[row]].any()


def test_a_head_copes_with_missing_scores_and_one_class():
    features, labels = np.array([[np.nan], [1.0], [2.0]]), np.array([False, True, True])
    p = expit(apply_platt(fit_platt(features, labels, np.ones(3, dtype=bool)), features))
    np.testing.assert_allclose(p, [np.nan, 2.5 / 3, 2.5 / 3])
    assert calibration_error(labels, p) == pytest.approx(0.5 / 3)

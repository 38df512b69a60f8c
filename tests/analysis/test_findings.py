"""The checks work in both directions: they find a planted pathway, and do not find an absent one."""

import os

import numpy as np
import pandas as pd
import pytest
from analysis.simulation import simulate
from scipy import stats
from sklearn.metrics import roc_auc_score

from anchorlens.analysis.summary import all_claims, analyse

# Those of steering rest on new answers, and have their own planted and null tests.
CLAIMS = [claim.name for claim in all_claims() if not claim.name.startswith("steering")]
RUNS = int(os.environ.get("NULL_RUNS", "15"))
ON_REQUEST = {"token_patch", "token_patch_beats_random", "answer_only", "saliency", "saliency_bimodal", "idk"}


def supported(findings):
    return set(findings.loc[findings["status"] == "supported", "claim"])


def with_experiments(run, driver, seed=0):
    """Analyse with on-request tables whose outcomes depend only on `driver(knockout's rows)`."""
    examples, effects, scores = run
    rng = np.random.default_rng([seed, 1])
    rows = effects[effects["condition"] == "knockout"]
    high, n = driver(rows).to_numpy(), len(rows)
    more = [
        rows.assign(condition="token_patch", flipped=rng.random(n) < np.where(high, 0.7, 0.1)),
        rows.assign(condition="token_patch_random", flipped=rng.random(n) < 0.1),
        rows.assign(condition="answer_only", delta_p=rng.normal(size=n) * np.where(high, 30, 3)),
    ]
    saliency = rows[["dataset", "id", "layer", "pathway"]].assign(
        saliency=10 ** rng.normal(2.0 * high - 4, 0.3)
    )
    last = (rows["layer"] == rows["layer"].max()).to_numpy()
    idk = rows.assign(refused=rng.random(n) < np.where(high, 0.1, 0.6))[last][["dataset", "id", "refused"]]
    return analyse(
        examples,
        pd.concat([effects, *more]),
        scores,
        extras={"saliency": saliency, "idk": idk},
        claims=all_claims(),
    )


def test_a_planted_pathway_supports_every_claim(planted):
    assert supported(analyse(*planted).findings) == set(CLAIMS) - ON_REQUEST
    analysis = with_experiments(planted, lambda rows: rows["pathway"] == "Q")
    assert supported(analysis.findings) == set(CLAIMS)
    assert "idk_rate" in set(analysis.controls["knowledge"]["measure"])


def share_supported(kind, driver):
    """Of each claim, over seeded runs: a 95% interval misses now and then, so one run would show little."""
    runs = (simulate(kind, n=330, n_layers=2, seed=seed) for seed in range(RUNS))
    findings = pd.concat(with_experiments(run, driver, seed).findings for seed, run in enumerate(runs))
    assert (findings["status"] == "too few examples").mean() < 0.05
    share = (findings["status"] == "supported").groupby(findings["claim"]).mean()
    print(f"\n{kind}, percent of {RUNS} runs supported\n{(100 * share).round(1).to_string()}")
    return share


@pytest.mark.full
def test_shuffled_labels_support_nothing():
    share = share_supported("shuffled", lambda rows: rows["layer"] < 0)
    assert set(share.index) == set(CLAIMS)
    assert share.mean() < 0.05 and share.max() < 0.25


@pytest.mark.full
@pytest.mark.parametrize("kind", ["verdict", "wrong_verdict"])
def test_a_pathway_that_restates_the_verdict_fails_the_controlled_claims(kind):
    share = share_supported(kind, lambda rows: (rows["p_clean"] > 0.5) == (kind == "verdict"))
    assert share["self_awareness"] == 1
    assert share["q_more_accurate"] == (kind == "verdict")
    controlled = share[
        share.index.str.contains("same_verdict|beyond_score|^(?:token_patch|answer_only|saliency|idk)$")
    ]
    assert len(controlled) == 7
    assert controlled.mean() < 0.07 and controlled.max() < 0.25


def test_a_pathway_that_is_the_verdict_cannot_be_compared_within_it(planted):
    examples, effects, scores = planted
    scores = scores.assign(pathway=np.where(scores["p_clean"] > 0.5, "Q", "A"))
    finding = (
        analyse(examples, effects, scores).findings.set_index("claim").loc["q_more_accurate_same_verdict"]
    )
    assert finding["status"] == "too few examples" and np.isnan(finding["effect"])


@pytest.mark.parametrize(
    ("column", "baseline"),
    [
        ("relation", "relation_only"),
        ("question", "question_only"),
        ("answer", "answer_only"),
        ("question_length", "length"),
        ("min_logprob", "min_token_probability"),
    ],
)
def test_a_baseline_that_gives_the_label_away_is_found(planted, column, baseline):
    examples, effects, scores = planted
    values = ("easy", "hard") if column in ("relation", "question", "answer") else (30, 5)
    examples = examples.assign(**{column: np.where(examples["correct"].astype(bool), *values)})
    analysis = analyse(examples, effects, scores)
    assert analysis.controls["auc"].set_index("predictor").loc[baseline, "auc"] > 0.99
    finding = analysis.findings.set_index("claim").loc["probe_beats_baselines"]
    assert finding["status"] == "not supported" and baseline.replace("_", " ") in finding["statement"]


@pytest.mark.parametrize(("column", "copied_when"), [("question", False), ("context", True)])
def test_an_answer_that_is_copied_from_the_prompt_is_a_baseline(planted, column, copied_when):
    examples, effects, scores = planted
    correct = examples["correct"].to_numpy(bool)
    is_copied = (correct == copied_when) & (np.arange(len(correct)) % 10 > 0)
    names = "name" + examples["id"]
    examples = examples.assign(
        answer=np.where(is_copied, names.str.upper() + " City", "other" + examples["id"])
    )
    analysis = analyse(examples.assign(**{column: "Where is " + names + "?"}), effects, scores)
    aucs = analysis.controls["auc"].set_index("predictor")["auc"]
    assert aucs[f"{column}_overlap"] == pytest.approx(roc_auc_score(correct, is_copied == copied_when))
    assert ("context_overlap" in aucs) == (column == "context")
    finding = analysis.findings.set_index("claim").loc["probe_beats_baselines"]
    assert finding["status"] == "not supported"


def test_a_probe_that_is_no_better_than_at_layer_0_does_not_beat_its_baselines(planted):
    examples, effects, scores = planted
    last = scores.query("layer == 3")["p_clean"].to_numpy()
    analysis = analyse(examples, effects, scores.assign(p_clean=last.repeat(4)))
    aucs = analysis.controls["auc"].set_index("predictor")["auc"]
    assert aucs["probe_at_layer_0"] == pytest.approx(roc_auc_score(examples["correct"].astype(bool), last))
    finding = analysis.findings.set_index("claim").loc["probe_beats_baselines"]
    assert finding["status"] == "not supported" and "probe at layer 0" in finding["statement"]
    later_only = analyse(examples, effects.query("layer > 0"), scores.query("layer > 0"))
    assert "probe_at_layer_0" not in set(later_only.controls["auc"]["predictor"])


def test_effects_are_means_over_the_later_half(planted):
    analysis = analyse(*planted)
    effect = analysis.findings.set_index("claim")["effect"]
    rates = planted[1].query("layer >= 2").groupby("condition")["flipped"].mean()
    assert effect["knockout_beats_random"] == pytest.approx(100 * (rates["knockout"] - rates["random"]))
    auc = analysis.controls["auc"].dropna().query("predictor == 'probe' and layer >= 2")["auc"]
    assert effect["probe_reads_correctness"] == pytest.approx(100 * auc.mean() - 50)


def test_saliency_at_one_layer_of_many_is_judged():
    examples, effects, scores = simulate("planted", n=330, n_layers=6, seed=0)
    rows = effects.query("condition == 'knockout' and layer == 4")[["dataset", "id", "layer", "pathway"]]
    log = np.random.default_rng(0).normal(2.0 * (rows["pathway"] == "Q") - 4, 0.3)
    findings = analyse(
        examples, effects, scores, extras={"saliency": rows.assign(saliency=10**log)}, claims=all_claims()
    ).findings
    coefficient = (stats.skew(log) ** 2 + 1) / stats.kurtosis(log, fisher=False)
    assert findings.set_index("claim").loc["saliency_bimodal", "effect"] == pytest.approx(coefficient - 5 / 9)
    assert {"saliency", "saliency_bimodal"} <= supported(findings)

"""Each rule of the verdict, on a simulated run with shares that are set by hand."""

import re
from dataclasses import asdict, replace

import pandas as pd
import pytest
from analysis.simulation import simulate

from anchorlens import Settings
from anchorlens.analysis.claims import CLAIMS
from anchorlens.analysis.summary import analyse
from anchorlens.core.results import Results
from anchorlens.report.notebook import study_summary, summary_values
from anchorlens.report.verdict import in_words


@pytest.fixture(scope="module")
def runs():
    def run(kind):
        examples, effects, scores = simulate(kind)
        examples["response"] = examples["answer"]
        record = {
            "settings": asdict(Settings()),
            "model": {"name": "m", "n_layers": 4},
            "datasets": {"set": {"no_probe": None}},
        }
        tables = analyse(examples, effects, scores)._asdict()
        return Results(record=record, examples=examples, effects=effects, scores=scores, **tables)

    return {kind: run(kind) for kind in ("planted", "verdict", "shuffled")}


def with_shares(results, answer, reach=0.1):
    shares = pd.DataFrame({"dataset": "set", "source": ["answer", "question", "match"]})
    shares["share"] = [answer, -0.001, 1.001 - answer]
    return replace(
        results,
        extras={"source_means": shares.assign(low=shares["share"] - reach, high=shares["share"] + reach)},
    )


@pytest.mark.parametrize(
    ("kind", "answer", "reach", "verdict"),
    [
        ("planted", 0.4, 0.1, "holds (the signal has both"),
        ("verdict", 0.4, 0.1, "holds only in part"),
        ("planted", 0.15, 0.1, "is not supported (the answer alone is no"),
        ("planted", 0.85, 0.1, "is not supported (only the answer"),
        ("planted", 0.5, 0.45, "cannot be judged (the shares are too"),
        ("planted", float("nan"), 0.1, "cannot be judged (the shares are too"),
        ("shuffled", 0.4, 0.1, "cannot be judged (there is no reliable"),
    ],
)
def test_the_verdict_follows_the_shares_and_the_controls(runs, kind, answer, reach, verdict):
    sentences = re.split(r"(?<=\.) ", in_words(with_shares(runs[kind], answer, reach)))
    assert len(sentences) == 4
    assert sentences[-1].startswith(f"So “two pathways” {verdict}")


def test_the_sentences_quote_the_runs_own_numbers(runs):
    results = runs["verdict"]
    text, later = (
        in_words(with_shares(results, 0.4)),
        results.effects.query("condition == 'knockout' and layer >= 2"),
    )
    assert f"AUC {results.overview['probe_auc'][0]:.2f}" in text
    assert "40% of its signal in the later layers comes from the answer alone, 0% from the question" in text
    assert f"flips {later['flipped'].mean():.0%}" in text
    assert f"{(later['p_clean'] > 0.5)[later['flipped']].mean():.0%} of these" in text


def test_a_probe_below_chance_is_named_with_its_usual_cause(runs):
    results = with_shares(runs["planted"], 0.4)
    auc = results.controls["auc"].copy()
    auc.loc[(auc["predictor"] == "probe") & (auc["layer"] == 0), ["auc", "auc_high"]] = 0.26, 0.31
    text = in_words(replace(results, controls=results.controls | {"auc": auc}))
    assert re.search("below chance, as when paired rows.*cannot be judged", text)


def test_without_sources_it_says_how_to_add_them(runs):
    assert re.search(r"study\.sources\(\).*cannot be judged", in_words(runs["planted"]))


def test_responses_that_restate_the_question_allow_no_verdict(runs):
    results = with_shares(runs["planted"], 0.4)
    examples = results.examples.assign(
        response=results.examples["question"] + " " + results.examples["answer"]
    )
    assert "cannot be judged (the responses repeat" in in_words(replace(results, examples=examples))


def test_a_claim_stands_with_its_controls_and_says_when_they_undercut_it(runs):
    blocks = summary_values(runs["verdict"], [], CLAIMS)["claims"]
    cells = [[row["set"] for row in block.values()] for block in blocks]
    [(claim, control)] = [block for block in cells if block[0]["claim"] == "q_more_accurate"]
    assert (claim["status"], claim["undercut"]) == ("supported", True)
    assert (control["claim"], control["status"]) == ("q_more_accurate_same_verdict", "not supported")
    assert "only without control" in study_summary(runs["verdict"], claims=CLAIMS)
    assert "only without control" not in study_summary(runs["planted"], claims=CLAIMS)

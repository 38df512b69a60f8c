"""The summary and its notes, read back from their text and held against the tables of simulated runs."""

import base64
import gzip
import html
import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import tiny
from report.simulated_runs import run_of, simulated_set
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.analysis.claims import CLAIMS
from anchorlens.analysis.summary import summarise
from anchorlens.cli import printing
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.report import caveats
from anchorlens.report.notebook import study_summary
from anchorlens.report.notes import about_rows, notes_by_kind
from anchorlens.report.page import render_report
from anchorlens.report.paper import latex_table
from anchorlens.report.quoting import Measured, Scale, with_interval
from anchorlens.report.summary import in_words
from anchorlens.report.warnings import all_warnings

KINDS = {
    "Planted": {},
    "Verdict": {"flips": "verdict"},
    "Still": {"flips": "none"},
    "Dip": {"signal": (-3, 0, 2, 2)},
    "Early": {"signal": (3, 1, 0, 0)},
    "Noise": {"signal": (0, 0, 0, 0)},
    "Inverted": {"signal": (-2, -2, -2, -2)},
    "Weak": {"signal": (0.3,) * 4, "n": 1500},
    "Rare": {"rate": 0.05},
    "Bare": {"probe": False},
    "Match": {"answer": 0},
    "Answer": {"answer": 1},
    "Split": {"answer": 0.62, "question": 0.06},
    "Offset": {"answer": 0.95, "question": 0.3},
    "Sentences": {"crosses_cut": True},
    "Unmeasured": {"answer": None},
    "Kinds": {"signal": (4,) * 4, "reads_relation": 0.8},
    **{f"Edge{k}": {"signal": (0.4 + 0.15 * k,) * 4, "answer": 0.3, "n": 80} for k in range(6)},
}
QUOTED = re.compile(r"(−?[\d.]+)(?:%| points?)? \[(−?[\d.]+), (−?[\d.]+)\](?: on (\w+))?")
JARGON = r"AUC|anchored|knockout|verdict|flip|held-out|baseline|logit|relation|token|signal|control|\bnan\b"


@pytest.fixture(scope="module")
def sets():
    return {name: simulated_set(name, **options) for name, options in KINDS.items()}


def answers_by_set(text, question, names):
    """Each set's short answer. A set that only a count stands for is left out."""
    [headline] = [line.removeprefix(question) for line in text.splitlines() if line.startswith(question)]
    answers = {}
    for answer, where in re.findall(r" ([^.,]+)(?:, on ([^.]+))?\.", headline):
        is_all = not where or where == "both sets" or where.startswith("all ")
        answers |= {name: answer for name in names if is_all or name in re.findall(r"\w+", where)}
    return answers


def table_rows(results, name):
    """For each way in which a line opens: the table's numbers, and what must be true of them to say that."""
    findings = results.findings[results.findings["dataset"] == name].set_index("claim")

    def finding(claim, status, *, origin=0.0, factor=1.0):
        row = findings.loc[claim]
        return origin + factor * row[["effect", "low", "high"]].to_numpy(float), row["status"] == status

    def share(source):
        means = results.extras["source_means"].set_index(["dataset", "source"])
        return 100 * means.loc[(name, source), ["share", "low", "high"]].to_numpy(float)

    def auc(table, column, predictor, beats_luck):
        row = table.set_index(["dataset", column]).sort_index().loc[[(name, predictor)]].iloc[0]
        return row[["auc", "auc_low", "auc_high"]].to_numpy(float), (row["auc_low"] > 0.5) == beats_luck

    def lead(is_clear):
        row = results.extras["detectors"].set_index(["dataset", "detector"]).loc[name, "min_probability"]
        return -row[["gain", "gain_high", "gain_low"]].to_numpy(float) / 100, (
            row["gain_high"] < 0
        ) == is_clear

    def score(status):
        return finding("probe_reads_correctness", status, origin=0.5, factor=0.01)

    best = (results.controls["auc"], "predictor", "probe_best_layer")
    tuned = (results.extras.get("detectors"), "detector", "probe")
    return {
        "It scores": lambda _: score("supported"),
        "It beats luck": lambda _: score("supported"),
        "It may be no better": lambda _: score("not supported"),
        "It is worse": lambda _: score("not supported"),
        "Within one kind": lambda _: finding(
            "probe_within_relation", "not supported", origin=0.5, factor=0.01
        ),
        "It beats simple": lambda _: finding("probe_beats_baselines", "supported", factor=0.01),
        "It loses to": lambda _: finding("probe_beats_baselines", "not supported", factor=0.01),
        "It does not clearly beat": lambda _: finding("probe_beats_baselines", "not supported", factor=0.01),
        "At its best layer alone, it does": lambda _: auc(*best, True),
        "At its best layer alone, it may not": lambda _: auc(*best, False),
        "As tuned by “detect”, it does beat luck": lambda _: auc(*tuned, True),
        "As tuned by “detect”, it may not": lambda _: auc(*tuned, False),
        "As tuned by “detect”, it does beat the": lambda _: lead(True),
        "As tuned by “detect”, it does not": lambda _: lead(False),
        "Share of its skill from the answer": lambda _: (share("answer"), True),
        "Share of its skill from how": lambda _: (share("match"), True),
        "Share of its skill from the question": lambda _: (share("question"), True),
        "Share of its skill that needs": lambda _: (
            100 - share("answer")[[0, 2, 1]],
            share("answer")[2] >= 90,
        ),
        "Share of its skill from the last two": lambda _: (
            100 - share("answer")[[0, 2, 1]],
            share("answer")[2] < 90 and max(share("match")[1], share("question")[1]) <= 10,
        ),
        "Passed": lambda claim: finding(claim, "supported"),
        "Not passed": lambda claim: finding(claim, "not supported"),
    }


def check_numbers(text, results):
    claim = None
    for line in map(str.strip, text.splitlines()):
        if line.startswith("Test:"):
            claim = "knockout_beats_random" if "other words" in line else "q_more_accurate_same_verdict"
        for *printed, name in QUOTED.findall(line):
            rows = table_rows(results, name or results.overview["dataset"].item())
            [opening] = [opening for opening in rows if line.startswith(opening)]
            expected, is_true = rows[opening](claim)
            digits = len(printed[0].partition(".")[2])
            numbers = [float(number.replace("−", "-")) for number in printed]
            assert is_true, line
            assert numbers == pytest.approx(expected, abs=0.5001 * 10**-digits), line
            if opening == "It loses to":
                assert numbers[2] <= 0, line
            if opening == "It does not clearly beat":
                assert numbers[1] <= 0 <= numbers[2], line
            if opening in ("It scores", "It beats luck", "It may be no better"):
                assert (numbers[1] > 0.5) == (opening != "It may be no better"), line


def check_answers(text, results):
    """Returns the short answers that it met."""
    names = list(results.record["datasets"])
    findings = results.findings.set_index(["dataset", "claim"])
    status = findings["status"].to_dict()
    works = answers_by_set(text, "Does the probe work?", names)
    holds = answers_by_set(text, "Does “two pathways” hold?", names)
    assert len(names) > 4 or works.keys() == holds.keys() == set(names)
    for name, answer in works.items():
        expected = {"supported": "Yes", "not supported": "Not clearly"}.get(
            status.get((name, "probe_reads_correctness")), "Cannot tell"
        )
        if expected == "Yes" and findings["effect"][name, "probe_reads_correctness"] < 10:
            expected = "Only weakly"
        if expected == "Not clearly" and findings["high"][name, "probe_reads_correctness"] < 0:
            expected = "No"
        assert answer == expected, text
    for name, answer in holds.items():
        if answer == "Cannot tell":
            continue
        share = results.extras["source_means"].set_index(["dataset", "source"]).loc[name, "answer"]
        n_clear = int(share["low"] > 0.1) + int(share["high"] < 0.9)
        tests = {status[name, "knockout_beats_random"], status[name, "q_more_accurate_same_verdict"]}
        both_clear = "Yes" if tests == {"supported"} else "Only in part"
        assert answer == {1: "Not supported", 2: both_clear}[n_clear], text
        assert status[name, "probe_reads_correctness"] == "supported"
        if len(names) == 1:
            reads = text.partition("What does it read?")[2].splitlines()[0].lower()
            assert ("the answer alone" in reads) == (share["low"] > 0.1), text
            assert ("question" in reads) == (share["high"] < 0.9), text
    return {("works", answer) for answer in works.values()} | {("holds", answer) for answer in holds.values()}


def test_the_summary_never_disagrees_with_a_table(sets):
    rng = np.random.default_rng(0)
    mixes = [[name] for name in sets] + [list(sets)]
    mixes += [rng.choice(list(sets), size, replace=False) for size in rng.integers(2, 8, 40)]
    met = set()
    for index, names in enumerate(mixes):
        results = run_of(*(sets[name] for name in names), detect=index % 2 == 0)
        text = in_words(results)
        check_numbers(text, results)
        met |= check_answers(text, results)
        assert not re.search(JARGON, text), text
    assert len(met) == 9


@pytest.mark.parametrize(
    ("name", "works", "holds", "why"),
    [
        ("Planted", "Yes", "Yes", "shows two kinds"),
        ("Verdict", "Yes", "Only in part", "Not passed"),
        ("Still", "Yes", "Only in part", "too few examples to tell"),
        ("Match", "Yes", "Not supported", "the answer alone does not clearly give over 10%"),
        ("Answer", "Yes", "Not supported", "the question does not clearly add over 10%"),
        ("Split", "Yes", "Yes", "read? The answer alone, and something that needs the question."),
        ("Offset", "Yes", "Not supported", "read? The answer alone.\n"),
        ("Dip", "Yes", "Cannot tell", "At some layer it is worse than luck"),
        ("Sentences", "Yes", "Cannot tell", "These shares mislead: the responses mix up"),
        ("Unmeasured", "Yes", "Cannot tell", "study.sources()"),
        ("Kinds", "Yes", "Cannot tell", "Within one kind of question, it may not beat luck"),
        ("Weak", "Only weakly", "Cannot tell", "beats luck but stays under 0.6"),
        ("Early", "Not clearly", "Cannot tell", "At its best layer alone, it does beat luck"),
        ("Early", "Not clearly", "Cannot tell", "As tuned by “detect”, it does beat luck"),
        ("Noise", "Not clearly", "Cannot tell", "too little skill to divide"),
        ("Inverted", "No", "Cannot tell", "It is worse than luck"),
        ("Rare", "Cannot tell", "Cannot tell", "to test it"),
        ("Bare", "Cannot tell", "Cannot tell", "for a probe"),
    ],
)
def test_what_was_planted_is_what_is_said(sets, name, works, holds, why):
    text = in_words(run_of(sets[name], detect=True))
    assert text.startswith(f"Does the probe work? {works}.\n")
    assert f"Does “two pathways” hold? {holds}.\n" in text
    assert why in text


def test_the_score_and_both_counts_follow_from_the_examples(sets):
    results = run_of(next(found for found in sets.values() if found["examples"]["skipped"].notna().any()))
    rows = results.scores.merge(results.examples).query("layer >= 2")
    auc = np.mean(
        [roc_auc_score(at["correct"].astype(bool), at["p_clean"]) for _, at in rows.groupby("layer")]
    )
    text = in_words(results)
    assert f"It scores {auc:.2f} [" in text
    assert "80 of the 190 asked (42%), and 80 of the 160 that could be used (50%)" in text
    overview = results.overview.loc[0, ["later_auc", "right", "accuracy_of_all", "accuracy"]]
    assert overview.tolist() == pytest.approx([auc, 80, 8000 / 190, 50])
    assert f"with a 95\\% interval, is ${auc:.2f}$ [" in latex_table(results)
    assert r"Among all rows asked it is 42.1\% of 190" in latex_table(results)


def test_the_summary_says_so_when_too_few_examples_test_the_probe_within_a_relation():
    results = run_of(simulated_set("Few", reads_relation=1))
    assert results.findings["status_with_control"][0] == "only without control"
    assert "too few examples to test it within one kind of question" in in_words(results)


def test_no_warning_or_mark_calls_a_supported_probe_chance(sets):
    for name in ("Dip", "Weak", "Rare"):
        assert "not clearly above chance" not in " ".join(probe_notes(run_of(sets[name])))
    latex = latex_table(run_of(sets["Dip"]))
    assert r"{Dip}$^\S$ &" in latex and "dagger" not in latex


def test_the_summary_names_the_layers_that_it_is_for(sets):
    results = run_of(sets["Planted"])
    assert "This is for layers 2 and 3, on average." in in_words(results)
    record = results.record | {
        "model": {"n_layers": 30},
        "given_probes": {"layers": [1, 5, 9, 20], "study": None},
    }
    assert "This is for layers 9 and 20, on average." in in_words(replace(results, record=record))


def test_rounding_never_moves_a_number_across_its_bar():
    scale = Scale(digits=2, low_bar=0.5, value_bar=0.6)
    assert with_interval(Measured(0.7, 0.5004, 0.8), scale) == "0.7000 [0.5004, 0.8000]"
    assert with_interval(Measured(0.598, 0.55, 0.64), scale) == "0.598 [0.550, 0.640]"
    assert with_interval(Measured(0.7, 0.498, 0.8), scale) == "0.70 [0.50, 0.80]"


def test_one_point_is_singular():
    scale = Scale(digits=0, low_bar=0, unit=" points")
    assert with_interval(Measured(-1.2, -9, 9), scale) == "−1 point [−9, 9]"
    assert with_interval(Measured(2, -9, 9), scale) == "2 points [−9, 9]"


def test_a_claim_that_fails_its_control_says_so_in_every_form(sets, capsys):
    results = run_of(sets["Verdict"], sets["Planted"])
    rows = results.findings.query("claim == 'q_more_accurate'")
    assert rows["status"].tolist() == ["supported", "supported"]
    assert rows["status_with_control"].tolist() == ["only without control", "supported"]
    shown = re.findall(r'<span class="al-status [^>]+>([^<]+)', study_summary(results, claims=CLAIMS))
    assert sorted(shown) == sorted(results.findings["status_with_control"])
    printing.print_claims(rows, CLAIMS)
    assert "only without" in capsys.readouterr().out


def test_tables_of_an_earlier_release_gain_the_new_columns(sets):
    results = run_of(sets["Verdict"], sets["Bare"], sets["Rare"])
    old = replace(
        results,
        findings=results.findings.loc[:, :"n"],
        overview=results.overview.loc[:, :"random_flip_rate"],
    )
    pd.testing.assert_frame_equal(summarise(old).findings, results.findings)
    pd.testing.assert_frame_equal(summarise(old).overview, results.overview)


def test_there_is_one_note_for_each_kind():
    names = ["A", "A: b", "Set 2", "It's (new)", "E", "F"]
    overview = pd.DataFrame({"dataset": names, "truncated": [50, 60, 1200, 70, 0, 0]})
    overview = overview.assign(used=400, skipped=0, retokenized=[0, 0, 0, 0, 3, 0])
    overview["rows"] = [400, 400, 2000, 400, 400, 400]
    overview["top_answer"] = ["Yes", "it's 'so'", "No", "3", "(", '"']
    overview["top_answer_share"] = 30.0
    warnings = caveats.about_overview(overview)
    answers, cut_off = notes_by_kind(warnings, names)
    assert len(warnings) == 11
    assert answers.startswith("A: 30% of the answers are 'Yes'") and answers.endswith("and 2 other sets.")
    assert cut_off.endswith("for A: b (60 of 400), Set 2 (1200 of 2000) and It's (new) (70 of 400).")


def test_recognised_layouts_are_one_kind_and_other_notes_stay_apart():
    warnings = ["A: Recognised as PopQA.", "B: Recognised as NQ.", "B: Ids repeat.", "Of no set."]
    merged = "A: Recognised as PopQA. Similarly for B."
    assert notes_by_kind(warnings, ["A", "B"]) == [merged, *warnings[2:]]


@pytest.mark.parametrize(("count", "total", "is_noted"), [(3, 299, False), (3, 12, True), (11, 9000, True)])
def test_a_handful_of_rows_is_no_note(count, total, is_noted):
    assert bool(notes_by_kind([about_rows("A: some rows.", count, total)], ["A"])) == is_noted


def words(page):
    text = re.sub(r"(?s)<style.*?</style>|<[^>]+>", " ", page)
    return " ".join(html.unescape(text).split())


@pytest.mark.usefixtures("quick_pictures")
def test_the_terminal_the_notebook_and_the_report_say_the_same(model_of, tmp_path, capsys):
    rows = tiny.answered(40)
    rows[0] |= {"response": f"{rows[0]['subject']} has Lima", "answers": ["Lima"]}
    study = al.run(model_of(), {"<b>One": rows, "Two": rows[1:]}, out=tmp_path, reader="rules", sources=False)
    ending = capsys.readouterr().err
    assert ending.index("Does the probe work?") < ending.index("tokenised again")
    printing.print_summary(study)
    summary, notes = capsys.readouterr()
    assert summary == study.summary() + "\n"
    assert notes.count("tokenised again") == 1 and "Similarly for Two (39 of 39)" in notes

    report = render_report(study._state.results, warnings=all_warnings(study._state.results), claims=CLAIMS)
    notebook = study._repr_html_()
    for page in (notebook, report.partition("</header>")[0]):
        assert " ".join(summary.split()) + " Note:" in words(page)
        assert all(" ".join(note.split()) in words(page) for note in notes.splitlines())
    [minor] = [warning for warning in study.warnings if "responses restate" in warning]
    assert minor in words(report) and "restate" not in ending + notes + notebook
    assert {type(warning) for warning in study.warnings} == {str}

    [packed] = re.findall(r'data-title="findings" data-records="([^"]+)"', report)
    saved = pd.DataFrame(json.loads(gzip.decompress(base64.b64decode(packed))))
    for table in (saved, pd.read_csv(tmp_path / "findings.csv")):
        assert table["status_with_control"].tolist() == study.findings["status_with_control"].tolist()

"""Comparing studies: what is shared, the values, the paired differences, and how they are shown."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from analysis.two_models import as_study, coverage, simulate_runs, with_tables
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens.analysis.comparison import pair_studies
from anchorlens.analysis.shared_questions import SharedQuestions, share_questions, share_sets
from anchorlens.cli import main
from anchorlens.core.results import Results

STORED = Path(__file__).parents[1] / "stored"
MEASURES = ["accuracy", "auc", "flip_rate", "answer", "question", "match"]
DIFFERENCE = ["difference", "difference_low", "difference_high"]
ODD_TITLE = r"[b]_large & 5% $x^2$ \é 模"


@pytest.fixture(scope="module")
def small():
    return as_study(simulate_runs()[0])


@pytest.fixture(scope="module")
def large():
    """From another file: its set's name, its ids and its order differ, it lacks 20 questions, and it skipped 10."""
    results = simulate_runs()[1]
    last = len(results.examples) - 1

    def from_another_file(table):
        number = table["id"].astype(int)
        is_skipped = number.between(20, 29)
        table = table.assign(dataset="quiz", id=(last - number).map("{:05}".format))
        if "question" in table:
            return table.assign(skipped=np.where(is_skipped, "no answer", None))[number >= 20][::-1]
        return table[number >= 30][::-1]

    results = with_tables(results, from_another_file)
    record = results.record | {"datasets": {"quiz": results.record["datasets"]["set"]}}
    record["settings"] |= {"mode": "zero", "limit": 999}
    return as_study(replace(results, record=record))


@pytest.fixture(scope="module")
def comparison(small, large):
    return al.compare({"small": small, ODD_TITLE: large}, progress=False)


def rows_of(comparison, study):
    return comparison.table[comparison.table["study"] == study].set_index("measure")


def examples(*rows, dataset="set"):
    """A row is a question, or a dict of columns."""
    rows = [{"question": row} if isinstance(row, str) else row for row in rows]
    defaults = {"dataset": dataset, "answers": [], "skipped": None}
    return pd.DataFrame([defaults | {"id": str(number)} | row for number, row in enumerate(rows)])


def paired_ids(first, other):
    shared = share_questions(first, other)
    return list(zip(shared.first["id"], shared.other["id"], strict=True))


def run_on(**sets):
    table = pd.concat([examples(*questions, dataset=name) for name, questions in sets.items()])
    record = {"datasets": {name: {"hash": questions} for name, questions in sets.items()}}
    return Results(record=record, examples=table, effects=None, scores=None)


def test_questions_are_shared_by_their_text_and_not_by_their_id():
    first = examples("2 + 2?", "Who is Zoë?", "", "Only here?")
    other = examples("2 - 2?", "Only there?", "", " Who is\nZoe\u0308?")
    assert paired_ids(first, other) == [("1", "3")]


@pytest.mark.parametrize(
    ("column", "cell", "same", "different"),
    [("context", "A tale.", "A  tale.", "Another."), ("choices", ["x", "y"], ["y", "x"], ["x", "z"])],
)
def test_context_and_choices_count_where_both_sets_have_them(column, cell, same, different):
    first = examples({"question": "Which?", column: cell})
    other = examples({"question": "Which?", column: different}, {"question": "Which?", column: same})
    assert paired_ids(first, other) == [("0", "1")]
    assert paired_ids(first, examples("Which?")) == [("0", "0")]


def test_repeats_pair_one_to_one_and_by_their_gold_answers():
    austen = {"question": "Who wrote Emma?", "answers": ["Austen"]}
    bronte = {"question": "Who wrote Emma?", "answers": ["Brontë"]}
    assert paired_ids(examples(austen, bronte), examples(bronte, austen)) == [("0", "1"), ("1", "0")]
    assert paired_ids(examples(austen, austen, austen), examples(austen, austen)) == [("0", "0"), ("1", "1")]


def test_the_order_of_a_file_does_not_choose_among_repeats():
    twice = examples(*({"question": f"Q{row // 2}?", "correct": row % 2 == 0} for row in range(400)))
    once = examples(*({"question": f"Q{row}?", "id": f"x{row}"} for row in range(200)))
    assert share_questions(twice, once).first["correct"].mean() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("other", "partners"),
    [
        ({"p": "wxyz", "q": "abcd"}, {("a", "q"), ("b", "p")}),
        ({"a": "wxyza", "b": "abcdw"}, {("a", "b"), ("b", "a")}),  # the names mislead
        ({"a": "abc", "more": "abcd"}, {("a", "a")}),
        ({"a": "a123456789", "b": "123"}, {("a", "a")}),
        ({"merged": "abcdw"}, {("a", "merged")}),
        ({"p": "abcdefg", "q": "abcd"}, {("a", "q")}),  # q is the very same data
    ],
)
def test_sets_go_together_by_their_questions(other, partners):
    assert set(share_sets(run_on(a="abcd", b="wxyz"), run_on(**other))) == partners


def test_a_chance_overlap_does_not_put_one_sets_numbers_under_anothers_name():
    first = run_on(countries="abcdefghijkl")
    with pytest.raises(al.AnchorlensError, match="though 1 of its rows"):
        pair_studies([("a", first), ("b", run_on(trivia="amnopqrstuvw"))])


def test_rows_that_either_study_ties_are_resampled_together():
    first = pd.DataFrame({"group": list("bbacd")})
    other = pd.DataFrame({"group": list("vwwxx")})
    joint = SharedQuestions(first, other).with_joint_groups()
    assert joint.first["group"].tolist() == joint.other["group"].tolist() == list("aaacc")


def test_the_table_has_each_studys_own_values(comparison, small, large):
    assert list(comparison.table) == ["dataset", "measure", "study", "value", "low", "high", "n", *DIFFERENCE]
    assert comparison.table["dataset"].unique().tolist() == ["set"]
    for title, study in (("small", small), (ODD_TITLE, large)):
        rows = rows_of(comparison, title)
        overview = study.overview.iloc[0]
        shares = study.tables["source_means"]
        assert rows.index.tolist() == MEASURES
        expected = [*overview[["accuracy", "probe_auc", "flip_rate"]], *shares["share"]]
        np.testing.assert_allclose(rows["value"], expected)
        np.testing.assert_array_equal(rows[["low", "high"]][3:], shares[["low", "high"]])
        assert (rows["n"] == overview["used"]).all()
        assert ((rows["low"] < rows["value"]) & (rows["value"] < rows["high"])).all()
    assert rows_of(comparison, "small")[DIFFERENCE].isna().all(axis=None)


def by_question(study):
    """One row for each usable question, with all that the measures need."""
    later = f"layer >= {study.record['model']['n_layers'] // 2}"
    columns = [
        study.examples.query("skipped.isna()").set_index("id")[["question", "group", "correct"]],
        study.tables["scores"].query("chosen").set_index("id")["p_clean"],
        study.effects.query(later).groupby("id")["flipped"].mean(),
        study.tables["source_scores"]
        .query(later)
        .groupby("id")[["z_clean", "z_own_answer", "z_own_question", "z_donor"]]
        .mean(),
    ]
    return pd.concat(columns, axis=1).set_index("question")


def plain_measures(table, weights):
    """The six measures for each row of `weights`, which counts how often a resample holds each question."""
    right = table["correct"].to_numpy(bool)

    def mean(column, rows=slice(None)):
        return weights[:, rows] @ table[column].to_numpy(float)[rows] / weights[:, rows].sum(axis=1)

    def raw_gap(column):
        return mean(column, right) - mean(column, ~right)

    def within_label(column):
        means = np.where(right, mean(column, right)[:, None], mean(column, ~right)[:, None])
        return table[column].to_numpy() - means

    def gap(column):
        donor = within_label("z_donor")
        slope = (weights * donor * within_label(column)).sum(axis=1) / (weights * donor**2).sum(axis=1)
        return raw_gap(column) - slope * raw_gap("z_donor")

    p = table["p_clean"].to_numpy()
    wins = (weights[:, right] @ (p[right, None] > p[~right]) * weights[:, ~right]).sum(axis=1)
    auc = wins / weights[:, right].sum(axis=1) / weights[:, ~right].sum(axis=1)
    answer = gap("z_own_answer") / gap("z_clean")
    question = gap("z_own_question") / gap("z_clean")
    return np.array(
        [100 * mean("correct"), auc, 100 * mean("flipped"), answer, question, 1 - answer - question]
    )


def test_the_differences_agree_with_a_plain_paired_bootstrap_of_groups(comparison, small, large):
    other = by_question(large)
    first = by_question(small).loc[other.index]
    group = pd.factorize(first["group"])[0]
    n_groups = group.max() + 1
    counts = np.random.default_rng(1).multinomial(n_groups, np.full(n_groups, 1 / n_groups), size=2000)
    weights = np.vstack([np.ones(len(group)), counts[:, group]])
    differences = plain_measures(other, weights) - plain_measures(first, weights)
    low, high = np.percentile(differences[:, 1:], [2.5, 97.5], axis=1)

    rows = rows_of(comparison, ODD_TITLE)
    np.testing.assert_allclose(rows["difference"], differences[:, 0])
    aucs = [roc_auc_score(table["correct"].astype(bool), table["p_clean"]) for table in (first, other)]
    assert rows.loc["auc", "difference"] == pytest.approx(aucs[1] - aucs[0])
    # Ours allow for few groups and for skew, so they are a little wider.
    widths = (rows["difference_high"] - rows["difference_low"]) / (high - low)
    assert widths.between(0.97, 1.25).all(), widths
    assert (abs(rows["difference_low"] - low) < 0.2 * (high - low)).all()


def test_the_paired_intervals_hold_the_truth():
    held = coverage(n_groups=50, n_trials=25)
    assert (held.loc["count"] >= 24).all()
    assert held.loc["mean"].mean() > 0.9


def test_probes_with_no_signal_get_twice_the_variance(small):
    scores = small.tables["scores"]
    rng = np.random.default_rng(0)
    studies = [edited(small, scores=scores.assign(p_clean=rng.random(len(scores)))) for _ in range(2)]
    auc = rows_of(al.compare(studies, progress=False), "2-layers (2)").loc["auc"]
    n_right = small.examples["correct"].sum()
    n_wrong = len(small.examples) - n_right
    variance = 2 * (n_right + n_wrong + 1) / (12 * n_right * n_wrong)  # Mann and Whitney's, for two AUCs
    width = auc["difference_high"] - auc["difference_low"]
    assert width == pytest.approx(2 * 1.96 * np.sqrt(2 * variance), rel=0.15)


def test_a_study_differs_from_itself_by_nothing(small, capsys):
    comparison = al.compare([small, small])
    rows = rows_of(comparison, "2-layers (2)")
    assert (rows["difference"] == 0).all()
    assert (rows.loc[["auc", "answer", "question", "match"], DIFFERENCE] == 0).all(axis=None)
    assert comparison.warnings == []
    n = len(small.examples)
    assert f"shares {n} of the {n} questions" in capsys.readouterr().err


def test_it_says_what_is_shared_and_what_differs(comparison, small):
    n = len(small.examples)
    assert comparison.shared.to_numpy().tolist() == [
        ["set", ODD_TITLE, "quiz", n - 20, n - 20, n - 30, n - 30]
    ]
    assert (
        f"(as quiz) shares {n - 20} of the {n} questions of small. Both have a usable answer to {n - 30}."
        in repr(comparison)
    )
    settings, rows = comparison.warnings
    assert settings.endswith("differs from small in mode ('zero' against 'mask').")
    assert f"rest on {n} examples for small" in rows


def edited(study, **changes):
    """A study whose summaries stay as they were."""
    return as_study(replace(study._state.results, **changes))


def test_other_labels_key_words_and_passages_are_noted(small):
    table = small.examples.assign(context="A passage.")
    table.loc[:2, "correct"] = ~table.loc[:2, "correct"]
    table.loc[:1, "subject"] = "another"
    table.at[0, "answers"] = ["another"]
    warnings = al.compare({"a": small, "b": edited(small, examples=table)}, progress=False).warnings
    assert warnings == [
        "set: of a and b, only b shows a context.",
        "set: a and b have no gold answer in common for 1 shared question.",
        "set: a and b give the same response another label in 3 shared questions.",
        "set: a and b knock out another subject or property in 2 shared questions.",
    ]


def test_a_measure_that_one_study_lacks_has_no_difference(small):
    record = small.record
    record["datasets"]["set"]["no_probe"] = "too few"
    scores = small.tables["source_scores"]
    studies = {
        "whole": small,
        "no probe": edited(small, record=record, extras={}),
        "no sources": edited(small, extras={}),
        "sample": edited(small, extras={"source_scores": scores[scores["id"] < "00150"]}),
    }
    comparison = al.compare(studies, progress=False)
    for title, n_measures in (("no probe", 1), ("no sources", 3), ("sample", 6)):
        rows = rows_of(comparison, title)
        assert rows["difference"].dropna().to_dict() == dict.fromkeys(MEASURES[:n_measures], 0)
        assert rows["value"].count() == (rows["n"] > 0).sum() == n_measures
    for words in (
        "no probe, set: there is no probe",
        "no sources, set: the sources were not",
        "the 150 examples",
    ):
        assert words in " ".join(comparison.warnings)


def test_a_signal_that_is_not_clear_has_no_shares_and_no_panels(small):
    scores = small.tables["source_scores"]
    unclear = edited(small, extras={"source_scores": scores.assign(z_clean=-scores["z_clean"])})
    comparison = al.compare([unclear, unclear], progress=False)
    assert comparison.table.dropna(subset="value")["measure"].unique().tolist() == MEASURES[:3]
    assert "clear enough to divide" in comparison.warnings[0]
    assert len(comparison.plot().axes) == 3


def test_too_few_shared_questions_give_no_difference(small):
    table = small.examples
    table.loc[3:, "question"] += " Really?"
    comparison = al.compare({"a": small, "b": edited(small, examples=table)}, progress=False)
    assert comparison.table["difference"].isna().all()
    assert "b has no differences" in comparison.warnings[0]


def test_mistakes_are_refused(small, comparison):
    same_ids = edited(small, examples=small.examples.assign(question=lambda table: table["question"] + "!"))
    with pytest.raises(al.AnchorlensError, match=r"c \(set\) shares no question with a"):
        al.compare({"a": small, "b": small, "c": same_ids})
    with pytest.raises(al.AnchorlensError, match="at least two"):
        al.compare([small])
    with pytest.raises(al.AnchorlensError, match="studies, from run or load"):
        al.compare(["runs/a", "runs/b"])
    with pytest.raises(al.AnchorlensError, match="one of 'set', not 'quiz'"):
        al.compare([small, small], datasets="quiz")
    with pytest.raises(al.AnchorlensError, match="one of 'set', not 'quiz'"):
        comparison.plot(datasets="quiz")


def test_the_figure_draws_each_study_against_its_relative_depth(comparison, small, large):
    figure = comparison.plot()
    panels = {axes.get_title(): axes for axes in figure.axes}
    assert list(panels) == ["Accuracy", "Probe", "Knockout", "Answer alone", "Question alone", "Their match"]
    for title, study, depths in (("small", small, [0.5, 1]), (ODD_TITLE, large, [0.2, 0.4, 0.6, 0.8, 1])):
        lines = {
            name: line for name, axes in panels.items() for line in axes.lines if line.get_label() == title
        }
        expected = {
            "Probe": study.tables["auc"].query("predictor == 'probe'")["auc"],
            "Knockout": 100 * study.effects.groupby("layer")["flipped"].mean(),
            "Their match": study.tables["sources"].query("source == 'match'")["share"],
        }
        for name, values in expected.items():
            np.testing.assert_allclose(lines[name].get_xydata(), np.column_stack([depths, values]))
        assert lines["Accuracy"].get_xdata() == study.overview["accuracy"][0]
        assert len({line.get_color() for line in lines.values()}) == 1
    assert len(panels["Probe"].collections) == 2  # the bands
    assert figure.legends[0].get_texts()[0].get_text() == "small"
    assert any("in mode" in text.get_text() for text in figure.texts)


def test_the_latex_table_holds_the_tables_numbers(comparison):
    latex = comparison.to_latex()
    rows = rows_of(comparison, ODD_TITLE)
    [differences] = [line for line in latex.splitlines() if r"\quad difference" in line]
    cells = [float(cell.strip(" $\\")) for cell in differences.split("&")[2:]]
    assert cells[0] == comparison.shared["paired"][0]
    assert (abs(cells[1:] - rows["difference"]) <= [0.05, 0.005, 0.05, 0.005, 0.005, 0.005]).all()
    assert f"[${rows.loc['auc', 'difference_low']:.2f}$, ${rows.loc['auc', 'difference_high']:.2f}$]" in latex
    assert r"{[b]\_large \& 5\% \$x" in latex
    assert "differs from small in mode" in latex
    assert "(quiz)}" in latex


@pytest.mark.full
def test_the_latex_table_compiles(comparison, tmp_path):
    if not shutil.which("pdflatex") and not os.environ.get("CI"):
        pytest.skip("pdflatex is not on PATH")
    document = rf"\documentclass{{article}}\begin{{document}}{comparison.to_latex()}\end{{document}}"
    (tmp_path / "a.tex").write_text(document, "utf-8")
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout[-500:]


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["anchorlens", "compare", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_the_command_compares_folders_of_both_releases_without_their_caches(cli, quick_pictures):
    for name, folder in (("old", "format-1/run"), ("new", "a07340d/run")):
        shutil.copytree(STORED / folder, name, ignore=shutil.ignore_patterns("cache"))
    files = ["--table", "t.csv", "--latex", "t.tex", "-o", "t.pdf", "--width", 3.25]
    status, output, notes = cli("new", "[red]first=old", *files)
    assert status == 0
    assert "[red]first (as Tiny) shares" in output
    assert output.count("[red]first") == 2
    assert "Responses were supplied in [red]first (Tiny)," in notes
    table = pd.read_csv("t.csv").query("study == '[red]first'")
    overview = al.load("old").overview.iloc[0]
    np.testing.assert_allclose(table["value"][:3], overview[["accuracy", "probe_auc", "flip_rate"]].tolist())
    assert table["difference"][:3].notna().all()
    assert r"\begin{table*}" in Path("t.tex").read_text()
    assert Path("t.pdf").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a"], "at least two"),
        (["x=a", "x=b"], "same NAME"),
        (["a", "b", "--width", 3], "needs --output"),
        (["a", "b", "-o", "a.png", "--width", 0], "--width must be"),
        (["a", "b", "--table", "a.txt"], "--table"),
        (["a", "b", "--latex", "c"], "--latex"),
        (["a", "b", "-o", "a.tex"], ".png"),
    ],
)
def test_the_command_refuses_mistakes_before_it_opens_a_folder(cli, arguments, words):
    status, _, errors = cli(*arguments)
    assert status == 2
    assert words in errors

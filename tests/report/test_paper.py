"""The text for a paper: the LaTeX table, the methods and the version to cite."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny

import anchorlens as al

ODD = '[a]_b & 5% $x^2$ #~\\{<|>}--"é東ą`'


@pytest.fixture(scope="module")
def study(model_of):
    rows = tiny.answered(120)
    return al.run(model_of(), {"One": rows[::2], "Two": rows[1::2], ODD: rows[:3]}, progress=False)


def test_the_latex_table_holds_the_numbers(study):
    table = study.to_latex()
    row = study.overview.iloc[0]
    assert (
        f"{{One}}$^\\dagger$ & 60 & ${row['accuracy']:.1f}$ & ${row['probe_auc']:.2f}$ & ${row['flip_rate']:.1f}$"
        in table
    )
    assert r"{[a]\_b \& 5\% \$x\textasciicircum{}2\$ \#" in table


@pytest.mark.full
def test_the_latex_table_compiles(study, tmp_path):
    table = study.to_latex()
    if not shutil.which("pdflatex") and not os.environ.get("CI"):
        pytest.skip("pdflatex is not on PATH")
    (tmp_path / "a.tex").write_text(
        rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}", "utf-8"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout[-500:]


def test_the_methods_follow_the_record(study, model_of):
    options = {
        "mode": "zero",
        "site": "mlp_out",
        "probe": "mass_mean",
        "folds": 3,
        "limit": 50,
        "sources": False,
    }
    other = al.run(
        model_of(), tiny.questions(), grader=tiny.coin, max_new_tokens=2, progress=False, **options
    )
    usual = [
        "supplied 123 responses",
        "C = 0.01",
        "before the softmax (our choice)",
        "5-fold",
        "their match",
        "No probe",
    ]
    changed = [
        "up to 2 tokens",
        "function coin",
        "mass-mean",
        "MLP output",
        "after the softmax",
        "3-fold",
        "at most 50",
    ]
    usual_methods = study.methods()
    changed_methods = other.methods()
    assert [phrase for phrase in usual + changed if phrase in usual_methods] == usual
    assert [phrase for phrase in usual + changed if phrase in changed_methods] == changed
    assert (
        "Responses that the data did not supply" in al.load(tiny.FORMAT_1 / "run", progress=False).methods()
    )


def test_the_methods_say_what_was_corrected_and_not_what_was_undone(model_of):
    def always_right(question, response, answers):
        return True

    asked = tiny.questions(30)
    sets = {"Asked": asked, "Given": tiny.answered(4)}
    study = al.run(model_of(), sets, grader=tiny.coin, max_new_tokens=2, sources=False, progress=False)
    assert "supplied 4 responses (4 in Given); the others were generated" in study.methods()
    assert "in part, for Given." in study.to_latex()
    assert "correct" not in study.methods()

    def relabelled(study, *edits, **options):
        rows = [{"dataset": "Asked", "id": asked[at]["id"], **cells} for at, cells in edits]
        return study.relabel(rows, **options)

    label = tiny.coin(asked[3]["question"])
    study = relabelled(
        study,
        (0, {"response": "Oslo"}),
        (1, {"response": "Oslo"}),
        (2, {"question": "Which city rules Mu?"}),
        (3, {"correct": not label}),
        (4, {"skipped": "ambiguous"}),
        grader=tiny.coin,
    )
    assert "the question in 1 row, the label in 1 row." in study.methods()
    study = relabelled(
        study,
        (1, {"response": "Bern"}),
        (3, {"correct": label}),
        (5, {"subject": "What"}),
        grader=always_right,
    )
    for sentence in (
        "At first, the data supplied 4 responses",
        "We then replaced the response in 2 rows with text of our own.",
        "we corrected the question in 1 row, the subject in 1 row.",
        "In 1 row the response is still the one to the uncorrected prompt.",
        "We left out 1 row",
        "function coin or test_the_methods",
    ):
        assert sentence in study.methods()
    assert "in part, for Asked, Given." in study.to_latex()


def test_the_methods_claim_no_step_that_was_not_taken(model_of):
    table = al.label(tiny.sentences(4), grader=tiny.coin, reader="rules", progress=False)
    study = al.run(
        model_of(), table.assign(context="Mu sank."), block="context", reader="rules", progress=False
    )
    assert "No probe could be fitted" in study.methods()
    assert not [
        word for word in ("None", "cross-fitting", "bootstrap", "generated") if word in study.methods()
    ]
    assert "no random control" in study.to_latex()


def test_the_version_is_the_same_everywhere(study):
    assert study.record["packages"]["anchorlens"] == al.__version__
    assert f"\nversion: {al.__version__}\n" in (Path(__file__).parents[2] / "CITATION.cff").read_text()

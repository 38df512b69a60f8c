"""The manual's analysis, added to a copy of the package as the page says: one file, and one method of `Study`."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pandas as pd
import pytest
import reference
import tiny
from pages import ROOT, blocks

import anchorlens as al
from anchorlens.analysis import saliency
from anchorlens.engine.readouts import LogProbability
from anchorlens.pipeline.analysis import Analysis

MODEL = str(tiny.FORMAT_1 / "model")
IN_PYTHON = """
import sys

import anchorlens as al
from anchorlens.cli import app

app(["shift", "run", "--span", "property", "--by", "kind", "--model", sys.argv[1]], standalone_mode=False)
al.load("run", model=sys.argv[1]).shift()

result = al.load("run", model="the cache serves, so no model is loaded").shift()
for line in result.plot(by="kind").axes[0].lines:
    print("line:", line.get_ydata()[-1])
"""


def block(title):
    (code,) = blocks(ROOT / "docs/extending.md", f'python title="{title}"')
    return code


@pytest.mark.full
def test_the_manuals_analysis_is_saved_resumed_split_reported_and_a_command(tmp_path):
    package = shutil.copytree(Path(al.__file__).parent, tmp_path / "anchorlens")
    (package / "analysis/shift.py").write_text(block("analysis/shift.py"))
    source = (package / "api/study.py").read_text(encoding="utf-8")
    source = source.replace("\nclass Probe(", "\nfrom anchorlens.analysis.shift import Shift\n\nclass Probe(")
    method = textwrap.indent(block("A method of Study"), "    ")
    source = source.replace("    def __repr__", f"{method}\n    def __repr__")
    (package / "api/study.py").write_text(source, encoding="utf-8")

    rows = [row | {"kind": "odd" if index % 2 else "even"} for index, row in enumerate(tiny.answered(48))]
    rows[0] |= {"question": "France?", "subject": "France", "property": None}  # it has no property to hide
    study = al.run(MODEL, rows, out=tmp_path / "run", sources=False, progress=False)
    done = subprocess.run(
        [sys.executable, "-c", IN_PYTHON, MODEL],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    report = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "How far the activation moves" in report
    assert "no token of the property up to the probed one" in report
    assert "shifts.parquet" in done.stdout
    assert (tmp_path / "run/shift.png").stat().st_size > 10_000

    # This process lacks the new file, and keeps its tables all the same.
    study.intervene(al.Knockout("subject"), name="subject")
    assert set(study.tables["shift_means"]["span"]) == {"property", "subject"}
    clean = study.activations(2)
    distance = (study.activations(2, condition="subject") - clean).norm(dim=1) / clean.norm(dim=1)
    saved = study.tables["shifts"].query("span == 'subject' and layer == 2")
    assert saved["distance"].tolist() == pytest.approx(distance.tolist(), abs=1e-5)
    by_kind = pd.Series(distance.numpy()).groupby(study.examples["kind"].to_numpy()).mean()
    drawn = [float(line[5:]) for line in done.stdout.splitlines() if line.startswith("line:")]
    assert drawn == pytest.approx(by_kind.tolist(), abs=1e-5)


def test_the_manuals_task_equals_plain_transformers(study_of, plain):
    names = vars(saliency) | {"LogProbability": LogProbability, "__name__": __name__}
    exec(block("A task"), names)
    state = study_of()._state
    examples = state.examples(state.runner, "Tiny").sample(4)
    by_row = names["last_token_logprobs"](examples)
    assert len(by_row) == 4
    for row, logprob in by_row.items():
        example = examples.examples[row]
        logits, _ = reference.forward(plain, example.token_ids)
        expected = reference.probability(logits, example.token_ids, [example.probe_position])
        assert logprob.exp().item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("table", ["scores", "curves", "auc", "tokens", "saliency", "../outside"])
def test_an_analysis_cannot_take_the_name_of_another_table(table):
    for attributes in (
        {"tables": {table: ("dataset",)}},
        {"tables": {"new": ("dataset",)}, "summaries": (table,)},
    ):
        with pytest.raises(TypeError, match="cannot call a table"):
            type("New", (Analysis,), {"name": "new"} | attributes)

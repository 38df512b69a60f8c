"""The study that ships with the package. If a test here finds it stale, run `make example`."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from golden.studies import tables_of
from golden.test_golden import assert_close
from typer.testing import CliRunner

import anchorlens as al
from anchorlens.analysis.summary import summarise
from anchorlens.api.example import SETS, SHIPPED
from anchorlens.cli import app
from anchorlens.data import load_sets
from anchorlens.pipeline.record import data_hash
from anchorlens.store import contents
from anchorlens.store.folder import RunFolder

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")


def shipped_files():
    return {path: path.read_bytes() for path in SHIPPED.rglob("*") if path.is_file()}


def test_it_is_small_and_whole():
    assert sum(map(len, shipped_files().values())) < 3_000_000
    assert not (SHIPPED / "cache").exists()
    assert RunFolder(SHIPPED).read().damaged == ()


def test_its_settings_questions_and_summaries_are_todays():
    study = al.load_example()
    assert study.settings == al.Settings()
    assert study.record["packages"]["anchorlens"] == al.__version__
    for name, questions in load_sets(list(SETS)).items():
        assert study.record["datasets"][name]["hash"] == data_hash(questions)
    stored = RunFolder(SHIPPED).read()
    rows = {name: stored.extras[name] for name in ("source_scores", "tokens")}
    anew = contents.parts_of(summarise(replace(stored, extras=rows).without_summaries()))
    for name, table in contents.parts_of(stored).items():
        if name.startswith("tables/"):
            pd.testing.assert_frame_equal(anew[name], table, obj=name, check_dtype=False)


@pytest.mark.full
@pytest.mark.real
def test_a_real_run_gives_it_again():
    study = al.run(data=list(SETS), device="cpu", progress=False)
    example = al.load_example()
    expected = tables_of(example)
    assert tables_of(study).keys() == expected.keys()
    for name, table in tables_of(study).items():
        step = 7 if len(table) > 10_000 else 1  # comparing is slow, and 7 meets every layer and example
        assert_close(table[::step], expected[name][::step], name, tolerance=5e-3, outliers=0.02)


@pytest.mark.real
def test_an_experiment_loads_the_model_and_leaves_the_package_alone(tmp_path, monkeypatch):
    before = shipped_files()
    monkeypatch.chdir(tmp_path)
    study = al.load_example(progress=False)
    again = study.intervene(al.Knockout("question"), name="again", limit=6).table
    both = again.merge(study.effects.query("condition == 'knockout'"), on=["dataset", "id", "layer"])
    assert len(both) == 2 * 6 * 30
    np.testing.assert_allclose(both["p_after_x"], both["p_after_y"], atol=2e-3)
    assert shipped_files() == before and not any(tmp_path.iterdir())
    assert "again" not in set(al.load_example().effects["condition"])


def test_a_copy_keeps_what_is_added_and_takes_no_other_folder(tmp_path, quick_pictures, saved_run):
    before = shipped_files()
    al.load_example(out=tmp_path / "mine", progress=False).auc(within="relation")
    result = CliRunner().invoke(app, ["example", "--out", str(tmp_path / "mine")])
    assert "Does the probe work? Yes" in result.output and "report.html" in result.output
    copy = al.load(tmp_path / "mine")
    assert "auc_within" in copy.tables and copy.summary() == al.load_example().summary()

    other = saved_run([{"question": "Who?", "answers": ["Me"], "response": "Me"}])
    (tmp_path / "report.html").write_text("Mine")
    for folder, message in ((other, "another run"), (tmp_path, "overwrite"), (SHIPPED, "package")):
        with pytest.raises(al.AnchorlensError, match=message):
            al.load_example(out=folder)
    assert (tmp_path / "report.html").read_text() == "Mine" and shipped_files() == before


@pytest.mark.full
def test_the_readmes_example_prints_what_it_says_with_no_model_or_transformers(tmp_path):
    code, printed = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", README, flags=re.S).groups()
    code += "study.summary(), study.plot_accuracy(), study.sources().plot(), study.report()\n"
    code += "import sys; assert not {'transformers', 'transformer_lens'} & set(sys.modules)"
    environment = os.environ | {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert output.decode() == printed
    assert (tmp_path / "example-report.html").stat().st_size > 100_000

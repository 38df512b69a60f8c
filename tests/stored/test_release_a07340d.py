"""What a07340d stored opens whole, and its cache still serves. `release.py` wrote these folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from analysis.test_sources import gap
from golden.studies import tables_of
from golden.test_golden import assert_close
from scipy.special import logit
from stored import release

import anchorlens as al
from anchorlens.analysis.summary import analyse

STORED = Path(__file__).parent / "a07340d"
SAID = json.loads((STORED / "said.json").read_text())
# Their keys hold probes that are fitted again, whose last digits depend on the processor.
REFITTED = ("strengths", "reweighted")
NEWER_BASELINES = ("question_overlap", "probe_at_layer_0")


def shards(folder):
    return {path.name for path in folder.glob("cache/*") if not path.name.startswith(REFITTED)}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


@pytest.mark.no_model
def test_the_run_opens_with_every_table_as_it_was_written(capsys):
    study = al.load(STORED / "run")
    written = {path.stem: pd.read_parquet(path) for path in (STORED / "run").rglob("*.parquet")}
    del written["tokens"]  # for the report alone
    opened = tables_of(study)
    assert opened.keys() == written.keys()
    assert len(opened) == 27
    for name, table in written.items():
        found = opened[name].iloc[:, : table.shape[1]]  # new columns come last
        if name == "auc":
            found = found[~found["predictor"].isin(NEWER_BASELINES)]
        elif name == "findings":
            found, table = (rows.query("claim != 'probe_beats_baselines'") for rows in (found, table))
        elif name in ("sources", "source_means"):
            found, table = (rows.filter(["dataset", "layer", "source", "n"]) for rows in (found, table))
        assert_close(found, table, name, tolerance=0)
    assert capsys.readouterr().err == ""
    assert study.warnings == SAID["warnings"]
    assert study.summary().startswith("Does the probe work? Not clearly, on both sets.")
    assert "0.41 [0.21, 0.65] on Asked and 0.58 [0.33, 0.79] on Given" in study.summary()
    assert study.findings["status_with_control"].notna().all()


@pytest.mark.no_model
def test_the_run_opens_with_todays_baselines_and_shares():
    study = al.load(STORED / "run", model="no model is needed")
    today = analyse(study.examples, study.effects, study.tables["scores"])
    pd.testing.assert_frame_equal(study.tables["auc"], today.controls["auc"])
    assert set(NEWER_BASELINES) <= set(study.tables["auc"]["predictor"])
    judged, expected = (
        rows.query("claim == 'probe_beats_baselines'") for rows in (study.findings, today.findings)
    )
    assert_close(judged, expected, "findings", tolerance=1e-9)
    rows = study.tables["source_scores"].query("dataset == 'Given' and layer == 2 and skipped.isna()")
    rows = rows.merge(study.examples[["dataset", "id", "relation", "correct"]]).astype({"correct": bool})
    p_clean = study.tables["scores"].query("dataset == 'Given' and layer == 2").set_index("id")["p_clean"]
    rows["donor"] = logit(p_clean[rows["donor"]].to_numpy())
    shares = study.sources().table.query("dataset == 'Given' and layer == 2")
    assert shares["gap"].tolist() == pytest.approx([gap(rows, "z_clean")] * 3, abs=1e-5)
    assert set(shares["cut"]) == {"response"}


@pytest.mark.no_model
def test_the_report_shows_all_that_was_added(tmp_path):
    page = al.load(STORED / "run").report(tmp_path / "report.html").read_text()
    for title in (
        "Where the signal comes from",
        "Activation patching",
        "Knockout by layer",
        "Heads that carry the question",
        "Causal trace",
        "Token patching",
        "Answer only",
        "Saliency",
        "Hooks from hide_subject",
        "Hallucination detectors",
        "Transfer between sets",
    ):
        assert title in page


@pytest.mark.usefixtures("quick_pictures")
def test_the_cache_serves_every_experiment_and_gives_the_same_tables(folder):
    study = al.load(folder, model=release.MODEL, progress=False)
    before = tables_of(study)
    release.add_everything(study)
    assert shards(folder) == shards(STORED / "run")
    after = tables_of(al.load(folder))
    assert after.keys() == before.keys()
    for name, table in before.items():
        assert_close(after[name][table.columns], table, name)  # a table may have gained columns


@pytest.mark.no_model
def test_the_activations_of_every_condition_come_from_the_cache(folder):
    study = al.load(folder, model="no model is needed", progress=False)
    examples = study.examples.query("dataset == 'Given' and skipped.isna()")
    probes = [study.probe(2, dataset="Given", fold=fold) for fold in examples["fold"]]
    for condition, effects in study.effects.query("dataset == 'Given' and layer == 2").groupby("condition"):
        activations = study.activations(2, dataset="Given", condition=condition)
        logits = [row @ probe.direction + probe.bias for row, probe in zip(activations, probes, strict=True)]
        p_right = pd.Series(torch.stack(logits).sigmoid().numpy(), index=examples["id"])
        np.testing.assert_allclose(p_right[effects["id"]], effects["p_after"], atol=1e-5)


@pytest.mark.usefixtures("quick_pictures")
def test_lost_tables_are_rebuilt_from_the_cache(folder):
    for name in ("examples", "scores", "source_scores"):
        (folder / f"{name}.parquet").unlink()
    study = al.run(release.MODEL, release.questions(), out=folder, progress=False, **release.RUN)
    # One set has responses with a lead-in, which the sources now cut elsewhere.
    assert len(shards(folder) - shards(STORED / "run")) == 1
    assert set(study.tables["source_scores"]["cut"]) == {"answer"}
    assert study.examples.equals(al.load(STORED / "run").examples)


@pytest.mark.usefixtures("quick_pictures")
def test_another_run_reuses_single_rows_of_the_cache(tmp_path):
    rows = {name: questions[3:15] for name, questions in release.questions().items()}
    study = al.run(release.MODEL, rows, reuse=STORED / "run", sources=False, progress=False, **release.RUN)
    assert not any(study.record["routes"].values())  # no pass of the model
    assert study.examples["skipped"].isna().all()


@pytest.mark.usefixtures("quick_pictures")
def test_the_readers_answers_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)
    folder = shutil.copytree("run-with-reader", tmp_path / "run")
    (folder / "examples.parquet").unlink()
    study = release.run_with_reader(out=folder)
    assert shards(folder) == shards(STORED / "run-with-reader")
    assert study.examples.equals(al.load("run-with-reader").examples)
    assert "reader" in set(study.examples["answer_by"])


@pytest.mark.parametrize("name", release.DETECTORS)
def test_a_detector_gives_the_scores_that_it_gave(name):
    detector = al.load_detector(STORED / f"detector-{name}", model=release.MODEL)
    scored = detector.score(release.NEW_ROWS, progress=False)
    np.testing.assert_allclose(scored["p_right"], SAID["p_right"][name], atol=1e-3)


@pytest.mark.usefixtures("quick_pictures")
@pytest.mark.parametrize("mode", ["mask", "zero"])
def test_the_cache_of_the_release_before_it_still_serves(tmp_path, mode):
    stored = STORED.parent / "e776083" / mode
    folder = shutil.copytree(stored, tmp_path / "run")
    study = al.load(folder, model="no model is needed", progress=False)
    for condition in ("clean", "knockout", "random"):
        assert study.activations(1, condition=condition).isfinite().all()
    again = al.run(release.MODEL, tiny.answered(12), mode=mode, reuse=stored, progress=False)
    assert not any(again.record["routes"].values())
    assert shards(folder) == shards(stored)

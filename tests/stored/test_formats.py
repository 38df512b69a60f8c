"""What each format's release stored still opens. These folders are never written again."""

import json
import shutil

import numpy as np
import pytest
import tiny
from tiny import FORMAT_1

import anchorlens as al
from anchorlens.data.builtin import builtin_rows


def test_a_run_of_format_1_opens_whole():
    study = al.load(FORMAT_1 / "run")
    assert len(study.examples) == 60
    counts = study.effects["condition"].value_counts()
    assert counts["knockout"] == counts["random"] == study.overview.loc[0, "used"] * 3
    assert {"answer_only", "token_patch"} <= set(counts.index)
    assert {"patches", "saliency", "idk", "detections", "transfer", "auc"} <= study.tables.keys()
    assert study.probe(2, fold=0).direction.shape == (32,)
    assert study.plot_delta_p().axes[0].lines
    assert "<table" in study._repr_html_()


@pytest.mark.usefixtures("quick_pictures")
def test_a_run_of_format_1_takes_new_experiments_without_its_cache(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    study = al.load(folder, model=str(FORMAT_1 / "model"), progress=False)
    stored = study.tables["detections"].query("detector == 'probe'")
    study.detect("probe")
    again = study.tables["detections"].query("detector == 'probe'")
    np.testing.assert_allclose(again["score"], stored["score"], atol=1e-3)


@pytest.mark.parametrize("name", ["combined", "mixture", "reweighting"])
def test_a_detector_of_format_1_gives_the_scores_that_it_gave(name):
    stored = json.loads((FORMAT_1 / "scores.json").read_text())
    detector = al.load_detector(FORMAT_1 / f"detector-{name}", model=str(FORMAT_1 / "model"))
    scored = detector.score(stored["rows"], progress=False)
    np.testing.assert_allclose(scored["p_right"], stored["p_right"][name], atol=1e-3)


@pytest.mark.usefixtures("quick_pictures")
def test_a_run_of_format_1_takes_interventions(tmp_path):
    study = al.load(
        shutil.copytree(FORMAT_1 / "run", tmp_path / "run"), model=str(FORMAT_1 / "model"), progress=False
    )
    stored = study.effects.query("condition == 'knockout'")["p_after"]
    np.testing.assert_allclose(
        study.intervene(al.Knockout(), name="again").table["p_after"], stored, atol=1e-4
    )
    assert study.settings.probe == "logistic"
    assert set(al.load(study.folder).findings["claim"]) == set(al.load(FORMAT_1 / "run").findings["claim"])


@pytest.mark.usefixtures("quick_pictures")
def test_a_setting_that_format_1_lacks_means_its_default(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    options = {"model": str(FORMAT_1 / "model"), "data": {"Tiny": tiny.answered()}, "folds": 3, "out": folder}
    with pytest.raises(al.AnchorlensError, match="probe is 'logistic' there and 'mass_mean' here"):
        al.run(**options, probe="mass_mean", progress=False)
    assert al.run(**options, progress=False).effects.equals(al.load(FORMAT_1 / "run").effects)


@pytest.mark.usefixtures("quick_pictures")
def test_a_finished_folder_accepts_its_command_although_our_rules_have_changed(tmp_path, monkeypatch):
    rows = [row | {"question": f"{row['subject']}: {row['question']}"} for row in tiny.answered()]
    rows = [{key: value for key, value in row.items() if key not in ("correct", "subject")} for row in rows]
    options = {
        "model": str(FORMAT_1 / "model"),
        "data": rows,
        "grader": tiny.coin,
        "out": tmp_path,
        "progress": False,
    }
    with monkeypatch.context() as older:
        older.setattr("anchorlens.pipeline.question_spans.copies", lambda *_: [])
        first = al.run(**options, extractor=lambda question: (question.partition(":")[0], None))
    again = al.run(**options, extractor=lambda question: (question.split(":")[0], None))
    assert again.effects.equals(first.effects)
    with pytest.raises(al.AnchorlensError, match="other labels or spans"):
        al.run(**options, extractor=lambda question: (question.split()[-1], None))


@pytest.mark.usefixtures("quick_pictures")
def test_a_run_of_format_1_takes_corrections_and_keeps_its_other_rows():
    old = al.load(FORMAT_1 / "run", model=str(FORMAT_1 / "model"), progress=False)
    first = old.examples.iloc[0]
    new = old.relabel([{"id": first["id"], "correct": not first["correct"]}]).examples
    assert list(new.index[new["correct"] != old.examples["correct"]]) == [0]
    for column in ("answer", "probe_position", "blocked_positions"):
        assert new[column].equals(old.examples[column])


@pytest.mark.usefixtures("quick_pictures")
def test_a_folder_accepts_its_command_although_built_in_aliases_have_changed(tmp_path, monkeypatch):
    options = {"data": "Places", "limit": 6, "max_new_tokens": 3, "out": tmp_path, "progress": False}
    rows = [row | {"answers": [*row["answers"], "Atlantis"]} for row in builtin_rows("Places")]
    with monkeypatch.context() as older:
        older.setattr("anchorlens.data.origins.builtin_rows", lambda _: rows)
        first = al.run(str(FORMAT_1 / "model"), **options).examples
    assert all("Atlantis" in answers for answers in first["answers"])
    assert al.run(str(FORMAT_1 / "model"), **options).examples.equals(first)

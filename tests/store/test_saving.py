"""A save redoes only what has changed."""

import json
import shutil

import pytest
import tiny
from matplotlib import rc_context

import anchorlens as al
from anchorlens.report import publishing
from anchorlens.store import contents

PICTURES = ("delta_p.png", "accuracy.png", "sources.png")


@pytest.fixture(scope="module")
def finished(model_of, tmp_path_factory):
    return al.run(model_of(), tiny.answered(), out=tmp_path_factory.mktemp("run"), progress=False).folder


@pytest.fixture
def study(finished, model_of, tmp_path):
    return al.load(shutil.copytree(finished, tmp_path / "run"), model=model_of(), progress=False)


def calls_of(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_an_intervention_draws_no_picture_and_leaves_the_other_tables_alone(study, monkeypatch):
    drawn = calls_of(monkeypatch, publishing, "draw")
    encoded = calls_of(monkeypatch, contents, "encode")
    study.intervene(al.Knockout("subject"), name="my early edit", limit=8)
    assert drawn == []
    files = {file for file, _ in encoded}
    assert "effects.parquet" in files
    assert files.isdisjoint(
        {"examples.parquet", "scores.parquet", "source_scores.parquet", "probes.safetensors"}
    )
    assert "my early edit" in (study.folder / "report.html").read_text()
    reopened = al.load(study.folder)
    assert reopened.effects.equals(study.effects)
    assert reopened.warnings == study.warnings


def test_a_picture_that_is_lost_or_cut_short_is_drawn_again(study, finished, monkeypatch):
    (study.folder / "delta_p.png").unlink()
    (study.folder / "accuracy.png").write_bytes((finished / "accuracy.png").read_bytes()[:-9])
    drawn = calls_of(monkeypatch, publishing, "draw")
    study.answer_only(limit=8)
    assert len(drawn) == 2
    for name in PICTURES:
        assert (study.folder / name).read_bytes() == (finished / name).read_bytes()


@pytest.mark.parametrize("change", ["a new set", "the user's style"])
def test_the_pictures_follow(study, finished, model_of, change):
    if change == "a new set":
        al.run(model_of(), {"More": tiny.answered(50)}, out=study.folder, progress=False)
    else:
        with rc_context({"savefig.dpi": 30}):
            study.answer_only(limit=8)
    for name in PICTURES:
        assert (study.folder / name).read_bytes() != (finished / name).read_bytes()


@pytest.mark.usefixtures("quick_pictures")
def test_a_table_that_is_damaged_after_it_was_read_is_noticed(study):
    (study.folder / "source_scores.parquet").write_bytes(b"damaged")
    study.answer_only(limit=8)
    assert "source_scores" not in study.tables
    assert any("source_scores.parquet is missing or damaged" in warning for warning in study.warnings)


def test_only_the_listed_tables_inside_the_folder_are_read(study, tmp_path):
    for path in (study.folder / "mine.parquet", tmp_path / "outside.parquet"):
        study.overview.to_parquet(path)
    record = json.loads((study.folder / "run.json").read_text())
    record["files"]["../outside.parquet"] = None
    for name in ("run.json", "run.backup.json"):
        (study.folder / name).write_text(json.dumps(record))
    assert al.load(study.folder).tables.keys() == study.tables.keys()


@pytest.mark.usefixtures("quick_pictures")
def test_editing_the_lists_in_a_table_changes_nothing_in_the_study(study):
    before = study.intervene(al.Knockout("subject"), limit=8).table
    for row in study.examples.itertuples():
        row.subject_positions.extend(row.property_positions)
    assert study.intervene(al.Knockout("subject"), limit=8).table.equals(before)
    assert study.examples.equals(al.load(study.folder).examples)


@pytest.mark.parametrize(
    ("lost", "still_shown"),
    [
        ("source_scores", "Causal trace"),
        ("causal_scores", "Causal trace"),
        ("head_scores", "disagree with the exact knockouts"),
        ("tables/heads", "Causal trace"),
        ("patches", "Knockout by layer"),
        ("detections", "Hallucination detectors"),
    ],
)
def test_what_is_whole_stays_in_the_report_when_a_table_is_lost(tmp_path, lost, still_shown):
    stored = tiny.FORMAT_1.parent / "a07340d" / "run"
    folder = shutil.copytree(stored, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    (folder / f"{lost}.parquet").unlink()
    page = al.load(folder, progress=False).report().read_text()
    assert still_shown in page
    assert f"{lost}.parquet is missing or damaged" in page


def test_shares_outlive_their_scores_unless_they_still_need_them_for_the_correction(study, tmp_path):
    stored = tiny.FORMAT_1.parent / "a07340d" / "run"
    older = shutil.copytree(stored, tmp_path / "older", ignore=shutil.ignore_patterns("cache"))
    for folder in (study.folder, older):
        (folder / "source_scores.parquet").unlink()
    assert "Where the signal comes from" in al.load(study.folder, progress=False).report().read_text()
    assert "sources" not in al.load(older, progress=False).tables

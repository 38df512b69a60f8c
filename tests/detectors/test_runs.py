"""Detectors on a run folder: the tables that they add, and saving, loading and scoring."""

import json
import shutil
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import tiny
from sklearn.metrics import roc_auc_score

import anchorlens as al
from anchorlens import load_detector
from anchorlens.core.errors import AnchorlensError, FolderError, ModelError
from anchorlens.detectors import compare, saving
from anchorlens.detectors.methods import reweighting
from anchorlens.detectors.registry import METHODS, predict
from anchorlens.pipeline.unscored import unscored_sentences

ROWS = tiny.answered(100)
SETS = {"First": ROWS[:50], "Second": ROWS[50:]}
DETECTORS = tuple(name for name, method in METHODS.items() if not method.only_when_named)


def detect(study, names, datasets):
    return study.detect(names, datasets=datasets).table, study.tables["detections"], study.tables["transfer"]


@pytest.fixture(autouse=True)
def quick(monkeypatch, quick_pictures):
    monkeypatch.setattr(reweighting, "STEPS", 2)


@pytest.fixture(scope="module")
def finished(saved_run):
    return saved_run(SETS, folds=3, sources=False)


@pytest.fixture(scope="module")
def run_of(model_of):
    """`run_of(kind)` is a run of both sets, with no folder."""
    return cache(lambda kind: al.run(model_of("llama3", kind), SETS, folds=3, sources=False, progress=False))


@pytest.fixture
def opened(finished, tmp_path, model_of):
    return al.load(shutil.copytree(finished, tmp_path / "run"), model=model_of(), progress=False)


@pytest.fixture
def saved(opened, tmp_path):
    return opened.detector("mixture").save(tmp_path / "detector")


@pytest.mark.full
def test_all_detectors_reach_the_folder_and_the_report(opened, monkeypatch):
    monkeypatch.undo()  # the real report
    monkeypatch.setattr(reweighting, "STEPS", 2)
    table, detections, transfer = detect(opened, None, "First")
    assert tuple(table["detector"]) == DETECTORS
    pd.testing.assert_frame_equal(pd.read_parquet(opened.folder / "detections.parquet"), detections)
    assert list(detections.columns) == ["dataset", "id", "detector", "score"]
    assert detections["score"].between(0, 1).all()
    labelled = detections.merge(opened.examples, on=["dataset", "id"])
    for row in table.itertuples():
        own = labelled[labelled["detector"] == row.detector]
        assert row.auc == pytest.approx(roc_auc_score(own["correct"].astype(bool), own["score"]))
    assert set(transfer["detector"]) == set(DETECTORS) - {"p_true", "reweighting"}
    diagonal = transfer[transfer["tested_on"] == "First"].merge(table, on="detector")
    np.testing.assert_allclose(diagonal["auc_x"], diagonal["auc_y"])
    assert "mixture_confidence_gate" in (opened.folder / "report.html").read_text(encoding="utf-8")


def test_later_calls_add_to_earlier_ones_without_the_model(opened):
    unloadable = al.load(opened.folder, model=object(), progress=False)
    detect(unloadable, ["combined", "entropy"], "Second")
    table, _, _ = detect(unloadable, "entropy", None)
    assert list(table["detector"]) == ["entropy", "probe"] * 2
    tables = al.load(opened.folder).tables
    assert list(tables["detectors"]["detector"]) == ["entropy", "probe", "entropy", "probe", "combined"]
    assert not tables["detections"].duplicated(["dataset", "id", "detector"]).any()
    assert len(tables["transfer"]) == 5 * 2


def test_a_stop_keeps_what_was_finished(opened, monkeypatch):
    def interrupted(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(reweighting.Learner, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        detect(opened, ["reweighting", "p_true"], None)
    assert list(al.load(opened.folder).tables["detectors"]["detector"]) == ["p_true", "probe"]


@pytest.mark.full
def test_reweighting_carries_on_from_the_cache(opened):
    first = detect(opened, "reweighting", "First")[1]
    unloadable = al.load(opened.folder, model=object(), progress=False)
    pd.testing.assert_frame_equal(detect(unloadable, "reweighting", "First")[1], first)


def test_bad_choices_are_refused_before_any_work(opened, model_of, monkeypatch):
    monkeypatch.setattr(compare, "Comparison", None)
    with pytest.raises(AnchorlensError, match=r"detector must be one of .*'combined', .*not 'mop'"):
        detect(opened, ["probe", "mop"], None)
    with pytest.raises(AnchorlensError, match="dataset must be one of 'First', 'Second'"):
        detect(opened, None, "Third")
    with pytest.raises(AnchorlensError, match="at least one"):
        detect(opened, None, [])
    early = al.run(model_of(), SETS["First"], position="before_answer", sources=False, progress=False)
    with pytest.raises(AnchorlensError, match="reads the token before"):
        early.detector("reweighting")


@pytest.mark.parametrize(
    "name", ["min_probability", "p_true", "mixture_random_gate", "reweighting", "combined"]
)
def test_a_saved_detector_scores_text_as_the_run_would(run_of, kind, model, tmp_path, name):
    opened = run_of(kind)
    detector = opened.detector(name, datasets="First")
    loaded = load_detector(detector.save(tmp_path), model=model)
    bare = [{key: row[key] for key in row.keys() - {"answers", "correct"}} for row in SETS["Second"]]
    scored = loaded.score(bare, progress=False)
    assert loaded.name == name
    assert list(scored["question"]) == [row["question"] for row in bare]
    expected = predict(name, detector._weights, opened._state.examples(opened._state.runner, "Second"))
    np.testing.assert_allclose(scored["p_right"], expected, atol=1e-3)
    assert expected.std() > 1e-4
    assert list(scored["pathway"] == "Q") == list(scored["p_q_anchored"] > 0.5)


def test_scoring_loads_the_recorded_model_answers_and_accounts_for_every_row(saved, model_of):
    rows = [
        {"id": "asked", "question": ROWS[0]["question"]},
        {"id": "long", "question": "What is the" + " capital" * 200},
        {"id": "given", "question": "What is the capital of Peru?", "response": "Lima"},
    ]
    scored = load_detector(saved, device="cpu").score(rows, progress=False).set_index("id")
    run = al.run(model_of(), ROWS[:1], columns={"response": None, "correct": None}, progress=False)
    assert scored.loc["asked", "response"] == run.examples["response"][0]
    assert scored.loc["long", "skipped"] == "longer than the model's context"
    assert scored.loc["long", ["p_right", "p_q_anchored", "pathway"]].isna().all()
    assert scored.loc["given", "answer"] == "Lima"
    assert 0 < scored.loc["given", "p_right"] < 1
    assert load_detector(saved, model=model_of()).score(rows[1:2], progress=False)["p_right"].isna().all()


def test_it_is_said_when_only_one_span_of_a_paragraph_is_scored(run_of):
    detector = run_of("bridge").detector("probe", datasets="First")
    responses = [
        "Lima is the capital. It lies on the coast. It is a large city.",
        "Lima is the capital. It lies on the Moon.",
        "Lima is the capital.",
        "I don't know. Ask someone else.",
    ]
    rows = [
        {"question": "What is the capital of Peru?", "response": text, "answer_span": "Lima"}
        for text in responses
    ]
    with pytest.warns(UserWarning, match=r"2 of 4 responses .* 'Lima' in id '0'.* 3 in all") as warned:
        scored = detector.score(rows, progress=False)
    assert [warning.filename for warning in warned] == [__file__]
    assert scored["unscored_sentences"].tolist() == [2, 1, 0, pd.NA]
    np.testing.assert_allclose(scored["p_right"][:3], scored["p_right"][2], atol=1e-4)
    with warnings.catch_warnings(action="error"):
        detector.score(rows[2:], progress=False)


@pytest.mark.parametrize(
    ("response", "count"),
    [
        ("Lima", 0),
        ("Sure! The capital is Lima.", 0),
        ("Yes. It is Lima.", 0),
        ("The capital of Peru is:\n\n**Lima**", 0),
        ("Dr. J. R. Smith of St. Louis says Lima, 3.5 km away.", 0),
        ("It is Lima, but Cusco once was.", 0),
        ("<think>Maybe Cusco. Or Quito.</think> Lima.", 0),
        ("Peru is in Asia. The answer is Lima. Lima has no coast.", 2),
        ("1. Lima\n2. Quito\n3. Bogota", 2),
    ],
)
def test_only_sentences_that_say_something_count_as_unscored(response, count):
    assert unscored_sentences(response, "Lima") == count


def test_an_extractor_that_cannot_change_a_score_is_refused(run_of):
    detector = run_of("bridge").detector("probe", datasets="First")
    with pytest.raises(AnchorlensError, match="extractor would change no score"):
        detector.score(ROWS[:1], extractor=lambda question: (question, None))
    with pytest.raises(AnchorlensError, match="must be a function"):
        detector.score(ROWS[:1], extractor="subject")


def test_a_detectors_folder_may_start_with_a_tilde(run_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert run_of("bridge").detector("length", datasets="First").save("~/mine") == tmp_path / "mine"
    assert load_detector("~/mine").name == "length"


def test_another_model_is_refused(saved, folder_of):
    other = folder_of("llama3", seed=1)
    with pytest.raises(ModelError, match="not that one: its weights differ"):
        load_detector(saved, model=other).score(ROWS[:2])
    with pytest.raises(ModelError, match="not that one"):
        load_detector(saved).score(ROWS[:2], model=other)
    with pytest.raises(AnchorlensError, match="no option 'devise'"):
        load_detector(saved, devise="cpu")


def test_the_run_s_extractor_is_asked_for(model_of):
    def last_word(question):
        return question.rstrip("?").split()[-1], None

    rows = [{key: row[key] for key in ("question", "response", "correct")} for row in ROWS[:50]]
    detector = al.run(
        model_of(), rows, folds=3, extractor=last_word, sources=False, progress=False
    ).detector()
    with pytest.raises(AnchorlensError, match=r"last_word: pass it as extractor="):
        detector.score(rows)
    assert detector.score(rows[:3], extractor=last_word, progress=False)["p_right"].notna().all()


def test_saving_replaces_only_a_detector_and_never_half_of_one(saved, opened, monkeypatch):
    probe, write_file = opened.detector("probe"), saving.write_file
    for place in (opened.folder, saved / "detector.json"):
        with pytest.raises(FolderError, match=r"other files|is a file"):
            probe.save(place)

    def full_disk(path, content):
        if path.suffix == ".json":
            raise FolderError("no room")
        write_file(path, content)

    with monkeypatch.context() as patch, pytest.raises(FolderError, match="no room"):
        patch.setattr(saving, "write_file", full_disk)
        probe.save(saved)
    assert load_detector(saved).name == "mixture"
    assert load_detector(probe.save(saved)).name == "probe"
    assert sorted(path.suffix for path in saved.iterdir()) == [".json", ".safetensors"]


def test_damage_is_noticed(saved):
    path = saved / "detector.json"
    record = json.loads(path.read_text())
    for change, message in [
        ({"format_version": 99}, "newer anchorlens"),
        ({"name": "other"}, "damaged"),
        ({"model": {}}, "damaged"),
        ({"weights": "detector.json"}, "damaged"),
        ({"kind": "other"}, "holds no detector"),
    ]:
        path.write_text(json.dumps(record | change))
        with pytest.raises(FolderError, match=message):
            load_detector(saved)
    path.write_text(json.dumps(record))
    weights = saved / record["weights"]
    weights.write_bytes(weights.read_bytes()[:-1] + b"x")
    with pytest.raises(FolderError, match="checksum"):
        load_detector(saved)

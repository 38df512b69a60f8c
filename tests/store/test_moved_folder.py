"""A study whose folder has gone, or holds another run, gives its own results or refuses. It never touches that run."""

import shutil

import pytest
import tiny
import torch

import anchorlens as al
from anchorlens.engine.engine import Engine
from anchorlens.report import publishing

pytestmark = pytest.mark.usefixtures("quick_pictures")
OPTIONS = {"prompt": "raw", "folds": 3, "sources": False, "progress": False}
ROWS = tiny.answered(40)
CORRECTION = [{"id": ROWS[0]["id"], "correct": not ROWS[0]["correct"]}]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def readings(study):
    return [
        study.activations(2),
        study.activations(2, condition="answer_only"),
        torch.tensor(study.relabel(CORRECTION).effects["p_after"].to_numpy()),
        torch.tensor(study.detector("probe").score(ROWS[:4], progress=False)["p_right"].to_numpy()),
    ]


@pytest.fixture(scope="module")
def expected(model_of):
    return readings(al.run(model_of(), ROWS, **OPTIONS))


@pytest.mark.parametrize("successor", ["nothing", "model", "settings", "rows", "labels"])
def test_a_study_whose_folder_was_renamed(model_of, folder_of, tmp_path, expected, successor):
    folder = tmp_path / "demo"
    study = al.run(model_of(), ROWS, out=folder, **OPTIONS)
    folder.rename(tmp_path / "kept")
    if successor == "model":
        al.run(folder_of(seed=1), ROWS, out=folder, **OPTIONS)
    elif successor == "settings":
        al.run(model_of(), ROWS, out=folder, site="mlp_out", **OPTIONS)
    elif successor == "rows":
        al.run(model_of(), ROWS[2:], out=folder, **OPTIONS)
    elif successor == "labels":
        al.load(tmp_path / "kept", model=model_of(), progress=False).relabel(CORRECTION, out=folder)
    before = files_in(tmp_path)

    for reading, expected_reading in zip(readings(study), expected, strict=True):
        torch.testing.assert_close(reading, expected_reading, atol=1e-3, rtol=0)
    writers = [study.report, study.sources, study.answer_only, study.patch, study.heads, study.detect]
    for write in (*writers, lambda: study.intervene(al.Knockout()), lambda: study.detector("p_true")):
        with pytest.raises(al.AnchorlensError, match=r"holds (another|this) run.*open it from its new place"):
            write()
    assert files_in(tmp_path) == before
    assert folder.exists() == (successor != "nothing")


@pytest.mark.parametrize(("owner", "step"), [(Engine, "run"), (publishing, "render_report")])
def test_a_folder_that_is_replaced_half_way_is_left_alone(
    model_of, folder_of, tmp_path, monkeypatch, owner, step
):
    study = al.run(model_of(), ROWS, out=tmp_path / "demo", **OPTIONS)
    al.run(folder_of(seed=1), ROWS, out=tmp_path / "other", **OPTIONS)
    others_files = sorted(files_in(tmp_path / "other").values())
    original = getattr(owner, step)

    def swap_folders_first(*arguments, **options):
        (tmp_path / "demo").rename(tmp_path / "kept")
        (tmp_path / "other").rename(tmp_path / "demo")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, step, swap_folders_first)
    with pytest.raises(al.AnchorlensError, match="now holds another run"):
        study.answer_only()
    assert sorted(files_in(tmp_path / "demo").values()) == others_files


def test_a_study_carries_on_when_its_folder_gains_a_set_or_is_made_again(model_of, tmp_path):
    folder = tmp_path / "demo"
    study = al.run(model_of(), {"A": ROWS}, out=folder, **OPTIONS)
    shutil.rmtree(folder)
    al.run(model_of(), {"A": ROWS, "B": ROWS[2:]}, out=folder, **OPTIONS)
    assert set(study.answer_only().table["dataset"]) == {"A", "B"}


def test_a_run_does_not_depend_on_the_folder_that_it_reused(model_of, folder_of, tmp_path, expected):
    al.run(model_of(), ROWS, out=tmp_path / "demo", **OPTIONS)
    study = al.run(model_of(), ROWS, reuse=tmp_path / "demo", **OPTIONS)
    shutil.rmtree(tmp_path / "demo")
    al.run(folder_of(seed=1), ROWS, out=tmp_path / "demo", **OPTIONS).answer_only()
    torch.testing.assert_close(study.activations(2, condition="answer_only"), expected[1], atol=1e-4, rtol=0)

"""The run folder: it reopens whole, refuses another run, and loses nothing to a fault."""

import json
import shutil

import pandas as pd
import pytest
import tiny

import anchorlens as al
from anchorlens.engine.engine import Engine
from anchorlens.engine.readouts import Attention
from anchorlens.store.folder import RunFolder

OPTIONS = {"grader": tiny.coin, "max_new_tokens": 3, "progress": False}
pytestmark = pytest.mark.usefixtures("quick_pictures", "small_shards")


@pytest.fixture
def run(model_of):
    return lambda out, **options: al.run(model_of(), {"Tiny": tiny.questions()}, out=out, **OPTIONS | options)


@pytest.fixture(scope="module")
def finished(saved_run):
    return saved_run({"Tiny": tiny.questions()}, small_shards=True, **OPTIONS)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "first")


@pytest.fixture
def calls(monkeypatch):
    """The engine's calls of generate and run, but for the attention views."""
    seen = []
    for name in ("generate", "run"):

        def counted(self, *args, name=name, method=getattr(Engine, name), **options):  # noqa: B008
            seen.extend([] if isinstance(args[1], Attention) else [name])
            return method(self, *args, **options)

        monkeypatch.setattr(Engine, name, counted)
    return seen


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found.examples, expected.examples, atol=1e-4)
    pd.testing.assert_frame_equal(found.effects, expected.effects, atol=5e-3)
    pd.testing.assert_frame_equal(found.curves, expected.curves, atol=5e-3)


def test_the_folder_follows_the_contract_and_needs_no_cache(run, tmp_path):
    study = run(tmp_path)
    shutil.rmtree(tmp_path / "cache")
    assert_same(al.load(tmp_path), study)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 1
    assert {"revision", "model_class", "weight_processing"} <= record["model"].keys()
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "curves.csv"), study.curves, check_dtype=False)


def test_another_set_joins_the_folder(model_of, folder):
    first = al.load(folder)
    both = al.run(model_of(), {"=1+1": tiny.answered()}, out=folder, **OPTIONS)
    assert both.overview["dataset"].tolist() == ["Tiny", "=1+1"]
    pd.testing.assert_frame_equal(both.effects.query("dataset == 'Tiny'"), first.effects)
    assert_same(al.load(folder), both)
    assert "\n'=1+1," in (folder / "curves.csv").read_text()


def test_another_run_is_refused_and_nothing_changes(run, model_of, folder_of, folder):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def coin(question, *_):
        return not tiny.coin(question)

    coin.__qualname__ = "coin"
    for attempt, message in [
        (lambda: run(folder, penalty=1), "penalty is 0.01 there and 1.0 here"),
        (lambda: al.run(model_of(), {"Tiny": tiny.questions(50)}, out=folder, **OPTIONS), "other rows"),
        (
            lambda: al.run(folder_of(seed=1), {"Tiny": tiny.questions()}, out=folder, **OPTIONS),
            "weights differ",
        ),
        (lambda: run(folder, grader=coin), "other labels or spans"),
    ]:
        with pytest.raises(al.AnchorlensError, match=f"holds another run.*{message}"):
            attempt()
    assert all(path.read_bytes() == content for path, content in before.items())
    with pytest.raises(al.AnchorlensError, match="not the model that the run used"):
        al.load(folder, model=folder_of(seed=1)).answer_only()


def test_a_folder_of_other_files_or_a_newer_format_is_refused(run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(al.AnchorlensError, match="would overwrite"):
        run(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(al.AnchorlensError, match="newer anchorlens"):
        al.load(tmp_path)


def test_another_penalty_needs_no_pass_and_another_probe_seed_only_those_of_its_new_donors(
    run, folder, tmp_path, calls
):
    first = al.load(folder)
    run(None, reuse=folder, penalty=1)
    second = run(tmp_path / "b", reuse=folder, penalty=1, probe_seed=1, sources=False)
    assert calls == []
    assert list(run(None, reuse=folder, probe_seed=1).record["routes"]) == ["sources"]
    assert first.examples["token_ids"].equals(second.examples["token_ids"])
    assert not first.examples["fold"].equals(second.examples["fold"])


def test_two_runs_cannot_write_one_folder(run, tmp_path):
    with (
        RunFolder(tmp_path).locked(),
        pytest.raises(al.AnchorlensError, match=r"Another run is writing.*delete .*\.lock"),
    ):
        run(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
def test_a_damaged_shard_is_computed_again(run, folder, tmp_path, calls, damage):
    expected = al.load(folder)
    shard = min((folder / "cache").glob("activations-*"))
    shard.write_bytes(damage(shard.read_bytes()))
    assert_same(run(tmp_path / "b", reuse=folder), expected)
    assert calls == ["run"]


def test_a_subset_of_the_reused_rows_needs_no_pass_and_a_superset_only_the_new_ones(
    run, finished, tmp_path, calls
):
    whole = run(tmp_path / "a", limit=50).examples.set_index("id")
    expected = run(None, limit=35, sources=False)
    calls.clear()
    found = run(tmp_path / "b", reuse=tmp_path / "a", limit=35, sources=False)
    assert calls == []
    assert_same(found, expected)
    assert found.examples["token_ids"].tolist() == whole.loc[found.examples["id"], "token_ids"].tolist()
    larger = run(None, reuse=tmp_path / "a")
    assert larger.record["routes"]["answers"][0]["sequences"] == 10
    assert_same(larger, al.load(finished))

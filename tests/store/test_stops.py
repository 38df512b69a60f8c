"""A save is all or nothing, and work carries on after Ctrl-C, kill -9 or a full disk."""

import errno
import os
import random
import shutil
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import pandas as pd
import pytest
import tiny
from golden.studies import tables_of

import anchorlens as al
from anchorlens.detectors.methods import reweighting
from anchorlens.engine.engine import Engine

pytestmark = pytest.mark.usefixtures("quick_pictures", "small_shards")
DATA = {"Tiny": tiny.questions(40)}
OPTIONS = {"grader": tiny.coin, "max_new_tokens": 2, "folds": 3, "progress": False}


@pytest.fixture
def run(model_of):
    return lambda out: al.run(model_of(), DATA, out=out, **OPTIONS)


@pytest.fixture(scope="module")
def finished(saved_run):
    return saved_run(DATA, small_shards=True, sources=False, **OPTIONS)


@pytest.fixture
def open_copy(finished, model_of):
    """`open_copy(folder)` copies the finished run there, and opens it."""
    return lambda folder: al.load(shutil.copytree(finished, folder), model=model_of(), progress=False)


@contextmanager
def at_each_write(action):
    """Calls `action` when a file's bytes are written, and before each rename."""
    with pytest.MonkeyPatch.context() as patches:
        for owner, name in ((os, "fsync"), (Path, "replace"), (Path, "rename")):

            def noted(*given, real=getattr(owner, name)):  # noqa: B008
                action()
                return real(*given)

            patches.setattr(owner, name, noted)
        yield


def killed_at_each_write(folder, work):
    """What kill -9 would leave at each write: the folder as it is then, with the newest unsaved file cut short."""
    copies, draw, seen = [], random.Random(0), []

    def copy():
        if (files := sorted(folder.rglob("*"))) in seen:
            return
        seen.append(files)
        copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))
        unsaved = [*copies[-1].rglob(".partial-*"), *copies[-1].glob(".saving/**/*.*")]
        if newest := max(unsaved, key=os.path.getmtime, default=None):
            os.truncate(newest, draw.randrange(newest.stat().st_size))

    with at_each_write(copy):
        work(folder)
    return copies


def one_of_each_stage(copies):
    """Copies are at one stage if they differ only in how many files of a save are written, or moved."""

    def stage(folder):
        shards = list(folder.glob("cache/[!.]*"))
        return len(shards), [path.name for path in folder.glob(".sav*")]

    stages = [list(group) for _, group in groupby(copies, stage)]
    return [folders[len(folders) // 2] for folders in stages]


def same(found, expected):
    found, expected = tables_of(found), tables_of(expected)
    return found.keys() == expected.keys() and all(found[name].equals(expected[name]) for name in expected)


def assert_clean(folder, expected):
    """`load` would rebuild a summary in silence but for its warning."""
    found = al.load(folder)
    tables = tables_of(found)
    assert found.warnings == expected.warnings
    for name, table in tables_of(expected).items():
        if not tables[name].equals(table):  # much quicker, where it is true
            pd.testing.assert_frame_equal(tables[name], table, atol=1e-3, obj=f"{folder.name}: {name}")
    assert {path.name for path in folder.rglob(".*")} <= {".lock"}
    assert (folder / "report.html").exists()


@pytest.mark.full
def test_a_run_killed_at_each_write_gives_the_same_tables(run, tmp_path):
    copies = killed_at_each_write(tmp_path / "run", run)
    expected, opened = al.load(tmp_path / "run"), 0
    assert len(copies) > 40
    for folder in copies:
        try:
            assert same(al.load(folder), expected)
            opened += 1
        except al.AnchorlensError as error:
            assert "has not finished" in str(error) or "no run.json" in str(error)
    for folder in one_of_each_stage(copies):
        run(folder)
        assert_clean(folder, expected)
    assert 0 < opened < len(copies)


def test_an_experiment_killed_at_each_write_is_whole_or_absent(open_copy, model_of, tmp_path):
    def experiment(folder):
        al.load(folder, model=model_of(), progress=False).answer_only()

    open_copy(tmp_path / "run").answer_only(limit=20)
    before = al.load(tmp_path / "run")
    copies = killed_at_each_write(tmp_path / "run", experiment)
    after, states = al.load(tmp_path / "run"), []
    for folder in copies:
        found = al.load(folder)
        states.append(same(found, after))
        assert states[-1] or same(found, before)
    for folder in one_of_each_stage(copies):
        experiment(folder)
        assert_clean(folder, after)
    assert states == sorted(states) and set(states) == {False, True}


@pytest.mark.full
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_ctrl_c_or_a_full_disk_leaves_whole_files_for_other_readers(finished, model_of, tmp_path, fault):
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.glob("*.*") if path.suffix != ".json"}

    def attempt(stop):
        folder, writes = shutil.copytree(finished, tmp_path / str(stop)), []

        def count():
            writes.append(0)
            if len(writes) == stop:
                raise fault

        with at_each_write(count):
            al.load(folder, model=model_of(), progress=False).answer_only()
        return len(writes)

    whole, states = attempt(None), []
    for stop in (1, whole // 3, whole - 3):
        with pytest.raises((KeyboardInterrupt, al.AnchorlensError), match=r"^$|free some space"):
            attempt(stop)
        states.append([files(finished), files(tmp_path / "None")].index(files(tmp_path / str(stop))))
    assert (states[0], states[-1]) == (0, 1)


WORK = {
    "run": lambda study: None,
    "patch": lambda study: study.patch(span=["question", "answer"], source="zero"),
    "heads": lambda study: study.heads(limit=12, top=2),
    "token_patch": lambda study: study.token_patch(),
    "answer_only": lambda study: study.answer_only(),
    "saliency": lambda study: study.saliency(),
    "idk": lambda study: study.idk(),
    "p_true": lambda study: study.detect("p_true"),
    "reweighting": lambda study: study.detect("reweighting"),
}


@pytest.mark.parametrize(
    "name",
    [name if name in ("run", "patch") else pytest.param(name, marks=pytest.mark.full) for name in WORK],
)
def test_work_that_is_stopped_repeats_one_call_of_the_engine_at_most(
    run, open_copy, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(reweighting, "STEPS", 2)
    calls, stop = [], None
    for method in ("run", "generate", "score"):

        def counted(*given, real=getattr(Engine, method), **options):  # noqa: B008
            calls.append(0)
            if len(calls) == stop:
                raise KeyboardInterrupt
            return real(*given, **options)

        monkeypatch.setattr(Engine, method, counted)

    def work(folder):
        return run(folder) if name == "run" else WORK[name](studies[folder.name])

    studies = {one: open_copy(tmp_path / one) for one in "ab" if name != "run"}
    calls.clear()
    work(tmp_path / "a")
    whole = len(calls)
    stop = whole // 2 + 1
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        work(tmp_path / "b")
    work(tmp_path / "b")
    assert len(calls) == whole + 1
    assert_clean(tmp_path / "b", al.load(tmp_path / "a"))


def test_a_report_that_lags_behind_a_stopped_experiment_says_so(run, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("anchorlens.report.publishing.render_report", lambda *_, **__: "<header>")
    study = run(tmp_path)
    monkeypatch.setattr(Engine, "score", stop)
    with pytest.raises(KeyboardInterrupt):
        study.detect("p_true")
    assert "Out of date" in (tmp_path / "report.html").read_text()
    assert "Out of date" not in al.load(tmp_path).report().read_text()

"""The run folder: it reopens whole, refuses another run, and loses nothing to a fault."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny

import anchorlens as al
from anchorlens.engine.engine import Engine
from anchorlens.engine.readouts import Attention
from anchorlens.pipeline import runner
from anchorlens.store.folder import RunFolder

OPTIONS = {"grader": tiny.coin, "max_new_tokens": 3, "progress": False}
pytestmark = pytest.mark.usefixtures("quick_pictures")


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(runner, "SHARD_SIZE", 20)


@pytest.fixture
def run(model_of):
    return lambda out, **options: al.run(model_of(), {"Tiny": tiny.questions()}, out=out, **OPTIONS | options)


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


def test_another_set_joins_the_folder(run, model_of, tmp_path):
    first = run(tmp_path)
    both = al.run(model_of(), {"=1+1": tiny.answered()}, out=tmp_path, **OPTIONS)
    assert both.overview["dataset"].tolist() == ["Tiny", "=1+1"]
    pd.testing.assert_frame_equal(both.effects.query("dataset == 'Tiny'"), first.effects)
    assert_same(al.load(tmp_path), both)
    assert "\n'=1+1," in (tmp_path / "curves.csv").read_text()


def test_another_run_is_refused_and_nothing_changes(run, model_of, folder_of, tmp_path):
    run(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def coin(question, *_):
        return not tiny.coin(question)

    coin.__qualname__ = "coin"
    for attempt, message in [
        (lambda: run(tmp_path, penalty=1), "penalty is 0.01 there and 1.0 here"),
        (lambda: al.run(model_of(), {"Tiny": tiny.questions(50)}, out=tmp_path, **OPTIONS), "other rows"),
        (
            lambda: al.run(folder_of(seed=1), {"Tiny": tiny.questions()}, out=tmp_path, **OPTIONS),
            "weights differ",
        ),
        (lambda: run(tmp_path, grader=coin), "other labels or spans"),
    ]:
        with pytest.raises(al.AnchorlensError, match=f"holds another run.*{message}"):
            attempt()
    assert all(path.read_bytes() == content for path, content in before.items())
    with pytest.raises(al.AnchorlensError, match="not the model that the run used"):
        al.load(tmp_path, model=folder_of(seed=1)).answer_only()


def test_a_folder_of_other_files_or_a_newer_format_is_refused(run, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(al.AnchorlensError, match="would overwrite"):
        run(tmp_path)
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(al.AnchorlensError, match="newer anchorlens"):
        al.load(tmp_path)


def test_another_penalty_and_probe_seed_need_no_pass(run, tmp_path, calls):
    first = run(tmp_path / "a")
    calls.clear()
    second = run(tmp_path / "b", reuse=tmp_path / "a", penalty=1, probe_seed=1)
    assert calls == []
    assert first.examples["token_ids"].equals(second.examples["token_ids"])
    assert not first.examples["fold"].equals(second.examples["fold"])


def test_two_runs_cannot_write_one_folder(run, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(al.AnchorlensError, match="Another run is writing"):
        run(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]]
)
def test_a_damaged_shard_is_computed_again(run, tmp_path, calls, damage):
    expected = run(tmp_path / "a")
    shard = min((tmp_path / "a" / "cache").glob("activations-*"))
    shard.write_bytes(damage(shard.read_bytes()))
    calls.clear()
    assert_same(run(tmp_path / "b", reuse=tmp_path / "a"), expected)
    assert calls == ["run"]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("at_write", [1, 7, 15, 26, 27, 30])
def test_a_run_carries_on_after_a_fault_at_any_stage(run, tmp_path, monkeypatch, calls, fault, at_write):
    expected, writes = run(None), []
    whole_run = len(calls)
    calls.clear()

    def failing(descriptor):
        writes.append(descriptor)
        if len(writes) == at_write:
            raise fault

    monkeypatch.setattr(os, "fsync", failing)
    with pytest.raises((KeyboardInterrupt, al.AnchorlensError), match=r"^$|free some space"):
        run(tmp_path)
    assert_same(run(tmp_path), expected)
    assert len(calls) <= whole_run + 1
    assert (tmp_path / "report.html").exists()
    assert not list(tmp_path.rglob(".partial-*"))


SCRIPT = """
import os, signal, sys
from anchorlens.cli import main
from anchorlens.pipeline import runner

runner.SHARD_SIZE, writes = 20, []

def fsync(descriptor):
    writes.append(os.environ.get("RANK"))
    os.write(1, f"write by rank {writes[-1]}\\n".encode())  # in one piece: the ranks share the pipe
    if len(writes) == int(os.environ.get("KILL_AT", 0)):
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync = fsync
main()
"""


@pytest.fixture
def command(tmp_path, folder_of):
    """A script that runs the command line on small shards, its arguments, and the same run in this process."""
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "rows.json").write_text(
        json.dumps([row | {"correct": tiny.coin(row["question"])} for row in tiny.questions()])
    )
    given = {"model": folder_of(), "data": str(tmp_path / "rows.json"), "device": "cpu", "max_new_tokens": 3}
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in (given | {"out": tmp_path / "run"}).items()
    ]
    return [str(tmp_path / "script.py"), "run", *flags], lambda out: al.run(**given, out=out, progress=False)


@pytest.mark.slow
def test_a_killed_run_carries_on_with_two_ranks(command, tmp_path):
    arguments, run_here = command
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    killed = subprocess.run(
        [sys.executable, *arguments], env=environment | {"KILL_AT": "4"}, capture_output=True
    )
    assert killed.returncode == -9
    with pytest.raises(al.AnchorlensError, match="has not finished"):
        al.load(tmp_path / "run")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    done = subprocess.run(
        [*torchrun, *arguments], env=environment, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("write by rank 1") == 4  # one shard's answers and three passes
    assert done.stdout.count("Probe AUC") == 1
    assert_same(al.load(tmp_path / "run"), run_here(None))
    assert not list((tmp_path / "run").rglob(".partial-*"))

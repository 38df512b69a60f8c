"""Two ranks under torchrun against one process: sharing the work, splitting the model, and failing together."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import tiny
import torch
from conftest import use_placeholder_pictures, use_small_shards
from torch.distributed import DistNetworkError, HashStore

import anchorlens as al
from anchorlens.core import ranks
from anchorlens.data import load_sets
from anchorlens.models.tensor_parallel import check_splits
from anchorlens.pipeline.estimate import estimate
from anchorlens.pipeline.ranks import Ranks

SCRIPT = Path(__file__).with_name("on_two_ranks.py")
CASES = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def kill_a_run(folder):
    """At its fifth write. A fork saves importing everything again."""
    child = os.fork()
    if child == 0:
        try:
            writes = count(1)
            os.fsync = lambda _: next(writes) == 5 and os.kill(os.getpid(), signal.SIGKILL)
            CASES.command(*CASES.run_flags(folder, "run"))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
    with pytest.raises(al.AnchorlensError, match="has not finished"):
        al.load(folder / "run")


def launch(folder):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run(
        [sys.executable, SCRIPT, folder], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done


class Outcome:
    """What the ranks saw, beside the same run in one process."""

    def __init__(self, folder, printed, alone):
        self.folder = folder
        self.printed = printed
        self.alone = alone
        self._seen = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in (0, 1)]

    def errors(self, case):
        return [seen[case]["error"] for seen in self._seen]

    def shards(self, case):
        assert self.errors(case) == [None, None]
        return [seen[case]["shards"] for seen in self._seen]

    def check_shared(self, case):
        first, second = self.shards(case)
        assert first
        assert second
        assert len({*first, *second}) == len(first) + len(second)

    def check_tables(self, case, expected, atol):
        for rank in (0, 1):
            table = pd.read_parquet(self.folder / f"{case}-{rank}.parquet")
            pd.testing.assert_frame_equal(table, expected, atol=atol, check_dtype=False)


def check_a_killed_run_carries_on(outcome):
    outcome.check_shared("resumed")
    assert len(outcome.shards("resumed")[1]) == 6  # one shard's answers and three passes, and two of sources
    assert outcome.printed.stdout.count("Does the probe work?") == 1
    shared = al.load(outcome.folder / "run")
    alone = outcome.alone
    pd.testing.assert_frame_equal(shared.examples, alone.examples, atol=1e-4)
    pd.testing.assert_frame_equal(shared.effects[: len(alone.effects)], alone.effects, atol=5e-3)
    pd.testing.assert_frame_equal(
        shared.curves.merge(alone.curves[["condition"]].drop_duplicates()), alone.curves, atol=5e-3
    )
    pd.testing.assert_frame_equal(shared.tables["source_scores"], alone.tables["source_scores"], atol=1e-3)
    assert not list((outcome.folder / "run").rglob(".partial-*"))


def check_analyses_are_shared(outcome):
    for name, analysis in CASES.SHARED.items():
        outcome.check_shared(name)
        outcome.check_tables(name, analysis(outcome.alone).table, atol=1e-6)
    saved = al.load(outcome.folder / "run")
    for table in ("idk", "patches"):
        pd.testing.assert_frame_equal(saved.tables[table], outcome.alone.tables[table], check_dtype=False)
    assert saved.record["routes"]["function"] == outcome.alone.record["routes"]["function"]
    outcome.check_shared("command")
    assert outcome.printed.stdout.count("answer_only.png") == 1


def check_no_rank_waits_for_one_that_makes_no_call(outcome):
    assert [bool(shards) for shards in outcome.shards("rank 0 alone")] == [True, False]
    assert outcome.shards("rank 1 late") == [[], []]
    outcome.check_tables("late", outcome.alone.knockout(limit=4).table, atol=1e-6)
    outcome.check_shared("different calls")
    assert {"by 0", "by 1"} <= set(al.load(outcome.folder / "run").effects["condition"])


def check_ranks_fail_together(outcome):
    assert outcome.errors("failure") == [
        "RankError: Rank 1 stopped: KeyError: 'a slip'",
        "KeyError: 'a slip'",
    ]
    messages = {
        "other functions": "other activations on another rank",
        "other functions in generation": "other activations on another rank",
        "other dtypes": "differ in their dtype",
        "other folders": "Rank 1 does not see",
        "other prompts": "differ in the tokens or hooks of a pass",
        "no memory": "Set batch_tokens below 1,024",
        "part of an activation": "only a part of blocks.0.attn.q_norm",
    }
    for case, message in messages.items():
        assert all(message in str(error) for error in outcome.errors(case)), outcome.errors(case)
    assert not any((outcome.folder / name).exists() for name in ("dtypes", "own-0", "own-1"))
    assert not {"failure", "other functions"} & set(al.load(outcome.folder / "run").effects["condition"])
    assert outcome.errors("failing command") == [None, None]
    assert outcome.printed.stderr.count("Error: ") == 1
    assert "every rank must make each call" in outcome.errors("one rank of a split model")[0]


def check_a_split_model_gives_the_same_numbers(outcome):
    assert [bool(shards) for shards in outcome.shards("split run")] == [True, False]
    split = al.load(outcome.folder / "split")
    whole = al.load(outcome.folder / "run")
    pd.testing.assert_frame_equal(split.examples, whole.examples, atol=1e-4)
    of_run = "condition in ['knockout', 'random']"
    pd.testing.assert_frame_equal(split.effects.query(of_run), whole.effects.query(of_run), atol=5e-3)
    for key in ("weights", "all_weights", "n_heads"):
        assert split.record["model"][key] == whole.record["model"][key]
    [view, *_] = split._state.results.attention
    [expected, *_] = whole._state.results.attention
    assert view.heads == expected.heads
    assert view.knocked_out[-1][-1] == pytest.approx(expected.knocked_out[-1][-1], abs=2e-3)
    for name, analysis in CASES.SPLIT.items():
        assert outcome.errors(f"split {name}") == [None, None]
        atol = 5e-3 if name in ("one_head", "first_ranks") else 1e-5  # ΔP is in points
        outcome.check_tables(f"split {name}", analysis(outcome.alone).table, atol)
    assert outcome.errors("split on a whole run") == [None, None]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_two_ranks_against_one_process(tmp_path, folder_of, monkeypatch):
    """One test, since each worker of pytest would start a fixture's torchrun again."""
    use_small_shards(monkeypatch)
    use_placeholder_pictures(monkeypatch)
    shutil.copytree(folder_of("qwen3"), tmp_path / "model")
    rows = [row | {"correct": tiny.coin(row["question"])} for row in tiny.questions()]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    alone = al.run(tmp_path / "model", tmp_path / "rows.json", progress=False, **CASES.RUN)
    kill_a_run(tmp_path)
    outcome = Outcome(tmp_path, launch(tmp_path), alone)
    check_a_killed_run_carries_on(outcome)
    check_analyses_are_shared(outcome)
    check_no_rank_waits_for_one_that_makes_no_call(outcome)
    check_ranks_fail_together(outcome)
    check_a_split_model_gives_the_same_numbers(outcome)


@pytest.mark.parametrize(
    ("options", "n_ranks", "message"),
    [
        ({"tensor_parallel": 2}, 1, "this process is alone. Start it with torchrun --nproc-per-node 2"),
        ({"tensor_parallel": 2}, 3, "start a multiple of 2, and not 3"),
        ({"tensor_parallel": 0}, 1, "tensor_parallel must be"),
        ({"tensor_parallel": "2"}, 1, "tensor_parallel must be"),
        ({"tensor_parallel": 2, "device_map": "auto"}, 2, "two ways to split a model"),
    ],
)
def test_a_bad_split_is_refused_before_any_rank_waits(monkeypatch, tmp_path, options, n_ranks, message):
    monkeypatch.setenv("WORLD_SIZE", str(n_ranks))
    with pytest.raises(al.AnchorlensError, match=message):
        al.run("no such model", tiny.answered(4), out=tmp_path / "run", **options)


def test_a_model_that_is_already_loaded_cannot_be_split(model):
    with pytest.raises(al.AnchorlensError, match="tensor_parallel can be set only for a model given by name"):
        al.run(model, tiny.answered(4), tensor_parallel=2)


@pytest.mark.parametrize(
    ("family", "changes", "size", "reason"),
    [
        ("gpt2", {}, 2, "no plan"),
        ("pythia", {}, 2, "fused projections"),
        ("phi3", {}, 2, "fused projections"),
        ("llama3", {}, 3, "its 4 attention heads do not divide by 3"),
        ("llama3", {}, 4, "its 2 key-value heads do not divide by 4"),
        ("llama3", {"quantization_config": {"quant_method": "bitsandbytes"}}, 2, "quantised"),
    ],
)
def test_the_configuration_tells_why_a_model_cannot_be_split(family, changes, size, reason):
    with pytest.raises(
        al.AnchorlensError, match=f"tiny cannot be split with tensor_parallel={size}: .*{reason}"
    ):
        check_splits("tiny", tiny.config(family, **changes), size)


def test_a_dry_run_gives_one_ranks_share(folder_of):
    sets = load_sets(tiny.answered(4))
    whole = estimate(folder_of(), sets, al.Settings())
    split = estimate(folder_of(), sets, al.Settings(), tensor_parallel=2)
    halved = [item for item in whole if split[item] == whole[item] // 2]
    assert halved == ["Device memory: weights", "Device memory: keys and values"]


@pytest.mark.parametrize("n_ranks", ["4", ""])
def test_a_rank_reports_the_rows_that_it_skips_in_work_of_its_own(monkeypatch, capsys, n_ranks):
    monkeypatch.setenv("WORLD_SIZE", n_ranks)
    monkeypatch.setenv("RANK", "1")
    al.label([*tiny.answered(1), tiny.questions(2)[1] | {"response": ""}], reader="rules")
    assert "1 of 2 rows" in capsys.readouterr().err


def test_a_rank_knows_its_number_where_only_torch_does(monkeypatch):
    """As under mpirun, or in a script that starts torch.distributed itself."""

    def join(device):
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("anchorlens.pipeline.ranks.join_ranks", join)
    assert Ranks("cpu").index == 1


def test_a_rank_that_dies_without_a_word_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(ranks, "_DEAD_AFTER_SECONDS", 0.05)
    with pytest.raises(al.AnchorlensError, match="Rank 1 has ended or stopped responding"):
        ranks.Board(HashStore(), "job").wait_for("its shard", writer=1)


def test_a_rank_with_work_of_its_own_outlives_the_store():
    def lost(*_):
        raise DistNetworkError("Connection reset by peer")

    notes = ranks.Board(SimpleNamespace(add=lost, compare_set=lost, delete_key=lost), "job")
    assert notes.post_first("a shard", 0) == 0
    assert notes.post_first("a shard", 1) == 0

"""What test_ranks.py runs under torchrun. Starting that is slow, so one script has all the cases.

Each rank leaves what it saw in a file. `python on_two_ranks.py FOLDER` expects the tiny model in FOLDER/model.
"""

import atexit
import json
import os
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import anchorlens as al
from anchorlens import hooks
from anchorlens.cli import main
from anchorlens.store.cache import FolderCache

RANK = int(os.environ.get("RANK", "0"))
RUN = {"device": "cpu", "max_new_tokens": 3}


def edit_one_head(batch):
    """Head 2 is the first that rank 1 of a split model holds."""

    def halve(z, hook):
        z[:, -1, 2] *= 0.5

    return [*hooks.knockout(batch.positions("subject"), layers=1, heads=[3]), ("blocks.0.attn.hook_z", halve)]


def add_ranks_number(batch):
    return [("blocks.0.hook_resid_post", lambda residual, hook: residual + RANK)]


def run_out_of_memory(batch):
    raise torch.OutOfMemoryError


SHARED = {
    "idk": lambda study: study.idk(),
    "function": lambda study: study.intervene(edit_one_head, name="function"),
    "patch": lambda study: study.patch(span=["subject", "answer"], limit=8),
    "generate": lambda study: study.generate(al.Steer(strength=3), samples=2),
}
SPLIT = {
    "one_head": lambda study: study.intervene(edit_one_head, name="one_head", limit=4),
    "generate": lambda study: study.generate(al.Knockout("subject", heads=[(0, 2), (1, 1)]), limit=4),
    "generate_by_layer": lambda study: study.generate(al.Knockout("subject", layers=1), samples=2, limit=4),
    "heads": lambda study: study.heads(readout="answer", top=2, limit=2),
    "saliency": lambda study: study.saliency(limit=2),
    "first_ranks": lambda study: study.intervene(add_ranks_number, name="first_ranks", limit=4),
}


def run_flags(folder, out):
    given = RUN | {"model": folder / "model", "data": folder / "rows.json", "out": folder / out}
    return ["run", *(f"--{name.replace('_', '-')}={value}" for name, value in given.items())]


def command(*arguments):
    """Its exit status."""
    with patch.object(sys, "argv", ["anchorlens", *map(str, arguments)]), pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


class Cases:
    def __init__(self, folder):
        self.folder = folder
        self.seen = {}
        self.study = None

    @contextmanager
    def case(self, name, *, meet=True):
        """Notes the shards that this rank writes, and any error.

        Tiny shards take no time. So with `meet`, a rank holds its first one until the other has one too.
        """
        written = Counter()
        write = FolderCache._write

        def counted(cache, shard, *content):
            if meet and not written:
                (self.folder / f"{name}-{RANK}.started").touch()
                deadline = time.monotonic() + 60
                while (
                    not (self.folder / f"{name}-{1 - RANK}.started").exists() and time.monotonic() < deadline
                ):
                    time.sleep(0.01)
            written[shard] += 1
            write(cache, shard, *content)

        error = None
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        try:
            with patch.object(FolderCache, "_write", counted):
                yield
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        self.seen[name] = {"shards": list(written.elements()), "error": error}

    def keep(self, name, table):
        table.to_parquet(self.folder / f"{name}-{RANK}.parquet")

    def sharing(self):
        with self.case("resumed"):
            assert command(*run_flags(self.folder, "run")) == 0
        self.study = al.load(self.folder / "run", device="cpu", progress=False)
        for name, analysis in SHARED.items():
            with self.case(name):
                self.keep(name, analysis(self.study).table)
        with self.case("command"):
            assert command("answer-only", self.folder / "run", "--device=cpu") == 0

    def one_rank(self):
        with self.case("rank 0 alone", meet=False):
            if RANK == 0:
                self.keep("late", self.study.knockout(limit=4).table)
        with self.case("rank 1 late", meet=False):
            if RANK == 1:
                self.keep("late", self.study.knockout(limit=4).table)
        with self.case("different calls", meet=False):
            self.study.intervene(al.Knockout("subject", layers=RANK), name=f"by {RANK}", limit=4)

    def failing(self):
        def fail_on_rank_1(batch):
            (self.folder / f"failure-{RANK}.started").touch()
            if RANK == 1:
                raise KeyError("a slip")
            return edit_one_head(batch)

        with self.case("failure"):
            self.study.intervene(fail_on_rank_1, name="failure")
        with self.case("other functions"):
            self.study.intervene(add_ranks_number, name="other functions")
        with self.case("other functions in generation", meet=False):
            self.study.generate(add_ranks_number, limit=2)
        with self.case("other dtypes", meet=False):
            out = self.folder / "dtypes"
            al.run(
                self.folder / "model",
                self.folder / "rows.json",
                out=out,
                dtype=["float32", "bfloat16"][RANK],
                **RUN,
            )
        with self.case("other folders", meet=False):
            al.run(self.folder / "model", self.folder / "rows.json", out=self.folder / f"own-{RANK}", **RUN)
        with self.case("failing command", meet=False):
            assert command("patch", self.folder / "run", "--read-layer=99") == 2

    def splitting(self):
        with self.case("split run", meet=False):
            out = self.folder / "split"
            options = RUN | {"tensor_parallel": 2, "sources": False, "progress": False}
            self.study = al.run(self.folder / "model", self.folder / "rows.json", out=out, **options)
        for name, analysis in SPLIT.items():
            with self.case(f"split {name}", meet=False):
                self.keep(f"split {name}", analysis(self.study).table)
        with self.case("split on a whole run", meet=False):
            al.load(self.folder / "run", device="cpu", tensor_parallel=2).trace(question="Why?", answer="No")
        with self.case("other prompts", meet=False):
            self.study.trace(question=["Where is Lima?", "Where is Oslo?"][RANK], answer="Peru")
        with self.case("part of an activation", meet=False):
            self.study.intervene(
                lambda batch: [("blocks.0.attn.q_norm.hook_out", lambda queries, hook: None)]
            )
        with self.case("no memory", meet=False):
            self.study.intervene(run_out_of_memory)
        with self.case("one rank of a split model", meet=False):
            if RANK == 0:
                self.study.trace(question="Where is Lima?", answer="Peru")


def be_a_rank(folder):
    cases = Cases(folder)
    cases.sharing()
    cases.one_rank()
    cases.failing()
    cases.splitting()
    (folder / f"seen-{RANK}.json").write_text(json.dumps(cases.seen))
    atexit._run_exitfuncs()  # a forked process would skip them


def start_ranks(folder):
    """torchrun forks them from this process, so the libraries are imported once and not three times."""
    import transformer_lens.model_bridge  # noqa: F401
    from torch.distributed import run as torchrun

    sys.path.insert(0, str(Path(__file__).parents[1]))
    import conftest

    patches = pytest.MonkeyPatch()
    conftest.use_small_shards(patches)
    conftest.use_placeholder_pictures(patches)
    flags = ["--nproc-per-node=2", "--start-method=fork", "--run-path"]
    flags += ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    torchrun.main([*flags, __file__, folder])


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        be_a_rank(Path(sys.argv[1]))
    else:
        start_ranks(sys.argv[1])

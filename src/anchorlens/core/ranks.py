"""The processes that torchrun or `accelerate launch` started, and how they hear from each other.

They leave notes in torch.distributed's key-value store. Unlike a collective, a note needs no other rank to be there,
and a rank that waits for one can see that its writer has failed or died.
"""

import atexit
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from anchorlens.core.errors import AnchorlensError, RankError, option_name

Value = TypeVar("Value")

_HEARTBEAT_SECONDS = 0.5
_DEAD_AFTER_SECONDS = 300
_ENDED_AFTER_SECONDS = 3  # a rank's child process has its number too, and may be the one that has ended
_LONGEST_SLEEP_SECONDS = 0.1
_PARTNER_MINUTES = 30  # ranks may differ by this much in reading a large model


def rank() -> int:
    if world_size() == 1:
        return 0
    # A script may have started torch.distributed itself, and not set RANK.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank()
    return int(os.environ.get("RANK") or 0)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or 0)


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1)


class _Outliving:
    """A store that goes on in memory once its host has ended, so that a rank with work of its own can finish it."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Callable[..., Any]:
        from torch.distributed import DistError, HashStore

        def call(*arguments: Any) -> Any:
            try:
                return getattr(self._store, name)(*arguments)
            except DistError:
                self._store = HashStore()
                return getattr(self._store, name)(*arguments)

        return call


class Board:
    """One rank's view of the notes, which are JSON. `job` keeps them apart from those of an earlier start."""

    def __init__(self, store: Any, job: str) -> None:
        self.job = job
        self.rank = rank()
        self.call = "start"  # the current call's name, which is the same on all the ranks that make it
        self._store = _Outliving(store)
        self._n_gathers: Counter[str] = Counter()
        self._is_ending = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()
        atexit.register(self._end)

    def post(self, key: str, value: Any) -> None:
        self._store.set(f"{self.job}/{key}", json.dumps(value))

    def read(self, key: str) -> Any:
        """None if there is no such note."""
        # The only way to read that neither waits for a missing note nor makes one.
        note = self._store.compare_set(f"{self.job}/{key}", "absent", "absent")
        return None if note == b"absent" else json.loads(note)

    def remove(self, key: str) -> None:
        self._store.delete_key(f"{self.job}/{key}")

    def post_first(self, key: str, value: Value) -> Value:
        """Post the value unless another rank has been quicker, and return the one that stands."""
        return json.loads(self._store.compare_set(f"{self.job}/{key}", "", json.dumps(value)))

    def numbered(self, name: str) -> str:
        """The name, with how often this rank has asked for it. That tells a repeated call from the first."""
        return f"{name}/{self._store.add(f'{self.job}/{name}/count/{self.rank}', 1)}"

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """A call that other ranks may make too. An error in it is raised on each of them."""
        call = self.numbered(name)
        self._enter(call)
        try:
            yield
        except RankError as error:
            self.post_first(f"{call}/failure", str(error))
            raise
        except BaseException as error:
            cause = str(error) if isinstance(error, AnchorlensError) else f"{type(error).__name__}: {error}"
            first_failure = self.post_first(f"{call}/failure", f"Rank {self.rank} stopped: {cause}")
            if first_failure.endswith(cause) or not isinstance(error, Exception):
                raise
            raise RankError(first_failure) from error  # ours only follows from it
        finally:
            self._enter(f"{call}/after")

    def check(self) -> None:
        """Raise if the current call has failed on any rank."""
        if failure := self.read(f"{self.call}/failure"):
            raise RankError(failure)

    def wait_until(self, is_ready: Callable[[], bool], writer: int, seconds: float = float("inf")) -> None:
        """Wait for something that the rank `writer` does."""
        start = last_beat = time.monotonic()
        n_beats = None
        while not is_ready():
            self.check()
            now = time.monotonic()
            if (beats_now := self._store.add(f"beats/{writer}", 0)) != n_beats:
                n_beats = beats_now
                last_beat = now
            has_ended = self._store.check([f"ended/{writer}"])
            is_gone = now - last_beat > (_ENDED_AFTER_SECONDS if has_ended else _DEAD_AFTER_SECONDS)
            if (is_gone or now - start > seconds) and not is_ready():
                self.check()
                raise _NeverCame(
                    f"Rank {writer} has ended or stopped responding, and rank {self.rank} needs it."
                )
            time.sleep(min((now - start) / 10, _LONGEST_SLEEP_SECONDS))

    def wait_for(self, key: str, writer: int, seconds: float = float("inf")) -> Any:
        self.wait_until(lambda: self.read(key) is not None, writer, seconds)
        return self.read(key)

    def wait_until_gone(self, key: str, writer: int) -> None:
        """For a note that holds its writer's rank."""
        self.wait_until(lambda: self.read(key) != writer, writer)

    def gather(self, value: Value, ranks: Sequence[int], seconds: float = float("inf")) -> list[Value]:
        """Each of these ranks' values, once they have all come to this point."""
        group = f"{self.call}/gather {ranks[0]} to {ranks[-1]}"
        self._n_gathers[group] += 1
        number = self._n_gathers[group]
        self.post(f"{group}/{number}/{self.rank}", [value])
        values = [self.wait_for(f"{group}/{number}/{writer}", writer, seconds)[0] for writer in ranks]
        self.remove(f"{group}/{number - 1}/{self.rank}")  # all have read it by now
        return values

    def _enter(self, call: str) -> None:
        self.call = call
        self._n_gathers.clear()

    def _beat(self) -> None:
        while not self._is_ending.is_set():
            self._store.delete_key(f"ended/{self.rank}")
            self._store.add(f"beats/{self.rank}", 1)
            self._is_ending.wait(_HEARTBEAT_SECONDS)

    def _end(self) -> None:
        self._is_ending.set()
        self._heart.join()
        self._store.set(f"ended/{self.rank}", "yes")


class _NeverCame(RankError):
    """A rank that was waited for has ended, or is doing something else."""


_board: Board | None = None


def board() -> Board | None:
    """None for a process that is alone, or that has no way to reach the other ranks."""
    global _board
    if _board is None and world_size() > 1 and (store := _find_store()):
        job = [os.environ.get(f"TORCHELASTIC_{name}", "") for name in ("RUN_ID", "RESTART_COUNT")]
        _board = Board(store, "/".join(job))
    return _board


def _find_store() -> Any:
    import torch.distributed as distributed

    store: Any
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself keeps one
        address = os.environ["MASTER_ADDR"]
        try:
            store = distributed.TCPStore(
                address, int(os.environ["MASTER_PORT"]), timeout=timedelta(minutes=2)
            )
        except distributed.DistError:  # its node has finished
            store = distributed.HashStore()
    elif distributed.is_available() and distributed.is_initialized():
        store = distributed.distributed_c10d._get_default_store()
    else:
        return None
    return distributed.PrefixStore("anchorlens", store)


def is_first(name: str) -> bool:
    """True on just one of the ranks that ask with this name, and for a process that is alone."""
    notes = board()
    return notes is None or notes.post_first(notes.numbered(name), notes.rank) == notes.rank


@dataclass(frozen=True)
class ModelCopy:
    """The neighbouring ranks over which one copy of the model is split. They must all run the same passes."""

    size: int = 1

    def __post_init__(self) -> None:
        if self.size == 1:
            return
        option = f"{option_name('tensor_parallel', self.size)} splits the model over {self.size} ranks"
        if world_size() == 1:
            raise AnchorlensError(
                f"{option}, and this process is alone. Start it with torchrun --nproc-per-node {self.size}."
            )
        if world_size() % self.size:
            raise AnchorlensError(f"{option}, so start a multiple of {self.size}, and not {world_size()}.")

    @property
    def index(self) -> int:
        """Its place among the copies."""
        return rank() // self.size

    @property
    def ranks(self) -> range:
        return range(self.index * self.size, (self.index + 1) * self.size)

    @property
    def leads(self) -> bool:
        """Whether this is the copy's first rank, which writes and decides for it."""
        return rank() % self.size == 0

    def gather(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        notes = board()
        assert notes is not None
        try:
            return notes.gather(value, self.ranks, 60 * _PARTNER_MINUTES)
        except _NeverCame as error:
            raise RankError(
                f"{error} With tensor_parallel, every rank must make each call that may run the model."
            ) from None

    def decide(self, decision: Callable[[], Value]) -> Value:
        """What `decision` gives on the first rank, which alone calls it."""
        if self.size == 1:
            return decision()
        notes = board()
        assert notes is not None
        # The decision may wait for other copies, for longer than partners wait for each other.
        key = self.gather(f"decision {os.urandom(8).hex()}")[0]
        if self.leads:
            notes.post(key, [decision()])
        [value] = notes.wait_for(key, self.ranks[0])
        self.gather(None)
        notes.remove(key)
        return value

    def check_agree(self, value: Any, what: str) -> None:
        first, *others = self.gather(value)
        if any(other != first for other in others):
            raise RankError(
                f"Ranks {self.ranks[0]} to {self.ranks[-1]} hold one model, and differ in {what}. With "
                "tensor_parallel, they must make the same calls in the same order, with the same arguments."
            )


UNSPLIT = ModelCopy()

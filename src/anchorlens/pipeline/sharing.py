"""One call on a run folder, shared by whichever ranks make it.

Each of them runs the whole call, and computes the shards that it is the first to claim. It finds the others in the
cache. The first rank to come leads: it holds the folder's lock, and saves. Nobody waits for a rank that has not come,
so a script may make a call on one rank alone. A rank that comes late finds all the shards there.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anchorlens.core.ranks import UNSPLIT, Board, ModelCopy, board, world_size
from anchorlens.core.results import Results
from anchorlens.store.folder import RunFolder
from anchorlens.store.keys import digest

_PLACES = re.compile(r"0x[0-9a-f]+|cuda:\d+")  # in a repr, these differ from rank to rank


class _Taken(Exception):
    """Another rank is computing a shard that this one, which works ahead, would have to wait for."""


class Team:
    """The ranks in one call. A split model's ranks count as one, and their first speaks for them.

    `token` is a random text that is the same on all of them. `from_others` names the shards that others computed.
    """

    def __init__(self, notes: Board, copy: ModelCopy, folder: RunFolder) -> None:
        self._notes = notes
        self._copy = copy
        self._folder = folder
        self._following = f"{_key_of(folder)}/following"
        self._is_ahead = False
        self.from_others: set[str] = set()
        offer = (notes.rank, os.urandom(8).hex())
        self._leader, self.token = copy.decide(lambda: notes.post_first(f"{notes.call}/leader", offer))

    @property
    def leads(self) -> bool:
        return self._notes.rank == self._leader

    @property
    def follows(self) -> bool:
        """Whether this rank's copy of the model is not the leader's."""
        return self._leader not in self._copy.ranks

    def claim(self, shard: str) -> bool:
        """Whether the shard is ours to compute."""
        return self._copy.decide(lambda: self._owner(shard) == self._notes.rank)

    def finish(self, shard: str, report: dict[str, Any]) -> None:
        if self._copy.leads:
            self._notes.post_first(f"{self._notes.call}/{shard}/done", report)

    def wait_for(self, shard: str) -> dict[str, Any]:
        """The report of the rank that claimed the shard. It is given once, and is empty after that."""
        if shard in self.from_others:
            return {}
        done = f"{self._notes.call}/{shard}/done"
        if self._is_ahead and self._copy.decide(lambda: self._notes.read(done)) is None:
            raise _Taken
        self.from_others.add(shard)
        return self._copy.decide(lambda: self._notes.wait_for(done, self._owner(shard)))

    @contextmanager
    def working_ahead(self) -> Iterator[None]:
        """The work inside is given up where it would have to wait."""
        self._is_ahead = True
        try:
            with suppress(_Taken):
                yield
        finally:
            self._is_ahead = False

    def read_results(self) -> Results:
        """The same ones on all ranks of a split model, although the leader may be saving."""
        while True:
            before = self._folder.version()
            results = self._folder.read()
            versions = self._copy.gather([before, self._folder.version()])
            if self._copy.size == 1 or all(pair == [versions[0][0]] * 2 for pair in versions):
                return results

    def leave_cache(self) -> None:
        """Say that this rank needs no more shards. The leader waits until no rank does."""
        self._copy.gather(None)
        self._notes.remove(f"{self._following}/{self._notes.rank}")
        if self.leads:
            self._wait_for_followers()
            self._notes.check()

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        notes = self._notes
        if self.leads:
            with taking_turns(self._folder):
                self._wait_for_followers()  # taking the lock deletes the shards that are half written
                with self._folder.locked():
                    notes.post(f"{notes.call}/open", True)
                    yield
            notes.post(f"{notes.call}/closed", True)
            return
        notes.wait_for(f"{notes.call}/open", self._leader)
        following = f"{self._following}/{notes.rank}"
        if self.follows and self._copy.leads:
            notes.post(following, notes.rank)
        try:
            yield
        finally:
            notes.remove(following)
        notes.wait_for(f"{notes.call}/closed", self._leader)

    def _owner(self, shard: str) -> int:
        self._notes.check()
        return self._notes.post_first(f"{self._notes.call}/{shard}", self._notes.rank)

    def _wait_for_followers(self) -> None:
        for follower in range(world_size()):
            self._notes.wait_until_gone(f"{self._following}/{follower}", follower)


@contextmanager
def sharing(folder: RunFolder, call: object, copy: ModelCopy = UNSPLIT) -> Iterator[Team | None]:
    """Hold the folder, with the ranks whose `call` has the same repr. A process that is alone has no team."""
    notes = board()
    if notes is None:
        with folder.locked():
            yield None
        return
    name = digest([_key_of(folder), _PLACES.sub("", repr(call))])
    copy.check_agree(name, "their call")
    with notes.calling(name):
        team = Team(notes, copy, folder)
        with team.taking_part():
            yield team


@contextmanager
def taking_turns(folder: RunFolder | None) -> Iterator[None]:
    """Wait while another rank writes to the folder. Its lock would refuse us, as it does another job."""
    notes = board()
    if notes is None or folder is None:
        yield
        return
    turn = f"{_key_of(folder)}/turn"
    while (writer := notes.post_first(turn, notes.rank)) != notes.rank:
        notes.wait_until_gone(turn, writer)
    try:
        yield
    finally:
        notes.remove(turn)


def _key_of(folder: RunFolder) -> str:
    return digest(str(folder.path.resolve()))

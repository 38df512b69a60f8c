"""The ranks of a run. Unlike an analysis, a run needs every one of them."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from anchorlens.core.errors import AnchorlensError, FolderError
from anchorlens.core.ranks import board, rank, world_size
from anchorlens.models.process_group import join_ranks
from anchorlens.store.files import PARTIAL, writing


class Ranks:
    """Each writes its shards to the run folder, and rank 0 carries on from there."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.count = world_size()
        self.device = join_ranks(device) if self.count > 1 else None
        self.index = rank()  # under mpirun, it is known only once the ranks have met

    @property
    def leads(self) -> bool:
        return self.index == 0

    def together(self) -> AbstractContextManager[None]:
        """An error inside is raised on every rank."""
        notes = board()
        return notes.calling("run") if notes else nullcontext()

    def wait(self) -> None:
        if notes := board():
            notes.gather(None, range(self.count))

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in their order."""
        if self.count == 1:
            return [value]
        from accelerate.utils import gather_object

        self.wait()  # a collective would not notice that a rank has failed
        return gather_object([value])

    def check_shared(self, folder: Path) -> None:
        """Raise on every rank unless all see the file that rank 0 leaves in the folder."""
        if self.count == 1:
            return
        mark = folder / f"{PARTIAL}{os.urandom(8).hex()}"
        if self.leads:
            with writing(mark):
                mark.touch()
        leaders_mark = folder / self.gather(mark.name)[0]
        seen = self.gather(leaders_mark.exists())
        mark.unlink(missing_ok=True)
        if not all(seen):
            raise FolderError(
                f"Rank {seen.index(False)} does not see what rank 0 writes to {folder}. Put the run folder on a "
                "file system that all nodes share."
            )

    def check_agree(self, facts: dict[str, Any]) -> None:
        """Raise on every rank unless all have the same facts. Their shards would be mixed."""
        leaders_facts, *others = self.gather(facts)
        for other, rank_facts in enumerate(others, 1):
            for name, expected in leaders_facts.items():
                if rank_facts[name] != expected:
                    raise AnchorlensError(
                        f"The ranks differ in their {name}: rank 0 has {expected!r}, "
                        f"and rank {other} has {rank_facts[name]!r}."
                    )

"""This process's place among those that torchrun or `accelerate launch` started."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from anchorlens.core.errors import AnchorlensError, FolderError
from anchorlens.store.files import PARTIAL, writing


class Ranks:
    """Ranks share no tensors. Each writes its shards to the run folder, and rank 0 carries on from there."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.index = 0
        self.count = 1
        self._state = None
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            # Without cpu=True every CPU rank acts as the main one. Ranks wait for as long as the probes take.
            on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
            self._state = PartialState(cpu=on_cpu, timeout=timedelta(hours=48))
            self.index = self._state.process_index
            self.count = self._state.num_processes

    @property
    def leads(self) -> bool:
        return self.index == 0

    @property
    def device(self) -> Any:
        return None if self._state is None else self._state.device

    def wait(self) -> None:
        if self._state is not None:
            self._state.wait_for_everyone()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in their order."""
        from accelerate.utils import gather_object

        return [value] if self._state is None else gather_object([value])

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
        for rank, rank_facts in enumerate(others, 1):
            for name, expected in leaders_facts.items():
                if rank_facts[name] != expected:
                    raise AnchorlensError(
                        f"The ranks differ in their {name}: rank 0 has {expected!r}, "
                        f"and rank {rank} has {rank_facts[name]!r}."
                    )

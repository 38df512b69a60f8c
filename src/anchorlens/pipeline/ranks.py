"""This process's place among those that torchrun or `accelerate launch` started."""

import os
from datetime import timedelta
from typing import Any

import torch


class Ranks:
    """Ranks share no tensors. Each writes its shards to the run folder, and rank 0 carries on from there."""

    def __init__(self, device: str | torch.device | None) -> None:
        self.index, self.count, self._state = 0, 1, None
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            from accelerate import PartialState

            # Without cpu=True every CPU rank acts as the main one. Ranks wait for as long as the probes take.
            on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
            self._state = PartialState(cpu=on_cpu, timeout=timedelta(hours=48))
            self.index, self.count = self._state.process_index, self._state.num_processes

    @property
    def device(self) -> Any:
        return None if self._state is None else self._state.device

    def wait(self) -> None:
        if self._state is not None:
            self._state.wait_for_everyone()

"""Starting torch.distributed, for the work in which every rank takes part."""

import os
from datetime import timedelta
from functools import cache
from typing import Any

import torch

from anchorlens.core.ranks import ModelCopy, board, world_size

_has_joined = False


def join_ranks(device: str | torch.device | None) -> torch.device:
    """Wait for all ranks, if this is the first time, and return this one's device."""
    global _has_joined
    from accelerate import PartialState
    from accelerate.utils import gather_object

    # Without cpu=True every CPU rank acts as the main one. A script's own barrier may have to wait for an analysis.
    on_cpu = str(device) == "cpu" or not torch.cuda.is_available()
    state = PartialState(cpu=on_cpu, timeout=timedelta(hours=48))
    if not _has_joined:
        notes = board()
        assert notes is not None
        # After a restart, nodes may differ in how many restarts they have counted.
        notes.job = gather_object([os.urandom(8).hex()])[0]
        _has_joined = True
    return state.device


@cache
def copy_mesh(size: int, device_type: str) -> Any:
    """This rank's copy, with the axes that transformers expects."""
    from torch.distributed.device_mesh import init_device_mesh

    axes = ("pp", "dp_replicate", "fsdp", "tp")
    shape = (world_size() // size, 1, 1, 1, size)
    return init_device_mesh(device_type, shape, mesh_dim_names=("copy", *axes))[axes]


def copy_group(copy: ModelCopy, device: torch.device) -> Any:
    return copy_mesh(copy.size, device.type).get_group("tp")

"""How much work a device is given at once. These sizes change a result by rounding alone."""

from collections import Counter
from typing import NamedTuple

import torch

from anchorlens.models.adapter import Adapter

SHORT_ROWS = 384  # how many go together where the free memory is unknown
_MOST_ROWS = 4096
_MOST_BATCH_TOKENS = 16_384
_READOUT_BYTES = 2**30  # for the activations that are read from all rows
# The share of a GPU's free memory for a tree's capacity. A tree may go half beyond that, and its pool half again.
_CACHE_SHARE = 0.35
_PASS_SHARE = 0.2
_WIDTHS_A_TOKEN = (
    64  # a pass holds about this many times d_model numbers for each token, with masks and logits
)


class Sizes(NamedTuple):
    """The most new tokens in a pass, and the tokens and the rows that a prefix tree is meant to hold."""

    batch_tokens: int
    capacity: int
    rows: int
    follow_free_memory: bool = False


def capacity(token_bytes: int, device: torch.device) -> int:
    """The tokens whose keys and values come to 2 GB, or to 8 GB on a GPU, whatever memory is free."""
    return (8 if device.type == "cuda" else 2) * 10**9 // token_bytes


def choose_sizes(adapter: Adapter) -> Sizes:
    device = adapter.device
    # The ranks of a tensor-parallel model must cut their passes alike, and their free memory differs.
    if device.type != "cuda" or adapter.is_tensor_parallel:
        batch_tokens = 1024 if device.type == "cpu" else 8192
        return Sizes(batch_tokens, capacity(adapter.token_bytes, device), SHORT_ROWS)
    weights: Counter[torch.device] = Counter()
    for weight in adapter.network.parameters():
        if weight.is_cuda:
            weights[weight.device] += weight.numel()
    free = {gpu: _free_bytes(gpu) for gpu in weights}
    # A GPU holds about the same share of the keys and values as of the weights.
    for_cache = min(free[gpu] * weights.total() // count for gpu, count in weights.items())
    return sizes_for(adapter, for_cache, for_pass=min(free.values()))


def sizes_for(adapter: Adapter, for_cache: int, for_pass: int) -> Sizes:
    """The sizes on a GPU with so many bytes free."""
    vector_bytes = adapter.d_model * adapter.dtype.itemsize
    batch_tokens = int(_PASS_SHARE * for_pass / (_WIDTHS_A_TOKEN * vector_bytes))
    return Sizes(
        batch_tokens=min(max(batch_tokens, 1), _MOST_BATCH_TOKENS),
        capacity=max(int(_CACHE_SHARE * for_cache / adapter.token_bytes), 1),
        rows=most_rows(adapter.n_layers * vector_bytes),
        follow_free_memory=True,
    )


def most_rows(readout_bytes: int) -> int:
    """How many rows go together on a GPU, if so many bytes are read from each."""
    return min(max(_READOUT_BYTES // readout_bytes, 1), _MOST_ROWS)


def _free_bytes(gpu: torch.device) -> int:
    """With what PyTorch has reserved and does not use."""
    free, _ = torch.cuda.mem_get_info(gpu)
    return free + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)

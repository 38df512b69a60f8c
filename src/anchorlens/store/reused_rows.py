"""Another run's cache, row by row, so that any subset of its questions is served."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class ReusedRows:
    """`shards` lists each shard's name with a key for each row. `read` gives a shard, or None if it is damaged."""

    def __init__(
        self, shards: Iterable[tuple[str, list[str]]], read: Callable[[str], Tensors | None]
    ) -> None:
        self._read = read
        self._places = {key: (name, row) for name, keys in shards for row, key in enumerate(keys)}

    def complete(self, key_lists: Sequence[list[str]], compute: Callable[[list[int]], Tensors]) -> Tensors:
        """A shard of the rows that have a key in any of the lists. `compute` gets the indices of the others."""
        n_rows = len(key_lists[0])
        rows = self._take(key_lists)
        missing = [index for index in range(n_rows) if index not in rows]
        if missing:
            rows.update(zip(missing, _split(compute(missing)), strict=True))
        return _join([rows[index] for index in range(n_rows)])

    def _take(self, key_lists: Sequence[list[str]]) -> dict[int, Tensors]:
        wanted = defaultdict(list)
        for keys in key_lists:
            for index, key in enumerate(keys):
                if key in self._places:
                    shard_name, row = self._places[key]
                    wanted[shard_name].append((index, row))
        taken = {}
        for shard_name, pairs in wanted.items():
            shard = self._read(shard_name)
            if shard is None:
                continue
            rows = _split(shard)
            for index, row in pairs:
                # Cloned, or each row would keep its whole shard in memory.
                taken[index] = {name: tensor.clone() for name, tensor in rows[row].items()}
        return taken


def _split(shard: Tensors) -> list[Tensors]:
    """Activations are [layer, row, d_model]. Responses are joined end to end, beside their `lengths`."""
    if "activations" in shard:
        return [{"activations": row} for row in shard["activations"].split(1, dim=1)]
    lengths = shard["lengths"].tolist()
    parts = [
        tensor.split(1 if name in ("lengths", "truncated") else lengths) for name, tensor in shard.items()
    ]
    return [dict(zip(shard, row, strict=True)) for row in zip(*parts, strict=True)]


def _join(rows: list[Tensors]) -> Tensors:
    return {
        name: torch.cat([row[name] for row in rows], dim=1 if name == "activations" else 0)
        for name in rows[0]
    }

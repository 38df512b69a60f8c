"""Another run's cache, row by row, so that any subset of its questions is served."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class BorrowedRows:
    """`keys` lists each shard's name with a key for each row. `read` gives a shard, or None if it is damaged."""

    def __init__(
        self, keys: Callable[[], Iterable[tuple[str, list[str]]]], read: Callable[[str], Tensors | None]
    ) -> None:
        self._keys, self._read = keys, read

    def complete(self, keys: Sequence[str], compute: Callable[[list[int]], Tensors]) -> Tensors:
        """A shard of the rows with these keys. `compute` gets the indices of those that the other run lacks."""
        wanted, found = defaultdict(list), dict[int, Tensors]()
        for index, key in enumerate(keys):
            if key in self._places:
                name, row = self._places[key]
                wanted[name].append((index, row))
        for name, pairs in wanted.items():
            if rows := _split(self._read(name)):
                # Cloned, or each row would keep its whole shard in memory.
                found |= {
                    index: {key: part.clone() for key, part in rows[row].items()} for index, row in pairs
                }
        if missing := [index for index in range(len(keys)) if index not in found]:
            found |= zip(missing, _split(compute(missing)), strict=True)
        return {
            key: torch.cat([found[index][key] for index in range(len(keys))], dim=int(key == "activations"))
            for key in found[0]
        }

    @cached_property
    def _places(self) -> dict[str, tuple[str, int]]:
        return {key: (name, row) for name, keys in self._keys() for row, key in enumerate(keys)}


def _split(shard: Tensors | None) -> list[Tensors]:
    """Activations are [layer, row, d_model]. Responses are joined end to end, beside their `lengths`."""
    if shard is None:
        return []
    if "activations" in shard:
        return [{"activations": row} for row in shard["activations"].split(1, dim=1)]
    lengths = shard["lengths"].tolist()
    parts = [whole.split(1 if key in ("lengths", "truncated") else lengths) for key, whole in shard.items()]
    return [dict(zip(shard, row, strict=True)) for row in zip(*parts, strict=True)]

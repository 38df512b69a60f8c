"""Shards of model output, each named by a hash of its inputs.

A shard can only be found by the very tokens that made it, so a stale one is never used, and any run of the same
model can reuse it. The model is not in the hash: a folder holds one model.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from anchorlens.core.progress import Progress
from anchorlens.store.borrowing import BorrowedRows
from anchorlens.store.borrowing import Tensors as Tensors
from anchorlens.store.files import write_file


class Cache:
    """Shards in `folder`, or in memory if there is none. What `borrowed` has is copied when needed."""

    def __init__(self, folder: Path | None, progress: Progress, *, borrowed: "Cache | None" = None) -> None:
        self.folder, self.borrowed, self.progress = folder, borrowed, progress
        self._memory: dict[str, Tensors] = {}
        self._memory_keys: dict[str, list[str]] = {}
        self._verified: set[str] = set()
        self._rows = BorrowedRows(borrowed._row_keys, borrowed._read) if borrowed else None

    def ensure(
        self, kind: str, inputs: object, compute: Callable[..., Tensors], rows: Sequence[object] = ()
    ) -> str:
        """The name of the shard for these inputs, which is computed unless it is there and whole.

        Given the inputs of each of its `rows`, `compute` gets the indices of those that cannot be borrowed.
        """
        name = f"{kind}-{_hash(inputs)}.safetensors"

        def make() -> tuple[Tensors, list[str]]:
            keys = [_hash([kind, row]) for row in rows]
            if tensors := self.borrowed and self.borrowed._read(name):
                return tensors, keys
            if keys and self._rows:
                return self._rows.complete(keys, compute), keys
            return compute(range(len(rows))) if rows else compute(), keys

        if self.folder is None:
            if name not in self._memory:
                self._memory[name], self._memory_keys[name] = make()
            return name
        path = self.folder / name
        if not (name in self._verified and path.exists()) and not self._read(name):
            tensors, keys = make()
            write_file(
                path, save(tensors, metadata={"checksum": _checksum(tensors), "rows": json.dumps(keys)})
            )
        self._verified.add(name)
        return name

    def load(self, name: str) -> Tensors:
        return self._memory[name] if self.folder is None else load_file(self.folder / name)

    def load_layer(self, name: str, layer: int) -> Tensor:
        """One layer of a shard of activations, without reading the others."""
        if self.folder is None:
            return self._memory[name]["activations"][layer]
        with safe_open(self.folder / name, "pt") as file:
            return file.get_slice("activations")[layer].clone()

    def discard(self, unwanted: Callable[[str], bool]) -> None:
        self._memory = {name: shard for name, shard in self._memory.items() if not unwanted(name)}
        self._memory_keys = {name: self._memory_keys[name] for name in self._memory}
        for path in self.folder.glob("*.safetensors") if self.folder else ():
            if unwanted(path.name):
                path.unlink()

    def _row_keys(self) -> Iterator[tuple[str, list[str]]]:
        """Each shard's name, and the keys of its rows."""
        yield from self._memory_keys.items()
        for path in sorted(self.folder.glob("[!.]*.safetensors")) if self.folder else ():
            with suppress(SafetensorError, OSError, ValueError), safe_open(path, "pt") as file:
                yield path.name, json.loads((file.metadata() or {}).get("rows", "[]"))

    def _read(self, name: str) -> Tensors | None:
        if (folder := self.folder) is None:
            return self._memory.get(name)
        if not (folder / name).exists():
            return None
        try:
            with safe_open(folder / name, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a dict
                if (file.metadata() or {}).get("checksum") == _checksum(tensors):
                    return tensors
        except (SafetensorError, OSError):
            pass
        self.progress.say(f"{folder / name} is damaged, and is computed again.")
        return None


def _hash(inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, default=_content).encode()).hexdigest()[:24]


def _content(value: Any) -> object:
    """A tensor or a dataclass as part of a key. Every field that is compared counts, so none can be forgotten."""
    if isinstance(value, Tensor):
        data = value.detach().contiguous().flatten().view(torch.uint8).numpy().data
        return [str(value.dtype), value.shape, xxhash.xxh3_128_hexdigest(data)]
    return [
        type(value).__name__,
        {field.name: getattr(value, field.name) for field in fields(value) if field.compare},
    ]


def _checksum(tensors: Tensors) -> str:
    total = 0
    for key, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{key} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return str(total)

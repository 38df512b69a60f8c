"""Shards of model output, each named by its key. A stale shard is never found, so none is ever used."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from anchorlens.core.errors import FolderError
from anchorlens.core.progress import Progress
from anchorlens.core.ranks import UNSPLIT, ModelCopy
from anchorlens.core.results import Record
from anchorlens.store.files import write_file
from anchorlens.store.folder import RunFolder, RunIdentity
from anchorlens.store.keys import Key, model_digest
from anchorlens.store.reused_rows import ReusedRows
from anchorlens.store.reused_rows import Tensors as Tensors

Compute = Callable[[Sequence[int]], Tensors]  # from the indices of some of a key's items to their shard


class Cache:
    """The shards of one model, in memory. What `reused` has is copied from there, and not computed.

    `model` is the model's part of every key.
    """

    is_shared = False  # whether other ranks see the same shards

    def __init__(self, model: str = "", reused: "Cache | None" = None) -> None:
        self.model = model
        self.reused = reused
        self._shards: dict[str, Tensors] = {}
        self._row_keys: dict[str, list[str]] = {}

    def ensure(self, key: Key, compute: Compute, copy: ModelCopy = UNSPLIT) -> str:
        """The name of the key's shard, which is computed unless it is there and whole.

        All ranks of the model's `copy` compute it, or none. In a folder, only their first looks for it and writes it.
        """
        decide = (copy if self.is_shared else UNSPLIT).decide
        if name := decide(lambda: self._find(key)):
            return name
        tensors = self._reuse(key, compute)

        def write() -> str:
            name = key.file_name(self.model)
            self._write(name, tensors, key.row_keys(self.model))
            return name

        return decide(write)

    def load(self, name: str) -> Tensors:
        return self._shards[name]

    def load_layer(self, name: str, layer: int) -> Float[Tensor, "row d_model"]:
        """One layer of a shard of activations."""
        return self._shards[name]["activations"][layer]

    def discard(self, is_unwanted: Callable[[str], bool]) -> None:
        for name in list(filter(is_unwanted, self._shards)):
            del self._shards[name]
            del self._row_keys[name]

    def _find(self, key: Key) -> str | None:
        name = key.file_name(self.model)
        return name if name in self._shards else None

    def _read(self, name: str) -> Tensors | None:
        """The shard, or None if it is absent or damaged."""
        return self._shards.get(name)

    def _write(self, name: str, tensors: Tensors, row_keys: list[str]) -> None:
        self._shards[name] = tensors
        self._row_keys[name] = row_keys

    def _list_rows(self) -> Iterator[tuple[str, list[str]]]:
        """Each shard's name, and the keys of its rows."""
        yield from self._row_keys.items()

    def _reuse(self, key: Key, compute: Compute) -> Tensors:
        """The other run's whole shard, or else the rows that it has and computed ones."""
        if self.reused and self.reused._is_available():
            if name := self.reused._find(key):
                return self.reused.load(name)
            if key.by_row:
                row_keys = [key.row_keys(self.reused.model), key.released_row_keys()]
                return self._reused_rows.complete(row_keys, compute)
        return compute(range(len(key.items)))

    def _is_available(self) -> bool:
        return True

    @cached_property
    def _reused_rows(self) -> ReusedRows:
        assert self.reused is not None
        return ReusedRows(self.reused._list_rows(), self.reused._read)


class FolderCache(Cache):
    """The shards in a run's folder. The folder must still hold the `record`'s run whenever one is sought or written."""

    is_shared = True

    def __init__(
        self, folder: RunFolder, record: Record, progress: Progress, reused: Cache | None = None
    ) -> None:
        super().__init__(model_digest(record["model"]), reused)
        self._path = folder.cache
        self._check_folder = partial(folder.check_holds, RunIdentity.of(record))
        self._progress = progress
        self._verified: set[str] = set()

    def load(self, name: str) -> Tensors:
        return load_file(self._existing(name))

    def load_layer(self, name: str, layer: int) -> Float[Tensor, "row d_model"]:
        """Without reading the other layers."""
        with safe_open(self._existing(name), "pt") as file:
            return file.get_slice("activations")[layer].clone()

    def discard(self, is_unwanted: Callable[[str], bool]) -> None:
        self._check_folder()
        for path in self._path.glob("*.safetensors"):
            if is_unwanted(path.name):
                path.unlink()

    def _is_available(self) -> bool:
        """A run that reuses this folder does not depend on it."""
        try:
            self._check_folder()
        except FolderError:
            return False
        return True

    def _existing(self, name: str) -> Path:
        path = self._path / name
        if not path.exists():
            self._check_folder()  # which names the likeliest cause
        return path

    def _find(self, key: Key) -> str | None:
        self._check_folder()
        for name in key.file_names(self.model):
            is_verified = name in self._verified and (self._path / name).exists()
            if is_verified or self._read(name) is not None:
                self._verified.add(name)
                return name
        return None

    def _read(self, name: str) -> Tensors | None:
        path = self._path / name
        if not path.exists():
            return None
        with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - not a dict
            if (file.metadata() or {}).get("checksum") == _checksum(tensors):
                return tensors
        self._progress.say(f"{path} is damaged, and is computed again.")
        return None

    def _write(self, name: str, tensors: Tensors, row_keys: list[str]) -> None:
        self._check_folder()  # again, since a shard can take minutes
        metadata = {"checksum": _checksum(tensors), "rows": json.dumps(row_keys)}
        tensors = {part: tensor.contiguous() for part, tensor in tensors.items()}
        write_file(self._path / name, save(tensors, metadata=metadata))
        self._verified.add(name)

    def _list_rows(self) -> Iterator[tuple[str, list[str]]]:
        for path in sorted(self._path.glob("[!.]*.safetensors")):
            with suppress(SafetensorError, OSError, ValueError), safe_open(path, "pt") as file:
                yield path.name, json.loads((file.metadata() or {}).get("rows", "[]"))


def open_cache(
    folder: RunFolder | None, record: Record, progress: Progress, reused: Cache | None = None
) -> Cache:
    """The cache of a run: in its folder, or in memory if it has none."""
    if folder is None:
        return Cache(model_digest(record["model"]), reused)
    return FolderCache(folder, record, progress, reused)


def _checksum(tensors: Tensors) -> str:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return str(total)

"""A shard's key: a hash of the model, the task and its items. Nothing else may decide the shard's values."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

# Metadata for a dataclass field that cannot be hashed. Another field must then stand for it in the key.
OUTSIDE_KEY = {"in_key": False}

_MODEL_IDENTITY = ("dtype", "n_layers", "d_model", "weights", "all_weights", "signature", "hooks_signature")


@dataclass(frozen=True)
class Key:
    """`kind` opens the file's name. With `by_row`, another run may reuse the shard's items one by one.

    Releases up to a07340d hashed less, and in a form of its own for each kind. `released_inputs` and `released_rows`
    are those forms. Shards are only looked up under them, and never written.
    """

    kind: str
    task: object
    items: Sequence[object]
    by_row: bool = False
    released_inputs: object = None
    released_rows: Sequence[object] = ()

    def file_name(self, model: str) -> str:
        return f"{self.kind}-{digest([model, self._task_digest, self._item_digests])}.safetensors"

    def file_names(self, model: str) -> Iterator[str]:
        """Each name that the shard may have. The older one is hashed only if it is asked for."""
        yield self.file_name(model)
        if self.released_inputs is not None:
            yield f"{self.kind}-{_hash(self.released_inputs, _released_content)}.safetensors"

    def row_keys(self, model: str) -> list[str]:
        if not self.by_row:
            return []
        return [digest([model, self._task_digest, item]) for item in self._item_digests]

    def released_row_keys(self) -> list[str]:
        return [_hash([self.kind, row], _released_content) for row in self.released_rows]

    @cached_property
    def _task_digest(self) -> str:
        return digest(self.task)

    @cached_property
    def _item_digests(self) -> list[str]:
        return [digest(item) for item in self.items]


def model_digest(model: Mapping[str, Any]) -> str:
    """The model's part of a key, from its entry in run.json. Its name does not count, since folders move."""
    return digest([model.get(name) for name in _MODEL_IDENTITY])


def digest(value: object) -> str:
    """A hash of plain values, arrays, tensors and dataclasses. Whatever could hide an input is refused."""
    return _hash(value, _content)


def _hash(value: object, content: Callable[[Any], object]) -> str:
    return hashlib.sha256(json.dumps(value, default=content).encode()).hexdigest()[:24]


def _content(value: Any) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value)
    if isinstance(value, Tensor):
        return _tensor_content(value)
    if isinstance(value, range):
        return list(value)
    if is_dataclass(value) and not isinstance(value, type):
        if unlisted := vars(value).keys() - {field.name for field in fields(value)}:
            raise TypeError(
                f"{type(value).__name__}.{min(unlisted)} cannot be part of a cache key: make it a field of a dataclass."
            )
        names = [field.name for field in fields(value) if field.metadata.get("in_key", True)]
        return [type(value).__name__, {name: getattr(value, name) for name in names}]
    # A lambda or an inner function has "<" in its name. It may use variables that no key would hold.
    function_name = getattr(value, "__qualname__", "<")
    if "<" not in function_name and getattr(value, "__self__", None) is None:
        return [value.__module__, function_name]
    raise TypeError(
        f"{value!r} cannot be part of a cache key. Use plain values, tensors, dataclasses and top-level functions."
    )


def _released_content(value: Any) -> object:
    if isinstance(value, Tensor):
        return _tensor_content(value)
    names = [field.name for field in fields(value) if field.compare]
    return [type(value).__name__, {name: getattr(value, name) for name in names}]


def _tensor_content(tensor: Tensor) -> object:
    raw = tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
    return [str(tensor.dtype), tensor.shape, xxhash.xxh3_128_hexdigest(raw)]

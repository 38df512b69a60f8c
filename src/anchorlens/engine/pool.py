"""What a prefix tree keeps on the device: each node's keys and values, and which of them a pass may see."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.engine.packing import PackedPass
from anchorlens.hooks.uploading import upload
from anchorlens.models.branches import Keys, States


def upload_indices(indices: Int[np.ndarray, "*shape"], device: torch.device) -> Int[Tensor, "*shape"]:
    return upload(torch.from_numpy(np.ascontiguousarray(indices, np.int64)), device)


class KeyPool:
    """By layer and node, each head's key followed by its value."""

    def __init__(self) -> None:
        self._layers: dict[int, Float[Tensor, "node head d_key_and_value"]] = {}

    def exchange(
        self,
        n_nodes: int,
        new: Int[Tensor, " token"],
        visible: Int[Tensor, " row_key"],
        n_rows: int,
        layer: int,
        keys: States,
        values: States,
    ) -> tuple[Keys, Keys]:
        """Store the keys and values of the `new` nodes, and give each row those that are `visible` to it."""
        both = torch.cat([keys, values], dim=-1)
        _, n_heads, d_both = both.shape
        stored = self._layers.get(layer)
        if stored is None or stored.shape[0] < n_nodes:
            grown = both.new_empty(n_nodes + n_nodes // 2, n_heads, d_both)
            if stored is not None:
                grown[: len(stored)] = stored
            self._layers[layer] = stored = grown
        if new.device != both.device:
            new = new.to(both.device)
            visible = visible.to(both.device)
        stored.index_copy_(0, new, both)
        gathered = stored.index_select(0, visible).view(n_rows, -1, n_heads, d_both).transpose(1, 2)
        row_keys, row_values = gathered.split_with_sizes([keys.shape[-1], values.shape[-1]], dim=-1)
        return row_keys, row_values


@dataclass(frozen=True)
class Visibility:
    """The nodes of a pass, in rows, and the `keys` of each row that they see. An empty slot is node -1."""

    nodes: Int[np.ndarray, "row slot"]
    keys: Int[Tensor, "row key"]
    mask: Float[Tensor, "row 1 slot key"]

    @classmethod
    def of(cls, packed: PackedPass, device: torch.device, dtype: torch.dtype) -> "Visibility":
        keys, first, until = upload_indices(np.stack([packed.keys, packed.first, packed.until]), device)
        slots = torch.arange(packed.nodes.shape[1], device=device)[:, None]
        hidden = (slots < first[:, None, None]) | (slots >= until[:, None, None])
        return cls(packed.nodes, keys, _additive(hidden, dtype))

    def of_children(self, children: Mapping[int, int]) -> "Visibility | None":
        """The next decoding step: each node's child takes its slot, and sees one key more. None if none has one."""
        nodes = np.array([children.get(node, -1) for node in self.nodes.ravel().tolist()])
        if nodes.max() < 0:
            return None
        n_rows, _, width, _ = self.mask.shape
        nodes = nodes.reshape(n_rows, width)
        device = self.keys.device
        # Only an empty slot sees its new key, which must still hold numbers.
        new_keys = upload_indices(np.where(nodes < 0, nodes.max(), nodes), device)
        only_itself = _additive(~torch.eye(width, dtype=torch.bool, device=device), self.mask.dtype)
        keys = torch.cat([self.keys, new_keys], dim=1)
        mask = torch.cat([self.mask, only_itself.expand(n_rows, 1, -1, -1)], dim=-1)
        return Visibility(nodes, keys, mask)


def _additive(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)

"""One pass over nodes of a prefix tree: tokens of many sequences, each with its own position and keys."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from anchorlens.hooks.wiring import Hooks

States = Float[Tensor, "token head d_head"]
Keys = Float[Tensor, "batch head pos d_head"]


class Branches(NamedTuple):
    """For attention, the tokens are laid out in rows. The tokens of a row share one list of keys.

    `layout` has the token in each slot, with any token as padding, and `slots` has each token's place in it.
    `exchange(layer, keys, values)` stores the tokens' keys and values, and returns those that `mask` ranges over.
    `wanted` are the tokens whose activations or logits are read. `edits(order)` gives the hooks for a model that gets
    the tokens in that order. `hidden` has the edges that some layers block beside the `mask`.
    """

    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    last_position: int
    slots: Int[Tensor, " token"]
    layout: Int[Tensor, "row slot"]
    wanted: Int[Tensor, " wanted"]
    mask: Float[Tensor, "row 1 slot key"]
    exchange: Callable[[int, States, States], tuple[Keys, Keys]]
    edits: Callable[[Int[Tensor, "batch pos"]], Hooks]
    hidden: Mapping[int, Bool[Tensor, "row #head slot key"]]

    @property
    def one_a_row(self) -> Int[Tensor, "token 1"]:
        """The order in which each token is a sequence of its own."""
        return torch.arange(len(self.tokens), device=self.tokens.device)[:, None]

    def hide(
        self, layer: int, scores: Float[Tensor, "row #head slot key"]
    ) -> Float[Tensor, "row #head slot key"]:
        """The layer's scores, or its mask, without the `hidden` edges."""
        if layer not in self.hidden:
            return scores
        return torch.where(self.hidden[layer].to(scores.device), -torch.inf, scores)

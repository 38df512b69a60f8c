"""One pass over nodes of a prefix tree: tokens of many sequences, each with its own position and keys."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

States = Float[Tensor, "token head d_head"]
Keys = Float[Tensor, "batch head pos d_head"]


class Branches(NamedTuple):
    """For attention, the tokens are laid out in rows. The tokens of a row share one list of keys.

    `layout` has the token in each slot, with any token as padding, and `slots` has each token's place in it.
    `exchange(layer, keys, values)` stores the tokens' keys and values, and returns those that `mask` ranges over.
    `wanted` are the tokens whose activations or logits are read.
    """

    tokens: Int[Tensor, " token"]
    positions: Int[Tensor, " token"]
    last_position: int
    slots: Int[Tensor, " token"]
    layout: Int[Tensor, "row slot"]
    wanted: Int[Tensor, " wanted"]
    mask: Float[Tensor, "row 1 slot key"]
    exchange: Callable[[int, States, States], tuple[Keys, Keys]]

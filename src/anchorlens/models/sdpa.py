"""Attention in one kernel, which never holds the scores: PyTorch's scaled dot-product attention."""

from typing import Any, NamedTuple

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from anchorlens.models.branches import Branches, Keys, States

Mask = Float[Tensor, "#batch #head query key"]  # it is added to the scores


def edit_mask(mask: Mask, scores_point: Any, batch: int, n_heads: int) -> Mask:
    """The mask after the hooks on the attention scores. A hook that masks scores does the same to a mask."""
    if not scores_point.fwd_hooks:
        return mask
    return scores_point(mask.expand(batch, n_heads, -1, -1))


def attend(queries: Keys, keys: Keys, values: Keys, mask: Mask, scale: float | None) -> Keys:
    group = queries.shape[1] // keys.shape[1]
    if group > 1:  # given a mask, CUDA's fused kernels take no grouped heads
        keys = keys.repeat_interleave(group, dim=1)
        values = values.repeat_interleave(group, dim=1)
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


class _Folding(NamedTuple):
    """Indices from the tokens' heads to the rows' queries and back, and the mask for those queries."""

    to_rows: Int[Tensor, " row_query"]
    to_tokens: Int[Tensor, " token_head"]
    mask: Float[Tensor, "row 1 query key"]


class BranchAttention:
    """Attention for the tokens of one pass over a prefix tree.

    The heads that share keys become further queries of one head, so those keys are read once and never copied.
    """

    def __init__(self, branches: Branches) -> None:
        self.branches = branches
        self._foldings: dict[tuple[int, int, torch.device], _Folding] = {}

    def __call__(
        self, layer: int, queries: Tensor, keys: States, values: States, scale: float | None
    ) -> Float[Tensor, "token 1 head d_head"]:
        """The `queries` may have any shape that lists them by token and then by head."""
        row_keys, row_values = self.branches.exchange(layer, keys, values)
        n_rows, n_kv_heads, _, d_head = row_keys.shape
        n_tokens = keys.shape[0]
        queries = queries.reshape(-1, d_head)
        sizes = (n_kv_heads, queries.shape[0] // (n_tokens * n_kv_heads), queries.device)
        if sizes not in self._foldings:
            self._foldings[sizes] = self._fold(*sizes)
        to_rows, to_tokens, mask = self._foldings[sizes]
        if layer in self.branches.hidden:
            by_head = self.branches.hide(layer, self.branches.mask.to(mask.device))
            by_head = by_head.expand(-1, n_kv_heads * sizes[1], -1, -1)
            mask = rearrange(by_head, "row (kv group) slot key -> row kv (slot group) key", kv=n_kv_heads)
        # Plain views, since this runs in every layer of every decoding step.
        row_queries = queries.index_select(0, to_rows).view(n_rows, -1, n_kv_heads, d_head).transpose(1, 2)
        mixed = scaled_dot_product_attention(row_queries, row_keys, row_values, mask, scale=scale)
        d_value = mixed.shape[-1]
        by_token = mixed.transpose(1, 2).reshape(-1, d_value).index_select(0, to_tokens)
        return by_token.view(n_tokens, 1, -1, d_value)

    def _fold(self, n_kv_heads: int, group: int, device: torch.device) -> _Folding:
        n_heads = n_kv_heads * group
        heads = torch.arange(n_heads, device=device)
        heads_in_rows = rearrange(heads, "(kv group) -> (group kv)", group=group)
        heads_in_tokens = rearrange(heads, "(group kv) -> (kv group)", group=group)
        to_rows = self.branches.layout.to(device)[..., None] * n_heads + heads_in_rows
        to_tokens = self.branches.slots.to(device)[:, None] * n_heads + heads_in_tokens
        mask = repeat(self.branches.mask.to(device), "row 1 slot key -> row 1 (slot group) key", group=group)
        return _Folding(to_rows.flatten(), to_tokens.flatten(), mask)

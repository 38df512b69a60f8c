"""Fused attention for a HookedTransformer.

We run a twin of the model whose attention layers keep their projections, rotation and mask. Three steps are
replaced: the scores are left at zero, so that masking them gives the mask, and the last step attends in one kernel.
"""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.models.adapter import BranchInputs
from anchorlens.models.branches import Branches
from anchorlens.models.hooked import HookedAdapter
from anchorlens.models.sdpa import BranchAttention, Mask, attend, edit_mask
from anchorlens.models.twin import CannotFuse, container_twin_of

Heads = Float[Tensor, "batch pos head d_head"]


class _FusedSteps:
    """Stands in for those steps of one layer's attention."""

    def __init__(self, attention: Any, layer: int) -> None:
        self.attention = attention
        self.layer = layer
        self.branch_attention: BranchAttention | None = None
        self._kept: list[Tensor] = []  # the queries, the keys and then the mask

    def replacements(self) -> dict[str, Any]:
        return {
            "calculate_attention_scores": self._keep_queries_and_keys,
            "hook_attn_scores": self._keep_mask,
            "hook_pattern": self._refuse_pattern_hooks,
            "calculate_z_scores": self._attend,
        }

    def _keep_queries_and_keys(self, queries: Heads, keys: Heads) -> Mask:
        self._kept = [queries, keys]
        return queries.new_zeros(1, 1, queries.shape[1], keys.shape[1])

    def _keep_mask(self, mask: Mask) -> Tensor:
        batch, _, n_heads, _ = self._kept[0].shape
        self._kept.append(edit_mask(mask, self.attention.hook_attn_scores, batch, n_heads))
        return mask.new_zeros(1)  # all that the model's softmax gets

    def _refuse_pattern_hooks(self, pattern: Tensor) -> Tensor:
        if self.attention.hook_pattern.fwd_hooks:
            raise CannotFuse("a hook needs the attention pattern")
        return pattern

    def _attend(self, values: Heads, _: Tensor) -> Heads:
        queries, keys, mask = (kept.to(values) for kept in self._kept)
        self._kept = []
        scale = 1 / float(self.attention.attn_scale)
        if self.branch_attention:
            z = self.branch_attention(self.layer, queries, keys[:, 0], values[:, 0], scale)
        else:
            queries, keys, values = (states.transpose(1, 2) for states in (queries, keys, values))
            z = attend(queries, keys, values, mask, scale).transpose(1, 2)
        return self.attention.hook_z(z)


class FusedHookedAdapter(HookedAdapter):
    is_fused = True

    def __init__(self, adapter: HookedAdapter) -> None:
        vars(self).update(vars(adapter))
        cfg = self.model.cfg
        if cfg.attn_scores_soft_cap > 0:
            raise CannotFuse("the model's attention has a soft cap")
        if cfg.use_attention_sinks:
            raise CannotFuse("the model's attention has sinks")
        if cfg.positional_embedding_type in ("alibi", "relative_positional_bias"):
            raise CannotFuse("the model's attention has a bias by position")
        self._steps = [_FusedSteps(block.attn, layer) for layer, block in enumerate(self.model.blocks)]
        blocks = [container_twin_of(block) for block in self.model.blocks]
        for block, steps in zip(blocks, self._steps, strict=True):
            replacements = steps.replacements()
            if replaced := replacements.keys() & vars(block.attn).keys():
                raise CannotFuse(f"the model's {min(replaced)} has been replaced")
            block.attn = container_twin_of(block.attn)
            vars(block.attn).update(replacements)
        self._twin = container_twin_of(self.model)
        self._twin.blocks = torch.nn.ModuleList(blocks)
        for module in (self._twin, *blocks, *(block.attn for block in blocks)):
            module.training = False

    def _branch_inputs(self, branches: Branches) -> BranchInputs:
        return self._as_sequences(branches, [], BranchAttention(branches))

    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> Tensor:
        inputs.setdefault("attention_mask", torch.ones_like(tokens))
        if not isinstance(cache, BranchAttention):
            return self._twin(tokens, past_kv_cache=cache, **inputs)
        try:
            for steps in self._steps:
                steps.branch_attention = cache
            return self._twin(tokens, **inputs)
        finally:
            for steps in self._steps:
                steps.branch_attention = None

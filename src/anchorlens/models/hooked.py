"""The adapter for HookedTransformer, which TransformerLens has up to 3.9."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import TransformerLensKeyValueCache, TransformerLensKeyValueCacheEntry
from transformers import GenerationConfig

from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.adapter import Adapter, BranchInputs, KVCache, rows_of
from anchorlens.models.branches import Branches


class _SharedEntry(TransformerLensKeyValueCacheEntry):
    """One layer of a KV cache whose prefixes each serve several rows of the batch. See `rows_of`."""

    def share(self, keys: Tensor, values: Tensor, batch: int, owners: Sequence[int]) -> None:
        self._prefix_keys = keys.transpose(1, 2)
        self._prefix_values = values.transpose(1, 2)
        self._owners = owners
        self.past_keys = self._prefix_keys[:1].expand(batch, -1, -1, -1)  # the model reads only its shape

    def append(self, new_keys: Tensor, new_values: Tensor) -> Any:
        self.past_keys = rows_of(self._prefix_keys, len(new_keys), self._owners)
        self.past_values = rows_of(self._prefix_values, len(new_keys), self._owners)
        return super().append(new_keys, new_values)


class _BranchAttention:
    """A HookedTransformer takes no positions and no mask by query, so each token goes in as a sequence of its own.

    Its queries, keys and values are then right, and the attention among them is done here, in place of its own.
    """

    def __init__(self, model: Any, branches: Branches) -> None:
        self.model = model
        self.branches = branches
        self._states: dict[str, Tensor] = {}  # the current layer's "q", "k" and "v"

    def hooks(self) -> Hooks:
        if self.model.cfg.positional_embedding_type == "rotary":
            sites = {"q": "rot_q", "k": "rot_k", "v": "v"}
        else:
            sites = {"q": "q", "k": "k", "v": "v"}
        hooks: Hooks = []
        for layer in range(self.model.cfg.n_layers):
            for name, site in sites.items():
                hooks.append((f"blocks.{layer}.attn.hook_{site}", partial(self._keep, name)))
            hooks.append((hook_name(layer, "z"), self._attend))
        return hooks

    def _keep(self, name: str, states: Float[Tensor, "token 1 head d_head"], hook: Any) -> None:
        self._states[name] = states

    def _attend(self, z: Float[Tensor, "token 1 head d_head"], hook: Any) -> Tensor:
        layer = hook.layer()
        queries, keys, values = (self._states[name] for name in "qkv")
        keys, values = self.branches.exchange(layer, keys[:, 0], values[:, 0])
        queries = queries[:, 0][self.branches.layout.to(queries.device)]
        scores = self.model.blocks[layer].attn.calculate_attention_scores(queries, keys.transpose(1, 2))
        scores = self.branches.hide(layer, scores)
        pattern = (scores + self.branches.mask.to(scores.device)).softmax(-1).to(values.dtype)
        # The heads that share values go through them together.
        grouped = rearrange(pattern, "row (kv group) node key -> row kv (group node) key", kv=values.shape[1])
        mixed = rearrange(
            grouped @ values, "row kv (group node) d -> (row node) 1 (kv group) d", node=queries.shape[1]
        )
        return mixed[self.branches.slots.to(mixed.device)]


class HookedAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        cfg = model.cfg
        # The first two act only on long prompts, so no check on a short one would show them.
        special = cfg.use_logn_attn or cfg.use_dynamic_ntk_rope or cfg.use_attention_sinks
        if special or cfg.positional_embedding_type not in ("standard", "rotary"):
            self.cannot_branch = (
                "on a HookedTransformer it needs plain attention, with learned or rotary positions"
            )

    @property
    def network(self) -> torch.nn.Module:
        return self.model

    @property
    def architecture(self) -> str:
        return self.model.cfg.original_architecture or "HookedTransformer"

    @property
    def window(self) -> int | None:
        return self.model.cfg.window_size

    def describe(self) -> dict[str, Any]:
        # The model keeps no record of its processing, so read it off the weights.
        embedding = self.model.W_E.detach()[:256].float()
        steps = {
            "folded norms": str(self.model.cfg.normalization_type).endswith("Pre"),
            "centred residual stream": bool(embedding.mean(-1).abs().max() < 1e-3 * embedding.std()),
        }
        return {
            "name": self.model.cfg.tokenizer_name or self.model.cfg.model_name,
            "revision": None,
            "weight_processing": ", ".join(step for step, done in steps.items() if done) or "none",
        }

    def configured_stop_ids(self) -> int | list[int] | None:
        # HookedTransformer drops the generation config, but loading the weights left it on disk.
        try:
            config = GenerationConfig.from_pretrained(self.tokenizer.name_or_path, local_files_only=True)
        except (OSError, ValueError):
            return None
        return config.eos_token_id

    def new_cache(self, kv: KVCache | None, batch: int, owners: Sequence[int] = ()) -> Any:
        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, batch)
        for layer, (keys, values) in enumerate(kv or []):
            entry = _SharedEntry(keys, values)
            entry.share(keys, values, batch, owners)
            cache.entries[layer] = entry
        if kv:
            length = kv[0][0].shape[2]
            cache.previous_attention_mask = cache.previous_attention_mask.new_ones(batch, length)
        return cache

    def _branch_inputs(self, branches: Branches) -> BranchInputs:
        return self._as_sequences(branches, _BranchAttention(self.model, branches).hooks(), None)

    def _as_sequences(self, branches: Branches, hooks: Hooks, cache: Any) -> BranchInputs:
        if self.model.cfg.positional_embedding_type == "rotary":
            # A block's rotary tables grow only when it is given an offset, so give each the last position.
            dummy = torch.zeros(1, 1, 1, self.model.cfg.d_head)
            for block in self.model.blocks:
                if len(block.attn.rotary_cos) <= branches.last_position:
                    block.attn.apply_rotary(dummy, branches.last_position)
        # The model takes a token's position to be the mask's running sum less one, so this "mask" sets it.
        inputs = {"attention_mask": branches.positions[:, None] + 1}
        return BranchInputs(branches.one_a_row, branches.wanted, hooks, cache, inputs)

    def read_cache(self, cache: Any) -> KVCache:
        return [
            (entry.past_keys.transpose(1, 2), entry.past_values.transpose(1, 2)) for entry in cache.entries
        ]

    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> Tensor:
        # Without a mask it would take a real token that equals the pad token for padding.
        inputs.setdefault("attention_mask", torch.ones_like(tokens))
        return self.model(tokens, past_kv_cache=cache, **inputs)

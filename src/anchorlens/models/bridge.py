"""The adapter for TransformerBridge, in TransformerLens 3.9 and 4.x."""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor
from transformers import DynamicCache

from anchorlens.core.errors import ModelError
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.adapter import Adapter, BranchInputs, KVCache, rows_of
from anchorlens.models.branches import Branches, Keys
from anchorlens.models.config import check_architecture, rope_switch
from anchorlens.models.location import commit_in
from anchorlens.models.lora import describe_layers


class _SharedCache(DynamicCache):
    """A KV cache whose prefixes each serve several rows of the batch. See `rows_of`."""

    owners: Sequence[int] = ()

    def update(self, key_states: Keys, value_states: Keys, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.get_seq_length(layer_idx):
            layer: Any = self.layers[layer_idx]
            layer.keys = rows_of(layer.keys, len(key_states), self.owners)
            layer.values = rows_of(layer.values, len(key_states), self.owners)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


class _Exchange(DynamicCache):
    """Stands in for a KV cache, so that attention gets its keys and values from the prefix tree."""

    branches: Branches

    def update(self, key_states: Keys, value_states: Keys, layer_idx: int, *_: Any, **__: Any) -> Any:
        slots = self.branches.slots.to(key_states.device)
        keys = rearrange(key_states, "row head slot d_head -> (row slot) head d_head")[slots]
        values = rearrange(value_states, "row head slot d_head -> (row slot) head d_head")[slots]
        return self.branches.exchange(layer_idx, keys, values)


class BridgeAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        if hasattr(type(model.original_model), "get_base_model"):
            raise ModelError(
                "This bridge wraps a PeftModel, in which TransformerLens misplaces the model's parts. Build it with "
                "hf_model=peft_model.merge_and_unload(), or pass the adapter's folder."
            )
        config = model.original_model.config
        check_architecture(type(model.original_model).__name__, config)
        super().__init__(model)
        switch = rope_switch(config)
        if switch and switch < self.n_ctx:
            self.n_ctx = switch
            self.too_long = f"longer than {switch:,} tokens, where the model's LongRoPE changes scale"

    @property
    def network(self) -> Any:
        return self.model.original_model

    @property
    def architecture(self) -> str:
        return type(self.network).__name__

    @property
    def window(self) -> int | None:
        config = self.network.config.get_text_config()
        sizes = [
            getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size")
        ]
        return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)

    def describe(self) -> dict[str, Any]:
        commit = getattr(self.network.config, "_commit_hash", None)
        description = {
            "name": self.network.config.name_or_path or self.model.cfg.model_name,
            "revision": commit or commit_in(self.tokenizer.init_kwargs.values()),
            "weight_processing": "compatibility mode" if self.model.compatibility_mode else "none",
        }
        description |= getattr(self.network, "anchorlens_origin", {})  # set by `load_model`
        if unmerged := describe_layers(self.network):
            description["adapter"] = description.get("adapter", {}) | unmerged
        return description

    def configured_stop_ids(self) -> int | list[int] | None:
        generation_config = getattr(self.network, "generation_config", None)
        return getattr(generation_config, "eos_token_id", None)

    def new_cache(self, kv: KVCache | None, batch: int, owners: Sequence[int] = ()) -> DynamicCache:
        cache = _SharedCache()  # given a config, it would drop keys outside a sliding window
        for layer, (keys, values) in enumerate(kv or []):
            cache.update(keys, values, layer)
        cache.owners = owners
        return cache

    def _branch_inputs(self, branches: Branches) -> BranchInputs:
        cache = _Exchange()
        cache.branches = branches
        inputs = {"attention_mask": branches.mask, "position_ids": branches.positions[branches.layout]}
        hiding: Hooks = [
            (hook_name(layer, "attn_scores"), lambda scores, hook: branches.hide(hook.layer(), scores))
            for layer in branches.hidden
        ]
        return BranchInputs(branches.layout, branches.slots[branches.wanted], hiding, cache, inputs)

    def read_cache(self, cache: Any) -> KVCache:
        return [(layer.keys, layer.values) for layer in cache.layers]

    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> torch.Tensor:
        return self.model(tokens, past_key_values=cache, use_cache=True, output_attentions=False, **inputs)

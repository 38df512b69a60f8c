"""The adapter for HookedTransformer, which TransformerLens has up to 3.9."""

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformer_lens import TransformerLensKeyValueCache, TransformerLensKeyValueCacheEntry
from transformers import GenerationConfig

from anchorlens.models.adapter import Adapter, KVCache


class _SharedEntry(TransformerLensKeyValueCacheEntry):
    def widen(self, batch: int) -> None:
        self.past_keys = self.past_keys.expand(batch, -1, -1, -1)
        self.past_values = self.past_values.expand(batch, -1, -1, -1)

    def append(self, new_keys: Tensor, new_values: Tensor) -> Any:
        self.widen(len(new_keys))
        return super().append(new_keys, new_values)


class HookedAdapter(Adapter):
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
        done = {
            "folded norms": str(self.model.cfg.normalization_type).endswith("Pre"),
            "centred residual stream": bool(embedding.mean(-1).abs().max() < 1e-3 * embedding.std()),
        }
        return {
            "name": self.model.cfg.tokenizer_name or self.model.cfg.model_name,
            "revision": None,
            "weight_processing": ", ".join(step for step, found in done.items() if found) or "none",
        }

    def configured_stop_ids(self) -> int | list[int] | None:
        # HookedTransformer drops the generation config, but loading the weights left it on disk.
        try:
            return GenerationConfig.from_pretrained(
                self.tokenizer.name_or_path, local_files_only=True
            ).eos_token_id
        except (OSError, ValueError):
            return None

    def new_cache(self, kv: KVCache | None, batch: int) -> Any:
        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, batch)
        cache.entries = [_SharedEntry(entry.past_keys, entry.past_values) for entry in cache.entries]
        if kv:
            for entry, (keys, values) in zip(cache.entries, kv, strict=False):
                entry.past_keys, entry.past_values = keys.transpose(1, 2), values.transpose(1, 2)
            cache.entries[0].widen(batch)  # the model checks the first layer's batch size
            cache.previous_attention_mask = cache.previous_attention_mask.new_ones(batch, kv[0][0].shape[2])
        return cache

    def read_cache(self, cache: Any) -> KVCache:
        return [
            (entry.past_keys.transpose(1, 2), entry.past_values.transpose(1, 2)) for entry in cache.entries
        ]

    def _forward(self, tokens: Int[Tensor, "batch pos"], cache: Any, **inputs: Tensor) -> Tensor:
        # Without a mask it would take a real token that equals the pad token for padding.
        return self.model(tokens, past_kv_cache=cache, attention_mask=torch.ones_like(tokens), **inputs)

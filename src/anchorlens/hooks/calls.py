"""What the model was called with. A hook gets only its tensor, so this is read off the call stack."""

import sys
from itertools import product
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

_CACHE_ARGUMENTS = ("past_kv_cache", "past_key_values")


class Call(NamedTuple):
    stop_at_layer: int | None = None
    mask: Tensor | None = None  # [batch, position], 0 at padding
    tokenized: bool = False  # TransformerLens got a list of texts, and padded them itself
    generating: bool = False
    kv_cache: Any = None

    def cached_length(self, layer: int) -> int:
        """How many positions the layer's KV cache holds."""
        if hasattr(self.kv_cache, "entries"):  # HookedTransformer's
            return self.kv_cache.entries[layer].past_keys.shape[1]
        return int(self.kv_cache.get_seq_length(layer)) if hasattr(self.kv_cache, "get_seq_length") else 0

    def hidden_padding(self) -> list[int]:
        """The left padding of each row, if the caller never saw it."""
        if not self.tokenized or self.mask is None:
            return []
        padding = (self.mask.cumsum(-1) == 0).sum(-1)
        return (padding - padding.min()).tolist() if (padding != padding.min()).any() else []


def current_call() -> Call:
    """Call this from a hook. Where several calls name an argument, the innermost one counts."""
    found: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    hooks = 0
    while frame is not None and hooks < 2:  # beyond a second hook lies a pass that merely started ours
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__", "").startswith("transformer_lens"):
            hooks += name == "full_hook"
            given = frame.f_locals if name.startswith(("forward", "generate", "run_with")) else {}
            if given.get("stop_at_layer") is not None:
                found.setdefault("stop_at_layer", given["stop_at_layer"])
            if getattr(given.get("attention_mask"), "ndim", 0) == 2:
                found.setdefault("mask", given["attention_mask"])
            for arguments, key in product((given, given.get("kwargs") or {}), _CACHE_ARGUMENTS):
                if arguments.get(key) is not None:
                    found.setdefault("kv_cache", arguments[key])
            if given.get("_is_batched_list") or isinstance(given.get("input"), list):
                found |= {"tokenized": True, "generating": name.startswith("generate")}
        frame = frame.f_back
    return Call(**found)

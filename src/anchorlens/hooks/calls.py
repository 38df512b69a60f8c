"""What the model was called with. A hook gets only its tensor, so this is read off the call stack."""

import sys
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

_CACHE_ARGUMENTS = ("past_kv_cache", "past_key_values")
_STEP_VARIABLES = ("gen_step_idx", "index")  # of the decoding loops of a bridge and of HookedTransformer


class Call(NamedTuple):
    stop_at_layer: int | None = None
    mask: Tensor | None = None  # [batch, position], 0 at padding
    tokenized: bool = False  # TransformerLens got a list of texts, and padded them itself
    generating: bool = False
    kv_cache: Any = None
    generated: int = 0  # how many tokens `generate` has added to the prompt so far

    def cached_length(self, layer: int) -> int:
        """How many positions the layer's KV cache holds."""
        if hasattr(self.kv_cache, "entries"):  # HookedTransformer's
            return self.kv_cache.entries[layer].past_keys.shape[1]
        if hasattr(self.kv_cache, "get_seq_length"):  # transformers', which a bridge uses
            return int(self.kv_cache.get_seq_length(layer))
        return 0

    def hidden_padding(self) -> list[int]:
        """The left padding of each row, if the caller never saw it."""
        if not self.tokenized or self.mask is None:
            return []
        padding = (self.mask.cumsum(-1) == 0).sum(-1)
        if (padding == padding.min()).all():
            return []
        return (padding - padding.min()).tolist()


def current_call() -> Call:
    """Call this from a hook. Where several calls name an argument, the innermost one counts."""
    fields: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    hook_frames = 0
    # A hook may itself run a model. The frames beyond a second hook belong to that outer pass, and not to ours.
    while frame is not None and hook_frames < 2:
        function = frame.f_code.co_name
        if frame.f_globals.get("__name__", "").startswith("transformer_lens"):
            if function == "full_hook":
                hook_frames += 1
            elif function.startswith(("forward", "generate", "run_with")):
                _read_arguments(function, frame.f_locals, fields)
            if function.lstrip("_").startswith("generate"):
                _read_step(frame.f_locals, fields)
        frame = frame.f_back
    return Call(**fields)


def _read_step(variables: dict[str, Any], fields: dict[str, Any]) -> None:
    for name in _STEP_VARIABLES:
        if name in variables:
            fields.setdefault("generated", variables[name])


def _read_arguments(function: str, variables: dict[str, Any], fields: dict[str, Any]) -> None:
    """Add to `fields` what the local `variables` of one TransformerLens function say of the call."""
    if variables.get("stop_at_layer") is not None:
        fields.setdefault("stop_at_layer", variables["stop_at_layer"])
    if getattr(variables.get("attention_mask"), "ndim", 0) == 2:
        fields.setdefault("mask", variables["attention_mask"])
    for arguments in (variables, variables.get("kwargs") or {}):
        for name in _CACHE_ARGUMENTS:
            if arguments.get(name) is not None:
                fields.setdefault("kv_cache", arguments[name])
    if variables.get("_is_batched_list") or isinstance(variables.get("input"), list):
        fields["tokenized"] = True
        fields["generating"] = function.startswith("generate")

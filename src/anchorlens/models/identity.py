"""What a run records of its model, and whether another model is the same one."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.models.adapter import Adapter, stack_layers
from anchorlens.models.checks import sample_tokens
from anchorlens.models.rounding import recorded_precision, tolerance
from anchorlens.models.user_hooks import TRIAL_LENGTH, UserHooks, editing_hooks
from anchorlens.models.weights import hash_weights, whole
from anchorlens.models.wording import quantisation_in_words
from anchorlens.text.positions import encode


def identify(user_hooks: UserHooks, text: str = "") -> dict[str, Any]:
    """The model under these hooks. If there are any, it is also sketched on `text`, a sample of the run's."""
    adapter = user_hooks.adapter
    description = adapter.describe()
    name = source = description["name"]
    if Path(name).is_dir():
        folder = Path(name).absolute()
        name = folder.name
        source = folder
    if quantisation := adapter.quantisation():
        description["quantisation"] = quantisation
    return description | {
        "name": name,
        "source": str(source),
        "architecture": adapter.architecture,
        "model_class": type(adapter.model).__name__,
        "transformer_lens": version("transformer-lens"),
        "dtype": str(adapter.dtype).removeprefix("torch."),
        "device": adapter.device.type,
        **{size: getattr(adapter, size) for size in ("n_layers", "n_heads", "d_model", "n_ctx")},
        "weights": _corners_digest(adapter),
        "all_weights": hash_weights(adapter.network),
        "hooks": user_hooks.record(),
        "signature": _signature(adapter),
        "hooks_text": text if user_hooks.active else "",
        "hooks_signature": _hooks_signature(adapter, text) if user_hooks.active else [],
    }


def difference(recorded: dict[str, Any], current: dict[str, Any], *, any_dtype: bool = False) -> str | None:
    """How the `current` model differs from the `recorded` one, or None. Names do not count: folders move."""
    must_match = ["n_layers", "d_model"]
    if not any_dtype:
        must_match.append("dtype")
    for key in must_match:
        if recorded[key] != current[key]:
            return f"its {key} is {current[key]}, not {recorded[key]}"

    if reason := _other_form(recorded, current):
        return reason

    # Another class, version or dtype holds the same model in other tensors, so only its activations can tell.
    if all(recorded[key] == current[key] for key in ("model_class", "transformer_lens", "dtype")):
        for key in ("weights", "all_weights"):
            if recorded.get(key) and current[key] and recorded[key] != current[key]:
                return "its weights differ"

    if missing := editing_hooks(recorded) - _hook_names(current):
        return f"it lacks the hook {min(missing)}"
    if added := editing_hooks(current) - _hook_names(recorded):
        return f"it has the hook {min(added)}"

    allowed = max(tolerance(recorded_precision(model)) for model in (recorded, current))
    norm_orders = {"signature": 2.0}
    if _hook_names(recorded) and _hook_names(current):
        norm_orders["hooks_signature"] = torch.inf  # a hook may change few positions
    for key, order in norm_orders.items():
        old = torch.tensor(recorded[key])
        new = torch.tensor(current[key])
        if old.shape != new.shape or not (old - new).norm(order) <= allowed * old.norm(order):
            return "its activations differ, through other weights, weight processing or hooks"
    return None


def _other_form(recorded: dict[str, Any], current: dict[str, Any]) -> str | None:
    """What the hash of the weights does not see. Older records say nothing of it, even where the model had it."""
    if "quantisation" in recorded:
        was = quantisation_in_words(recorded["quantisation"])
        if "quantisation" not in current or quantisation_in_words(current["quantisation"]) != was:
            return f"it is not {was}"
        if recorded["quantisation"]["scales"] != current["quantisation"]["scales"]:
            return "its weights differ"
    scalings = [model.get("adapter", {}).get("scaling") for model in (recorded, current)]
    if None not in scalings and scalings[0] != scalings[1]:
        return "its adapter is scaled otherwise, or switched on or off"
    return None


def _hook_names(model: dict[str, Any]) -> set[str]:
    return {hook["name"] for hook in model.get("hooks", [])}


def _signature(adapter: Adapter) -> list[float]:
    """A sketch of every layer, at the last of a few fixed tokens."""
    return _rounded(_sketch(adapter, sample_tokens(adapter, 8))[:, -1])


def _hooks_signature(adapter: Adapter, text: str) -> list[float]:
    """A sketch of the last layer, at every position of a row that is long enough for hooks that act late."""
    length = min(TRIAL_LENGTH, adapter.n_ctx)
    tokens = encode(adapter.tokenizer, text).ids + sample_tokens(adapter, length)
    return _rounded(_sketch(adapter, tokens[:length])[-1].sum(-1))


def _corners_digest(adapter: Adapter) -> str | None:
    """A hash of a few entries of each matrix: all that older folders and detectors have to compare."""
    matrices = [weight.detach() for weight in adapter.network.parameters() if weight.ndim >= 2]
    if any(weight.is_meta for weight in matrices):
        return None
    corners = (whole(weight)[(slice(0, 8),) * weight.ndim] for weight in matrices)
    parts = {corner.float().cpu().numpy().tobytes() for corner in corners}
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:16]


def _sketch(adapter: Adapter, tokens: list[int]) -> Float[Tensor, "layer pos 4"]:
    """The residual stream, in a form that is comparable across classes and devices."""
    store: dict[int, Tensor] = {}
    adapter.run([tokens], hooks=hooks.capture(store))
    residual = stack_layers(store)[0].float()
    sums = torch.stack([part.sum(-1) for part in residual.tensor_split(4, dim=-1)], dim=-1)
    return sums / residual.norm(dim=-1, keepdim=True)


def _rounded(values: Tensor) -> list[float]:
    return [round(value, 6) for value in values.flatten().tolist()]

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
from anchorlens.models.checks import sample_tokens, tolerance
from anchorlens.models.loading import DTYPES
from anchorlens.models.user_hooks import TRIAL_LENGTH, UserHooks, editing_hooks
from anchorlens.models.weights import hash_weights
from anchorlens.text.positions import encode


def identify(user_hooks: UserHooks, text: str = "") -> dict[str, Any]:
    """The model under these hooks. If there are any, it is also sketched on `text`, a sample of the run's."""
    adapter, about = user_hooks.adapter, user_hooks.adapter.describe()
    local = Path(about["name"]).absolute() if Path(about["name"]).is_dir() else None
    length = min(TRIAL_LENGTH, adapter.n_ctx)
    long = (encode(adapter.tokenizer, text).ids + sample_tokens(adapter, length))[:length]
    return about | {
        "name": local.name if local else about["name"],
        "source": str(local or about["name"]),
        "architecture": adapter.architecture,
        "model_class": type(adapter.model).__name__,
        "transformer_lens": version("transformer-lens"),
        "dtype": str(adapter.dtype).removeprefix("torch."),
        "device": adapter.device.type,
        **{name: getattr(adapter, name) for name in ("n_layers", "n_heads", "d_model", "n_ctx")},
        "weights": _corners_digest(adapter),
        "all_weights": hash_weights(adapter.network),
        "hooks": user_hooks.record(),
        "signature": _rounded(_sketch(adapter, sample_tokens(adapter, 8))[:, -1]),
        "hooks_text": text if user_hooks.active else "",
        "hooks_signature": _rounded(_sketch(adapter, long)[-1].sum(-1)) if user_hooks.active else [],
    }


def difference(recorded: dict[str, Any], found: dict[str, Any], *, any_dtype: bool = False) -> str | None:
    """How the model `found` differs from the `recorded` one, or None. Names do not count: folders move."""
    for key in ("n_layers", "d_model", *([] if any_dtype else ["dtype"])):
        if recorded[key] != found[key]:
            return f"its {key} is {found[key]}, not {recorded[key]}"
    if all(recorded[key] == found[key] for key in ("model_class", "transformer_lens", "dtype")):
        for key in ("weights", "all_weights"):
            if recorded.get(key) and found[key] and recorded[key] != found[key]:
                return "its weights differ"
    names = [{hook["name"] for hook in one.get("hooks", [])} for one in (recorded, found)]
    for verb, unmatched in (
        ("lacks", editing_hooks(recorded) - names[1]),
        ("has", editing_hooks(found) - names[0]),
    ):
        if unmatched:
            return f"it {verb} the hook {min(unmatched)}"
    allowed = max(tolerance(DTYPES.get(model["dtype"], torch.float32)) for model in (recorded, found))
    for key in ("signature", "hooks_signature") if all(names) else ("signature",):
        old, new = torch.tensor(recorded[key]), torch.tensor(found[key])
        order = 2 if key == "signature" else torch.inf  # a hook may change few positions
        if old.shape != new.shape or not (old - new).norm(order) <= allowed * old.norm(order):
            return "its activations differ, through other weights, weight processing or hooks"
    return None


def _corners_digest(adapter: Adapter) -> str | None:
    """A hash of a few entries of each matrix: all that older folders and detectors have to compare."""
    matrices = [weight.detach() for weight in adapter.network.parameters() if weight.ndim >= 2]
    if any(weight.is_meta for weight in matrices):
        return None
    parts = {weight[(slice(0, 8),) * weight.ndim].float().cpu().numpy().tobytes() for weight in matrices}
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

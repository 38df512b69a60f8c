"""What a run records of its model, and whether another model is the same one."""

import hashlib
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from anchorlens import hooks
from anchorlens.models.adapter import Adapter
from anchorlens.models.checks import sample_tokens, tolerance
from anchorlens.models.loading import DTYPES
from anchorlens.models.rows import stack_layers


def identify(adapter: Adapter) -> dict[str, Any]:
    return {
        **adapter.describe(),
        "architecture": adapter.architecture,
        "model_class": type(adapter.model).__name__,
        "transformer_lens": version("transformer-lens"),
        "dtype": str(adapter.dtype).removeprefix("torch."),
        "n_layers": adapter.n_layers,
        "n_heads": adapter.n_heads,
        "d_model": adapter.d_model,
        "weights": _weights_digest(adapter),
        "signature": _signature(adapter),
    }


def difference(recorded: dict[str, Any], found: dict[str, Any]) -> str | None:
    """How the model `found` differs from the `recorded` one, or None. Names do not count: folders move."""
    for key in ("n_layers", "d_model"):
        if recorded[key] != found[key]:
            return f"its {key} is {found[key]}, not {recorded[key]}"
    comparable = all(recorded[key] == found[key] for key in ("model_class", "transformer_lens", "dtype"))
    if comparable and recorded["weights"] and found["weights"] and recorded["weights"] != found["weights"]:
        return "its weights differ"
    allowed = max(tolerance(DTYPES.get(model["dtype"], torch.float32)) for model in (recorded, found))
    old, new = torch.tensor(recorded["signature"]), torch.tensor(found["signature"])
    if not (old - new).norm() <= allowed * old.norm():
        return "its activations differ, through other weights, weight processing or hooks"
    return None


def _weights_digest(adapter: Adapter) -> str | None:
    """A hash of a few entries of each block matrix, in no order, which tells light fine-tunes apart."""
    parts = set()
    for weight in adapter.network.parameters():
        if weight.is_meta:
            return None
        if weight.ndim >= 2:
            corner = weight.detach()[(slice(0, 8),) * weight.ndim]
            parts.add(corner.float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:16]


def _signature(adapter: Adapter) -> list[float]:
    """A sketch of the residual stream on fixed tokens, which is comparable across classes and devices."""
    store: dict[int, Tensor] = {}
    adapter.run([sample_tokens(adapter, 8)], hooks=hooks.capture(store, positions=[7]))
    residual = stack_layers(store)[0, :, 0].float()
    sums = torch.stack([part.sum(-1) for part in residual.tensor_split(4, dim=-1)], dim=-1)
    return [round(value, 6) for value in (sums / residual.norm(dim=-1, keepdim=True)).flatten().tolist()]

"""How far two routes to one activation may differ through rounding alone."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding can explain."""
    return {torch.bfloat16: 0.1, torch.float16: 0.02}.get(dtype, 0.003)


def are_close(
    actual: Float[Tensor, "*batch feature"], expected: Float[Tensor, "*batch feature"], dtype: torch.dtype
) -> bool:
    gap = (actual.float() - expected.float()).norm(dim=-1)
    return bool((gap <= tolerance(dtype) * expected.float().norm(dim=-1)).all())


def coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=tolerance)


def recorded_precision(model: dict[str, Any]) -> torch.dtype:
    """The coarsest dtype that a recorded model computes in. Its quantised layers may have one of their own."""
    names = (model["dtype"], model.get("quantisation", {}).get("compute_dtype", model["dtype"]))
    return coarsest(getattr(torch, name, torch.float32) for name in names)

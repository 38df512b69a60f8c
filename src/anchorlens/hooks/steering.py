"""Hooks that add a direction to the residual stream, or remove it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import SITES, STEERING_MODES, Site, SteeringMode
from anchorlens.hooks.uploading import upload
from anchorlens.hooks.wiring import Hooks, PositionLists, Positions, Wiring

Residual = Float[Tensor, "batch pos d_model"]


def steer(
    vector: Float[Tensor, "*batch d_model"],
    *,
    layers: Iterable[int] | int,
    positions: Positions | None = None,
    mode: SteeringMode = "add",
    site: Site = "resid_post",
    cached: int = 0,
) -> Hooks:
    """Add `vector` to the residual stream, or remove all that lies along it.

    The vector is added as it is. [`Steer`][anchorlens.Steer] scales one by the spread of a study's activations.

    Args:
        vector: One for all rows, as [d_model], or one per row, as [batch, d_model].
        layers: Where to steer, counted from 0.
        positions: The positions to steer. By default all, generated ones too.
        mode: "add", or "remove", for which the vector's length plays no part.
        site: "resid_post" (a block's output), or "attn_out" or "mlp_out" (what its parts add to the stream).
        cached: The length of a key-value cache that you filled without these hooks.
    """
    check_choice("mode", mode, STEERING_MODES)
    check_choice("site", site, ("resid_pre", *SITES))
    vectors = as_vectors("vector", vector)
    if mode == "remove" and not vectors.any(-1).all():
        raise AnchorlensError("vector is 0, which has no direction to remove.")
    chosen = None if positions is None else PositionLists("positions", positions)
    wiring = Wiring(site, layers, cached, chosen)
    if chosen:
        chosen.check_not_cached(wiring.cached)
    on_host = vectors.detach().cpu()

    def act(residual: Residual, layer: int, start: int) -> Residual:
        batch, length, d_model = residual.shape
        if vectors.shape not in ((1, d_model), (batch, d_model)):
            raise AnchorlensError(
                f"vector has shape {list(vectors.squeeze(0).shape)}, not [{d_model}] or [{batch}, {d_model}]."
            )
        if mode == "add":
            check_fits("vector", on_host, residual.dtype)
        edited = steered(residual, vectors[:, None], mode)
        if chosen is None:
            return edited
        is_chosen = chosen.marks(batch, start + length)[:, start:, None]
        return torch.where(upload(is_chosen, residual.device), edited, residual)

    return wiring.hooks(act, needs_start=chosen is not None)


def steered(residual: Residual, vector: Float[Tensor, "*batch d_model"], mode: SteeringMode) -> Residual:
    """Computed in float32 or better, and rounded once."""
    precise = residual.to(torch.promote_types(residual.dtype, torch.float32))
    if mode == "add":
        return (precise + upload(vector.to(precise.dtype), residual.device)).to(residual.dtype)
    direction = upload(unit(vector).to(precise.dtype), residual.device)
    along = (precise * direction).sum(-1, keepdim=True)
    return (precise - along * direction).to(residual.dtype)


def unit(vector: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
    scaled = vector / vector.abs().amax(-1, keepdim=True)  # so that no square overflows, or rounds to 0
    return scaled / scaled.norm(dim=-1, keepdim=True)


def as_vectors(name: str, given: Any) -> Float[Tensor, "#batch d_model"]:
    """A tensor, an array or a list of finite numbers, as rows."""
    misfit = AnchorlensError(f"{name} must be a tensor of d_model numbers, not a {type(given).__name__}.")
    if isinstance(given, Mapping):
        raise misfit
    try:
        vectors = given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise misfit from None
    if vectors.ndim not in (1, 2) or not vectors.numel():
        raise AnchorlensError(
            f"{name} must be a tensor of d_model numbers, not of shape {list(vectors.shape)}."
        )
    if not vectors.isfinite().all():
        raise AnchorlensError(f"{name} holds NaN or an infinity.")
    return torch.atleast_2d(vectors.to(torch.promote_types(vectors.dtype, torch.float32)))


def check_fits(what: str, vectors: Float[Tensor, "*batch d_model"], dtype: torch.dtype) -> None:
    """A norm layer squares its input. If that overflows it gives zeros, and the model answers with no sign of it."""
    vectors = vectors.double()
    fits_dtype = vectors.abs().max() < torch.finfo(dtype).max / 2
    fits_norm = vectors.square().sum(-1).max() < torch.finfo(torch.float32).max / 2**20
    if not (fits_dtype and fits_norm):
        raise AnchorlensError(
            f"{what} is too large: it overflows a model that computes in {str(dtype).removeprefix('torch.')}."
        )

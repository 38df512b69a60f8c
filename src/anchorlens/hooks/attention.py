"""Hooks that edit attention edges, as in Geva et al. (arXiv:2304.14767) and Luo et al. (arXiv:2601.07422)."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import MODES, Mode
from anchorlens.hooks.wiring import Hooks, PositionLists, Positions, Wiring, some_indices

Attention = Float[Tensor, "batch head query key"]


def knockout(
    keys: Positions,
    *,
    layers: Iterable[int] | int | None = None,
    queries: Positions | None = None,
    heads: Iterable[int] | int | None = None,
    mode: Mode = "mask",
    cached: int = 0,
) -> Hooks:
    """Stop later positions from attending to `keys`. A token always still sees itself.

    With `mode="mask"` the edges are masked before the softmax, so their attention goes to the remaining keys in
    proportion. With `mode="zero"` they are cleared after it: the attention is lost, and the blocked tokens still
    act through the softmax's denominator. Blocking key 1 of three, where attention was even:

        clean            mask             zero
        1    0    0      1    0    0      1    0    0
        1/2  1/2  0      1/2  1/2  0      1/2  1/2  0
        1/3  1/3  1/3    1/2  0    1/2    1/3  0    1/3

    Args:
        keys: The positions to hide.
        layers: Where to hide them, counted from 0. All layers by default.
        queries: The positions to hide them from. By default every later one, including tokens generated later.
        heads: The query heads to hide them from. All by default.
        mode: "mask" or "zero".
        cached: The length of a key-value cache that you filled without these hooks.
    """
    check_choice("mode", mode, MODES)
    if heads is None:
        return block(keys, queries, None, mode, layers, cached)
    chosen = [some_indices("heads", heads)]
    return block(keys, queries, lambda layer: chosen, mode, layers, cached)


def block(
    keys: Positions,
    queries: Positions | None,
    heads: Callable[[int], Sequence[Sequence[int]]] | None,
    mode: Mode,
    layers: Iterable[int] | int | None,
    cached: int,
) -> Hooks:
    """`knockout`, where `heads(layer)` gives one list of heads for the batch, or one per row."""
    edges = _Edges(keys, queries)
    blocked_value = -torch.inf if mode == "mask" else 0.0

    def fill(attention: Attention, layer: int, start: int) -> Attention:
        blocked = edges.select(attention, start)
        if heads is not None:
            blocked = blocked & _head_marks(heads(layer), attention.shape[1]).to(blocked.device)
        elif attention.stride(1) == 0:  # fused attention's mask, which stays one for all heads
            return attention[:, :1].masked_fill(blocked, blocked_value).expand_as(attention)
        return attention.masked_fill(blocked, blocked_value)

    site = "attn_scores" if mode == "mask" else "pattern"
    return Wiring(site, layers, cached, edges.keys, edges.queries).hooks(fill)


def fade(
    keys: Positions,
    queries: Positions | None,
    gates: Float[Tensor, "batch layer head"],
    mode: Mode,
    cached: int,
) -> Hooks:
    """A knockout by degrees, from layer 0 up: a head's pattern becomes (1 − gate)·clean + gate·knocked out."""
    edges = _Edges(keys, queries)
    layers = range(gates.shape[1])
    masked: dict[int, Tensor] = {}  # by layer, the pattern under a full knockout in "mask" mode

    def renormalise(scores: Attention, layer: int, start: int) -> None:
        # From the scores: in a head that looks at nothing else, the pattern's other weights round to 0.
        masked[layer] = scores.float().masked_fill(edges.select(scores, start), -torch.inf).softmax(-1)

    def blend(pattern: Attention, layer: int, start: int) -> Attention:
        clean = pattern.float()
        gate = gates[:, layer, :, None, None].to(pattern.device)
        knocked = masked.pop(layer) if mode == "mask" else clean.masked_fill(edges.select(clean, start), 0)
        return torch.lerp(clean, knocked, gate).to(pattern.dtype)

    hooks: Hooks = []
    if mode == "mask":
        hooks += Wiring("attn_scores", layers, cached).hooks(renormalise)
    return hooks + Wiring("pattern", layers, cached).hooks(blend)


def reweight(
    keys: Positions,
    *,
    queries: Positions,
    gate: float | Sequence[float] | Float[Tensor, " batch"],
    a: Sequence[float] | Float[Tensor, " layer"],
    b: Sequence[float] | Float[Tensor, " layer"],
    cached: int = 0,
) -> Hooks:
    """Multiply attention from `queries` to `keys` by 1 + gate·a[layer] − (1 − gate)·b[layer].

    The pattern is scaled after the softmax and not renormalised, so a = b = 0 is the plain pass.

    Args:
        keys: The question's positions.
        queries: The answer's positions.
        gate: The predicted probability that the example is Q-anchored: one number, or one per row.
        a: How much to amplify, one number per layer from layer 0. Later layers are left alone.
        b: How much to damp, like `a`.
        cached: The length of a key-value cache that you filled without these hooks.
    """
    edges = _Edges(keys, queries)
    amplify = torch.as_tensor(a)
    damp = torch.as_tensor(b)
    gates = torch.as_tensor(gate).reshape(-1, 1, 1, 1)
    if amplify.ndim != 1 or amplify.shape != damp.shape or not len(amplify):
        raise AnchorlensError("a and b must each hold one number per layer, for the same layers.")

    def scale(pattern: Attention, layer: int, start: int) -> Attention:
        if len(gates) not in (1, len(pattern)):
            raise AnchorlensError(f"gate has {len(gates)} rows, but the batch has {len(pattern)}.")
        p_question = gates.to(pattern.device)
        up = amplify[layer].to(pattern.device)
        down = damp[layer].to(pattern.device)
        scaled = (pattern * (1 + p_question * up - (1 - p_question) * down)).to(pattern.dtype)
        return torch.where(edges.select(pattern, start), scaled, pattern)

    return Wiring("pattern", range(len(amplify)), cached, edges.keys, edges.queries).hooks(scale)


class _Edges:
    """The edges from some queries to earlier keys."""

    def __init__(self, keys: Positions, queries: Positions | None) -> None:
        self.keys = PositionLists("keys", keys)
        self.queries = None if queries is None else PositionLists("queries", queries)
        if self.queries is not None:
            _check_order(self.keys, self.queries)
        self._mask: Tensor | None = None
        self._mask_inputs: object = None

    def select(self, attention: Attention, start: int) -> Bool[Tensor, "#batch 1 query key"]:
        # Every layer asks for the same mask. One made in inference mode cannot serve a later backward pass.
        positions = (self.keys.lists, self.queries and self.queries.lists)
        inputs = (positions, attention.shape, attention.device, torch.is_inference_mode_enabled())
        if self._mask is None or self._mask_inputs != inputs:
            self._mask = self._build(attention.shape, start).to(attention.device)
            self._mask_inputs = inputs
        return self._mask

    def _build(self, shape: torch.Size, start: int) -> Bool[Tensor, "#batch 1 query key"]:
        batch, _, _, length = shape
        edges = torch.arange(start, length)[:, None] > torch.arange(length)
        edges = edges & rearrange(self.keys.marks(batch, length), "batch key -> batch 1 1 key")
        if self.queries is not None:
            marks = self.queries.marks(batch, length)[:, start:]
            edges = edges & rearrange(marks, "batch query -> batch 1 query 1")
        return edges


def _check_order(keys: PositionLists, queries: PositionLists) -> None:
    if keys.per_row or queries.per_row:
        return  # those of another batch may have edges
    if keys.flat and queries.flat and max(queries.flat) <= min(keys.flat):
        warnings.warn(
            "No query comes after a key, so the hook does nothing. The keys are the earlier tokens.",
            stacklevel=2,
        )


def _head_marks(heads: Sequence[Sequence[int]], count: int) -> Bool[Tensor, "#batch head 1 1"]:
    last = max((head for row in heads for head in row), default=0)
    if last >= count:
        raise AnchorlensError(f"There is no head {last}: the heads are 0 to {count - 1}.")
    marks = [[head in row for head in range(count)] for row in heads]
    return torch.tensor(marks)[..., None, None]

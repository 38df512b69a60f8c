"""Hooks that edit attention edges, as in Geva et al. (arXiv:2304.14767) and Luo et al. (arXiv:2601.07422)."""

from collections.abc import Callable, Iterable, Sequence

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import MODES, Mode
from anchorlens.hooks.wiring import Hooks, Positions, Rows, Wiring, indices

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
    chosen = None if heads is None else [indices("heads", heads)]
    return block(keys, queries, None if chosen is None else lambda layer: chosen, mode, layers, cached)


def block(
    keys: Positions,
    queries: Positions | None,
    heads: Callable[[int], Sequence[Sequence[int]]] | None,
    mode: Mode,
    layers: Iterable[int] | int | None,
    cached: int,
) -> Hooks:
    """`knockout`, where `heads(layer)` gives one list of heads for the batch, or one per row."""
    edges, blocked_value = _Edges(keys, queries), -torch.inf if mode == "mask" else 0.0

    def fill(attention: Attention, layer: int, start: int) -> Attention:
        blocked = edges.select(attention, start)
        if heads is not None:
            blocked = blocked & _head_marks(heads(layer), attention.shape[1]).to(blocked.device)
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
    edges, layers, masked = _Edges(keys, queries), range(gates.shape[1]), dict[int, Tensor]()

    def renormalise(scores: Attention, layer: int, start: int) -> None:
        # From the scores: in a head that looks at nothing else, the pattern's other weights round to 0.
        masked[layer] = scores.float().masked_fill(edges.select(scores, start), -torch.inf).softmax(-1)

    def blend(pattern: Attention, layer: int, start: int) -> Attention:
        clean, gate = pattern.float(), gates[:, layer, :, None, None].to(pattern.device)
        knocked = masked.pop(layer) if mode == "mask" else clean.masked_fill(edges.select(clean, start), 0)
        return torch.lerp(clean, knocked, gate).to(pattern.dtype)

    first = Wiring("attn_scores", layers, cached).hooks(renormalise) if mode == "mask" else []
    return first + Wiring("pattern", layers, cached).hooks(blend)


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
    amplify, damp, gates = torch.as_tensor(a), torch.as_tensor(b), torch.as_tensor(gate).reshape(-1, 1, 1, 1)
    if amplify.ndim != 1 or amplify.shape != damp.shape:
        raise AnchorlensError("a and b must each hold one number per layer, for the same layers.")

    def scale(pattern: Attention, layer: int, start: int) -> Attention:
        if len(gates) not in (1, len(pattern)):
            raise AnchorlensError(f"gate has {len(gates)} rows, but the batch has {len(pattern)}.")
        g, up, down = (part.to(pattern.device) for part in (gates, amplify[layer], damp[layer]))
        scaled = (pattern * (1 + g * up - (1 - g) * down)).to(pattern.dtype)
        return torch.where(edges.select(pattern, start), scaled, pattern)

    return Wiring("pattern", range(len(amplify)), cached, edges.keys, edges.queries).hooks(scale)


class _Edges:
    """The edges from some queries to earlier keys."""

    def __init__(self, keys: Positions, queries: Positions | None) -> None:
        self.keys = Rows("keys", keys)
        self.queries = None if queries is None else Rows("queries", queries)
        self._last: tuple[object, Tensor] | None = None

    def select(self, attention: Attention, start: int) -> Bool[Tensor, "#batch 1 query key"]:
        # Every layer asks for the same mask. One made in inference mode cannot serve a later backward pass.
        positions = (self.keys.lists, self.queries and self.queries.lists)
        layout = (positions, attention.shape, attention.device, torch.is_inference_mode_enabled())
        if self._last is None or self._last[0] != layout:
            self._last = (layout, self._build(attention.shape, start).to(attention.device))
        return self._last[1]

    def _build(self, shape: torch.Size, start: int) -> Bool[Tensor, "#batch 1 query key"]:
        batch, _, _, length = shape
        edges = torch.arange(start, length)[:, None] > torch.arange(length)
        edges = edges & rearrange(_marks(self.keys, batch, length), "batch key -> batch 1 1 key")
        if self.queries is not None:
            marks = _marks(self.queries, batch, length)[:, start:]
            edges = edges & rearrange(marks, "batch query -> batch 1 query 1")
        return edges


def _head_marks(heads: Sequence[Sequence[int]], count: int) -> Bool[Tensor, "#batch head 1 1"]:
    if (last := max((head for own in heads for head in own), default=0)) >= count:
        raise AnchorlensError(f"There is no head {last}: the heads are 0 to {count - 1}.")
    return torch.tensor([[head in own for head in range(count)] for own in heads])[..., None, None]


def _marks(rows: Rows, batch: int, length: int) -> Bool[Tensor, "#batch pos"]:
    rows.check(batch, length)
    marks = torch.zeros(len(rows.lists), length, dtype=torch.bool)
    marks[[row for row, positions in enumerate(rows.lists) for _ in positions], rows.flat] = True
    return marks

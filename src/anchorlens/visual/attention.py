"""Attention patterns drawn by circuitsvis, the clean pass beside the knocked-out one.

We use circuitsvis's bundled script and not its Python wrappers, which escape nothing, load from a CDN,
contact google.com when displayed, and import torch.
"""

from collections.abc import Collection, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from jaxtyping import Float, UInt32

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.html import Html, pack, render, script
from anchorlens.visual.lettering import shorten
from anchorlens.visual.tokens import mark_tokens

Pattern = Float[np.ndarray, "head query key"] | Sequence[Sequence[Sequence[float]]]
BothPasses = Float[np.ndarray, "2 head query key"]

_FEWEST_FOLDED = 4


def attention_view(
    tokens: Sequence[str],
    clean: Pattern,
    knocked_out: Pattern,
    *,
    question_positions: Sequence[int],
    answer_positions: Sequence[int],
    layer: int,
    heads: Sequence[int],
    blocks_context: bool = False,
    model: str = "",
    chosen: str = "as asked for",
    where: str = "in every layer and head",
    blocked_heads: Collection[int] | None = None,
    shared: int = 0,
    first: int = 0,
) -> Html:
    """Show one layer's attention in both passes.

    `heads` numbers the first axis of the two arrays, and `chosen` says how they were picked. The knockout acts `where`
    it says, and at this layer in `blocked_heads`. The first `shared` tokens are folded. `first` is their position.
    """
    weights = _checked_weights(clean, knocked_out, shape=(len(heads), len(tokens), len(tokens)))
    blocked_name = "blocked" if blocks_context else "question"
    marked_tokens = mark_tokens(tokens, {blocked_name: question_positions, "answer": answer_positions})
    blocked = sorted(map(int, question_positions))
    hides_a_blocked_token = any(position < shared for position in blocked)
    if shared < _FEWEST_FOLDED or hides_a_blocked_token:
        shared = 0

    place = f"{model}, layer {layer}" if model else f"Layer {layer}"
    knockout = "Nothing is knocked out here"
    if blocked:
        knockout = f"Knocked out: “{_quote(tokens, blocked)}”, {where}"
    is_head_blocked = [blocked_heads is None or head in blocked_heads for head in heads]
    body = render(
        "attention.html",
        caption=f"{place}. {knockout}. Heads: {chosen}.",
        layout={"size": len(tokens), "shared": shared, "blocked": blocked, "blockedHeads": is_head_blocked},
        tokens=marked_tokens,
        weights=pack(_three_digits(weights).tobytes()),
        layer=layer,
        heads=list(heads),
        first_head=_head_to_show(heads, blocked_heads),
        shared=shared,
        first=first,
    )
    scripts = (script("unpack.js"), _circuitsvis(), script("attention.js"))
    return Html(body, f"Attention at layer {layer}", scripts)


def _head_to_show(heads: Sequence[int], blocked_heads: Collection[int] | None) -> int | None:
    """The mean of all heads would hide an edit of a few. None is that mean."""
    edited = [head for head in heads if head in (blocked_heads or ())]
    return edited[0] if 0 < len(edited) < len(heads) else None


def _checked_weights(clean: Pattern, knocked_out: Pattern, shape: tuple[int, int, int]) -> BothPasses:
    if 0 in shape:
        raise AnchorlensError("An attention view needs at least one token and one head.")
    patterns = {"clean": np.asarray(clean, dtype="<f4"), "knocked_out": np.asarray(knocked_out, dtype="<f4")}
    for name, pattern in patterns.items():
        if pattern.shape != shape:
            raise AnchorlensError(
                f"{name} must have the shape [head, query, key] = {list(shape)}, not {list(pattern.shape)}."
            )
        if not np.isfinite(pattern).all():
            raise AnchorlensError(f"{name} holds attention weights that are not finite.")
    return np.stack(list(patterns.values()))


def _quote(tokens: Sequence[str], positions: Sequence[int]) -> str:
    """The text of the tokens at these positions, with an ellipsis for each gap."""
    text = ""
    for position in positions:
        if position - 1 in positions:
            text += tokens[position]
        else:
            text += " … " + tokens[position].lstrip()
    return shorten(text.strip(" …"), 80)


def _three_digits(weights: BothPasses) -> UInt32[np.ndarray, "2 head query key"]:
    """Round off float32's 12 lowest bits: it compresses better, and a tiny weight does not become 0."""
    return (weights.view("<u4") + np.uint32(0x800)) & np.uint32(0xFFFFF000)


@cache
def _circuitsvis() -> str:
    path = distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")
    bundle = Path(str(path)).read_bytes()
    code = bundle.partition(b"//# sourceMappingURL")[0]  # or the browser's tools would ask for the map
    return f'<script>window.anchorlensCircuitsVis = "{pack(code)}";</script>'

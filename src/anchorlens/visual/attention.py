"""Attention patterns drawn by circuitsvis, the clean pass beside the knocked-out one.

We use circuitsvis's bundled script and not its Python wrappers, which escape nothing, load from a CDN,
contact google.com when displayed, and import torch.
"""

from collections.abc import Collection, Sequence
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from jaxtyping import Float

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.html import Html, pack, render, script
from anchorlens.visual.lettering import shorten
from anchorlens.visual.tokens import mark_tokens

Pattern = Float[np.ndarray, "head query key"] | Sequence[Sequence[Sequence[float]]]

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
    shape = (len(heads), len(tokens), len(tokens))
    passes = [np.asarray(pattern, dtype="<f4") for pattern in (clean, knocked_out)]
    if 0 in shape:
        raise AnchorlensError("An attention view needs at least one token and one head.")
    for name, pattern in zip(["clean", "knocked_out"], passes, strict=True):
        if pattern.shape != shape:
            raise AnchorlensError(
                f"{name} must have the shape [head, query, key] = {list(shape)}, not {list(pattern.shape)}."
            )
        if not np.isfinite(pattern).all():
            raise AnchorlensError(f"{name} holds attention weights that are not finite.")

    spans = {"blocked" if blocks_context else "question": question_positions, "answer": answer_positions}
    marked, blocked = mark_tokens(tokens, spans), sorted(map(int, question_positions))
    shared = shared if _FEWEST_FOLDED <= shared <= min(blocked, default=shared) else 0
    words = "".join(tokens[at] if at - 1 in blocked else " … " + tokens[at].lstrip() for at in blocked)
    hidden = (
        f"Knocked out: “{shorten(words.strip(' …'), 80)}”, {where}"
        if blocked
        else "Nothing is knocked out here"
    )
    is_blocked = [blocked_heads is None or head in blocked_heads for head in heads]
    body = render(
        "attention.html",
        caption=f"{model}{', layer' if model else 'Layer'} {layer}. {hidden}. Heads: {chosen}.",
        layout={"size": len(tokens), "shared": shared, "blocked": blocked, "blockedHeads": is_blocked},
        tokens=marked,
        weights=pack(_three_digits(np.stack(passes)).tobytes()),
        layer=layer,
        heads=list(heads),
        shared=shared,
        first=first,
    )
    return Html(
        body, f"Attention at layer {layer}", (script("unpack.js"), _circuitsvis(), script("attention.js"))
    )


def _three_digits(weights: np.ndarray) -> np.ndarray:
    """Round off float32's 12 lowest bits: it compresses better, and a tiny weight does not become 0."""
    return (weights.view("<u4") + np.uint32(0x800)) & np.uint32(0xFFFFF000)


@cache
def _circuitsvis() -> str:
    bundle = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js"))).read_bytes()
    code = bundle.partition(b"//# sourceMappingURL")[0]  # or the browser's tools would ask for the map
    return f'<script>window.anchorlensCircuitsVis = "{pack(code)}";</script>'

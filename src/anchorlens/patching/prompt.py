"""Knockout and attention for a single prompt.

Knockout in a window of layers is from Geva et al., "Dissecting Recall of Factual Associations" (arXiv:2304.14767).
"""

from collections.abc import Sequence

import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example
from anchorlens.core.progress import Progress
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block
from anchorlens.engine.patterns import attention_patterns
from anchorlens.patching.measure import Measure, compare, sweep, windows
from anchorlens.text.positions import token_labels
from anchorlens.visual.attention import attention_view
from anchorlens.visual.html import Html


def knockout_windows(engine: Engine, example: Example, width: int) -> pd.DataFrame:
    """One row for each layer, with the answer's probability when the `width` layers round it are knocked out."""
    measure = Measure(range(engine.adapter.n_layers))
    swept = windows(measure.layers, width)
    blocked = measure.ask(example, _block(engine, example, measure))
    before, *after = sweep(engine, [blocked], swept, measure.readout)[0].exp().tolist()
    rows = [(layer, window[0], window[-1], before, after[layer]) for layer, window in enumerate(swept)]
    return pd.DataFrame(rows, columns=["layer", "first_layer", "last_layer", "before", "after"])


def head_effects(engine: Engine, example: Example, measure: Measure, progress: Progress) -> pd.DataFrame:
    """The change in the score when the knockout is made in each head alone."""
    block = _block(engine, example, measure)
    heads = range(engine.adapter.n_heads)
    rows = []
    with progress.bar("Knocking out heads", len(measure.layers), "layer") as bar:
        for layer in measure.layers:
            edits = [block.in_heads([(layer, head)]) for head in heads]
            before, *after = compare(engine, [measure.ask(example)], [edits], measure.readout)[0].tolist()
            rows += [(layer, head, after[head] - before) for head in heads]
            bar.update()
    return pd.DataFrame(rows, columns=["layer", "head", "effect"])


def _block(engine: Engine, example: Example, measure: Measure) -> Block:
    if min(example.blocked_positions) >= measure.as_read(example).probe_position:
        raise AnchorlensError(
            "Nothing that is read comes after the words to knock out, and a token always sees itself, so no "
            "knockout can change the result. Put more text after them."
        )
    return Block(example.blocked_positions, engine.mode)


def attention_of(
    engine: Engine,
    example: Example,
    layer: int,
    heads: Sequence[int],
    model: str,
    *,
    chosen: str = "as asked for",
    block: Block | None = None,
) -> Html:
    """Some heads of one layer, clean beside knocked out. `block` narrows the knockout to some layers or heads."""
    clean, knocked_out = attention_patterns(engine, example, layer, block=block)[:, list(heads)].numpy()
    blocked_heads: Sequence[int] = range(engine.adapter.n_heads)
    which_heads = "every head"
    if block and block.heads:
        blocked_heads = sorted({head for _, head in block.heads})
        noun = "heads" if len(blocked_heads) > 1 else "head"
        which_heads = f"{noun} {', '.join(map(str, blocked_heads))}"
    which_layers = "every layer"
    if block and block.layers:
        which_layers = f"layers {block.layers[0]} to {block.layers[-1]}"
        if layer not in block.layers:
            blocked_heads = ()
    return attention_view(
        token_labels(engine.adapter.tokenizer, example.token_ids)[: clean.shape[-1]],
        clean,
        knocked_out,
        question_positions=list(example.blocked_positions),
        answer_positions=example.answer_positions,
        layer=layer,
        heads=list(heads),
        blocks_context=example.blocked_positions != example.question_positions,
        model=model,
        chosen=f"all {len(heads)} of this layer" if len(heads) == engine.adapter.n_heads else chosen,
        where=f"in {which_layers}, in {which_heads}",
        blocked_heads=blocked_heads,
        shared=example.own_start(),
    )

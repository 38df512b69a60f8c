"""One example's attention, clean beside knocked out."""

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.example import Example
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Attention


def attention_patterns(
    engine: Engine, example: Example, layer: int, last: int = 0, block: Block | None = None
) -> Float[Tensor, "2 head query key"]:
    """One layer's pattern up to the answer's end, for all queries or the `last` ones.

    The knockout is `block`, or else that of the example's blocked positions in every layer.
    """
    if block is None and example.blocked_positions:
        block = Block(example.blocked_positions, engine.mode)
    tokens = example.token_ids[: max(example.answer_positions) + 1]
    queries = tuple(range(len(tokens))[-last:])
    passes = [Pass(tokens, edit, queries) for edit in (None, block)]
    return torch.cat(engine.run(passes, Attention(layers=[layer])))

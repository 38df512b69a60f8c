"""One sequence's attention patterns."""

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.models.engine import Engine
from anchorlens.models.rows import Ids, stack_layers


def attention_patterns(
    engine: Engine, tokens: Ids, blocked: Ids, layer: int
) -> Float[Tensor, "2 head query key"]:
    """One layer's pattern, clean and with `blocked` knocked out in all layers up to it."""
    store: dict[int, Tensor] = {}
    edits = hooks.knockout([[], list(blocked)], mode=engine.mode) + hooks.capture(
        store, "pattern", layers=layer
    )
    engine.adapter.run([list(tokens)] * 2, hooks=edits, until=layer)
    return store[layer].float().cpu()


def attention_between(engine: Engine, tokens: Ids, queries: Ids, keys: Ids) -> Float[Tensor, "layer head"]:
    """Each head's attention to all of `keys`, on average over `queries`."""

    class Totals(dict[int, Tensor]):  # keeps a number a head, since whole patterns of a long prompt are large
        def __setitem__(self, layer: int, pattern: Tensor) -> None:
            super().__setitem__(
                layer, pattern[:, :, list(queries)][..., list(keys)].to(torch.float32).sum(-1).mean(-1)
            )

    totals = Totals()
    engine.adapter.run([list(tokens)], hooks=hooks.capture(totals, "pattern"))
    return stack_layers(totals)[0]

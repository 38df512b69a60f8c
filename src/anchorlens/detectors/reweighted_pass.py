"""Passes with attention from answer to question reweighted, under several sets of strengths at once.

Reweighting changes only the answer's rows of attention. So a batch holds examples whose answers start at the
same position: what precedes it is computed once, without gradients, and the answers once for each variant.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.hooks.wiring import Hooks
from anchorlens.models.adapter import Past
from anchorlens.models.engine import Engine
from anchorlens.models.rows import pad

_BATCH = 16


@dataclass(frozen=True)
class Passage:
    """An example's tokens up to the probed one, and the edges to reweight."""

    tokens: list[int]
    question: list[int]
    answer: list[int]

    @classmethod
    def of(cls, example: Any) -> "Passage":
        parts = (
            example.token_ids[: example.probe_position + 1],
            example.blocked_positions,
            example.answer_positions,
        )
        return cls(*([int(value) for value in part] for part in parts))


@dataclass(frozen=True)
class Variant:
    """The strengths a and b for layers 0 up to the one that is read, and every example's gate."""

    strengths: Float[Tensor, "2 layer"]
    gate: Float[np.ndarray, " example"]

    @property
    def layer(self) -> int:
        return self.strengths.shape[1] - 1


def batches(passages: Sequence[Passage]) -> list[list[int]]:
    """Indices of examples whose answers start together and have similar lengths, whatever the row order."""
    groups = defaultdict(list)
    for index in sorted(range(len(passages)), key=lambda at: (len(passages[at].tokens), passages[at].tokens)):
        start = passages[index].answer[0]
        groups[start, (len(passages[index].tokens) - start) // 5].append(index)
    return [
        members[first : first + _BATCH]
        for _, members in sorted(groups.items())
        for first in range(0, len(members), _BATCH)
    ]


def read(
    engine: Engine,
    site: str,
    passages: Sequence[Passage],
    variants: Sequence[Variant],
    cells: Sequence[tuple[int, int]],
    *,
    grad: bool = False,
) -> Float[Tensor, "cell d_model"]:
    """The probed activation, on the CPU, for each (example, variant) of `cells`."""
    examples = list(dict.fromkeys(example for example, _ in cells))
    layers = [variants[variant].layer for _, variant in cells]
    # A user's own hooks may count positions from the start of a row, so they get whole rows.
    cut = min(passages[example].answer[0] for example in examples) if engine.rows.share else 0
    past = None
    if cut:
        openings = _openings(engine, [passages[example].tokens[:cut] for example in examples], max(layers))
        owners = [examples.index(example) for example, _ in cells]
        past = [(keys[owners], values[owners]) for keys, values in openings]

    rows = [passages[example] for example, _ in cells]
    edits: Hooks = []
    for index in sorted({variant for _, variant in cells}):
        variant = variants[index]
        edits += hooks.reweight(
            [passages[example].question if own == index else [] for example, own in cells],
            queries=[row.answer for row in rows],
            gate=[float(variant.gate[example]) for example, _ in cells],
            a=variant.strengths[0],
            b=variant.strengths[1],
            cached=cut,
        )
    store: dict[int, Tensor] = {}
    last = [[len(row.tokens) - 1] for row in rows]
    edits += hooks.capture(store, site, positions=last, layers=set(layers), detach=not grad, cached=cut)
    tokens = pad([row.tokens[cut:] for row in rows])
    engine.adapter.run(tokens, past=past, hooks=edits, until=max(layers), grad=grad)
    return torch.stack([store[layer][row, 0].cpu() for row, layer in enumerate(layers)])


def _openings(engine: Engine, rows: list[list[int]], until: int) -> Past:
    """The keys and values of rows of one length, in the layers up to `until`."""
    _, past, rest = engine.rows.split(rows, len(rows[0]) - 1)
    cache = engine.adapter.run(rest, past=past, until=until).cache
    return engine.adapter.read_cache(cache)[: until + 1]

"""The layer sweep: a route for one sequence under edits in different layers, in a single pass.

Row 0 has no edit, and each edit has a row of its own. What an edit cannot change is computed once: the tokens
before its first position come from a KV cache, and its row joins the batch, as a copy of row 0, only
at its first layer.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine.passes import Block, Overwrite, Pass, alike, hooks_for
from anchorlens.engine.readouts import FromLogits, Readout
from anchorlens.engine.rows import PrefixRows
from anchorlens.hooks.wiring import Hooks, hook_name


class LayerSweep(PrefixRows):
    name = "layer sweep"

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        edits = [one.edit for one in passes if one.edit]
        by_layer = all(isinstance(edit, Block | Overwrite) and edit.layers for edit in edits)
        # For other passes it would be no faster, so there is nothing to explain.
        return None if by_layer and 0 < len(edits) < len(passes) else ""

    def run(self, passes: Sequence[Any], readout: Readout) -> list[Tensor]:
        def joins(index: int) -> int:
            read = [] if isinstance(readout, FromLogits) else readout.layers or [0]
            return min([*passes[index].edit.layers, *read])

        def start(index: int) -> int:
            return replace(passes[index], noise=None).start  # all rows share the noise, so it can be cached

        found: dict[int, Tensor] = {}
        # In token order, and with late edits first, each prefix is mostly or wholly a part of the previous one.
        for group in sorted(alike(one.sequence for one in passes), key=lambda g: passes[g[0]].tokens):
            clean = replace(passes[group[0]], edit=None)
            edited = sorted((index for index in group if passes[index].edit), key=joins)
            for cut in sorted(set(map(start, edited)), reverse=True):
                waiting = [index for index in edited if start(index) == cut]
                size = max(
                    2 * self.budget // (len(clean.needed) - cut), 1
                )  # half the rows are there on average
                for first in range(0, len(waiting), size):
                    part = waiting[first : first + size]
                    rows = [clean, *(passes[index] for index in part)]
                    forward = partial(self._sweep, rows, list(map(joins, part)), cut)
                    before, *after = readout.read(rows, cut, forward)
                    found.update(zip(part, after, strict=True))
            found.update({index: before for index in group if not passes[index].edit})
        return [found[index] for index in range(len(passes))]

    def _sweep(self, rows: list[Pass], joins: list[int], cut: int, reading: Hooks, **ending: Any) -> Any:
        rows_at = [1 + bisect_right(joins, layer) for layer in range(self.adapter.n_layers)]
        edits: Hooks = [
            (hook_name(layer, "resid_pre"), _copy_clean_row(rows_at[layer])) for layer in set(joins)
        ]
        edits += hooks_for([row.edit for row in rows], cut, rows_at)
        tokens, noise = rows[0].needed, rows[0].noise
        kv, hooks = self.prefix(tokens[:cut], noise), self._noise([noise], cut) + edits + reading
        return self.adapter.run([tokens[cut:]], kv=kv, hooks=hooks, **ending).logits


def _copy_clean_row(rows: int) -> Callable[..., Tensor]:
    def grow(residual: Float[Tensor, "row pos d_model"], hook: Any) -> Tensor:
        return torch.cat([residual, residual[:1].expand(rows - len(residual), -1, -1)])

    return grow

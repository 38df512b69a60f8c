"""The layer sweep: a route for sequences under edits in different layers, in a single pass.

The first rows have no edit, and each edit has a row of its own. What an edit cannot change is computed once: the
tokens before its first position come from a KV cache, and its row joins the batch, as a copy of its sequence's
clean row, only at its first layer.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.engine.passes import Block, Overwrite, Pass, alike, hooks_for
from anchorlens.engine.readouts import FromLogits, Readout
from anchorlens.engine.rows import PrefixRows, pad, shared_length
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.adapter import Adapter

_LONG_PREFIX = 64


class _Variants(NamedTuple):
    """Some of one sequence's passes, by index. Those that are `edited` all start at `cut`."""

    clean: Pass
    cut: int
    plain: list[int]
    edited: list[int]


class LayerSweep(PrefixRows):
    name = "layer sweep"

    @staticmethod
    def declines(
        adapter: Adapter, length: int, passes: Sequence[Pass], readout: Readout | None
    ) -> str | None:
        edits = [pass_.edit for pass_ in passes if pass_.edit]
        by_layer = all(isinstance(edit, Block | Overwrite) and edit.layers for edit in edits)
        # For other passes it would be no faster, so there is nothing to explain.
        return None if by_layer and 0 < len(edits) < len(passes) else ""

    def run(self, passes: Sequence[Any], readout: Readout) -> list[Tensor]:
        # An edited row joins the batch at the first layer that is edited or read.
        layers_read = [] if isinstance(readout, FromLogits) else readout.layers or [0]
        joins = {
            index: min([*pass_.edit.layers, *layers_read]) for index, pass_ in enumerate(passes) if pass_.edit
        }
        batches = list(self._together(list(self._variants(passes, joins))))
        results: dict[int, Tensor] = {}
        for batch in self.meter.over(batches, lambda batch: sum(self._cost(part, part) for part in batch)):
            joining = []
            for clean_row, variants in enumerate(batch):
                joining += [(joins[index], clean_row, index) for index in variants.edited]
            layers, copied, indices = zip(*sorted(joining), strict=True)
            rows = [variants.clean for variants in batch] + [passes[index] for index in indices]
            cut = batch[0].cut
            forward = partial(self._sweep, rows, layers, copied, cut, readout.until)
            scores = readout.read(rows, cut, forward)
            results.update(zip(indices, scores[len(batch) :], strict=True))
            for clean_row, variants in enumerate(batch):
                for index in variants.plain:
                    results[index] = scores[clean_row]
        return [results[index] for index in range(len(passes))]

    def _variants(self, passes: Sequence[Pass], joins: dict[int, int]) -> Iterator[_Variants]:
        """The passes, grouped by sequence and by cut, in parts that fit the budget."""
        for group in alike(pass_.sequence for pass_ in passes):
            clean = replace(passes[group[0]], edit=None)
            plain = [index for index in group if index not in joins]
            edited = sorted(joins.keys() & group, key=lambda index: joins[index])
            # All rows share the noise, so it can be cached.
            cuts = [replace(passes[index], noise=None).start for index in edited]
            for same_cut in alike(cuts):
                unedited = _Variants(clean, cuts[same_cut[0]], plain, [])
                indices = [edited[member] for member in same_cut]
                size = max(self.budget // self._cost(unedited, unedited), 1)
                for first in range(0, len(indices), size):
                    yield unedited._replace(edited=indices[first : first + size])

    def _cost(self, variants: _Variants, longest: _Variants) -> int:
        """As in `batches`, when padded like the `longest`. On average, half of the edited rows have joined."""
        row_cost = len(longest.clean.needed) - variants.cut + variants.cut // 8
        return (2 + len(variants.edited)) * row_cost // 2

    def _together(self, parts: list[_Variants]) -> Iterator[list[_Variants]]:
        """Batches of parts with one cut. A part with a long prefix goes alone, so that the next can reuse it."""
        shared = shared_length([part.clean.tokens for part in parts])
        alone = [part for part in parts if part.cut > shared + _LONG_PREFIX]
        others = [part for part in parts if part.cut <= shared + _LONG_PREFIX]
        # In token order, and with late edits first, each prefix is mostly or wholly within the previous one.
        for part in sorted(alone, key=lambda part: (part.clean.tokens, -part.cut)):
            yield [part]
        batch: list[_Variants] = []
        for part in sorted(others, key=lambda part: (-part.cut, len(part.clean.needed))):
            if batch and not self._fits(batch, part):
                yield batch
                batch = []
            batch.append(part)
        if batch:
            yield batch

    def _fits(self, batch: list[_Variants], longest: _Variants) -> bool:
        if longest.cut != batch[0].cut:
            return False
        return sum(self._cost(part, longest) for part in [*batch, longest]) <= self.budget

    def _sweep(
        self,
        rows: list[Pass],
        joins: Sequence[int],
        copied: Sequence[int],
        cut: int,
        depth: int | None,
        reading: Hooks,
        **ending: Any,
    ) -> Any:
        """`joins` and `copied` give each edited row's first layer and its clean row."""
        clean = rows[: len(rows) - len(joins)]
        rows_at = [len(clean) + bisect_right(joins, layer) for layer in range(self.adapter.n_layers)]
        kv, prefix_of = self._prefixes(clean, cut, depth)
        tokens = pad([pass_.needed[cut:] for pass_ in clean])
        source = [*range(len(clean)), *copied]
        # The model sizes its mask by the tokens, and only a mask of one row fits a batch that grows. So it gets
        # the first row's tokens, and the embeddings of all clean rows are put in before the first block.
        embedded = self.adapter.embed(tokens, kv, self._noise([pass_.noise for pass_ in clean], cut))
        edits: Hooks = [(hook_name(0, "resid_pre"), lambda _, hook: embedded)]
        edits += [(hook_name(layer, "resid_pre"), _grow(source[: rows_at[layer]])) for layer in set(joins)]
        edits += hooks_for([row.edit for row in rows], cut, rows_at)
        owners = [prefix_of[row] for row in source]
        return self.adapter.run(tokens[:1], kv=kv, owners=owners, hooks=edits + reading, **ending).logits


def _grow(source: list[int]) -> Callable[..., Tensor]:
    """A hook that fills the batch up to `len(source)` rows. A new row i is a copy of row `source[i]`."""

    def grow(residual: Float[Tensor, "row pos d_model"], hook: Any) -> Tensor:
        return torch.cat([residual, residual[source[len(residual) :]]])

    return grow

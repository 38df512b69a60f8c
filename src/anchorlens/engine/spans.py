"""The mean activation over a span, for many spans in one pass.

The sentences of a response are each other's prefixes. So the pass over the last of them can read them all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.settings import Site
from anchorlens.engine.passes import Block, Pass, Push, alike
from anchorlens.models.checks import check_finite

Mean = Float[Tensor, "layer 1 d_model"]

_POSITIONS_AT_ONCE = 1024  # whose activations wait in memory to be averaged


class Merged(NamedTuple):
    """One pass that reads the positions of several. `members` are their indices."""

    pass_: Pass
    members: list[int]

    def means(self, passes: Sequence[Pass], read: Float[Tensor, "layer position d_model"]) -> Iterator[Mean]:
        column_of = {position: column for column, position in enumerate(self.pass_.read)}
        for index in self.members:
            span = read[:, [column_of[position] for position in passes[index].read]]
            yield span.float().mean(1, keepdim=True).to(span.dtype)


def merge_prefixes(passes: Sequence[Pass]) -> list[Merged]:
    """A pass joins a longer one that opens with its tokens and has its edit. The others keep their order."""
    chains: list[list[int]] = []  # each with its longest pass first
    for same_edit in alike(_shared_edit(pass_, index) for index, pass_ in enumerate(passes)):
        longest: tuple[int, ...] = ()
        # In this order a prefix comes straight after the sequences that it opens.
        for index in sorted(same_edit, key=lambda index: passes[index].tokens, reverse=True):
            tokens = passes[index].tokens
            if longest[: len(tokens)] == tokens:
                chains[-1].append(index)
            else:
                chains.append([index])
                longest = tokens
    merged = []
    for members in sorted(chains, key=min):
        read = sorted({position for index in members for position in passes[index].read})
        merged.append(Merged(replace(passes[members[0]], read=tuple(read)), members))
    return merged


def _shared_edit(pass_: Pass, index: int) -> object:
    """Equal for passes whose edits treat a token alike, whatever follows it."""
    is_plain = pass_.noise is None and (pass_.edit is None or type(pass_.edit) in (Block, Push))
    return pass_.edit if is_plain else index


def in_portions(merged: Sequence[Merged]) -> Iterator[list[Merged]]:
    """Passes that read one position each make a single portion."""
    portion: list[Merged] = []
    extra_positions = 0
    for item in merged:
        portion.append(item)
        extra_positions += len(item.pass_.read) - 1
        if extra_positions >= _POSITIONS_AT_ONCE:
            yield portion
            portion = []
            extra_positions = 0
    if portion:
        yield portion


class ReadAhead:
    """Clean passes that will be wanted soon. Scoring their responses computes their tokens, and keeps their `means`.

    `passes` are given by the tokens of their prompt and whole response.
    """

    def __init__(self, site: Site, passes: Mapping[tuple[int, ...], Sequence[Pass]]) -> None:
        self.site = site
        self.passes = passes
        self.means: dict[Pass, Mean] = {}


class SpanSums:
    """Adds up the activations of each pass's nodes, as the passes of a prefix tree bring them."""

    def __init__(self, nodes: Mapping[Pass, Sequence[int]]) -> None:
        self._passes = list(nodes)
        self.spans_at: dict[int, list[int]] = defaultdict(list)
        for span, span_nodes in enumerate(nodes.values()):
            for node in span_nodes:
                self.spans_at[node].append(span)
        self._sums: dict[int, Float[Tensor, "layer d_model"]] = {}
        self._dtype = torch.float32

    def add(self, nodes: Sequence[int], activations: Float[Tensor, "node layer d_model"]) -> None:
        self._dtype = activations.dtype
        rows_of = defaultdict(list)
        for row, node in enumerate(nodes):
            for span in self.spans_at.get(node, ()):
                rows_of[span].append(row)
        for span, rows in rows_of.items():
            self._sums[span] = activations[rows].float().sum(0) + self._sums.get(span, 0)

    def means(self) -> dict[Pass, Mean]:
        return {
            pass_: check_finite(self._sums[span] / len(pass_.read)).to("cpu", self._dtype)[:, None]
            for span, pass_ in enumerate(self._passes)
        }

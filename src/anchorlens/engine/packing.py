"""How the nodes of a prefix tree are laid out in rows, and the rows in passes.

A row holds a copy of every key that any of its nodes may see. Wide rows copy the shared keys less often, and narrow
ones attend to fewer keys that they mask out. So the width is chosen anew each time, from what the nodes share.
"""

import math
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from anchorlens.engine.passes import alike

Lineage = list[int]  # a node's ancestors, then itself

_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SHORT = 256  # deeper nodes go in passes with others that are at most twice as deep
_STRANGER = 64  # a node that brings more keys than this begins a row
_COPY = 24  # copying a key costs about as much as attending to it this many times
SCORES_A_TOKEN = 512  # so that a pass's attention scores do not grow with the prompt


class Visit(NamedTuple):
    """The node at `depth` of a lineage. The first `shared` of its ancestors are the previous visit's keys too."""

    lineage: Lineage
    depth: int
    shared: int = 0

    @property
    def node(self) -> int:
        return self.lineage[self.depth]


class Layout(NamedTuple):
    """One pass. `allowed` says which of its row's `keys` each node sees. Padding is node -1."""

    nodes: Int[np.ndarray, "row node"]
    keys: Int[np.ndarray, "row key"]
    allowed: Bool[np.ndarray, "row node key"]


def plan(
    leaves: Iterable[Lineage], computed: Container[int], budget: int, d_model: int
) -> list[list[list[Visit]]]:
    """The rows of each pass, for distinct leaves and their ancestors that are not yet computed. Parents come first."""
    visits, passes = list(_depth_first(leaves, computed)), list[list[list[Visit]]]()
    bands = [max(visit.depth, _SHORT - 1).bit_length() for visit in visits]
    for band in sorted(alike(bands), key=lambda own: bands[own[0]]):
        passes += _Band([visits[at] for at in band]).passes(budget, d_model)
    return passes


def lay_out(rows: list[list[Visit]]) -> Layout:
    keys = [[key for at, one in enumerate(row) for key in _brought(one, first=not at)] for row in rows]
    size, width, length = len(rows), max(map(len, rows)), max(map(len, keys))
    nodes, allowed = np.full((size, width), -1), np.zeros((size, width, length), bool)
    for index, row in enumerate(rows):
        columns, used = np.empty(length, int), 0  # by depth, where the latest node's ancestors are
        for at, one in enumerate(row):
            start = one.shared if at else 0
            columns[start : one.depth + 1] = np.arange(used, used := used + one.depth + 1 - start)
            nodes[index, at], allowed[index, at, columns[: one.depth + 1]] = one.node, True
        allowed[index, len(row) :, 0] = True  # padding that saw nothing could give NaN
    return Layout(nodes, np.array([own + own[-1:] * (length - len(own)) for own in keys]), allowed)


def _brought(visit: Visit, first: bool) -> Lineage:
    return visit.lineage[0 if first else visit.shared : visit.depth + 1]


def _in_common(first: Lineage, second: Lineage) -> int:
    return bisect_left(range(min(len(first), len(second))), True, key=lambda at: first[at] != second[at])


def _depth_first(leaves: Iterable[Lineage], computed: Container[int]) -> Iterator[Visit]:
    for previous, lineage in pairwise([[], *sorted(leaves)]):
        done = bisect_left(lineage, True, hi=len(lineage) - 1, key=lambda node: node not in computed)
        yield from (
            Visit(lineage, at) for at in range(max(done, _in_common(previous, lineage)), len(lineage))
        )


class _Band:
    """Visits of similar depth, in depth-first order."""

    def __init__(self, visits: list[Visit]) -> None:
        self.visits = visits[:1]
        for old, new in pairwise(visits):
            common = new.depth if old.lineage is new.lineage else _in_common(old.lineage, new.lineage)
            self.visits.append(new._replace(shared=min(common, old.depth + 1)))
        self.sees = np.array([one.depth + 1 for one in self.visits])
        brings = self.sees - [one.shared for one in self.visits]
        self.brought = brings.cumsum()
        self.strangers = sorted({0, *np.flatnonzero(brings > _STRANGER).tolist(), len(visits)})

    def passes(self, budget: int, d_model: int) -> Iterator[list[list[Visit]]]:
        def cost(width: int) -> float:
            keys = self._rows(width)[2]
            # A token's weights cost about as much as attending to 2 × d_model keys.
            return float((width * (2 * d_model + keys) + _COPY * keys).sum())

        widest = min(budget, budget * SCORES_A_TOKEN // self.sees.max())
        width = min((width for width in _WIDTHS if width <= max(widest, 1)), key=cost)
        starts, ends, keys = self._rows(width)
        most = min(budget // width, budget * SCORES_A_TOKEN // (keys.max() * max(width, _COPY)))
        for part in np.array_split(np.arange(len(starts)), math.ceil(len(starts) / max(most, 1))):
            yield [self.visits[starts[row] : ends[row]] for row in part]

    def _rows(self, width: int) -> tuple[Int[np.ndarray, " row"], ...]:
        """Where each row starts and ends, and how many keys it has."""
        starts = np.array([at for run in pairwise(self.strangers) for at in range(run[0], run[1], width)])
        ends = np.append(starts[1:], len(self.visits))
        return starts, ends, self.sees[starts] + self.brought[ends - 1] - self.brought[starts]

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
_SHORT = 256  # nodes up to this depth go in passes together, and deeper ones with those at most twice as deep
_MOST_NEW_KEYS = 64  # a node that would add more keys than this to a row begins a new one
_COPY_COST = 24  # copying a key costs about as much as attending to it this many times
SCORES_A_TOKEN = 512  # so that a pass's attention scores do not grow with the prompt


class Visit(NamedTuple):
    """The node at `depth` of a lineage. The first `shared` of its ancestors are the previous visit's keys too."""

    lineage: Lineage
    depth: int
    shared: int = 0

    @property
    def node(self) -> int:
        return self.lineage[self.depth]


class PackedPass(NamedTuple):
    """One pass. `allowed` says which of its row's `keys` each node sees. Padding is node -1."""

    nodes: Int[np.ndarray, "row node"]
    keys: Int[np.ndarray, "row key"]
    allowed: Bool[np.ndarray, "row node key"]


def plan(
    leaves: Iterable[Lineage], computed: Container[int], budget: int, d_model: int
) -> list[list[list[Visit]]]:
    """The rows of each pass, for distinct leaves and their ancestors that are not yet computed. Parents come first."""
    visits = list(_depth_first(leaves, computed))
    bands = [max(visit.depth, _SHORT - 1).bit_length() for visit in visits]
    passes: list[list[list[Visit]]] = []
    for members in sorted(alike(bands), key=lambda members: bands[members[0]]):
        band = _Band([visits[index] for index in members])
        passes += band.passes(budget, d_model)
    return passes


def lay_out(rows: list[list[Visit]]) -> PackedPass:
    keys = [_keys_of(row) for row in rows]
    width = max(map(len, rows))
    n_keys = max(map(len, keys))
    nodes = np.full((len(rows), width), -1)
    allowed = np.zeros((len(rows), width, n_keys), bool)
    for index, row in enumerate(rows):
        columns = np.empty(n_keys, int)  # by depth, where in the row's keys the latest node's lineage is
        used = 0
        for slot, visit in enumerate(row):
            shared = visit.shared if slot else 0
            added = visit.depth + 1 - shared
            columns[shared : visit.depth + 1] = np.arange(used, used + added)
            used += added
            nodes[index, slot] = visit.node
            allowed[index, slot, columns[: visit.depth + 1]] = True
        allowed[index, len(row) :, 0] = True  # padding that saw nothing could give NaN
    padded_keys = [row_keys + row_keys[-1:] * (n_keys - len(row_keys)) for row_keys in keys]
    return PackedPass(nodes, np.array(padded_keys), allowed)


def _keys_of(row: list[Visit]) -> list[int]:
    """The first node's whole lineage, then what each later one adds to the lineage before it."""
    keys = row[0].lineage[: row[0].depth + 1]
    for visit in row[1:]:
        keys += visit.lineage[visit.shared : visit.depth + 1]
    return keys


def _in_common(first: Lineage, second: Lineage) -> int:
    """How many nodes two lineages share. Once they part they never meet again, so bisection finds the place."""
    depths = range(min(len(first), len(second)))
    return bisect_left(depths, True, key=lambda depth: first[depth] != second[depth])


def _depth_first(leaves: Iterable[Lineage], computed: Container[int]) -> Iterator[Visit]:
    for previous, lineage in pairwise([[], *sorted(leaves)]):
        # The leaf itself is visited even if it was computed before.
        n_computed = bisect_left(lineage, True, hi=len(lineage) - 1, key=lambda node: node not in computed)
        first_new = max(n_computed, _in_common(previous, lineage))
        for depth in range(first_new, len(lineage)):
            yield Visit(lineage, depth)


class _Band:
    """Visits of similar depth, in depth-first order."""

    def __init__(self, visits: list[Visit]) -> None:
        self.visits = visits[:1]
        for old, new in pairwise(visits):
            common = new.depth if old.lineage is new.lineage else _in_common(old.lineage, new.lineage)
            self.visits.append(new._replace(shared=min(common, old.depth + 1)))
        self.keys_seen = np.array([visit.depth + 1 for visit in self.visits])
        keys_added = self.keys_seen - [visit.shared for visit in self.visits]
        self.total_added = keys_added.cumsum()
        # No row reaches across one of these visits.
        self.breaks = sorted({0, *np.flatnonzero(keys_added > _MOST_NEW_KEYS).tolist(), len(visits)})

    def passes(self, budget: int, d_model: int) -> Iterator[list[list[Visit]]]:
        def cost(width: int) -> float:
            _, _, n_keys = self._rows(width)
            # A token's weights cost about as much as attending to 2 × d_model keys.
            return float((width * (2 * d_model + n_keys) + _COPY_COST * n_keys).sum())

        most_scores = budget * SCORES_A_TOKEN
        widest = max(min(budget, most_scores // self.keys_seen.max()), 1)
        width = min((width for width in _WIDTHS if width <= widest), key=cost)
        starts, ends, n_keys = self._rows(width)
        most_rows = min(budget // width, most_scores // (n_keys.max() * max(width, _COPY_COST)))
        n_passes = math.ceil(len(starts) / max(most_rows, 1))
        for rows in np.array_split(np.arange(len(starts)), n_passes):
            yield [self.visits[starts[row] : ends[row]] for row in rows]

    def _rows(self, width: int) -> tuple[Int[np.ndarray, " row"], ...]:
        """Where each row starts and ends, and how many keys it has."""
        starts = np.array(
            [start for first, end in pairwise(self.breaks) for start in range(first, end, width)]
        )
        ends = np.append(starts[1:], len(self.visits))
        n_keys = self.keys_seen[starts] + self.total_added[ends - 1] - self.total_added[starts]
        return starts, ends, n_keys

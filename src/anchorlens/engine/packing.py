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
from jaxtyping import Int

from anchorlens.engine.passes import alike

Lineage = list[int]  # a node's ancestors, then itself

_WIDTHS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_SHORT = 256  # nodes up to this depth go in passes together, and deeper ones with those at most twice as deep
_MOST_NEW_KEYS = 64  # a node that would add more keys than this to a row begins a new one
_KEYS_A_TOKEN = 48  # so that a pass's copies of keys do not grow with the prompt


class Costs(NamedTuple):
    """What a slot and a copy of a key cost, in times of attending to a key.

    A pass has at most `scores_a_token` for each token of its budget, so that they do not grow with the prompt.
    """

    slot: int
    copy: int
    scores_a_token: int


def costs_of(is_fused: bool, device_type: str) -> Costs:
    if not is_fused:  # the bridge runs padding through the weights, and holds the scores of all heads
        return Costs(slot=2048, copy=24, scores_a_token=512)
    # A GPU is limited by its memory's speed, and a CPU by arithmetic.
    return Costs(slot=0, copy=4 if device_type == "cpu" else 32, scores_a_token=4096)


class Visit(NamedTuple):
    """The node at `depth` of a lineage. The first `shared` of its ancestors are the previous visit's keys too."""

    lineage: Lineage
    depth: int
    shared: int = 0

    @property
    def node(self) -> int:
        return self.lineage[self.depth]


class PackedPass(NamedTuple):
    """One pass. Padding is node -1. The slots from `first` and before `until` see a key of their row."""

    nodes: Int[np.ndarray, "row slot"]
    keys: Int[np.ndarray, "row key"]
    first: Int[np.ndarray, "row key"]
    until: Int[np.ndarray, "row key"]


def plan(
    leaves: Iterable[Lineage], computed: Container[int], budget: int, costs: Costs, steps: int = 0
) -> list[list[list[Visit]]]:
    """The rows of each pass, for distinct leaves and their ancestors that are not yet computed. Parents come first.

    With `steps`, the rows suit that many decoding steps, in each of which every slot gains a key.
    """
    visits = list(_depth_first(leaves, computed))
    bands = [max(visit.depth, _SHORT - 1).bit_length() for visit in visits]
    passes: list[list[list[Visit]]] = []
    for members in sorted(alike(bands), key=lambda members: bands[members[0]]):
        band = _Band([visits[index] for index in members])
        passes += band.passes(budget, costs, steps)
    return passes


def lay_out(rows: list[list[Visit]]) -> PackedPass:
    width = max(map(len, rows))
    spans = [_keys_of(row, width) for row in rows]
    n_keys = max(len(keys) for keys, _, _ in spans)
    nodes = np.full((len(rows), width), -1)
    keys, first, until = np.zeros((3, len(rows), n_keys), np.int64)
    for index, (row, (row_keys, row_first, row_until)) in enumerate(zip(rows, spans, strict=True)):
        nodes[index, : len(row)] = [visit.node for visit in row]
        keys[index, : len(row_keys)] = row_keys
        keys[index, len(row_keys) :] = row_keys[-1]  # no slot sees these, but they must hold numbers
        first[index, : len(row_keys)] = row_first
        until[index, : len(row_keys)] = row_until
    return PackedPass(nodes, keys, first, until)


def _keys_of(row: list[Visit], width: int) -> tuple[list[int], list[int], list[int]]:
    """The row's keys, and the slots that see each. In depth-first order, those slots are next to each other."""
    keys: list[int] = []
    first: list[int] = []
    until: list[int] = []
    columns: list[int] = []  # by depth, where in the keys the latest node's lineage is
    for slot, (lineage, depth, shared) in enumerate(row):
        for column in columns[shared:]:
            until[column] = slot
        del columns[shared:]
        added = lineage[len(columns) : depth + 1]
        columns += range(len(keys), len(keys) + len(added))
        keys += added
        first += [slot] * len(added)
        until += [width] * len(added)
    return keys, first, until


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
            self.visits.append(Visit(new.lineage, new.depth, min(common, old.depth + 1)))
        self.keys_seen = np.array([visit.depth + 1 for visit in self.visits])
        keys_added = self.keys_seen - [visit.shared for visit in self.visits]
        self.total_added = keys_added.cumsum()
        # No row reaches across one of these visits.
        self.breaks = sorted({0, *np.flatnonzero(keys_added > _MOST_NEW_KEYS).tolist(), len(visits)})

    def passes(self, budget: int, costs: Costs, steps: int) -> Iterator[list[list[Visit]]]:
        def cost(width: int) -> float:
            _, _, n_keys = self._rows(width)
            mean_keys = n_keys.max() + width * steps / 2
            return len(n_keys) * (width * costs.slot + (width + costs.copy) * mean_keys)

        most_scores = budget * costs.scores_a_token
        widest = max(min(budget, most_scores // self.keys_seen.max(), 2 * len(self.visits)), 1)
        width = min((width for width in _WIDTHS if width <= widest), key=cost)
        starts, ends, n_keys = self._rows(width)
        most_keys = min(budget * _KEYS_A_TOKEN, most_scores // width)
        most_rows = min(budget // width, most_keys // (n_keys.max() + width * steps))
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

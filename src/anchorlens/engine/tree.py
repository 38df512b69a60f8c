"""The prefix tree: a route on which every distinct prefix is computed once.

    position   0     1     2          3       4    5
    clean      <s> - Q: -- capital -- Peru -- A: - Lima
    knockout               └------------------A: - Lima      "Peru" is blocked, so it is left out

1. A node is a token at a position after a parent node. Sequences with one prefix share nodes.
2. A knockout in all layers is the same sequence without the blocked tokens, at unchanged positions.
3. The nodes still to be computed are cut into rows, so a long prompt goes in pieces. A mask lets each node attend
   to its own lineage alone.
4. Keys and values live in one pool. Each layer writes the new ones before it reads, so a node may descend from
   a node in another row of the same pass.
5. Results stay on the device until all passes of a call, or of a decoding step, have been started.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Response, Step, StopRule, choose, to_steps, usual_length
from anchorlens.engine.packing import Lineage, costs_of, lay_out, plan
from anchorlens.engine.passes import Pass
from anchorlens.engine.pool import KeyPool, Visibility, upload_indices
from anchorlens.engine.readouts import Activations, Readout
from anchorlens.engine.rows import Ids
from anchorlens.models.adapter import Adapter
from anchorlens.models.branches import Branches
from anchorlens.models.checks import check_finite

# The rows are laid out again after so many decoding steps, or once half of their responses have ended.
_STEPS_A_LAYOUT = 16


class Tree:
    """Runs passes of at most `budget` nodes, and remembers the clean nodes that it has computed."""

    name = "prefix tree"

    def __init__(self, adapter: Adapter, budget: int, meter: Meter) -> None:
        self.adapter = adapter
        self.budget = budget
        self.meter = meter
        self._ids: dict[tuple[int, int, int], int] = {}
        self._nodes: list[tuple[int, int, int]] = []  # the parent, token and position of each
        self._computed: set[int] = set()
        self._costs = costs_of(adapter.is_fused, adapter.device.type)
        self._pool = KeyPool()

    def __len__(self) -> int:
        return len(self._nodes)

    @staticmethod
    def declines(
        adapter: Adapter, length: int, passes: Sequence[Pass], readout: Readout | None
    ) -> str | None:
        if adapter.cannot_branch:
            return adapter.cannot_branch
        window = adapter.window
        if window and length > window:  # the tree's mask replaces any sliding window
            return f"it takes at most {window} tokens"
        if any(pass_.hidden is None or getattr(pass_.edit, "mode", "mask") != "mask" for pass_ in passes):
            return "it can only mask tokens from all later ones, in every layer and head, and read the last"
        if readout and (type(readout) is not Activations or readout.layers is not None):
            return "it can only read the activations of all layers"
        return None

    def admit(self, rows: Sequence[Ids], extra: int, limit: int) -> int:
        """How many of the rows fit within `limit` nodes, with `extra` more for each. An empty tree takes one."""
        for count, row in enumerate(rows):
            known = len(self)
            self._path(row)
            if known and len(self) + (count + 1) * extra > max(limit, known):
                self._forget(known)
                return count
        return len(rows)

    def run(self, passes: Sequence[Pass], readout: Any) -> list[Tensor]:
        known = len(self)
        leaves = [self._path(pass_.tokens, set(pass_.hidden or ())) for pass_ in passes]
        nodes: list[int] = []
        readings = []
        for branches, wanted in self._passes(leaves):
            readings.append(self.adapter.branch_activations(branches, readout.site))
            nodes += wanted
        if any(pass_.edit for pass_ in passes):
            self._forget(known)  # no later pass descends from a knockout, so its place in the pool is free
        on_host = check_finite(torch.cat(readings)).cpu()
        activations = dict(zip(nodes, on_host[:, :, None], strict=True))
        return [activations[leaf] for leaf in leaves]

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        asked: dict[int, list[int]] = {}  # the tokens whose probability is wanted after each node
        paths = []  # for each response, each token after the node that predicts it
        for prompt, response in zip(prompts, responses, strict=True):
            lineage = self._lineage(self._path([*prompt, *response[:-1]]))
            path = list(zip(lineage[len(prompt) - 1 :], response, strict=True))
            paths.append(path)
            for node, token in path:
                asked.setdefault(node, []).append(token)
        cells: list[tuple[int, int]] = []
        chosen = []
        for branches, wanted in self._passes(list(asked)):
            logits = self.adapter.branch_logits(branches)
            if logits is not None:
                new_cells = [(row, token) for row, node in enumerate(wanted) for token in set(asked[node])]
                rows, tokens = upload_indices(np.array(new_cells).T, logits.device)
                chosen.append(choose(logits[rows], tokens))
                cells += [(wanted[row], token) for row, token in new_cells]
        steps = dict(zip(cells, to_steps(chosen), strict=True))
        scored = [Response() for _ in prompts]
        for index, path in enumerate(paths):
            for node, token in path:
                scored[index].add(steps[node, token])
        return scored

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in prompts]
        live = {index: self._path(prompt) for index, prompt in enumerate(prompts)}
        # For the meter: the prompts' share of the work, where a generated token costs twice as much as theirs.
        prompt_tokens = len(self) - len(self._computed)
        prompt_share = prompt_tokens / (prompt_tokens + 2 * usual_length(rule.max_new_tokens) * len(prompts))
        with self.meter.part(0, prompt_share):
            steps = self._next_tokens(self._passes(list(live.values())))
        frontier: list[Visibility] = []
        n_laid_out = 0
        while True:
            children = {}
            continuing = {}
            for index, node in live.items():
                step = steps[node]
                if rule.extend(responses[index], step, len(prompts[index])):
                    continuing[index] = self._child(node, step[0], self._nodes[node][2] + 1)
                    children[node] = continuing[index]
            live = continuing
            if not live:
                return responses
            # All live responses are equally long.
            response = responses[next(iter(live))]
            self.meter.advance(1 - (1 - prompt_share) * rule.share_left(response) * len(live) / len(prompts))
            if (len(response.ids) - 1) % _STEPS_A_LAYOUT == 0 or 2 * len(children) < n_laid_out:
                frontier = self._frontier(list(children), rule.max_new_tokens - len(response.ids))
                n_laid_out = len(children)
            frontier = [grown for visibility in frontier if (grown := visibility.of_children(children))]
            steps = self._next_tokens(self._with_every_node_wanted(frontier))

    def _forget(self, first: int) -> None:
        """Remove the node `first` and all newer ones."""
        self._computed.difference_update(range(first, len(self)))
        del self._nodes[first:]
        while len(self._ids) > first:
            self._ids.popitem()

    def _child(self, parent: int, token: int, position: int) -> int:
        key = (parent, token, position)
        node = self._ids.setdefault(key, len(self._nodes))
        if node == len(self._nodes):
            self._nodes.append(key)
        return node

    def _path(self, tokens: Ids, blocked: set[int] | None = None) -> int:
        """The last node of a sequence. A token sees itself, so the last one stays even if it is `blocked`."""
        ids = self._ids
        last = len(tokens) - 1
        node = -1
        for position, token in enumerate(tokens):
            if not blocked or position not in blocked or position == last:
                # The root's first child is node 0, which `_child` finds again.
                node = ids.get((node, token, position)) or self._child(node, token, position)
        return node

    def _lineage(self, node: int) -> Lineage:
        ancestors = []
        while node >= 0:
            ancestors.append(node)
            node = self._nodes[node][0]
        return ancestors[::-1]

    def _passes(self, leaves: list[int]) -> Iterator[tuple[Branches, list[int]]]:
        """Each pass, and the leaves that are wanted from it. A leaf is run even if it was before."""
        # A new node is run on the way to its child. A lineage for every token of a response would be quadratic.
        on_the_way = {self._nodes[leaf][0] for leaf in leaves} - self._computed
        lineages = map(self._lineage, set(leaves) - on_the_way)
        passes = plan(lineages, self._computed, self.budget, self._costs)
        wanted = np.array(leaves)
        for rows in self.meter.over(passes, lambda rows: sum(map(len, rows))):
            visibility = Visibility.of(lay_out(rows), self.adapter.device, self.adapter.dtype)
            nodes = visibility.nodes[visibility.nodes >= 0]
            is_wanted = np.isin(nodes, wanted)
            yield self._branches(visibility, np.flatnonzero(is_wanted)), nodes[is_wanted].tolist()
            self._computed.update(nodes.tolist())

    def _frontier(self, leaves: list[int], steps_left: int) -> list[Visibility]:
        """Computed leaves, in rows that the next decoding steps extend."""
        steps = min(steps_left, _STEPS_A_LAYOUT)
        lineages = map(self._lineage, leaves)
        passes = plan(lineages, self._computed, self.budget, self._costs, steps)
        return [Visibility.of(lay_out(rows), self.adapter.device, self.adapter.dtype) for rows in passes]

    def _with_every_node_wanted(self, frontier: list[Visibility]) -> Iterator[tuple[Branches, list[int]]]:
        for visibility in frontier:
            nodes = visibility.nodes[visibility.nodes >= 0].tolist()
            yield self._branches(visibility, np.arange(len(nodes))), nodes
            self._computed.update(nodes)

    def _next_tokens(self, passes: Iterator[tuple[Branches, list[int]]]) -> dict[int, Step]:
        """The step after each wanted node."""
        nodes: list[int] = []
        chosen = []
        for branches, wanted in passes:
            logits = self.adapter.branch_logits(branches)
            if logits is not None:
                chosen.append(choose(logits))
                nodes += wanted
        return dict(zip(nodes, to_steps(chosen), strict=True))

    def _branches(self, visibility: Visibility, wanted: Int[np.ndarray, " wanted"]) -> Branches:
        device = visibility.mask.device
        is_node = visibility.nodes >= 0
        nodes = visibility.nodes[is_node]
        _, tokens, positions = zip(*map(self._nodes.__getitem__, nodes.tolist()), strict=True)
        by_token = upload_indices(np.array([nodes, tokens, positions, np.flatnonzero(is_node)]), device)
        # Padding repeats the token before it. Any will do before the first.
        layout = np.maximum(is_node.cumsum() - 1, 0).reshape(is_node.shape)
        return Branches(
            tokens=by_token[1],
            positions=by_token[2],
            last_position=max(positions),
            slots=by_token[3],
            layout=upload_indices(layout, device),
            wanted=upload_indices(wanted, device),
            mask=visibility.mask,
            exchange=partial(
                self._pool.exchange, len(self), by_token[0], visibility.keys.flatten(), len(layout)
            ),
        )

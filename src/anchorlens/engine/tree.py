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
5. Steering, or a knockout in only some layers, heads or queries, is carried by the nodes from its first position
   on. The tokens before that are still shared.
6. Results stay on the device until all passes of a call, or of a decoding step, have been started.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import (
    Request,
    Response,
    Step,
    StopRule,
    choose,
    choose_next,
    to_steps,
    usual_length,
)
from anchorlens.engine.node_edits import NodeEdit, hidden_by_layer, steering_hooks
from anchorlens.engine.packing import Lineage, costs_of, lay_out, plan
from anchorlens.engine.passes import Block, Pass, Push
from anchorlens.engine.pool import KeyPool, Visibility, upload_indices
from anchorlens.engine.readouts import Activations, Readout
from anchorlens.engine.rows import Ids
from anchorlens.engine.spans import ReadAhead, SpanSums
from anchorlens.models.adapter import Adapter
from anchorlens.models.branches import Branches
from anchorlens.models.checks import check_finite

# The rows are laid out again after so many decoding steps, or once half of their responses have ended.
_STEPS_A_LAYOUT = 16
_ROWS_AT_ONCE = 128  # whose logits are copied to be sampled

Node = tuple[int, int, int, NodeEdit]  # its parent, token, position and edit


class Tree:
    """Runs passes of at most `budget` nodes, and remembers the clean nodes that it has computed."""

    name = "prefix tree"

    def __init__(self, adapter: Adapter, budget: int, meter: Meter) -> None:
        self.adapter = adapter
        self.budget = budget
        self.meter = meter
        self._ids: dict[Node, int] = {}
        self._nodes: list[Node] = []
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
        if readout is None and any(is_masked_in_part(pass_) for pass_ in passes):
            has_heads = any(getattr(pass_.edit, "heads", None) for pass_ in passes)
            return (
                "each rank has only some of the heads" if has_heads and adapter.is_tensor_parallel else None
            )
        if not all(map(_is_path, passes)):
            return "it can only mask tokens from all later ones, in every layer and head, and read the last"
        if readout is None and any(len(pass_.tokens) - 1 in (pass_.hidden or ()) for pass_ in passes):
            return "it cannot hide the prompt's last token from the response"
        if readout and (type(readout) is not Activations or readout.layers is not None):
            return "it can only read the activations of all layers"
        return None

    def holds(self, tokens: Ids) -> bool:
        node: int | None = -1
        for position, token in enumerate(tokens):
            if node is None:
                break
            node = self._ids.get((node, token, position, None))
        return node is not None

    def admit(self, rows: Sequence[Ids], extra: int, limit: int) -> int:
        """How many of the rows fit within `limit` nodes, with `extra` more for each. An empty tree takes one."""
        for admitted, row in enumerate(rows):
            known = len(self)
            self._path(row)
            if known and len(self) + (admitted + 1) * extra > max(limit, known):
                self._forget(known)
                return admitted
        return len(rows)

    def run(self, passes: Sequence[Pass], readout: Any) -> list[Tensor]:
        known = len(self)
        read_nodes = list(map(self._read_nodes, passes))
        nodes: list[int] = []
        readings = []
        for branches, wanted in self._passes(list(chain(*read_nodes))):
            readings.append(self.adapter.branch_activations(branches, readout.site))
            nodes += wanted
        if any(pass_.edit for pass_ in passes):
            self._forget(known)  # no later pass descends from an edit, so its place in the pool is free
        on_host = check_finite(torch.cat(readings)).cpu()
        row_of = {node: row for row, node in enumerate(nodes)}
        return [on_host[[row_of[node] for node in read]].transpose(0, 1) for read in read_nodes]

    def score(
        self, prompts: Sequence[Ids], responses: Sequence[Ids], ahead: ReadAhead | None = None
    ) -> list[Response]:
        asked: dict[int, list[int]] = {}  # the tokens whose probability is wanted after each node
        paths = []  # for each response, each token after the node that predicts it
        for prompt, response in zip(prompts, responses, strict=True):
            lineage = self._lineage(self._path([*prompt, *response[:-1]]))
            path = list(zip(lineage[len(prompt) - 1 :], response, strict=True))
            paths.append(path)
            for node, token in path:
                asked.setdefault(node, []).append(token)
        sums = SpanSums(self._spans_ahead(prompts, responses, ahead) if ahead else {})
        cells: list[tuple[int, int]] = []
        chosen = []
        for branches, wanted in self._passes([*asked, *sums.spans_at]):
            if ahead and wanted:
                logits, activations = self.adapter.branch_logits_and_activations(branches, ahead.site)
                sums.add(wanted, activations)
            else:
                logits = self.adapter.branch_logits(branches)
            new_cells = [
                (row, token) for row, node in enumerate(wanted) for token in set(asked.get(node, ()))
            ]
            if logits is not None and new_cells:
                rows, tokens = upload_indices(np.array(new_cells).T, logits.device)
                chosen.append(choose(logits[rows], tokens))
                cells += [(wanted[row], token) for row, token in new_cells]
        if ahead:
            ahead.means |= sums.means()
        steps = dict(zip(cells, to_steps(chosen), strict=True))
        scored = [Response() for _ in prompts]
        for index, path in enumerate(paths):
            for node, token in path:
                scored[index].add(steps[node, token])
        return scored

    def _spans_ahead(
        self, prompts: Sequence[Ids], responses: Sequence[Ids], ahead: ReadAhead
    ) -> dict[Pass, list[int]]:
        nodes = {}
        for prompt, response in zip(prompts, responses, strict=True):
            tokens = (*prompt, *response)
            if tokens in ahead.passes:
                lineage = self._lineage(self._path(tokens))
                for pass_ in ahead.passes[tokens]:
                    nodes[pass_] = [lineage[position] for position in pass_.read]
        return nodes

    def generate(self, requests: Sequence[Request], rule: StopRule) -> list[Response]:
        known = len(self)
        responses = self._decode(requests, rule)
        if any(request.edit for request in requests):
            self._forget(known)
        return responses

    def _decode(self, requests: Sequence[Request], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in requests]
        live = {index: self._edited_path(request.first_pass) for index, request in enumerate(requests)}
        # For the meter: the prompts' share of the work, where a generated token costs twice as much as theirs.
        prompt_tokens = len(self) - len(self._computed)
        prompt_share = prompt_tokens / (prompt_tokens + 2 * usual_length(rule.max_new_tokens) * len(requests))
        with self.meter.part(0, prompt_share):
            steps = self._next_tokens(self._passes(list(live.values())), live, requests, 0)
        frontier: list[Visibility] = []
        n_laid_out = 0
        for length in count(1):
            children = {}
            continuing = {}
            for index, node in live.items():
                step = steps[index]
                if rule.extend(responses[index], step, len(requests[index].prompt)):
                    _, _, position, edit = self._nodes[node]
                    continuing[index] = self._child((node, step[0], position + 1, edit))
                    children[node] = continuing[index]
            live = continuing
            if not live:
                break
            share_left = rule.share_left(responses[next(iter(live))]) * len(live) / len(requests)
            done = 1 - (1 - prompt_share) * share_left
            self.meter.advance(done)
            if len(set(live.values())) > len(children):  # samples have parted, so they need more slots
                frontier = []
                passes = self._passes(list(live.values()))
            else:
                if not frontier or (length - 1) % _STEPS_A_LAYOUT == 0 or 2 * len(children) < n_laid_out:
                    frontier = self._frontier(list(children), rule.max_new_tokens - length)
                    n_laid_out = len(children)
                frontier = [grown for visibility in frontier if (grown := visibility.of_children(children))]
                passes = self._with_every_node_wanted(frontier)
            with self.meter.part(done, done):
                steps = self._next_tokens(passes, live, requests, length)
        return responses

    def _forget(self, first: int) -> None:
        """Remove the node `first` and all newer ones."""
        self._computed.difference_update(range(first, len(self)))
        del self._nodes[first:]
        while len(self._ids) > first:
            self._ids.popitem()

    def _child(self, key: Node) -> int:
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
                key = (node, token, position, None)
                node = ids.get(key) or self._child(key)  # which finds node 0 again
        return node

    def _edited_path(self, pass_: Pass) -> int:
        if pass_.hidden is not None:
            return self._path(pass_.tokens, set(pass_.hidden))
        assert isinstance(pass_.edit, Block | Push)
        edit = pass_.edit.steering if isinstance(pass_.edit, Push) else pass_.edit
        start = min(pass_.edit.start, len(pass_.tokens) - 1)
        node = self._path(pass_.tokens[:start])
        for position in range(start, len(pass_.tokens)):
            node = self._child((node, pass_.tokens[position], position, edit))
        return node

    def _read_nodes(self, pass_: Pass) -> list[int]:
        leaf = self._edited_path(pass_)
        if len(pass_.read) == 1:
            return [leaf]
        node_at = {self._nodes[node][2]: node for node in self._lineage(leaf)}
        return [node_at[position] for position in pass_.read]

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

    def _next_tokens(
        self,
        passes: Iterator[tuple[Branches, list[int]]],
        live: dict[int, int],
        requests: Sequence[Request],
        length: int,
    ) -> dict[int, Step]:
        """By request, the step after its `live` node. Each of their responses has `length` tokens."""
        waiting_at = defaultdict(list)
        for index, node in live.items():
            waiting_at[node].append(index)
        indices: list[int] = []
        chosen = []
        for branches, wanted in passes:
            logits = self.adapter.branch_logits(branches)
            if logits is None:
                continue
            rows = [row for row, node in enumerate(wanted) for _ in waiting_at[node]]
            waiting = [index for node in wanted for index in waiting_at[node]]
            samplers = [requests[index].sampler for index in waiting]
            if any(samplers):
                on_device = upload_indices(np.array(rows), logits.device)
                for first in range(0, len(rows), _ROWS_AT_ONCE):
                    part = slice(first, first + _ROWS_AT_ONCE)
                    lengths = [length] * len(samplers[part])
                    chosen.append(choose_next(logits[on_device[part]], samplers[part], lengths))
            elif len(rows) > len(wanted):
                chosen.append(choose(logits)[upload_indices(np.array(rows), logits.device)])
            else:
                chosen.append(choose(logits))
            indices += waiting
        return dict(zip(indices, to_steps(chosen), strict=True))

    def _branches(self, visibility: Visibility, wanted: Int[np.ndarray, " wanted"]) -> Branches:
        device = visibility.mask.device
        is_node = visibility.nodes >= 0
        nodes = visibility.nodes[is_node]
        _, tokens, positions, edits = zip(*map(self._nodes.__getitem__, nodes.tolist()), strict=True)
        by_token = upload_indices(np.array([nodes, tokens, positions, np.flatnonzero(is_node)]), device)
        # Padding repeats the token before it. Any will do before the first.
        layout = np.maximum(is_node.cumsum() - 1, 0).reshape(is_node.shape)
        on_device = upload_indices(layout, device)
        hidden = {}
        if any(isinstance(edit, Block) for edit in edits):
            key_positions = upload_indices(np.array([node[2] for node in self._nodes]), device)[
                visibility.keys
            ]
            shape = (self.adapter.n_layers, self.adapter.n_heads)
            hidden = hidden_by_layer(edits, positions, on_device, key_positions, shape)
        return Branches(
            tokens=by_token[1],
            positions=by_token[2],
            last_position=max(positions),
            slots=by_token[3],
            layout=on_device,
            wanted=upload_indices(wanted, device),
            mask=visibility.mask,
            exchange=partial(
                self._pool.exchange, len(self), by_token[0], visibility.keys.flatten(), len(layout)
            ),
            edits=partial(steering_hooks, edits),
            hidden=hidden,
        )


def is_masked_in_part(pass_: Pass) -> bool:
    """Whether it masks edges in only some layers, heads or queries. Outside generation, other routes do that."""
    return isinstance(pass_.edit, Block) and pass_.edit.mode == "mask" and not pass_.edit.is_total


def _is_path(pass_: Pass) -> bool:
    """Whether the tree can express the pass as nodes."""
    *earlier, last = pass_.read
    if last != len(pass_.tokens) - 1:
        return False
    if isinstance(pass_.edit, Push):
        return pass_ == Pass(pass_.tokens, Push(pass_.edit.steering, pass_.edit.first), pass_.read)
    hidden = pass_.hidden
    # A hidden token has no node that could be read.
    is_readable = hidden is not None and set(hidden).isdisjoint(earlier)
    return is_readable and getattr(pass_.edit, "mode", "mask") == "mask"

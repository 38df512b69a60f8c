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
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from anchorlens.core.progress import Meter
from anchorlens.engine.decoding import Response, Step, StopRule, to_steps, usual_length
from anchorlens.engine.packing import Lineage, PackedPass, lay_out, plan
from anchorlens.engine.passes import Pass
from anchorlens.engine.readouts import Activations, Readout
from anchorlens.engine.rows import Ids
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.adapter import Adapter, Branches, Keys, stack_layers
from anchorlens.models.checks import check_finite


def capacity(token_bytes: int, device: torch.device) -> int:
    """How many tokens' keys and values a tree is meant to hold: 2 GB of them, or 8 GB on a GPU."""
    return (8 if device.type == "cuda" else 2) * 10**9 // token_bytes


class _Pool:
    """Keys and values by node. Padding is written to a spare place at the end."""

    def __init__(self) -> None:
        self._stored: dict[tuple[int, int], Tensor] = {}

    def exchange(
        self, size: int, new: Int[Tensor, " n"], visible: Int[Tensor, "row key"], layer: int, *both: Keys
    ) -> tuple[Keys, ...]:
        """Store the keys and values of the `new` nodes, and give each row those that are `visible` to it."""
        exchanged = []
        for part, states in enumerate(both):
            flat = rearrange(states, "row head pos d_head -> (row pos) head d_head")
            stored = self._stored.get((layer, part), flat[:0])
            if len(stored) <= size:
                grown = flat.new_empty((size + size // 2 + 1, *flat.shape[1:]))
                grown[: len(stored)] = stored
                self._stored[layer, part] = grown
                stored = grown
            stored.index_copy_(0, new.to(flat.device), flat)
            gathered = stored.index_select(0, visible.to(flat.device).flatten())
            exchanged.append(rearrange(gathered, "(row key) head d -> row head key d", row=len(visible)))
        return tuple(exchanged)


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
        self._pool = _Pool()

    def __len__(self) -> int:
        return len(self._nodes)

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        if self.adapter.cannot_branch:
            return self.adapter.cannot_branch
        window = self.adapter.window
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
        names = [hook_name(layer, readout.site) for layer in range(self.adapter.n_layers)]
        leaves = [self._path(pass_.tokens, set(pass_.hidden or ())) for pass_ in passes]
        activations: dict[int, Tensor] = {}
        for packed, nodes, slots in self._passes(leaves):
            store: dict[int, Tensor] = {}

            def keep(activation: Tensor, hook: Any, slots: Tensor = slots, store: Any = store) -> None:
                store[hook.layer()] = activation.flatten(0, 1)[slots]

            self._run(packed, hooks=[(name, keep) for name in names])
            activations.update(zip(nodes, check_finite(stack_layers(store))[:, :, None], strict=True))
        if any(pass_.edit for pass_ in passes):
            self._forget(known)  # no later pass descends from a knockout, so its place in the pool is free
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
        steps: dict[tuple[int, int], Step] = {}
        for nodes, logits in self._logits(list(asked)):
            cells = [(row, token) for row, node in enumerate(nodes) for token in set(asked[node])]
            rows = [row for row, _ in cells]
            tokens = [token for _, token in cells]
            for (row, token), step in zip(cells, to_steps(logits[rows], tokens), strict=True):
                steps[nodes[row], token] = step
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
        while live:
            steps: dict[int, Step] = {}
            with self.meter.part(
                0, prompt_share
            ):  # after the first step, the meter is already past this part
                for nodes, logits in self._logits(list(live.values())):
                    steps.update(zip(nodes, to_steps(logits), strict=True))
            continuing = {}
            for index, node in live.items():
                if rule.extend(responses[index], steps[node], len(prompts[index])):
                    token, _, _ = steps[node]
                    _, _, position = self._nodes[node]
                    continuing[index] = self._child(node, token, position + 1)
            live = continuing
            left = sum(rule.share_left(responses[index]) for index in live) / len(prompts)
            self.meter.advance(1 - (1 - prompt_share) * left)
        return responses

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
        node = -1
        for position, token in enumerate(tokens):
            if not blocked or position not in blocked or position == len(tokens) - 1:
                node = self._child(node, token, position)
        return node

    def _lineage(self, node: int) -> Lineage:
        ancestors = []
        while node >= 0:
            ancestors.append(node)
            node = self._nodes[node][0]
        return ancestors[::-1]

    def _passes(self, leaves: list[int]) -> Iterator[tuple[PackedPass, list[int], Int[Tensor, " leaf"]]]:
        """Each pass, the leaves in it, and their places among its nodes. A leaf is run even if it was before."""
        # A new node is run on the way to its child. A lineage for every token of a response would be quadratic.
        on_the_way = {self._nodes[leaf][0] for leaf in leaves} - self._computed
        lineages = map(self._lineage, set(leaves) - on_the_way)
        passes = plan(lineages, self._computed, self.budget, self.adapter.d_model)
        wanted = np.array(leaves)
        for rows in self.meter.over(passes, lambda rows: sum(map(len, rows))):
            packed = lay_out(rows)
            slots = np.flatnonzero(np.isin(packed.nodes, wanted))
            yield packed, packed.nodes.flat[slots].tolist(), torch.from_numpy(slots)

    def _logits(self, leaves: list[int]) -> Iterator[tuple[list[int], Float[Tensor, "n d_vocab"]]]:
        for packed, nodes, slots in self._passes(leaves):
            if not nodes:
                self._run(packed)  # only for its keys and values
                continue

            def pick_leaves(final: Tensor, slots: Tensor = slots) -> Tensor:
                return final.flatten(0, 1)[slots][None]

            yield nodes, self._run(packed, unembed=pick_leaves)[0]

    def _run(self, packed: PackedPass, hooks: Hooks | None = None, unembed: Any = None) -> Any:
        device = self.adapter.device
        dtype = self.adapter.dtype
        nodes = torch.from_numpy(packed.nodes)
        # Padding, which is node -1, runs as a copy of node 0 and is stored in the pool's spare place.
        _, tokens, positions = torch.tensor([self._nodes[max(node, 0)] for node in packed.nodes.flat]).T
        places = nodes.flatten() % (len(self) + 1)
        visible = torch.from_numpy(packed.keys)
        hidden = torch.from_numpy(~packed.allowed).to(device)[:, None]
        branches = Branches(
            tokens=tokens.view_as(nodes),
            positions=positions.view_as(nodes).to(device),
            mask=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min),
            exchange=partial(self._pool.exchange, len(self), places.to(device), visible.to(device)),
        )
        logits = self.adapter.run_branches(branches, hooks or [], unembed)
        self._computed.update(packed.nodes[packed.nodes >= 0].tolist())
        return logits

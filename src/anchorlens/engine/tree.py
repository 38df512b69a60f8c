"""The prefix tree: a route on which every distinct prefix is computed once. It needs a bridge.

    position   0     1     2          3       4    5
    clean      <s> - Q: -- capital -- Peru -- A: - Lima
    knockout               └------------------A: - Lima      "Peru" is blocked, so it is left out

1. A node is a token at a position after a parent node. Sequences with one prefix share nodes.
2. A knockout in all layers is the same sequence without the blocked tokens, at unchanged positions.
3. The nodes still to be computed are cut into rows with no padding between sequences. A 4D mask lets each node
   attend to its own lineage alone.
4. Keys and values live in one pool. Each layer writes the new ones before it reads, so a node may descend from
   a node in another row of the same pass.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from anchorlens.engine.decoding import Response, Step, StopRule, to_steps
from anchorlens.engine.passes import Pass
from anchorlens.engine.readouts import Activations, Readout
from anchorlens.engine.rows import Ids, pad
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.adapter import Adapter, Keys, stack_layers
from anchorlens.models.bridge import BridgeAdapter
from anchorlens.models.checks import check_finite

# Beyond this length a tree's rows attend to more masked keys than sharing saves.
_LONGEST = 256
# Wider rows attend to more keys that they mask out. Narrower ones copy the shared keys more often.
_ROW_WIDTH = 16


class _Pool(DynamicCache):
    """Keys and values by node. A pass writes the `new` nodes and reads each row's `visible` ones."""

    new: Int[Tensor, " n"]
    visible: Int[Tensor, "row key"]
    size: int

    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[tuple[int, int], Tensor] = {}

    def update(
        self, key_states: Keys, value_states: Keys, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Keys, Keys]:
        return self._exchange((layer_idx, 0), key_states), self._exchange((layer_idx, 1), value_states)

    def _exchange(self, name: tuple[int, int], states: Keys) -> Keys:
        flat = rearrange(states, "row head pos d_head -> (row pos) head d_head")[: len(self.new)]
        stored = self._stored.get(name, flat[:0])
        if len(stored) < self.size:
            grown = flat.new_empty((2 * self.size, *flat.shape[1:]))
            grown[: len(stored)] = stored
            stored = self._stored[name] = grown
        stored.index_copy_(0, self.new.to(flat.device), flat)
        gathered = stored.index_select(0, self.visible.to(flat.device).flatten())
        return rearrange(gathered, "(row key) head d_head -> row head key d_head", row=len(states))


class Tree:
    """Runs passes of at most `budget` nodes, and remembers the clean nodes that it has computed."""

    name = "prefix tree"

    def __init__(self, adapter: Adapter, budget: int) -> None:
        self.adapter, self.budget = adapter, budget
        self._ids: dict[tuple[int, int, int], int] = {}
        self._tokens: list[int] = []
        self._positions: list[int] = []
        self._lineages: list[tuple[int, ...]] = []  # a node's ancestors, then itself
        self._computed: set[int] = set()
        self._pool = _Pool()

    def __len__(self) -> int:
        return len(self._tokens)

    def declines(self, length: int, passes: Sequence[Pass], readout: Readout | None) -> str | None:
        if not isinstance(self.adapter, BridgeAdapter):
            return "it needs a TransformerBridge"
        # The mask replaces any sliding window.
        if length > (longest := min(_LONGEST, self.adapter.window or _LONGEST)):
            return f"it takes at most {longest} tokens"
        if any(one.hidden is None or getattr(one.edit, "mode", "mask") != "mask" for one in passes):
            return "it can only mask tokens from all later ones, in every layer and head, and read the last"
        if readout and (type(readout) is not Activations or readout.layers is not None):
            return "it can only read the activations of all layers"
        return None

    def run(self, passes: Sequence[Pass], readout: Any) -> list[Tensor]:
        known, site = len(self), readout.site
        leaves = [self._path(one.tokens, set(one.hidden or ())) for one in passes]
        found: dict[int, Tensor] = {}
        for nodes, slots in self._passes(leaves):
            store: dict[int, Tensor] = {}

            def keep(activation: Tensor, hook: Any, slots: list[int] = slots, store: Any = store) -> None:
                store[hook.layer()] = activation.flatten(0, 1)[slots]

            self._run(nodes, hooks=[(hook_name(layer, site), keep) for layer in range(self.adapter.n_layers)])
            read = check_finite(stack_layers(store))[:, :, None]
            found.update(zip((nodes[slot] for slot in slots), read, strict=True))
        if any(one.edit for one in passes):
            self._forget(known)  # no later pass descends from a knockout, so its place in the pool is free
        return [found[leaf] for leaf in leaves]

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        asked: dict[int, list[int]] = {}  # the tokens whose probability is wanted after each node
        paths = []
        for prompt, response in zip(prompts, responses, strict=True):
            lineage = self._lineages[self._path([*prompt, *response[:-1]])]
            paths.append(list(zip(lineage[len(prompt) - 1 :], response, strict=True)))
            for node, token in paths[-1]:
                asked.setdefault(node, []).append(token)
        steps: dict[tuple[int, int], Step] = {}
        for nodes, logits in self._logits(list(asked)):
            pairs = [(row, node, token) for row, node in enumerate(nodes) for token in set(asked[node])]
            scored = to_steps(logits[[row for row, _, _ in pairs]], [token for _, _, token in pairs])
            steps.update(zip(((node, token) for _, node, token in pairs), scored, strict=True))
        found = [Response() for _ in prompts]
        for response_found, path in zip(found, paths, strict=True):
            for pair in path:
                response_found.add(steps[pair])
        return found

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        responses = [Response() for _ in prompts]
        live = {index: self._path(prompt) for index, prompt in enumerate(prompts)}
        while live:
            steps: dict[int, Step] = {}
            for nodes, logits in self._logits(list(live.values())):
                steps.update(zip(nodes, to_steps(logits), strict=True))
            live = {
                index: self._child(node, steps[node][0], self._positions[node] + 1)
                for index, node in live.items()
                if rule.extend(responses[index], steps[node], len(prompts[index]))
            }
        return responses

    def _forget(self, first: int) -> None:
        self._computed.difference_update(range(first, len(self)))
        del self._tokens[first:], self._positions[first:], self._lineages[first:]
        while len(self._ids) > first:
            self._ids.popitem()

    def _child(self, parent: int, token: int, position: int) -> int:
        node = self._ids.setdefault((parent, token, position), len(self._tokens))
        if node == len(self._tokens):
            self._tokens.append(token)
            self._positions.append(position)
            self._lineages.append((*self._lineages[parent], node) if parent >= 0 else (node,))
        return node

    def _path(self, tokens: Ids, blocked: set[int] | None = None) -> int:
        node = -1
        for position, token in enumerate(tokens):
            if not blocked or position not in blocked or position == len(tokens) - 1:  # it sees itself
                node = self._child(node, token, position)
        return node

    def _passes(self, leaves: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """The nodes of each pass, and the leaves' places among them. A leaf is run even if it was before."""
        wanted = set(leaves)
        needed = {node for leaf in wanted for node in self._lineages[leaf]} - self._computed | wanted
        ordered = sorted(needed, key=self._lineages.__getitem__)  # parents first, relatives together
        size = math.ceil(len(ordered) / math.ceil(len(ordered) / self.budget))
        for first in range(0, len(ordered), size):
            nodes = ordered[first : first + size]
            yield nodes, [slot for slot, node in enumerate(nodes) if node in wanted]

    def _logits(self, leaves: list[int]) -> Iterator[tuple[list[int], Float[Tensor, "n d_vocab"]]]:
        for nodes, slots in self._passes(leaves):
            if not slots:
                self._run(nodes)
                continue
            logits = self._run(nodes, unembed=lambda final, slots=slots: final.flatten(0, 1)[slots][None])
            yield [nodes[slot] for slot in slots], logits[0]

    def _run(self, nodes: list[int], hooks: Hooks | None = None, unembed: Any = None) -> Any:
        width = math.ceil(len(nodes) / math.ceil(len(nodes) / _ROW_WIDTH))
        padded = nodes + nodes[-1:] * (-len(nodes) % width)
        rows = [padded[first : first + width] for first in range(0, len(padded), width)]
        visible = _rectangle([sorted(set().union(*(self._lineages[node] for node in row))) for row in rows])
        lineages = _rectangle([self._lineages[node] for node in padded]).view(len(rows), -1)
        allowed = torch.searchsorted(visible, lineages).view(len(rows), 1, width, -1)
        dtype = self.adapter.dtype
        mask = torch.full((len(rows), 1, width, visible.shape[1]), torch.finfo(dtype).min, dtype=dtype)
        self._pool.new = torch.tensor(nodes, device=self.adapter.device)
        self._pool.visible, self._pool.size = visible.to(self.adapter.device), len(self)
        output = self.adapter.run(
            [[self._tokens[node] for node in row] for row in rows],
            hooks=hooks,
            unembed=unembed,
            cache=self._pool,
            attention_mask=mask.scatter(-1, allowed, 0.0),
            position_ids=torch.tensor([[self._positions[node] for node in row] for row in rows]),
        )
        self._computed.update(nodes)
        return output.logits


def _rectangle(rows: Sequence[Ids]) -> Int[Tensor, "row column"]:
    # Repeating the last entry keeps a row sorted. The search finds its first copy, so the others stay masked.
    return torch.from_numpy(np.array(pad(rows)))

"""The edits that a prefix tree's nodes can carry, and how they act on a pass over those nodes."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchorlens.engine.passes import Block, Steering, alike
from anchorlens.hooks.uploading import upload
from anchorlens.hooks.wiring import Hooks

NodeEdit = Steering | Block | None  # a node's children inherit it


def steering_hooks(edits: Sequence[NodeEdit], order: Int[Tensor, "batch pos"]) -> Hooks:
    """For tokens with these `edits`, which the model gets in this `order`."""
    hooks: Hooks = []
    for steering in dict.fromkeys(edit for edit in edits if isinstance(edit, Steering)):
        is_steered = upload(torch.tensor([edit is steering for edit in edits]), order.device)
        hooks += steering.hooks(is_steered[order], steering.vectors)
    return hooks


def hidden_by_layer(
    edits: Sequence[NodeEdit],
    positions: Sequence[int],
    layout: Int[Tensor, "row slot"],
    key_positions: Int[Tensor, "row key"],
    shape: tuple[int, int],
) -> dict[int, Bool[Tensor, "row #head slot key"]]:
    """The edges that the tokens' knockouts block, in a model whose `shape` is so many layers and heads."""
    n_layers, n_heads = shape
    blocks = {
        token: edit
        for token, (edit, position) in enumerate(zip(edits, positions, strict=True))
        if isinstance(edit, Block) and (edit.queries is None or position in edit.queries)
    }
    tokens = list(blocks)
    hidden: dict[int, Tensor] = {}
    for members in alike((block.layers, block.heads) for block in blocks.values()):
        is_blocked = torch.zeros(len(edits), max(positions) + 1, dtype=torch.bool)
        for token in (tokens[member] for member in members):
            is_blocked[token, [key for key in blocks[token].keys if key < positions[token]]] = True
        # A slot's own keys are at no later position. Those of other slots may be, and are masked anyway.
        columns = key_positions.clamp(max=max(positions))
        edges = upload(is_blocked, layout.device)[layout[:, :, None], columns[:, None]][:, None]
        block = blocks[tokens[members[0]]]
        for layer in block.layers or range(n_layers):
            in_layer = edges
            if block.heads is not None:
                heads = torch.tensor([(layer, head) in block.heads for head in range(n_heads)])
                in_layer = edges & upload(heads, layout.device)[:, None, None]
            hidden[layer] = hidden[layer] | in_layer if layer in hidden else in_layer
    return hidden

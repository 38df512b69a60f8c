"""Saliency: abs(A·∂L/∂A) on the attention edges from the answer's tokens to the question's.

L is the cross-entropy of the probe at layer k against the example's label. The mean runs over heads, edges and
layers up to k.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from anchorlens import hooks
from anchorlens.errors import AnchorlensError
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.engine import Engine
from anchorlens.pipeline.workspace import Workspace


def saliency(workspace: Workspace, dataset: str, limit: int | None, layer: int) -> pd.DataFrame:
    if workspace.settings.position == "before_answer":
        raise AnchorlensError(
            "Saliency needs a probe that reads the answer, and this run's reads the token before it."
        )
    rows, engine = workspace.examples(dataset, limit), workspace.engine()
    weight, bias = workspace.probe(dataset)
    examples = list(rows.itertuples())
    values: dict[int, float] = {}
    with workspace.progress.bar(f"{dataset}: saliency", len(rows)) as bar:

        def work(chunk: Sequence[Any]) -> list[float]:
            return _batch(engine, chunk, workspace.settings.site, layer, weight[:, layer], bias[:, layer])

        # A backward pass keeps every layer's activations, so rows count for more than their tokens.
        for batch in engine.rows.batches([example.token_ids for example in examples], extra=32):
            values.update(
                zip(batch, engine.in_chunks([examples[index] for index in batch], work), strict=True)
            )
            bar.update(len(batch))
    return rows[["dataset", "id"]].assign(
        layer=layer,
        saliency=[values[index] for index in range(len(rows))],
        pathway=workspace.knockout(dataset, rows["id"], "pathway")[:, layer],
    )


def _batch(
    engine: Engine,
    examples: Sequence[Any],
    site: str,
    layer: int,
    weight: Float[Tensor, "fold d_model"],
    bias: Float[Tensor, " fold"],
) -> list[float]:
    tokens = [example.token_ids[: example.probe_position + 1] for example in examples]
    cut, past, rest = engine.rows.split(tokens, min(example.answer_positions[0] for example in examples))
    # With A scaled by ones, the gradient on the ones is A·∂L/∂A. It also works when the weights are frozen.
    ones: list[Tensor] = []

    def scale(pattern: Tensor, hook: Any) -> Tensor:
        ones.append(torch.ones_like(pattern, requires_grad=True))
        return pattern * ones[-1]

    store: dict[int, Tensor] = {}
    edits: Hooks = [(hook_name(below, "pattern"), scale) for below in range(layer + 1)]
    edits += hooks.capture(
        store, site, positions=[[len(row) - 1] for row in tokens], layers=layer, detach=False, cached=cut
    )
    engine.adapter.run(rest, past=past, hooks=edits, until=layer, grad=True)
    with torch.enable_grad():
        folds = [example.fold for example in examples]
        logits = (store[layer][:, 0].float().cpu() * weight[folds]).sum(-1) + bias[folds]
        labels = torch.tensor([float(example.correct) for example in examples])
        gradients = torch.autograd.grad(
            binary_cross_entropy_with_logits(logits, labels, reduction="sum"), ones
        )
    found = []
    for row, example in enumerate(examples):
        queries, keys = [at - cut for at in example.answer_positions], example.blocked_positions
        edges = [gradient[row][:, queries][:, :, keys].float().abs().mean().item() for gradient in gradients]
        found.append(sum(edges) / len(edges))
    return found

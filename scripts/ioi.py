"""Repeat the exact patching matrices of TransformerLens's IOI demo on gpt2, with the exported hooks.

The file holds the prompts, their answers and the matrices. Clean activations go into the corrupted run.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import anchorlens as al
from anchorlens import hooks


def matrices(data: dict[str, Any]) -> dict[str, np.ndarray]:
    """By site. Columns are positions for the sites that end in _pre or _out, and heads for the others."""
    published = data["exact_layer_by_position"] | data["exact_layer_by_head"]
    our_names = {"out": "z"}
    return {our_names.get(site, site): np.array(matrix) for site, matrix in published.items()}


def patcher(model: Any, data: dict[str, Any], site: str) -> Callable[[int, int], float]:
    """Gives one cell: the share of the logit difference that the patch brings back."""
    clean = model.to_tokens(data["prompts"], prepend_bos=True)
    # The prompts come in pairs, and each is the other's corrupted form.
    corrupted = clean[[row ^ 1 for row in range(len(clean))]]
    store = {}
    answers = torch.tensor([[model.to_single_token(word) for word in pair] for pair in data["answers"]])
    last_only = [("unembed.hook_in", lambda final, hook: final[:, -1:])]

    @torch.no_grad()
    def difference(tokens: torch.Tensor, edits: list[Any]) -> float:
        logits = model.run_with_hooks(tokens, fwd_hooks=edits + last_only)[:, -1].cpu().gather(1, answers)
        return float((logits[:, 0] - logits[:, 1]).mean())

    best = difference(clean, hooks.capture(store, site))
    worst = difference(corrupted, [])

    def cell(layer: int, column: int) -> float:
        if "_" in site:
            edits = hooks.patch(site, [column], store, layers=layer, heads=None)
        else:
            edits = hooks.patch(site, None, store, layers=layer, heads=[column])
        return (difference(corrupted, edits) - worst) / (best - worst)

    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    data = json.loads(parser.parse_args().file.read_text())
    model = al.load_model("gpt2", dtype="float32")
    for site, expected in matrices(data).items():
        cell = patcher(model, data, site)
        cells = list(np.ndindex(expected.shape))
        progress = tqdm(cells, desc=site, leave=False)
        error = max(abs(cell(layer, column) - expected[layer, column]) for layer, column in progress)
        print(f"{site}: {len(cells)} cells, largest error {error:.1e}")


if __name__ == "__main__":
    main()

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
    found = data["exact_layer_by_position"] | data["exact_layer_by_head"]
    return {{"out": "z"}.get(site, site): np.array(matrix) for site, matrix in found.items()}


def patcher(model: Any, data: dict[str, Any], site: str) -> Callable[[int, int], float]:
    """Gives one cell: the share of the logit difference that the patch brings back."""
    clean = model.to_tokens(data["prompts"], prepend_bos=True)
    corrupted, store = clean[[row ^ 1 for row in range(len(clean))]], {}
    answers = torch.tensor([[model.to_single_token(word) for word in pair] for pair in data["answers"]])
    last_only = [("unembed.hook_in", lambda final, hook: final[:, -1:])]

    @torch.no_grad()
    def difference(tokens: torch.Tensor, edits: list[Any]) -> float:
        logits = model.run_with_hooks(tokens, fwd_hooks=edits + last_only)[:, -1].cpu().gather(1, answers)
        return float((logits[:, 0] - logits[:, 1]).mean())

    best, worst = difference(clean, hooks.capture(store, site)), difference(corrupted, [])

    def cell(layer: int, column: int) -> float:
        positions, heads = ([column], None) if "_" in site else (None, [column])
        edits = hooks.patch(site, positions, store, layers=layer, heads=heads)
        return (difference(corrupted, edits) - worst) / (best - worst)

    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    data, model = json.loads(parser.parse_args().file.read_text()), al.load_model("gpt2", dtype="float32")
    for site, expected in matrices(data).items():
        cell, cells = patcher(model, data, site), list(np.ndindex(expected.shape))
        error = max(abs(cell(*at) - expected[at]) for at in tqdm(cells, desc=site, leave=False))
        print(f"{site}: {len(cells)} cells, largest error {error:.1e}")


if __name__ == "__main__":
    main()

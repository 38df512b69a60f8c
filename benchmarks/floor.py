"""The least time that a study's passes could take: the matrix products of the tokens that must be computed."""

import time

import pandas as pd
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anchorlens.core.settings import DEFAULT_MODEL

PASSES = ("answers", "clean", "knockout", "random")


def count_work(examples: pd.DataFrame) -> dict[str, int]:
    """Tokens with one prefix count once, and blocked ones not at all. Every generated token is unembedded."""
    nodes = {}
    keys = 0
    unembedded = set()

    def walk(tokens, blocked=()) -> list[int]:
        nonlocal keys
        path = [-1]
        for position, token in enumerate(tokens):
            if position not in blocked or position == len(tokens) - 1:
                node = (path[-1], token, position)
                if node not in nodes:
                    nodes[node] = len(nodes)
                    keys += len(path)
                path.append(nodes[node])
        return path[1:]

    for row in examples.dropna(subset="prompt_length").itertuples():
        fed = row.token_ids[:-1] if row.truncated else row.token_ids  # nothing follows a cut-off response
        unembedded.update(walk(fed)[row.prompt_length - 1 :])
        if pd.isna(row.skipped):
            for blocked in (row.blocked_positions, row.random_positions):
                walk(row.token_ids[: row.probe_position + 1], set(blocked))
    return {"tokens": len(nodes), "keys": keys, "unembedded": len(unembedded)}


class Floor:
    """Counts the blocks' weights, attention and the unembedding, at the best rate that the blocks reach here."""

    def __init__(self, config=None, dtype=torch.float32, device="cpu", clock=time.perf_counter) -> None:
        config = config or AutoConfig.from_pretrained(DEFAULT_MODEL)
        with torch.device("meta"):
            blocks = AutoModelForCausalLM.from_config(config).model.layers
        shapes = [weight.shape for weight in blocks.parameters() if weight.ndim == 2]
        self.flops = {
            "tokens": 2 * sum(shape.numel() for shape in shapes),
            "keys": 4 * len(blocks) * config.hidden_size,
            "unembedded": 2 * config.vocab_size * config.hidden_size,
        }
        if device == "cuda":  # one block is larger than any cache there
            shapes = shapes[: len(shapes) // len(blocks)]
        self._weights = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
        self._clock = clock
        sizes = (2048, 8192, 8192, 16384) if device == "cuda" else (256, 512, 1024, 1024)
        self.rate = max(map(self.measure_rate, sizes))

    def seconds(self, examples: pd.DataFrame) -> float:
        return sum(count * self.flops[name] for name, count in count_work(examples).items()) / self.rate

    def measure_rate(self, tokens: int) -> float:
        inputs = {weight.shape[1]: weight for weight in self._weights}
        inputs = {width: weight.new_empty(tokens, width).normal_() for width, weight in inputs.items()}
        start = self._clock()
        for weight in self._weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)
        return 2 * tokens * sum(weight.numel() for weight in self._weights) / (self._clock() - start)

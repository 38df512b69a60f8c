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

    def __init__(self) -> None:
        config = AutoConfig.from_pretrained(DEFAULT_MODEL)
        with torch.device("meta"):
            blocks = AutoModelForCausalLM.from_config(config).model.layers
        weights = [torch.randn(weight.shape) for weight in blocks.parameters() if weight.ndim == 2]
        self.flops = {
            "tokens": 2 * sum(weight.numel() for weight in weights),
            "keys": 4 * len(blocks) * config.hidden_size,
            "unembedded": 2 * config.vocab_size * config.hidden_size,
        }
        self.rate = max(self._rate(weights, tokens) for tokens in (256, 512, 1024, 1024))

    def seconds(self, examples: pd.DataFrame) -> float:
        return sum(count * self.flops[name] for name, count in count_work(examples).items()) / self.rate

    def _rate(self, weights: list[torch.Tensor], tokens: int) -> float:
        inputs = {width: torch.randn(tokens, width) for width in {weight.shape[1] for weight in weights}}
        start = time.perf_counter()
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)
        return tokens * self.flops["tokens"] / (time.perf_counter() - start)

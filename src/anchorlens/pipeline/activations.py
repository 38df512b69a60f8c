"""The probed activations of a set of examples, clean or intervened, kept as shards and read a layer at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.models.engine import Engine
from anchorlens.models.rows import Reading
from anchorlens.settings import Settings
from anchorlens.store.cache import Cache

SHARD_SIZE = 384
# The column that lists what each condition blocks.
CONDITIONS = {"clean": None, "knockout": "blocked_positions", "random": "random_positions"}


def split_into_shards(questions: Sequence[str], ids: Sequence[str]) -> list[list[int]]:
    """Row indices in equal shards. Sorting brings questions that open alike together, whatever the row order."""
    order = sorted(range(len(ids)), key=lambda index: (questions[index], ids[index]))
    return [part.tolist() for part in np.array_split(order, math.ceil(len(order) / SHARD_SIZE))]


def reading_of(example: Any, condition: str) -> Reading:
    column = CONDITIONS[condition]
    return Reading.at(example.token_ids, example.probe_position, getattr(example, column) if column else ())


class Activations:
    """Finds shards in the cache, and asks for the model only when one is missing."""

    def __init__(self, cache: Cache, settings: Settings, engine: Callable[[], Engine]) -> None:
        self.cache, self.settings, self.engine = cache, settings, engine

    def shard(self, readings: Sequence[Reading]) -> str:
        site, blocks = self.settings.site, any(reading.blocked for reading in readings)
        inputs = [
            site,
            blocks and self.settings.mode,
            [(reading.tokens, reading.blocked) for reading in readings],
        ]
        return self.cache.ensure(
            "activations",
            inputs,
            lambda: {"activations": self.engine().read(readings, site).transpose(0, 1).contiguous()},
        )

    def read(self, readings: Sequence[Reading]) -> Float[Tensor, "n layer d_model"]:
        return self.cache.load(self.shard(readings))["activations"].transpose(0, 1)

    def by_layer(self, examples: pd.DataFrame, condition: str) -> Callable[[int], Float[Tensor, "n d_model"]]:
        """A reader of one layer for the usable rows among all of one set's `examples`, in their order."""
        rows, good = list(examples.itertuples()), examples["skipped"].isna().to_numpy()
        parts = split_into_shards(examples["question"].tolist(), examples["id"].tolist())
        parts = [kept for part in parts if (kept := [index for index in part if good[index]])]
        names = [self.shard([reading_of(rows[index], condition) for index in part]) for part in parts]
        order = torch.tensor([index for part in parts for index in part]).argsort()
        return lambda layer: torch.cat([self.cache.load_layer(name, layer) for name in names])[order]

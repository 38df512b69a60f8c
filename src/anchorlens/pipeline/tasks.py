"""Tasks: what the cached loop computes for each shard."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import torch

from anchorlens.core.example import Example
from anchorlens.core.settings import Position, Site
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Edit, Pass, Target
from anchorlens.engine.readouts import Activations
from anchorlens.store.cache import Tensors
from anchorlens.store.keys import Key

Item = TypeVar("Item")


def probed_pass(
    example: Example, position: Position, edit: Edit | None = None, target: Target | None = None
) -> Pass:
    """The pass that reads what the probe reads, under the run's `position`."""
    return Pass(example.probed_tokens(), edit, example.read_positions(position), target)


@dataclass(frozen=True)
class Task(ABC, Generic[Item]):
    """Work on a shard of items. `compute` may use only the engine, the items and the task's fields.

    All three are in the cache key, with the class's name. So a task that comes to compute something else needs a new
    name.
    """

    by_row: ClassVar[bool] = False  # whether a run with `reuse` can take single items from a shard

    @property
    @abstractmethod
    def kind(self) -> str:
        """The first part of its shards' file names."""

    @abstractmethod
    def compute(self, engine: Engine, items: list[Item]) -> Tensors: ...

    def released_inputs(self, items: list[Item]) -> object:
        """What releases up to a07340d hashed for this shard. A newer task has nothing to add here."""
        return None

    def released_rows(self, items: list[Item]) -> Sequence[object]:
        """The same for each item of a task that is reused `by_row`."""
        return ()

    def key(self, items: list[Item]) -> Key:
        return Key(
            self.kind, self, items, self.by_row, self.released_inputs(items), self.released_rows(items)
        )


@dataclass(frozen=True)
class ReadActivations(Task[Pass]):
    """Each pass's mean activation over the positions that it reads, as [layer, pass, d_model]."""

    by_row = True
    site: Site
    prefix: str = "activations"

    @property
    def kind(self) -> str:
        return self.prefix

    def compute(self, engine: Engine, items: list[Pass]) -> Tensors:
        return {"activations": engine.means(items, self.site)}

    def released_inputs(self, items: list[Pass]) -> object:
        modes = {item.edit.mode for item in items if isinstance(item.edit, Block)}
        only_hides = all(item.hidden is not None and len(item.read) == 1 for item in items)
        if not only_hides or len(modes) > 1:
            return [self.site, items]
        return [self.site, modes.pop() if modes else False, [(item.tokens, item.hidden) for item in items]]

    def released_rows(self, items: list[Pass]) -> Sequence[object]:
        return [[self.site, item] for item in items]


@dataclass(frozen=True)
class SumActivations(Task[Pass]):
    """The sum over a shard's passes and the positions that they read, as [layer, 1, d_model]."""

    kind = "mean"
    site: Site

    def compute(self, engine: Engine, items: list[Pass]) -> Tensors:
        by_pass = engine.run(items, Activations(self.site, layers=range(engine.adapter.n_layers)))
        sums = [activations.float().sum(1, keepdim=True) for activations in by_pass]
        return {"sum": torch.stack(sums).sum(0)}

    def released_inputs(self, items: list[Pass]) -> object:
        return [self.site, items]

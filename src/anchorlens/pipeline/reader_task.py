"""The reader's work as a task, so that a run that carries on need not load the reader again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from anchorlens.engine.engine import Engine
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.tasks import Task
from anchorlens.store.cache import Tensors
from anchorlens.store.keys import OUTSIDE_KEY
from anchorlens.text.passages import Passage
from anchorlens.text.words import Chars


@dataclass(frozen=True)
class FindAnswers(Task[Passage]):
    """Where each passage answers its question. `weights`, the reader's hash, stands for `read` in the key."""

    kind = "reader"
    by_row = True
    weights: str
    read: Callable[[Passage], Chars | None] = field(metadata=OUTSIDE_KEY)

    def compute(self, engine: Engine, items: list[Passage]) -> Tensors:
        spans = [self.read(passage) or () for passage in items]
        return {
            "lengths": torch.tensor([len(span) for span in spans]),
            "places": torch.tensor([end for span in spans for end in span], dtype=torch.long),
        }

    def released_inputs(self, items: list[Passage]) -> object:
        return self.released_rows(items)

    def released_rows(self, items: list[Passage]) -> Sequence[object]:
        return [[self.weights, passage] for passage in items]

    def spans(self, runner: Runner, passages: Sequence[Passage]) -> list[Chars | None]:
        [shard] = runner.compute(self, passages).shards()
        spans = shard["places"].split(shard["lengths"].tolist())
        return [(int(span[0]), int(span[1])) if len(span) else None for span in spans]

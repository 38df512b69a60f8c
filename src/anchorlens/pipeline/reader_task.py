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

# Releases cut their input at 384 tokens, a few of them special. A text has no more tokens than bytes.
_NEVER_CUT = 370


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
        if not passages:
            return []
        [shard] = runner.compute(self, passages).shards()
        spans = shard["places"].split(shard["lengths"].tolist())
        return [(int(span[0]), int(span[1])) if len(span) else None for span in spans]


class FindAnswersInWindows(FindAnswers):
    """For passages that a release may have cut short, so that none of its results serves them."""

    def released_inputs(self, items: list[Passage]) -> object:
        return None

    def released_rows(self, items: list[Passage]) -> Sequence[object]:
        return ()


def cached_spans(
    runner: Runner, weights: str, read: Callable[[Passage], Chars | None], passages: Sequence[Passage]
) -> list[Chars | None]:
    """The answer in each passage. Lengths are in bytes, since counting tokens would load the reader."""
    is_long = [len(f"{passage.question}{passage.text}".encode()) > _NEVER_CUT for passage in passages]
    spans: dict[int, Chars | None] = {}
    for task, wanted in ((FindAnswers, False), (FindAnswersInWindows, True)):
        rows = [row for row, long in enumerate(is_long) if long == wanted]
        spans.update(
            zip(rows, task(weights, read).spans(runner, [passages[row] for row in rows]), strict=True)
        )
    return [spans[row] for row in range(len(passages))]

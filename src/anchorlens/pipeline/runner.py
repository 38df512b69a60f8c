"""The shard loop: work goes to the engine a shard at a time, through the cache, so that it can carry on."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from anchorlens.core.errors import ModelError
from anchorlens.core.progress import Progress
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.data.question import Question
from anchorlens.engine.decoding import usual_length
from anchorlens.engine.engine import Engine, RouteChoice
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.store.cache import Cache, Tensors
from anchorlens.text.prompts import Prompter, PromptFormat

Item = TypeVar("Item")
Found = TypeVar("Found")
Shards = list[list[int]]

SHARD_SIZE = 384


def split_into_shards(rows: Iterable[Any], size: int | None = None) -> Shards:
    """The indices of questions or examples, in equal shards. Sorting brings shared prefixes together."""
    keys = [(row.question, row.id) for row in rows]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    count = math.ceil(len(order) / (size or SHARD_SIZE))
    return [part.tolist() for part in np.array_split(order, count)] if count else []


def guess_tokens(rows: Sequence[Question], settings: Settings) -> tuple[float, float, float]:
    """The mean tokens of a row's question, context and response, at four bytes a token."""

    def tokens(text: str | None) -> float:
        return len((text or "").encode(errors="replace")) / 4

    def response(row: Question) -> float:
        ids = row.response_ids or (row.token_ids or ())[row.prompt_length :]
        return len(ids) or tokens(row.response) or usual_length(settings.max_new_tokens or 1)

    sizes = [
        (tokens(" ".join([row.question, *(row.choices or ())])), tokens(row.context), response(row))
        for row in rows
    ]
    return tuple(np.mean(sizes or [(1, 0, 1)], axis=0).tolist())


def recorded_shard_sizes(record: Record | None) -> dict[str, int]:
    return {
        name: about.get("shard_size", SHARD_SIZE)
        for name, about in (record["datasets"] if record else {}).items()
    }


class Runner:
    """One job's way to the model, which is loaded and checked only if the cache lacks something.

    `shard_sizes` says by set how many rows go in a shard. The cache finds a shard only if it is cut the same way.
    """

    def __init__(
        self,
        settings: Settings,
        model: RecordedModel,
        cache: Cache,
        progress: Progress,
        shard_sizes: dict[str, int] | None = None,
    ) -> None:
        self.shard_sizes = dict(shard_sizes or {})
        self.settings, self.model, self.cache, self.progress = settings, model, cache, progress
        self._choices: dict[str, Counter[RouteChoice]] = defaultdict(Counter)
        self._bar: tqdm | None = None

    def fresh(self) -> "Runner":
        """The runner of a new job, which checks the model again."""
        return Runner(self.settings, self.model, self.cache, self.progress, self.shard_sizes)

    @cached_property
    def engine(self) -> Engine:
        return self.model.engine()

    def shards(self, name: str, questions: Sequence[Question]) -> Shards:
        """Long rows get smaller shards, so that what answering computes is still in memory for the knockouts."""
        if name not in self.shard_sizes:
            fitting = self.engine.capacity / sum(guess_tokens(questions, self.settings))
            self.shard_sizes[name] = min(math.ceil(fitting), SHARD_SIZE)
        return split_into_shards(questions, self.shard_sizes[name])

    def prompter(self, *, allow_idk: bool = False, **changes: Any) -> Prompter:
        """Builds prompts as the run did, but for `changes` to its settings."""
        adapter, recorded = self.engine.adapter, (self.model.record or {}).get("framing")
        framing = PromptFormat(**recorded) if recorded else PromptFormat(adapter.architecture_bos)
        if framing.digest not in (None, Prompter(adapter.tokenizer, self.settings, framing).digest()):
            raise ModelError(
                "The model's chat template or tokenizer has changed since the run, so its prompts would differ. "
                "Use the earlier one, or run into a new folder."
            )
        return Prompter(adapter.tokenizer, replace(self.settings, **changes), framing, allow_idk=allow_idk)

    def map(
        self,
        label: str,
        items: Sequence[Item],
        work: Callable[[list[Item]], Iterable[Found]],
        shards: Shards | None = None,
        delay: float = 0,
        keep_last: bool = False,
    ) -> list[Found]:
        """What `work` gives for each item of the `shards`, in the items' order. The bar shows after `delay` seconds.

        With `keep_last`, the last shard's keys and values stay for the next loop's first shard.
        """
        shards = list(filter(None, split_into_shards(items) if shards is None else shards))
        found: dict[int, Found] = {}
        # A loop inside another shares the outer one's bar, and the keys and values of its shard.
        outer = self._bar
        with (self.progress if outer is None else Progress(False)).bar(
            label, sum(map(len, shards)), delay=delay
        ) as bar:
            self._bar = bar if outer is None else outer
            try:
                for shard in shards:
                    with self.progress.moving(bar, len(shard)) if outer is None else nullcontext():
                        found.update(zip(shard, work([items[index] for index in shard]), strict=True))
                        bar.set_postfix_str("", refresh=False)
                    if outer is None and "engine" in vars(self) and not (keep_last and shard is shards[-1]):
                        self.engine.release()
            finally:
                self._bar = outer
        return [found[index] for index in sorted(found)]

    def ensure(
        self, step: str, kind: str, inputs: object, work: Callable[..., Tensors], rows: Sequence[object] = ()
    ) -> str:
        """The name of the cached result of `work`, which `inputs` must determine. Its routes count for `step`.

        `work` gets the engine and, if the inputs of the `rows` are given, the indices of those to compute.
        """

        def compute(*chosen: Sequence[int]) -> Tensors:
            if self._bar is not None:
                self._bar.set_postfix_str(step, refresh=False)
            before = self.engine.choices.copy()
            with self.engine.meter.reporting(self.progress.meter.advance):
                tensors = work(self.engine, *chosen)
            self._choices[step] += self.engine.choices - before
            return tensors

        return self.cache.ensure(kind, inputs, compute, rows)

    def cached(self, step: str, inputs: object, work: Callable[[Engine], Tensors]) -> Tensors:
        return self.cache.load(self.ensure(step, step, inputs, work))

    def with_routes(self, results: Results) -> Results:
        """The results, whose record says for each step that ran the model which routes it took, and why."""
        record = results.record.copy()
        record["routes"] = record.get("routes", {}) | {
            step: [
                {"route": name, "sequences": n, "declined": dict(why)} for (name, why), n in counts.items()
            ]
            for step, counts in self._choices.items()
        }
        return replace(results, record=record)

"""The cached loop: a task goes to the engine a shard at a time, through the cache, so that it can carry on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from anchorlens.core.errors import ModelError
from anchorlens.core.progress import Progress
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.data.question import Question
from anchorlens.engine.engine import Engine, RouteChoice
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.shards import Shards, shard_size, split_into_shards
from anchorlens.pipeline.sharing import Team
from anchorlens.pipeline.tasks import Item, Task
from anchorlens.probes.given import GivenProbes
from anchorlens.store.cache import Cache, Tensors
from anchorlens.store.keys import Key, digest
from anchorlens.text.prompts import Prompter, PromptFormat

Value = TypeVar("Value")


class Computed(NamedTuple):
    """A task's finished shards. They stay in the cache until they are asked for."""

    cache: Cache
    names: list[str]
    numbers: list[int]  # those of the items, shard after shard

    def shards(self) -> Iterator[Tensors]:
        return map(self.cache.load, self.names)

    def by_item(self) -> dict[int, Tensor]:
        """In the order of the numbers, for a task that gives one tensor with an entry per item."""
        entries = [entry for shard in self.shards() for tensor in shard.values() for entry in tensor]
        by_number = dict(zip(self.numbers, entries, strict=True))
        return {number: by_number[number] for number in sorted(by_number)}

    def layer(self, layer: int) -> Float[Tensor, "item d_model"]:
        """One layer of `ReadActivations`, in the order of the numbers."""
        activations = torch.cat([self.cache.load_layer(name, layer) for name in self.names])
        return activations[np.argsort(self.numbers)]


class Runner:
    """One call's way to the model, which is loaded and checked only if the cache lacks something.

    `shard_sizes` says by data set how many rows go in a shard. With `given_probes`, the run fits none. With a
    `team`, it computes only the shards that no other rank has claimed.
    """

    def __init__(
        self,
        settings: Settings,
        model: RecordedModel,
        progress: Progress,
        cache: Cache | None = None,
        shard_sizes: dict[str, int] | None = None,
        given_probes: GivenProbes | None = None,
    ) -> None:
        self.settings = settings
        self.given_probes = given_probes
        self.model = model
        self.progress = progress
        self.cache = cache or Cache()
        self.shard_sizes = dict(shard_sizes or {})
        self.team: Team | None = None
        self._routes: dict[str, Counter[RouteChoice]] = defaultdict(Counter)
        self._bar: tqdm | None = None

    def fresh(self, cache: Cache | None = None) -> "Runner":
        """The runner of a new call, which checks the model again. By default it has the same cache."""
        cache = cache or self.cache
        return Runner(self.settings, self.model, self.progress, cache, self.shard_sizes, self.given_probes)

    @cached_property
    def engine(self) -> Engine:
        return self.model.engine()

    def compute(
        self,
        task: Task[Item],
        items: Sequence[Item] | Mapping[int, Item],
        shards: Shards | None = None,
        *,
        step: str | None = None,
        label: str | None = None,
        delay: float = 0,
    ) -> Computed:
        """See that the cache holds the task's value for the items. Every cached value comes from here.

        Args:
            task: What to compute.
            items: A list, or any numbered items.
            shards: The numbers of each shard's items. By default the list is one shard.
            step: The name under which the record counts the routes. By default the task's kind.
            label: That of a progress bar. With none there is no bar, and the KV cache is left as it is.
            delay: The seconds before the bar shows.
        """
        if shards is None:
            shards = [list(range(len(items)))]
        shards = [shard for shard in shards if shard]
        keys = [task.key([items[number] for number in shard]) for shard in shards]
        names = [""] * len(shards)

        def ensure(index: int) -> None:
            names[index] = self._ensure(task, keys[index], step or task.kind)

        self._each_shard(
            label, shards, ensure, lambda index: keys[index].file_name(self.cache.model), delay=delay
        )
        return Computed(self.cache, names, [number for shard in shards for number in shard])

    def map(
        self,
        label: str,
        questions: Sequence[Question],
        work: Callable[[list[Question]], Iterable[Value]],
        shards: Shards | None = None,
        *,
        delay: float = 0,
        keep_last: bool = False,
    ) -> list[Value]:
        """What `work` gives for each question of the `shards`, in their order. It is for several tasks on one shard.

        The tasks share the bar and the shard's KV cache. With `keep_last`, that of the last shard stays for later use.
        """
        values: dict[int, Value] = {}
        if shards is None:
            shards = split_into_shards(questions)
        filled = [shard for shard in shards if shard]

        def collect(index: int) -> None:
            shard = filled[index]
            values.update(zip(shard, work([questions[number] for number in shard]), strict=True))

        def name(index: int) -> str:
            return digest([label, [questions[number].id for number in filled[index]]])

        self._each_shard(label, filled, collect, name, delay=delay, keep_last=keep_last)
        return [values[number] for number in sorted(values)]

    def shards(self, dataset: str, questions: Sequence[Question]) -> Shards:
        if dataset not in self.shard_sizes:
            self.shard_sizes[dataset] = shard_size(questions, self.settings, self.engine.capacity)
        return split_into_shards(questions, self.shard_sizes[dataset])

    def prompter(self, *, allow_idk: bool = False, **changes: Any) -> Prompter:
        """Builds prompts as the run did, but for `changes` to its settings."""
        adapter = self.engine.adapter
        recorded = (self.model.record or {}).get("framing")
        prompt_format = PromptFormat(**recorded) if recorded else PromptFormat(adapter.architecture_bos)
        digest_now = Prompter(adapter.tokenizer, self.settings, prompt_format).digest()
        if prompt_format.digest not in (None, digest_now):
            raise ModelError(
                "The model's chat template or tokenizer has changed since the run, so its prompts would differ. "
                "Use the earlier one, or run into a new folder."
            )
        settings = replace(self.settings, **changes)
        return Prompter(adapter.tokenizer, settings, prompt_format, allow_idk=allow_idk)

    def with_routes(self, results: Results) -> Results:
        """The results, whose record says for each step that ran the model which routes it took, and why."""
        routes = dict(results.record.get("routes", {}))
        for step, counts in self._routes.items():
            routes[step] = [
                {"route": route, "sequences": count, "declined": dict(reasons)}
                for (route, reasons), count in counts.items()
            ]
        record = results.record.copy()
        record["routes"] = routes
        return replace(results, record=record)

    def _ensure(self, task: Task[Item], key: Key, step: str) -> str:
        items: Sequence[Any] = key.items

        def compute(indices: Sequence[int]) -> Tensors:
            if self._bar is not None:
                self._bar.set_postfix_str(step, refresh=False)
            before = self.engine.choices.copy()
            with self.engine.meter.reporting(self.progress.meter.advance):
                tensors = task.compute(self.engine, [items[index] for index in indices])
            self._routes[step] += self.engine.choices - before
            return tensors

        return self.cache.ensure(key, compute, self.model.copy)

    def _each_shard(
        self,
        label: str | None,
        shards: Shards,
        work: Callable[[int], None],
        name: Callable[[int], str],
        *,
        delay: float = 0,
        keep_last: bool = False,
    ) -> None:
        """`work` and `name` take a shard's index. Ranks know a shard by its name."""
        if self._bar is not None:  # inside `map`, whose bar, KV cache and claim it shares
            for index in range(len(shards)):
                work(index)
            return
        if label is None:
            for index in self._in_turn(len(shards), name):
                work(index)
            return
        with self.progress.bar(label, sum(map(len, shards)), delay=delay) as bar:
            self._bar = bar
            try:
                for index in self._in_turn(len(shards), name):
                    with self.progress.moving(bar, len(shards[index])):
                        work(index)
                        bar.set_postfix_str("", refresh=False)
                    is_kept = keep_last and index == len(shards) - 1
                    if "engine" in vars(self) and not is_kept:
                        self.engine.release()
            finally:
                self._bar = None

    def _in_turn(self, n_shards: int, name: Callable[[int], str]) -> Iterator[int]:
        """Every shard's index: first those that this rank claims, then each of the others once it is in the cache."""
        team = self.team
        if team is None or not self.cache.is_shared:
            yield from range(n_shards)
            return
        taken = []
        for index in range(n_shards):
            if not team.claim(name(index)):
                taken.append(index)
                continue
            before = {step: counts.copy() for step, counts in self._routes.items()}
            yield index
            added = {step: counts - before.get(step, Counter()) for step, counts in self._routes.items()}
            team.finish(name(index), {step: list(counts.items()) for step, counts in added.items() if counts})
        for index in taken:
            for step, counts in team.wait_for(name(index)).items():
                for (route, reasons), count in counts:
                    self._routes[step][route, tuple(map(tuple, reasons))] += count
            yield index

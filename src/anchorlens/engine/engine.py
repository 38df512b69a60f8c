"""The engine: it gives each pass a route, checks that route by effect, and keeps the reason."""

import gc
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from anchorlens.core.errors import ModelError
from anchorlens.core.progress import Meter
from anchorlens.core.settings import Mode, check_integer
from anchorlens.engine.decoding import Response, StopRule, usual_length
from anchorlens.engine.passes import Block, Overwrite, Pass, alike
from anchorlens.engine.readouts import Activations, LogProbability, Readout
from anchorlens.engine.rows import Ids, PrefixRows, WholeRows
from anchorlens.engine.sweep import LayerSweep
from anchorlens.engine.tree import Tree, capacity
from anchorlens.models.adapter import Adapter
from anchorlens.models.checks import BLOCKED, Checker
from anchorlens.models.failures import is_out_of_memory
from anchorlens.models.user_hooks import UserHooks

Found = TypeVar("Found")
Route = Tree | PrefixRows
RouteChoice = tuple[
    str, tuple[tuple[str, str], ...]
]  # a route's name, and each faster one with why it declined

_FASTEST_FIRST: tuple[type[Route], ...] = (Tree, LayerSweep, PrefixRows, WholeRows)
_MOST_EXAMPLES = 384


class Engine:
    """The one door to a model: `run`, `generate` and `score`. Every route gives the same result up to rounding.

    A model on which knockout in `mode` does not work is refused. A batch has at most `batch_tokens` new tokens.
    `choices` counts the sequences that took each route, and `meter` says how far the current call has come.
    """

    def __init__(self, adapter: Adapter, *, mode: Mode = "mask", batch_tokens: int | None = None) -> None:
        self.adapter, self.mode, self.choices = adapter, mode, Counter[RouteChoice]()
        default = 1024 if adapter.device.type == "cpu" else 8192
        self._budget = default if batch_tokens is None else check_integer("batch_tokens", batch_tokens, 1)
        self._examples, self._failures = _MOST_EXAMPLES, dict[str, str | None]()
        self.checker, self.meter = Checker(adapter), Meter()
        self.capacity = capacity(adapter.token_bytes, adapter.device)
        self.checker.knockout(mode)
        self.refresh()
        if not self.user_hooks.active and (failure := self._failure(PrefixRows)):
            raise self.checker.refusal(  # generation cannot do without one
                f"with a KV cache {failure}, as happens to the 3.9 bridge with transformers 5.24 or later "
                f"(this is {version('transformers')})"
            )

    def refresh(self) -> None:
        """Look at the model again, whose owner may have changed it."""
        self.user_hooks = UserHooks(self.adapter).try_out(self.checker.rows[0])
        self.release()

    def release(self) -> None:
        """Free all cached keys and values."""
        budget = 0 if self.user_hooks.active else self._budget  # under the user's hooks, one row at a time
        self._routes = {kind.name: kind(self.adapter, budget, self.meter) for kind in _FASTEST_FIRST}

    def run(self, passes: Sequence[Pass], readout: Readout, *, without: str = "") -> list[Tensor]:
        """The readout of each pass. `without` names a route to leave out."""
        for one in passes:
            if isinstance(one.edit, Block):
                self.checker.knockout(one.edit.mode)
            elif isinstance(one.edit, Overwrite):
                self.checker.patching(one.edit.site)
        indices = alike(one.sequence for one in passes)
        groups = [[passes[index] for index in group] for group in indices]

        def work(route: Route, chunk: list[int]) -> list[list[Tensor]]:
            own = [one for at in chunk for one in groups[at]]
            # A donor's pass costs about as much as one of those that it serves.
            donors = set(filter(None, map(_donor, own)))
            first = len(donors) / (len(donors) + len(own))
            with self.meter.part(0, first):
                own = self._with_donors(own)
            with self.meter.part(first, 1):
                found = iter(route.run(own, readout))
            return [[next(found) for _ in groups[at]] for at in chunk]

        choices = [self._choose(len(own[0].needed), own, readout, without) for own in groups]
        found = self._route(choices, [own[0].needed for own in groups], work)
        placed = dict(zip(chain(*indices), chain(*found), strict=True))
        return [placed[index] for index in range(len(passes))]

    def generate(self, prompts: Sequence[Ids], rule: StopRule) -> list[Response]:
        choices = [self._choose(len(prompt) + rule.max_new_tokens) for prompt in prompts]
        return self._route(
            choices,
            prompts,
            lambda route, chunk: route.generate([prompts[at] for at in chunk], rule),
            extra=usual_length(rule.max_new_tokens),
        )

    def score(self, prompts: Sequence[Ids], responses: Sequence[Ids]) -> list[Response]:
        """The log-probability and entropy at each token of given responses, none of which is empty."""
        rows = [[*one, *other[:-1]] for one, other in zip(prompts, responses, strict=True)]
        return self._route(
            [self._choose(len(row) + 1) for row in rows],
            rows,
            lambda route, part: route.score([prompts[i] for i in part], [responses[i] for i in part]),
        )

    def _choose(
        self, length: int, passes: Sequence[Pass] = (), readout: Readout | None = None, without: str = ""
    ) -> RouteChoice:
        declined: list[tuple[str, str]] = []
        for name, route in list(self._routes.items())[:-1]:
            reason = "" if name == without else route.declines(length, passes, readout)
            if reason is None and (reason := self._failure(type(route))) is None:
                return name, tuple(declined)
            declined += [(name, reason)] * bool(reason)
        return WholeRows.name, tuple(declined)

    def _route(
        self,
        choices: list[RouteChoice],
        rows: Sequence[Ids],
        work: Callable[[Route, list[int]], list[Found]],
        extra: int = 0,
    ) -> list[Found]:
        """Do the work route by route, in chunks. When memory runs out, halve the chunks and batches for good."""
        found: dict[int, Found] = {}
        for waiting in alike(name for name, _ in choices):
            while chunk := waiting[: self._examples]:
                if choices[chunk[0]][0] == Tree.name:
                    del chunk[self._admit([rows[at] for at in chunk], extra) :]
                done = len(found) / len(choices)
                try:
                    with self.user_hooks.guarded(), self.meter.part(done, done + len(chunk) / len(choices)):
                        found.update(zip(chunk, work(self._routes[choices[chunk[0]][0]], chunk), strict=True))
                    del waiting[: len(chunk)]
                    continue
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if len(chunk) == 1 and self._budget <= 16:
                        raise ModelError(
                            'One example does not fit in memory. Try dtype="bfloat16", '
                            'device_map="auto" or shorter prompts.'
                        ) from error
                # Outside the handler, so that the failed pass's tensors are free.
                self._examples, self._budget = max(self._examples // 2, 1), max(self._budget // 2, 1)
                self.release()
                gc.collect()
                torch.cuda.empty_cache()
        self.choices.update(choices)
        return [found[index] for index in range(len(choices))]

    def _admit(self, rows: Sequence[Ids], extra: int) -> int:
        """How many of the rows the tree has room for, if they grow by `extra` tokens. A full tree starts afresh."""
        # With some slack, since shards are sized before their tokens are known.
        limit = 3 * self.capacity * self._examples // (2 * _MOST_EXAMPLES)
        tree: Any = self._routes[Tree.name]
        if count := tree.admit(rows, extra, limit):
            return count
        self.release()
        return self._admit(rows, extra)

    def _with_donors(self, passes: list[Any]) -> list[Pass]:
        """The passes, with each donor's pass replaced by the activations that it reads."""
        takers = [i for i, one in enumerate(passes) if _donor(one)]
        for group in alike(passes[index].edit.site for index in takers):
            edits = {takers[at]: passes[takers[at]].edit for at in group}
            donors = list(dict.fromkeys(edit.values for edit in edits.values()))
            layers = sorted({layer for edit in edits.values() for layer in edit.layers})
            found = self.run(donors, Activations(edits[takers[group[0]]].site, layers=layers))
            read = {
                donor: dict(zip(layers, own, strict=True)) for donor, own in zip(donors, found, strict=True)
            }
            for index, edit in edits.items():
                passes[index] = replace(passes[index], edit=replace(edit, values=read[edit.values]))
        return passes

    def _failure(self, kind: type[Route]) -> str | None:
        if self.user_hooks.active:
            return "the model has hooks of its own"
        if kind.name not in self._failures:
            self._failures[kind.name] = self._try_out(kind)
        return self._failures[kind.name]

    def _try_out(self, kind: type[Route]) -> str | None:
        """How a route's result differs from that of whole rows on this model, if it does."""
        rows = self.checker.rows
        readout = LogProbability() if kind is LayerSweep else Activations("resid_post")
        passes = [*map(Pass, rows), *(Pass(row, Block(BLOCKED, "mask")) for row in rows[:2])]
        if kind is LayerSweep:
            edits = [Block(BLOCKED, "mask", layers=(layer,)) for layer in (0, self.adapter.n_layers - 1)]
            passes = [
                Pass(row * 2, edit, read=(len(row) - 1,)) for row in rows[:2] for edit in (None, *edits)
            ]
        expected = torch.stack(WholeRows(self.adapter, 64, Meter()).run(passes, readout))
        try:
            found = torch.stack(kind(self.adapter, 64, Meter()).run(passes, readout))
        except Exception as error:  # an architecture may reject a shortcut's inputs in any way
            if is_out_of_memory(error):
                raise
            return f"it fails on this model ({type(error).__name__}: {error})"
        return None if self.checker.close(found, expected) else "it gives other results"


def _donor(one: Pass) -> Pass | None:
    return one.edit.values if isinstance(one.edit, Overwrite) and isinstance(one.edit.values, Pass) else None

"""A user's function from a batch to a hook list, as an intervention."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import OUR_COLUMNS, Example
from anchorlens.engine.passes import Custom
from anchorlens.engine.readouts import Activations
from anchorlens.hooks.wiring import Hooks, hook_name, is_ours
from anchorlens.models.split_hooks import with_first_ranks_edits
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Apply, Intervention, Spans
from anchorlens.pipeline.tasks import probed_pass
from anchorlens.store.keys import OUTSIDE_KEY

TOKEN_PREFIX = "function-"


@dataclass(frozen=True)
class Batch:
    """What a user's function gets: examples of one length, each from position 0 up to its probed token.

    In generation they are the tokens so far, and the span "answer" is those that were generated.
    """

    examples: list[Example]
    tokens: Int[Tensor, "batch pos"]

    def positions(self, span: Spans) -> list[list[int]]:
        """One list per row, as the hooks take them."""
        # Through the class, since a column of the user's may be called "span".
        return [Example.span(example, span) for example in self.examples]


@dataclass(frozen=True)
class Function(Intervention):
    """We cannot tell two functions apart, so each use gets a new `token`, which stands for it in the cache key."""

    function: Callable[[Batch], Hooks] | None = field(default=None, repr=False)  # None in run.json
    token: str = field(default_factory=lambda: TOKEN_PREFIX + os.urandom(8).hex())

    @property
    def label(self) -> str:
        return f"Hooks from {getattr(self.function, '__name__', type(self.function).__name__)}"

    @property
    def shard_prefix(self) -> str:
        return self.token

    def describe(self) -> dict[str, Any]:
        return {"kind": "Function", "label": self.label, "fields": {"token": self.token}}

    def bind(self, examples: Any) -> Apply:
        own_table = examples.rows.drop(columns=list(OUR_COLUMNS), errors="ignore").astype(object)
        row_number = {id_: number for number, id_ in enumerate(examples.rows["id"])}

        def build(rows: list[Example]) -> Hooks:
            if self.function is None:
                raise AnchorlensError("The cache has lost this function's activations. Run intervene again.")
            tokens = torch.tensor([row.probed_tokens() for row in rows], device=examples.runner.model.device)
            shown = [_with_columns(row, own_table.iloc[row_number[row.id]]) for row in rows]
            hooks = _must_fire(self.function(Batch(shown, tokens)), examples.n_layers)
            return with_first_ranks_edits(hooks, examples.runner.model.copy)

        builder = _HookBuilder(self.token, build)
        # The function may read any column of its example, so the whole example is in the pass, and so in the key.
        # Its set and id stand for the user's own columns, which cannot change during one use.
        return lambda example: probed_pass(example, examples.settings.position, Custom(builder, example))

    def check_same_on_all_ranks(self, examples: ExampleSet, condition: str) -> None:
        """Each rank has its own function. So an example of every shard from another rank is computed here too."""
        team = examples.runner.team
        if team is None:
            return
        computed = examples.activations(condition, self).computed
        to_pass = self.bind(examples)
        first = 0
        for name, shard in zip(computed.names, computed.shards(), strict=True):
            theirs = shard["activations"]
            if name in team.from_others:
                engine = examples.runner.engine
                example = examples.examples[computed.numbers[first]]
                [ours] = engine.run([to_pass(example)], Activations(examples.settings.site))
                if not engine.checker.close(ours.float(), theirs[:, :1].float()):
                    raise AnchorlensError(
                        f"Your function gives {examples.name}'s example {example.id!r} other activations on another "
                        "rank. If it uses random numbers, seed them for each example, or make the call on one rank."
                    )
            first += theirs.shape[1]


def in_call(intervention: Intervention, token: str) -> Intervention:
    """A function with the token that all ranks of a call share. Any other intervention is itself."""
    if isinstance(intervention, Function):
        return replace(intervention, token=TOKEN_PREFIX + token)
    return intervention


@dataclass(frozen=True, eq=False)
class _HookBuilder:
    token: str
    build: Callable[[list[Example]], Hooks] = field(metadata=OUTSIDE_KEY)

    def __call__(self, examples: list[Example]) -> Hooks:
        return self.build(examples)


def _with_columns(example: Example, cells: pd.Series) -> Example:
    """A copy with the user's own cells as further attributes. A null is None, as in our columns."""
    example = copy.copy(example)
    for name, cell in cells.where(cells.notna(), None).items():
        vars(example)[str(name)] = copy.deepcopy(cell)
    return example


def _must_fire(hooks: Any, n_layers: int) -> Hooks:
    """A hook that never fires would read as "no effect", so it is an error."""
    if not isinstance(hooks, list | tuple) or not all(map(_is_hook, hooks)):
        raise AnchorlensError(f"The function must return a list of (name, hook) pairs, not {hooks!r}.")
    silent = {index: target for index, (target, hook) in enumerate(hooks) if not is_ours(hook)}

    def fire(index: int, activation: Tensor, hook: Any) -> Any:
        silent.pop(index, None)
        return hooks[index][1](activation, hook=hook)

    def check(_: Tensor, hook: Any) -> None:
        for target in silent.values():
            raise AnchorlensError(f"Your hook on {target!r} never fired in layers 0 to {n_layers - 1}.")

    watched = [(target, partial(fire, index)) for index, (target, _) in enumerate(hooks)]
    return [*watched, (hook_name(n_layers - 1, "resid_post"), check)]


def _is_hook(pair: Any) -> bool:
    return isinstance(pair, list | tuple) and len(pair) == 2 and callable(pair[1])

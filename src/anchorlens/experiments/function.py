"""A user's function from a batch to a hook list, as an intervention."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example
from anchorlens.engine.passes import Custom, Pass
from anchorlens.hooks.wiring import Hooks, hook_name, is_ours
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Apply, Intervention, Spans


@dataclass(frozen=True)
class Batch:
    """What a user's function gets: examples of one length, each from position 0 up to its probed token."""

    examples: list[Example]
    tokens: Int[Tensor, "batch pos"]

    def positions(self, span: Spans) -> list[list[int]]:
        """One list per row, as the hooks take them."""
        return [example.span(span) for example in self.examples]


@dataclass(frozen=True)
class Function(Intervention):
    """A user's function from a `Batch` to a hook list. We cannot tell two apart, so each use gets a new `token`."""

    function: Callable[[Batch], Hooks] | None = None  # None once it has been through run.json
    token: str = field(default_factory=lambda: f"function-{os.urandom(8).hex()}")

    @property
    def label(self) -> str:
        return f"Hooks from {getattr(self.function, '__name__', type(self.function).__name__)}"

    def describe(self) -> dict[str, Any]:
        return {"kind": "Function", "label": self.label, "fields": {"token": self.token}}

    def bind(self, examples: ExampleSet) -> Apply:
        def build(rows: list[Example]) -> Hooks:
            if self.function is None:
                raise AnchorlensError("The cache has lost this function's activations. Run intervene again.")
            tokens = torch.tensor([row.probed_tokens() for row in rows], device=examples.runner.model.device)
            return _must_fire(self.function(Batch(rows, tokens)), examples.n_layers)

        return lambda example: Pass(example.probed_tokens(), Custom(build, example))


def _must_fire(hooks: Any, n_layers: int) -> Hooks:
    """A hook that never fires would read as "no effect", so it is an error."""
    if not isinstance(hooks, list | tuple) or not all(
        isinstance(hook, list | tuple) and len(hook) == 2 and callable(hook[1]) for hook in hooks
    ):
        raise AnchorlensError(f"The function must return a list of (name, hook) pairs, not {hooks!r}.")
    silent = {index: target for index, (target, hook) in enumerate(hooks) if not is_ours(hook)}

    def fire(index: int, activation: Tensor, hook: Any) -> Any:
        silent.pop(index, None)
        return hooks[index][1](activation, hook=hook)

    def check(_: Tensor, hook: Any) -> None:
        for target in silent.values():
            raise AnchorlensError(f"Your hook on {target!r} never fired in layers 0 to {n_layers - 1}.")

    noted = [(target, partial(fire, index)) for index, (target, _) in enumerate(hooks)]
    return [*noted, (hook_name(n_layers - 1, "resid_post"), check)]

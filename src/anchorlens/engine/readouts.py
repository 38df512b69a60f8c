"""What is read from a batch of passes. A readout gives one tensor per pass, on the CPU, whatever the route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from anchorlens import hooks
from anchorlens.engine.passes import Pass
from anchorlens.hooks.wiring import hook_name
from anchorlens.models.adapter import stack_layers
from anchorlens.models.checks import check_finite
from anchorlens.settings import Site

# Runs the batch with its edits, then these hooks. Takes `Adapter.run`'s options, and returns any logits.
Forward = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Readout(ABC):
    """The pass ends after the highest of `layers`."""

    layers: Sequence[int] | None = None

    @property
    def until(self) -> int | None:
        return None if self.layers is None else max(self.layers)

    @abstractmethod
    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> Sequence[Tensor]:
        """The first `cached` positions of each pass come from a KV cache."""


@dataclass(frozen=True)
class Activations(Readout):
    """The site's activations at the positions that are read, as [layer, position, d_model]."""

    site: Site

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        found = stack_layers(self._capture(passes, cached, forward, grad=False))
        return [check_finite(row[:, : len(one.read)]) for row, one in zip(found, passes, strict=True)]

    def _capture(
        self, passes: Sequence[Pass], cached: int, forward: Forward, grad: bool
    ) -> dict[int, Tensor]:
        store: dict[int, Tensor] = {}
        wanted = [one.read for one in passes]
        keep = hooks.capture(
            store, self.site, positions=wanted, layers=self.layers, detach=not grad, cached=cached
        )
        forward(keep, until=self.until, grad=grad)
        return store


@dataclass(frozen=True)
class Gradient(Activations):
    """The gradient of each pass's `Target` on its `Scale` edit's factor, after `reduce`. Weights get none."""

    reduce: Callable[[Tensor], Tensor] = torch.clone

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        factors = [one.edit.factor.requires_grad_() for one in passes]
        targets = [one.target for one in passes]
        with torch.enable_grad():
            store = self._capture(passes, cached, forward, grad=True)
            found = {layer: activations[:, 0].cpu().double() for layer, activations in store.items()}
            logits = torch.stack(
                [found[to.layer][row] @ to.weight.double() + to.bias for row, to in enumerate(targets)]
            )
            labels = logits.new_tensor([float(target.label) for target in targets])
            loss = binary_cross_entropy_with_logits(logits, labels, reduction="sum")
            return [self.reduce(check_finite(part)) for part in torch.autograd.grad(loss, factors)]


@dataclass(frozen=True)
class Attention(Readout):
    """The attention of the positions that are read, as [layer, head, position, key]."""

    layers: Sequence[int]

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        found: list[list[Tensor]] = [[] for _ in passes]

        def keep(patterns: Float[Tensor, "row head query key"], hook: Any) -> None:
            for kept, pattern, one in zip(found, patterns, passes, strict=True):
                kept.append(pattern[:, [at - cached for at in one.read], : len(one.needed)].float().cpu())

        forward([(hook_name(layer, "pattern"), keep) for layer in self.layers], until=self.until)
        return [torch.stack(kept) for kept in found]


@dataclass(frozen=True)
class LogProbability(Readout):
    """The joint log-probability of the tokens that follow the positions that are read."""

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        cells = [(row, at - cached, one.tokens[at + 1]) for row, one in enumerate(passes) for at in one.read]
        row, column, token = (list(part) for part in zip(*cells, strict=True))
        logits = forward([], unembed=lambda final: final[row, column][None])[0]
        logprobs = logits.float().log_softmax(-1)[range(len(token)), token].cpu().double()
        return [part.sum() for part in logprobs.split([len(one.read) for one in passes])]

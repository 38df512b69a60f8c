"""What is read from a batch of passes. A readout gives one tensor per pass, on the CPU, whatever the route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import softplus

from anchorlens import hooks
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.settings import HookSite
from anchorlens.engine.passes import Pass
from anchorlens.hooks.wiring import hook_name
from anchorlens.models.adapter import stack_layers
from anchorlens.models.checks import check_finite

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
    """The site's activations at the positions that are read, as [layer, position, *feature]."""

    site: HookSite

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        found = stack_layers(self._capture(passes, cached, forward))
        return [check_finite(row[:, : len(one.read)]) for row, one in zip(found, passes, strict=True)]

    def _capture(self, passes: Sequence[Pass], cached: int, forward: Forward) -> dict[int, Tensor]:
        store: dict[int, Tensor] = {}
        wanted = [one.read for one in passes]
        keep = hooks.capture(
            store, self.site, positions=wanted, layers=self.layers, detach=False, cached=cached
        )
        forward(keep, until=self.until)
        return store


@dataclass(frozen=True)
class ProbeLogit(Activations):
    """The logit of each pass's `Target`."""

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        store = self._capture(passes, cached, forward)
        found = {layer: check_finite(own[:, 0].cpu().double()) for layer, own in store.items()}
        targets = [one.target for one in passes]
        return [found[to.layer][row] @ to.weight.double() + to.bias for row, to in enumerate(targets)]


@dataclass(frozen=True)
class ProbeLoss(ProbeLogit):
    """The cross-entropy of each pass's `Target`."""

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        logits = super().read(passes, cached, forward)
        return [softplus(-z if one.target.label else z) for z, one in zip(logits, passes, strict=True)]


@dataclass(frozen=True)
class Gradient(Readout):
    """The gradient of a readout of one number on the `factor` of each pass's edit, after `reduce`. Weights get none."""

    of: Readout
    reduce: Callable[[Tensor], Tensor] = field(default=torch.clone, compare=False)

    @property
    def until(self) -> int | None:
        return self.of.until

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        factors = [one.edit.factor.requires_grad_() for one in passes]
        with torch.enable_grad():
            total = torch.stack(list(self.of.read(passes, cached, partial(forward, grad=True)))).sum()
            return [self.reduce(check_finite(part)) for part in torch.autograd.grad(total, factors)]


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
class FromLogits(Readout):
    """A number made from the logits at the positions that are read."""

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        cells = [(row, at - cached) for row, one in enumerate(passes) for at in one.read]
        row, column = (list(part) for part in zip(*cells, strict=True))
        logits = forward([], unembed=lambda final: final[row, column][None])[0].float()
        parts = logits.split([len(one.read) for one in passes])
        return [self.number(own, one).cpu().double() for own, one in zip(parts, passes, strict=True)]

    @abstractmethod
    def number(self, logits: Float[Tensor, "position d_vocab"], one: Pass) -> Float[Tensor, ""]: ...


@dataclass(frozen=True)
class LogProbability(FromLogits):
    """The joint log-probability of the tokens that follow the positions that are read."""

    def number(self, logits: Float[Tensor, "position d_vocab"], one: Pass) -> Float[Tensor, ""]:
        following = [one.tokens[at + 1] for at in one.read]
        return logits.log_softmax(-1)[range(len(following)), following].cpu().double().sum()


@dataclass(frozen=True)
class Metric(FromLogits):
    """A function of the logits at the first position that is read."""

    function: Callable[[Float[Tensor, " d_vocab"]], Any]

    def number(self, logits: Float[Tensor, "position d_vocab"], one: Pass) -> Float[Tensor, ""]:
        found = self.function(logits[0])
        if not isinstance(found, Real) and not (isinstance(found, Tensor) and found.numel() == 1):
            shown = f"a tensor of shape {list(found.shape)}" if isinstance(found, Tensor) else repr(found)
            raise AnchorlensError(f"metric must return one number, not {shown}.")
        return torch.as_tensor(found).detach().reshape(())

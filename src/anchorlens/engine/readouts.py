"""What is read from a batch of passes. A readout gives one tensor per pass, on the CPU, whatever the route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from einops import rearrange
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
        rows = stack_layers(self._capture(passes, cached, forward))
        return [check_finite(row[:, : len(pass_.read)]) for row, pass_ in zip(rows, passes, strict=True)]

    def _capture(self, passes: Sequence[Pass], cached: int, forward: Forward) -> dict[int, Tensor]:
        store: dict[int, Tensor] = {}
        wanted = [pass_.read for pass_ in passes]
        keep = hooks.capture(
            store, self.site, positions=wanted, layers=self.layers, detach=False, cached=cached
        )
        forward(keep, until=self.until)
        return store


@dataclass(frozen=True)
class ProbeLogit(Activations):
    """The logit of each pass's `Target`, on the mean over the positions that are read."""

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        store = self._capture(passes, cached, forward)
        by_row = stack_layers(store)
        layers = sorted(store)
        logits = []
        for kept, pass_ in zip(by_row, passes, strict=True):
            target = pass_.target
            span = check_finite(kept[layers.index(target.layer), : len(pass_.read)])
            logits.append(span.double().mean(0) @ target.weight.double() + target.bias)
        return logits


@dataclass(frozen=True)
class ProbeLoss(ProbeLogit):
    """The cross-entropy of each pass's `Target`."""

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        logits = super().read(passes, cached, forward)
        return [
            softplus(-logit if pass_.target.label else logit)
            for logit, pass_ in zip(logits, passes, strict=True)
        ]


@dataclass(frozen=True)
class Gradient(Readout):
    """The gradient of a readout of one number on the `factor` of each pass's edit, after `reduce`. Weights get none."""

    of: Readout
    reduce: Callable[[Tensor], Tensor] = field(default=torch.clone, compare=False)

    @property
    def until(self) -> int | None:
        return self.of.until

    def read(self, passes: Sequence[Any], cached: int, forward: Forward) -> list[Tensor]:
        factors = [pass_.edit.factor.requires_grad_() for pass_ in passes]
        with torch.enable_grad():
            numbers = self.of.read(passes, cached, partial(forward, grad=True))
            # Each number depends on its own pass's factor alone, so one backward pass serves them all.
            gradients = torch.autograd.grad(torch.stack(list(numbers)).sum(), factors)
            return [self.reduce(check_finite(gradient)) for gradient in gradients]


@dataclass(frozen=True)
class Attention(Readout):
    """The attention of the positions that are read, as [layer, head, position, key]."""

    layers: Sequence[int]

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        rows, queries = _read_cells(passes, cached)
        store: dict[int, Tensor] = {}

        def keep(patterns: Float[Tensor, "row head query key"], hook: Any) -> None:
            store[hook.layer()] = patterns[rows, :, queries]

        forward([(hook_name(layer, "pattern"), keep) for layer in self.layers], until=self.until)
        by_pass = stack_layers(store).float().split([len(pass_.read) for pass_ in passes])
        return [
            rearrange(
                kept[..., : len(pass_.needed)], "position layer head key -> layer head position key"
            ).contiguous()
            for kept, pass_ in zip(by_pass, passes, strict=True)
        ]


@dataclass(frozen=True)
class FromLogits(Readout):
    """A number made from the logits at the positions that are read."""

    def read(self, passes: Sequence[Pass], cached: int, forward: Forward) -> list[Tensor]:
        rows, columns = _read_cells(passes, cached)
        logits = forward([], unembed=lambda final: final[rows, columns][None])[0].float()
        return self.numbers(logits, passes)

    @abstractmethod
    def numbers(self, logits: Float[Tensor, "position d_vocab"], passes: Sequence[Pass]) -> list[Tensor]:
        """One for each pass, from the logits at all their positions, pass after pass."""


@dataclass(frozen=True)
class LogProbability(FromLogits):
    """The joint log-probability of the tokens that follow the positions that are read."""

    def numbers(self, logits: Float[Tensor, "position d_vocab"], passes: Sequence[Pass]) -> list[Tensor]:
        following = [pass_.tokens[position + 1] for pass_ in passes for position in pass_.read]
        logprobs = logits.log_softmax(-1)[range(len(following)), following].cpu().double()
        return [part.sum() for part in logprobs.split([len(pass_.read) for pass_ in passes])]


@dataclass(frozen=True)
class Metric(FromLogits):
    """A function of the logits at the first position that is read."""

    function: Callable[[Float[Tensor, " d_vocab"]], Any]

    def numbers(self, logits: Float[Tensor, "position d_vocab"], passes: Sequence[Pass]) -> list[Tensor]:
        by_pass = logits.split([len(pass_.read) for pass_ in passes])
        scores = [self._score(pass_logits[0]) for pass_logits in by_pass]
        if len({score.device for score in scores}) > 1:  # the function gives both tensors and numbers
            scores = [score.cpu() for score in scores]
        return list(torch.stack(scores).cpu().double())

    def _score(self, logits: Float[Tensor, " d_vocab"]) -> Float[Tensor, ""]:
        score = self.function(logits)
        if isinstance(score, Tensor):
            if score.numel() != 1:
                raise AnchorlensError(
                    f"metric must return one number, not a tensor of shape {list(score.shape)}."
                )
        elif not isinstance(score, Real):
            raise AnchorlensError(f"metric must return one number, not {score!r}.")
        return torch.as_tensor(score).detach().reshape(())


def _read_cells(passes: Sequence[Pass], cached: int) -> tuple[list[int], list[int]]:
    """The row of each position that is read, and its place among the batch's new tokens."""
    rows = [row for row, pass_ in enumerate(passes) for _ in pass_.read]
    columns = [position - cached for pass_ in passes for position in pass_.read]
    return rows, columns

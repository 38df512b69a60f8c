"""One sequence under the same intervention in many windows of layers, in a single pass.

Row 0 is clean, and each window has a row of its own. What an intervention cannot change is computed once: the
tokens before its first position come from a cache, and its row joins the batch, as a copy of the clean row,
only at its first layer.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.models.rows import Ids, RowRunner

# Given each row's positions, a layer and the cache's length, returns that layer's hooks.
Intervention = Callable[[list[list[int]], int, int], Hooks]


@dataclass(frozen=True)
class Sweep:
    """`intervene` at `positions` of `tokens`, once for each of the `windows`, which are sorted by their start."""

    runner: RowRunner
    tokens: Ids
    positions: Ids
    windows: Sequence[range]
    intervene: Intervention
    join_late: bool

    def activations(self, site: str, layer: int, position: int) -> Float[Tensor, "row d_model"]:
        """The activation at one place, for the clean row and then each window."""
        store: dict[int, Tensor] = {}
        cut = self._cut(position)
        keep = hooks.capture(store, site, positions=[position], layers=layer, cached=cut)
        self._run(cut, position, keep, until=layer)
        return store[layer][:, 0].cpu()

    def probability(self, answer: Ids) -> Float[Tensor, " row"]:
        """The probability of the tokens at the `answer` positions, for the clean row and then each window."""
        cut = self._cut(min(answer) - 1)
        before = [position - 1 - cut for position in answer]
        logits = self._run(cut, max(answer) - 1, [], unembed=lambda final: final[:, before])
        logprobs = logits.float().log_softmax(-1)[:, range(len(answer)), [self.tokens[at] for at in answer]]
        return logprobs.cpu().double().sum(-1).exp()

    def _cut(self, read: int) -> int:
        return min(*self.positions, read) if self.runner.share else 0

    def _run(self, cut: int, last: int, reading: Hooks, **ending: Any) -> Any:
        starts = [window.start if self.join_late else -1 for window in self.windows]
        tokens = [list(self.tokens[cut : last + 1])] * (1 + bisect_right(starts, -1))
        edits: Hooks = []
        for layer in range(self.runner.adapter.n_layers):
            joined = bisect_right(starts, layer)
            if layer in starts:
                edits.append((hook_name(layer, "resid_pre"), _copy_clean_row(1 + joined)))
            active = [list(self.positions) if layer in window else [] for window in self.windows[:joined]]
            if any(active):
                edits += self.intervene([[], *active], layer, cut)
        past = self.runner.prefix(self.tokens[:cut])
        return self.runner.adapter.run(tokens, past=past, hooks=edits + reading, **ending).logits


def _copy_clean_row(rows: int) -> Callable[..., Tensor]:
    def grow(residual: Float[Tensor, "row pos d_model"], hook: Any) -> Tensor:
        return torch.cat([residual, residual[:1].expand(rows - len(residual), -1, -1)])

    return grow

"""Checks by effect: that interventions work on a model, and that each shortcut equals the plain pass."""

from importlib.metadata import version
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.errors import ModelError
from anchorlens.hooks.wiring import Hooks
from anchorlens.models.adapter import Adapter
from anchorlens.models.loading import adapt
from anchorlens.models.rows import Reading, RowRunner, stack_layers
from anchorlens.models.sweep import Sweep
from anchorlens.settings import SITES

_BLOCKED = [1, 2]
_LENGTH = 4  # within any sliding window


def check_model(model: Any = None) -> None:
    """Raise unless knockout, in both modes, and patching, at every site, take effect on this model.

    Some bridges fire hooks and ignore their edits. A dead knockout would read as "100% A-anchored", so `run`
    and `trace` check what they need before any work. Call this before you use the hooks on their own.

    Args:
        model: A hub name, a folder, a HookedTransformer or a TransformerBridge.
    """
    checker = Checker(adapt(model))
    checker.knockout("mask")
    checker.knockout("zero")
    for site in SITES:
        checker.patching(site)


def check_finite(activations: Float[Tensor, "... d_model"]) -> None:
    if not activations.isfinite().all():
        raise ModelError("The model's activations overflow. If it runs in float16, try bfloat16 or float32.")


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference between two routes to one activation that rounding can explain."""
    return {torch.bfloat16: 0.1, torch.float16: 0.02}.get(dtype, 0.003)


def sample_tokens(adapter: Adapter, count: int, seed: int = 0) -> list[int]:
    """Ordinary tokens from the middle of the vocabulary, the same on every machine."""
    size = min(adapter.d_vocab, len(adapter.tokenizer))
    return [size // 4 + (7919 * (seed * count + index + 1)) % (size // 2) for index in range(count)]


class Checker:
    """Runs a few passes over four tokens."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.tokens, other = sample_tokens(adapter, _LENGTH), sample_tokens(adapter, _LENGTH, seed=1)
        swapped = [other[at] if at in _BLOCKED else token for at, token in enumerate(self.tokens)]
        self.rows = [self.tokens, swapped, [*self.tokens[:-1], other[-1]]]
        self.clean, self.masked = self._pass([]), self._pass(hooks.knockout(_BLOCKED))

    def knockout(self, mode: str) -> None:
        check_finite(self.clean)
        if not self._close(self.clean[2, :-1], self.clean[0, :-1]):
            raise self._refusal("earlier positions can see later ones")
        edited = self.masked if mode == "mask" else self._pass(hooks.knockout(_BLOCKED, mode=mode))
        if torch.equal(edited, self.clean):
            raise self._refusal("edits to its attention are ignored")
        leak = (self.masked[1, -1] - self.masked[0, -1]).norm()
        if not leak <= 0.01 * (self.clean[1, -1] - self.clean[0, -1]).norm():
            raise self._refusal("blocked tokens still reach later positions")

    def patching(self, site: str) -> None:
        if torch.equal(self._pass(hooks.patch(site, [_LENGTH - 1], "zero", layers=0)), self.clean):
            raise self._refusal(f"edits to its {site} are ignored")

    def cache(self) -> None:
        runner = RowRunner(self.adapter, 64, share=True)
        if not self._works(
            lambda: runner.read(self._readings()[:1], "resid_post", "mask")[:, -1], self.clean[:1, -1]
        ):
            raise self._refusal(
                "it gives other activations with a key-value cache, as the 3.9 bridge does with "
                f"transformers 5.24 or later (this is {version('transformers')})"
            )

    def tree_works(self) -> bool:
        from anchorlens.models.bridge import BridgeAdapter
        from anchorlens.models.tree import TreeRunner

        expected = torch.cat([self.clean[:, -1], self.masked[:, -1]])
        runner = TreeRunner(self.adapter, 64)
        return isinstance(self.adapter, BridgeAdapter) and self._works(
            lambda: runner.read(self._readings(), "resid_post", "mask")[:, -1], expected
        )

    def late_rows_work(self) -> bool:
        last = self.adapter.n_layers - 1

        def sweep(join_late: bool) -> Tensor:
            return (
                Sweep(
                    RowRunner(self.adapter, 64, share=True),
                    self.tokens,
                    _BLOCKED,
                    [range(0, 1), range(last, last + 1)],
                    lambda rows, layer, cut: hooks.knockout(rows, layers=layer, cached=cut),
                    join_late,
                )
                .probability([_LENGTH - 1])
                .log()[:, None]
            )

        return self._works(lambda: sweep(True), sweep(False))

    def _readings(self) -> list[Reading]:
        return [Reading.at(row, _LENGTH - 1, blocked) for blocked in ([], _BLOCKED) for row in self.rows]

    def _pass(self, edits: Hooks) -> Float[Tensor, "row pos d_model"]:
        store: dict[int, Tensor] = {}
        try:
            self.adapter.run(self.rows, hooks=edits + hooks.capture(store))
            return stack_layers(store)[:, self.adapter.n_layers - 1].float()
        except (ValueError, TypeError, AttributeError, LookupError, NotImplementedError) as error:
            raise self._refusal(f"a pass with hooks fails ({error})") from error

    def _works(self, shortcut: Any, expected: Tensor) -> bool:
        try:
            return self._close(shortcut().to(expected), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an architecture may reject a shortcut's inputs in any way
            return False

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        return bool(
            ((found - expected).norm(dim=-1) <= tolerance(self.adapter.dtype) * expected.norm(dim=-1)).all()
        )

    def _refusal(self, reason: str) -> ModelError:
        kind = type(self.adapter.model).__name__
        return ModelError(f"Interventions do not work on {self.adapter.architecture} as a {kind}: {reason}.")

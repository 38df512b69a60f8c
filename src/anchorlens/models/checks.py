"""Checks by effect that interventions work on a model."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.core.errors import ModelError
from anchorlens.core.settings import MODES, SITES, HookSite, Mode
from anchorlens.hooks.wiring import Hooks
from anchorlens.models.adapter import Adapter, stack_layers
from anchorlens.models.loading import adapt
from anchorlens.models.lora import acting_adapters, adapter_layers, check_layers
from anchorlens.models.rounding import are_close
from anchorlens.models.user_hooks import UserHooks
from anchorlens.models.wording import quantisation_in_words

BLOCKED = (1, 2)
_LENGTH = 4  # within any sliding window
# Modules that a few tokens of text may rightly never reach.
_SELDOM_RUN = re.compile("expert|vision|visual|audio|projector")


def check_model(model: Any = None, *, sites: Sequence[HookSite] = SITES) -> None:
    """Raise unless knockout, in both modes, and patching take effect on this model.

    Some bridges fire hooks and ignore their edits. A dead knockout would read as "100% A-anchored", so `run`
    and `trace` check what they need before any work. Call this before you use the hooks on their own.

    Args:
        model: A hub name, a folder, a HookedTransformer or a TransformerBridge.
        sites: The sites at which to check patching, such as `["z", "pattern"]`.
    """
    checker = Checker(adapt(model))
    checker.lora()
    for mode in MODES:
        checker.knockout(mode)
    for site in sites:
        checker.patching(site)


def check_finite(activations: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if not activations.isfinite().all():
        raise ModelError(
            "The model's activations overflow. If it runs in float16, try bfloat16 or float32. "
            "If it has hooks of yours, see whether they give NaN."
        )
    return activations


def sample_tokens(adapter: Adapter, count: int, seed: int = 0) -> list[int]:
    """Ordinary tokens from the middle of the vocabulary, the same on every machine."""
    size = min(adapter.d_vocab, len(adapter.tokenizer))
    return [size // 4 + (7919 * (seed * count + index + 1)) % (size // 2) for index in range(count)]


class Checker:
    """Runs a few passes over four tokens, and raises if an edit has not the effect that it should."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self._passed: set[str] = set()  # modes and sites
        tokens = sample_tokens(adapter, _LENGTH)
        others = sample_tokens(adapter, _LENGTH, seed=1)
        swapped = [
            others[position] if position in BLOCKED else token for position, token in enumerate(tokens)
        ]
        # Row 1 differs from row 0 at the blocked positions alone, and row 2 at the last position alone.
        self.rows = [tuple(tokens), tuple(swapped), (*tokens[:-1], others[-1])]

    def knockout(self, mode: Mode) -> None:
        if mode in self._passed:
            return
        clean = check_finite(self._pass([]))
        masked = self._pass(hooks.knockout(BLOCKED))
        if not self.close(clean[2, :-1], clean[0, :-1]):
            raise self.refusal("earlier positions can see later ones")
        knocked_out = masked if mode == "mask" else self._pass(hooks.knockout(BLOCKED, mode=mode))
        if torch.equal(knocked_out, clean):
            raise self.refusal("edits to its attention are ignored")
        effect = (clean[1, -1] - clean[0, -1]).norm()
        leak = (masked[1, -1] - masked[0, -1]).norm()
        if not leak <= 0.01 * effect:  # NaN fails too
            raise self.refusal("blocked tokens still reach later positions")
        self._passed.add(mode)

    def patching(self, site: HookSite) -> None:
        edits = hooks.patch(site, [_LENGTH - 1], "zero", layers=0)
        if site not in self._passed and torch.equal(self._pass(edits), self._pass([])):
            raise self.refusal(f"edits to its {site} are ignored")
        self._passed.add(site)

    def lora(self) -> None:
        """Where TransformerLens reads a layer's weights and does not call it, an unmerged adapter has no effect."""
        layers = adapter_layers(self.adapter.network)
        unused = {
            layer: name
            for name, layer in layers.items()
            if acting_adapters(layer) and not layer.merged and not _SELDOM_RUN.search(name)
        }
        if not unused:
            return
        check_layers(self.adapter.network)

        def note(layer: torch.nn.Module, _: Any) -> None:
            unused.pop(layer, None)

        with ExitStack() as handles:
            for layer in unused:
                handles.enter_context(layer.register_forward_pre_hook(note))
            self.adapter.run(self.rows[:1], unembed=lambda final: final)
        if unused:
            raise ModelError(
                f"TransformerLens bypasses the adapter on {min(unused.values())}, so this is not the adapted model. "
                "Build the bridge with hf_model=peft_model.merge_and_unload(), or pass the adapter's folder."
            )

    def close(self, actual: Tensor, expected: Tensor) -> bool:
        return are_close(actual, expected, self.adapter.precision)

    def refusal(self, reason: str) -> ModelError:
        kind = type(self.adapter.model).__name__
        message = f"Interventions do not work on {self.adapter.architecture} as a {kind}: {reason}."
        if quantisation := self.adapter.quantisation():
            message += f" It is {quantisation_in_words(quantisation)}, so try the unquantised model."
        return ModelError(message)

    def _pass(self, edits: Hooks) -> Float[Tensor, "row pos d_model"]:
        residuals = []
        try:
            batches = [self.rows]
            if UserHooks(self.adapter).attached:  # a user's hook may treat the rows of a batch differently
                batches = [[row] for row in self.rows]
            for rows in batches:
                store: dict[int, Tensor] = {}
                self.adapter.run(rows, hooks=edits + hooks.capture(store))
                residuals.append(stack_layers(store)[:, self.adapter.n_layers - 1].float())
        except (ValueError, TypeError, AttributeError, LookupError, NotImplementedError) as error:
            raise self.refusal(f"a pass with hooks fails ({error})") from error
        return torch.cat(residuals)

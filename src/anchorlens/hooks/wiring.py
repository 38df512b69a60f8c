"""What all hooks share: finding hook points, knowing the absolute position, and noticing a dead hook."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.settings import HEAD_SITES, check_integer
from anchorlens.hooks.calls import Call, current_call

Hooks = list[tuple[str | Callable[[str], bool], Callable[..., Any]]]
Positions = Sequence[int] | Sequence[Sequence[int]] | Tensor

EMBEDDING = "hook_embed"
FIRST_HOOKS = (EMBEDDING, "blocks.0.hook_resid_pre")  # with stop_at_layer=0, only the embedding runs
LAST_HOOK = "unembed.hook_in"
_BEFORE_SCORES = ("resid_pre", "q", "k", "v")
_BLOCK_NAME = re.compile(r"blocks\.(\d+)\.(.+)")


def hook_name(layer: int, site: str) -> str:
    return f"blocks.{layer}.{_suffix(site)}"


def is_ours(function: object) -> bool:
    """Whether a hook or a filter was made by this module, which checks them itself."""
    return getattr(function, "__module__", None) == __name__


def _suffix(site: str) -> str:
    return f"attn.hook_{site}" if site in ("attn_scores", *HEAD_SITES) else f"hook_{site}"


def indices(name: str, values: Iterable[int] | int) -> list[int]:
    """Whole numbers from 0 up, as a list."""
    items = as_list(values)
    if any(isinstance(item, bool) for item in items):
        raise AnchorlensError(
            f"{name} must be whole numbers, not a mask. For a row of booleans, give torch.where(row)[0]."
        )
    if not all(isinstance(item, int) and item >= 0 for item in items):
        raise AnchorlensError(f"{name} must be whole numbers counted from 0, not {values!r}.")
    return items


def some_indices(name: str, values: Iterable[int] | int) -> list[int]:
    """As `indices`, with a warning if there are none. That is no error, since a sweep may end in an empty range."""
    numbers = indices(name, values)
    if not numbers:
        warnings.warn(f"{name} is empty, so the hook does nothing.", stacklevel=2)
    return numbers


def as_list(values: Any) -> list[Any]:
    """One value or several as a list, with Python's own values in place of NumPy's and PyTorch's."""
    values = _plain(values)
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class PositionLists:
    """One list of positions for the whole batch, or one list per row. `name` is the argument that gave them."""

    def __init__(self, name: str, positions: Positions) -> None:
        items = as_list(positions)
        self.name = name
        self.per_row = any(isinstance(item, Iterable) for item in items)
        if self.per_row:  # any row may be empty
            self.lists = [indices(name, row) for row in items]
            # `find_positions` notes how many pad tokens it counted in each row. -1 stands for unknown.
            self._counted_pads = [getattr(row, "leading_pads", -1) for row in items]
        else:
            self.lists = [some_indices(name, items)]
            self._counted_pads = [-1]
        self._given = self.lists

    @property
    def flat(self) -> list[int]:
        return [position for row in self.lists for position in row]

    def align(self, call: Call) -> None:
        """Move the positions past any left padding that TransformerLens added behind the caller's back."""
        self.lists = self._given
        padding = call.hidden_padding()
        fewest = min(self._counted_pads)
        if len(padding) == len(self._counted_pads) and fewest >= 0:
            self.lists = []
            for row, added, counted in zip(self._given, padding, self._counted_pads, strict=True):
                shift = added - (counted - fewest)
                self.lists.append([position + shift for position in row])
        elif padding and call.generating and self.flat:
            raise AnchorlensError(
                f"generate pads these prompts on the left, which moves their {self.name}. Give the hook "
                "what find_positions returned for the prompts, unchanged, or generate from tokens."
            )

    def check(self, batch: int, length: int) -> None:
        if self.per_row and len(self.lists) != batch:
            raise AnchorlensError(f"{self.name} has {len(self.lists)} rows, but the batch has {batch}.")
        if max(self.flat, default=0) >= length:
            raise AnchorlensError(
                f"{self.name} holds position {max(self.flat)}, but the input has positions 0 to {length - 1}."
            )

    def check_not_cached(self, cached: int) -> None:
        first = min(self.flat, default=cached)
        if first < cached:
            raise AnchorlensError(f"Position {first} is in the cache: positions start at {cached}.")

    def marks(self, batch: int, length: int) -> Bool[Tensor, "#batch pos"]:
        self.check(batch, length)
        rows = [row for row, row_positions in enumerate(self.lists) for _ in row_positions]
        marks = torch.zeros(len(self.lists), length, dtype=torch.bool)
        marks[rows, self.flat] = True
        return marks


class Wiring:
    """Attaches an action to one site in some layers, and tells it the position of the first new token.

    With a key-value cache a pass sees only its new tokens. Their place follows from the shape of the attention
    scores, unless the cache has dropped old keys, as sliding windows do. Any shape that does not continue the
    previous pass is therefore refused. A site that comes before the scores asks the cache, and the scores confirm it.
    """

    def __init__(
        self, site: str, layers: Iterable[int] | int | None, cached: int, *positions: PositionLists | None
    ) -> None:
        self.site = site
        self.positions = [lists for lists in positions if lists is not None]
        self.layers = None if layers is None else set(some_indices("layers", layers))
        self.cached = check_integer("cached", _plain(cached), 0)
        self.generated = 0  # how many tokens of a pass with no KV cache come after the prompt
        self._n_layers = 0
        self._starts: dict[int, int] = {}  # by layer, the position of this pass's first new token
        self._ends: dict[int, int] = {}  # by layer, how many keys the latest pass had
        self._fired: set[int] = set()  # the layers in which the action has run in this pass

    def hooks(
        self, action: Callable[[Tensor, int, int], Tensor | None], *, needs_start: bool = True
    ) -> Hooks:
        """`action(activation, layer, start)` returns the new activation, or None to leave it.

        One that is the same at every position works with any cache. Without `needs_start`, it is told 0.
        """

        def act(activation: Tensor, hook: Any) -> Tensor | None:
            layer = hook.layer()
            if not needs_start:
                self._starts[layer] = 0
            elif self.site in _BEFORE_SCORES:
                self._place(layer, current_call().cached_length(layer))
            if layer not in self._starts:
                raise AnchorlensError(f"Layer {layer} shows no attention scores, so positions are unknown.")
            self._fired.add(layer)
            return action(activation, layer, self._starts[layer])

        tracking: Hooks = [(self._filter("attn_scores"), self._track)] if needs_start else []
        return [
            (lambda name: name in FIRST_HOOKS, self._check_layers),
            *tracking,
            (self._filter(self.site), act),
            (LAST_HOOK, self._check_fired),
        ]

    def _filter(self, site: str) -> Callable[[str], bool]:
        # A filter sees every name, which tells us the model's depth. A bridge in compatibility mode would
        # also call a hook twice if it were attached by an alias.
        suffix = _suffix(site)

        def matches(name: str) -> bool:
            if not name.endswith((suffix, "hook_resid_post")):
                return False
            match = _BLOCK_NAME.fullmatch(name)
            if match is None:
                return False
            layer = int(match[1])
            self._n_layers = max(self._n_layers, layer + 1)
            return match[2] == suffix and (self.layers is None or layer in self.layers)

        return matches

    def _track(self, scores: Tensor, hook: Any) -> None:
        layer = hook.layer()
        n_queries, n_keys = scores.shape[-2:]
        start = n_keys - n_queries
        already_acted = self.site in _BEFORE_SCORES and layer in self._fired
        self._place(layer, start, agrees=not already_acted or start == self._starts[layer])
        self._ends[layer] = n_keys

    def _place(self, layer: int, start: int, agrees: bool = True) -> None:
        if not agrees or start not in (0, self.cached, self._ends.get(layer)):
            raise AnchorlensError(
                f"Layer {layer} has {start} cached keys that these hooks cannot place. A sliding-window cache "
                "drops old keys: generate with use_past_kv_cache=False. If you filled the cache yourself, "
                "pass its length as cached=."
            )
        if start in (0, self.cached) and not self._fired:
            call = current_call()
            self.generated = call.generated
            for lists in self.positions:
                lists.align(call)
        self._starts[layer] = start

    def _check_layers(self, _: Tensor, hook: Any) -> None:
        self._fired.clear()
        if self.layers and max(self.layers) >= self._n_layers:
            raise AnchorlensError(
                f"There is no layer {max(self.layers)}: the model has layers 0 to {self._n_layers - 1}."
            )
        stop = current_call().stop_at_layer
        if stop is None:
            return
        needed = {0} if self.layers is None else self.layers
        beyond = needed - set(range(self._n_layers)[:stop])
        if beyond:
            raise AnchorlensError(
                f"The {self.site} hook would never fire in layer {min(beyond)}: the pass has stop_at_layer={stop}."
            )

    def _check_fired(self, _: Tensor, hook: Any) -> None:
        if self.layers is None:
            dead = [] if self._fired else ["any"]
        else:
            dead = [str(layer) for layer in self.layers - self._fired]
        if dead:
            raise AnchorlensError(f"The {self.site} hook never fired in layer {min(dead)}.")

"""A pass is a value: some tokens, an edit, and the positions to read. Its fields are its cache key."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens import hooks
from anchorlens.hooks.wiring import Hooks, hook_name
from anchorlens.settings import Mode, Site

Positions = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Edit(ABC):
    """A change to one pass, in `layers` or in all of them."""

    layers: tuple[int, ...] | None = None

    @property
    @abstractmethod
    def start(self) -> int:
        """No earlier position is changed, so those may come from a KV cache."""

    def kind(self, layer: int) -> Hashable:
        """Edits of one class and kind share a hook list."""
        return None

    @abstractmethod
    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        """The hooks for a batch whose `rows` have edits of this kind, or none."""


@dataclass(frozen=True)
class Block(Edit):
    """Attention to `keys` is blocked, from `queries` and in the (layer, head) pairs `heads`, or from all."""

    keys: Positions
    mode: Mode
    queries: Positions | None = None
    heads: tuple[tuple[int, int], ...] | None = None

    @property
    def start(self) -> int:
        return max(min(self.keys) + 1, min(self.queries or [0]))

    @property
    def is_total(self) -> bool:
        """Whether every later token loses the keys everywhere. A field added to this class counts by itself."""
        return self == Block(self.keys, self.mode)

    def kind(self, layer: int) -> Hashable:
        return self.mode, self.queries is None, self._heads(layer)

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        keys, queries = ([getattr(row, name, ()) for row in rows] for name in ("keys", "queries"))
        narrowed: Any = {"queries": self.queries and queries, "heads": self._heads(layers[0])}
        return hooks.knockout(keys, layers=layers, mode=self.mode, cached=cached, **narrowed)

    def _heads(self, layer: int) -> Positions | None:
        return None if self.heads is None else tuple(head for own, head in self.heads if own == layer)


@dataclass(frozen=True)
class Overwrite(Edit):
    """The activation at `positions` is replaced: by each layer's `values`, or by what a donor's pass reads."""

    site: Site
    positions: Positions
    values: 'Mapping[int, Float[Tensor, "#pos d_model"]] | Pass'

    @property
    def start(self) -> int:
        return min(self.positions)

    def kind(self, layer: int) -> Hashable:
        return self.site

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        positions = [row.positions if row else () for row in rows]

        def stacked(layer: int) -> Float[Tensor, "row pos d_model"]:
            own: list[Any] = [(row or self).values for row in rows]
            spans = [
                values[layer][: len(at)].expand(len(at), -1)
                for values, at in zip(own, positions, strict=True)
            ]
            return pad_sequence(spans, batch_first=True)

        source = {layer: stacked(layer) for layer in layers}
        return hooks.patch(self.site, positions, source, layers=layers, cached=cached)


@dataclass(frozen=True)
class Scale(Edit):
    """Attention from `queries` to `keys` is multiplied by `factor`, from layer 0 up, with no renormalising."""

    queries: Positions
    keys: Positions
    factor: Float[Tensor, "layer #head #query #key"]

    @property
    def start(self) -> int:
        return min(self.queries)

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        edits = {index: row for index, row in enumerate(rows) if row}
        edges = [
            (i, at - cached, key) for i, edit in edits.items() for at in edit.queries for key in edit.keys
        ]
        row, query, key = torch.tensor(edges).T
        depth = max(len(edit.factor) for edit in edits.values())
        factors = torch.cat([edit._by_edge(depth) for edit in edits.values()], dim=-1)

        def scale(pattern: Float[Tensor, "row head query key"], hook: Any) -> Tensor:
            scaled = pattern.clone()
            factor = factors[hook.layer()].T.to(pattern.device)
            scaled[row, :, query, key] = (pattern[row, :, query, key] * factor).to(pattern.dtype)
            return scaled

        return [(hook_name(layer, "pattern"), scale) for layer in range(depth)]

    def _by_edge(self, depth: int) -> Float[Tensor, "layer #head edge"]:
        factor = self.factor.expand(-1, -1, len(self.queries), len(self.keys)).flatten(2)
        return torch.cat([factor, factor.new_ones(depth - len(factor), *factor.shape[1:])])


@dataclass(frozen=True)
class Custom(Edit):
    """Whatever hooks `build` makes for the `subjects` of a batch. They may do anything, so they get whole rows."""

    build: Callable[[list[Any]], Hooks] = field(compare=False)
    subject: Any = field(compare=False)

    @property
    def start(self) -> int:
        return 0

    def kind(self, layer: int) -> Hashable:
        return self.build

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        return self.build([row.subject for row in rows if row])


class Target(NamedTuple):
    """A linear probe at one layer, and the label that its cross-entropy is taken against."""

    layer: int
    weight: Float[Tensor, " d_model"]
    bias: float
    label: bool


@dataclass(frozen=True)
class Pass:
    """One sequence through the model. `read` is by default its last position. No edit lies beyond it."""

    tokens: tuple[int, ...]
    edit: Edit | None = None
    read: Positions = ()
    target: Target | None = None  # for the `Gradient` readout

    def __post_init__(self) -> None:
        object.__setattr__(self, "read", tuple(self.read) or (len(self.tokens) - 1,))

    @property
    def start(self) -> int:
        """The tokens before this position are neither edited nor read."""
        return min(*self.read, self.edit.start if self.edit else len(self.tokens))

    @property
    def needed(self) -> tuple[int, ...]:
        return self.tokens[: max(self.read) + 1]

    @property
    def hidden(self) -> Positions | None:
        """The positions that no later token sees. None if the pass does anything more than hide some."""
        edit = self.edit if isinstance(self.edit, Block) and self.edit.is_total else None
        return None if self != Pass(self.tokens, edit) else edit.keys if edit else ()


def alike(keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices of equal keys, group by group."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def hooks_for(edits: Sequence[Edit | None], cached: int, rows_at: Sequence[int]) -> Hooks:
    """The hooks for one edit per row, where only the first `rows_at[layer]` rows reach each layer."""
    layers_of = defaultdict(list)
    for layer, count in enumerate(rows_at):
        kinds = [
            (type(edit), edit.kind(layer)) if edit and (edit.layers is None or layer in edit.layers) else None
            for edit in edits[:count]
        ]
        for kind in dict.fromkeys(filter(None, kinds)):
            layers_of[kind, tuple(own == kind for own in kinds)].append(layer)
    found: Hooks = []
    for (_, active), layers in layers_of.items():
        rows = [edit if on else None for edit, on in zip(edits, active, strict=False)]
        found += next(filter(None, rows)).hooks(rows, layers, cached)
    return found

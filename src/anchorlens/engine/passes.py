"""A pass is a value: some tokens, an edit, and the positions to read. Its fields are its cache key."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchorlens import hooks
from anchorlens.core.example import Example
from anchorlens.core.settings import HookSite, Mode, Site, SteeringMode
from anchorlens.hooks.attention import block, fade
from anchorlens.hooks.steering import Residual, steered
from anchorlens.hooks.uploading import upload
from anchorlens.hooks.wiring import EMBEDDING, Hooks, hook_name

Positions = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Edit(ABC):
    """A change to one pass, in `layers` or in all of them."""

    layers: tuple[int, ...] | None = None

    @property
    @abstractmethod
    def start(self) -> int:
        """No later token sees a change at an earlier position, so those may come from a KV cache."""

    def kind(self, layer: int) -> Hashable:
        """Edits of one class and kind share a hook list."""
        return None

    @abstractmethod
    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        """The hooks for a batch whose `rows` have edits of this kind, or none."""

    def in_step(self, tokens: Sequence[int], cached: int) -> "Edit | None":
        """Its part in a decoding step that computes the `tokens` so far, after `cached` of them."""
        raise NotImplementedError(f"{type(self).__name__} cannot hold during generation.")


@dataclass(frozen=True)
class Block(Edit):
    """Attention to `keys` is blocked, from `queries` and in the (layer, head) pairs `heads`, or from all."""

    keys: Positions
    mode: Mode
    queries: Positions | None = None
    heads: tuple[tuple[int, int], ...] | None = None

    @property
    def start(self) -> int:
        if self.mode != "mask" or not self.is_total:
            return self.first_query
        # No token sees a hidden one, so a hidden passage may come from the cache too.
        hidden = set(self.keys)
        return next(position for position in count(self.first_query) if position not in hidden)

    @property
    def first_query(self) -> int:
        return max(min(self.keys) + 1, min(self.queries or [0]))

    @property
    def is_total(self) -> bool:
        """Whether every later token loses the keys everywhere. A field added to this class counts by itself."""
        return self == Block(self.keys, self.mode)

    def kind(self, layer: int) -> Hashable:
        return self.mode, self.queries is None, self.heads is None

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        def heads_in(layer: int) -> list[list[int]]:
            pairs_by_row = [getattr(row, "heads", ()) for row in rows]
            return [[head for head_layer, head in pairs if head_layer == layer] for pairs in pairs_by_row]

        keys, queries = self._edges(rows)
        return block(keys, queries, None if self.heads is None else heads_in, self.mode, layers, cached)

    def in_step(self, tokens: Sequence[int], cached: int) -> "Block | None":
        keys = tuple(key for key in self.keys if key < len(tokens))
        queries = self.queries and tuple(query for query in self.queries if cached <= query < len(tokens))
        return replace(self, keys=keys, queries=queries) if keys and queries != () else None

    def in_heads(self, heads: Iterable[tuple[int, int]]) -> "Block":
        """The same edges, blocked in these (layer, head) pairs alone."""
        pairs = tuple(sorted(heads))
        return replace(self, heads=pairs, layers=tuple(dict.fromkeys(layer for layer, _ in pairs)))

    def _edges(self, rows: Sequence[Any]) -> tuple[list[Positions], list[Positions] | None]:
        """The keys and the queries of each row. A row with no edit has none."""
        keys = [row.keys if row else () for row in rows]
        if self.queries is None:
            return keys, None
        return keys, [row.queries if row else () for row in rows]


@dataclass(frozen=True)
class Fade(Edit):
    """A `Block` by degrees. `factor` has a gate for each head from layer 0 up: 0 is clean, and 1 is blocked."""

    block: Block
    factor: Float[Tensor, "layer head"]

    @property
    def start(self) -> int:
        return self.block.first_query  # the keys are still partly seen

    def kind(self, layer: int) -> Hashable:
        return self.block.kind(layer), len(self.factor)

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        keys, queries = self.block._edges([row.block if row else None for row in rows])
        gates = torch.stack([(row or self).factor for row in rows])  # with no keys, any gates do nothing
        return fade(keys, queries, gates, self.block.mode, cached)


@dataclass(frozen=True)
class Overwrite(Edit):
    """The activation at `positions` is replaced: by each layer's `values`, or by what a donor's pass reads.

    At a site with heads, `values` holds all of them, and only `heads` are replaced.
    """

    site: HookSite
    positions: Positions
    values: 'Mapping[int, Float[Tensor, "#pos *feature"]] | Pass'
    heads: Positions | None = None

    @property
    def start(self) -> int:
        return min(self.positions)

    def kind(self, layer: int) -> Hashable:
        return self.site, self.heads

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        positions = [row.positions if row else () for row in rows]

        def stacked(layer: int) -> Float[Tensor, "row pos *feature"]:
            spans = []
            for row, row_positions in zip(rows, positions, strict=True):
                by_layer: Any = (
                    row or self
                ).values  # a row with no edit takes an empty span of the right shape
                values = by_layer[layer]
                length = len(row_positions)
                spans.append(values[:length].expand(length, *values.shape[1:]))
            filled = pad_sequence(spans, batch_first=True, padding_value=torch.nan)
            return filled.transpose(1, 2) if self.site == "pattern" else filled

        source = {layer: stacked(layer) for layer in layers}
        return hooks.patch(self.site, positions, source, layers=layers, heads=self.heads, cached=cached)

    def in_step(self, tokens: Sequence[int], cached: int) -> "Overwrite | None":
        slots = [slot for slot, position in enumerate(self.positions) if cached <= position < len(tokens)]
        if not slots:
            return None
        assert isinstance(self.values, Mapping)
        values = {layer: span if len(span) == 1 else span[slots] for layer, span in self.values.items()}
        return replace(self, positions=tuple(self.positions[slot] for slot in slots), values=values)


@dataclass(frozen=True, eq=False)
class Steering:
    """A vector for each of some layers. Tokens that are steered alike share one such object."""

    site: Site
    mode: SteeringMode
    vectors: Mapping[int, Float[Tensor, " d_model"]]

    def hooks(self, is_steered: Bool[Tensor, "batch pos"], layers: Iterable[int]) -> Hooks:
        """The last column of `is_steered` also holds for any later tokens."""

        def steer(layer: int, activation: Residual, hook: Any) -> Residual:
            columns = torch.arange(activation.shape[1], device=is_steered.device).clamp(
                max=is_steered.shape[1] - 1
            )
            chosen = upload(is_steered[:, columns, None], activation.device)
            return torch.where(chosen, steered(activation, self.vectors[layer], self.mode), activation)

        return [(hook_name(layer, self.site), partial(steer, layer)) for layer in layers]


@dataclass(frozen=True)
class Push(Edit):
    """The token at position `first`, and each one after it, is steered."""

    steering: Steering
    first: int

    @property
    def start(self) -> int:
        return self.first

    def kind(self, layer: int) -> Hashable:
        return self.steering

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        positions = range(cached, max(cached, *(row.first for row in rows if row)) + 1)
        is_steered = [[row is not None and position >= row.first for position in positions] for row in rows]
        return self.steering.hooks(torch.tensor(is_steered), sorted(self.steering.vectors.keys() & layers))

    def in_step(self, tokens: Sequence[int], cached: int) -> "Push | None":
        return self if self.first < len(tokens) else None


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
        edges = []
        for index, edit in edits.items():
            edges += [(index, query - cached, key) for query in edit.queries for key in edit.keys]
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
    subject: Example = field(compare=False)

    @property
    def start(self) -> int:
        return 0

    def kind(self, layer: int) -> Hashable:
        return self.build

    def hooks(self, rows: Sequence[Self | None], layers: list[int], cached: int) -> Hooks:
        return self.build([row.subject for row in rows if row])

    def in_step(self, tokens: Sequence[int], cached: int) -> "Custom":
        so_far = replace(self.subject, token_ids=tuple(tokens), probe_position=len(tokens) - 1)
        return replace(self, subject=so_far)


class Target(NamedTuple):
    """A linear probe at one layer, and the label that any cross-entropy is taken against."""

    layer: int
    weight: Float[Tensor, " d_model"]
    bias: float
    label: bool = True


class Noise(NamedTuple):
    """Gaussian noise on the embeddings at `positions`, of `size` times their standard deviation."""

    positions: Positions
    size: float
    seed: int


@dataclass(frozen=True)
class Pass:
    """One sequence through the model. `read` is by default its last position. No edit lies beyond it."""

    tokens: tuple[int, ...]
    edit: Edit | None = None
    read: Positions = ()
    target: Target | None = None  # for the `ProbeLogit` readout
    noise: Noise | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "read", tuple(self.read) or (len(self.tokens) - 1,))

    @property
    def start(self) -> int:
        """The tokens before this position are not read, and may come from a KV cache."""
        edited = self.edit.start if self.edit else len(self.tokens)
        noised = self.noise.positions if self.noise else ()
        return min(*self.read, edited, *noised)

    @property
    def sequence(self) -> Hashable:
        """Equal for passes that differ in their edit alone. A probe is known by its bias."""
        return self.tokens, self.read, self.noise, self.target and self.target.bias

    @property
    def needed(self) -> tuple[int, ...]:
        return self.tokens[: max(self.read) + 1]

    @property
    def hidden(self) -> Positions | None:
        """The positions that no later token sees. None if the pass does anything more than hide some."""
        edit = self.edit if isinstance(self.edit, Block) and self.edit.is_total else None
        if self != Pass(self.tokens, edit, self.read):
            return None
        return edit.keys if edit else ()


def alike(keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices of equal keys, group by group."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return list(groups.values())


def hooks_for(edits: Sequence[Edit | None], cached: int, rows_at: Sequence[int]) -> Hooks:
    """The hooks for one edit per row, where only the first `rows_at[layer]` rows reach each layer."""
    # One hook list serves all the layers in which the same rows have edits of one kind.
    layers_of = defaultdict(list)
    for layer, n_rows in enumerate(rows_at):
        kinds = [_kind_in(edit, layer) for edit in edits[:n_rows]]
        for kind in dict.fromkeys(filter(None, kinds)):
            active = tuple(row_kind == kind for row_kind in kinds)
            layers_of[kind, active].append(layer)
    all_hooks: Hooks = []
    for (_, active), layers in layers_of.items():
        rows = [edit if is_active else None for edit, is_active in zip(edits, active, strict=False)]
        first_edit = next(edit for edit in rows if edit)
        all_hooks += first_edit.hooks(rows, layers, cached)
    return all_hooks


def _kind_in(edit: Edit | None, layer: int) -> Hashable:
    """What the edits that share a hook list in this layer have in common. None if it does nothing there."""
    if edit and (edit.layers is None or layer in edit.layers):
        return type(edit), edit.kind(layer)
    return None


def noise_hooks(noises: Sequence[Noise | None], cached: int, std: Callable[[], float]) -> Hooks:
    """The hook that adds each row's noise, wherever its positions are among the new tokens."""
    if not any(noises):
        return []
    scale = std()

    def add(embeddings: Float[Tensor, "row pos d_model"], hook: Any) -> Tensor:
        noised = embeddings.clone()
        _, length, d_model = embeddings.shape
        for row, noise in enumerate(noises):
            if not noise:
                continue
            generator = torch.Generator().manual_seed(noise.seed)
            drawn = torch.randn(len(noise.positions), d_model, generator=generator, dtype=torch.float32)
            for position, vector in zip(noise.positions, drawn * noise.size * scale, strict=True):
                if 0 <= position - cached < length:
                    noised[row, position - cached] += vector.to(noised)
        return noised

    return [(EMBEDDING, add)]

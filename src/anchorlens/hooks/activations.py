"""Hooks that read or replace activations.

In here every tensor has its rows first and its positions second. A pattern's positions are its queries.
"""

from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.settings import HEAD_SITES, HOOK_SITES, HookSite
from anchorlens.hooks.uploading import upload
from anchorlens.hooks.wiring import Hooks, PositionLists, Positions, Wiring, hook_name, some_indices

Activation = Float[Tensor, "batch pos *feature"]  # a feature is [d_model], [head, d_head] or [head, key]


def capture(
    store: MutableMapping[int, Tensor],
    site: HookSite = "resid_post",
    *,
    positions: Positions | None = None,
    layers: Iterable[int] | int | None = None,
    heads: Iterable[int] | int | None = None,
    detach: bool = True,
    cached: int = 0,
) -> Hooks:
    """Write each layer's activation to `store[layer]`, in TransformerLens's shape for that site.

        resid_pre, resid_post   [batch, position, d_model]       a block's input, and its output before any final norm
        attn_out, mlp_out       [batch, position, d_model]       what attention and the MLP add to it
        q, k, v                 [batch, position, head, d_head]  before any rotary embedding or norm of their own
        z                       [batch, position, head, d_head]  each head's output, before the heads are mixed
        pattern                 [batch, head, position, key]     attention weights

    Rows with fewer positions than the longest are filled with NaN. Hooks run in the order listed, so put
    `capture` last to see what the others did. During cached generation the new tokens are appended.

    Args:
        store: A dict to fill. It can be given to `patch` as the source.
        site: One of the above.
        positions: The positions to keep. All by default.
        layers: The layers to keep, counted from 0. All by default.
        heads: The heads to keep. All by default. Where several heads share their keys and values, "k" and "v"
            count those groups.
        detach: Set False to keep the autograd graph.
        cached: The length of a key-value cache that you filled without these hooks.
    """
    place = _Place(site, positions, layers, heads, cached)
    check_choice("detach", detach, (False, True))
    if not isinstance(store, MutableMapping):
        raise AnchorlensError(f"capture's first argument is a dict to fill, not {store!r}.")

    def keep(given: Tensor, layer: int, start: int) -> Tensor | None:
        activation = place.of_heads(place.by_position(given.detach() if detach else given))
        continues = place.continues(start)
        if place.positions is not None:
            if not continues:
                _, cells = place.cells(activation, start)
                kept = activation.new_full((len(activation), cells.width, *activation.shape[2:]), torch.nan)
                kept = kept.index_put((cells.row, cells.slot), activation[cells.row, cells.position])
                store[layer] = place.by_position(kept)
            return None
        if continues:
            if site == "pattern":
                raise AnchorlensError(
                    "Patterns cannot be captured in cached generation: use_past_kv_cache=False."
                )
            store[layer] = torch.cat([store[layer], activation], dim=1)
            return None
        # Later hooks may edit in place, so they must not get the tensor that is stored.
        if detach:
            store[layer] = place.by_position(activation.clone())
            return None
        store[layer] = place.by_position(activation)  # it must stay in the graph, so the model gets the copy
        return given.clone()

    return place.wiring.hooks(keep)


def patch(
    site: HookSite,
    positions: Positions | None,
    source: Any,
    *,
    layers: Iterable[int] | int,
    heads: Iterable[int] | int | None = None,
    cached: int = 0,
) -> Hooks:
    """Replace the activation at `positions`. Everything downstream then reads the replacement.

    Args:
        site: As for `capture`.
        positions: The positions to replace, or None for all, generated ones too. A pattern's positions are its
            queries.
        source: What to put there.

            - A dict of layer to tensor, as `capture` fills it. With one entry for each of `positions`, these are
              used in order. A whole capture of an input of the same length is read at `positions`.
              Likewise it may hold just the `heads`, or all of them.
            - One such tensor, with or without its batch axis. Or one activation for every position, as [d_model]
              or [head, d_head].
            - A donor's `ActivationCache`, which is read at the same positions. It must not be cut by `pos_slice`.
            - "mean": the mean over all the patched positions in this batch.
            - "zero".
        layers: The layers to patch, counted from 0.
        heads: The heads to patch, as for `capture`. A patch of "k" or "v" reaches every head of its group.
        cached: The length of a key-value cache that you filled without these hooks.
    """
    place = _Place(site, positions, layers, heads, cached)
    if isinstance(source, str):
        check_choice("source", source, ("mean", "zero"))

    def replace(given: Tensor, layer: int, start: int) -> Tensor | None:
        if place.positions is not None:
            if place.continues(start):
                return None  # the cache already holds the patched positions
            if not place.positions.flat:
                return None
        activation = place.by_position(given)
        in_heads = place.of_heads(activation)
        cells, on_device = place.cells(activation, start)
        if not isinstance(source, str):
            values = _donor_values(source, layer, place, activation, cells, start)
        elif source == "zero":
            values = activation.new_zeros(())
        elif place.holds_generated(start):
            raise AnchorlensError(
                "The mean of all positions would change with each generated token. Give the prompt's positions, "
                "or a mean of your own as a tensor."
            )
        else:
            values = _mean(in_heads, cells)
        if site == "pattern" and values.ndim:
            _check_causal(values, cells.position + start)
        where: tuple[Tensor, ...] = (on_device.row, on_device.position)
        if place.heads is not None:
            head = upload(cells.row.new_tensor(place.heads), activation.device)
            where = (on_device.row[:, None], on_device.position[:, None], head)
        return place.by_position(activation.index_put(where, upload(values, activation.device)))

    return place.wiring.hooks(replace)


class _Cells(NamedTuple):
    """For each chosen position: its row, its place in that row's list, and its index in this pass."""

    row: Int[Tensor, " cell"]
    slot: Int[Tensor, " cell"]
    position: Int[Tensor, " cell"]
    width: int  # of the longest list

    def on(self, device: torch.device) -> "_Cells":
        row, slot, position = upload(torch.stack([self.row, self.slot, self.position]), device)
        return _Cells(row, slot, position, self.width)


class _Place:
    """Some positions, layers and heads of a site."""

    def __init__(
        self,
        site: HookSite,
        positions: Positions | None,
        layers: Iterable[int] | int | None,
        heads: Iterable[int] | int | None,
        cached: int,
    ) -> None:
        check_choice("site", site, HOOK_SITES)
        if heads is not None and site not in HEAD_SITES:
            raise AnchorlensError(f"{site} has no heads. These sites have: {', '.join(HEAD_SITES)}.")
        self.site = site
        self.heads = None if heads is None else some_indices("heads", heads)
        self.positions = None if positions is None else PositionLists("positions", positions)
        self.wiring = Wiring(site, layers, cached, self.positions)
        self._cells: tuple[_Cells, _Cells] | None = None
        self._cells_inputs: object = None
        if self.positions:
            self.positions.check_not_cached(self.wiring.cached)

    def continues(self, start: int) -> bool:
        """Whether a pass from this position is a later step of cached generation."""
        return start not in (0, self.wiring.cached)

    def holds_generated(self, start: int) -> bool:
        """Whether generated tokens are among the positions, with or without the KV cache."""
        return self.positions is None and (self.continues(start) or self.wiring.generated > 0)

    def by_position(self, activation: Tensor) -> Activation:
        """From TransformerLens's shape to ours, or back."""
        return activation.transpose(-3, -2) if self.site == "pattern" else activation

    def of_heads(self, activation: Activation) -> Activation:
        if self.site in HEAD_SITES and activation.ndim != 4:
            raise AnchorlensError(f"This model's {self.site} is not split into heads.")
        if self.heads is None:
            return activation
        last = max(self.heads, default=0)
        count = activation.shape[2]
        if last >= count:
            kind = "key-value heads" if self.site in ("k", "v") else "heads"
            raise AnchorlensError(f"There is no head {last}: the {kind} are 0 to {count - 1}.")
        return activation[:, :, self.heads]

    def cells(self, activation: Activation, start: int) -> tuple[_Cells, _Cells]:
        """On the host, where checking them waits for no GPU, and on the activation's device."""
        # Every layer asks for the same ones. Those made in inference mode cannot serve a later backward pass.
        lists = self.positions and self.positions.lists
        inputs = (lists, start, activation.shape[:2], activation.device, torch.is_inference_mode_enabled())
        if self._cells is None or self._cells_inputs != inputs:
            on_host = self._find_cells(activation, start)
            self._cells = on_host, on_host.on(activation.device)
            self._cells_inputs = inputs
        return self._cells

    def _find_cells(self, activation: Activation, start: int) -> _Cells:
        batch = len(activation)
        end = start + activation.shape[1]
        positions = self.positions or PositionLists("positions", range(start, end))
        positions.check(batch, end)
        lists = positions.lists if positions.per_row else positions.lists * batch
        cells = [
            (row, slot, position - start)
            for row, row_positions in enumerate(lists)
            for slot, position in enumerate(row_positions)
        ]
        row, slot, position = torch.tensor(cells, dtype=torch.long, device="cpu").reshape(-1, 3).T
        return _Cells(row, slot, position, max(map(len, lists)))


def _mean(activation: Activation, cells: _Cells) -> Float[Tensor, "*feature"]:
    """A position that is listed twice counts once."""
    row, position = torch.stack([cells.row, cells.position]).unique(dim=1)
    if len(row) == 1:
        raise AnchorlensError("The mean of one position is itself. Pass a mean of your own as a tensor.")
    return activation[row, position].mean(0)


def _donor_values(
    source: Any, layer: int, place: _Place, activation: Activation, cells: _Cells, start: int
) -> Float[Tensor, "#cell *feature"]:
    """They stay on the source's device."""
    given = _donor(source, layer, place.site)
    batch, length, *feature = activation.shape
    heads = place.heads
    needed = [batch, cells.width, *feature]
    if heads is not None:
        needed[2] = len(heads)
    shown = list(place.by_position(torch.empty(needed, device="meta")).shape)
    misfit = AnchorlensError(f"The source has shape {list(given.shape)}, not {shown}.")
    one_for_all = given.ndim == len(feature) and place.site != "pattern"
    if not one_for_all and given.ndim not in (activation.ndim - 1, activation.ndim):
        raise misfit
    missing_axes = (None,) * (activation.ndim - given.ndim)
    donor = place.by_position(given.to(activation.dtype)[missing_axes])
    holds_generated = place.holds_generated(start)
    if holds_generated and not one_for_all and donor.shape[1] < start + length:
        raise AnchorlensError(
            f"The source has nothing for the generated token at position {start + length - 1}. To patch the "
            "prompt alone, give its positions in place of None."
        )
    if heads is not None and donor.shape[2] == feature[0]:
        if len(heads) == feature[0] and heads != sorted(heads):
            raise AnchorlensError("heads lists every head, so the source's order is unclear. Leave it out.")
        donor = donor[:, :, heads]
    if place.site == "pattern" and start + cells.position.max() < donor.shape[-1] < feature[-1]:
        donor = pad(donor, (0, feature[-1] - donor.shape[-1]))  # keys that no patched query can see
    if len(donor) not in (1, batch) or list(donor.shape[2:]) != needed[2:]:
        raise misfit
    # The donor holds either just the patched positions, in order, or every position of its input.
    # Its length is compared with the prompt's, so that each step of generation reads it the same way.
    prompt_length = length - place.wiring.generated
    if one_for_all:
        return donor[0]
    if holds_generated:
        column = cells.position + start
    elif _is_cache(source):
        _check_uncut(source, donor.shape[1], start + prompt_length)
        column = cells.position + start
    elif donor.shape[1] in (prompt_length, length) and (
        donor.shape[1] != cells.width or _lacks_filling(donor, cells, batch)
    ):
        column = cells.position
    elif donor.shape[1] == cells.width:
        column = cells.slot
    else:
        raise misfit
    if donor.shape[1] <= column.max():
        raise AnchorlensError(
            f"The source has {donor.shape[1]} positions, not at least {int(column.max()) + 1}."
        )
    values = donor.expand(batch, *donor.shape[1:])[cells.row, column]
    if values.isnan().any():
        raise AnchorlensError(
            "The source holds NaN: a donor row has fewer positions than the row it patches."
        )
    _check_one_value_each(values, cells, heads)
    return values


def _check_one_value_each(
    values: Float[Tensor, "cell *feature"], cells: _Cells, heads: list[int] | None
) -> None:
    """PyTorch does not say which value wins where an index is written twice."""
    places = list(zip(cells.row.tolist(), cells.position.tolist(), strict=True))
    for name, written, axis in (("positions", places, 0), ("heads", heads or [], 1)):
        last_index = {place: index for index, place in enumerate(written)}
        if len(last_index) == len(written):
            continue
        by_index = values.movedim(axis, 0)
        if not torch.equal(by_index, by_index[[last_index[place] for place in written]]):
            raise AnchorlensError(f"{name} lists an index twice, and the source has two values for it.")


def _donor(source: Any, layer: int, site: str) -> Tensor:
    if isinstance(source, Tensor):
        return source
    try:
        return source[hook_name(layer, site) if _is_cache(source) else layer]
    except (KeyError, TypeError, IndexError):
        raise AnchorlensError(f"The source holds no {site} tensor for layer {layer}.") from None


def _is_cache(source: Any) -> bool:
    """Whether it is TransformerLens's `ActivationCache`."""
    return hasattr(source, "cache_dict")


def _lacks_filling(donor: Activation, cells: _Cells, batch: int) -> bool:
    """A capture of rows with unequal lists fills the short ones with NaN. A whole capture has none."""
    return len(cells.row) < batch * cells.width and not donor.isnan().any()


def _check_uncut(cache: Any, positions: int, length: int) -> None:
    """A cache keeps no record of `pos_slice`, but its attention still has a key for every position."""
    attention = [
        tensor for name, tensor in cache.cache_dict.items() if name.endswith(("_pattern", "_attn_scores"))
    ]
    whole_length = attention[0].shape[-1] if attention else length
    if positions != whole_length:
        verb = "was" if attention else "has another length, and may have been"
        raise AnchorlensError(
            f"The source cache {verb} cut by pos_slice, so its positions are unknown. "
            "Use a whole cache, or hooks.capture(positions=...)."
        )


def _check_causal(patterns: Float[Tensor, "#cell head key"], queries: Int[Tensor, " cell"]) -> None:
    ahead = torch.arange(patterns.shape[-1], device=queries.device) > queries[:, None, None]
    if (ahead.to(patterns.device) & (patterns != 0)).any():
        raise AnchorlensError(
            "This pattern would let a position attend to later ones. Take it from the same position."
        )

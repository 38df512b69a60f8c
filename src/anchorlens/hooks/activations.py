"""Hooks that read or replace activations."""

from collections.abc import Iterable, MutableMapping
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.hooks.wiring import Hooks, Positions, Rows, Wiring, hook_name
from anchorlens.settings import SITES, Site

Activation = Float[Tensor, "batch pos d_model"]


def capture(
    store: MutableMapping[int, Tensor],
    site: Site | Literal["pattern"] = "resid_post",
    *,
    positions: Positions | None = None,
    layers: Iterable[int] | int | None = None,
    detach: bool = True,
    cached: int = 0,
) -> Hooks:
    """Write each layer's activation to `store[layer]`, as [batch, position, d_model].

    Rows with fewer positions than the longest are filled with NaN. Hooks run in the order listed, so put
    `capture` last to see what the others did. During cached generation the new tokens are appended.

    Args:
        store: A dict to fill. It can be given to `patch` as the source.
        site: "resid_post" (a block's output, before any final norm), "attn_out", "mlp_out", or "pattern",
            which is stored whole as [batch, head, query, key].
        positions: The positions to keep. All by default.
        layers: The layers to keep, counted from 0. All by default.
        detach: Set False to keep the autograd graph.
        cached: The length of a key-value cache that you filled without these hooks.
    """
    check_choice("site", site, (*SITES, "pattern"))
    if not isinstance(store, MutableMapping):
        raise AnchorlensError(f"capture's first argument is a dict to fill, not {store!r}.")
    if site == "pattern" and positions is not None:
        raise AnchorlensError("A pattern is captured whole: leave out positions, and index it afterwards.")
    rows = None if positions is None else _outside_cache(Rows("positions", positions), cached)

    def keep(activation: Tensor, layer: int, start: int) -> Tensor | None:
        activation = activation.detach() if detach else activation
        continues = start not in (0, cached)
        if rows is None and not continues:
            # Later hooks may edit in place. A tensor in the graph must stay in it, so there they get the copy.
            store[layer] = activation.clone() if detach else activation
            return None if detach else activation.clone()
        elif site == "pattern":
            raise AnchorlensError(
                "Patterns cannot be captured in cached generation: use_past_kv_cache=False."
            )
        elif rows is None:
            store[layer] = torch.cat([store[layer], activation], dim=1)
        elif not continues:
            row, slot, position = _cells(rows, activation, start)
            kept = activation.new_full((len(activation), _width(rows), activation.shape[-1]), torch.nan)
            store[layer] = kept.index_put((row, slot), activation[row, position])
        return None

    return Wiring(site, layers, cached, rows).hooks(keep)


def patch(
    site: Site,
    positions: Positions,
    source: Any,
    *,
    layers: Iterable[int] | int,
    cached: int = 0,
) -> Hooks:
    """Replace the activation at `positions`. Everything downstream then reads the replacement.

    Args:
        site: "resid_post", "attn_out" or "mlp_out".
        positions: The positions to replace.
        source: What to put there.

            - A dict of layer to tensor, as `capture` fills it with the donor's positions.
            - One tensor: [batch, position, d_model], [position, d_model] or [d_model].
            - A donor's `ActivationCache`, which is read at the same positions. It must not be cut by `pos_slice`.
            - "mean": the mean over all the patched positions in this batch.
            - "zero".
        layers: The layers to patch, counted from 0.
        cached: The length of a key-value cache that you filled without these hooks.
    """
    check_choice("site", site, SITES)
    if isinstance(source, str):
        check_choice("source", source, ("mean", "zero"))
    rows = _outside_cache(Rows("positions", positions), cached)

    def replace(activation: Activation, layer: int, start: int) -> Activation | None:
        if start not in (0, cached) or not rows.flat:
            return None  # the cache already holds the patched positions
        row, slot, position = _cells(rows, activation, start)
        if not isinstance(source, str):
            donor, whole = _donor(source, layer, site)
            if whole:
                _check_uncut(source, donor, start + activation.shape[1])
            expected = (len(activation), None if whole else _width(rows), activation.shape[-1])
            values = _pick(donor.to(activation), expected, row, position + start if whole else slot)
        elif source == "zero":
            values = activation.new_zeros(())
        elif len(row) > 1:
            values = activation[row, position].mean(0)
        else:
            raise AnchorlensError("The mean of one position is itself. Pass a mean of your own as a tensor.")
        return activation.index_put((row, position), values)

    return Wiring(site, layers, cached, rows).hooks(replace)


def _outside_cache(rows: Rows, cached: int) -> Rows:
    if min(rows.flat, default=cached) < cached:
        raise AnchorlensError(f"Position {min(rows.flat)} is in the cache: positions start at {cached}.")
    return rows


def _width(rows: Rows) -> int:
    return max(map(len, rows.lists))


def _cells(rows: Rows, activation: Activation, start: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each chosen position: its row, its place in that row's list, and its index in this pass."""
    rows.check(len(activation), start + activation.shape[1])
    lists = rows.lists if rows.per_row else rows.lists * len(activation)
    cells = [(row, slot, at - start) for row, chosen in enumerate(lists) for slot, at in enumerate(chosen)]
    row, slot, position = torch.tensor(cells, dtype=torch.long, device=activation.device).reshape(-1, 3).T
    return row, slot, position


def _donor(source: Any, layer: int, site: str) -> tuple[Tensor, bool]:
    """The donor's tensor for a layer, and whether it covers every position."""
    if isinstance(source, Tensor):
        return source, False
    whole = hasattr(source, "cache_dict")
    try:
        return source[hook_name(layer, site) if whole else layer], whole
    except (KeyError, TypeError, IndexError):
        raise AnchorlensError(f"The source holds no {site} tensor for layer {layer}.") from None


def _check_uncut(cache: Any, donor: Tensor, length: int) -> None:
    """A cache keeps no record of `pos_slice`, but its attention still has a key for every position."""
    attention = [
        held for name, held in cache.cache_dict.items() if name.endswith(("_pattern", "_attn_scores"))
    ]
    if donor.shape[-2] != (attention[0].shape[-1] if attention else length):
        raise AnchorlensError(
            f"The source cache {'was' if attention else 'has another length, and may have been'} cut by "
            "pos_slice, so its positions are unknown. Use a whole cache, or hooks.capture(positions=...)."
        )


def _pick(donor: Tensor, expected: tuple[int, int | None, int], row: Tensor, column: Tensor) -> Tensor:
    batch, width, d_model = expected
    if donor.shape == (d_model,):
        return donor
    donor = donor[None] if donor.ndim == 2 else donor
    fits = donor.ndim == 3 and len(donor) in (1, batch) and donor.shape[2] == d_model
    if not fits or (donor.shape[1] != width if width else donor.shape[1] <= column.max()):
        needed = width or f"at least {int(column.max()) + 1}"
        raise AnchorlensError(
            f"The source has shape {list(donor.shape)}, not [{batch}, {needed}, {d_model}]."
        )
    values = donor.expand(batch, -1, -1)[row, column]
    if values.isnan().any():
        raise AnchorlensError(
            "The source holds NaN: a donor row has fewer positions than the row it patches."
        )
    return values

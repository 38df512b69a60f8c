"""Verdicts, ΔP and pathways, from a probe's P(right) before and after an intervention."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.tables import EFFECT_COLUMNS

Probabilities = Float[np.ndarray, "*shape"]


def says_right(p: Probabilities) -> Bool[np.ndarray, "*shape"]:
    """The probe's verdict. Exactly 0.5 counts as "wrong"."""
    return np.asarray(p) > 0.5


def flipped(p: Probabilities, p_after: Probabilities) -> Bool[np.ndarray, "*shape"]:
    """Whether the verdict changed. Under question knockout, this is what Q-anchored means."""
    return says_right(p) != says_right(p_after)


def delta_p(p: Probabilities, p_after: Probabilities) -> Float[np.ndarray, "*shape"]:
    """The change, in points, of the probability of the probe's own first verdict."""
    p = np.asarray(p, dtype=float)
    p_after = np.asarray(p_after, dtype=float)
    return 100 * np.where(says_right(p), p_after - p, p - p_after)


def effects_table(
    dataset: str,
    ids: Iterable[str],
    condition: str,
    p_clean: Float[np.ndarray, "example layer"],
    p_after: Float[np.ndarray, "example layer"],
    p_knockout: Float[np.ndarray, "example layer"],
    layers: Sequence[int] | None = None,
) -> pd.DataFrame:
    """One row per example and layer. The pathway comes from `p_knockout`, whatever the condition."""
    names = pd.Series(list(ids), dtype=str)
    arrays = [np.asarray(p, float) for p in (p_clean, p_after, p_knockout)]
    p_clean, p_after, p_knockout = arrays
    if any(p.ndim != 2 or p.shape != (len(names), p_clean.shape[-1]) for p in arrays):
        raise AnchorlensError(
            f"Expected three [{len(names)}, layer] arrays, not {[p.shape for p in arrays]}."
        )
    if not all(((p >= 0) & (p <= 1)).all() for p in arrays):  # NaN would pass as the verdict "wrong"
        raise AnchorlensError(
            f"The probabilities of {dataset!r} under {condition} are not all within 0 to 1."
        )
    n_layers = p_clean.shape[1]
    table = {
        "dataset": dataset,
        "id": names.repeat(n_layers).array,
        "layer": np.tile(layers or np.arange(n_layers), len(names)),
        "condition": condition,
        "p_clean": p_clean.ravel(),
        "p_after": p_after.ravel(),
        "delta_p": delta_p(p_clean, p_after).ravel(),
        "flipped": flipped(p_clean, p_after).ravel(),
        "pathway": np.where(flipped(p_clean, p_knockout), "Q", "A").ravel(),
    }
    return pd.DataFrame(table).astype(EFFECT_COLUMNS)

"""The agreement table: how often an example keeps its pathway at the next layer, and under another probe seed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from anchorlens.stats.estimates import MIN_GROUPS, Estimate, ratio
from anchorlens.stats.grid import Grid
from anchorlens.stats.intervals import Bootstrap


def agreement_rows(grid: Grid, scores: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """One set's blocks of rows."""
    pathways = grid.spread(scores, ["pathway", "pathway_seed1", "pathway_seed2"])
    q = pathways["pathway"] == 1
    comparisons = [("next_layer", grid.layers[:-1], q[:, :-1], q[None, :, 1:])]
    reseeded = np.stack([pathways["pathway_seed1"], pathways["pathway_seed2"]])
    if not np.isnan(reseeded).all():  # given probes are not fitted again
        comparisons.append(("probe_seed", grid.layers, q, reseeded == 1))
    for name, layers, first, others in comparisons:
        key = {"dataset": grid.dataset, "layer": layers, "compared_with": name}
        yield key | _agreement(grid.bootstrap, first, others)


def _agreement(
    bootstrap: Bootstrap,
    q: Bool[np.ndarray, "example layer"],
    others: Bool[np.ndarray, "other example layer"],
) -> dict[str, np.ndarray]:
    by_example = [(q == others).mean(axis=0), q, others.mean(axis=0)]
    means = [values.mean(axis=0) for values in by_example]
    rates = [bootstrap.rate(values) for values in by_example]
    agreement = rates[0].interval().scaled(100)

    # κ rests on the examples of the rarer pathway, however many the other has.
    rarer = np.minimum(*(bootstrap.mean(q, where=side).groups for side in (q, ~q)))
    replicates = _kappa(*(rate.replicates for rate in rates))
    kappa = Estimate(
        _kappa(*means), replicates, agreement.n, rarer, bounds=(-1, 1), unseen_effect=0.5
    ).interval()
    has_interval = rarer >= MIN_GROUPS
    return {
        "agreement": 100 * means[0],
        "kappa": kappa.value,
        "agreement_low": agreement.low,
        "agreement_high": agreement.high,
        "kappa_low": np.where(has_interval, kappa.low, np.nan),
        "kappa_high": np.where(has_interval, kappa.high, np.nan),
    }


def _kappa(observed: np.ndarray, q_rate: np.ndarray, other_q_rate: np.ndarray) -> np.ndarray:
    chance = q_rate * other_q_rate + (1 - q_rate) * (1 - other_q_rate)
    return ratio(observed - chance, 1 - chance)

"""Where the probe's signal comes from: the answer, the question, or their match. The measure is ours.

With z(q, a) the held-out probe's logit, the gap is the mean z of right answers less that of wrong ones, within
relations. A source's share is the part of that gap which is left when a donor supplies the other half:

    answer   = gap of z(donor's q, own a) / gap of z(q, a)
    question = gap of z(own q, donor's a) / gap of z(q, a)
    match    = 1 − answer − question
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens.stats.estimates import Estimate, quotient
from anchorlens.stats.grid import Grid
from anchorlens.stats.tables import SOURCE_COLUMNS, build

SOURCES = ("answer", "question", "match")
LOGITS = ("z_clean", "z_knockout", "z_own_answer", "z_own_question")
# The names of the tables: the logits by example, then the shares by layer and over the later layers.
SCORES, BY_LAYER, LATER = "source_scores", "sources", "source_means"
DERIVED = (BY_LAYER, LATER)

_POOLED_COLUMNS = {name: kind for name, kind in SOURCE_COLUMNS.items() if name != "layer"}


def source_tables(
    examples: pd.DataFrame, scores: pd.DataFrame, pooled: range | None = None
) -> dict[str, pd.DataFrame]:
    """The shares by layer, and those of the mean logit over the `pooled` layers: by default the later half."""
    by_layer: list[dict[str, Any]] = []
    means: list[dict[str, Any]] = []
    for name in examples["dataset"].unique():
        if len(own := scores[scores["dataset"] == name]):
            layers = np.sort(own["layer"].unique())
            for shares in _set_shares(examples[examples["dataset"] == name], own, pooled):
                fixed = {"dataset": name, "source": shares.pop("source")}
                by_layer.append(fixed | {"layer": layers} | {key: one[:-1] for key, one in shares.items()})
                means.append(fixed | {key: one[-1:] for key, one in shares.items()})
    return {BY_LAYER: build(by_layer, SOURCE_COLUMNS), LATER: build(means, _POOLED_COLUMNS)}


def _set_shares(
    examples: pd.DataFrame, scores: pd.DataFrame, pooled: range | None
) -> Iterator[dict[str, Any]]:
    """For each source, its columns: an entry per layer, then one for the pooled layers."""
    n_layers, measured = scores["layer"].nunique(), scores[scores["skipped"].isna()]
    if measured.empty:
        absent = dict.fromkeys(list(SOURCE_COLUMNS)[3:], np.full(n_layers + 1, np.nan))
        yield from (absent | {"source": source, "n": np.zeros(n_layers + 1, int)} for source in SOURCES)
        return
    grid = Grid(scores["dataset"].iloc[0], examples[examples["id"].isin(measured["id"])], scores["layer"])
    logits, layers = grid.spread(measured, LOGITS).values(), pooled or grid.later
    yield from _shares(grid, [np.column_stack([z, z[:, layers].mean(axis=1)]) for z in logits])


def _shares(grid: Grid, logits: list[Float[np.ndarray, "example column"]]) -> Iterator[dict[str, Any]]:
    """`logits` are in the order of `LOGITS`. Rows with no relation count as one relation."""
    width, relation = logits[0].shape[1], grid.examples["relation"].fillna("")
    gaps = grid.bootstrap.gap(np.hstack(logits), grid.correct, relation)
    clean, knockout, answer, question = (
        gaps.take(slice(at, at + width)) for at in range(0, 4 * width, width)
    )
    tested = clean.against_chance()
    gap = tested.interval()
    # Among dozens of layers, one would often have a gap by chance alone.
    has_share = (gap.low > 0) & tested.any_above_zero()

    def share(part: Estimate, *names: str) -> dict[str, np.ndarray]:
        found = quotient(part, clean)
        return {name: np.where(has_share, one, np.nan) for name, one in zip(names, found[:3], strict=True)}

    beside = share(clean - knockout, "knockout_share", "knockout_low", "knockout_high")
    beside |= {"gap": gap.value, "gap_low": gap.low, "gap_high": gap.high, "n": gap.n}
    for source, part in zip(SOURCES, (answer, question, clean - answer - question), strict=True):
        yield {"source": source} | share(part, "share", "low", "high") | beside

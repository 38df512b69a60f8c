"""The controls of one data set that need no further pass through the model."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.agreement import agreement_rows
from anchorlens.stats.baselines import free_baselines, pathway_from_score, relations
from anchorlens.stats.estimates import Estimate
from anchorlens.stats.grid import Effects, Grid, numbers
from anchorlens.stats.pathways import says_right
from anchorlens.stats.tables import SCORE_COLUMNS

RowBlocks = Iterator[dict[str, Any]]  # as `stats.tables.build` takes them


class Controls:
    """Computes each estimate once, for the control tables and for the claims. `extras` are the experiments' tables.

    By example and layer, `p` is the probe's P(right) on the clean pass, `verdict` is whether it says right, and `q` is
    whether the example is Q-anchored.
    """

    def __init__(
        self, grid: Grid, scores: pd.DataFrame, effects: Effects, extras: Mapping[str, pd.DataFrame]
    ) -> None:
        self.grid = grid
        self.effects = effects
        self.extras = extras
        self._score_rows = scores
        value_columns = [name for name in SCORE_COLUMNS if name not in ("dataset", "id", "layer")]
        self._scores = grid.spread(scores, value_columns)
        self.p = self._scores["p_clean"]
        if np.isnan(self.p).any():
            raise AnchorlensError(f"The scores of {grid.dataset!r} lack some of its usable examples.")
        self.q = self._scores["pathway"] == 1
        spans = grid.examples[["blocked_positions", "question_positions"]].itertuples(index=False)
        self.blocks_context = any(list(blocked) != list(question) for blocked, question in spans)
        self.verdict = says_right(self.p)
        self.measures = _knowledge_measures(grid, extras)

    @cached_property
    def auc_by_layer(self) -> dict[str, Estimate]:
        grid = self.grid
        aucs = {"probe": grid.bootstrap.auc(grid.correct, self.p)}
        relation = relations(grid.examples)
        if relation is not None:
            aucs["probe_within_relation"] = grid.bootstrap.auc(grid.correct, self.p, strata=relation)
        shuffled = grid.bootstrap.auc(self._scores["shuffled_label"] == 1, self._scores["p_shuffled"])
        return aucs | {"shuffled": shuffled.against_chance()}

    @cached_property
    def baselines(self) -> dict[str, np.ndarray]:
        """The scores of each predictor that the probe must beat."""
        scores = free_baselines(self.grid.examples)
        layers = self.grid.layers
        # Given probes may have none at layer 0, or no other.
        if layers[0] == 0 and 0 not in layers[self.grid.later]:
            scores["probe_at_layer_0"] = self.p[:, 0]
        return scores

    @property
    def p_at_best_layer(self) -> np.ndarray:
        return self.p[np.arange(len(self.p)), self._scores["chosen"].argmax(axis=1)]

    @cached_property
    def auc_overall(self) -> dict[str, Estimate]:
        grid = self.grid
        p_at_best_layer = self.p_at_best_layer
        aucs = {"probe_best_layer": grid.bootstrap.auc(grid.correct, p_at_best_layer)}
        relation = relations(grid.examples)
        if relation is not None:
            aucs["probe_best_layer_within_relation"] = grid.bootstrap.auc(
                grid.correct, p_at_best_layer, strata=relation
            )
        return aucs | {
            name: grid.bootstrap.auc(grid.correct, scores) for name, scores in self.baselines.items()
        }

    @cached_property
    def self_awareness(self) -> dict[str, Estimate]:
        from_score = pathway_from_score(self.p, self.q, self.grid.examples["fold"].to_numpy(dtype=int))
        return {
            "pathway_probe": self.grid.bootstrap.auc(self.q, self._scores["p_pathway"]),
            "probe_score": self.grid.bootstrap.auc(self.q, from_score),
        }

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Blocks of rows for each control table."""
        layers = self.grid.layers
        tables = {
            "auc": [*auc_rows(self.auc_by_layer, layers), *auc_rows(self.auc_overall, None)],
            "agreement": list(agreement_rows(self.grid, self._score_rows)),
            "knowledge": list(self._knowledge()),
            "self_awareness": list(auc_rows(self.self_awareness, layers)),
        }
        return {name: [{"dataset": self.grid.dataset} | row for row in rows] for name, rows in tables.items()}

    def _knowledge(self) -> RowBlocks:
        for measure, values in self.measures.items():
            for pathway, members in (("Q", self.q), ("A", ~self.q)):
                if measure == "log10_popularity":
                    interval = self.grid.bootstrap.mean(values, where=members).interval()
                else:
                    interval = self.grid.bootstrap.rate(values, where=members).interval().scaled(100)
                yield {
                    "layer": self.grid.layers,
                    "pathway": pathway,
                    "measure": measure,
                    **interval._asdict(),
                }


def _knowledge_measures(grid: Grid, extras: Mapping[str, pd.DataFrame]) -> dict[str, np.ndarray]:
    """By example, the signs that the model knows the fact. One that no example has is left out."""
    popularity = numbers(grid.examples, "popularity")
    known = np.isfinite(popularity) & (popularity >= 0)
    measures = {
        "accuracy": grid.correct.astype(float),
        "log10_popularity": np.log10(1 + np.where(known, popularity, np.nan)),
    }
    if "idk" in extras:
        measures["idk_rate"] = numbers(extras["idk"].set_index("id").reindex(grid.ids), "refused")
    return {name: values for name, values in measures.items() if not np.isnan(values).all()}


def auc_rows(estimates: dict[str, Estimate], layers: np.ndarray | None) -> RowBlocks:
    for predictor, estimate in estimates.items():
        value, low, high, n = estimate.interval()
        yield {
            "layer": layers,
            "predictor": predictor,
            "auc": value,
            "auc_low": low,
            "auc_high": high,
            "n": n,
        }

"""From an answered data set to its folds, probes and pathways, and from several such sets to a run's tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from anchorlens import probes
from anchorlens.core.results import AttentionSample, Record, Results
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.stages import Stages
from anchorlens.stats.tables import EFFECT_COLUMNS, SCORE_COLUMNS, empty, usable


@dataclass
class SetResult:
    examples: pd.DataFrame
    effects: list[pd.DataFrame] = field(default_factory=list)
    scores: list[pd.DataFrame] = field(default_factory=list)
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    attention: list[AttentionSample] = field(default_factory=list)
    no_probe: str | None = None
    noise_floor: dict[str, float] | None = None


def views_per_pathway(n_sets: int) -> int:
    """How many attention views of each set and pathway go in the report."""
    return 2 if n_sets == 1 else 1


def with_planned_folds(runner: Runner, name: str, table: pd.DataFrame) -> ExampleSet | None:
    """The set with the folds that its probes will have, or None if it can have no probe."""
    examples = ExampleSet.of(name, _with_groups(table), runner)
    try:
        fold = probes.plan_folds(examples.rows, runner.settings)
    except probes.NoProbe:
        return None
    return replace(examples, rows=examples.rows.assign(fold=fold))


def fit_set(
    runner: Runner,
    stages: Stages,
    name: str,
    table: pd.DataFrame,
    n_views: int,
    kept_views: Sequence[AttentionSample] = (),
) -> SetResult:
    """Probes and their verdicts for a set whose shards are in the cache."""
    table = _with_groups(table)
    examples = ExampleSet.of(name, table, runner)
    if examples.rows.empty:
        reason = table["skipped"].mode()[0]
        return SetResult(table, no_probe=f"Every row was skipped, most often for: {reason}.")
    progress = runner.progress
    try:
        with progress.timed("probes"), progress.bar(f"{name}: probes", examples.n_layers, "layer") as bar:
            fitted = probes.fit_set(
                examples.rows,
                examples.read,
                runner.settings,
                examples.n_layers,
                runner.model.device,
                bar.update,
            )
    except probes.NoProbe as reason:
        return SetResult(table, no_probe=str(reason))
    table.loc[usable(table).index, "fold"] = fitted.fold
    examples = replace(examples, rows=examples.rows.assign(fold=fitted.fold), probes=fitted.probes)
    anchoring = stages.knock_out(examples, fitted, n_views, kept_views)
    return SetResult(table, scores=[fitted.scores], probes=fitted.probes.named(name), **anchoring._asdict())


def joined(record: Record, new: list[SetResult], earlier: Results | None = None) -> Results:
    """The per-example tables of the `earlier` sets, then those of the new ones."""
    if earlier is None:
        earlier = Results(
            record=record,
            examples=new[0].examples[:0],
            effects=empty(EFFECT_COLUMNS),
            scores=empty(SCORE_COLUMNS),
        )

    def stacked(first: pd.DataFrame, more: list[pd.DataFrame]) -> pd.DataFrame:
        with_rows = [table for table in (first, *more) if len(table)]
        return pd.concat(with_rows or [first], ignore_index=True)

    return replace(
        earlier.without_summaries(),
        record=record,
        examples=stacked(earlier.examples, [result.examples for result in new]),
        effects=stacked(earlier.effects, [table for result in new for table in result.effects]),
        scores=stacked(earlier.scores, [table for result in new for table in result.scores]),
        probes=earlier.probes | {key: array for result in new for key, array in result.probes.items()},
        attention=earlier.attention + [sample for result in new for sample in result.attention],
    )


def _with_groups(table: pd.DataFrame) -> pd.DataFrame:
    """A copy. Stored groups stay, since the stored folds rest on them."""
    if table["group"].notna().all():
        return table.copy()
    groups = probes.assign_groups(table["question"], table["subject"], table.get("fold_group", ()))
    return table.assign(group=pd.array(groups, dtype="string"))

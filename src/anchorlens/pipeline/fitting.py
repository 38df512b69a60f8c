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
from anchorlens.probes import scoring
from anchorlens.probes.ties import groups_of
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
    seen: dict[str, int] | None = None  # how many rows the given probes of each source set were fitted on


def views_per_pathway(n_sets: int) -> int:
    """How many attention views of each set and pathway go in the report."""
    return 2 if n_sets == 1 else 1


def with_planned_folds(runner: Runner, name: str, table: pd.DataFrame) -> ExampleSet | None:
    """The set with the folds that its probes will have, or None if it can have no probe."""
    examples = ExampleSet.of(name, _ready_for_probes(runner, name, table), runner)
    if examples.rows.empty:
        return None
    try:
        fold = (
            _placement(examples).fold
            if runner.given_probes
            else probes.plan_folds(examples.rows, runner.settings)
        )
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
    table = _ready_for_probes(runner, name, table)
    examples = ExampleSet.of(name, table, runner)
    if examples.rows.empty:
        reason = table["skipped"].mode()[0]
        return SetResult(table, no_probe=f"Every row was skipped, most often for: {reason}.")
    progress = runner.progress
    settings = runner.settings
    device = runner.model.device
    placement = _placement(examples) if runner.given_probes else None
    n_layers = len(placement.probes.layers) if placement else examples.n_layers
    try:
        with progress.timed("probes"), progress.bar(f"{name}: probes", n_layers, "layer") as bar:
            if placement:
                fitted = scoring.score_set(
                    examples.rows, placement, examples.read, settings, device, bar.update
                )
            else:
                fitted = probes.fit_set(examples.rows, examples.read, settings, n_layers, device, bar.update)
    except probes.NoProbe as reason:
        return SetResult(table, no_probe=str(reason))
    table.loc[usable(table).index, "fold"] = fitted.fold
    examples = replace(examples, rows=examples.rows.assign(fold=fitted.fold), probes=fitted.probes)
    anchoring = stages.knock_out(examples, fitted, n_views, kept_views)
    seen = placement.seen if placement else None
    return SetResult(
        table, scores=[fitted.scores], probes=fitted.probes.named(name), seen=seen, **anchoring._asdict()
    )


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


def _ready_for_probes(runner: Runner, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """A copy with its groups, in which the rows that every given probe has seen are skipped."""
    table = _with_groups(table)
    if runner.given_probes:
        rows = usable(table)
        is_seen = scoring.seen_by_all(runner.given_probes, name, rows)
        table.loc[rows.index[is_seen], "skipped"] = scoring.SEEN_BY_ALL
    return table


def _placement(examples: ExampleSet) -> scoring.Placement:
    given = examples.runner.given_probes
    assert given is not None
    return scoring.place(given, examples.name, examples.rows, examples.settings, examples.n_layers)


def _with_groups(table: pd.DataFrame) -> pd.DataFrame:
    """A copy. Stored groups stay, since the stored folds rest on them."""
    if table["group"].notna().all():
        return table.copy()
    groups = groups_of([table], table.get("fold_group", ()))
    return table.assign(group=pd.array(groups, dtype="string"))

"""All the tables that follow from a run's examples, effects and probe scores, and from its analyses' rows."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from anchorlens.analysis.claims import CLAIMS
from anchorlens.analysis.controls import Controls, auc_rows
from anchorlens.analysis.findings import judge, with_controls_weighed
from anchorlens.analysis.older_sources import with_older_sources_corrected
from anchorlens.core.example import kind_of
from anchorlens.core.results import Results
from anchorlens.core.settings import RESTATED
from anchorlens.pipeline.analysis import registered
from anchorlens.stats import tables
from anchorlens.stats.claims import Claim
from anchorlens.stats.curves import effect_curves
from anchorlens.stats.grid import Grid, numbers
from anchorlens.visual.terms import terms_of

_BEATS_BASELINES = "probe_beats_baselines"
_FLIP_RATES = {"flip_rate": "knockout", "random_flip_rate": "random", "restated_flip_rate": RESTATED}


class Summaries(NamedTuple):
    """A set with no probe has a row in `overview` and in no other table."""

    curves: pd.DataFrame
    controls: dict[str, pd.DataFrame]
    findings: pd.DataFrame
    overview: pd.DataFrame


def summarise(results: Results) -> Results:
    """The results, with any table that follows from the others and is lacking."""
    results = with_older_sources_corrected(results)
    for analysis in registered():
        has_rows = analysis.first_table() in results.extras
        if has_rows and not results.extras.keys() >= set(analysis.summaries):
            results = replace(results, extras=results.extras | analysis.summarise(results))
    if results.has_summaries:
        return _with_newer_baselines(_with_newer_columns(results))
    summaries = analyse(
        results.examples,
        results.effects,
        results.scores,
        extras=results.extras,
        claims=all_claims(),
        self_grouped=results.interventions,
    )
    statements = summaries.findings["statement"].map(terms_of(results)).astype(str)
    return replace(
        results, **summaries._replace(findings=summaries.findings.assign(statement=statements))._asdict()
    )


def _with_newer_columns(results: Results) -> Results:
    """Earlier releases stored the findings and the overview without these. No stored number changes."""
    if "status_with_control" not in results.findings:
        results = replace(results, findings=with_controls_weighed(results.findings, all_claims()))
    if "later_auc" not in results.overview:
        results = replace(
            results, overview=_with_quoted(results.overview, results.examples, results.findings)
        )
    if "restated_flip_rate" not in results.overview:
        results = replace(results, overview=results.overview.assign(restated_flip_rate=np.nan))
    return results


def _with_newer_baselines(results: Results) -> Results:
    """Earlier releases had fewer baselines. Their AUCs are added, and the probe is judged against them too."""
    auc = results.controls["auc"]
    up_to_date = set(auc.loc[auc["predictor"] == "question_overlap", "dataset"])
    older = [
        name
        for name in auc["dataset"].unique()
        if name not in up_to_date and not kind_of(results.examples[results.examples["dataset"] == name])
    ]
    if not older:
        return results
    claims = [claim for claim in CLAIMS if claim.name in ("probe_reads_correctness", _BEATS_BASELINES)]
    new_rows = []
    judged = []
    for name in older:
        scores = results.scores[results.scores["dataset"] == name]
        grid = Grid(name, tables.usable(results.examples, name), scores["layer"])
        controls = Controls(grid, scores, {}, {})
        stored = set(auc.loc[auc["dataset"] == name, "predictor"])
        added = {
            predictor: value for predictor, value in controls.auc_overall.items() if predictor not in stored
        }
        new_rows += [{"dataset": name} | rows for rows in auc_rows(added, None)]
        judged += [finding for finding in judge(controls, claims) if finding["claim"] == _BEATS_BASELINES]
    auc = pd.concat([auc, tables.build(new_rows, tables.CONTROL_COLUMNS["auc"])])
    auc = auc.iloc[pd.factorize(auc["dataset"])[0].argsort(kind="stable")].reset_index(drop=True)
    findings = results.findings.copy()
    is_outdated = findings["dataset"].isin(older) & (findings["claim"] == _BEATS_BASELINES)
    renewed = tables.build(judged, tables.FINDING_COLUMNS).set_axis(findings.index[is_outdated])
    findings.loc[is_outdated, list(renewed)] = renewed
    return replace(
        results,
        controls=results.controls | {"auc": auc},
        findings=with_controls_weighed(findings, all_claims()),
    )


def _with_quoted(overview: pd.DataFrame, examples: pd.DataFrame, findings: pd.DataFrame) -> pd.DataFrame:
    """Adds what the summary quotes: the right answers among all rows, and the AUC that the findings judge."""
    right = examples["correct"].astype("boolean").groupby(examples["dataset"]).sum()
    overview = overview.assign(right=right.reindex(overview["dataset"]).to_numpy("int64"))
    overview["accuracy_of_all"] = 100 * overview["right"] / overview["rows"]
    judged = findings[findings["claim"] == "probe_reads_correctness"].set_index("dataset")
    for column, points in (("later_auc", "effect"), ("later_auc_low", "low"), ("later_auc_high", "high")):
        overview[column] = 0.5 + judged[points].reindex(overview["dataset"]).to_numpy(float) / 100
    return overview


def all_claims() -> list[Claim[Controls]]:
    claims = list(CLAIMS)
    for analysis in registered():
        claims.extend(analysis.claims)
    return claims


def analyse(
    examples: pd.DataFrame,
    effects: pd.DataFrame,
    scores: pd.DataFrame,
    *,
    extras: Mapping[str, pd.DataFrame] | None = None,
    claims: Sequence[Claim[Controls]] = CLAIMS,
    self_grouped: Collection[str] = (),
) -> Summaries:
    """Curves, controls, findings and an overview for each data set, in order of first appearance.

    Curves are grouped by the knockout's flips. Those of "random" and of `self_grouped` are also grouped by their own.
    """
    curves: list[dict[str, Any]] = []
    findings: list[dict[str, Any]] = []
    control_rows: dict[str, list[dict[str, Any]]] = {name: [] for name in tables.CONTROL_COLUMNS}
    overviews = []
    for dataset in examples["dataset"].unique():
        rows = examples[examples["dataset"] == dataset]
        used = tables.usable(rows)
        overview = _describe(dataset, rows, used)
        overviews.append(overview)
        set_effects = _rows_of(effects, dataset)
        if set_effects is None:
            continue
        grid = Grid(dataset, used, set_effects["layer"])
        by_condition = grid.by_condition(set_effects)
        for condition in by_condition:
            groupings = ["knockout", condition] if condition in ("random", *self_grouped) else ["knockout"]
            curves.extend(effect_curves(grid, by_condition, condition, groupings))
        if "random" in by_condition and not used["random_positions"].map(len).any():  # a passage's control
            overview["random_short"] = _percent(
                np.isnan(by_condition["random"]["flipped"][:, 0]).astype(float)
            )
        for column, condition in _FLIP_RATES.items():
            if condition in by_condition:
                overview[column] = _percent(by_condition[condition]["flipped"][:, grid.later])
        set_scores = _rows_of(scores, dataset)
        if set_scores is None:
            continue
        set_extras = {name: _rows_of(table, dataset) for name, table in (extras or {}).items()}
        present_extras = {name: table for name, table in set_extras.items() if table is not None}
        controls = Controls(grid, set_scores, by_condition, present_extras)
        overview["probe_auc"] = controls.auc_overall["probe_best_layer"].value[0]
        for name, blocks in controls.tables().items():
            control_rows[name].extend(blocks)
        findings.extend(judge(controls, claims))
    findings_table = with_controls_weighed(tables.build(findings, tables.FINDING_COLUMNS), claims)
    overview_table = _with_quoted(tables.build(overviews, tables.OVERVIEW_COLUMNS), examples, findings_table)
    overview_table["restated_flip_rate"] = [
        overview.get("restated_flip_rate", np.nan) for overview in overviews
    ]
    return Summaries(
        curves=tables.build(curves, tables.CURVE_COLUMNS),
        controls={
            name: tables.build(rows, tables.CONTROL_COLUMNS[name]) for name, rows in control_rows.items()
        },
        findings=findings_table,
        overview=overview_table,
    )


def _rows_of(table: pd.DataFrame, dataset: str) -> pd.DataFrame | None:
    if "dataset" not in table:
        return None
    rows = table[table["dataset"] == dataset]
    return None if rows.empty else rows


def _percent(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return 100 * float(known.mean()) if known.size else np.nan


def _most_common(answers: pd.Series) -> tuple[str | None, int]:
    """The commonest answer in any letter case, in its commonest spelling. Ties go by the alphabet."""
    texts = sorted(answer.strip() for answer in answers)
    if not texts:
        return None, 0
    [(folded, count)] = Counter(text.casefold() for text in texts).most_common(1)
    [(spelling, _)] = Counter(text for text in texts if text.casefold() == folded).most_common(1)
    return spelling, count


def _lengths(positions: pd.Series) -> np.ndarray:
    return np.array([len(span) for span in positions], dtype=float)


def _describe(dataset: str, rows: pd.DataFrame, used: pd.DataFrame) -> dict[str, Any]:
    n_question = _lengths(used["question_positions"])
    n_blocked = _lengths(used["blocked_positions"])
    n_random = _lengths(used["random_positions"])
    top_answer, top_count = _most_common(used["answer"].dropna())
    return {
        "dataset": dataset,
        "rows": len(rows),
        "used": len(used),
        "skipped": len(rows) - len(used),
        "truncated": int(rows["truncated"].sum()),
        "retokenized": int(rows["retokenized"].sum()),
        "accuracy": _percent(numbers(used, "correct")),
        "blocked_share": _percent(n_question / numbers(used, "question_length").clip(min=1)),
        "random_short": _percent((n_random < n_blocked).astype(float)),
        "top_answer": top_answer,
        "top_answer_share": 100 * top_count / len(used) if len(used) else np.nan,
        "probe_auc": np.nan,
        "flip_rate": np.nan,
        "random_flip_rate": np.nan,
    }

"""Judging the claims, and the measures that several share. Every effect is a mean over the later half of the layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.analysis.controls import Controls
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.estimates import Estimate
from anchorlens.stats.grid import same_size

SAME_VERDICT = "among examples with the same first verdict"
UNDERCUT = "only without control"


def judge(controls: Controls, claims: Sequence[Claim[Controls]]) -> Iterator[dict[str, Any]]:
    """One row for each claim that the set's tables can address."""
    statuses: dict[str, str] = {}
    for claim in claims:
        effect = claim.measure(controls)
        if effect is None:
            continue
        status = effect.status
        # A claim holds only if its premise does: beating a rival that happens to score below chance is no evidence.
        if claim.premise and status == "supported":
            status = statuses[claim.premise]
        statuses[claim.name] = status
        statement = claim.statement
        if effect.remark:
            statement = f"{statement.removesuffix('.')} ({effect.remark})."
        value, low, high, n = effect.interval
        if status == "too few examples":
            value = low = high = np.full_like(value, np.nan, dtype=float)
        yield {
            "dataset": controls.grid.dataset,
            "claim": claim.name,
            "statement": statement,
            "status": status,
            "effect": value,
            "low": low,
            "high": high,
            "unit": claim.unit,
            "n": n,
        }


def with_controls_weighed(findings: pd.DataFrame, claims: Sequence[Claim[Controls]]) -> pd.DataFrame:
    """Adds `status_with_control`, which marks a supported claim whose controlled form is not supported."""
    control_of = {claim.name: claim.control_of for claim in claims}
    rows = list(findings[["dataset", "claim", "status"]].itertuples(index=False))
    undercut = {(name, control_of.get(claim)) for name, claim, status in rows if status != "supported"}
    weighed = [
        UNDERCUT if status == "supported" and (name, claim) in undercut else status
        for name, claim, status in rows
    ]
    return findings.assign(status_with_control=pd.Series(weighed, index=findings.index, dtype=str))


def later_points(controls: Controls, by_layer: Estimate, *, origin: float = 0) -> Effect:
    """The mean, in points, over the later layers that have an estimate, if at least half of them do."""
    later = np.arange(len(by_layer.value))[controls.grid.later]
    known = later[~np.isnan(by_layer.value[later])]
    if 2 * len(known) < len(later):
        known = np.array([], dtype=int)
    mean = by_layer.average(known)
    return Effect(mean.interval().scaled(100, origin=origin), float(mean.groups[0]))


def q_less_a(
    controls: Controls, values: np.ndarray | None, *, same_verdict: bool = True, rate: bool = False
) -> Effect | None:
    """The mean of `values`, given by example or by example and layer, for Q-anchored less A-anchored."""
    if values is None:
        return None
    later = controls.grid.later
    effect, groups = controls.grid.bootstrap.contrast(
        values if values.ndim == 1 else values[:, later],
        controls.q[:, later],
        strata=controls.verdict[:, later] if same_verdict else None,
        proportion=rate,
    )
    return Effect(effect.scaled(100 if rate else 1), groups)


def more_flips(
    controls: Controls, condition: str, control: str, fair: np.ndarray | None = None
) -> Effect | None:
    """The paired difference between two conditions' flip rates, where the random tokens are not too few."""
    grid = controls.grid
    if condition not in controls.effects:
        return None
    is_fair = same_size(grid.examples) if fair is None else fair

    def flip_rates(name: str) -> np.ndarray:
        if name not in controls.effects:
            return np.full(len(is_fair), np.nan)
        by_example = controls.effects[name]["flipped"][:, grid.later].mean(axis=1)
        return np.where(is_fair, by_example, np.nan)

    gain = grid.bootstrap.rate_difference(flip_rates(condition), flip_rates(control))
    remark = (
        ""
        if is_fair.all()
        else f"the spans have the same size in {is_fair.sum():,} of {len(is_fair):,} examples"
    )
    return Effect(gain.interval().scaled(100), float(gain.groups[0]), remark)

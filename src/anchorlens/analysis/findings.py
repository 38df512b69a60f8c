"""Judging the claims, and the measures that several share. Every effect is a mean over the later half of the layers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anchorlens.analysis.controls import Controls
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.estimates import Estimate
from anchorlens.stats.grid import same_size

SAME_VERDICT = "among examples with the same first verdict"


def judge(controls: Controls, claims: Sequence[Claim[Controls]]) -> Iterator[dict[str, Any]]:
    """One row for each claim that the set's tables can address."""
    status: dict[str, str] = {}
    for name, statement, unit, measure, premise, _ in claims:
        if (effect := measure(controls)) is None:
            continue
        # Beating a rival that happens to score below chance is no evidence.
        status[name] = status[premise] if premise and effect.status == "supported" else effect.status
        shown = np.nan if status[name] == "too few examples" else 1
        value, low, high, n = effect.interval
        worded = f"{statement.removesuffix('.')} ({effect.remark})." if effect.remark else statement
        row = {"dataset": controls.grid.dataset, "claim": name, "statement": worded, "status": status[name]}
        yield row | {"effect": shown * value, "low": shown * low, "high": shown * high, "unit": unit, "n": n}


def later_points(controls: Controls, by_layer: Estimate, *, origin: float = 0) -> Effect:
    """The mean, in points, over the later layers that have an estimate, if at least half of them do."""
    later = np.arange(len(by_layer.value))[controls.grid.later]
    known = later[~np.isnan(by_layer.value[later])]
    mean = by_layer.average(known if 2 * len(known) >= len(later) else known[:0])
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


def more_flips(controls: Controls, condition: str, control: str) -> Effect | None:
    """The paired difference between two conditions' flip rates, where the random tokens are not too few."""
    grid = controls.grid
    if condition not in controls.effects:
        return None
    fair, absent = same_size(grid.examples), {"flipped": np.full_like(controls.p, np.nan)}
    flips = (
        controls.effects.get(name, absent)["flipped"][:, grid.later].mean(axis=1)
        for name in (condition, control)
    )
    gain = grid.bootstrap.rate_difference(*(np.where(fair, own, np.nan) for own in flips))
    remark = "" if fair.all() else f"the spans have the same size in {fair.sum():,} of {len(fair):,} examples"
    return Effect(gain.interval().scaled(100), float(gain.groups[0]), remark)

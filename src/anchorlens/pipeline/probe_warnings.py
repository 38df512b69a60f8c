"""The warnings that go with every figure and sentence that rests on a probe. They hold users' text, unescaped."""

from collections.abc import Collection

import pandas as pd

from anchorlens.core.remembering import remembered
from anchorlens.core.results import Results
from anchorlens.stats.layers import later_half

CLEAR_AUC = 0.6  # with thousands of examples, even 0.55 has an interval above chance
# This many times an interval's reach allows for folds that train on each other, and for looking at every layer.
_REACHES_BELOW = 2.5


@remembered
def about_probes(results: Results) -> dict[str, str]:
    """A sentence for each set whose probe is in doubt."""
    return weak_probes(results) | below_chance(results)


def probe_notes(results: Results, datasets: Collection[str] | None = None) -> list[str]:
    """Those sentences for the given sets, by default all."""
    return [text for name, text in about_probes(results).items() if datasets is None or name in datasets]


def weak_probes(results: Results) -> dict[str, str]:
    """The sets whose probe, over the later layers, is weak, or not clearly better than chance."""
    if results.findings.empty:
        return {}
    judged = results.findings[results.findings["claim"] == "probe_reads_correctness"]
    aucs = _probe_aucs(results)
    warnings = {}
    for name, status in zip(judged["dataset"], judged["status"], strict=True):
        by_layer = aucs.loc[aucs["dataset"] == name, "auc"]
        auc = by_layer.iloc[later_half(len(by_layer))].mean()
        if pd.isna(auc) or status == "too few examples":
            warnings[name] = (
                f"{name}: too few right or wrong answers to check the probe on these examples alone."
            )
        elif status != "supported":
            warnings[name] = (
                f"{name}: the probe's held-out AUC, {auc:.2f} in the later layers, is not clearly above chance. "
                "Its curves may show only noise."
            )
        elif auc < CLEAR_AUC:
            warnings[name] = (
                f"{name}: the probe's held-out AUC, {auc:.2f} in the later layers, is above chance but weak. "
                "Its curves may show mostly noise."
            )
    return warnings


def below_chance(results: Results) -> dict[str, str]:
    """The sets whose probe is reliably wrong at some layer, which noise cannot do."""
    aucs = _probe_aucs(results)
    is_below = aucs["auc"] + _REACHES_BELOW * (aucs["auc_high"] - aucs["auc"]) < 0.5
    cause = (
        "The usual cause is paired rows with opposite labels in different folds: the probe learns one, and so gets "
        "the other wrong. Give such rows the same fold_group."
    )
    if results.has_given_probes:
        cause = "On these data the given probe points towards wrong answers."
    warnings = {}
    for name, rows in aucs[is_below].groupby("dataset", sort=False):
        worst = rows.loc[rows["auc"].idxmin()]
        warnings[str(name)] = (
            f"{name}: the probe's held-out AUC is clearly below chance, down to {worst['auc']:.2f} at layer "
            f"{worst['layer']}. {cause}"
        )
    return warnings


def _probe_aucs(results: Results) -> pd.DataFrame:
    aucs = results.controls["auc"]
    return aucs[aucs["predictor"] == "probe"]

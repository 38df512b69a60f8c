"""The paper's claims, each judged by a rule that is fixed in advance.

Every effect is a mean over the later half of the layers, and is signed so that the claim predicts a
positive value. A claim is supported when its whole 95% interval is above 0.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.estimates import Estimate, Interval, ratio

MIN_GROUPS_TO_JUDGE = 10
UNIFORM_BIMODALITY = 5 / 9  # Sarle's coefficient of a flat distribution; two clear modes give more
SAME_VERDICT = "among examples with the same first verdict"

# claim: (statement, unit)
CLAIMS = {
    "probe_reads_correctness": ("The probe tells right answers from wrong ones.", "AUC points above 50"),
    "probe_within_relation": ("The probe tells right from wrong within one relation.", "AUC points above 50"),
    "probe_beats_baselines": ("The probe beats every free baseline{closest}.", "AUC points"),
    "knockout_beats_random": ("Question knockout flips more verdicts than random knockout.", "points"),
    "q_more_accurate": ("Q-anchored answers are more often right than A-anchored ones.", "points"),
    "q_more_accurate_same_verdict": (f"Q-anchored answers are more often right {SAME_VERDICT}.", "points"),
    "q_more_popular": ("Q-anchored questions are about more popular subjects.", "log10 popularity"),
    "q_more_popular_same_verdict": (
        f"Q-anchored subjects are more popular {SAME_VERDICT}.",
        "log10 popularity",
    ),
    "self_awareness": ("A probe predicts the pathway from the clean state.", "AUC points above 50"),
    "self_awareness_beyond_score": (
        "The pathway probe predicts the pathway better than the plain probe's score does.",
        "AUC points",
    ),
    "token_patch": (f"Token patching flips Q-anchored verdicts more often, {SAME_VERDICT}.", "points"),
    "token_patch_beats_random": (
        "Patching the exact question tokens flips more verdicts than patching other tokens.",
        "points",
    ),
    "answer_only": (
        f"Dropping the question moves A-anchored verdicts less, {SAME_VERDICT}.",
        "points of |ΔP|",
    ),
    "saliency_bimodal": ("Saliency from the question to the answer is bimodal.", "bimodality above 5/9"),
    "saliency": (f"Q-anchored examples have higher saliency, {SAME_VERDICT}.", "log10 saliency"),
    "idk": (f'Q-anchored questions get "I don\'t know" less often, {SAME_VERDICT}.', "points"),
}

Evidence = tuple[Interval, float]  # an effect, and the effective number of groups on its smaller side
Effects = Mapping[str, Mapping[str, np.ndarray]]


def judge(controls: Controls, effects: Effects, saliency: np.ndarray | None) -> Iterator[dict[str, Any]]:
    """One row for each claim that the set's tables can address, in the order of `CLAIMS`."""
    closest, over_baselines = _closest_baseline(controls)
    evidence = {
        "probe_beats_baselines": over_baselines,
        **dict(_probe_evidence(controls)),
        **dict(_knowledge_evidence(controls)),
        **dict(_intervention_evidence(controls, effects)),
        **dict(_saliency_evidence(controls, saliency)),
    }
    status = {claim: _status(*found) for claim, found in evidence.items()}
    # Beating a rival that happens to score below chance is no evidence.
    for claim, premise in (
        ("probe_beats_baselines", "probe_reads_correctness"),
        ("self_awareness_beyond_score", "self_awareness"),
    ):
        if status[claim] == "supported":
            status[claim] = status[premise]
    for claim in (claim for claim in CLAIMS if claim in evidence):
        statement, unit = CLAIMS[claim]
        (value, low, high, n), _ = evidence[claim]
        shown = np.nan if status[claim] == "too few examples" else 1
        yield {
            "dataset": controls.grid.dataset,
            "claim": claim,
            "statement": statement.format(
                closest=f" (the closest is {closest.replace('_', ' ')})" if closest else ""
            ),
            "status": status[claim],
            "effect": shown * value,
            "low": shown * low,
            "high": shown * high,
            "unit": unit,
            "n": n,
        }


def _status(effect: Interval, groups: float) -> str:
    if groups < MIN_GROUPS_TO_JUDGE - 1e-9 or np.isnan(effect.low[0]):
        return "too few examples"
    return "supported" if effect.low[0] > 0 else "not supported"


def _points(estimate: Estimate, *, origin: float = 0) -> Evidence:
    return estimate.interval().scaled(100, origin=origin), float(estimate.groups[0])


def _later_mean(controls: Controls, by_layer: Estimate) -> Estimate:
    """The mean over the later layers that have an estimate, if at least half of them do."""
    later = np.arange(len(by_layer.value))[controls.grid.later]
    known = later[~np.isnan(by_layer.value[later])]
    return by_layer.average(known if 2 * len(known) >= len(later) else known[:0])


def _probe_evidence(controls: Controls) -> Iterator[tuple[str, Evidence]]:
    pathway_probe, probe_score = (controls.self_awareness[name] for name in ("pathway_probe", "probe_score"))
    for claim, auc in (
        ("probe_reads_correctness", controls.auc_by_layer["probe"]),
        ("probe_within_relation", controls.auc_by_layer.get("probe_within_relation")),
        ("self_awareness", pathway_probe),
    ):
        if auc is not None:
            yield claim, _points(_later_mean(controls, auc).against_chance(), origin=0.5)
    yield "self_awareness_beyond_score", _points(_later_mean(controls, pathway_probe - probe_score))


def _closest_baseline(controls: Controls) -> tuple[str, Evidence]:
    """The gain with the lowest lower bound: it is above 0 only if all of them are."""
    grid, gains = controls.grid, {}
    for name, scores in controls.baselines.items():
        if np.isnan(scores).any():
            gain = grid.bootstrap.auc_gain(grid.correct, controls.p, scores)
        else:
            gain = controls.auc_by_layer["probe"] - controls.auc_overall[name]
        gains[name] = _points(_later_mean(controls, gain))
    judged = [name for name, gain in gains.items() if _status(*gain) != "too few examples"]
    if not judged:
        return "", gains["length"]
    closest = min(judged, key=lambda name: gains[name][0].low[0])
    return closest, gains[closest]


def _q_less_a(controls: Controls, values: np.ndarray, *, same_verdict: bool, rate: bool = False) -> Evidence:
    later = controls.grid.later
    effect, groups = controls.grid.bootstrap.contrast(
        values if values.ndim == 1 else values[:, later],
        controls.q[:, later],
        strata=controls.verdict[:, later] if same_verdict else None,
        proportion=rate,
    )
    return effect.scaled(100 if rate else 1), groups


def _knowledge_evidence(controls: Controls) -> Iterator[tuple[str, Evidence]]:
    for claim, measure in (("q_more_accurate", "accuracy"), ("q_more_popular", "log10_popularity")):
        if measure in controls.measures:
            values, rate = controls.measures[measure], measure == "accuracy"
            yield claim, _q_less_a(controls, values, same_verdict=False, rate=rate)
            yield f"{claim}_same_verdict", _q_less_a(controls, values, same_verdict=True, rate=rate)
    if "idk_rate" in controls.measures:
        yield "idk", _q_less_a(controls, 1 - controls.measures["idk_rate"], same_verdict=True, rate=True)


def _intervention_evidence(controls: Controls, effects: Effects) -> Iterator[tuple[str, Evidence]]:
    grid = controls.grid
    flips = {name: effect["flipped"][:, grid.later].mean(axis=1) for name, effect in effects.items()}
    absent = np.full(len(grid.ids), np.nan)
    for claim, real, control in (
        ("knockout_beats_random", "knockout", "random"),
        ("token_patch_beats_random", "token_patch", "token_patch_random"),
    ):
        if real in flips:
            yield claim, _points(grid.bootstrap.rate_difference(flips[real], flips.get(control, absent)))
    if "token_patch" in effects:
        yield (
            "token_patch",
            _q_less_a(controls, effects["token_patch"]["flipped"], same_verdict=True, rate=True),
        )
    if "answer_only" in effects:
        yield "answer_only", _q_less_a(controls, np.abs(effects["answer_only"]["delta_p"]), same_verdict=True)


def _saliency_evidence(controls: Controls, saliency: np.ndarray | None) -> Iterator[tuple[str, Evidence]]:
    if saliency is None:
        return
    # Saliency spans orders of magnitude, so a few examples would decide a plain mean. A 0 has no logarithm.
    log = np.log10(np.where(saliency > 0, saliency, np.nan))
    yield "saliency", _q_less_a(controls, log, same_verdict=True)

    centred = log - controls.grid.bootstrap.mean(log).value
    moments = [controls.grid.bootstrap.mean(centred**power) for power in (1, 2, 3, 4)]
    value = _bimodality(*(moment.value for moment in moments))
    replicates = _bimodality(*(moment.replicates for moment in moments))
    # Saliency is asked for one layer at a time, so most layers have none.
    later = np.arange(len(value))[controls.grid.later]
    measured = later[~np.isnan(value[later])]
    estimate = Estimate(value, replicates, moments[0].n, moments[0].groups).average(measured)
    yield (
        "saliency_bimodal",
        (estimate.interval().scaled(1, origin=UNIFORM_BIMODALITY), float(estimate.groups[0])),
    )


def _bimodality(m1: np.ndarray, m2: np.ndarray, m3: np.ndarray, m4: np.ndarray) -> np.ndarray:
    """Sarle's coefficient, (skewness² + 1) / kurtosis, from the first four raw moments."""
    second = m2 - m1**2
    third = m3 - 3 * m1 * m2 + 2 * m1**3
    fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
    return ratio(third**2 + second**3, second * fourth)

"""The claims that every run judges: those of Luo et al. (arXiv:2601.07422), and their controlled forms."""

import numpy as np

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, later_points, more_flips, q_less_a
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.estimates import Estimate


def _above_chance(controls: Controls, auc: Estimate | None) -> Effect | None:
    return None if auc is None else later_points(controls, auc.against_chance(), origin=0.5)


def _over_closest_baseline(controls: Controls) -> Effect:
    """The gain with the lowest lower bound: it is above 0 only if all of them are."""
    grid = controls.grid
    gains = {}
    for name, scores in controls.baselines.items():
        if np.isnan(scores).any():
            gain = grid.bootstrap.auc_gain(grid.correct, controls.p, scores)
        else:
            gain = controls.auc_by_layer["probe"] - controls.auc_overall[name]
        remark = f"the closest is {name.replace('_', ' ')}"
        gains[name] = later_points(controls, gain)._replace(remark=remark)
    judged = [gain for gain in gains.values() if gain.status != "too few examples"]
    if not judged:
        return gains["length"]._replace(remark="")
    return min(judged, key=lambda gain: gain.interval.low[0])


def _over_random(controls: Controls) -> Effect | None:
    if not controls.blocks_context:
        return more_flips(controls, "knockout", "random")
    if "random" not in controls.effects:
        return None
    # A hidden copy of the passage has its size, wherever it fitted the model's context.
    return more_flips(controls, "knockout", "random", ~np.isnan(controls.effects["random"]["flipped"][:, 0]))


CLAIMS: list[Claim[Controls]] = [
    Claim(
        "probe_reads_correctness",
        "The probe tells right answers from wrong ones.",
        "AUC points above 50",
        lambda run: _above_chance(run, run.auc_by_layer["probe"]),
    ),
    Claim(
        "probe_within_relation",
        "The probe tells right from wrong within one relation.",
        "AUC points above 50",
        lambda run: _above_chance(run, run.auc_by_layer.get("probe_within_relation")),
        control_of="probe_reads_correctness",
    ),
    Claim(
        "probe_beats_baselines",
        "The probe beats every free baseline.",
        "AUC points",
        _over_closest_baseline,
        premise="probe_reads_correctness",
    ),
    Claim(
        "knockout_beats_random",
        "Question knockout flips more verdicts than random knockout.",
        "points",
        _over_random,
    ),
    Claim(
        "q_more_accurate",
        "Q-anchored answers are more often right than A-anchored ones.",
        "points",
        lambda run: q_less_a(run, run.measures["accuracy"], same_verdict=False, rate=True),
    ),
    Claim(
        "q_more_accurate_same_verdict",
        f"Q-anchored answers are more often right {SAME_VERDICT}.",
        "points",
        lambda run: q_less_a(run, run.measures["accuracy"], rate=True),
        control_of="q_more_accurate",
    ),
    Claim(
        "q_more_popular",
        "Q-anchored questions are about more popular subjects.",
        "log10 popularity",
        lambda run: q_less_a(run, run.measures.get("log10_popularity"), same_verdict=False),
    ),
    Claim(
        "q_more_popular_same_verdict",
        f"Q-anchored subjects are more popular {SAME_VERDICT}.",
        "log10 popularity",
        lambda run: q_less_a(run, run.measures.get("log10_popularity")),
        control_of="q_more_popular",
    ),
    Claim(
        "self_awareness",
        "A probe predicts the pathway from the clean state.",
        "AUC points above 50",
        lambda run: _above_chance(run, run.self_awareness["pathway_probe"]),
    ),
    Claim(
        "self_awareness_beyond_score",
        "The pathway probe predicts the pathway better than the plain probe's score does.",
        "AUC points",
        lambda run: later_points(
            run, run.self_awareness["pathway_probe"] - run.self_awareness["probe_score"]
        ),
        premise="self_awareness",
        control_of="self_awareness",
    ),
]

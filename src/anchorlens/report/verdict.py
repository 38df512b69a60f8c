"""The fixed rules of docs/controls.md that judge each set. They read the tables, and estimate nothing anew."""

from enum import Enum, auto

import pandas as pd

from anchorlens.analysis.context_sources import sources_of
from anchorlens.core.results import Results
from anchorlens.pipeline.probe_warnings import CLEAR_AUC, below_chance
from anchorlens.report.quoting import BySet, Measured

CHANCE = 0.5
CLEAR_SHARE = 0.1  # planted sets put up to this much on a source that is absent
# The claims that test the split into Q- and A-anchored. Their uncontrolled forms could pass merely because knockout
# flips one first verdict more often than the other.
BEATS_RANDOM = "knockout_beats_random"
MORE_ACCURATE = "q_more_accurate_same_verdict"
WITHIN_RELATION = "probe_within_relation"


class ProbeVerdict(Enum):
    WORKS = auto()
    WEAK = auto()
    UNCLEAR = auto()
    INVERTED = auto()
    UNTESTED = auto()
    ABSENT = auto()


class PathwaysVerdict(Enum):
    HOLDS = auto()
    IN_PART = auto()
    NEEDS_QUESTION = auto()
    ANSWER_ALONE = auto()
    NO_GOOD_PROBE = auto()
    BELOW_CHANCE = auto()
    NOT_MEASURED = auto()
    BEFORE_ANSWER = auto()
    RESTATED = auto()
    UNCERTAIN = auto()


def by_set(table: pd.DataFrame, value: str, low: str, high: str) -> BySet:
    """From a table with one row for each set. A set with no estimate is left out."""
    rows = table[["dataset", value, low, high]].dropna().itertuples(index=False)
    return {name: Measured(*numbers) for name, *numbers in rows}


def later_aucs(results: Results) -> BySet:
    return by_set(results.overview, "later_auc", "later_auc_low", "later_auc_high")


def effects(results: Results, claim: str) -> BySet:
    return by_set(results.findings[results.findings["claim"] == claim], "effect", "low", "high")


def aucs_within_relations(results: Results) -> BySet:
    in_points = effects(results, WITHIN_RELATION)
    return {name: Measured(*(CHANCE + part / 100 for part in effect)) for name, effect in in_points.items()}


def statuses(results: Results, claim: str) -> dict[str, str]:
    rows = results.findings[results.findings["claim"] == claim]
    return dict(zip(rows["dataset"], rows["status"], strict=True))


def shares(results: Results, source: str) -> BySet:
    """In a run that hides the passage, that stands in for the source "question"."""
    sources = sources_of(results)
    means = sources.later_shares(results)
    return by_set(means[means["source"] == source.replace("question", sources.part)], "share", "low", "high")


def shares_needing_question(results: Results) -> BySet:
    """The question's share plus the match's: all that is not the answer's."""
    answers = shares(results, "answer")
    return {name: Measured(1 - share.value, 1 - share.high, 1 - share.low) for name, share in answers.items()}


def sets_with_sources(results: Results) -> set[str]:
    return set(sources_of(results).later_shares(results)["dataset"])


def judge_probes(results: Results) -> dict[str, ProbeVerdict]:
    aucs = later_aucs(results)
    status_of = statuses(results, "probe_reads_correctness")
    probed = results.probed()

    def judge(name: str) -> ProbeVerdict:
        if name not in probed:
            return ProbeVerdict.ABSENT
        if name not in aucs:
            return ProbeVerdict.UNTESTED
        if aucs[name].high < CHANCE:
            return ProbeVerdict.INVERTED
        if status_of[name] != "supported":
            return ProbeVerdict.UNCLEAR
        return ProbeVerdict.WEAK if aucs[name].value < CLEAR_AUC else ProbeVerdict.WORKS

    return {name: judge(name) for name in results.record["datasets"]}


def judge_pathways(results: Results) -> dict[str, PathwaysVerdict]:
    probes = judge_probes(results)
    dipping = below_chance(results)
    measured = sets_with_sources(results)
    confounded = sources_of(results).confounded(results)
    answers = shares(results, "answer")
    needing_question = shares_needing_question(results)
    controls = [statuses(results, claim) for claim in (BEATS_RANDOM, MORE_ACCURATE)]

    def judge(name: str) -> PathwaysVerdict:
        if probes[name] != ProbeVerdict.WORKS:
            return PathwaysVerdict.NO_GOOD_PROBE
        if name in dipping:
            return PathwaysVerdict.BELOW_CHANCE
        if name not in measured:
            return PathwaysVerdict.NOT_MEASURED
        if name in confounded:
            if results.record["settings"]["position"] == "before_answer":
                return PathwaysVerdict.BEFORE_ANSWER
            return PathwaysVerdict.RESTATED
        if name not in answers:
            return PathwaysVerdict.UNCERTAIN
        answer_is_clear = answers[name].low > CLEAR_SHARE
        question_is_clear = needing_question[name].low > CLEAR_SHARE
        if not answer_is_clear and not question_is_clear:
            return PathwaysVerdict.UNCERTAIN
        if not answer_is_clear:
            return PathwaysVerdict.NEEDS_QUESTION
        if not question_is_clear:
            return PathwaysVerdict.ANSWER_ALONE
        # An older run that blocks the context has no random control.
        passes = all(status_of[name] == "supported" for status_of in controls if name in status_of)
        return PathwaysVerdict.HOLDS if passes else PathwaysVerdict.IN_PART

    return {name: judge(name) for name in probes}

"""A run in three or four sentences, by the fixed rules of docs/controls.md. They hold users' text, unescaped."""

from collections import defaultdict
from collections.abc import Collection, Iterable

import pandas as pd

from anchorlens.analysis.sources import LATER, SOURCES, about_answer_shares
from anchorlens.core.remembering import remembered
from anchorlens.core.results import Results
from anchorlens.pipeline.probe_warnings import about_probes, below_chance
from anchorlens.stats.layers import later_half

CLEAR_SHARE = 0.1  # planted sets put up to this much on a source that is absent
_MOST_NAMED = 4
# The claims that test the split into Q- and A-anchored. Their uncontrolled forms could pass merely because knockout
# flips one first verdict more often than the other.
_CONTROLS_OF_SPLIT = ("knockout_beats_random", "q_more_accurate_same_verdict")


def in_words(results: Results) -> str:
    if not results.probed():
        return f"{evidence(results)[0]} So “two pathways” cannot be judged on this run."
    return " ".join([*evidence(results), _Sentences(results).conclusion()])


@remembered
def evidence(results: Results) -> list[str]:
    """The sentences that lead to the conclusion."""
    if not results.probed():
        rows, used = results.overview[["rows", "used"]].sum()
        return [
            f"Of {rows:,} rows, {used:,} have an answer that can be used. No data set has enough right and wrong "
            "answers for a probe."
        ]
    sentences = _Sentences(results)
    return [sentences.probe(), sentences.sources(), sentences.flips()]


def conclusions(results: Results) -> list[dict[str, str]]:
    """Each verdict on "two pathways", with its reason and its sets."""
    return [
        {"verdict": verdict, "reason": reason, "sets": _listed(names)}
        for (verdict, reason), names in _Sentences(results).sets_by_verdict().items()
    ]


class _Sentences:
    """What can be said of a run's probe, sources and flips, and the conclusion from those."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.sets = list(results.record["datasets"])
        self.doubtful = about_probes(results)  # sets whose probe is not reliable
        self.mixed = about_answer_shares(results)  # sets whose answer share is not apart from the match
        self.means = results.extras.get(LATER, pd.DataFrame(columns=["dataset", "source", "share"]))

    def probe(self) -> str:
        working = [name for name in self.results.probed() if name not in self.doubtful]
        aucs = self.results.overview.set_index("dataset")["probe_auc"]
        quoted_sets = working or self.results.probed()
        auc = f"(held-out AUC {_range(aucs[quoted_sets], '.2f')})"
        leak = ""
        if below := below_chance(self.results):
            leak = f"; at some layers it is below chance{self._on(below)}, as when paired rows fall in different folds"
        if not working:
            return f"The probe does not reliably tell right answers from wrong ones {auc}{leak}."
        better = [name for name in self._supported("probe_beats_baselines") if name in working]
        if better:
            baselines = f"and beats every free baseline{self._on(better)}"
        else:
            baselines = "but not clearly better than a free baseline does"
        return f"The probe tells right answers from wrong ones{self._on(working)} {auc}, {baselines}{leak}."

    def sources(self) -> str:
        if self.means.empty:
            return "Where its signal comes from is not measured yet: study.sources() or “anchorlens sources” adds that."
        known = self.means.dropna(subset="share")
        if known.empty:
            return "Within relations, the later layers show no signal that is clear enough to divide among sources."
        measured = known["dataset"].unique().tolist()
        where = self._on(measured) if len(measured) < len(self.sets) else ""
        answer, question, match = (
            _range(100 * known.loc[known["source"] == source, "share"], ".0f") for source in SOURCES
        )
        return (
            f"By our measure, which is not the paper's, {answer}% of its signal in the later layers comes from the "
            f"answer alone, {question}% from the question alone and {match}% from their match{where}."
        )

    def flips(self) -> str:
        curves = self.results.curves.query("condition == 'knockout' and grouped_by == 'knockout'")
        first_later_layer = later_half(self.results.record["model"]["n_layers"]).start
        later = curves[curves["layer"] >= first_later_layer]
        count = later.groupby(["verdict", "pathway"])["n"].sum()
        flipped = count.get(("all", "Q"), 0)
        if not flipped:
            return "Knockout flips no verdict in those layers, so no example is Q-anchored."
        better = self._supported("q_more_accurate_same_verdict")
        comparison = f"more often right{self._on(better)}" if better else "not clearly more often right"
        return (
            f"Knockout flips {100 * flipped / count['all', 'all']:.0f}% of the later layers' verdicts, and "
            f"{100 * count.get(('right', 'Q'), 0) / flipped:.0f}% of these Q-anchored cases are ones that the probe "
            f"had called right; among examples with the same first verdict, Q-anchored answers are {comparison}."
        )

    def sets_by_verdict(self) -> dict[tuple[str, str], list[str]]:
        sets_of = defaultdict(list)
        for name in self.sets:
            sets_of[self._judge(name)].append(name)
        return sets_of

    def conclusion(self) -> str:
        sets_of = self.sets_by_verdict()
        parts = [f"{verdict}{self._on(names)} ({reason})" for (verdict, reason), names in sets_of.items()]
        return f"So “two pathways” {_listed(parts)}."

    def _judge(self, name: str) -> tuple[str, str]:
        """The verdict on one set, and its reason."""
        answer = self.means[(self.means["dataset"] == name) & (self.means["source"] == "answer")]
        if name in self.doubtful or name not in self.results.probed():
            return "cannot be judged", "there is no reliable probe"
        if answer.empty:
            return "cannot be judged", "the sources are not measured"
        if name in self.mixed:
            if self.results.record["settings"]["position"] == "before_answer":
                return "cannot be judged", "the probe cannot see the answer"
            return (
                "cannot be judged",
                "the responses repeat the question, so the answer's share includes the match",
            )
        answer_is_source = answer["low"].item() > CLEAR_SHARE
        needs_question = 1 - answer["high"].item() > CLEAR_SHARE
        if not answer_is_source and not needs_question:
            return "cannot be judged", "the shares are too uncertain"
        if not answer_is_source:
            return "is not supported", "the answer alone is no clear source"
        if not needs_question:
            return "is not supported", "only the answer is a clear source"
        judged = self.results.findings.query("dataset == @name and claim in @_CONTROLS_OF_SPLIT")
        if (judged["status"] == "supported").all():
            return "holds", "the signal has both sources, and the split by flips passes its controls"
        return (
            "holds only in part",
            "the signal has both sources, but the split by flips does not pass its controls",
        )

    def _supported(self, claim: str) -> list[str]:
        findings = self.results.findings
        is_supported = (findings["claim"] == claim) & (findings["status"] == "supported")
        return findings.loc[is_supported, "dataset"].tolist()

    def _on(self, names: Collection[str]) -> str:
        """Words that say which sets are meant, such as " on Places and People"."""
        if len(self.sets) == 1:
            return ""
        if len(names) == len(self.sets) and len(names) > 2:
            return f" on all {len(names)} sets"
        if len(names) > _MOST_NAMED:
            return f" on {len(names)} of {len(self.sets)} sets"
        return f" on {_listed(list(names))}"


def _listed(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"


def _range(values: Iterable[float], form: str) -> str:
    """The lowest "to" the highest, or one number if they print alike."""
    known = [value for value in values if pd.notna(value)]
    if not known:
        return "unknown"
    lowest = format(min(known), "z" + form).replace("-", "−")
    highest = format(max(known), "z" + form).replace("-", "−")
    return lowest if lowest == highest else f"{lowest} to {highest}"

"""A run's result in plain words, for the terminal, the notebook and the report. It holds users' text, unescaped."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from anchorlens.analysis.context_sources import sources_of
from anchorlens.core.example import shared_kind
from anchorlens.core.results import Results
from anchorlens.pipeline.given_probes import later_layers, layers_in_words
from anchorlens.pipeline.probe_warnings import CLEAR_AUC, below_chance
from anchorlens.report import verdict
from anchorlens.report.quoting import BySet, Measured, Quoter, Scale
from anchorlens.report.verdict import CHANCE, CLEAR_SHARE, PathwaysVerdict, ProbeVerdict
from anchorlens.visual.terms import SUBJECT, terms_of
from anchorlens.visual.words import BLOCKED_WORDS

Key = TypeVar("Key")

_SCORE = Scale(digits=2, low_bar=CHANCE, value_bar=CLEAR_AUC)
_LEAD = Scale(digits=2, low_bar=0, factor=0.01)  # the tables have it in points
_SHARE = Scale(digits=0, low_bar=100 * CLEAR_SHARE, factor=100, unit="%")
_POINTS = Scale(digits=0, low_bar=0, unit=" points")
_FREE_DETECTORS = ("mean_probability", "min_probability", "length")  # those that the findings compare too

# The short answer, and the start of the line that gives its number.
_PROBE_WORDS = {
    ProbeVerdict.WORKS: ("Yes", "It scores"),
    ProbeVerdict.WEAK: ("Only weakly", f"It beats luck but stays under {CLEAR_AUC}, with"),
    ProbeVerdict.UNCLEAR: ("Not clearly", "It may be no better than luck, with"),
    ProbeVerdict.INVERTED: ("No", "It is worse than luck, with"),
    ProbeVerdict.UNTESTED: ("Cannot tell", "There are too few right or wrong answers to test it"),
    ProbeVerdict.ABSENT: ("Cannot tell", "There are too few right or wrong answers for a probe"),
}
_SOURCE_WORDS = {
    "answer": "the answer alone",
    "match": "how answer and question fit",
    "question": "the question alone",
}
# The short answer, and the reason.
_PATHWAYS_WORDS = {
    PathwaysVerdict.HOLDS: (
        "Yes",
        "the probe uses answer and question, and hiding {hidden} shows two kinds of answer",
    ),
    PathwaysVerdict.IN_PART: (
        "Only in part",
        "the probe uses answer and question, but hiding {hidden} does not clearly show two kinds of answer",
    ),
    PathwaysVerdict.NEEDS_QUESTION: (
        "Not supported",
        "the probe needs the question, and the answer alone does not clearly give over {clear}",
    ),
    PathwaysVerdict.ANSWER_ALONE: (
        "Not supported",
        "the probe uses the answer alone, and the question does not clearly add over {clear}",
    ),
    PathwaysVerdict.NO_GOOD_PROBE: ("Cannot tell", "only a probe that clearly works well can test it"),
    PathwaysVerdict.BELOW_CHANCE: (
        "Cannot tell",
        "a layer that is worse than luck may mean that paired rows were split up",
    ),
    PathwaysVerdict.NOT_MEASURED: ("Cannot tell", "what the probe reads is not measured"),
    PathwaysVerdict.BEFORE_ANSWER: ("Cannot tell", "the probe cannot see the answer"),
    PathwaysVerdict.RESTATED: (
        "Cannot tell",
        "the responses mix up question and answer, so neither stands alone",
    ),
    PathwaysVerdict.UNCERTAIN: ("Cannot tell", "it is too uncertain what the probe reads"),
}
_TESTS = {
    verdict.BEATS_RANDOM: "hiding the key words should change more guesses than hiding other words.",
    verdict.MORE_ACCURATE: "answers whose guess changes should be right more often than others first guessed alike.",
}


class Part(NamedTuple):
    """A question, its short answer, and the lines that back it."""

    question: str
    answer: str
    lines: list[str]

    @property
    def headline(self) -> str:
        return f"{self.question} {self.answer}"


class Summary(NamedTuple):
    parts: list[Part]
    footnote: str


def summary_of(results: Results) -> Summary:
    writer = _Writer(results)
    parts = [writer.probe(), writer.sources(), writer.pathways(), writer.reasons(), writer.counts()]
    return Summary(parts, writer.footnote())


def in_words(results: Results) -> str:
    summary = summary_of(results)
    lines = []
    for part in summary.parts:
        lines.append(part.headline)
        lines += [f"  {line}" for line in part.lines]
    if summary.footnote:
        lines.append(summary.footnote)
    return "\n".join(lines)


class _Writer:
    """Every verdict stands beside the number that it was made from."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.quoter = Quoter(list(results.record["datasets"]))
        self.probes = verdict.judge_probes(results)
        self.verdicts = verdict.judge_pathways(results)
        self.above_chance = _sets_with(self.probes, ProbeVerdict.WORKS, ProbeVerdict.WEAK)
        self.terms = terms_of(results)
        self.has_passage_shares = sources_of(results).part == "context"

    def _of_part(self, words: str) -> str:
        """Our own words on the sources, for the part of the prompt that was exchanged."""
        return words.replace("question", "passage") if self.has_passage_shares else words

    def probe(self) -> Part:
        aucs = verdict.later_aucs(self.results)
        lines = ["It guesses from the model's inner state if an answer is right."]
        if aucs:
            lines[0] += " Luck scores 0.5, perfect 1."
        if self.results.has_given_directions:
            lines.append(
                "It was given to this run. If it was trained on these questions, its score is too high."
            )
        elif self.results.has_given_probes:
            lines.append("It was given to this run, and not trained in it.")
        for judged, (_, opening) in _PROBE_WORDS.items():
            names = _sets_with(self.probes, judged)
            if not names:
                continue
            if names[0] in aucs:
                lines.append(f"{opening} {self.quoter.numbers(aucs, names, _SCORE)}.")
            else:
                lines.append(f"{opening}{self.quoter.on(names)}.")
        if dipping := below_chance(self.results):
            lines.append(f"At some layer it is worse than luck{self.quoter.on(dipping)}.")
        lines += self._within_relations()
        lines += self._other_probes()
        lines += self._baselines()
        return Part("Does the probe work?", self._short_answer(self.probes, _PROBE_WORDS), lines)

    def _within_relations(self) -> Iterator[str]:
        """Where the findings say "only without control": the probe may only tell easy relations from hard ones."""
        status_of = verdict.statuses(self.results, verdict.WITHIN_RELATION)
        statuses = {name: status_of[name] for name in self.above_chance if name in status_of}
        if failed := _sets_with(statuses, "not supported"):
            numbers = self.quoter.numbers(verdict.aucs_within_relations(self.results), failed, _SCORE)
            yield f"Within one kind of question, it may not beat luck, with {numbers}."
        if untested := _sets_with(statuses, "too few examples"):
            yield f"There are too few examples to test it within one kind of question{self.quoter.on(untested)}."

    def _other_probes(self) -> Iterator[str]:
        """Other tables score the best layer alone. Where that would be judged otherwise, both are said."""
        aucs = self.results.controls["auc"]
        tables = {"At its best layer alone": aucs[aucs["predictor"] == "probe_best_layer"]}
        if "detectors" in self.results.extras:
            detectors = self.results.extras["detectors"]
            tables["As tuned by “detect”"] = detectors[detectors["detector"] == "probe"]
        failing = _sets_with(self.probes, ProbeVerdict.UNCLEAR, ProbeVerdict.INVERTED)
        for opening, table in tables.items():
            scores = verdict.by_set(table, "auc", "auc_low", "auc_high")
            if better := [name for name in failing if name in scores and scores[name].low > CHANCE]:
                yield f"{opening}, it does beat luck, with {self.quoter.numbers(scores, better, _SCORE)}."
            if worse := [name for name in self.above_chance if name in scores and scores[name].low <= CHANCE]:
                yield f"{opening}, it may not beat luck, with {self.quoter.numbers(scores, worse, _SCORE)}."

    def _baselines(self) -> Iterator[str]:
        leads = verdict.effects(self.results, "probe_beats_baselines")
        compared = [name for name in self.above_chance if name in leads]
        ahead = [name for name in compared if leads[name].low > 0]
        behind = [name for name in compared if leads[name].high < 0]
        level = [name for name in compared if name not in ahead and name not in behind]
        clues = "simple clues (like the model's confidence or the answer's words)"
        if ahead:
            yield f"It beats {clues} by {self.quoter.numbers(leads, ahead, _LEAD)}."
            clues = "them elsewhere"
        if behind:
            yield f"It loses to {clues}: the difference is {self.quoter.numbers(leads, behind, _LEAD)}."
            clues = "them elsewhere"
        if level:
            yield f"It does not clearly beat {clues}: the difference is {self.quoter.numbers(leads, level, _LEAD)}."
        tuned = self._leads_in_detect()
        if better := [name for name in behind + level if name in tuned and tuned[name].low > 0]:
            numbers = self.quoter.numbers(tuned, better, _LEAD)
            yield f"As tuned by “detect”, it does beat the clues tried there, by {numbers}."
        if worse := [name for name in ahead if name in tuned and tuned[name].low <= 0]:
            numbers = self.quoter.numbers(tuned, worse, _LEAD)
            yield f"As tuned by “detect”, it does not clearly beat them: the difference is {numbers}."

    def _leads_in_detect(self) -> BySet:
        """Over the closest free detector. That table has their gains over the probe, so the signs turn."""
        if "detectors" not in self.results.extras:
            return {}
        table = self.results.extras["detectors"]
        rivals = table[table["detector"].isin(_FREE_DETECTORS)].dropna(subset="gain_high")
        closest = rivals.sort_values("gain_high").drop_duplicates("dataset", keep="last")
        gains = verdict.by_set(closest, "gain", "gain_low", "gain_high")
        return {name: Measured(-gain.value, -gain.high, -gain.low) for name, gain in gains.items()}

    def sources(self) -> Part:
        question = "What does it read?"
        probed = self.results.probed()
        if not probed:
            return Part(question, "Cannot tell without a probe.", [])
        measured = verdict.sets_with_sources(self.results)
        how_to_measure = "study.sources() or “anchorlens sources” adds it."
        if self.has_passage_shares:
            how_to_measure = 'study.sources(part="context") or “anchorlens sources --part context” adds it.'
        if self.terms is SUBJECT:
            return Part(question, "That is not measured: a statement has no question to exchange.", [])
        if not measured:
            return Part(question, f"That is not measured yet: {how_to_measure}", [])
        lines = []
        clear_sources: dict[tuple[str, ...], list[str]] = {}
        confounded = sources_of(self.results).confounded(self.results)
        needing_question = verdict.shares_needing_question(self.results)
        for source, words in _SOURCE_WORDS.items():
            words = self._of_part(words)
            shares = verdict.shares(self.results, source)
            if not shares:
                continue
            numbers = self.quoter.numbers(shares, shares, _SHARE)
            lines.append(f"Share of its skill from {words}: {numbers}.")
            clear = [name for name in shares if shares[name].low > CLEAR_SHARE and name not in confounded]
            if source != "answer":  # one below 0 may cancel the other, and the verdict judges their sum
                clear = [name for name in clear if needing_question[name].low > CLEAR_SHARE]
            if clear:
                clear_sources.setdefault(tuple(clear), []).append(words)
        if jointly := [name for name in self._clear_only_together() if name not in confounded]:
            numbers = self.quoter.numbers(needing_question, jointly, _SHARE)
            lines.append(f"Share of its skill from the last two together: {numbers}.")
            clear_sources.setdefault(tuple(jointly), []).append(
                self._of_part("something that needs the question")
            )
        divided = verdict.shares(self.results, "answer")
        if mixed_up := [name for name in divided if name in confounded]:
            before_answer = self.results.record["settings"]["position"] == "before_answer"
            _, reason = _PATHWAYS_WORDS[
                PathwaysVerdict.BEFORE_ANSWER if before_answer else PathwaysVerdict.RESTATED
            ]
            lines.append(f"These shares mislead{self.quoter.on(mixed_up)}: {reason}.")
        if faint := measured - divided.keys():
            lines.append(f"It has too little skill to divide into shares{self.quoter.on(faint)}.")
        if lacking := [name for name in probed if name not in measured]:
            lines.append(f"That is not measured yet{self.quoter.on(lacking)}: {how_to_measure}")
        answers = [
            self.quoter.sentence(", and ".join(sources).capitalize(), names)
            for names, sources in clear_sources.items()
        ]
        return Part(question, " ".join(answers) or "Nothing stands out clearly.", lines)

    def _clear_only_together(self) -> list[str]:
        """The sets in which the question and the match are a clear source, although neither is by itself."""
        question = verdict.shares(self.results, "question")
        match = verdict.shares(self.results, "match")
        return [
            name
            for name, together in verdict.shares_needing_question(self.results).items()
            if together.low > CLEAR_SHARE >= max(question[name].low, match[name].low)
        ]

    def pathways(self) -> Part:
        claim = (
            "It claims that a model checks some answers against the question, and judges others on their own."
        )
        return Part(
            "Does “two pathways” hold?",
            self._short_answer(self.verdicts, _PATHWAYS_WORDS),
            [self.terms(claim)],
        )

    def reasons(self) -> Part:
        hidden = self.terms(BLOCKED_WORDS[self.results.block])
        reasons = []
        lines = []
        for judged, (_, template) in _PATHWAYS_WORDS.items():
            if names := _sets_with(self.verdicts, judged):
                reason = self._of_part(template).format(hidden=hidden, clear=f"{CLEAR_SHARE:.0%}")
                if judged == PathwaysVerdict.BELOW_CHANCE and self.results.has_given_probes:
                    reason = "at some layer the given probe points the wrong way"
                reasons.append(f"{_capitalised(reason)}.")
                lines.append(f"{_capitalised(self.quoter.on(names).lstrip())}, {reason}.")
        answer = "That differs by set."
        if len(reasons) == 1:
            answer = reasons[0]
            lines = []
        if names := _sets_with(self.verdicts, PathwaysVerdict.ANSWER_ALONE):
            numbers = self.quoter.numbers(verdict.shares_needing_question(self.results), names, _SHARE)
            lines.append(f"Share of its skill that needs the {self._of_part('question')} at all: {numbers}.")
        for claim, expectation in _TESTS.items():
            lines += self._test(claim, expectation)
        return Part("Why?", answer, lines)

    def _test(self, claim: str, expectation: str) -> Iterator[str]:
        names = _sets_with(self.verdicts, PathwaysVerdict.HOLDS, PathwaysVerdict.IN_PART)
        status_of = verdict.statuses(self.results, claim)
        statuses = {name: status_of[name] for name in names if name in status_of}
        effects = verdict.effects(self.results, claim)
        if statuses:
            yield self.terms(f"Test: {expectation}")
        if passed := _sets_with(statuses, "supported"):
            yield f"  Passed, by {self.quoter.numbers(effects, passed, _POINTS)}."
        if failed := _sets_with(statuses, "not supported"):
            yield f"  Not passed: the difference is {self.quoter.numbers(effects, failed, _POINTS)}."
        if untested := _sets_with(statuses, "too few examples"):
            yield f"  There are too few examples to tell{self.quoter.on(untested)}."

    def counts(self) -> Part:
        overview = self.results.overview
        asked, used, right = overview[["rows", "used", "right"]].sum()
        answer = f"{right:,} of the {asked:,} asked ({right / asked:.0%})"
        if not used:
            answer += ", and none could be used"
        elif used < asked:
            used_right = round((overview["accuracy"] * overview["used"]).sum() / 100)
            answer += f", and {used_right:,} of the {used:,} that could be used ({used_right / used:.0%})"
        noun = shared_kind(self.results.examples)
        if noun:
            answer = answer.replace(" asked", "")
        return Part(f"How many {noun or 'answer'}s are right?", f"{answer}.", [])

    def footnote(self) -> str:
        if not verdict.later_aucs(self.results):
            return ""
        later = later_layers(self.results)
        layers = layers_in_words(later)
        if len(later) > 1:
            layers += ", on average"
        footnote = f"Brackets hold the likely range (95% interval). This is for {layers}."
        if verdict.shares(self.results, "answer"):
            footnote += " Shares are our measure, not the paper's."
        return footnote

    def _short_answer(self, verdicts: Mapping[str, Key], words: Mapping[Key, tuple[str, str]]) -> str:
        """As in "Yes on Places. Not clearly on People."."""
        answer_of = {name: words[judged][0] for name, judged in verdicts.items()}
        sentences = []
        for answer in dict.fromkeys(answer for answer, _ in words.values()):
            if names := _sets_with(answer_of, answer):
                sentences.append(self.quoter.sentence(answer, names))
        return " ".join(sentences)


def _capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the names of sets as they are."""
    return text[:1].upper() + text[1:]


def _sets_with(verdicts: Mapping[str, Key], *wanted: Key) -> list[str]:
    return [name for name, judged in verdicts.items() if judged in wanted]

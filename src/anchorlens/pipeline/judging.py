"""Step 2, on text alone: where a response answers, and whether it is right."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from anchorlens.core.errors import AnchorlensError
from anchorlens.data.edits import NO_ANSWER
from anchorlens.data.question import Question
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.text.answers import answer_of
from anchorlens.text.grading import judge, judge_alone
from anchorlens.text.options import as_shown
from anchorlens.text.passages import exact_answer, passage_of
from anchorlens.text.phrases import locate
from anchorlens.text.reply import Reply, after_reasoning, read_reply
from anchorlens.text.words import Chars

if TYPE_CHECKING:
    from anchorlens.pipeline.runner import Runner

Grader = Callable[[str, str, list[str]], Any]

NOT_IN_RESPONSE = "answer_span is not in the response"


@dataclass(frozen=True)
class Said:
    """A response to judge. `near` is where its tokens put the answer, if the row gives their positions."""

    question: Question
    text: str
    near: Sequence[Chars] = ()
    unfinished: bool = False  # it is all reasoning, in a block that the prompt opened


@dataclass(frozen=True)
class Judgement:
    """The exact answer and the label. `columns` go into the row as they are."""

    span: Chars | None
    missing: str  # why there is no span
    columns: dict[str, Any]


@dataclass(frozen=True)
class Judge:
    """What a row brings wins over the user's grader, and that over our rules."""

    reader: AnswerReader | None = None
    grader: Grader | None = None

    def judge(self, said: Sequence[Said], runner: "Runner | None" = None) -> list[Judgement]:
        replies = [
            read_reply(one.question.question, "" if one.unfinished else one.text, one.question.choices)
            for one in said
        ]
        found = self._answers(said, replies, runner)
        return [
            self._judgement(one, reply, *answer)
            for one, reply, answer in zip(said, replies, found, strict=True)
        ]

    def verdict(self, question: Question, response: str) -> bool:
        """What the user's grader says."""
        assert self.grader is not None
        verdict = self.grader(as_shown(question.question, question.choices), response, list(question.answers))
        verdict = getattr(verdict, "correct", verdict)
        if not isinstance(verdict, int | np.bool_ | np.integer) or verdict not in (0, 1):
            raise AnchorlensError(
                f"The grader must return True or False, but gave {verdict!r} for id {question.id}."
            )
        return bool(verdict)

    def _answers(
        self, said: Sequence[Said], replies: Sequence[Reply], runner: "Runner | None"
    ) -> list[tuple[Chars | None, str]]:
        """Each exact answer, and who found it. No gold answer is looked at."""
        found: list[tuple[Chars | None, str]] = []
        sentences = []
        for row, (one, reply) in enumerate(zip(said, replies, strict=True)):
            if one.question.answer_span:
                found.append((_given_span(one), one.question.answer_by or "given"))
                continue
            answer = answer_of(reply)
            found.append((answer and answer.span, "rules"))
            if answer and answer.open and self.reader and self.reader.covers(one.question):
                sentences.append(row)
        choices = (
            self.reader.read([passage_of(replies[row]) for row in sentences], runner) if self.reader else []
        )
        for row, choice in zip(sentences, choices, strict=True):
            if span := choice and exact_answer(replies[row], choice):
                found[row] = span, "reader"
        return found

    def _judgement(self, said: Said, reply: Reply, span: Chars | None, answer_by: str) -> Judgement:
        question, by_rule = said.question, None
        whole = replace(reply, text=said.text) if said.unfinished else reply
        if span and question.answers:
            by_rule = (judge_alone if answer_by == "given" else judge)(whole, span, question.answers)
        correct: bool | None
        if question.correct is not None:
            correct, label_by = question.correct, question.label_by or "given"
        elif self.grader:
            correct, label_by = self.verdict(question, said.text) and not said.unfinished, "grader"
        else:
            correct, label_by = bool(by_rule and by_rule.correct) if question.answers else None, "rules"
        if said.near and question.answers and "answer" not in question.words_win:  # its positions are probed
            by_rule = judge_alone(whole, (min(said.near)[0], max(said.near)[1]), question.answers)
        columns = {
            "correct": correct,
            "label_by": None if correct is None else label_by,
            "answer_by": span and answer_by,
            "span_disagrees": by_rule and by_rule.at_span != correct,
        }
        return Judgement(span, NOT_IN_RESPONSE if question.answer_span else NO_ANSWER, columns)


def _given_span(said: Said) -> Chars | None:
    start = after_reasoning(said.text)
    near = [(first - start, last - start) for first, last in said.near]
    span = locate(said.text[start:], said.question.answer_span or "", near)
    return span and (span[0] + start, span[1] + start)

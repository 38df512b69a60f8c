"""Where a response answers, and whether it is right. This needs only text, and no tokens."""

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
NOT_IN_TOKENS = "the sentence is not in the response's tokens"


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
        """A sentence or a statement is its own answer, and comes with its label."""
        is_whole = [response.question.kind is not None for response in said]
        searched = iter(
            self._search([row for row, whole in zip(said, is_whole, strict=True) if not whole], runner)
        )
        return [
            self._whole(row) if whole else next(searched) for row, whole in zip(said, is_whole, strict=True)
        ]

    def _whole(self, said: Said) -> Judgement:
        question = said.question
        correct = question.correct
        label_by = None if correct is None else question.label_by or "given"
        if correct is None and self.grader:
            correct = self.verdict(question, said.text)
            label_by = "grader"
        columns = {"correct": correct, "label_by": label_by, "answer_by": question.answer_by}
        if question.answer_chars:
            span = _same_characters(said.text, question.response or "", question.answer_chars)
        elif question.answer_span:  # the row is from a run's own examples
            span = _given_span(said)
        else:
            span = (0, len(said.text))
        return Judgement(span, NOT_IN_TOKENS, columns)

    def _search(self, said: Sequence[Said], runner: "Runner | None") -> list[Judgement]:
        replies = []
        for response in said:
            text = "" if response.unfinished else response.text
            replies.append(read_reply(response.question.question, text, response.question.choices))
        answers = self._answers(said, replies, runner)
        return [
            self._judgement(response, reply, span, answer_by)
            for response, reply, (span, answer_by) in zip(said, replies, answers, strict=True)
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
        answers: list[tuple[Chars | None, str]] = []
        reader_rows = []
        for row, (response, reply) in enumerate(zip(said, replies, strict=True)):
            question = response.question
            if question.answer_span:
                answers.append((_given_span(response), question.answer_by or "given"))
                continue
            answer = answer_of(reply)
            answers.append((answer.span if answer else None, "rules"))
            if answer and answer.open and self.reader and self.reader.covers(question):
                reader_rows.append(row)
        if not self.reader:
            return answers
        passages = [passage_of(replies[row]) for row in reader_rows]
        for row, reader_span in zip(reader_rows, self.reader.read(passages, runner), strict=True):
            span = exact_answer(replies[row], reader_span) if reader_span else None
            if span:
                answers[row] = (span, "reader")
        return answers

    def _judgement(self, said: Said, reply: Reply, span: Chars | None, answer_by: str) -> Judgement:
        question = said.question
        if said.unfinished:
            reply = replace(reply, text=said.text)
        by_rule = None
        if span and question.answers:
            grade = judge_alone if answer_by == "given" else judge
            by_rule = grade(reply, span, question.answers)
        correct: bool | None
        if question.correct is not None:
            correct = question.correct
            label_by = question.label_by or "given"
        elif self.grader:
            correct = self.verdict(question, said.text) and not said.unfinished
            label_by = "grader"
        else:
            correct = bool(by_rule and by_rule.correct) if question.answers else None
            label_by = "rules"
        if said.near and question.answers and "answer" not in question.words_win:
            # The row's own positions are what is probed, so `span_disagrees` is about the text there.
            probed_span = (min(said.near)[0], max(said.near)[1])
            by_rule = judge_alone(reply, probed_span, question.answers)
        columns = {
            "correct": correct,
            "label_by": None if correct is None else label_by,
            "answer_by": answer_by if span else None,
            "span_disagrees": (by_rule.at_span != correct) if by_rule else None,
        }
        return Judgement(span, NOT_IN_RESPONSE if question.answer_span else NO_ANSWER, columns)


def _same_characters(text: str, response: str, span: Chars) -> Chars | None:
    """`text` is what the tokens of the `response` spell. It may open with other blanks, or end early."""
    shift = (len(text) - len(text.lstrip())) - (len(response) - len(response.lstrip()))
    start = max(span[0] + shift, 0)
    end = min(span[1] + shift, len(text))
    words = text[start:end].strip()
    return (start, end) if words and response[slice(*span)].strip().startswith(words) else None


def _given_span(said: Said) -> Chars | None:
    start = after_reasoning(said.text)
    near = [(first - start, last - start) for first, last in said.near]
    span = locate(said.text[start:], said.question.answer_span or "", near)
    if span is None:
        return None
    return span[0] + start, span[1] + start

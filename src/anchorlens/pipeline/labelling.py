"""From a response to an example, with its label and its token positions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from anchorlens.core.errors import Skip
from anchorlens.core.example import SENTENCE, Example
from anchorlens.core.settings import Settings
from anchorlens.data.edits import NO_ANSWER
from anchorlens.data.question import Question
from anchorlens.engine.decoding import Response
from anchorlens.pipeline.judging import Grader as Grader
from anchorlens.pipeline.judging import Judge, Judgement, Said
from anchorlens.pipeline.question_spans import NOT_IN_QUESTION, QuestionSpans
from anchorlens.pipeline.question_spans import Extractor as Extractor
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.runner import Runner
from anchorlens.text.positions import Tokens
from anchorlens.text.prompts import Prompt, opens_reasoning
from anchorlens.text.reply import after_reasoning

_AS_READ = (
    "id",
    "question",
    "answers",
    "response",
    "subject",
    "property",
    "relation",
    "popularity",
    "context",
    "fold_group",
)


def unanswered(dataset: str, question: Question, skipped: str | None = None) -> Example:
    as_read = {name: getattr(question, name) for name in _AS_READ}
    return Example(
        dataset=dataset, skipped=skipped, choices=question.choices or (), answer_by=question.kind, **as_read
    )


class Answered(NamedTuple):
    """A question with its prompt, the tokens of its response, and their probabilities."""

    question: Question
    prompt: Prompt
    tokens: Tokens
    response: Response

    def said(self) -> Said:
        prompt_length = len(self.prompt.tokens.ids)
        steps = [position - prompt_length for position in self.question.answer_positions or ()]
        # Some chat templates open the reasoning block themselves.
        unfinished = opens_reasoning(self.prompt.tokens.text) and not after_reasoning(self.tokens.text)
        return Said(self.question, self.tokens.text, self.tokens.characters(steps, 0), unfinished)


@dataclass(frozen=True)
class Labeller:
    """Grades responses and finds spans. What a row brings wins over the user's functions, and they over ours."""

    settings: Settings
    grader: Grader | None = None
    extractor: Extractor | None = None
    reader: AnswerReader | None = None
    special: frozenset[int] = frozenset()  # the tokenizer's control tokens
    needs_blocked: bool = True  # whether a row with nothing to knock out is skipped

    def describe(self, dataset: str, rows: list[Answered], runner: Runner) -> list[Example]:
        spans = QuestionSpans(self.settings, self.extractor, self.needs_blocked)
        examples = []
        for example, row in zip(self.grade(dataset, rows, runner), rows, strict=True):
            try:
                examples.append(
                    example if example.skipped else spans.add(example, row.question, row.prompt, row.tokens)
                )
            except Skip as reason:
                examples.append(replace(example, skipped=str(reason)))
        return examples

    def grade(self, dataset: str, rows: list[Answered], runner: Runner) -> list[Example]:
        """The examples with their labels and exact answers, and without the spans of their prompts."""
        judgements = Judge(self.reader, self.grader).judge([row.said() for row in rows], runner)
        return [self._example(dataset, row, judged) for row, judged in zip(rows, judgements, strict=True)]

    def _example(self, dataset: str, row: Answered, judged: Judgement) -> Example:
        question, prompt, tokens, response = row
        has_ids = question.response_ids is not None or bool(question.token_ids)
        example = replace(
            unanswered(dataset, question),
            **judged.columns,
            response=tokens.text,
            truncated=response.truncated,
            retokenized=question.response is not None and not has_ids,
            token_ids=(*prompt.tokens.ids, *tokens.ids),
            prompt_length=len(prompt.tokens.ids),
        )
        try:
            return self._with_answer(example, row, judged)
        except Skip as reason:
            return replace(example, skipped=str(reason))

    def agrees(self, question: Question, example: Example) -> bool:
        """Whether the user's functions still give a stored example's label and words. Our own rules do not count."""
        if self.extractor and not question.question_positions and example.skipped in (None, NOT_IN_QUESTION):
            spans = QuestionSpans(self.settings, self.extractor)
            try:
                words = spans.keywords(question).words(question.question)
            except Skip:
                words = None
            stored = None if example.skipped else {"subject": example.subject, "property": example.property}
            if words != stored:
                return False
        if self.grader is None or example.skipped or question.correct is not None:
            return True
        return Judge(grader=self.grader).verdict(question, example.response or "") == example.correct

    def _with_answer(self, example: Example, row: Answered, judged: Judgement) -> Example:
        question, _, tokens, _ = row
        prompt_length = example.prompt_length
        pieces = [tokens.text[start:end] for start, end in tokens.offsets]
        # The probe reads no control token or blank, nor a token such as ".\n\n" that closes a line.
        readable = {
            step
            for step, piece in enumerate(pieces)
            if piece.strip() and "\n" not in piece.lstrip() and tokens.ids[step] not in self.special
        }
        if question.answer_positions and "answer" not in question.words_win:
            steps = sorted({position - prompt_length for position in question.answer_positions})
            if steps[0] < 0 or steps[-1] >= len(tokens.ids):
                raise Skip("answer_positions are outside the response")
            start = tokens.offsets[steps[0]][0]
            end = tokens.offsets[steps[-1]][1]
            text = tokens.text[start:end].strip()
            example = replace(example, answer_by=question.kind or "given")
        elif judged.span is None:
            raise Skip(judged.missing)
        else:
            start, end = judged.span
            text = tokens.text[start:end]
            steps = tokens.overlapping([judged.span])
            while steps and steps[-1] not in readable:
                steps.pop()
            if not steps:
                raise Skip(NO_ANSWER)
        probed_steps = {
            "answer": steps[-1],
            "before_answer": steps[0] - 1,
            "last": steps[-1] if example.answer_by == SENTENCE else max([steps[-1], *readable]),
            "mean": steps[-1],
        }
        return replace(
            example,
            answer=text,
            answer_positions=tuple(prompt_length + step for step in steps),
            probe_position=prompt_length + probed_steps[self.settings.position],
        )

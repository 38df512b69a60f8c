"""Steps 2 and 3: from a response to an example, with its label and its token positions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from anchorlens.data.question import Question
from anchorlens.engine.decoding import Response
from anchorlens.errors import AnchorlensError, Skip
from anchorlens.example import Example
from anchorlens.pipeline.question_spans import NOT_IN_QUESTION, QuestionSpans
from anchorlens.pipeline.question_spans import Extractor as Extractor
from anchorlens.settings import Settings
from anchorlens.text.answers import find_answer
from anchorlens.text.grading import grade
from anchorlens.text.phrases import locate
from anchorlens.text.positions import Chars, Tokens
from anchorlens.text.prompts import Prompt, opens_reasoning

Grader = Callable[[str, str, list[str]], Any]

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
)


def unanswered(dataset: str, question: Question, skipped: str | None = None) -> Example:
    return Example(dataset=dataset, skipped=skipped, **{name: getattr(question, name) for name in _AS_READ})


@dataclass(frozen=True)
class Labeller:
    """Grades responses and finds spans. What a row brings wins over the user's functions, and they over ours."""

    settings: Settings
    grader: Grader | None = None
    extractor: Extractor | None = None
    special: frozenset[int] = frozenset()  # the tokenizer's control tokens

    def describe(
        self, dataset: str, question: Question, prompt: Prompt, tokens: Tokens, response: Response
    ) -> Example:
        correct = self._label(question, tokens.text)
        example = replace(
            unanswered(dataset, question),
            response=tokens.text,
            correct=False if question.correct is None and _still_thinking(prompt, tokens) else correct,
            truncated=response.truncated,
            retokenized=question.response is not None
            and question.response_ids is None
            and not question.token_ids,
            token_ids=(*prompt.tokens.ids, *tokens.ids),
            prompt_length=len(prompt.tokens.ids),
        )
        try:
            example = self._with_answer(example, question, prompt, tokens, response)
            return QuestionSpans(self.settings, self.extractor).add(example, question, prompt, tokens)
        except Skip as reason:
            return replace(example, skipped=str(reason))

    def agrees(self, question: Question, example: Example) -> bool:
        """Whether the user's functions still give a stored example's label and words. Our own rules do not count."""
        if self.extractor and not question.question_positions and example.skipped in (None, NOT_IN_QUESTION):
            try:
                words = (
                    QuestionSpans(self.settings, self.extractor).keywords(question).words(question.question)
                )
            except Skip:
                words = None
            if words != (
                None if example.skipped else {"subject": example.subject, "property": example.property}
            ):
                return False
        regraded = self.grader and not example.skipped
        return not regraded or self._label(question, example.response or "") == example.correct

    def _label(self, question: Question, response: str) -> bool | None:
        if question.correct is not None:
            return question.correct
        if self.grader is None:
            return grade(question.question, response, question.answers).correct if question.answers else None
        verdict = self.grader(question.question, response, list(question.answers))
        verdict = getattr(verdict, "correct", verdict)
        if not isinstance(verdict, int | np.bool_ | np.integer) or verdict not in (0, 1):
            raise AnchorlensError(
                f"The grader must return True or False, but gave {verdict!r} for id {question.id}."
            )
        return bool(verdict)

    def _with_answer(
        self, example: Example, question: Question, prompt: Prompt, tokens: Tokens, response: Response
    ) -> Example:
        first, pieces = example.prompt_length, [tokens.text[start:end] for start, end in tokens.offsets]
        # The probe reads no control token or blank, nor a token such as ".\n\n" that closes a line.
        readable = [
            step
            for step, piece in enumerate(pieces)
            if piece.strip() and "\n" not in piece.lstrip() and tokens.ids[step] not in self.special
        ]
        if question.answer_positions and "answer" not in question.words_win:
            steps = sorted({position - first for position in question.answer_positions})
            if steps[0] < 0 or steps[-1] >= len(tokens.ids):
                raise Skip("answer_positions are outside the response")
            text = tokens.text[tokens.offsets[steps[0]][0] : tokens.offsets[steps[-1]][1]].strip()
        else:
            span = _answer_span(question, prompt, tokens)
            steps, text = tokens.overlapping([span]), tokens.text[span[0] : span[1]]
            while steps and steps[-1] not in readable:
                steps.pop()
            if not steps:
                raise Skip("no answer")
        place = {"answer": steps[-1], "before_answer": steps[0] - 1, "last": max([steps[-1], *readable])}
        logprobs = [response.logprobs[step] for step in steps]
        return replace(
            example,
            answer=text,
            answer_positions=tuple(first + step for step in steps),
            probe_position=first + place[self.settings.position],
            mean_logprob=fmean(logprobs),
            min_logprob=min(logprobs),
            entropy=fmean(response.entropies[step] for step in steps),
        )


def _answer_span(question: Question, prompt: Prompt, response: Tokens) -> Chars:
    if question.answer_span:
        # Look after any reasoning, where the answer stands.
        start = response.text.rfind("</think>") + 1
        steps = [at - len(prompt.tokens.ids) for at in question.answer_positions or ()]
        span = locate(response.text[start:], question.answer_span, response.characters(steps, start))
        if span is None:
            raise Skip("answer_span is not in the response")
        return span[0] + start, span[1] + start
    span = None if _still_thinking(prompt, response) else find_answer(question.question, response.text)
    if span is None:
        raise Skip("no answer")
    return span


def _still_thinking(prompt: Prompt, response: Tokens) -> bool:
    """Some chat templates open the reasoning block themselves."""
    return opens_reasoning(prompt.tokens.text) and "</think>" not in response.text

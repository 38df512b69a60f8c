"""Steps 2 and 3: from a response to an example, with its label and its token positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from anchorlens.data.question import Question
from anchorlens.engine.decoding import Response
from anchorlens.errors import AnchorlensError, Skip
from anchorlens.example import Example
from anchorlens.seeding import generator
from anchorlens.settings import Settings
from anchorlens.text.answers import find_answer
from anchorlens.text.grading import grade
from anchorlens.text.keywords import find_keywords, locate
from anchorlens.text.positions import Chars, Tokens
from anchorlens.text.prompts import Prompt

Grader = Callable[[str, str, list[str]], Any]
Extractor = Callable[[str], tuple[Any, Any]]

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
            return self._with_question(example, question, prompt)
        except Skip as reason:
            return replace(example, skipped=str(reason))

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
        first = example.prompt_length
        if question.answer_positions:
            steps = sorted({position - first for position in question.answer_positions})
            if steps[0] < 0 or steps[-1] >= len(tokens.ids):
                raise Skip("answer_positions are outside the response")
            text = tokens.text[tokens.offsets[steps[0]][0] : tokens.offsets[steps[-1]][1]].strip()
        else:
            span = _answer_span(question, prompt, tokens)
            steps, text = tokens.overlapping([span]), tokens.text[span[0] : span[1]]
            if not steps:
                raise Skip("no answer")
        place = {"answer": steps[-1], "before_answer": steps[0] - 1, "last": len(tokens.ids) - 1}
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

    def _with_question(self, example: Example, question: Question, prompt: Prompt) -> Example:
        def positions(spans: Sequence[Chars | None], shift: int = 0) -> tuple[int, ...]:
            moved = [(span[0] + shift, span[1] + shift) for span in spans if span]
            return tuple(position for position in prompt.tokens.overlapping(moved) if position > 0)

        context, whole, exact = positions([prompt.context]), positions([prompt.question]), tuple[int, ...]()
        parts: dict[str, Any] = {}
        if question.question_positions:
            exact = tuple(sorted(set(question.question_positions)))
            if exact[0] < 1 or exact[-1] >= len(prompt.tokens.ids):
                raise Skip("question_positions are outside the prompt, or hold position 0")
            whole = whole or exact
        elif prompt.question is None:
            raise Skip("the question is not in the token_ids")
        else:
            for name, spans in zip(("subject", "property"), self._keywords(question), strict=True):
                parts[name] = " ".join(question.question[start:end] for start, end in spans) or None
                parts[f"{name}_positions"] = tuple(
                    at for at in positions(spans, prompt.question[0]) if at not in exact
                )
                exact = tuple(sorted(exact + parts[f"{name}_positions"]))
        blocked = {"question": exact, "context": context}.get(self.settings.block, sorted({*exact, *context}))
        if not blocked or not whole:
            raise Skip(f"no {'context' if self.settings.block == 'context' else 'question'} token to block")
        others = [position for position in whole if position not in exact]
        drawn = generator(self.settings.seed, "random", question.id).sample(
            others, min(len(blocked), len(others))
        )
        return replace(
            example,
            **parts,
            question_start=whole[0],
            question_length=len(whole),
            question_positions=exact,
            context_positions=context,
            blocked_positions=tuple(blocked),
            random_positions=tuple(sorted(drawn)),
        )

    def _keywords(self, question: Question) -> tuple[Sequence[Chars], Sequence[Chars]]:
        text = question.question
        if self.extractor is None:
            try:
                found = find_keywords(text, subject=question.subject, property=question.property)
            except AnchorlensError:
                raise Skip("the subject or property is not in the question") from None
            return found.subject, found.property
        extracted = self.extractor(text)
        if not isinstance(extracted, tuple | list) or len(extracted) != 2:
            raise AnchorlensError(f"The extractor must return (subject, property), but gave {extracted!r}.")
        return _locate_all(text, question.subject or extracted[0]), _locate_all(
            text, question.property or extracted[1]
        )


def _locate_all(text: str, phrases: str | Sequence[str] | None) -> list[Chars]:
    spans = [
        locate(text, phrase)
        for phrase in ([phrases] if isinstance(phrases, str) else phrases or [])
        if phrase
    ]
    if None in spans:
        raise Skip("the subject or property is not in the question")
    return sorted(span for span in spans if span)


def _answer_span(question: Question, prompt: Prompt, response: Tokens) -> Chars:
    if question.answer_span:
        # Look after any reasoning, where the answer stands.
        start = response.text.rfind("</think>") + 1
        span = locate(response.text[start:], question.answer_span)
        if span is None:
            raise Skip("answer_span is not in the response")
        return span[0] + start, span[1] + start
    span = None if _still_thinking(prompt, response) else find_answer(question.question, response.text)
    if span is None:
        raise Skip("no answer")
    return span


def _still_thinking(prompt: Prompt, response: Tokens) -> bool:
    """Some chat templates open the reasoning block themselves."""
    return prompt.tokens.text.rstrip().endswith("<think>") and "</think>" not in response.text

"""Steps 2 and 3: from a response to a row of the examples table, with its label and its token positions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.data.question import Question
from anchorlens.errors import AnchorlensError
from anchorlens.pipeline.responses import Answered
from anchorlens.seeding import generator
from anchorlens.settings import Settings
from anchorlens.text.answers import find_answer
from anchorlens.text.grading import grade
from anchorlens.text.keywords import find_keywords, locate
from anchorlens.text.positions import Span, Tokens
from anchorlens.text.prompts import Prompt

Grader = Callable[[str, str, list[str]], Any]
Extractor = Callable[[str], tuple[Any, Any]]
Row = dict[str, Any]

_SPANS = ("question", "subject", "property", "context", "blocked", "random", "answer")
_COLUMNS = {
    **dict.fromkeys(("dataset", "id", "question"), "string"),
    "answers": object,
    **dict.fromkeys(("response", "answer"), "string"),
    "correct": "boolean",
    **dict.fromkeys(("truncated", "retokenized"), bool),
    **dict.fromkeys(("skipped", "subject", "property", "relation", "context", "group"), "string"),
    **dict.fromkeys(("popularity", "mean_logprob", "min_logprob", "entropy"), float),
    **dict.fromkeys(
        ("fold", "prompt_length", "question_start", "question_length", "probe_position"), "Int64"
    ),
    **dict.fromkeys(("token_ids", *(f"{span}_positions" for span in _SPANS)), object),
}


class _Skip(Exception):
    """The row cannot be used, for the reason given."""


def examples_table(rows: Sequence[Row]) -> pd.DataFrame:
    def column(name: str, dtype: Any) -> pd.Series:
        default = False if dtype is bool else None
        return pd.Series(
            [list(row.get(name, ())) if dtype is object else row.get(name, default) for row in rows],
            dtype=dtype,
        )

    return pd.DataFrame({name: column(name, dtype) for name, dtype in _COLUMNS.items()})


def usable(examples: pd.DataFrame) -> pd.DataFrame:
    return examples[examples["skipped"].isna()].reset_index(drop=True)


@dataclass(frozen=True)
class Labeller:
    """Grades responses and finds spans. What a row brings wins over the user's functions, and they over ours."""

    settings: Settings
    grader: Grader | None = None
    extractor: Extractor | None = None

    def describe(self, dataset: str, answered: Answered) -> Row:
        question = answered.question
        kept = (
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
        row: Row = {"dataset": dataset, "skipped": answered.skipped} | {
            name: getattr(question, name) for name in kept
        }
        if answered.prompt is None or answered.tokens is None:
            return row
        prompt, response = answered.prompt, answered.tokens
        row |= {
            "response": response.text,
            "correct": self._label(question, response.text),
            "truncated": answered.response.truncated,
            "retokenized": answered.retokenized,
            "token_ids": prompt.tokens.ids + response.ids,
            "prompt_length": len(prompt.tokens.ids),
        }
        if question.correct is None and _still_thinking(prompt, response):
            row["correct"] = False
        try:
            row |= self._answer(answered, prompt, response)
            row |= self._question(question, prompt)
        except _Skip as reason:
            row["skipped"] = str(reason)
        return row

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

    def _answer(self, answered: Answered, prompt: Prompt, response: Tokens) -> Row:
        question, first = answered.question, len(prompt.tokens.ids)
        if question.answer_positions:
            steps = sorted({position - first for position in question.answer_positions})
            if steps[0] < 0 or steps[-1] >= len(response.ids):
                raise _Skip("answer_positions are outside the response")
            text = response.text[response.offsets[steps[0]][0] : response.offsets[steps[-1]][1]].strip()
        else:
            span = _answer_span(question, prompt, response)
            steps, text = response.overlapping([span]), response.text[span[0] : span[1]]
            if not steps:
                raise _Skip("no answer")
        place = {"answer": steps[-1], "before_answer": steps[0] - 1, "last": len(response.ids) - 1}
        logprobs = [answered.response.logprobs[step] for step in steps]
        return {
            "answer": text,
            "answer_positions": [first + step for step in steps],
            "probe_position": first + place[self.settings.position],
            "mean_logprob": fmean(logprobs),
            "min_logprob": min(logprobs),
            "entropy": fmean(answered.response.entropies[step] for step in steps),
        }

    def _question(self, question: Question, prompt: Prompt) -> Row:
        def positions(spans: Sequence[Span | None], shift: int = 0) -> list[int]:
            moved = [(span[0] + shift, span[1] + shift) for span in spans if span]
            return [position for position in prompt.tokens.overlapping(moved) if position > 0]

        row: Row = {"context_positions": positions([prompt.context])}
        whole, exact = positions([prompt.question]), []
        if question.question_positions:
            exact = sorted(set(question.question_positions))
            if exact[0] < 1 or exact[-1] >= len(prompt.tokens.ids):
                raise _Skip("question_positions are outside the prompt, or hold position 0")
            whole = whole or exact
        elif prompt.question is None:
            raise _Skip("the question is not in the token_ids")
        else:
            for name, spans in zip(("subject", "property"), self._keywords(question), strict=True):
                row[name] = " ".join(question.question[start:end] for start, end in spans) or None
                row[f"{name}_positions"] = [
                    at for at in positions(spans, prompt.question[0]) if at not in exact
                ]
                exact = sorted(exact + row[f"{name}_positions"])
        parts = {"question": exact, "context": row["context_positions"]}
        blocked = parts.get(self.settings.block, sorted({*exact, *row["context_positions"]}))
        if not blocked or not whole:
            raise _Skip(f"no {'context' if self.settings.block == 'context' else 'question'} token to block")
        others = [position for position in whole if position not in exact]
        drawn = generator(self.settings.seed, "random", question.id).sample(
            others, min(len(blocked), len(others))
        )
        return row | {
            "question_start": whole[0],
            "question_length": len(whole),
            "question_positions": exact,
            "blocked_positions": blocked,
            "random_positions": sorted(drawn),
        }

    def _keywords(self, question: Question) -> tuple[Sequence[Span], Sequence[Span]]:
        text = question.question
        if self.extractor is None:
            try:
                found = find_keywords(text, subject=question.subject, property=question.property)
            except AnchorlensError:
                raise _Skip("the subject or property is not in the question") from None
            return found.subject, found.property
        extracted = self.extractor(text)
        if not isinstance(extracted, tuple | list) or len(extracted) != 2:
            raise AnchorlensError(f"The extractor must return (subject, property), but gave {extracted!r}.")
        return _locate_all(text, question.subject or extracted[0]), _locate_all(
            text, question.property or extracted[1]
        )


def _locate_all(text: str, phrases: str | Sequence[str] | None) -> list[Span]:
    spans = [
        locate(text, phrase)
        for phrase in ([phrases] if isinstance(phrases, str) else phrases or [])
        if phrase
    ]
    if None in spans:
        raise _Skip("the subject or property is not in the question")
    return sorted(span for span in spans if span)


def _answer_span(question: Question, prompt: Prompt, response: Tokens) -> Span:
    if question.answer_span:
        # Look after any reasoning, where the answer stands.
        start = response.text.rfind("</think>") + 1
        span = locate(response.text[start:], question.answer_span)
        if span is None:
            raise _Skip("answer_span is not in the response")
        return span[0] + start, span[1] + start
    span = None if _still_thinking(prompt, response) else find_answer(question.question, response.text)
    if span is None:
        raise _Skip("no answer")
    return span


def _still_thinking(prompt: Prompt, response: Tokens) -> bool:
    """Some chat templates open the reasoning block themselves."""
    return prompt.tokens.text.rstrip().endswith("<think>") and "</think>" not in response.text

"""The spans of a prompt: the tokens of the question, its subject and property, the context and the control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import STATEMENT, Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Settings
from anchorlens.data.question import Question
from anchorlens.text.keywords import Keywords, find_keywords
from anchorlens.text.last_question import last_question
from anchorlens.text.phrases import copies, locate, overlap_mask
from anchorlens.text.positions import Chars, Tokens
from anchorlens.text.prompts import Prompt
from anchorlens.text.statements import statement_subject

Extractor = Callable[[str], tuple[Any, Any]]

NOT_IN_QUESTION = "the subject or property is not in the question"


@dataclass(frozen=True)
class QuestionSpans:
    """What a row brings wins over the user's extractor, and that over our rule."""

    settings: Settings
    extractor: Extractor | None = None
    needs_blocked: bool = True

    def add(self, example: Example, question: Question, prompt: Prompt, response: Tokens) -> Example:
        if question.answer_by == STATEMENT:
            return self._add_to_statement(example, question, response)
        whole = prompt.own_tokens(prompt.question)
        context = prompt.own_tokens(prompt.context)
        if question.question_positions and "question" not in question.words_win:
            exact = tuple(sorted(set(question.question_positions)))
            if exact[0] < 1 or exact[-1] >= len(prompt.tokens.ids):
                raise Skip("question_positions are outside the prompt, or hold position 0")
            example = replace(example, question_positions=exact)
            whole = whole or exact
        elif prompt.question is not None:
            example = self._with_keywords(example, question, prompt, response, set(whole))
        elif question.question:
            raise Skip("the question is not in the token_ids")
        exact = example.question_positions
        block = self.settings.block
        if block == "question":
            blocked = exact
        elif block == "context":
            blocked = context
        else:
            blocked = tuple(sorted({*exact, *context}))
        if self.needs_blocked and (not blocked or (question.question and not whole)):
            raise Skip(f"no {'context' if block == 'context' else 'question'} token to block")
        # Nothing in a prompt is comparable to a whole passage, so its control adds tokens of its own.
        others = _other_tokens(prompt, whole, exact) if block == "question" else []
        rng = generator(self.settings.seed, "random", question.id)
        control = rng.sample(others, min(len(blocked), len(others)))
        return replace(
            example,
            question_start=whole[0] if whole else example.prompt_length,
            question_length=len(whole),
            opening_ids=prompt.opening_ids,
            closing_ids=prompt.closing_ids,
            context_positions=context,
            blocked_positions=blocked,
            random_positions=tuple(sorted(control)),
        )

    def _add_to_statement(self, example: Example, question: Question, statement: Tokens) -> Example:
        """Its subject stands in for a question's key words."""
        offset = example.prompt_length
        whole = range(offset, len(example.token_ids))
        if question.question_positions and "question" not in question.words_win:
            subject = tuple(sorted(set(question.question_positions).intersection(whole)))
        else:
            keywords = self.keywords(replace(question, question=statement.text))
            example = replace(example, **keywords.words(statement.text))
            subject = tuple(
                offset + step for step in statement.overlapping([*keywords.subject, *keywords.property])
            )
        if not subject:
            raise Skip("no token of the subject to block")
        others = [position for position in range(offset, example.probe_position) if position not in subject]
        rng = generator(self.settings.seed, "random", question.id)
        return replace(
            example,
            question_start=offset,
            question_length=len(whole),
            question_positions=subject,
            subject_positions=subject,
            blocked_positions=subject,
            random_positions=tuple(sorted(rng.sample(others, min(len(subject), len(others))))),
            subject_visible=subject[-1] >= example.probe_position,
        )

    def keywords(self, question: Question, earlier: Sequence[Chars] = ()) -> Keywords:
        """`earlier` are the characters that an earlier run used, if the row comes from that run's examples."""
        text = question.question
        if "question" in question.words_win:
            return Keywords(
                _locate_joined(text, question.subject, earlier),
                _locate_joined(text, question.property, earlier),
            )
        if self.extractor is None and question.answer_by == STATEMENT:
            given = _locate_all(text, question.subject)
            return Keywords(given or (statement_subject(text),), ())
        if self.extractor is None:
            try:
                return find_keywords(text, subject=question.subject, property=question.property)
            except AnchorlensError:
                raise Skip(NOT_IN_QUESTION) from None
        extracted = self.extractor(text)
        if not isinstance(extracted, tuple | list) or len(extracted) != 2:
            raise AnchorlensError(f"The extractor must return (subject, property), but gave {extracted!r}.")
        return Keywords(
            _locate_all(text, question.subject or extracted[0]),
            _locate_all(text, question.property or extracted[1]),
        )

    def _with_keywords(
        self, example: Example, question: Question, prompt: Prompt, response: Tokens, whole: set[int]
    ) -> Example:
        assert prompt.question is not None
        offset, question_end = prompt.question
        text = prompt.tokens.text[offset:question_end]
        earlier = prompt.tokens.characters(question.question_positions or (), offset)
        keywords = self.keywords(replace(question, question=text), earlier)

        def positions_of(spans: Sequence[Chars]) -> list[int]:
            return prompt.tokens.overlapping((start + offset, end + offset) for start, end in spans)

        names = [text[start:end] for start, end in keywords.subject]
        mentions = _mentions(text, names)
        is_first = overlap_mask(mentions, keywords.subject)
        repeats = [span for span, first in zip(mentions, is_first, strict=True) if not first]
        # A worked example is no part of the question, so a copy there stays visible.
        own_start = last_question(text).own[0]
        own_repeats = [span for span in repeats if span[0] >= own_start]
        first_mention = set(positions_of(keywords.subject))
        own_mentions = positions_of([*keywords.subject, *own_repeats])
        subject = tuple(position for position in own_mentions if position in whole)
        property_positions = tuple(
            sorted(whole.intersection(positions_of(keywords.property)).difference(subject))
        )
        subject_visible = any(
            position not in whole or position >= example.probe_position for position in own_mentions
        )
        answer_positions = set(example.answer_positions)
        restated = []
        for step in response.overlapping(_mentions(response.text, names)):
            position = example.prompt_length + step
            if position < example.probe_position and position not in answer_positions:
                restated.append(position)
        return replace(
            example,
            **keywords.words(text),
            subject_positions=subject,
            property_positions=property_positions,
            question_positions=tuple(sorted(subject + property_positions)),
            repeat_positions=tuple(position for position in subject if position not in first_mention),
            subject_visible=subject_visible,
            restated_positions=tuple(restated),
        )


def _other_tokens(prompt: Prompt, whole: Sequence[int], exact: Sequence[int]) -> list[int]:
    """The tokens that the control is drawn from: those of the question that are not blocked, less worked examples."""
    others = set(whole).difference(exact)
    if prompt.question:
        offset, end = prompt.question
        parts = last_question(prompt.tokens.text[offset:end])
        if parts.own[0]:
            others.intersection_update(
                prompt.tokens.overlapping([(offset + parts.own[0], offset + parts.topic[1])])
            )
    return sorted(others)


def _mentions(text: str, names: Sequence[str]) -> list[Chars]:
    return [span for name in names for span in copies(text, name)]


def _locate_all(text: str, phrases: str | Sequence[str] | None) -> tuple[Chars, ...]:
    if isinstance(phrases, str):
        phrases = [phrases]
    topic = last_question(text).topic
    spans = [locate(text, phrase, within=topic) for phrase in phrases or [] if phrase]
    if None in spans:
        raise Skip(NOT_IN_QUESTION)
    return tuple(sorted(span for span in spans if span))


def _locate_joined(text: str, joined: str | None, near: Sequence[Chars]) -> tuple[Chars, ...]:
    """The places of phrases that the examples table has joined by spaces, as in "city born"."""
    words = (joined or "").split()
    spans = []
    while words:
        for count in range(len(words), 0, -1):  # the longest phrase first
            span = locate(text, " ".join(words[:count]), near, None if near else last_question(text).topic)
            if span:
                break
        if span is None:
            raise Skip(NOT_IN_QUESTION)
        words = words[count:]
        spans.append(span)
    return tuple(sorted(spans))

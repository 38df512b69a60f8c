"""Step 3 for the prompt: the tokens of the question, its subject and property, the context and the control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.example import Example
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Settings
from anchorlens.data.question import Question
from anchorlens.text.keywords import Keywords, find_keywords
from anchorlens.text.phrases import copies, locate, overlaps
from anchorlens.text.positions import Chars, Tokens
from anchorlens.text.prompts import Prompt

Extractor = Callable[[str], tuple[Any, Any]]

NOT_IN_QUESTION = "the subject or property is not in the question"


@dataclass(frozen=True)
class QuestionSpans:
    """What a row brings wins over the user's extractor, and that over our rule."""

    settings: Settings
    extractor: Extractor | None = None

    def add(self, example: Example, question: Question, prompt: Prompt, response: Tokens) -> Example:
        whole, context = prompt.own_tokens(prompt.question), prompt.own_tokens(prompt.context)
        if question.question_positions and "question" not in question.words_win:
            exact = tuple(sorted(set(question.question_positions)))
            if exact[0] < 1 or exact[-1] >= len(prompt.tokens.ids):
                raise Skip("question_positions are outside the prompt, or hold position 0")
            example, whole = replace(example, question_positions=exact), whole or exact
        elif prompt.question is None:
            raise Skip("the question is not in the token_ids")
        else:
            example = self._with_keywords(example, question, prompt, response, whole)
        exact, block = example.question_positions, self.settings.block
        blocked = {"question": exact, "context": context}.get(block, tuple(sorted({*exact, *context})))
        if not blocked or not whole:
            raise Skip(f"no {'context' if block == 'context' else 'question'} token to block")
        # Nothing in a prompt is comparable to a whole passage, so blocking one has no control.
        others = [at for at in whole if at not in exact] if block == "question" else []
        draw = generator(self.settings.seed, "random", question.id)
        return replace(
            example,
            question_start=whole[0],
            question_length=len(whole),
            opening_ids=prompt.opening_ids,
            closing_ids=prompt.closing_ids,
            context_positions=context,
            blocked_positions=blocked,
            random_positions=tuple(sorted(draw.sample(others, min(len(blocked), len(others))))),
        )

    def keywords(self, question: Question, earlier: Sequence[Chars] = ()) -> Keywords:
        """`earlier` are the places that an earlier run used, for a row of its examples."""
        text = question.question
        if "question" in question.words_win:
            return Keywords(
                *(_pieces(text, words, earlier) for words in (question.subject, question.property))
            )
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
        self, example: Example, question: Question, prompt: Prompt, response: Tokens, whole: Sequence[int]
    ) -> Example:
        assert prompt.question is not None
        text, shift = prompt.tokens.text[slice(*prompt.question)], prompt.question[0]
        earlier = prompt.tokens.characters(question.question_positions or (), shift)
        found = self.keywords(replace(question, question=text), earlier)

        def touching(spans: Sequence[Chars]) -> list[int]:
            return prompt.tokens.overlapping((start + shift, end + shift) for start, end in spans)

        names = [text[start:end] for start, end in found.subject]
        repeats = [one for name in names for one in copies(text, name) if not overlaps(one, found.subject)]
        first, every = touching(found.subject), touching([*found.subject, *repeats])
        subject = tuple(at for at in every if at in whole)
        asked = tuple(at for at in touching(found.property) if at in whole and at not in subject)
        restated = response.overlapping(one for name in names for one in copies(response.text, name))
        return replace(
            example,
            **found.words(text),
            subject_positions=subject,
            property_positions=asked,
            question_positions=tuple(sorted(subject + asked)),
            repeat_positions=tuple(at for at in subject if at not in first),
            subject_visible=any(at not in subject or at >= example.probe_position for at in every),
            restated_positions=tuple(
                at
                for at in (example.prompt_length + step for step in restated)
                if at < example.probe_position and at not in example.answer_positions
            ),
        )


def _locate_all(text: str, phrases: str | Sequence[str] | None) -> tuple[Chars, ...]:
    spans = [locate(text, one) for one in ([phrases] if isinstance(phrases, str) else phrases or []) if one]
    if None in spans:
        raise Skip(NOT_IN_QUESTION)
    return tuple(sorted(span for span in spans if span))


def _pieces(text: str, joined: str | None, near: Sequence[Chars]) -> tuple[Chars, ...]:
    """The places of phrases that the examples table has joined by spaces, as in "city born"."""
    words, spans = (joined or "").split(), []
    while words:
        longest_first = ((n, locate(text, " ".join(words[:n]), near)) for n in range(len(words), 0, -1))
        count, span = next(((n, span) for n, span in longest_first if span), (0, None))
        if span is None:
            raise Skip(NOT_IN_QUESTION)
        words = words[count:]
        spans.append(span)
    return tuple(sorted(spans))

"""One example's question with another's answer, cut at the exact answer.

    What is the capital of Peru? The capital of Peru is | Lima
    prompt                       lead-in                | answer

The lead-in often restates the question, so it stays with the prompt.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from anchorlens.core.example import Example
from anchorlens.core.settings import Position
from anchorlens.engine.passes import Pass
from anchorlens.stats.baselines import WORD
from anchorlens.text.phrases import copies
from anchorlens.text.positions import decode, encode, to_text


class Halves(NamedTuple):
    """An example's tokens up to the probed one. The blank before an answer counts as part of it."""

    asking: tuple[int, ...]
    answering: tuple[int, ...]
    answer_text: str  # that of `answering`
    has_lead_in: bool
    crosses_cut: bool  # whether one half says what the other should say alone


class Mixer:
    """`tokenizer` is a function, so that bare answers need no model."""

    def __init__(self, tokenizer: Callable[[], Any], position: Position = "answer") -> None:
        self._position = position
        self._tokenizer = tokenizer
        self._halves: dict[str, Halves] = {}

    def mixed_pass(self, asks: Example, answers: Example) -> Pass:
        if _is_bare(asks) and _is_bare(answers):
            return self._joined(asks.prompt_ids(), answers.probed_tokens()[answers.prompt_length :], answers)
        first = self._halves_of(asks)
        second = self._halves_of(answers)
        blank = _leading_blank(first.answer_text)
        fits = blank == _leading_blank(second.answer_text)
        if fits or not (first.has_lead_in or second.has_lead_in):
            return self._joined(first.asking, second.answering, answers)
        # Otherwise "Peru is" and a bare "Lima" would join as "Peru isLima".
        tokenizer = self._tokenizer()
        answering = _encode_in_text(tokenizer, blank + second.answer_text.lstrip())
        tokens = first.asking + answering
        if self._position != "mean":
            return Pass(tokens)
        blanks = takewhile(lambda token: to_text(tokenizer, [token]).isspace(), answering[:-1])
        return Pass(tokens, read=tuple(range(len(first.asking) + len(list(blanks)), len(tokens))))

    def _joined(self, asking: tuple[int, ...], answering: tuple[int, ...], answers: Example) -> Pass:
        """The `answering` tokens end with the probed one of `answers`."""
        shift = len(asking) + len(answering) - 1 - answers.probe_position
        read = tuple(position + shift for position in answers.read_positions(self._position))
        return Pass(asking + answering, read=read)

    def crosses_cut(self, example: Example) -> bool:
        return not _is_bare(example) and self._halves_of(example).crosses_cut

    def _halves_of(self, example: Example) -> Halves:
        if example.id not in self._halves:
            self._halves[example.id] = cut_at_answer(example, self._tokenizer())
        return self._halves[example.id]


def cut_at_answer(example: Example, tokenizer: Any) -> Halves:
    tokens = example.probed_tokens()
    cut = example.answer_positions[0]
    if cut > example.probe_position:  # the probe reads the token before the answer
        return Halves(tokens, (), "", has_lead_in=False, crosses_cut=False)
    # Decoded with no token before it, a response could lose its first space.
    origin = example.prompt_length - 1
    decoded = decode(tokenizer, tokens[origin:])

    def text_of(first: int, end: int) -> str:
        return decoded.text[decoded.offsets[first - origin][0] : decoded.offsets[end - 1 - origin][1]]

    while cut > example.prompt_length and text_of(cut - 1, cut).isspace():
        cut -= 1
    has_lead_in = cut > example.prompt_length
    lead_in = text_of(example.prompt_length, cut) if has_lead_in else ""
    answer_end = example.answer_positions[-1] + 1
    after_answer = text_of(answer_end, len(tokens)) if answer_end < len(tokens) else ""
    answer = example.answer or ""
    gives_answer_away = bool(copies(lead_in, answer)) and not copies(example.question, answer)
    crosses_cut = gives_answer_away or repeats_question(after_answer, example.question)
    return Halves(tokens[:cut], tokens[cut:], text_of(cut, len(tokens)), has_lead_in, crosses_cut)


def repeats_question(text: str, question: str) -> bool:
    """Whether the text has any word of the question but a short English one."""
    shared = set(WORD.findall(text.casefold())) & set(WORD.findall(question.casefold()))
    return any(len(word) > 3 or not word.isascii() for word in shared)


def _is_bare(example: Example) -> bool:
    """Whether the response opens with its exact answer, and the probe reads nothing after that."""
    positions = example.answer_positions
    return positions[0] == example.prompt_length and example.probe_position <= positions[-1]


def _leading_blank(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _encode_in_text(tokenizer: Any, text: str) -> tuple[int, ...]:
    """At the start of a text, SentencePiece would add a space. So this one follows a character that it cannot join."""
    before = "a" if text[:1].isspace() else "\n"
    return tuple(encode(tokenizer, before + text).ids[len(encode(tokenizer, before).ids) :])

"""Decide whether a response is right, by comparing its exact answer with the gold aliases."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from anchorlens.errors import AnchorlensError
from anchorlens.text import lexicon
from anchorlens.text.answers import find_answer
from anchorlens.text.keywords import find_options
from anchorlens.text.normalize import Chars, Word, comparison_words, split_words

# An alias may run this many characters past the exact answer, into words that repeat the question.
_MARGIN = 100
_NOTE = re.compile(r"(?<=\S) \([^()]*+\)\s*+$")
_BEFORE_NUMBER = re.compile(r"(?i)^(?:in|on|at|by|about|around|approximately) (?=(?:the |\w++\s)?\d)")


@dataclass(frozen=True)
class Grade:
    """The verdict on one response.

    Attributes:
        correct: Whether the exact answer matches a gold answer. False when there is no answer.
        answer: The words that answer, or None for a refusal, an echo of the question or an empty response.
        span: Where they are: `response[span[0]:span[1]] == answer`. It does not depend on the gold answers.
    """

    correct: bool
    answer: str | None
    span: tuple[int, int] | None


def grade(question: str, response: str, answers: str | Iterable[str]) -> Grade:
    """Find the exact answer in a response, and say whether it is right.

    It is right if it holds a gold answer as whole words, whatever the case, accents, punctuation and
    articles. Reasoning in `<think>` tags, echoes of the question and later sentences do not count.

    Args:
        question: The question, without any prompt template.
        response: What the model said.
        answers: The gold answer, or a list of its aliases.

    Raises:
        AnchorlensError: If an argument is not text, or there is no gold answer.

    Examples:
        >>> grade("In what country is Niamey?", "Niamey is in Nigeria.", ["Niger"])
        Grade(correct=False, answer='Nigeria', span=(13, 20))
    """
    for name, value in (("question", question), ("response", response)):
        if not isinstance(value, str):
            raise AnchorlensError(f"{name} must be a string, not {type(value).__name__}.")
    aliases = _check_answers(answers)
    span = find_answer(question, response)
    if span is None:
        return Grade(False, None, None)
    return Grade(_is_right(question, response, span, aliases), response[span[0] : span[1]], span)


def _check_answers(answers: str | Iterable[str]) -> list[str]:
    if isinstance(answers, bytes | Mapping) or not isinstance(answers, Iterable):
        raise AnchorlensError(f"answers must be a string or a list of strings, not {type(answers).__name__}.")
    aliases = [answers] if isinstance(answers, str) else list(answers)
    for alias in aliases:
        if not isinstance(alias, str):
            raise AnchorlensError(f"answers must hold only strings, not {alias!r}.")
    aliases = [alias.strip() for alias in aliases if alias.strip()]
    if not aliases:
        raise AnchorlensError("answers is empty: grading needs at least one gold answer.")
    return aliases


def _is_right(question: str, response: str, span: Chars, aliases: Sequence[str]) -> bool:
    answer = response[span[0] : span[1]]
    asked = split_words(question)
    said = comparison_words(split_words(response, max(span[0] - _MARGIN, 0), span[1] + _MARGIN))
    inside = [i for i, word in enumerate(said) if word.start < span[1] and span[0] < word.end]
    if not inside:
        return answer in aliases
    question_words = comparison_words(asked)
    options = [
        {asked[i].key for i in option if not asked[i].function} for option in find_options(asked) or ()
    ]
    content = {word.key for word in split_words(answer) if not word.function}
    chosen = [option for option in options if content and content <= option]

    for alias in _variants(aliases):
        words = split_words(alias)
        # The response, the question and the gold may each name an option more or less fully.
        if len(chosen) == 1 and [o for o in options if o <= {word.key for word in words}] == chosen:
            return True
        target = _squash(comparison_words(words))
        for match in _matches(said, target):
            if match.stop <= inside[0] or inside[-1] < match.start or _is_other_name(said, match):
                continue
            whole = (match.start <= inside[0] or "," in said[match.start].gap) and (
                match.stop > inside[-1] or "," in said[match.stop].gap
            )
            if _is_code(alias, target) and not _means_code(said[match.start], alias, aliases, whole=whole):
                continue
            # A word of the question counts only as the whole answer: a son's name holds his father's surname.
            if whole or not any(_matches(question_words, target)):
                return True
    return False


def _variants(aliases: Sequence[str]) -> list[str]:
    """Each alias, also without a note in brackets or the "in" of "in 1969"."""
    bare = (_BEFORE_NUMBER.sub("", _NOTE.sub("", alias)) for alias in aliases)
    return list(dict.fromkeys([*aliases, *bare]))


def _piece(word: Word) -> str:
    # Spacing is ignored ("bull nose", "bullnose"), but "1 2" must not become "12".
    return f"{word.key} " if word.key[-1].isdigit() else word.key


def _squash(words: Sequence[Word]) -> str:
    return "".join(map(_piece, words))


def _matches(words: Sequence[Word], target: str) -> Iterator[range]:
    """The runs of whole words that spell `target`."""
    for start, word in enumerate(words):
        if target[:1] != word.key[0]:
            continue
        spelt, stop = "", start
        while stop < len(words) and len(spelt) < len(target):
            spelt += _piece(words[stop])
            stop += 1
        if spelt == target:
            yield range(start, stop)


def _is_code(alias: str, target: str) -> bool:
    """Whether the alias could be met by chance inside a longer answer, like "de", "IN" or "MAR"."""
    short = len(target) <= (3 if alias.isupper() else 2)
    return (
        target.isascii()
        and target.isalpha()
        and (short or target in lexicon.FUNCTION_WORDS or target == "yes")
    )


def _means_code(word: Word, alias: str, aliases: Sequence[str], *, whole: bool) -> bool:
    if len(word.text) > 1 and word.text.isupper():
        return True
    # "NO", listed beside "Norway", is not the reply "No".
    ordinary = word.function and alias.isupper() and len(set(aliases)) > 1
    return whole and not (ordinary and word.text != alias)


def _is_other_name(words: Sequence[Word], match: range) -> bool:
    first = words[match.start]
    before = words[match.start - 1] if match.start else None
    if before is None or not (before.capital and first.capital and first.gap.isspace()):
        return False
    return before.key in lexicon.NAME_CHANGERS and "\n" not in first.gap

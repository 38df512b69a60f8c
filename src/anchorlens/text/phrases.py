"""Where a phrase stands in a text, however its accents, apostrophes and spaces are written."""

import re
import unicodedata
from collections.abc import Iterable

from anchorlens.text.words import Chars, split_words

_WORD_CHARACTER = r"[\w\u0300-\u036f]"  # with the accents of decomposed letters


def pattern(phrase: str) -> str:
    """A regular expression for the phrase, with each letter composed or decomposed."""

    def either(character: str) -> str:
        forms = "'’" if character in "'’" else {character, unicodedata.normalize("NFD", character)}
        return f"(?:{'|'.join(map(re.escape, sorted(forms)))})"

    words = unicodedata.normalize("NFC", phrase).split()
    return r"\s+".join("".join(map(either, word)) for word in words)


def whole_words(body: str) -> str:
    return rf"(?<!{_WORD_CHARACTER}){body}(?!{_WORD_CHARACTER})"


def matches(text: str, *patterns: str) -> list[Chars]:
    """The places of the first pattern that has any."""
    found = ([match.span() for match in re.finditer(one, text)] for one in patterns)
    return next(filter(None, found), [])


def places(text: str, phrase: str) -> list[Chars]:
    """Every place of `phrase`: as whole words, else in any case, else as a bare substring."""
    if not (body := pattern(phrase)):
        return []
    whole = rf"(?<!\w['’]){whole_words(body)}"
    return matches(text, whole, f"(?i){whole}", body, f"(?i){body}")


def locate(text: str, phrase: str, near: Iterable[Chars] = ()) -> Chars | None:
    """The place that touches `near`, or else the last: a template puts its own words before the subject."""
    found, near = places(text, phrase), list(near)
    return max(found, key=lambda place: (overlaps(place, near), place), default=None)


def copies(text: str, phrase: str) -> list[Chars]:
    """Every place of the phrase's words. Case counts only for a phrase such as "It", which is also a common word."""
    wanted, words = split_words(phrase), split_words(text)
    spelling = "text" if all(word.function or len(word.text) == 1 for word in wanted) else "key"
    sought, spelt = ([getattr(word, spelling) for word in own] for own in (wanted, words))
    if not sought:
        return matches(text, pattern(phrase)) if phrase.strip() else []
    # The marks round the words, as in "Help!", belong to a copy that has them.
    marked = matches(text, f"(?i){pattern(phrase)}")
    found = []
    for at in range(len(words)):
        if spelt[at : at + len(sought)] == sought:
            start, end = words[at].start, words[at + len(sought) - 1].end
            found.append(next((one for one in marked if one[0] <= start and end <= one[1]), (start, end)))
    return found


def overlaps(span: Chars, others: Iterable[Chars]) -> bool:
    return any(span[0] < end and start < span[1] for start, end in others)

"""Where a phrase stands in a text, however its accents, apostrophes and spaces are written."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from math import inf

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
    for regex in patterns:
        spans = [match.span() for match in re.finditer(regex, text)]
        if spans:
            return spans
    return []


def places(text: str, phrase: str, within: Chars | None = None) -> list[Chars]:
    """Every place of `phrase`: as whole words, else in any case, else as a bare substring.

    If it stands as whole words `within` a part of the text, its other places are left out.
    """
    body = pattern(phrase)
    if not body:
        return []
    whole = rf"(?<!\w['’]){whole_words(body)}"
    if within:
        for regex in (whole, f"(?i){whole}"):
            if inside := [span for span in matches(text, regex) if overlaps(span, [within])]:
                return inside
    return matches(text, whole, f"(?i){whole}", body, f"(?i){body}")


def locate(text: str, phrase: str, near: Iterable[Chars] = (), within: Chars | None = None) -> Chars | None:
    """The place that touches `near`, or else the last: a template puts its own words before the subject."""
    spans = places(text, phrase, within)
    return max(zip(overlap_mask(spans, near), spans, strict=True))[1] if spans else None


def copies(text: str, phrase: str) -> list[Chars]:
    """Every place of the phrase's words. Case counts only for a phrase such as "It", which is also a common word."""
    phrase_words = split_words(phrase)
    if not phrase_words:
        return matches(text, pattern(phrase)) if phrase.strip() else []
    words = split_words(text)
    case_counts = all(word.function or len(word.text) == 1 for word in phrase_words)
    sought = [word.text if case_counts else word.key for word in phrase_words]
    spelt = [word.text if case_counts else word.key for word in words]
    # The marks round the words, as in "Help!", belong to a copy that has them.
    with_marks = matches(text, f"(?i){pattern(phrase)}")
    spans = []
    for first in range(len(words)):
        stop = first + len(sought)
        if spelt[first:stop] == sought:
            start = words[first].start
            end = words[stop - 1].end
            index = bisect_right(with_marks, start, key=lambda span: span[0]) - 1
            is_enclosed = index >= 0 and end <= with_marks[index][1]
            spans.append(with_marks[index] if is_enclosed else (start, end))
    return spans


def overlaps(span: Chars, others: Iterable[Chars]) -> bool:
    return any(span[0] < end and start < span[1] for start, end in others)


def overlap_mask(spans: Iterable[Chars], others: Iterable[Chars]) -> list[bool]:
    """`overlaps` for each of many spans, without trying every pair."""
    ordered = sorted(others)
    starts = [start for start, _ in ordered]
    furthest_end = [-inf, *accumulate((end for _, end in ordered), max)]
    return [start < furthest_end[bisect_left(starts, end)] for start, end in spans]

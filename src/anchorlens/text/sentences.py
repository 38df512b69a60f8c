"""Where the sentences of a response start and end."""

import re
from collections.abc import Iterator
from itertools import pairwise

from sentencex import get_sentence_boundaries

from anchorlens.text.words import Chars

# A line break ends a list's item or a heading. One before a small letter only wraps a line.
_LINE_END = re.compile(r"\n(?![ \t]*[a-z](?![.)]\s))")
_ITEM = re.compile(r"\s*(?:[-*•+]|\(?(?:\d{1,3}|[a-z])[.)])\s+")
_FIRST_NUMBER = re.compile(r":\s+(1\.)\s+$")  # of a list that starts within a line
_LIST_MARK = re.compile(r"\W*(\w{1,2}\W+)?")  # such as "-", "2." or "(a)"


def split_sentences(text: str) -> list[Chars]:
    """In order and with no blank at either end. Together they hold every other character of the text."""
    lines = sorted({0, len(text), *(line_end.end() for line_end in _LINE_END.finditer(text))})
    cuts = set(lines)
    for start, end in pairwise(lines):
        cuts.update(_starts_in_line(text, start, end))
    sentences: list[Chars] = []
    opened: int | None = None  # where a list's mark starts, which belongs to the sentence after it
    for start, end in pairwise(sorted(cuts)):
        piece = text[start:end]
        if not piece.strip():
            continue
        first = start + len(piece) - len(piece.lstrip())
        last = start + len(piece.rstrip())
        if _is_mark(piece.strip()):
            opened = first if opened is None else opened
            continue
        sentences.append((first if opened is None else opened, last))
        opened = None
    if opened is not None:
        first = sentences.pop()[0] if sentences else opened
        sentences.append((first, len(text.rstrip())))
    return sentences


def _starts_in_line(text: str, start: int, end: int) -> Iterator[int]:
    """The library keeps a list's item whole, however many sentences it has. So it gets the line without its mark."""
    if mark := _ITEM.match(text, start, end):
        start = mark.end()
    for sentence in get_sentence_boundaries("en", text[start:end])[1:]:
        cut = min(start + sentence["start_index"], end)
        if number := _FIRST_NUMBER.search(text, max(start, cut - 12), cut):
            cut = number.start(1)
        yield cut


def _is_mark(piece: str) -> bool:
    """Such as "2." and "b)". A short sentence, such as "OK.", is none."""
    letters = [character for character in piece if character.isalpha()]
    return bool(_LIST_MARK.fullmatch(piece)) and len(letters) <= 1 and all(map(str.isascii, letters))

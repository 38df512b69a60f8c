"""One spelling for each number and each date: "two and a half" and "2.50" are 2.5, and dates are day, month, year."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction

from dateutil import parser
from text_to_num import Token, find_numbers

from anchorlens.text import lexicon
from anchorlens.text.words import Word

_AMOUNT = re.compile(r"-?(?:\d{1,18}(?:\.\d{1,18})?|\.\d{1,18}|\d{1,3}/[1-9]\d{0,2})", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_WITH_UNIT = re.compile(r"(-?[\d.]+)(?!st$|nd$|rd$|th$|bn$)([a-z]{2,})")
_DAY = re.compile(r"([0-3]?\d)(?:st|nd|rd|th)?", re.ASCII)
_DATE = re.compile(r"\d{4}([-/])\d\d?\1\d\d?|\d\d?([./])\d\d?\2\d{4}")
_PARTS = {"half": 2, "halves": 2, "3rd": 3, "3rds": 3, "quarter": 4, "quarters": 4}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}


class _Token(Token):
    """A word as text_to_num wants it."""

    def __init__(self, word: Word) -> None:
        self.word = word

    def text(self) -> str:
        return self.word.key

    def nt_separated(self, previous: Token) -> bool:
        return self.word.gap.strip() not in ("", "-")

    def not_a_number_part(self) -> bool:
        return self.word.key == "o"


def with_numbers(words: Sequence[Word]) -> list[Word]:
    """The words, with each number as one word whose key is its value."""
    joined: list[Word] = []
    for word in _in_digits(words):
        value = _value(word)
        joined.append(word if value is None else word._replace(key=_written(value)))
        while number := _ending(joined[-4:]):
            count, value = number
            joined[-count:] = [joined[-count]._replace(end=word.end, key=_written(value))]
    return joined


def _in_digits(words: Sequence[Word]) -> Iterator[Word]:
    """The words, with "twenty-five" as 25, and "5km" as a number and a unit."""
    tokens = [_Token(word) for word in words]
    numbers = {number.start: number for number in find_numbers(tokens, "en", 0)}
    index = 0
    while index < len(words):
        word = words[index]
        number = numbers.get(index)
        # The library reads neither "5 million" nor "hundreds" as we would.
        if number and word.key.removesuffix("s") not in _SCALES:
            yield word._replace(end=words[number.end - 1].end, key=number.text)
            index = number.end
            continue
        if unit := _WITH_UNIT.fullmatch(word.text):
            cut = word.start + unit.end(1)
            yield word._replace(end=cut, text=unit[1], key=unit[1])
            word = Word(cut, word.end, unit[2], unit[2], "")
        yield word
        index += 1


def _value(word: Word) -> Fraction | None:
    key = _LATEX_FRACTION.sub(r"\1/\2", word.key)
    return Fraction(key) if _AMOUNT.fullmatch(key) else None


def _written(value: Fraction) -> str:
    decimal = (Decimal(value.numerator) / value.denominator).normalize()
    return f"{decimal:f}" if decimal == value else str(value)


def _ending(words: Sequence[Word]) -> tuple[int, Fraction] | None:
    """If the last words make one number: how many they are, and its value."""
    last = words[-1]
    if len(words) < 2 or last.gap not in (" ", "-"):
        return None
    before = words[-2]
    first = _value(before)
    second = _value(last)
    if before.key in ("a", "an") and last.key in _SCALES | _PARTS and last.key != "3rd":
        first = Fraction(1)
    if first is not None and last.key in _SCALES:
        return 2, first * _SCALES[last.key]
    if first is not None and last.key in _PARTS and before.text.isalpha():
        return 2, first / _PARTS[last.key]
    if second is None:
        return None
    if before.key in ("minus", "negative") and (len(words) == 2 or _value(words[-3]) is None):
        return 2, -second
    if 0 < second < 1 and "." not in last.text:
        count = 3 if before.key == "and" and len(words) > 2 else 2
        whole = _value(words[-count])
        if whole is not None and whole >= 1:
            return count, whole + second
    return None


def with_dates(words: Sequence[Word]) -> list[Word]:
    """The words, with each date as its day, its month's name and its year, in that order."""
    ordered = [part for word in words for part in _date_parts(word)]
    for index, word in enumerate(ordered):
        if word.key not in lexicon.MONTHS:
            continue
        month = word._replace(key=lexicon.MONTHS[word.key])
        before = index - 2 if index > 1 and ordered[index - 1].key == "of" else index - 1
        following = ordered[index + 1].key if index + 1 < len(ordered) else ""
        if before >= 0 and (day := _DAY.fullmatch(ordered[before].key)):
            ordered[index - 1] = ordered[index - 1]._replace(key="")  # drops the "of" of "4th of July"
            ordered[before] = _as_day(ordered[before], day)
            ordered[index] = month
        elif day := _DAY.fullmatch(following):
            ordered[index] = _as_day(ordered[index + 1], day)
            ordered[index + 1] = month
        elif following.isdigit():
            ordered[index] = month
    return [word for word in ordered if word.key]


def _as_day(word: Word, day: re.Match[str]) -> Word:
    return word._replace(key=str(int(day[1])))


def _date_parts(word: Word) -> list[Word]:
    if _DATE.fullmatch(word.key):
        with suppress(ValueError):
            date = parser.parse(word.key, dayfirst="." in word.key)
            month = parser.parserinfo.MONTHS[date.month - 1][-1].lower()
            return [word._replace(key=str(part)) for part in (date.day, month, date.year)]
    return [word]

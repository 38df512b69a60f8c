"""Split text into words that keep their character offsets, and give the form in which they are compared."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import NamedTuple

from anchorlens.text import lexicon

Chars = tuple[int, int]  # a stretch of text, as [start, end)

# `\w` leaves out combining marks, which would cut a decomposed "Dvořák" and most Indic words into pieces.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")
# These scripts have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"
_WORD = re.compile(
    rf"[{_UNSPACED}][{_MARKS}]*+"
    rf"|(?:(?<![^\s(])[-−])?\d++(?:,\d{{3}}(?!\d))*+(?:\.\d++)*+{_LETTER}*+"
    rf"|[^\W_]{_LETTER}*+(?:['’ʼ](?![sS]\b){_LETTER}++)*+(?:[+#]{{1,2}}(?![\w+#]))?"
    r"|&"
)
# Letters that Unicode does not decompose, then the accents and apostrophes to drop.
_FOLD = (
    str.maketrans("łøđðħı−", "loddhi-")
    | str.maketrans({"æ": "ae", "œ": "oe", "þ": "th", "&": "and"})
    | dict.fromkeys([*range(0x300, 0x370), *map(ord, "'’ʼʻ,")])
)
_DAY = re.compile(r"(\d{1,2})(?:st|nd|rd|th)?")
_AMOUNT = re.compile(r"\d{1,15}(?:\.\d{1,15})?")


class Word(NamedTuple):
    """A word, with its place in the text, its comparison form and the characters since the word before."""

    start: int
    end: int
    text: str
    key: str
    gap: str

    @property
    def capital(self) -> bool:
        return self.text[0].isupper()

    @property
    def numeric(self) -> bool:
        return self.key.lstrip("-")[:1].isdigit() or self.key in lexicon.NUMBERS

    @property
    def function(self) -> bool:
        """Whether this is a grammatical word. "US" and "WHO" are not."""
        if self.key == "s":
            return self.gap.endswith(("'", "’"))
        return self.key in lexicon.FUNCTION_WORDS and not (len(self.text) > 1 and self.text.isupper())

    @property
    def verb(self) -> bool:
        past = len(self.key) > 3 and self.key.endswith("ed") and not self.key.endswith(("eed", "hundred"))
        return not self.capital and (past or self.key in lexicon.VERBS)

    @property
    def attached(self) -> bool:
        """Whether it continues the phrase before it, with no comma, bracket or quotation mark between."""
        return self.gap.strip() in ("", ".") or self.gap in ("-", "–", "/", "'", "’")


def split_words(text: str, start: int = 0, end: int | None = None) -> list[Word]:
    """The words of `text[start:end]`, with offsets into `text`."""
    words = []
    for match in _WORD.finditer(text, start, len(text) if end is None else end):
        raw = match.group()
        key = (raw if raw.isascii() else unicodedata.normalize("NFKD", raw)).casefold().translate(_FOLD)
        words.append(Word(match.start(), match.end(), raw, key or raw, text[start : match.start()]))
        start = match.end()
    return words


def name_around(words: Sequence[Word], index: int) -> range:
    """The indices of the name that holds `words[index]`: capitalised words and links such as "of"."""
    first = last = index
    for i in range(index + 1, len(words)):
        word = words[i]
        if not _joins(words[i - 1], word):
            break
        if word.capital or word.key[0].isdigit() or (word.gap == "-" and last == i - 1 and not word.verb):
            last = i
        elif word.key not in lexicon.NAME_LINKS and word.text != "&":
            break
    for i in range(index - 1, -1, -1):
        word = words[i]
        if not _joins(word, words[i + 1]):
            break
        if word.capital and (i > 0 or not word.function or words[1].gap.startswith(".")):
            first = i
        elif word.key not in lexicon.NAME_LINKS and word.text != "&":
            break
    return range(first, last + 1)


def comparison_words(words: Sequence[Word]) -> list[Word]:
    """Join initials, write numbers in digits, put the day before the month and drop articles."""
    joined = _join_numbers(_join_initials(words))
    kept = [word for word, following in pairwise(joined) if not _is_article(word, following)]
    return _order_dates(kept + joined[-1:])


def normalize(text: str) -> str:
    """The comparison form: no case, accents, punctuation or articles. Bare symbols stay as typed."""
    return " ".join(word.key for word in comparison_words(split_words(text))) or text.strip()


def _joins(word: Word, following: Word) -> bool:
    ends_sentence = (
        following.gap.startswith(". ") and len(word.key) > 1 and word.key not in lexicon.ABBREVIATIONS
    )
    return following.attached and not ends_sentence


def _is_article(word: Word, following: Word) -> bool:
    if word.key != "a":
        return word.key in lexicon.ARTICLES
    # In "vitamin A is", "A-ha" and "A, I think" it is a letter.
    no_noun = following.key in lexicon.AUXILIARIES or following.key in ("it", "and", "or", "in", "of")
    return not (no_noun or following.gap[:1] in ("-", ",", "\n", "*"))


def _join_initials(words: Sequence[Word]) -> list[Word]:
    joined: list[Word] = []
    after_initial = False
    for word in words:
        initial = len(word.key) == 1 and word.key.isascii() and word.key.isalpha()
        if initial and after_initial and word.gap.strip() == ".":
            last = joined[-1]
            joined[-1] = last._replace(end=word.end, text=last.text + word.text, key=last.key + word.key)
        else:
            joined.append(word)
        after_initial = initial
    return joined


def _join_numbers(words: Sequence[Word]) -> list[Word]:
    joined: list[Word] = []
    previous = ""
    for word in words:
        value, total = lexicon.NUMBERS.get(word.key), None
        if joined and word.attached and _AMOUNT.fullmatch(joined[-1].key):
            before = Decimal(joined[-1].key)
            if word.key in lexicon.SCALES:
                scale = lexicon.SCALES[word.key]
                total = before - before % scale + before % scale * scale
            elif value and (previous in lexicon.SCALES or value < 10 < 19 < lexicon.NUMBERS.get(previous, 0)):
                total = before + value
        if total is not None:
            joined[-1] = joined[-1]._replace(end=word.end, key=f"{total.normalize():f}")
        elif value is not None:
            joined.append(word._replace(key=str(value)))
        else:
            joined.append(
                word._replace(key=lexicon.ORDINALS[word.key]) if word.key in lexicon.ORDINALS else word
            )
        previous = word.key
    return joined


def _order_dates(words: list[Word]) -> list[Word]:
    for i, word in enumerate(words):
        if word.key not in lexicon.MONTHS:
            continue
        month = word._replace(key=lexicon.MONTHS[word.key])
        before = i - 2 if i > 1 and words[i - 1].key == "of" else i - 1
        if before >= 0 and (day := _DAY.fullmatch(words[before].key)):
            words[before], words[i] = words[before]._replace(key=str(int(day[1]))), month
            if before == i - 2:
                words[i - 1] = words[i - 1]._replace(key="")
        elif i + 1 < len(words) and (day := _DAY.fullmatch(words[i + 1].key)):
            words[i], words[i + 1] = words[i + 1]._replace(key=str(int(day[1]))), month
    return [word for word in words if word.key]

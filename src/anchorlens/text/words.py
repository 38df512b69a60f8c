"""Split text into words that keep their character offsets. A number, with its sign and parts, is one word."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from anchorlens.text import lexicon

Chars = tuple[int, int]  # a stretch of text, as [start, end)

# `\w` leaves out combining marks, which would cut a decomposed "Dvořák" and most Indic words into pieces.
_MARKS = "".join(chr(code) for code in range(0x300, 0x3100) if unicodedata.category(chr(code))[0] == "M")
# These scripts have no spaces, so each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff"
_RAISED = "⁰¹²³⁴⁵⁶⁷⁸⁹"
_LETTER = rf"(?:[^\W_{UNSPACED}{_RAISED}]|[{_MARKS}])"
_NUMBER = rf"""
    (?: (?<![\w)\]%°.–-]) [-−–] [$€£¥]? )?
    (?: \\[dt]?frac \{{\d++\}} \{{\d++\}}
      | \d{{4}}-\d\d-\d\d (?!\d)
      | (?: \d{{1,3}} (?: [,\ \u00a0\u2009\u202f] \d{{3}} (?!\d) )++ | \d++ | (?<![\w.)\]"”]) (?=\.\d) )
        (?: [./]\d++ | :\d\d(?!\d) )*+
        (?: \ ?[x×*]\ ?10 (?=[\^⁻{_RAISED}]) )?
        (?: \^-?\d++ | \^\{{-?\d++\}} | (?<!\d{{4}}) ⁻?[{_RAISED}]++ )?    # after a year, it marks a footnote
    )
"""
# Text copied from a web page loses the spaces round its links: "byNorah Jones1", "in1966".
_RUN_ON = r"[a-z]{2,20}+(?=[A-Z][\w.]|\d{3})|[A-Za-z][a-z]{3,20}+(?=\d)"
_WORD = re.compile(
    rf"[{UNSPACED}][{_MARKS}]*+"
    rf"|(?x:{_NUMBER}){_LETTER}*+"
    rf"|{_RUN_ON}"
    rf"|[^\W_{_RAISED}]{_LETTER}*+(?:['’ʼ](?![sS]\b){_LETTER}++)*+(?:[+#]{{1,2}}(?![\w+#]))?"
    rf"(?:(?<![^\W\d]{{3}})[{_RAISED}]++)?"
    r"|&"
)
# Letters that Unicode does not decompose, then the accents, apostrophes and separators to drop.
_FOLD = (
    str.maketrans("łøđðħı−–⁄", "loddhi--/")
    | str.maketrans({"æ": "ae", "œ": "oe", "þ": "th", "&": "and"})
    | dict.fromkeys([*range(0x300, 0x370), *map(ord, "'’ʼʻ, $€£¥")])
)
_POWER = re.compile(rf"(?<=\d)(?=[⁻{_RAISED}])")
_LONGEST_NAME = 20  # words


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
        return self.key.lstrip("-.")[:1].isdigit() or self.key[0] == "\\" or lexicon.is_number(self.key)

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

    @property
    def stem(self) -> str:
        return _stem(self.key)


@lru_cache(maxsize=2**16)
def _stem(key: str) -> str:
    return re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", key) if key.isalpha() else key


def split_words(text: str, start: int = 0, end: int | None = None) -> list[Word]:
    """The words of `text[start:end]`, with offsets into `text`."""
    words = []
    for match in _WORD.finditer(text, start, len(text) if end is None else end):
        raw = match.group()
        if not raw:
            continue
        plain = raw if raw.isascii() else unicodedata.normalize("NFKD", _POWER.sub("^", raw))
        key = plain.casefold().translate(_FOLD)
        words.append(Word(match.start(), match.end(), raw, key or raw, text[start : match.start()]))
        start = match.end()
    return words


def abbreviates(text: str, start: int, end: int) -> bool:
    """Whether the mark at `text[start:end]` belongs to an initial, to "St." or to a title, and so ends no sentence."""
    if text[start:end] != ".":  # in a title, the sentence goes on in lower case
        return text[start] in ".!?" and bool(re.match(r" +[a-z,]", text[end : end + 4]))
    before = split_words(text, max(start - 6, 0), start)
    after = split_words(text, end, end + 12)
    if not before or not after:
        return False
    key = before[-1].key
    if key == "no":
        return after[0].key.isdigit()
    opens = (
        after[0].gap.isspace()
        and after[0].capital
        and after[0].function
        and text[after[0].end : after[0].end + 1] != "."
    )
    short = key in lexicon.ABBREVIATIONS or (len(key) == 1 and key.isalpha() and before[-1].text != "s")
    return (short or (key in lexicon.MONTHS and len(key) < 5 and after[0].numeric)) and not opens


def name_around(words: Sequence[Word], index: int) -> range:
    """The indices of the name that holds `words[index]`: capitalised words and links such as "of"."""
    first = last = index
    for i in range(index + 1, min(index + _LONGEST_NAME, len(words))):
        word = words[i]
        if not _joins(words[i - 1], word):
            break
        if word.capital or word.key[0].isdigit() or (word.gap == "-" and last == i - 1 and not word.verb):
            last = i
        elif word.key not in lexicon.NAME_LINKS and word.text != "&":
            break
    for i in range(index - 1, max(index - _LONGEST_NAME, -1), -1):
        word = words[i]
        if not _joins(word, words[i + 1]):
            break
        if word.capital and (i > 0 or not word.function or words[1].gap.startswith(".")):
            first = i
        elif word.key not in lexicon.NAME_LINKS and word.text != "&":
            break
    return range(first, last + 1)


def _joins(word: Word, following: Word) -> bool:
    initials = len(word.key) == 1 or (word.text.isupper() and word.end - word.start > len(word.text))
    ends_sentence = following.gap.startswith(". ") and not initials and word.key not in lexicon.ABBREVIATIONS
    return following.attached and not ends_sentence

"""The answer to a question that lists what may be answered: yes or no, a letter, or one of two options."""

import re
from collections.abc import Sequence

from anchorlens.text import lexicon
from anchorlens.text.asking import find_options, is_yes_no
from anchorlens.text.words import Word, name_around, split_words

_LETTER = re.compile(r"(?:^|(?<=\s))\(?([A-Ja-j])[.):]\s+")


def lettered_options(question: str) -> dict[str, str]:
    """The text of each option of a multiple-choice question, by its lower-case letter."""
    marks: list[re.Match[str]] = []
    for mark in _LETTER.finditer(question):
        if ord(mark[1].lower()) - ord("a") == len(marks):
            marks.append(mark)
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    texts = (
        question[mark.end() : end].partition("\n")[0].strip() for mark, end in zip(marks, ends, strict=False)
    )
    return dict(zip("abcdefghij", texts, strict=False)) if len(marks) > 1 else {}


def chosen_option(question: str, words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """The indices of the `words` that make the choice, if the question offers one."""
    if options := lettered_options(question):
        return _letter(words, options) or _option_text(words, options)
    return _yes_or_no(words, asked) or _one_of_two(words, asked)


def _letter(words: Sequence[Word], options: dict[str, str]) -> range | None:
    for i, word in enumerate(words):
        alone = i + 1 == len(words) or not words[i + 1].attached or words[i + 1].function
        is_article = word.key in ("a", "i") and not alone and not (i and word.capital)
        if word.key in options and not is_article and (word.capital or alone):
            return range(i, i + 1)
    return None


def _option_text(words: Sequence[Word], options: dict[str, str]) -> range | None:
    keys = [word.key for word in words]
    spelt = sorted(
        ([word.key for word in split_words(text)] for text in options.values()), key=len, reverse=True
    )
    found = (
        range(i, i + len(own)) for i in range(len(keys)) for own in spelt if keys[i : i + len(own)] == own
    )
    return next(filter(None, found), None)


def _yes_or_no(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    if not (is_yes_no(asked) or {"true", "false"} <= {word.key for word in asked}):
        return None
    for i, word in enumerate(words):
        alone = i + 1 == len(words) or not words[i + 1].attached
        if word.key in lexicon.VERDICTS and (i == 0 or alone):
            return range(i, i + 1)
    return None


def _one_of_two(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """The first option that is named on its own, and not in a repeated "A or B"."""
    options = find_options(asked)
    if not options:
        return None
    left, right = ({asked[i].key for i in option if not asked[i].function} for option in options)
    mentions: list[range] = []
    for i, word in enumerate(words):
        if word.key in left ^ right and not (mentions and i in mentions[-1]):
            own, stop = left if word.key in left else right, i + 1
            while stop < len(words) and words[stop].key in own:
                stop += 1
            name = name_around(words, i) if word.capital else range(i, stop)
            mentions.append(range(name.start, max(name.stop, stop)))
    if len(mentions) > 1:
        between = {word.key for word in words[mentions[0].stop : mentions[1].start]} - lexicon.ARTICLES
        if between in ({"and"}, {"or"}):
            mentions = mentions[2:]
    return mentions[0] if mentions else None

"""The answer to a question that lists what may be answered: yes or no, a letter, or one of two options."""

import re
from collections.abc import Sequence
from string import ascii_lowercase

from anchorlens.text import lexicon
from anchorlens.text.asking import find_options, is_yes_no
from anchorlens.text.last_question import last_question
from anchorlens.text.normalize import normalize
from anchorlens.text.words import Chars, Word, name_around, split_words

_LETTER = re.compile(r"(?:^|(?<=\s))\(?([A-Za-z])[.):]\s+")
_CUT_SHORT = 4  # with this many words, the start of an option names it
_BEFORE_LETTER = frozenset(("option", "choice", "answer", "letter", "probably"))
_AFTER_LETTER = frozenset(("is", "because", "since", "and", "or"))


def listed(question: str, choices: Sequence[str]) -> str:
    """The choices as the model sees them, unless the question lists them itself."""
    if len(lettered_options(question)) == len(choices) and all(text in question for text in choices):
        return ""
    return "\n".join(f"({letter.upper()}) {text}" for letter, text in lettered_options("", choices).items())


def as_shown(question: str, choices: Sequence[str] | None) -> str:
    """The question as the model sees it."""
    return "\n".join(filter(None, [question, listed(question, choices or ())]))


def whole_choice(text: str, start: int, options: dict[str, str]) -> Chars | None:
    """A reply that is one option and no more, even if that reads as a refusal, or as several sentences."""
    reply = text[start:].strip()
    first_line = reply.partition("\n")[0].strip()
    for said in (reply, first_line, first_line.rstrip(".")):
        if said and said.casefold() in map(str.casefold, options.values()):
            offset = text.index(said, start)
            return offset, offset + len(said.rstrip(".") or said)
    return None


def letter_of(said: str, options: dict[str, str], after: str = "") -> str | None:
    """The option that some words name. An option's own text wins over a letter, unless `after` marks it as one."""
    letter = said.lower().strip("(). ")
    if letter in options and re.match(r"\)|[.:] +\w", after):
        return letter
    tests = (
        lambda key, text: text.rstrip(".") == said.rstrip("."),
        lambda key, text: key == letter,
        lambda key, text: normalize(text) == normalize(said) != "",
        lambda key, text: len(said.split()) >= _CUT_SHORT and normalize(text).startswith(normalize(said)),
    )
    for test in tests:
        letters = [key for key, text in options.items() if test(key, text)]
        if len({options[key] for key in letters}) == 1:
            return letters[0]
    return None


def lettered_options(question: str, choices: Sequence[str] | None = None) -> dict[str, str]:
    """The text of each option by its lower-case letter: the `choices`, or else those that the last question lists."""
    if choices:
        return dict(zip(ascii_lowercase, choices, strict=False))
    marks: list[re.Match[str]] = []
    for mark in _LETTER.finditer(question, last_question(question).own[0]):
        if ord(mark[1].lower()) - ord("a") == len(marks):
            marks.append(mark)
    if len(marks) < 2:
        return {}
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    options = {}
    for mark, end in zip(marks, ends, strict=True):
        options[mark[1].lower()] = question[mark.end() : end].partition("\n")[0].strip()
    return options


def chosen_option(options: dict[str, str], words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """The indices of the `words` that make the choice, if the question offers one."""
    if not options:
        return _yes_or_no(words, asked) or _one_of_two(words, asked)
    letter = _letter(words, options)
    text = _option_text(words, options) or _truncated_option(words, options)
    # In "Vitamin C", the C is no letter.
    if letter and text and len(text) > 1 and letter.start in text:
        return text
    return letter or text


def _letter(words: Sequence[Word], options: dict[str, str]) -> range | None:
    for i, word in enumerate(words):
        after = words[i + 1] if i + 1 < len(words) else None
        alone = after is None or not after.attached or "." in after.gap
        if word.key not in options or not (word.capital or alone) or _is_initial(words, i):
            continue
        # "A" and "I" are also words, but an article is no capital inside a sentence.
        is_word = word.key in ("a", "i") and not alone and not (word.key == "a" and i)
        if not is_word or (after and after.key in _AFTER_LETTER):
            return range(i, i + 1)
    return None


def _is_initial(words: Sequence[Word], index: int) -> bool:
    """As in "D.C.", "C. S. Lewis" and "John F. Kennedy"."""
    word = words[index]
    before = words[index - 1] if index > 0 else None
    after = words[index + 1] if index + 1 < len(words) else None
    if before and len(before.key) == 1 and word.gap.strip() == ".":
        return True
    if after is None or after.gap.strip() != "." or not after.capital:
        return False
    if before and before.capital and word.gap == " " and before.key not in _BEFORE_LETTER:
        return True
    return len(after.key) == 1 and after.key not in ("a", "i")


def _option_text(words: Sequence[Word], options: dict[str, str]) -> range | None:
    """The first option that is written out. Of two that start at the same word, the longer."""
    keys = [word.key for word in words]
    spellings = sorted(map(_keys, options.values()), key=len, reverse=True)
    for start in range(len(keys)):
        for spelling in spellings:
            stop = start + len(spelling)
            if spelling and keys[start:stop] == spelling:
                return range(start, stop)
    return None


def _keys(text: str) -> list[str]:
    return [word.key for word in split_words(text)]


def _truncated_option(words: Sequence[Word], options: dict[str, str]) -> range | None:
    """A long option that the token limit has cut short."""
    keys = [word.key for word in words]
    if len(keys) >= _CUT_SHORT and any(_keys(text)[: len(keys)] == keys for text in options.values()):
        return range(len(keys))
    return None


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
    left = {asked[i].key for i in options[0] if not asked[i].function}
    right = {asked[i].key for i in options[1] if not asked[i].function}
    mentions: list[range] = []
    for i, word in enumerate(words):
        if word.key in left ^ right and not (mentions and i in mentions[-1]):
            option = left if word.key in left else right
            stop = i + 1
            while stop < len(words) and words[stop].key in option:
                stop += 1
            name = name_around(words, i) if word.capital else range(i, stop)
            mentions.append(range(name.start, max(name.stop, stop)))
    if len(mentions) > 1:
        between = {word.key for word in words[mentions[0].stop : mentions[1].start]} - lexicon.ARTICLES
        if between in ({"and"}, {"or"}):
            mentions = mentions[2:]
    return mentions[0] if mentions else None

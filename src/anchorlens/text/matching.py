"""Whether some words name a gold answer: by its own spelling, or in a shorter or longer form."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from anchorlens.text import lexicon
from anchorlens.text.normalize import comparison_words
from anchorlens.text.words import UNSPACED, Word, name_around, split_words

_NOTE = re.compile(r"(?<=\S) \([^()]*+\)\s*+$|^\([^()]*+\)[ -]++(?=\w)|, (?:who|which|when) .*+")
_EITHER = re.compile(r"(\w+ \w[\w ]{0,40}?) or (\w+ \w[\w ]{0,40})")
_LEAD = re.compile(r"(?:in|on|at|by|to|from|about|around|approximately|near|between) (?=\S)")
_NUMBER = re.compile(r"(.*\d)(?:st|nd|rd|th)?")
_YEARS = re.compile(r"\b(\d\d)(\d\d[–-])(\d\d)\b(?!-)")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class Alias(NamedTuple):
    """One way to write a gold answer."""

    text: str
    words: tuple[Word, ...]
    spelling: str

    @property
    def content(self) -> list[Word]:
        return content(self.words)

    @property
    def is_code(self) -> bool:
        """Whether it could be met by chance inside a longer answer, like "de", "IN" or "MAR"."""
        plain = "".join(word.key for word in self.words)
        short = len(plain) <= (3 if self.text.isupper() else 2)
        common = plain in lexicon.FUNCTION_WORDS or plain in lexicon.VERDICTS
        return plain.isascii() and plain.isalpha() and (short or common)


def read_aliases(answers: Sequence[str]) -> list[Alias]:
    """Each answer, and also: without a note or the "in" of "in 1969", with "1914–18" in full, and cut at an "or"."""
    bare = (_NOTE.sub("", text[lead.end() :] if (lead := _LEAD.match(text)) else text) for text in answers)
    spelt_out = (_YEARS.sub(r"\1\2\1\3", text) for text in answers)
    either = (part for text in answers if (pair := _EITHER.fullmatch(text)) for part in pair.groups())
    return [
        alias
        for text in dict.fromkeys([*answers, *bare, *spelt_out, *either])
        if (alias := _alias(text)).words
    ]


@lru_cache(maxsize=4096)
def _alias(text: str) -> Alias:
    words = comparison_words(split_words(text))
    return Alias(text, tuple(words), "".join(map(_piece, words)))


def content(words: Sequence[Word]) -> list[Word]:
    return [word for word in words if not word.function]


def _piece(word: Word) -> str:
    # Spacing is ignored ("bull nose", "bullnose"), but "1 2" must not become "12".
    number = _NUMBER.fullmatch(word.key)
    return f"{number[1]} " if number else word.key


def mentions(words: Sequence[Word], alias: Alias) -> Iterator[range]:
    """The runs of whole words that spell the alias, or its plural or singular."""
    target, last = alias.spelling, alias.words[-1]
    for start, word in enumerate(words):
        if target[0] != word.key[0]:
            continue
        spelt = ""
        for stop in range(start, min(len(words), start + len(target))):
            spelt += _piece(words[stop])
            common = not (last.capital and words[stop].capital and not last.text.isupper()) or stop > start
            if spelt == target or (common and _same_but_for_number(spelt, target)) or _runs_on(spelt, alias):
                yield range(start, stop + 1)
                break
            if len(spelt) > len(target):
                break


def _runs_on(spelt: str, alias: Alias) -> bool:
    """Whether a name of several words has only lost the space after it: "Sonu Nigamfor", "Jon LeBlanc1"."""
    rest = spelt.removeprefix(alias.spelling) if len(alias.words) > 1 and alias.words[-1].capital else spelt
    follows = rest in lexicon.FUNCTION_WORDS or rest in lexicon.VERBS or rest in lexicon.FILLERS
    return rest != spelt and len(alias.words[-1].key) > 3 and ((follows and len(rest) > 2) or rest == "1 ")


def _same_but_for_number(first: str, second: str) -> bool:
    short, long = sorted((first, second), key=len)
    plurals = (f"{short}s", f"{short}es" * short.endswith(("s", "x", "h", "o")), f"{short[:-1]}ies")
    return len(short) > 2 and short[-1].isalpha() and long in plurals


@cache
def _compounds() -> frozenset[str]:
    return frozenset(files("anchorlens.text").joinpath("compounds.txt").read_text("utf-8").splitlines())


def is_other_thing(words: Sequence[Word], match: range) -> bool:
    """Whether a neighbouring word makes the mention name something else: South Sudan, table tennis, Mexico City."""
    first, last = words[match.start], words[match[-1]]
    if not last.numeric and any(word.key == "per" for word in words[match.stop : match.stop + 1]):
        return True
    joined = match.stop < len(words) and words[match.stop].gap in (" ", "-") and len(match) == 1
    if joined and f"[{last.key}] {words[match.stop].key}" in _compounds():
        return True
    if not match.start or first.gap not in (" ", "-", ""):
        return False
    before = words[match.start - 1]
    if _UNSPACED.match(before.key):  # one character more makes another word, and several make a phrase
        return bool(_UNSPACED.match(first.key)) and match.start == 1
    renames = before.capital and first.capital and before.key in lexicon.NAME_CHANGERS
    if renames or before.key in ("square", "cubic"):
        return True
    return len(match) == 1 and any(
        f"{before.key} [{key}]" in _compounds() for key in (first.key, first.key.removesuffix("s"))
    )


def has_other_qualifier(
    before: Sequence[Word], alias: Alias, aliases: Sequence[Alias], known: set[str]
) -> bool:
    """Whether the words `before` make it "Canadian dollar", where the gold is "US dollar" and, for short, "dollar"."""
    is_short = any(
        other.spelling.endswith(alias.spelling) and len(other.words) > len(alias.words) for other in aliases
    )
    if not (before and is_short) or alias.words[0].numeric:
        return False
    last = before[-1]
    acts = last.verb or (last.key.endswith("ing") and not last.capital)
    neutral = acts or last.numeric or last.key in lexicon.TITLES | lexicon.PLAIN_ADJECTIVES
    if neutral or (alias.words[0].capital and not last.capital):
        return False
    allowed = [word for other in aliases for word in other.words]
    return not any(
        word.stem in known or any(same_name(word, one) for one in allowed) for word in content(before)
    )


def same_name(first: Word, second: Word) -> bool:
    """Equal, or an initial or a short form of the other, as "Ed" is of "Edmund"."""
    short, long = sorted((first.key, second.key), key=len)
    return first.stem == second.stem or (first.capital and second.capital and long.startswith(short))


def _nearly(first: Word, second: Word) -> bool:
    """Equal, or two spellings of one long name."""
    if first.stem == second.stem or len(first.key) < 6 or not (first.key + second.key).isalpha():
        return first.stem == second.stem
    return first.key[0] == second.key[0] and SequenceMatcher(None, first.key, second.key).ratio() > 0.82


def full_names(words: Sequence[Word], alias: Alias) -> Iterator[range]:
    """The names that are the alias but for a middle name, a title, an initial or a slip of spelling."""
    wanted = [word for word in alias.content if word.key not in lexicon.TITLES]
    if len(wanted) < 2 or not all(word.capital or word.key in lexicon.NAME_LINKS for word in wanted):
        return
    for stop, word in enumerate(words):
        if not (stop and word.capital and _nearly(word, wanted[-1])):
            continue
        first = max(name_around(words[max(stop - 4, 0) : stop + 1], min(stop, 4)).start + max(stop - 4, 0), 0)
        given = [one for one in content(words[first:stop]) if one.key not in lexicon.TITLES]
        fewer, more = sorted((given, wanted[:-1]), key=len)
        fits = [[same_name(one, other) or _nearly(one, other) for other in more] for one in fewer]
        exact = word.key == wanted[-1].key or any(one.key == other.key for one in fewer for other in more)
        agree = all(map(any, fits)) or _are_initials(fewer, more) or _are_initials(more, fewer)
        if fewer and agree and exact and more[0].key not in lexicon.NAME_CHANGERS:
            yield range(first, stop + 1)


def _are_initials(short: Sequence[Word], names: Sequence[Word]) -> bool:
    """Whether `short` is "J. M. W." and `names` are "Joseph" or "Joseph Mallord William"."""
    initials = "".join(word.key[0] for word in names)
    return len(short) == 1 and short[0].text.isupper() and short[0].key.startswith(initials)


def is_short_for(answer: Sequence[Word], alias: Alias, known: set[str], *, person: bool) -> bool:
    """Whether the answer is the part of the alias that tells: a surname, a count without its unit, a river's name."""
    gold, said = alias.content, content(answer)
    if alias.spelling.endswith("ia") and [word.key for word in said] == [f"{alias.spelling}n"]:
        return True  # a nationality, for its country
    shared = {word.stem for word in gold} & {word.stem for word in said}
    # A word may be misspelt or cut short only beside one that is exact.
    alike = _one_word if shared and min(len(gold), len(said)) > 1 else lambda a, b: a.stem == b.stem
    kept = [word for word in gold if any(alike(word, one) for one in said)]
    dropped = [word for word in gold if word not in kept and word.stem not in known]
    extra = [word for word in said if not any(alike(word, one) for one in gold) and word.stem not in known]
    says_nothing = all(word.stem in known or (len(word.key) == 1 and not word.numeric) for word in kept)
    if says_nothing or _contradicts(dropped, extra):
        return False
    titles = [
        word for word in gold if word.key in lexicon.TITLES and (word is not gold[-1] or len(word.key) == 2)
    ]
    telling = [word for word in dropped if word.key not in lexicon.PLACE_KINDS and word not in titles]
    if not telling:
        # "Science" is not "soil science", even where the question names soil.
        too_wide = len(kept) == 1 and gold[0] not in kept and not (kept[0].capital or kept[0].numeric)
        return not too_wide and (len(said) == len(kept) or len(kept) > 1 or not any(w.capital for w in extra))
    if all(word.numeric or word.key in lexicon.MONTHS for word in gold):  # a date, less exactly
        return gold[-1] in kept and len(gold[-1].key) == 4 and gold[0] not in kept and not extra
    if any(word.numeric for word in telling):
        return False
    if any(word.numeric for word in kept) and not any(word.capital for word in telling):
        units = [word for before, word in pairwise(said) if before.numeric and word in extra]
        return all(any(_one_word(unit, word, (1, 2, 3)) for word in telling) for unit in units)
    if not extra and _is_core(kept, telling, alias, person=person):
        return True
    # Most of a longer alias will do, but "Sri Lankan dollar" is not "Sri Lankan rupee".
    return (len(kept) > 2 or (len(kept) > 1 and gold[-1] in kept)) and len(kept) >= max(
        len(telling), len(extra)
    )


def _contradicts(dropped: Sequence[Word], extra: Sequence[Word]) -> bool:
    """Whether another name or number stands in the place of the alias's."""
    return (
        any(word.capital and word.key in lexicon.NAME_CHANGERS for word in (*dropped, *extra))
        or (any(word.numeric for word in extra) and any(word.numeric for word in dropped))
        or (any(word.capital or word.numeric for word in extra) and any(word.capital for word in dropped))
    )


def _one_word(first: Word, second: Word, lengths: Sequence[int] = (3,)) -> bool:
    """Whether they are nearly equal, or one abbreviates the other in so many letters: "Hrs", "Ltd"."""
    short, long = sorted((first.key, second.key), key=len)
    abbreviates = len(short) in lengths and short.isalpha() and len(long) > len(short) + 1
    return _nearly(first, second) or (abbreviates and bool(re.match(".*".join(short), long)))


def _is_core(kept: Sequence[Word], dropped: Sequence[Word], alias: Alias, *, person: bool) -> bool:
    """Whether `kept` is a surname, what stands before a comma or "and", or the core of a phrase cut from a text."""
    gold, is_phrase = alias.content, alias.text.partition(" ")[0] in lexicon.FUNCTION_WORDS
    after_comma = next((word for word in alias.words[1:] if "," in word.gap), None)
    if after_comma and dropped[0].start >= after_comma.start:
        return True
    following = next((word for word in alias.words if word.start > kept[-1].start), None)
    if (
        len(kept) > 1
        and kept == gold[: len(kept)]
        and following
        and following.function
        and following.key != "s"
    ):
        return len(kept) >= len(dropped)
    if all(word.capital for word in kept) and not any(word.capital for word in dropped):
        return is_phrase or gold[-1] in kept
    return gold[-1] in kept and (person or gold[0].key in lexicon.TITLES if gold[-1].capital else is_phrase)


def describes(words: Sequence[Word], alias: Alias, known: set[str]) -> bool:
    """Whether a statement has nearly all the words of a long alias, in any order."""
    gold = [word for word in alias.content if word.stem not in known]
    stems = {word.stem for word in words}
    missing = [word for word in gold if word.stem not in stems]
    if any(word.numeric or word.key in lexicon.MONTHS for word in gold) and len(gold) < 4:
        return False
    plain = sum(not (word.capital or word.numeric) for word in gold)
    listed = any(word.key == "and" or "," in word.gap for word in alias.words)
    if len(gold) < 2 or any(word.numeric for word in missing) or not (plain > 1 or listed):
        return False
    return 3 * len(missing) <= len(gold) * (plain > 1)

"""Whether some words name a gold answer: by its own spelling, or in a shorter or longer form."""

import os
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from functools import cache, lru_cache
from importlib.resources import files
from itertools import pairwise, permutations
from typing import NamedTuple

from anchorlens.text import lexicon
from anchorlens.text.normalize import comparison_words
from anchorlens.text.words import UNSPACED, Word, name_around, split_words

_NOTE = re.compile(r"(?<=\S) \([^()]*+\)\s*+$|^\([^()]*+\)[ -]++(?=\w)|, (?:who|which|when) .*+")
_EITHER = re.compile(r"(\w+ \w[\w ]{0,40}?) or (\w+ \w[\w ]{0,40})")
_NAME = r"[A-Z][\w.'’-]*+(?: [A-Z][\w.'’-]*+){1,4}+"
_DESCRIBED = re.compile(rf"(?:[\w.'’-]++ ){{0,4}}(?P<role>[a-z]++),? (?P<name>{_NAME})")
_CAST = re.compile(rf"({_NAME}) as (?:the |[A-Z])")
_LEAD = re.compile(r"(?:in|on|at|by|to|from|about|around|approximately|near|between) (?=\S)")
_NUMBER = re.compile(r"(.*\d)(?:st|nd|rd|th)?")
_YEARS = re.compile(r"\b(\d\d)(\d\d[–-])(\d\d)\b(?!-)")
_RUNS_ON = 8  # letters, in an alias that is known even with another word stuck to it
_AMOUNT = re.compile(r"(\d++(?:\.\d++)?)(?: ([a-z]++))?")
_RANGE = re.compile(rf"(\d++(?:\.\d++)?) {_AMOUNT.pattern}")
_NEGATIVE = lexicon.NEGATIONS | {"no", "without"}
_OPPOSITES = (
    ({"before"}, {"after"}),
    ({"above", "over"}, {"below", "under", "beneath"}),
    ({"for"}, {"against"}),
)
_LONGEST_TERM = 4  # words. A longer alias is a description, which may use synonyms
_ORDINAL = re.compile(r"jr|sr|junior|senior|(?=.)x{0,3}(?:ix|iv|v?i{0,3})")
_NAME_ENDING = re.compile(r"[aeo]|ia|[ln][ae]|in[ae]|(?:et|el|t)?[tl][ae]|son")
_LONGEST_FORM = 30  # words, of a shorter form
_SOUNDS = str.maketrans("cqz", "kks", "aeiouyjhw")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class Alias(NamedTuple):
    """One way to write a gold answer."""

    text: str
    words: tuple[Word, ...]
    spelling: str  # the words' keys, run together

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
    texts = list(answers)
    for answer in answers:
        lead = _LEAD.match(answer)
        without_lead = answer[lead.end() :] if lead else answer
        texts.append(_NOTE.sub("", without_lead))
    texts += [_YEARS.sub(r"\1\2\1\3", answer) for answer in answers]
    for answer in answers:
        if either := _EITHER.fullmatch(answer):
            texts += either.groups()
    for answer in answers:
        if (name := _DESCRIBED.fullmatch(answer)) and name["role"] not in lexicon.FUNCTION_WORDS:
            texts.append(name["name"])
        if cast := _CAST.match(answer):
            texts.append(cast[1])
    aliases = [_alias(text) for text in dict.fromkeys(texts)]
    return [alias for alias in aliases if alias.words]


@lru_cache(maxsize=4096)
def _alias(text: str) -> Alias:
    words = comparison_words(split_words(text))
    return Alias(text, tuple(words), "".join(map(_piece, words)))


def content(words: Sequence[Word]) -> list[Word]:
    """All but the grammatical words. "May" is a name, and so is "may" among numbers: the month."""
    has_number = any(word.numeric for word in words)

    def is_name(word: Word) -> bool:
        return word.key == "may" and (word.capital or has_number)

    return [word for word in words if not word.function or is_name(word)]


def _piece(word: Word) -> str:
    # Spacing is ignored ("bull nose", "bullnose"), but "1 2" must not become "12".
    number = _NUMBER.fullmatch(word.key)
    return f"{number[1]} " if number else word.key


def mentions(words: Sequence[Word], alias: Alias) -> Iterator[range]:
    """The runs of whole words that spell the alias, or its plural or singular."""
    target = alias.spelling
    last = alias.words[-1]
    for start, word in enumerate(words):
        # Text copied from a web page may have lost a space: "themedulla oblongata".
        has_article = len(target) >= _RUNS_ON and word.key.startswith(f"the{target[:3]}")
        if target[0] != word.key[0] and not has_article:
            continue
        spelt = ""
        for stop in range(start, min(len(words), start + len(target))):
            spelt += _piece(words[stop])
            if has_article and stop == start:
                spelt = spelt.removeprefix("the")
            # A name of one word has no plural: "Williams" is not "William".
            is_name = stop == start and last.capital and word.capital and not last.text.isupper()
            if (
                spelt == target
                or (not is_name and _same_but_for_number(spelt, target))
                or _runs_on(spelt, alias)
            ):
                yield range(start, stop + 1)
                break
            if not target.startswith(spelt):
                break


def rewordings(words: Sequence[Word], alias: Alias) -> Iterator[range]:
    """The alias with other small words or endings: "1985 to 1993" for "1985–1993", "season 2" for "second season"."""
    gold = [root(word) for word in alias.content]
    if not gold or len(gold) > _LONGEST_FORM or (len(gold) == 1 and len(gold[0]) < 5):
        return
    gold_is_name = all(word.capital for word in alias.content)
    orders = [gold]
    if len(gold) == 2 and sum(word.numeric for word in alias.content) == 1:
        orders.append(gold[::-1])
    indices = [i for i, word in enumerate(words) if not word.function]
    roots = [root(words[i]) for i in indices]
    for first in range(len(roots)):
        if roots[first : first + len(gold)] in orders:
            match = range(indices[first], indices[first + len(gold) - 1] + 1)
            named = words[match.start : match.stop]
            is_name = all(word.capital for word in named) or (gold_is_name and not alias.text.isupper())
            has_break = any("," in word.gap or word.key in ("or", "not") for word in named[1:])
            if not is_name and not has_break and len(match) <= len(gold) + 2:
                yield match


def root(word: Word) -> str:
    """The word without its ending. A unit is written short."""
    if word.numeric:
        return _piece(word)
    return lexicon.UNITS.get(word.stem, word.stem)


def _runs_on(spelt: str, alias: Alias) -> bool:
    """Whether a long alias has only lost the space after it: "Sonu Nigamfor", "Jon LeBlanc1"."""
    last = alias.words[-1]
    rest = spelt.removeprefix(alias.spelling)
    if rest == spelt or len(alias.spelling) < _RUNS_ON or len(last.key) <= 3 or not last.key.isalpha():
        return False
    is_word = rest in lexicon.FUNCTION_WORDS or rest in lexicon.VERBS or rest in lexicon.FILLERS
    is_no_ending = len(rest) > 2 or (rest in ("in", "is", "as", "of", "to", "by") and len(last.key) > 4)
    is_footnote = rest.strip().isdigit() and len(rest.strip()) <= 2
    return (is_word and is_no_ending) or is_footnote


def _same_but_for_number(first: str, second: str) -> bool:
    short, long = sorted((first, second), key=len)
    if len(short) <= 2 or not short[-1].isalpha():
        return False
    if short.endswith(("s", "x", "h", "o")) and long == f"{short}es":
        return True
    return long in (f"{short}s", f"{short[:-1]}ies")


@cache
def _compounds() -> frozenset[str]:
    return frozenset(files("anchorlens.text").joinpath("compounds.txt").read_text("utf-8").splitlines())


def is_other_thing(words: Sequence[Word], match: range) -> bool:
    """Whether a neighbouring word makes the mention name something else: South Sudan, table tennis, Mexico City."""
    first = words[match.start]
    last = words[match[-1]]
    if match.stop < len(words):
        after = words[match.stop]
        if after.key == "per" and not last.numeric:
            return True
        if len(match) == 1 and after.gap in (" ", "-") and f"[{last.key}] {after.key}" in _compounds():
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
    for word in content(before):
        if word.stem in known or any(same_name(word, gold_word) for gold_word in allowed):
            return False
    return True


def same_name(first: Word, second: Word) -> bool:
    """Equal, or an initial or a short form of the other, as "Ed" is of "Edmund" but not "Daniel" of "Danielle"."""
    short, long = sorted((first.key, second.key), key=len)
    if not (first.capital and second.capital and long.startswith(short)):
        return _same_word(first, second)
    return short == long or not (_ORDINAL.fullmatch(long) or (len(short) > 1 and _are_two_names(short, long)))


def _same_word(first: Word, second: Word) -> bool:
    return first.stem == second.stem and not _are_two_names(
        first.key, second.key, first.capital or second.capital
    )


def _are_two_names(first: str, second: str, are_names: bool = True) -> bool:
    """Whether they differ by an ending that makes another name: Paul and Paula, or Francis and Frances."""
    length = len(os.path.commonprefix([first, second]))  # noqa: RUF071 - no paths
    endings = {first[length:], second[length:]}
    if not are_names or first == second:
        return False
    if "" not in endings:
        last_letters = {first[-1], second[-1]}
        has_other_vowel = len(last_letters) > 1 and not (
            last_letters <= set("eiy") or last_letters.isdisjoint("aeo")
        )
        return has_other_vowel or endings == {"is", "es"}
    return bool(_NAME_ENDING.fullmatch(max(endings))) or (max(endings) == "n" and first[length - 1] == "a")


def _nearly(first: Word, second: Word, *, surname: bool = False) -> bool:
    """Equal, or two spellings of one word: they sound alike, or differ by one slip inside a long word."""
    if _same_word(first, second) or (surname and len(first.key) > 5 and first.stem == second.stem):
        return True
    short, long = sorted((first.key, second.key), key=len)
    if not 5 < len(long) < 40 or not (short + long).isalpha() or _are_two_names(short, long):
        return False
    if short[0] != long[0]:
        return False
    matcher = SequenceMatcher(None, short, long)
    if _consonants(short) == _consonants(long):
        return matcher.ratio() >= 0.75
    edits = [edit for edit in matcher.get_opcodes() if edit[0] != "equal"]
    # Short first names are too like each other: Gerald and Gerard.
    is_long = len(long) > 8 or (surname and len(short) < len(long) > 6)
    is_slip = len(edits) == 1 and matcher.ratio() > 0.85 and short[-1] == long[-1]
    is_swap = sorted(short) == sorted(long) and short[:3] == long[:3] and matcher.ratio() > 0.8
    return (is_long and is_slip and len(long) - len(short) < 2) or is_swap


def _consonants(key: str) -> str:
    """What the spellings of a name share: Tchaikovsky and Tschaikowski, Stephen and Steven."""
    sounds = re.sub("ph|v", "f", key.replace("x", "ks")).translate(_SOUNDS)
    return re.sub(r"(.)\1+", r"\1", re.sub("tsk", "tk", sounds))


def ordinals(words: Sequence[Word]) -> Iterator[tuple[int, str]]:
    """The index of each name that has a regnal number, "Jr." or "Sr." after it, and which it has."""
    for index, (name, word) in enumerate(pairwise(words)):
        is_pronoun = word.key == "i" and not (word.gap == " " and (name.capital or word is words[-1]))
        if _ORDINAL.fullmatch(word.key) and not is_pronoun:
            yield index, {"junior": "jr", "senior": "sr"}.get(word.key, word.key)


def full_names(words: Sequence[Word], alias: Alias) -> Iterator[range]:
    """The names that are the alias but for a middle name, a title, an initial or a slip of spelling."""
    gold = [word for word in alias.content if not _is_title(word)]
    if len(gold) < 2 or not all(word.capital or word.key in lexicon.NAME_LINKS for word in gold):
        return
    for last, surname in enumerate(words):
        if not (last > 0 and surname.capital and _nearly(surname, gold[-1], surname=True)):
            continue
        earliest = max(
            i for i in range(max(last - 4, 0), last + 1) if i in (0, last - 4) or "/" in words[i].gap
        )
        first = earliest + name_around(words[earliest : last + 1], last - earliest).start
        given_names = [word for word in content(words[first:last]) if not _is_title(word)]
        fewer, more = sorted((given_names, gold[:-1]), key=len)
        if not fewer or more[0].key in lexicon.NAME_CHANGERS:
            continue
        has_exact_word = surname.key == gold[-1].key or any(
            name.key == other.key for name in fewer for other in more
        )
        matched = [any(same_name(name, other) or _nearly(name, other) for other in more) for name in fewer]
        agree = all(matched) or _are_initials(fewer, more) or _are_initials(more, fewer)
        if agree and has_exact_word:
            yield range(first, last + 1)


def _is_title(word: Word) -> bool:
    """The initials "M. S." are no "Ms"."""
    return word.key in lexicon.TITLES and word.end - word.start == len(word.text)


def _are_initials(short: Sequence[Word], names: Sequence[Word]) -> bool:
    """Whether `short` is "J. M. W." and `names` are "Joseph" or "Joseph Mallord William"."""
    initials = "".join(word.key[0] for word in names)
    return len(short) == 1 and short[0].text.isupper() and short[0].key.startswith(initials)


def is_short_for(answer: Sequence[Word], alias: Alias, known: set[str], *, person: bool) -> bool:
    """Whether the answer is the telling part of the alias: a surname, a count without its unit, a river's name."""
    gold = alias.content
    said = content(answer)
    if alias.spelling.endswith("ia") and [word.key for word in said] == [f"{alias.spelling}n"]:
        return True  # a nationality, for its country
    shared = {word.stem for word in gold} & {word.stem for word in said}
    # A word may be misspelt or cut short only beside one that is exact.
    alike = _one_word if shared and min(len(gold), len(said)) > 1 else _same_stem
    if not shared or min(len(gold), len(said)) > _LONGEST_FORM:
        return False
    kept = [word for word in gold if any(alike(word, said_word) for said_word in said)]
    dropped = sorted(word for word in set(gold).difference(kept) if word.stem not in known)
    unmatched = [word for word in said if not any(alike(word, gold_word) for gold_word in gold)]
    extra = [word for word in unmatched if word.stem not in known]
    says_nothing = all(word.stem in known or (len(word.key) == 1 and not word.numeric) for word in kept)
    if says_nothing or _contradicts(dropped, extra, uncased=not any(word.capital for word in answer)):
        return False
    titles = [
        word for word in gold if word.key in lexicon.TITLES and (word is not gold[-1] or len(word.key) == 2)
    ]
    telling = [word for word in dropped if word.key not in lexicon.PLACE_KINDS and word not in titles]
    if not telling:
        # "Science" is not "soil science", even where the question names soil.
        if len(kept) == 1 and gold[0] not in kept and not (kept[0].capital or kept[0].numeric):
            return False
        return len(said) == len(kept) or len(kept) > 1 or not any(word.capital for word in extra)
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
    keeps_enough = len(kept) > 2 or (len(kept) > 1 and gold[-1] in kept)
    return keeps_enough and len(kept) >= max(len(telling), len(extra))


def says_otherwise(words: Sequence[Word], alias: Alias) -> bool:
    """Whether words that share most of the alias still differ from it where it matters."""
    return _reverses(words, alias) or _replaces_word(words, alias)


def _reverses(words: Sequence[Word], alias: Alias) -> bool:
    """Whether the words lack the alias's "not", say "before" for its "after", or come from where it goes."""
    gold = {word.key for word in alias.words if not word.capital or word is alias.words[0]}
    said = {word.key for word in words}
    if gold & _NEGATIVE and not said & _NEGATIVE:
        return True
    if _following(alias.words, "to") & (_following(words, "from") - _following(words, "to")):
        return True
    sides = (order for pair in _OPPOSITES for order in permutations(pair))
    return any(gold & side and said & other and not said & side for side, other in sides)


def _following(words: Sequence[Word], key: str) -> set[str]:
    return {word.key for before, word in pairwise(words) if before.key == key}


def _replaces_word(words: Sequence[Word], alias: Alias) -> bool:
    """Whether another word stands in the place of one of a term's: "white blood cells" for "red blood cells"."""
    if len(alias.content) > _LONGEST_TERM:
        return False
    gold_roots = {root(word) for word in alias.words}
    said_roots = {root(word) for word in words}
    beside: dict[tuple[str, int], list[Word]] = {}
    for kept, other, side in _neighbours(words):
        if root(other) not in gold_roots:
            beside.setdefault((root(kept), side), []).append(other)
    for kept, missing, side in _neighbours(alias.words):
        others = beside.get((root(kept), side), [])
        if root(missing) in said_roots or missing.capital or missing.numeric or not others:
            continue
        if not any(_one_word(missing, other, (1, 2, 3)) for other in others):
            return True
    return False


def _neighbours(words: Sequence[Word]) -> Iterator[tuple[Word, Word, int]]:
    """Each word, with a content word that is joined to it and the side on which that stands."""
    for first, second in pairwise(words):
        if second.attached and not (first.function or second.function):
            yield first, second, 1
            yield second, first, -1


def is_in_range(answer: Sequence[Word], alias: Alias, *, start_will_do: bool) -> bool:
    """Whether the alias is a range, and the answer an amount within it or the year in which it starts."""
    ends = _RANGE.fullmatch(" ".join(root(word).strip() for word in alias.content))
    said = _AMOUNT.fullmatch(" ".join(root(word).strip() for word in content(answer)))
    if not ends or not said or not re.search(r"[-–]|\b(?:to|until|between)\b", alias.text):
        return False
    if re.fullmatch(r"[12]\d{3}", ends[1]) and ends[3] in (None, "season"):
        return start_will_do and said[1] == ends[1] and int(ends[1]) < float(ends[2])
    return bool(ends[3]) and said[2] == ends[3] and float(ends[1]) <= float(said[1]) <= float(ends[2])


def _same_stem(first: Word, second: Word) -> bool:
    return first.stem == second.stem


def _contradicts(dropped: Sequence[Word], extra: Sequence[Word], *, uncased: bool) -> bool:
    """Whether another name or number stands in the place of the alias's."""
    return (
        any(word.capital and word.key in lexicon.NAME_CHANGERS for word in (*dropped, *extra))
        or (any(word.numeric for word in extra) and any(word.numeric for word in dropped))
        or (
            any(word.capital or word.numeric or uncased for word in extra)
            and any(word.capital for word in dropped)
        )
    )


def _one_word(first: Word, second: Word, lengths: Sequence[int] = (3,)) -> bool:
    """Whether they are nearly equal, or one abbreviates the other in so many letters: "Hrs", "Ltd"."""
    short, long = sorted((first.key, second.key), key=len)
    if len(short) in lengths and short.isalpha() and len(long) > len(short) + 1:
        if (first.capital or second.capital) and re.search("[aeiouy]", short):  # Jon is no Jason
            return long.startswith(short) and not _are_two_names(short, long)
        return bool(re.match(".*".join(short), long))
    return _nearly(first, second)


def _is_core(kept: Sequence[Word], dropped: Sequence[Word], alias: Alias, *, person: bool) -> bool:
    """Whether `kept` is a surname, what stands before a comma or "and", or the core of a phrase cut from a text."""
    gold = alias.content
    is_phrase = alias.text.partition(" ")[0] in lexicon.FUNCTION_WORDS
    after_comma = next((word for word in alias.words[1:] if "," in word.gap), None)
    if after_comma and dropped[0].start >= after_comma.start:
        return True
    following = next((word for word in alias.words if word.start > kept[-1].start), None)
    is_opening = len(kept) > 1 and kept == gold[: len(kept)]
    if is_opening and following and following.function and following.key != "s":
        return len(kept) >= len(dropped)
    if all(word.capital for word in kept) and not any(word.capital for word in dropped):
        return is_phrase or gold[-1] in kept
    if gold[-1] not in kept:
        return False
    if gold[-1].capital:
        return person or gold[0].key in lexicon.TITLES
    return is_phrase


def describes(words: Sequence[Word], alias: Alias, known: set[str]) -> bool:
    """Whether a statement has nearly all the words of a long alias, in any order."""
    gold = [word for word in alias.content if word.stem not in known]
    roots = {root(word) for word in words}
    missing = [word for word in gold if root(word) not in roots]
    if any(word.numeric or word.key in lexicon.MONTHS for word in gold) and len(gold) < 4:
        return False
    if len(gold) < 2 or any(word.numeric for word in missing):
        return False
    common_words = sum(not (word.capital or word.numeric) for word in gold)
    if common_words > 1 or (common_words and not any(word.capital or word is gold[-1] for word in missing)):
        return 3 * len(missing) <= len(gold)
    # A list of names may come in any order, but must be whole.
    is_list = any(word.key == "and" or "," in word.gap for word in alias.words)
    return is_list and not missing

"""A list of guesses where one answer is asked for. "Austin, Texas, USA" is one answer, and no such list."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from anchorlens.text import lexicon
from anchorlens.text.answers import is_frame
from anchorlens.text.asking import asked_words, question_word
from anchorlens.text.phrases import overlaps
from anchorlens.text.reply import Reply
from anchorlens.text.words import Chars, Word, abbreviates, split_words

_NUMBERING = re.compile(r"(?:^|(?<=[\s(]))(?:\d\d?[.)]|[A-Fa-f]\))(?= +\S)|^ *+[-*](?= )", re.MULTILINE)
_DATE_COMMA = re.compile(rf"(?i)\b((?:{'|'.join(lexicon.MONTHS)})\.?(?: \d\d?\w{{0,2}})? ?),(?= \d{{4}})")
_DASH = re.compile(r"(?<=\w) [-–—] (?=\w)")
_BREAK = re.compile(r"[\n•]|[.?]\s")
_SEPARATOR = re.compile(rf"[,;/|、]|{_BREAK.pattern}")
_LINE_END = re.compile(r"""[*"”.? ]*+(?:[\n•(]|$|(?<=[.?] ))""")
_LONGEST_ITEM = 5  # words
_SEVERAL = frozenset(("are", "were", "list", "both", "all", "some", "two", "three", "four", "five", "people"))
# After one of these, "A or B" is two names for one thing, or one rough number.
_ONE_THING = re.compile(r"\b(?:known|called|named|referred|about|around|approximately)\b")


class _Item(NamedTuple):
    words: list[Word]
    link: str  # the marks and small words between it and the item before
    end: int  # after any regions that follow it, as in "Austin, Texas"

    @property
    def span(self) -> Chars:
        return self.words[0].start, self.end

    @property
    def kind(self) -> str:
        if all(word.numeric or word.key in lexicon.MONTHS or not word.capital for word in self.words):
            return "number" if any(word.numeric for word in self.words) else "noun"
        return "name" if self.words[-1].capital or self.words[-1].numeric else "noun"


class Guesses(NamedTuple):
    """The items of a list. With `first_stands`, it may as well be an answer and a remark on it."""

    items: Sequence[Chars] = ()
    first_stands: bool = False


def find_guesses(reply: Reply, span: Chars) -> Guesses:
    """The list that holds the exact answer, or that its words lead to, if the question asks for one thing."""
    asked = split_words(reply.question)
    if not reply.statements or _asks_for_several(asked):
        return Guesses()
    text = _NUMBERING.sub(lambda match: "•" * len(match[0]), _DATE_COMMA.sub(r"\1 ", reply.text))
    if len(_DASH.findall(text)) > 1:  # one dash only sets off a remark
        text = _DASH.sub(" , ", text)
    start = reply.statements[0][0]
    words = split_words(text, start, reply.statements[-1][1])
    items = _with_addresses(_items(text, words, {word.stem for word in asked}))
    run = _run_at(text, items, span)
    if len(run) < 2:
        return Guesses()
    spans = [item.span for item in run]
    links = " ".join(item.link for item in run[1:])
    is_alone = len(run) == len(items) or (":" in run[0].link and run[-1] is items[-1])
    is_bare = is_alone and not any(word.verb or word.key in lexicon.COPULAS for word in words)
    is_noun = run[-1].kind == "noun"
    articles = len(re.findall(r"\b(?:an?|the)\b", links))
    if is_noun and (not is_alone or len(run) < 3 or 0 < articles < len(run) - 1):  # "Tin, a soft, grey metal"
        return Guesses()
    if re.search(r"\band\b", links):  # in a sentence, that asserts them all
        is_open = is_bare or text[: spans[0][0]].lower().endswith("one of ")
        return Guesses(spans if is_open and len(run) > 2 and not is_noun else ())
    is_marked = bool(re.search(r"\bor\b|[/|]" if is_alone else r"\bor\b", links)) or (
        "•" in links and "•" in text[: spans[0][0]]
    )
    has_region = run[-1].end > run[-1].words[-1].end
    asks_for_place = any(word.key in lexicon.PLACE_QUESTIONS for word in asked)
    if len(run) > 2:
        may_be_address = asks_for_place and (has_region or not is_alone) and not _BREAK.search(links)
        return Guesses(spans if is_marked or not may_be_address else ())
    is_afterthought = (
        "(" in links or ", or" in links or any(word.key in lexicon.FILLERS for word in split_words(links))
    )
    if is_afterthought or _ONE_THING.search(text, start, spans[0][0]):
        return Guesses()
    are_alike = run[0].kind == "number" or region_level(run[0].words) == region_level(run[1].words) > 0
    if is_marked or (is_alone and are_alike and not _BREAK.search(links)):
        return Guesses(spans)
    # The second of two names may be the first one's town, or who "The Bard" is.
    is_plain = is_alone and not (has_region or asks_for_place) and text[: spans[0][0]].split()[-1:] != ["The"]
    return Guesses(spans if is_plain else (), first_stands=True)


def _asks_for_several(asked: Sequence[Word]) -> bool:
    """Whether it asks in the plural, or asks twice."""
    keys = [word.key for word in asked]
    if any(first == "and" and second in lexicon.QUESTION_WORDS for first, second in pairwise(keys)):
        return True
    opening = keys[question_word(asked) or 0 :][:4]
    if "many" in opening or opening[:1] == ["when"]:
        return False
    nouns = [keys[i] for i in asked_words(asked, range(len(asked))) if not asked[i].verb]
    is_plural = opening[:1] != ["who"] and any(re.search(r"[^siu]s$", noun) for noun in nouns)
    return is_plural or not _SEVERAL.isdisjoint(opening)


def _items(text: str, words: Sequence[Word], known: set[str]) -> Iterator[_Item]:
    """The stretches of new words, between marks and grammatical words."""
    item: list[Word] = []
    link = ""
    for word, following in pairwise([*words, *words[-1:]]):
        is_initial = (
            bool(item) and word.gap in (".", ". ") and abbreviates(text, item[-1].end, item[-1].end + 1)
        )
        is_cut = bool(_SEPARATOR.search(word.gap) or re.search("[(:]", word.gap))
        is_cut = is_cut and not (is_initial or word.key in lexicon.NAME_ENDINGS)
        goes_on = bool(item) and not is_cut
        in_name = goes_on and item[-1].capital and (word.capital or word.key in lexicon.NAME_LINKS)
        is_echo = word.stem in known and not (word.capital or word.numeric or goes_on)
        is_small = is_frame(word) or word.verb or is_echo
        is_small = is_small and not (in_name and following.capital) and word.text != "May"
        if item and (is_cut or is_small):
            yield _Item(item, link, item[-1].end)
            item = []
            link = ""
        if not item:
            link += word.gap + (word.key if is_small else "")
        if not is_small:
            item.append(word)
    if item:
        yield _Item(item, link, item[-1].end)


def _with_addresses(items: Iterable[_Item]) -> list[_Item]:
    """The items, with each region joined to the smaller place before it."""
    joined: list[_Item] = []
    level = 0
    for item in items:
        smaller = level
        level = region_level(item.words)
        if joined and item.link.strip(". ") == "," and level > smaller:
            joined[-1] = joined[-1]._replace(end=item.end)
        else:
            joined.append(item)
    return joined


def _run_at(text: str, items: Sequence[_Item], span: Chars) -> list[_Item]:
    """The longest list of items that touches `span`, or that follows it after a colon."""
    runs: list[list[_Item]] = []
    for item in items:
        if runs and _continues(text, runs[-1], item):
            runs[-1].append(item)
        else:
            runs.append([item])
    touching = [index for index, run in enumerate(runs) if overlaps(span, [item.span for item in run])]
    if not touching:
        return []
    after = [run for run in runs[touching[-1] + 1 : touching[-1] + 2] if ":" in run[0].link]
    # What follows "Canberra:" is about Canberra.
    leads_on = after and runs[touching[-1]][-1].kind == "noun"
    return after[0] if leads_on else max((runs[index] for index in touching), key=len)


def _continues(text: str, run: Sequence[_Item], item: _Item) -> bool:
    """Whether the item is of the list's kind, and is set off as the others are."""
    keys = {word.key for word in split_words(item.link)} - lexicon.ARTICLES - lexicon.FILLERS
    is_listed = keys <= {"or", "and"} and ":" not in item.link and bool(keys or _SEPARATOR.search(item.link))
    # A list of nouns opens with a capital.
    is_alike = item.kind == run[-1].kind or (item.kind == "noun" and len(run) == len(run[0].words) == 1)
    if not (is_listed and is_alike) or max(len(item.words), len(run[-1].words)) > _LONGEST_ITEM:
        return False
    on_new_line = bool(_BREAK.search(item.link))
    if len(run) > 1 and on_new_line != bool(_BREAK.search(run[-1].link)):
        return False
    return not on_new_line or bool(_LINE_END.match(text, item.end))


def region_level(words: Sequence[Word]) -> int:
    """How large a region the words name: from 1 for a county to 4 for a continent. 0 if they name none."""
    name = " ".join(word.key for word in words)
    if all(len(word.key) == 1 for word in words):
        name = name.replace(" ", "")
    if name in _regions():
        return _regions()[name]
    if words[-1].key in ("republic", "empire"):
        return 3
    is_code = len(name) <= 3 and words[0].text.isupper()
    return int(is_code or name.endswith("shire") or any(word.key in lexicon.REGION_KINDS for word in words))


@cache
def _regions() -> dict[str, int]:
    """The file has a line each of states, countries and continents."""
    lines = files("anchorlens.text").joinpath("regions.txt").read_text("utf-8").splitlines()
    return {name: level for level, line in enumerate(lines, 2) for name in line.split(", ")}

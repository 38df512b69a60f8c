"""Choose, by rule, the words that a question is about."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from anchorlens.text import lexicon
from anchorlens.text.asking import find_options, noun_chunks
from anchorlens.text.words import Word, name_around

_QUOTED = re.compile(r"""(?<!\w)(?:["“]{1,3}+[^"“”]{1,80}+["”]|['‘`]\S.{0,79}?['’`](?!\w))""")
# More subjects are added up to this share of the words. The rest must be enough for the random control.
_MOST_BLOCKED = 0.4
# With no capitals to show where a name ends, it takes more words to be sure of it.
_MOST_BLOCKED_UNCASED = 0.6
_LONGEST_TITLE = 8  # words
_MOST_NAMES = 3
_MOST_WORDS = 6
_TITLE_LINKS = lexicon.ARTICLES | {"with", "for", "in", "on", "at", "to", "and", "of"}


def subject_words(question: str, words: Sequence[Word], free: Sequence[int]) -> list[int]:
    """Among `free`: the likeliest subject, and the next ones for as long as there is room."""
    allowed = set(free)
    if options := find_options(words):
        both = [i for option in options for i in option if i in allowed]
        if both:
            return both
    ranked: list[Sequence[int]] = list(_quoted(question, words))
    if any(word.capital for word in words):
        ranked += _cased(words, free)
        most = min(_MOST_BLOCKED * len(words), _MOST_WORDS)
    else:
        ranked += _uncased(words, free)
        most = _MOST_BLOCKED_UNCASED * len(words)
    room = most - (len(words) - len(free))
    chosen: set[int] = set()
    for candidate in ranked:
        with_candidate = chosen | allowed.intersection(candidate)
        if not chosen or len(with_candidate) <= room:
            chosen = with_candidate
    return sorted(chosen) or list(free[-1:])


def in_titles(question: str, words: Sequence[Word]) -> set[int]:
    """The words of quoted titles and of longer names, which the property must not cut."""
    names = [name for name in _names(words) if name.start and not all(words[i].capital for i in name)]
    return {i for title in (*_quoted(question, words), *names) for i in title}


def _quoted(question: str, words: Sequence[Word]) -> Iterator[list[int]]:
    # A field quoted in CSV style has one more pair of quotation marks around it all.
    start = 1 if question.startswith('"') and '""' in question else 0
    index = 0
    for match in _QUOTED.finditer(question, start):
        inside = []
        while index < len(words) and words[index].start < match.end():
            if words[index].start >= match.start():
                inside.append(index)
            index += 1
        if len(inside) <= _LONGEST_TITLE:  # a longer one is a saying
            yield inside


def _names(words: Sequence[Word]) -> list[range]:
    names: list[range] = []
    for i, word in enumerate(words):
        if not word.capital or (names and i in names[-1]):
            continue
        opens_sentence = i == 0 or "." in word.gap
        if not (word.function and opens_sentence):
            names.append(name_around(words, i))
    return names


def _cased(words: Sequence[Word], free: Sequence[int]) -> list[Sequence[int]]:
    """Names, from the weightiest. With no name, the longest noun phrase."""
    names = _names(words)
    if not names:
        return [_longest_phrase(words, free)]
    ranked = sorted(names, key=lambda name: -_weight(words, name))
    best = list(_with_neighbours(words, ranked[0]))
    for link in _links(words, names):
        if ranked[0].start in link:
            best += link
    others = [name for name in ranked[1:_MOST_NAMES] if _weight(words, name) > 0.5]
    return [best, *others]


def _longest_phrase(words: Sequence[Word], free: Sequence[int]) -> list[int]:
    phrases: list[list[int]] = []
    for chunk in noun_chunks(words, [i for i in free if not words[i].function]):
        between = [word.key for word in words[phrases[-1][-1] + 1 : chunk[0]]] if phrases else []
        if between in (["of"], ["of", "the"], ["and"], ["s"]):
            phrases[-1] += range(phrases[-1][-1] + 1, chunk[-1] + 1)
        else:
            phrases.append(chunk)
    return max(reversed(phrases), key=len, default=[])[-_LONGEST_TITLE:]


def _weight(words: Sequence[Word], name: range) -> float:
    """Longer names win. Dates, "which *African* country" and a first word, capital anyway, come last."""
    if words[name.start].key in lexicon.MONTHS and (len(name) == 1 or words[name[-1]].numeric):
        return 0
    if len(name) == 1 and (name.start == 0 or words[name.start - 1].key in lexicon.QUESTION_WORDS):
        return 0.5
    if len(name) == 1 and _noun_follows(words, name.stop):
        return 0.75
    return min(len(name), 3)


def _noun_follows(words: Sequence[Word], index: int) -> bool:
    return index < len(words) and words[index].attached and not (words[index].function or words[index].verb)


def _with_neighbours(words: Sequence[Word], name: range) -> range:
    """With the year of "the 1966 Cup Final", and the noun of "Norse gods"."""
    if name.start == 0:
        return name
    start = name.start
    stop = name.stop
    if words[start - 1].key.isdigit() and words[start].attached:
        start -= 1
    if len(name) == 1 and _noun_follows(words, stop):
        stop += 1
    return range(start, stop)


def _links(words: Sequence[Word], names: Sequence[range]) -> Iterator[Sequence[int]]:
    """Pairs of names that may be one: "Interview with the Vampire", "Fallout: New Vegas"."""
    for first, second in pairwise(names):
        between = words[first.stop : second.start]
        marks = "".join(word.gap for word in words[first.stop : second.start + 1]).strip()
        keys = [word.key for word in between]
        if keys == ["and"] and len(second) > 1:  # two names, which are asked about together
            yield [*first, *second]
        elif (len(keys) <= 2 and not marks and _TITLE_LINKS.issuperset(keys)) or (marks == ":" and not keys):
            yield range(first.start, second.stop)


def _uncased(words: Sequence[Word], free: Sequence[int]) -> list[Sequence[int]]:
    """The stretches between prepositions, from the last. A search tends to end on its title."""
    allowed = set(free)
    verb = next((i for i, word in enumerate(words) if word.verb and i not in allowed), None)
    if verb == 1 and words[verb].key in lexicon.TITLE_VERBS:
        title = [i for i in free if i > verb]
        while title[1:] and words[title[0]].key in ("the", "song", "book", "in"):
            del title[0]
        if len(title) <= _LONGEST_TITLE and not words[verb].key.startswith("play"):
            return [title]
    stretches: list[list[int]] = [[]]
    for i, word in enumerate(words):
        opens = word.function and not stretches[-1] and word.key not in ("i", "we", "my", "us")
        closes = word.verb and i > len(words) - 3
        if closes or i not in allowed or (word.key in lexicon.PREPOSITIONS and word.key != "of"):
            stretches.append([])
        elif not opens and (stretches[-1] or word.key not in ("first", "last", "time", "place", "name")):
            stretches[-1].append(i)
    for stretch in stretches:
        while stretch and words[stretch[-1]].function and words[stretch[-1]].key not in lexicon.PRONOUNS:
            stretch.pop()
    ranked: list[Sequence[int]] = [stretch[-_LONGEST_TITLE:] for stretch in reversed(stretches) if stretch]
    # In "when was ... built", what stands before the verb comes first.
    ranked.sort(key=lambda stretch: verb is not None and stretch[0] > verb)
    if len(ranked) > 1:  # the best two may be one title, so the words between them come last
        best, second = ranked[:2]
        ranked.append(range(min(best[0], second[0]), max(best[-1], second[-1])))
    return ranked

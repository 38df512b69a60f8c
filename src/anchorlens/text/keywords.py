"""Find the exact question words, the subject and the property asked for, without seeing any answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from anchorlens.errors import AnchorlensError
from anchorlens.text import lexicon
from anchorlens.text.normalize import Chars, Word, name_around, split_words
from anchorlens.text.phrases import overlaps, places

_QUOTED = re.compile(r"""(?<!\w)(?:["“]{1,3}+[^"“”]{1,80}+["”]|['‘]\S.{0,79}?['’](?!\w))""")
_PROPERTY_WORDS = 2
_SUBJECT_WORDS = 5
_TITLE_WORDS = 8


@dataclass(frozen=True)
class Keywords:
    """Character spans in the question. They are in order, and none overlaps another."""

    subject: tuple[Chars, ...]
    property: tuple[Chars, ...]

    def words(self, question: str) -> dict[str, Any]:
        """The subject and the property as text, or None."""
        return {name: " ".join(question[a:b] for a, b in spans) or None for name, spans in vars(self).items()}


def find_keywords(
    question: str, *, subject: str | Sequence[str] | None = None, property: str | Sequence[str] | None = None
) -> Keywords:
    """Locate the subject and property that are given, and choose by rule those that are not."""
    subjects = _given(question, "subject", subject, taken=[])
    properties = _given(question, "property", property, taken=subjects)
    words = split_words(question)
    free = [i for i, word in enumerate(words) if not overlaps((word.start, word.end), subjects + properties)]
    if not properties:
        content = [i for i in free if not words[i].function]
        # A template leaves only the words that ask: "In what *city* was ... *born*?"
        cloze = "?" not in question and not any(w.key in lexicon.QUESTION_WORDS for w in words[:2])
        templated = subjects and (cloze or len(content) <= _PROPERTY_WORDS)
        asked = content[:_PROPERTY_WORDS] if templated else asked_words(words, free)
        asked = asked or free[:1]
        if not subjects and asked == free:
            asked = asked[:-1]
        properties = _spans(words, asked, subjects)
        free = [i for i in free if i not in asked]
    if not subjects:
        subjects = _spans(words, _subject_words(question, words, free), properties)
    return Keywords(tuple(sorted(subjects)), tuple(sorted(properties)))


def question_word(words: Sequence[Word]) -> int | None:
    """The index of the "who" or "which" that asks, as opposed to one in a title or a relative clause."""

    def rank(i: int) -> tuple[int, int]:
        word, before = words[i], words[i - 1]
        if i == 0 or (i == 1 and before.key in lexicon.PREPOSITIONS):
            return 4, 0
        if word.capital and not word.text.isupper():
            return (3 if word.gap.strip() in (".", "?", ",", ":", ";") else 0), i
        asks = word.key in ("what", "how") or before.key in lexicon.PREPOSITIONS
        return (2 if asks else 1), i

    return max((i for i, w in enumerate(words) if w.key in lexicon.QUESTION_WORDS), key=rank, default=None)


def asked_words(words: Sequence[Word], free: Sequence[int]) -> list[int]:
    """The indices, among `free`, of the noun or verb that the question asks for."""
    plain = [i for i in free if not words[i].function and not (i and words[i].capital)]
    at = question_word(words)
    if at is None or at not in free:
        # A cloze prompt or a yes/no question ends on what it asks.
        return plain[-1:] or [i for i in free[-_PROPERTY_WORDS:] if not words[i].function and i > 1]
    key = words[at].key
    later = [i for i in free if i > at and not words[i].function]
    verbs = [i for i in later if words[i].verb]
    if key in ("when", "where", "why"):
        return verbs[-1:] or [at]
    if key in ("who", "whom") and at > 1 and words[at - 1].key == "by":
        return [i for i in plain if i < at and words[i].verb][-1:] or [at]
    if key == "how" and later[:1] == [at + 1]:
        return [at + 1]
    if later[:1] == [at + 1] and key == "who" and not words[at + 1].capital:
        return [i for i in verbs[:1] if i <= at + 2] or [at + 1]
    if later and words[at + 1].key in ("do", "does", "did") and verbs:
        return verbs[-1:]
    for phrase in _phrases(words, later):
        nouns = [i for i in phrase if i in plain and not words[i].numeric]
        following = words[phrase[-1] + 1].key if phrase[-1] + 1 < len(words) else None
        light = len(nouns) == 1 and words[nouns[0]].key in lexicon.LIGHT_NOUNS and following == "of"
        if light or (following == "s" and phrase[0] > at + 1):
            continue
        # In "which soup containing onions" and "what rock dominates the", the noun comes before the verb.
        for n, i in enumerate(nouns[1:], 1):
            takes_object = i == phrase[-1] and following in lexicon.ARTICLES and words[i].key.endswith("s")
            if takes_object or (i < phrase[-1] and words[i].key.endswith("ing") and phrase[0] == at + 1):
                nouns = nouns[:n]
                break
        if nouns:
            return [i for i in nouns if i == nouns[-1] or (i == nouns[-1] - 1 and words[i].gap != "-")]
        if phrase[0] == at + 1 or (key == "who" and phrase == [at + 2]):
            return phrase[-_PROPERTY_WORDS:]
    return verbs[:1] or [i for i in plain if i < at][-1:] or [at]


def is_yes_no(words: Sequence[Word]) -> bool:
    """Whether the question, or a clause of it, opens with a verb such as "is" and asks nothing else."""
    if words and words[0].key in lexicon.AUXILIARIES:
        return True
    opens = any(w.key in lexicon.AUXILIARIES and not w.attached for w in words)
    return opens and question_word(words) is None


def find_options(words: Sequence[Word]) -> tuple[range, range] | None:
    """The word indices of the two options of an either/or question."""
    keys = [word.key for word in words]
    compares = not lexicon.COMPARATIVES.isdisjoint(keys)
    pair = compares and ("between" in keys or ("out", "of") in pairwise(keys))
    for at in range(len(words) - 2, 0, -1):
        if keys[at] != "or" and not (pair and keys[at] == "and"):
            continue
        first = at + 1 + (keys[at + 1] in lexicon.ARTICLES and at + 2 < len(words))
        stop = next((i for i in range(first + 1, len(words)) if not words[i].attached), len(words))
        right = range(first, name_around(words, first).stop if words[first].capital else stop)
        # The last option runs to the end of the question, even over a word such as "and".
        if stop == len(words) and words[-1].capital and stop - right.stop <= 3:
            right = range(first, stop)
        named = words[at - 1].capital or words[at - 1].numeric
        start = name_around(words, at - 1).start if named else max(at - len(right), 1)
        # "Which town or city in Wales ..." offers no choice.
        names = words[first].capital and named
        closes = stop == len(words) and (right.stop == stop or names)
        if (closes and (names or len(right) <= 3)) or (names and (compares or is_yes_no(words))):
            return range(start, at), right
    return None


def _given(question: str, name: str, value: str | Sequence[str] | None, taken: list[Chars]) -> list[Chars]:
    spans: list[Chars] = []
    phrases = value if isinstance(value, list | tuple) else [] if value is None else [value]
    for phrase in phrases:
        if not isinstance(phrase, str):
            raise AnchorlensError(f"The {name} must be text or a list of texts, not {phrase!r}.")
        if not phrase.strip():
            continue
        found = places(question, phrase)
        if not found:
            raise AnchorlensError(f"The {name} {phrase!r} is not in the question {question!r}.")
        clear = [place for place in found if not overlaps(place, taken + spans)]
        if clear:
            spans.append(clear[-1] if name == "subject" else clear[0])
        else:
            rest = [
                w for w in split_words(question, *found[0]) if not overlaps((w.start, w.end), taken + spans)
            ]
            spans += [(word.start, word.end) for word in rest]
    return spans


def _phrases(words: Sequence[Word], indices: Iterable[int]) -> list[list[int]]:
    """Runs of adjacent words, cut at verbs and punctuation: a rough noun chunk."""
    phrases: list[list[int]] = []
    for i in indices:
        if words[i].verb:
            continue
        if phrases and phrases[-1][-1] == i - 1 and words[i].attached:
            phrases[-1].append(i)
        else:
            phrases.append([i])
    return phrases


def _name_weight(words: Sequence[Word], name: range) -> float:
    """Longer names win. Dates, "which *African* country" and a first word, capital anyway, come last."""
    if words[name.start].key in lexicon.MONTHS and words[name[-1]].numeric:
        return 0
    if len(name) == 1 and (name.start == 0 or words[name.start - 1].key in lexicon.QUESTION_WORDS):
        return 0.5
    return 0.75 if len(name) == 1 and _noun_follows(words, name.stop) else min(len(name), 3)


def _noun_follows(words: Sequence[Word], index: int) -> bool:
    return index < len(words) and words[index].attached and not (words[index].function or words[index].verb)


def _subject_words(question: str, words: Sequence[Word], free: Sequence[int]) -> list[int]:
    """Both options, else a quoted title, else the longest name, else the longest noun chunk."""
    allowed = set(free)
    if (options := find_options(words)) and (both := [i for part in options for i in part if i in allowed]):
        return both
    # A field quoted in CSV style has one more pair of quotation marks around it all.
    for match in _QUOTED.finditer(question, int(question.startswith('"') and '""' in question)):
        if quoted := [i for i in free if match.start() <= words[i].start < match.end()]:
            return quoted
    content = [i for i in free if not words[i].function]
    names: list[range] = []
    for i in content:
        if words[i].capital and not (names and i in names[-1]):
            names.append(name_around(words, i))
    if names:
        best = max(names, key=lambda name: _name_weight(words, name))
        # One capitalised word before a noun only describes it: "Norse gods".
        joined = (
            [*best, best.stop]
            if len(best) == 1 and best.start and _noun_follows(words, best.stop)
            else [*best]
        )
        for name in names:
            between = range(min(name.stop, best.stop), max(name.start, best.start))
            if [words[i].key for i in between[:3]] in (["and"], ["and", "the"]):
                joined += name
        return sorted(allowed.intersection(joined))
    return _by_word_order(words, free) or _longest_chunk(words, content, allowed) or (content or [*free])[-1:]


def _by_word_order(words: Sequence[Word], free: Sequence[int]) -> list[int]:
    """With no capitals to go by: the title in "who sang ...", or what stands in "when was ... built"."""
    verb = next((i for i, word in enumerate(words) if word.verb and i not in free), None)
    if verb is None:
        return []
    if verb == 1 and words[verb].key in lexicon.TITLE_VERBS:
        found = [i for i in free if i > verb]
    else:
        opens = next((i for i in range(1, min(verb, 4)) if words[i].key in lexicon.AUXILIARIES), verb)
        found = [i for i in free if opens < i < verb]
    content = [i for i in found if not words[i].function and words[i].key not in ("first", "last", "time")]
    return [i for i in found if content[0] <= i <= content[-1]][:_TITLE_WORDS] if content else []


def _longest_chunk(words: Sequence[Word], content: Sequence[int], allowed: set[int]) -> list[int]:
    chunks: list[list[int]] = []
    for phrase in _phrases(words, content):
        between = words[chunks[-1][-1] + 1 : phrase[0]] if chunks else []
        if between and all(w.key in ("of", "the", "and", "s") for w in between) and between[0].key != "the":
            chunks[-1] += [i for i in range(chunks[-1][-1] + 1, phrase[-1] + 1) if i in allowed]
        else:
            chunks.append(phrase)
    if not chunks:
        return []
    chunk = max(reversed(chunks), key=lambda chunk: sum(not words[i].function for i in chunk))
    first = [i for i in chunk if not words[i].function][-_SUBJECT_WORDS:][0]
    return [i for i in chunk if i >= first]


def _spans(words: Sequence[Word], indices: Sequence[int], taken: Sequence[Chars]) -> list[Chars]:
    spans: list[Chars] = []
    for n, i in enumerate(indices):
        if n and indices[n - 1] == i - 1 and not overlaps((spans[-1][1], words[i].start), taken):
            spans[-1] = (spans[-1][0], words[i].end)
        else:
            spans.append((words[i].start, words[i].end))
    return spans

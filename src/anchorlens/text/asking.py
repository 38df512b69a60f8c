"""How a question asks: its question word, the noun or verb that it asks for, and the options that it offers."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from anchorlens.text import lexicon
from anchorlens.text.words import Word, name_around

PROPERTY_WORDS = 2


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
        # A cloze prompt or a yes/no question ends on what it asks. A search such as "rivers in the alps" opens on it.
        plain = [i for i in plain if not words[i].numeric] or plain
        if plain[-1:] == [len(words) - 1] and words[plain[-1] - 1].function and not is_yes_no(words):
            return plain[:1]
        return plain[-1:] or [i for i in free[-PROPERTY_WORDS:] if not words[i].function and i > 1]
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
    for phrase in noun_chunks(words, later):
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
            return phrase[-PROPERTY_WORDS:]
    return verbs[:1] or [i for i in plain if i < at][-1:] or [at]


def is_ranking(word: Word) -> bool:
    return word.key in lexicon.COMPARATIVES or (word.key.endswith("est") and len(word.key) > 6)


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


def noun_chunks(words: Sequence[Word], indices: Iterable[int]) -> list[list[int]]:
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

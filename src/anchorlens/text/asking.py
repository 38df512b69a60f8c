"""How a question asks: its question word, the noun or verb that it asks for, and the options that it offers."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from anchorlens.text import lexicon
from anchorlens.text.words import Word, name_around

PROPERTY_WORDS = 2


def question_word(words: Sequence[Word]) -> int | None:
    """The index of the "who" or "which" that asks, as opposed to one in a title or a relative clause."""

    def rank(i: int) -> tuple[int, int]:
        word = words[i]
        before = words[i - 1]
        if i == 0 or (i == 1 and before.key in lexicon.PREPOSITIONS):
            return 4, 0
        if word.capital and not word.text.isupper():
            return (3 if word.gap.strip() in (".", "?", ",", ":", ";") else 0), i
        asks = word.key in ("what", "how") or before.key in lexicon.PREPOSITIONS
        return (2 if asks else 1), i

    candidates = [i for i, word in enumerate(words) if word.key in lexicon.QUESTION_WORDS]
    return max(candidates, key=rank, default=None)


def asked_words(words: Sequence[Word], free: Sequence[int]) -> list[int]:
    """The indices, among `free`, of the noun or verb that the question asks for."""
    common = [i for i in free if not words[i].function and not (i > 0 and words[i].capital)]
    wh_index = question_word(words)
    if wh_index is None or wh_index not in free:
        # A cloze prompt or a yes/no question ends on what it asks. A search such as "rivers in the alps" opens on it.
        common = [i for i in common if not words[i].numeric] or common
        if common[-1:] == [len(words) - 1] and words[common[-1] - 1].function and not is_yes_no(words):
            return common[:1]
        return common[-1:] or [i for i in free[-PROPERTY_WORDS:] if not words[i].function and i > 1]
    key = words[wh_index].key
    next_index = wh_index + 1
    earlier = [i for i in common if i < wh_index]
    later = [i for i in free if i > wh_index and not words[i].function]
    verbs = [i for i in later if words[i].verb]
    content_follows = later[:1] == [next_index]
    if key in ("when", "where", "why"):
        return verbs[-1:] or [wh_index]
    if key in ("who", "whom") and wh_index > 1 and words[wh_index - 1].key == "by":
        earlier_verbs = [i for i in earlier if words[i].verb]
        return earlier_verbs[-1:] or [wh_index]
    if key == "how" and content_follows:
        return [next_index]
    if key == "who" and content_follows and not words[next_index].capital:
        return [i for i in verbs[:1] if i <= wh_index + 2] or [next_index]
    if later and words[next_index].key in ("do", "does", "did") and verbs:
        return verbs[-1:]
    for phrase in noun_chunks(words, later):
        nouns = [i for i in phrase if i in common and not words[i].numeric]
        following = words[phrase[-1] + 1].key if phrase[-1] + 1 < len(words) else None
        is_light = len(nouns) == 1 and words[nouns[0]].key in lexicon.LIGHT_NOUNS and following == "of"
        is_possessor = following == "s" and phrase[0] > next_index
        if is_light or is_possessor:
            continue
        # In "which soup containing onions" and "what rock dominates the", the noun comes before the verb.
        for count, i in enumerate(nouns[1:], 1):
            takes_object = i == phrase[-1] and following in lexicon.ARTICLES and words[i].key.endswith("s")
            is_participle = i < phrase[-1] and words[i].key.endswith("ing") and phrase[0] == next_index
            if takes_object or is_participle:
                nouns = nouns[:count]
                break
        if nouns:
            head = nouns[-1]
            has_modifier = head - 1 in nouns and words[head - 1].gap != "-"
            return [head - 1, head] if has_modifier else [head]
        if phrase[0] == next_index or (key == "who" and phrase == [wh_index + 2]):
            return phrase[-PROPERTY_WORDS:]
    return verbs[:1] or earlier[-1:] or [wh_index]


def is_ranking(word: Word) -> bool:
    return word.key in lexicon.COMPARATIVES or (word.key.endswith("est") and len(word.key) > 6)


def is_yes_no(words: Sequence[Word]) -> bool:
    """Whether the question, or a clause of it, opens with a verb such as "is" and asks nothing else."""
    if words and words[0].key in lexicon.AUXILIARIES:
        return True
    opens = any(word.key in lexicon.AUXILIARIES and (not word.attached or ". " in word.gap) for word in words)
    return opens and question_word(words) is None


def find_options(words: Sequence[Word]) -> tuple[range, range] | None:
    """The word indices of the two options of an either/or question."""
    keys = [word.key for word in words]
    compares = not lexicon.COMPARATIVES.isdisjoint(keys)
    and_joins = compares and ("between" in keys or ("out", "of") in pairwise(keys))
    for conjunction in range(len(words) - 2, 0, -1):
        if keys[conjunction] != "or" and not (and_joins and keys[conjunction] == "and"):
            continue
        first = conjunction + 1
        if keys[first] in lexicon.ARTICLES and first + 1 < len(words):
            first += 1
        stop = next((i for i in range(first + 1, len(words)) if not words[i].attached), len(words))
        right = range(first, name_around(words, first).stop if words[first].capital else stop)
        # The last option runs to the end of the question, even over a word such as "and".
        if stop == len(words) and words[-1].capital and stop - right.stop <= 3:
            right = range(first, stop)
        left_is_name = words[conjunction - 1].capital or words[conjunction - 1].numeric
        start = (
            name_around(words, conjunction - 1).start if left_is_name else max(conjunction - len(right), 1)
        )
        # "Which town or city in Wales ..." offers no choice.
        are_names = words[first].capital and left_is_name
        closes = stop == len(words) and (right.stop == stop or are_names)
        if (closes and (are_names or len(right) <= 3)) or (are_names and (compares or is_yes_no(words))):
            return range(start, conjunction), right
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

"""Find the words of a response that answer the question.

Nothing here sees a gold answer: if it did, the probed position would carry the label.
"""

import re
from collections.abc import Iterator, Sequence

from anchorlens.text import lexicon
from anchorlens.text.keywords import asked_words, find_options, is_yes_no, question_word
from anchorlens.text.normalize import Chars, Word, name_around, split_words

# An answer that has not begun this many characters after the reasoning is not looked for.
_REACH = 1000
_NEXT_TURN = re.compile(r"<think>|<\|\w+\|>|(?<!\w)(?:Q|Question|User|Human):")
_LEAD = re.compile(r"\s*+(?:\**+(?:A|Answer)\**+:\**+\s*+)?(?:1[.)] (?=\D))?")
_SENTENCE_END = re.compile(r"""[\n。]|(?<![.!?])[.!?]++["”’'*)]*+(?=\s|$)|,? (?:but|however)\b""")
_REFUSAL = re.compile(
    r"(?i)\b(?:i (?:\w+ly )?(?:do ?n[o'’]?t|can ?n?[o'’]?t|could ?n[o'’]t) (?:\w+ly )?"
    r"(?:know|have|recall|remember|answer|say|tell|provide|find|help|determine|understand)"
    r"|i(?:['’]?m| am) (?:not (?:\w+ly )?(?:sure|certain|aware|familiar|able)|unsure|unable|sorry|afraid)"
    r"|i (?:have no|apologi[sz]e)|as an ai|no (?:idea|clue|information)|not enough information"
    r"|(?:cannot|can['’]t) be (?:determined|answered))\b"
    r"|(?:^|\b(?:is|are|was) )\W*+(?:unknown|unclear|unsure|sorry|idk|n/a|no answer|do ?n[o'’]?t know"
    r"|not (?:sure|known|specified|mentioned|available|provided))\s*+(?:[^\w\s]|$)"
)
_GUESS = re.compile(
    r"(?i)\b(?:think|believe|guess|probably|maybe|perhaps|possibly|likely|(?:may|might|could) be)\b"
)
_CLAUSE_WORDS = (
    lexicon.AUXILIARIES | lexicon.QUESTION_WORDS | lexicon.CONJUNCTIONS | {"not", "than", "known", "also"}
) - {"and", "or"}


def find_answer(question: str, response: str) -> Chars | None:
    """The character span of the exact answer in `response`, or None if it gives no answer."""
    asked = split_words(question)
    for start, end, refuses in _statements(response):
        if not refuses and (span := _answer_in(response, start, end, asked)):
            return span
    return None


def is_refusal(response: str, *, question: str = "") -> bool:
    """Whether it says "I don't know", or the like, and gives no answer. An echo of `question` is none."""
    return any(refuses for *_, refuses in _statements(response)) and find_answer(question, response) is None


def _statements(response: str) -> Iterator[tuple[int, int, bool]]:
    """The sentences of the reply proper, each with whether it declines to answer."""
    closed = response.rfind("</think>")
    lead = _LEAD.match(response, closed + len("</think>") if closed >= 0 else 0)
    start = lead.end() if lead else 0
    limit = min(len(response), start + _REACH)
    if turn := _NEXT_TURN.search(response, start, limit):
        limit = turn.start()
    ends = [m.span() for m in _SENTENCE_END.finditer(response, start, limit) if not _abbreviates(response, m)]
    refused = False
    for end, following in [*ends, (limit, limit)]:
        text = response[start:end]
        refusal = _REFUSAL.search(text)
        # "I Don't Know How to Love Him" is a title.
        if refusal and not re.match(r" [A-Z][a-z]+ [A-Z]", text[text.rfind(" ", 0, refusal.end()) :]):
            if (comma := max(text.rfind(mark, 0, refusal.start()) for mark in ",(")) > 0 and not refused:
                yield start, start + comma, False
            yield start, end, True
            refused = True
            if guess := _GUESS.search(text, refusal.end()):
                yield start + guess.start(), end, False
        elif not refused or _GUESS.search(text) or _is_bare_name(text):
            yield start, end if text.strip() else following, False
        start = following


def _is_bare_name(text: str) -> bool:
    content = [word for word in split_words(text) if not word.function]
    return bool(content) and all(word.capital or word.numeric for word in content)


def _abbreviates(response: str, stop: re.Match[str]) -> bool:
    """Whether this full stop belongs to an initial or to "St." and so ends no sentence."""
    if stop.group() != ".":
        return False
    before = split_words(response, max(stop.start() - 6, 0), stop.start())
    after = split_words(response, stop.end(), stop.end() + 12)
    if not before or not after:
        return False
    key = before[-1].key
    if key == "no":
        return after[0].key.isdigit()
    opens = after[0].capital and after[0].function and response[after[0].end : after[0].end + 1] != "."
    short = key in lexicon.ABBREVIATIONS or (len(key) == 1 and key.isalpha() and before[-1].text != "s")
    return (short or (key in lexicon.MONTHS and len(key) < 5 and after[0].numeric)) and not opens


def _answer_in(response: str, start: int, end: int, asked: Sequence[Word]) -> Chars | None:
    words = split_words(response, start, end)
    if not words:
        return _symbols(response, start, end)
    found = (
        _yes_or_no(words, asked)
        or _choice(words, asked)
        or _new_words(words, asked)
        or _repeated(words, asked)
    )
    if not found:
        return _symbols(response, words[-1].end, end) if words[-1].key in lexicon.COPULAS else None
    first, last = words[found.start], words[found[-1]]
    dotted = last.key in lexicon.ABBREVIATIONS or (len(last.key) == 1 and last.gap == ".")
    return first.start, last.end + (dotted and response[last.end : last.end + 1] == ".")


def _symbols(response: str, start: int, end: int) -> Chars | None:
    """An answer such as "#". Stray quotation marks, dots and markup are none."""
    symbols = response[start:end].strip()
    at = response.find(symbols, start)
    return (at, at + len(symbols)) if symbols.replace("**", "").strip(" ._…\"“”'`:,\ufffd") else None


def _is_frame(word: Word) -> bool:
    return (word.function and word.key != "no") or word.key in lexicon.FILLERS


def _stem(key: str) -> str:
    return re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", key) if key.isalpha() else key


def _yes_or_no(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    for i, word in enumerate(words):
        if word.key in ("yes", "no"):
            alone = i + 1 == len(words) or not words[i + 1].attached
            if is_yes_no(asked) and (i == 0 or alone):
                return range(i, i + 1)
    return None


def _choice(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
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


def _new_words(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """The first phrase that says something which the question does not."""
    known = {_stem(word.key) for word in asked}
    echo = [_stem(word.key) in known and not word.function for word in words]
    # A capital makes even a grammatical word an answer ("The Who", "May"), unless it opens the sentence.
    titled = [w.capital and _is_title_word(words, i, known) for i, w in enumerate(words)]
    titled[0] &= len(words) == 1 or words[0].key == "may" or words[1].gap.startswith(".")
    titled[0] &= words[0].key not in lexicon.FILLERS
    new = [i for i, word in enumerate(words) if not echo[i] and (titled[i] or not _is_frame(word))]
    if not new:
        return None

    new = _past_restatement(words, asked, new, echo)
    framed = bool(new) and any(
        echo[i] or words[i].key in lexicon.PRONOUNS | lexicon.COPULAS for i in range(new[0])
    )
    if framed:
        new = [i for i in new if not (words[i].verb and (i + 1 < len(words) or i == new[0] > 1))]
        new = _of_expected_kind(words, asked, new) or new
    if not new:
        return None
    first = new[0]
    start = name_around(words, first).start if words[first].capital else first
    while start and words[start].gap == "-":
        start -= 1
    return range(start, _phrase_end(words, first, echo, titled))


def _is_title_word(words: Sequence[Word], index: int, known: set[str]) -> bool:
    key = words[index].key
    if key == "i":
        return (
            index > 0
            and words[index].attached
            and words[index - 1].capital
            and not _is_frame(words[index - 1])
        )
    if key == "the":
        return index == 1 and len(words) == 2 and words[0].key == "the"
    return key != "im" and (_stem(key) not in known or (index > 0 and key in lexicon.QUESTION_WORDS))


def _past_restatement(
    words: Sequence[Word], asked: Sequence[Word], new: list[int], echo: list[bool]
) -> list[int]:
    """Drop the new words that only help to say the question again: "The author of the *novel* Emma is"."""
    heads = {
        (asked[i].key, asked[i + 1].key)
        for i in asked_words(asked, range(len(asked)))
        if 0 < i < len(asked) - 2
        and asked[i - 1].key == "the"
        and asked[i + 1].key in ("of", "for")
        and asked[i + 2].key not in lexicon.QUESTION_WORDS
    }
    restating, kept = False, []
    for i, word in enumerate(words):
        if word.key in lexicon.AUXILIARIES or word.verb or any(mark in word.gap for mark in ",:(—"):
            restating = False
        if i and (words[i - 1].key, word.key) in heads:
            restating = True
        if i in new and not restating:
            kept.append(i)
    copula = next((i for i, w in enumerate(words) if w.key in lexicon.COPULAS and not w.capital), 0)
    after = [i for i in kept if i > copula]
    if any(echo[:copula]) and not any(words[i].capital or words[i].numeric for i in kept if i < copula):
        return after or kept
    return kept


def _of_expected_kind(words: Sequence[Word], asked: Sequence[Word], new: list[int]) -> list[int]:
    """Names for "who" and "where", numbers and months for "when" and "how many"."""
    at = question_word(asked)
    keys = set() if at is None else {word.key for word in asked[at : at + 2]}
    numbers = [i for i in new if words[i].numeric or (words[i].capital and words[i].key in lexicon.MONTHS)]
    if keys & {"when", "many", "year"}:
        return numbers
    if keys & {"who", "whom", "where", "country", "city"}:
        return [i for i in new if words[i].capital and i not in numbers]
    return []


def _phrase_end(words: Sequence[Word], first: int, echo: Sequence[bool], titled: Sequence[bool]) -> int:
    """The index after the last word of the phrase that begins at `first`."""
    stop = first + 1
    seen = {words[first].key}
    for i in range(first + 1, len(words)):
        word, before = words[i], words[i - 1]
        named = word.capital or word.numeric
        if any(mark in word.gap for mark in ";(—") or word.gap in (" - ", " – "):
            break
        if "," in word.gap and (word.key in seen or echo[i] or (_is_frame(word) and word.key != "and")):
            break
        if word.key == "than" and before.key in ("more", "less", "fewer"):
            continue
        if word.capital and before.key in ("for", "from", "with") and not words[first].capital:
            break
        if word.key == "s" and stop == i == len(words) - 1:
            return i + 1
        if not named and word.gap != "-" and (word.key in _CLAUSE_WORDS or (word.verb and before.capital)):
            break
        if echo[i] and not (named and name_around(words, i).start < stop) and word.gap != "-":
            # "Eight legs" ends on the number, but "rock music" is one phrase.
            if (
                before.numeric
                or before.key in lexicon.PREPOSITIONS - {"of"}
                or before.key in lexicon.ARTICLES
            ):
                break
            if not word.verb and (stop == i or not words[first].capital):
                stop = i + 1
        elif titled[i] or named or not (word.function or word.verb):
            if word.numeric and before.key == "in" and words[first].capital:
                break
            stop = i + 1
        seen.add(word.key)
    return stop


def _repeated(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """An answer made only of the question's words: a name from it, but not the question said again."""
    copulas = [i for i, word in enumerate(words) if word.key in lexicon.COPULAS]
    after = copulas[-1] + 1 if copulas else 0
    content = [i for i in range(after, len(words)) if not _is_frame(words[i])]
    if not content or content[-1] != len(words) - 1 or words[0].key in lexicon.QUESTION_WORDS:
        return None
    wanted = {_stem(asked[i].key) for i in asked_words(asked, range(len(asked)))}
    phrase = words[content[0] :]
    if any(word.verb or (word.key in lexicon.AUXILIARIES and not word.capital) for word in phrase):
        return None
    # "Public sector" puts the question's words together anew; "the director of Alarm" does not.
    recombined = not any(w.function for w in phrase) and not " ".join(w.key for w in asked).count(
        " ".join(w.key for w in phrase)
    )
    if not recombined and any(_stem(w.key) in wanted and (not w.capital or w is words[0]) for w in phrase):
        return None
    if copulas and not (phrase[0].capital or phrase[0].numeric):
        return None
    return range(content[0], len(words))

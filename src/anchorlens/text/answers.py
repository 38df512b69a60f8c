"""Find, by rule, the words of a response that answer the question.

Nothing here sees a gold answer: if it did, the probed position would carry the label.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from anchorlens.text import lexicon
from anchorlens.text.asking import asked_words, question_word
from anchorlens.text.options import chosen_option, whole_choice
from anchorlens.text.reply import Reply, after_reasoning, read_reply
from anchorlens.text.words import UNSPACED, Chars, Word, name_around, split_words

_CLAUSE_WORDS = (
    lexicon.AUXILIARIES
    | lexicon.QUESTION_WORDS
    | lexicon.CONJUNCTIONS
    | {"not", "than", "known", "also", "specifically"}
) - {"and"}
_LONGEST_ECHO = 9  # words
_EAST_ASIAN = re.compile(f"[{UNSPACED}\uac00-\ud7a3]")
_EAST_ASIAN_COPULA = re.compile(r"[は是为為：:]\s*|(?<=\w[은는]) ")


class Answer(NamedTuple):
    """Where the rules put the answer. `open` says that it is inside a sentence, where the reader may do better."""

    span: Chars
    statement: Chars
    open: bool = False


def find_answer(question: str, response: str) -> Chars | None:
    """The character span of the exact answer in `response`, or None if it gives no answer."""
    answer = answer_of(read_reply(question, response))
    return answer and answer.span


def is_refusal(response: str, *, question: str = "") -> bool:
    """Whether it says "I don't know", or the like, and gives no answer. An echo of `question` is none."""
    reply = read_reply(question, response)
    return reply.refuses and answer_of(reply) is None


def answer_of(reply: Reply) -> Answer | None:
    """The answer in the first statement that has one."""
    if reply.options:
        span = whole_choice(reply.text, after_reasoning(reply.text), reply.options)
        if span:
            return Answer(span, span)
    asked = split_words(reply.question)
    for statement in reply.statements:
        if answer := _answer_in(reply, statement, asked):
            return answer
    return None


def _answer_in(reply: Reply, statement: Chars, asked: Sequence[Word]) -> Answer | None:
    text = reply.text
    all_words = reply.words(statement)
    words = [word for word in all_words if word.start not in reply.denied]
    if not words:
        span = None if all_words else _symbols(text, *statement)
    elif _EAST_ASIAN.search(text, *statement) and _EAST_ASIAN.search(reply.question):
        span = _beside_copula(reply, statement)
    elif choice := chosen_option(reply.options, words, asked):
        span = characters(text, words[choice.start : choice.stop])
    elif phrase := _new_words(words, asked) or _repeated(words, asked):
        span = characters(text, words[phrase.start : phrase.stop])
        return Answer(span, statement, _in_sentence(words, phrase, goes_on=len(reply.statements) > 1))
    elif all_words[-1].key in lexicon.COPULAS:
        span = _symbols(text, all_words[-1].end, statement[1])
    else:
        span = None
    return span and Answer(span, statement)


def _in_sentence(words: Sequence[Word], phrase: range, *, goes_on: bool) -> bool:
    """Whether the reply says more than a bare name, number or noun phrase."""
    rest = [word for i, word in enumerate(words) if i not in phrase]
    if any(word.verb or word.key in lexicon.AUXILIARIES or not is_frame(word) for word in rest):
        return True
    answer = words[phrase.start : phrase.stop]
    common_words = [word for word in answer if not (word.capital or word.numeric or word.function)]
    if len(common_words) > 2 or any(word.verb for word in answer[1:-1]):
        return True
    return goes_on and len(answer) > 1 and bool(common_words)


def characters(text: str, words: Sequence[Word]) -> Chars:
    """From the first word to the last, with the full stop of "Jr." or "U.S."."""
    last = words[-1]
    dotted = last.key in lexicon.ABBREVIATIONS or (len(last.key) == 1 and last.gap == ".")
    end = last.end
    if dotted and text[end : end + 1] == ".":
        end += 1
    return words[0].start, end


def _beside_copula(reply: Reply, statement: Chars) -> Chars | None:
    """In Chinese, Japanese and Korean: the side of "is" that shares less with the question."""

    def shared_characters(side: Chars) -> int:
        return sum(
            character.isalnum() and character in reply.question for character in reply.text[slice(*side)]
        )

    start, end = statement
    copulas = list(_EAST_ASIAN_COPULA.finditer(reply.text, start, end))
    sides = [(copulas[-1].end(), end), (start, copulas[0].start())] if copulas else [statement]
    words = split_words(reply.text, *min(sides, key=shared_characters))
    if not words:
        return None
    stop = 1
    while stop < len(words) and not re.search("[，、,（(]", words[stop].gap):
        stop += 1
    return words[0].start, words[stop - 1].end


def _symbols(response: str, start: int, end: int) -> Chars | None:
    """An answer such as "#". Stray quotation marks, dots and markup are none."""
    symbols = response[start:end].strip()
    if not symbols.replace("**", "").strip(" ._…\"“”'`:,\ufffd"):
        return None
    offset = response.find(symbols, start)
    return offset, offset + len(symbols)


def is_frame(word: Word) -> bool:
    """Whether the word only frames an answer, as those of "it is probably the" do."""
    return (word.function and word.key != "no") or word.key in lexicon.FILLERS


def _new_words(words: Sequence[Word], asked: Sequence[Word]) -> range | None:
    """The first phrase that says something which the question does not."""
    known = {word.stem for word in asked}
    echo = [word.stem in known and not word.function for word in words]
    # A capital makes even a grammatical word an answer ("The Who", "May"), unless it opens the sentence.
    titled = [word.capital and _is_title_word(words, i, known) for i, word in enumerate(words)]
    may_open = len(words) == 1 or words[0].key in ("may", "not") or words[1].gap.startswith(".")
    if not may_open or words[0].key in lexicon.FILLERS:
        titled[0] = False
    new = [i for i, word in enumerate(words) if not echo[i] and (titled[i] or not is_frame(word))]
    verbs = (i for i, word in enumerate(words) if word.verb or (i > 0 and word.text in lexicon.AUXILIARIES))
    verb = next(verbs, None)
    if new and (verb or any(echo[: new[0]]) or words[0].key in lexicon.PRONOUNS):
        new = [i for i in new if not (words[i].verb and (i + 1 < len(words) or (i == new[0] and i > 1)))]
        new = _of_expected_kind(words, asked, new) or new
        if verb and _restates(words, asked, echo, verb):
            new = [i for i in new if i > verb] or new
        # "The director of the movie Alarm Bells" is cut off before its answer.
        elif not verb and new and _only_describes(words, echo, new[0]):
            new = [i for i in new if any(re.search("[,:—]", word.gap) for word in words[1 : i + 1])]
    if not new:
        return None
    first = new[0]
    start = name_around(words, first).start if words[first].capital else first
    while start and words[start].gap == "-":
        start -= 1
    return range(start, _phrase_end(words, first, echo, titled))


def _only_describes(words: Sequence[Word], echo: Sequence[bool], first_new: int) -> bool:
    """Whether it is the question's "director of" and its subject, with nothing said of them."""
    opens = any(
        echo[i] and words[i + 1].key in ("of", "for") and any(echo[i + 2 :]) for i in range(first_new)
    )
    return opens and len(words) <= _LONGEST_ECHO


def _restates(words: Sequence[Word], asked: Sequence[Word], echo: Sequence[bool], verb: int) -> bool:
    """Whether the words before the verb only take up the question, so that the answer comes after it."""
    if any(re.search("[,(]", word.gap) for word in words[1 : verb + 1]) and not any(echo[:3]):
        return False  # "Paris, the capital of France, lies on the Seine"
    echoes_before = sum(echo[:verb])
    echoes_after = sum(echo[verb + 1 :])
    keys = {word.key for word in asked}
    asks_for_object = bool(keys & {"do", "does", "did", "where", "when"})
    opens_with_echo = echoes_before > 0 and words[0].key in lexicon.ARTICLES
    return echoes_before > echoes_after or asks_for_object or opens_with_echo


def _is_title_word(words: Sequence[Word], index: int, known: set[str]) -> bool:
    """Whether a word owes its capital to a name or a title."""
    key = words[index].key
    if key == "i":  # as in "Elizabeth I"
        return (
            index > 0
            and words[index].attached
            and words[index - 1].capital
            and not is_frame(words[index - 1])
        )
    if key == "the":
        return index == 1 and len(words) == 2 and words[0].key == "the"
    return key != "im" and (words[index].stem not in known or (index > 0 and key in lexicon.QUESTION_WORDS))


def _of_expected_kind(words: Sequence[Word], asked: Sequence[Word], new: list[int]) -> list[int]:
    """Names for "who" and "where", numbers and months for "when" and "how many"."""
    wh_index = question_word(asked)
    if wh_index is None:
        return []
    keys = {word.key for word in asked[wh_index : wh_index + 2]}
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
        word = words[i]
        before = words[i - 1]
        named = word.capital or word.numeric
        if any(mark in word.gap for mark in ";(—") or word.gap in (" - ", " – "):
            break
        if "," in word.gap and (word.key in seen or echo[i] or (is_frame(word) and word.key != "and")):
            break
        if word.key == "than" and before.key in ("more", "less", "fewer"):
            continue
        if word.capital and before.key in ("for", "from", "with") and not words[first].capital:
            break
        if before.numeric and "°" in word.gap:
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
    if len(words) == 1 and words[0].capital and asked:
        may_be_names = asked[1:] if asked[0].function else asked
        if any(word.text == words[0].text for word in may_be_names):
            return range(1)
    copulas = [i for i, word in enumerate(words) if word.key in lexicon.COPULAS]
    keys = [word.key for word in words]
    if copulas and 0 < copulas[0] < len(words) - 2:
        subject_length = copulas[0]
        if keys[:subject_length] == keys[-subject_length:] and words[-1].capital:
            return range(subject_length)  # "Djibouti is the capital of Djibouti"
    after = copulas[-1] + 1 if copulas else 0
    content = [i for i in range(after, len(words)) if not is_frame(words[i])]
    if not content or content[-1] != len(words) - 1 or words[0].key in lexicon.QUESTION_WORDS:
        return None
    wanted = {asked[i].stem for i in asked_words(asked, range(len(asked)))}
    phrase = words[content[0] :]
    if any(word.verb or (word.key in lexicon.AUXILIARIES and not word.capital) for word in phrase):
        return None
    # "Public sector" puts the question's words together anew; "the director of Alarm" does not.
    in_question = " ".join(word.key for word in phrase) in " ".join(word.key for word in asked)
    recombined = not in_question and not any(word.function for word in phrase)
    repeats_property = any(word.stem in wanted and (not word.capital or word is words[0]) for word in phrase)
    if repeats_property and not recombined:
        return None
    if copulas and not (phrase[0].capital or phrase[0].numeric or re.search('["“]', phrase[0].gap)):
        return None
    return range(content[0], len(words))

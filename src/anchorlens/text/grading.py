"""Decide whether a response is right, by comparing what it asserts with the gold aliases."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from anchorlens.core.errors import AnchorlensError
from anchorlens.text import lexicon, matching
from anchorlens.text.answers import answer_of, is_frame
from anchorlens.text.asking import find_options, is_ranking, is_yes_no, question_word
from anchorlens.text.guesses import find_guesses, region_level
from anchorlens.text.matching import Alias
from anchorlens.text.normalize import comparison_words
from anchorlens.text.options import letter_of
from anchorlens.text.phrases import overlap_mask, overlaps
from anchorlens.text.reply import Reply, read_reply
from anchorlens.text.words import Chars, Word, name_around, split_words

_LONGEST_NAME = 4  # words
_FINISHES_QUESTION = re.compile(r" ?[a-z][a-z ]*+\??\n\n[A-Z]")


@dataclass(frozen=True)
class Grade:
    """The verdict on one response.

    Attributes:
        correct: Whether the response asserts a gold answer. False when there is no answer.
        answer: The words that answer, or None for a refusal, an echo of the question or an empty response.
        span: Where they are: `response[span[0]:span[1]] == answer`. It does not depend on the gold answers.
    """

    correct: bool
    answer: str | None
    span: tuple[int, int] | None


def grade(question: str, response: str, answers: str | Iterable[str]) -> Grade:
    """Find the exact answer in a response, and say whether it is right.

    It is right if it asserts a gold answer, whatever the case, accents, punctuation and articles. Reasoning,
    echoes of the question, denials and second guesses do not count. This uses rules alone, and loads nothing.
    [`label`][anchorlens.label] places the answers of sentences better.

    Args:
        question: The question, without any prompt template.
        response: What the model said.
        answers: The gold answer, or a list of its aliases.

    Raises:
        AnchorlensError: If an argument is not text, or there is no gold answer.

    Examples:
        >>> grade("In what country is Niamey?", "Niamey is in Nigeria.", ["Niger"])
        Grade(correct=False, answer='Nigeria', span=(13, 20))
    """
    for name, value in (("question", question), ("response", response)):
        if not isinstance(value, str):
            raise AnchorlensError(f"{name} must be a string, not {type(value).__name__}.")
    aliases = _check_answers(answers)
    reply = read_reply(question, response)
    answer = answer_of(reply)
    if answer is None:
        return Grade(False, None, None)
    correct = judge(reply, answer.span, aliases).correct
    return Grade(correct, response[slice(*answer.span)], answer.span)


def _check_answers(answers: str | Iterable[str]) -> list[str]:
    if isinstance(answers, bytes | Mapping) or not isinstance(answers, Iterable):
        raise AnchorlensError(f"answers must be a string or a list of strings, not {type(answers).__name__}.")
    aliases = [answers] if isinstance(answers, str) else list(answers)
    for alias in aliases:
        if not isinstance(alias, str):
            raise AnchorlensError(f"answers must hold only strings, not {alias!r}.")
    aliases = [alias.strip() for alias in aliases if alias.strip()]
    if not aliases:
        raise AnchorlensError("answers is empty: grading needs at least one gold answer.")
    return aliases


class Correctness(NamedTuple):
    """Whether a response is right, and whether that is because of the words at its span."""

    correct: bool
    at_span: bool


def judge(reply: Reply, span: Chars, answers: Sequence[str]) -> Correctness:
    """Grade a reply whose exact answer is at `span`."""
    case = _Case(reply, span, answers)
    right = case.chosen_rightly()
    if right is not None:
        return Correctness(right, right)
    if not case.answer:  # it is only symbols, which must match exactly
        right = reply.text[slice(*span)] in answers
        return Correctness(right, right)
    places = [place for words in case.asserted for place in case.gold_in(words)]
    if not overlaps(span, places) and case.shortens_gold():
        places.append(span)
    places = _outside(places, case.namesakes())
    if places:
        places = _outside(places, case.guessed(places))
    return Correctness(bool(places), overlaps(span, places))


def _outside(places: Sequence[Chars], others: Sequence[Chars]) -> list[Chars]:
    return [place for place, inside in zip(places, overlap_mask(places, others), strict=True) if not inside]


def judge_alone(reply: Reply, span: Chars, answers: Sequence[str]) -> Correctness:
    """Grade the words that a user has marked as the answer, whatever else the reply says or denies."""
    holding = tuple((start, end) for start, end in reply.statements if start <= span[0] and span[1] <= end)
    right = judge(replace(reply, statements=holding, denied=frozenset()), span, answers).at_span
    return Correctness(right, right)


def _yes_or_no(text: str) -> str | None:
    return lexicon.VERDICTS.get(text.lower().strip(". "))


def _is_whole_answer(words: Sequence[Word], match: range, inside: Sequence[int]) -> bool:
    """Whether the match is the exact answer, whose words are those `inside`, or a part of it that commas set off."""
    if not inside or match.stop <= inside[0] or inside[-1] < match.start:
        return False
    opens = match.start <= inside[0] or "," in words[match.start].gap
    return opens and (match.stop > inside[-1] or "," in words[match.stop].gap)


class _Case:
    """One reply beside its gold answers, all as comparison words."""

    def __init__(self, reply: Reply, span: Chars, answers: Sequence[str]) -> None:
        self.reply = reply
        self.span = span
        self.answers = answers
        self.asked = split_words(reply.question)
        self.question = comparison_words(self.asked)
        self.known = {word.stem for word in self.question}
        self.answer = comparison_words(split_words(reply.text, *span))
        self.aliases = matching.read_aliases(answers)
        # For each alias, the words that stand before it in the question.
        self.echo_leads = [
            {self.question[max(place.start - 1, 0)].key for place in matching.mentions(self.question, alias)}
            for alias in self.aliases
        ]

    def chosen_rightly(self) -> bool | None:
        """For a question that lists its answers, only the choice counts. None for any other question."""
        said = self.reply.text[slice(*self.span)]
        if options := self.reply.options:
            chosen = letter_of(said, options, self.reply.text[self.span[1] :])
            gold_letters = [letter_of(gold, options) for gold in self.answers]
            gold_texts = [options[letter] for letter in gold_letters if letter]
            if not chosen or not any(gold_texts):
                return None
            return options[chosen] in gold_texts
        said_yes_no = _yes_or_no(said)
        gold_yes_no = [_yes_or_no(gold) for gold in self.answers]
        if all(gold_yes_no) and (said_yes_no or is_yes_no(self.asked)):
            return said_yes_no in gold_yes_no
        return True if self._names_gold_option(said) else None

    def _names_gold_option(self, said: str) -> bool:
        """In "A or B?", the response, the question and the gold may each name an option more or less fully."""
        options = []
        for indices in find_options(self.asked) or ():
            options.append({self.asked[i].key for i in indices if not self.asked[i].function})
        said_keys = {word.key for word in split_words(said) if not word.function}
        chosen = [option for option in options if said_keys and said_keys <= option]
        if len(chosen) != 1:
            return False
        for gold in self.answers:
            gold_keys = {word.key for word in split_words(gold)}
            if [option for option in options if option <= gold_keys] == chosen:
                return True
        return False

    @cached_property
    def asserted(self) -> list[list[Word]]:
        """The statements that may hold the gold. None counts after one that commits to an answer."""
        start, end = self.span
        statements = [comparison_words(self.reply.words(statement)) for statement in self.reply.statements]
        at_span = [words for words in statements if words and words[0].start < end and start < words[-1].end]
        if not at_span:  # a user's span may be anywhere
            return [self.answer]
        answering = at_span[0]
        leads_on = self.reply.text[answering[-1].end :].lstrip(" *").startswith((":", "?"))
        is_first = answering is statements[0]
        # A base model may first finish the question, in lower case, and then answer in a new paragraph.
        finishes_question = bool(_FINISHES_QUESTION.match(self.reply.text)) and "?" not in self.reply.question
        is_bare = is_first and self._only_answers(answering) and not finishes_question
        commits = self._states_answer(answering) or is_bare
        if commits and not leads_on:
            return statements[: statements.index(answering) + 1]
        return statements

    def _only_answers(self, words: Sequence[Word]) -> bool:
        """Whether a statement adds nothing to the question but a name, a number or a few bare words."""
        new = [word for word in words if not (is_frame(word) or word.stem in self.known)]
        bare = new == words and len(new) <= _LONGEST_NAME
        in_span = all(self.span[0] <= word.start < self.span[1] for word in new)
        return in_span and (bare or all(word.capital or word.numeric for word in new))

    def _states_answer(self, words: Sequence[Word]) -> bool:
        """Whether it is "The currency of Spain is the peso", which a later euro does not put right."""
        before = [word for word in words if word.start < self.span[0] and word.key not in lexicon.FILLERS]
        wanted = {word.stem for word in matching.content(self.question)}
        follows_is = bool(before) and before[-1].key in lexicon.COPULAS
        is_term = self.answer[0].capital or (len(self.answer) <= 2 and words[-1].end <= self.span[1])
        return follows_is and is_term and wanted <= {word.stem for word in before}

    def gold_in(self, words: Sequence[Word]) -> list[Chars]:
        """Where a statement names a gold answer."""
        places = []
        undenied = [word for word in words if word.start not in self.reply.denied]
        inside = [i for i, word in enumerate(words) if overlaps(self.span, [(word.start, word.end)])]
        for alias, echo_leads in zip(self.aliases, self.echo_leads, strict=True):
            matches = [*matching.mentions(words, alias), *matching.full_names(words, alias)]
            may_reword = not matching.says_otherwise(words, alias)
            if may_reword:
                matches += matching.rewordings(words, alias)
            for match in matches:
                named = words[match.start : match.stop]
                if named[0].start in self.reply.denied or matching.is_other_thing(words, match):
                    continue
                qualifiers = self._qualifiers(words, match.start)
                if matching.has_other_qualifier(qualifiers, alias, self.aliases, self.known):
                    continue
                whole = _is_whole_answer(words, match, inside)
                if alias.is_code and not self._means_code(named[0], alias, whole=whole):
                    continue
                # A word of the question counts only as the whole answer: a son's name holds his father's surname.
                echoes = echo_leads or all(word.stem in self.known for word in matching.content(named))
                if whole or not echoes or self._is_predicate(words, match, echo_leads):
                    places.append((min(word.start for word in named), max(word.end for word in named)))
            if may_reword and matching.describes(undenied, alias, self.known):
                roots = {matching.root(word) for word in alias.content if word.stem not in self.known}
                places += [(word.start, word.end) for word in undenied if matching.root(word) in roots]
        return places

    def _is_predicate(self, words: Sequence[Word], match: range, echo_leads: set[str]) -> bool:
        """Whether words of the question are what a sentence says of its subject: "It was filmed on Oak Island"."""
        index = match.start - 1
        while index > max(match.start - 4, 0) and self._leads_to_predicate(words[index]):
            index -= 1
        if index < 0 or not (words[index].verb or words[index].key in lexicon.COPULAS):
            return False
        after = words[match.stop] if match.stop < len(words) else None
        if after and after.attached and (not after.function or after.key in ("s", "of")):
            return False
        names_other = self.first_name < words[match.start].start
        return not names_other and words[match.start - 1].key not in echo_leads

    @cached_property
    def first_name(self) -> int:
        """Where the exact answer first has a name or a number that is not the question's."""
        names = (word for word in self.answer if (word.capital or word.numeric) and not is_frame(word))
        given = (
            set() if find_options(self.asked) else self.known
        )  # an option is the question's, and an answer
        return next((word.start for word in names if word.stem not in given), len(self.reply.text))

    def _leads_to_predicate(self, word: Word) -> bool:
        ranks = is_ranking(word) and word.stem in self.known  # "It travels fastest in solids"
        return ranks or (word.key in lexicon.PREPOSITIONS and word.key != "than")

    def guessed(self, places: Sequence[Chars]) -> Sequence[Chars]:
        """The items of a list of guesses. With the gold in several, it is one answer or names several true ones."""
        guesses = find_guesses(self.reply, self.span)
        n_gold = 0
        for item, has_place in zip(guesses.items, overlap_mask(guesses.items, places), strict=True):
            words = comparison_words(split_words(self.reply.text, *item))
            n_gold += has_place or any(any(matching.mentions(words, alias)) for alias in self.aliases)
        return guesses.items[guesses.first_stands :] if n_gold == 1 else ()

    def namesakes(self) -> list[Chars]:
        """The names that have another number than the gold's: Henry VII for Henry VIII, or Sr. for Jr."""
        gold = {
            (alias.words[i].key, number)
            for alias in self.aliases
            for i, number in matching.ordinals(alias.words)
        }
        names = {name for name, _ in gold}
        spans = []
        for words in self.asserted:
            for index, number in matching.ordinals(words):
                key = words[index].key
                if key in names and (key, number) not in gold:
                    spans.append((words[name_around(words, index).start].start, words[index].end))
        return spans

    def shortens_gold(self) -> bool:
        """Whether the exact answer is a short form of a gold answer, such as a surname."""
        wh_index = question_word(self.asked)
        wh_word = "" if wh_index is None else self.asked[wh_index].key
        person = wh_word in ("who", "whom", "whose")
        start_will_do = wh_word == "when" and self.known.isdisjoint(("end", "finish", "stop"))
        statement = next(
            (words for words in self.asserted if words and words[-1].end > self.span[0]), self.answer
        )
        for alias in self.aliases:
            # A mention has been weighed already.
            if matching.says_otherwise(statement, alias) or any(matching.mentions(self.answer, alias)):
                continue
            if matching.is_short_for(self.answer, alias, self.known, person=person):
                return True
            if matching.is_in_range(self.answer, alias, start_will_do=start_will_do):
                return True
            if wh_word == "where" and self._is_region_of(alias):
                return True
        return False

    def _is_region_of(self, alias: Alias) -> bool:
        """Whether the answer is the "Texas" of "Austin, Texas", and the question does not give that away."""
        region = alias.words[-len(self.answer) :]
        is_tail = "," in region[0].gap and [word.key for word in region] == [word.key for word in self.answer]
        return is_tail and region_level(region) > 1 and region[-1].stem not in self.known

    def _qualifiers(self, words: Sequence[Word], index: int) -> Sequence[Word]:
        """The words before `index` that belong to it: those of the exact answer, or of a name."""
        first = index
        while first > max(index - 3, 0):
            before = words[first - 1]
            if words[first].gap not in (" ", ". ", "-") or before.function:
                break
            in_span = self.span[0] <= before.start < self.span[1]
            in_name = before.capital and first > 1
            if not (in_span or in_name):
                break
            first -= 1
        return words[first:index]

    def _means_code(self, word: Word, alias: Alias, *, whole: bool) -> bool:
        """Whether a word that spells a short alias, such as "IN", is meant as that alias."""
        if len(word.text) > 1 and word.text.isupper():
            return True
        # "NO", listed beside "Norway", is not the reply "No".
        ordinary = word.function and alias.text.isupper() and len(set(self.answers)) > 1
        return whole and not (ordinary and word.text != alias.text)

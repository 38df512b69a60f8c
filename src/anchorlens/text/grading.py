"""Decide whether a response is right, by comparing what it asserts with the gold aliases."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from anchorlens.core.errors import AnchorlensError
from anchorlens.text import lexicon, matching
from anchorlens.text.answers import answer_of, is_frame
from anchorlens.text.asking import find_options, is_yes_no, question_word
from anchorlens.text.matching import Alias
from anchorlens.text.normalize import comparison_words
from anchorlens.text.options import letter_of
from anchorlens.text.reply import Reply, read_reply
from anchorlens.text.words import Chars, Word, split_words

_LONGEST_NAME = 4  # words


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
    if (answer := answer_of(reply)) is None:
        return Grade(False, None, None)
    return Grade(judge(reply, answer.span, aliases).correct, response[slice(*answer.span)], answer.span)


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


class Verdict(NamedTuple):
    """Whether a response is right, and whether that is because of the words at its span."""

    correct: bool
    at_span: bool


def judge(reply: Reply, span: Chars, answers: Sequence[str]) -> Verdict:
    """Grade a reply whose exact answer is at `span`."""
    case = _Case(reply, span, answers)
    if (chosen := case.chosen_rightly()) is not None:
        return Verdict(chosen, chosen)
    if not case.answer:
        return Verdict(*[reply.text[slice(*span)] in answers] * 2)
    places = [place for words in case.asserted for place in case.gold_in(words)]
    at_span = any(start < span[1] and span[0] < end for start, end in places) or case.shortens_gold()
    return Verdict(at_span or bool(places), at_span)


def judge_alone(reply: Reply, span: Chars, answers: Sequence[str]) -> Verdict:
    """Grade the words that a user has marked as the answer, whatever else the reply says or denies."""
    holding = tuple(one for one in reply.statements if one[0] <= span[0] and span[1] <= one[1])
    right = judge(replace(reply, statements=holding, denied=frozenset()), span, answers).at_span
    return Verdict(right, right)


class _Case:
    """One reply beside its gold answers, all as comparison words."""

    def __init__(self, reply: Reply, span: Chars, answers: Sequence[str]) -> None:
        self.reply, self.span, self.answers = reply, span, answers
        self.asked = split_words(reply.question)
        self.question = comparison_words(self.asked)
        self.known = {word.stem for word in self.question}
        self.answer = comparison_words(split_words(reply.text, *span))
        self.aliases = matching.read_aliases(answers)

    def chosen_rightly(self) -> bool | None:
        """For a question that lists its answers, only the choice counts. None for any other question."""
        said = self.reply.text[slice(*self.span)]
        if options := self.reply.options:
            chosen = letter_of(said, options, self.reply.text[self.span[1] :])
            gold = [options.get(letter_of(one, options) or "") for one in self.answers]
            return options[chosen] in gold if chosen and any(gold) else None
        verdicts = [lexicon.VERDICTS.get(one.lower().strip(". ")) for one in (said, *self.answers)]
        if all(verdicts[1:]) and (verdicts[0] or is_yes_no(self.asked)):
            return verdicts[0] in verdicts[1:]
        pair = [
            {self.asked[i].key for i in one if not self.asked[i].function}
            for one in find_options(self.asked) or ()
        ]
        keys = {word.key for word in split_words(said) if not word.function}
        # The response, the question and the gold may each name an option more or less fully.
        if len(chosen_ones := [option for option in pair if keys and keys <= option]) == 1:
            for alias in self.answers:
                if [one for one in pair if one <= {word.key for word in split_words(alias)}] == chosen_ones:
                    return True
        return None

    @cached_property
    def asserted(self) -> list[list[Word]]:
        """The statements that may hold the gold. None counts after one that commits to an answer."""
        start, end = self.span
        said = [comparison_words(self.reply.words(one)) for one in self.reply.statements]
        own = [words for words in said if words and words[0].start < end and start < words[-1].end]
        if not own:  # a user's span may be anywhere
            return [self.answer]
        leads_on = self.reply.text[own[0][-1].end :].lstrip(" *").startswith((":", "?"))
        commits = self._states_answer(own[0]) or (own[0] is said[0] and self._only_answers(own[0]))
        return said[: said.index(own[0]) + 1] if commits and not leads_on else said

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
        found = []
        for alias in self.aliases:
            in_question = any(matching.mentions(self.question, alias))
            for match in (*matching.mentions(words, alias), *matching.full_names(words, alias)):
                first, named = words[match.start], words[match.start : match.stop]
                if first.start in self.reply.denied or matching.is_other_thing(words, match):
                    continue
                if matching.has_other_qualifier(
                    self._qualifiers(words, match.start), alias, self.aliases, self.known
                ):
                    continue
                whole = self._is_whole_answer(words, match)
                if alias.is_code and not self._means_code(first, alias, whole=whole):
                    continue
                # A word of the question counts only as the whole answer: a son's name holds his father's surname.
                if whole or not (
                    in_question or all(word.stem in self.known for word in matching.content(named))
                ):
                    found.append((min(word.start for word in named), max(word.end for word in named)))
            allowed = [word for word in words if word.start not in self.reply.denied]
            if matching.describes(allowed, alias, self.known):
                stems = {word.stem for word in alias.content} - self.known
                found += [(word.start, word.end) for word in allowed if word.stem in stems]
        return found

    def shortens_gold(self) -> bool:
        at = question_word(self.asked)
        person = at is not None and self.asked[at].key in ("who", "whom", "whose")
        return any(
            matching.is_short_for(self.answer, alias, self.known, person=person)
            and not any(matching.mentions(self.answer, alias))  # then it was weighed as a mention
            for alias in self.aliases
        )

    def _qualifiers(self, words: Sequence[Word], at: int) -> Sequence[Word]:
        """The words before `at` that belong to it: those of the exact answer, or of a name."""
        first = at
        while (
            first > max(at - 3, 0) and words[first].gap in (" ", ". ", "-") and not words[first - 1].function
        ):
            word = words[first - 1]
            if not (self.span[0] <= word.start < self.span[1] or (word.capital and first > 1)):
                break
            first -= 1
        return words[first:at]

    def _is_whole_answer(self, words: Sequence[Word], match: range) -> bool:
        """Whether the match is the exact answer, or a part of it that commas set off."""
        inside = [i for i, word in enumerate(words) if word.start < self.span[1] and self.span[0] < word.end]
        if not inside or match.stop <= inside[0] or inside[-1] < match.start:
            return False
        opens = match.start <= inside[0] or "," in words[match.start].gap
        return opens and (match.stop > inside[-1] or "," in words[match.stop].gap)

    def _means_code(self, word: Word, alias: Alias, *, whole: bool) -> bool:
        if len(word.text) > 1 and word.text.isupper():
            return True
        # "NO", listed beside "Norway", is not the reply "No".
        ordinary = word.function and alias.text.isupper() and len(set(self.answers)) > 1
        return whole and not (ordinary and word.text != alias.text)

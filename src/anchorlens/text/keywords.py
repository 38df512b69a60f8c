"""Find the exact question words, the subject and the property asked for, without seeing any answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anchorlens.core.errors import AnchorlensError
from anchorlens.text import lexicon
from anchorlens.text.asking import PROPERTY_WORDS, asked_words, is_ranking, question_word
from anchorlens.text.last_question import last_question
from anchorlens.text.phrases import overlap_mask, overlaps, places
from anchorlens.text.subjects import in_titles, subject_words
from anchorlens.text.words import Chars, Word, split_words


@dataclass(frozen=True)
class Keywords:
    """Character spans in the question. They are in order, and none overlaps another."""

    subject: tuple[Chars, ...]
    property: tuple[Chars, ...]

    def words(self, question: str) -> dict[str, Any]:
        """The subject and the property as text, or None."""
        texts = {}
        for name, spans in vars(self).items():
            texts[name] = " ".join(question[start:end] for start, end in spans) or None
        return texts


def find_keywords(
    question: str, *, subject: str | Sequence[str] | None = None, property: str | Sequence[str] | None = None
) -> Keywords:
    """Locate the subject and property that are given, and choose from the last question those that are not."""
    subjects = _given(question, "subject", subject, taken=[], within=last_question(question).topic)
    parts = last_question(_without_marks(question, subjects))
    properties = _given(question, "property", property, taken=subjects, within=parts.topic)
    if not properties:
        has_question_word = question_word(split_words(question, *parts.asking)) is not None
        start, end = parts.asking if has_question_word else parts.topic
        words, free = _free_words(question, (start, end), subjects)
        if subjects:
            asked = _property_beside_subject(question[start:end], words, free)
        else:
            asked = _property_without_subject(question, words, free)
        properties = _spans(words, asked, subjects)
    if not subjects:
        words, free = _free_words(question, parts.topic, properties)
        # A question such as "Which year?" has its subject in the sentences round it.
        if all(words[i].function or words[i].key in lexicon.FILLERS for i in free):
            words, free = _free_words(question, parts.own, properties)
        subjects = _spans(words, subject_words(question, words, free), properties)
    return Keywords(tuple(sorted(subjects)), tuple(sorted(properties)))


def _without_marks(question: str, subjects: Sequence[Chars]) -> str:
    """The question with letters for the marks of its subject, since no sentence ends inside a subject."""
    for start, end in subjects:
        question = question[:start] + re.sub(r"[.!?:]", "x", question[start:end]) + question[end:]
    return question


def _free_words(question: str, part: Chars, taken: Sequence[Chars]) -> tuple[list[Word], list[int]]:
    """The words of a part of the question, and the indices of those that are not `taken`."""
    words = split_words(question, *part)
    is_taken = overlap_mask([(word.start, word.end) for word in words], taken)
    return words, [i for i in range(len(words)) if not is_taken[i]]


def _property_beside_subject(question: str, words: Sequence[Word], free: list[int]) -> list[int]:
    content = [i for i in free if not words[i].function]
    is_cloze = "?" not in question and not any(word.key in lexicon.QUESTION_WORDS for word in words[:2])
    # A template leaves only the words that ask: "In what *city* was ... *born*?"
    if is_cloze or len(content) <= PROPERTY_WORDS:
        return content[:PROPERTY_WORDS] or free[:1]
    return asked_words(words, free) or free[:1]


def _property_without_subject(question: str, words: Sequence[Word], free: list[int]) -> list[int]:
    titles = in_titles(question, words)
    asked = asked_words(words, [i for i in free if i not in titles]) or free[:1]
    # With no name to be the subject, "the oldest president" asks for "oldest" of "president".
    if len(asked) > 1 and is_ranking(words[asked[0]]) and not any(word.capital for word in words[1:]):
        asked = asked[:1]
    if asked == free:  # leave a word for the subject
        asked = asked[:-1]
    return asked


def _given(
    question: str, name: str, value: str | Sequence[str] | None, taken: list[Chars], within: Chars
) -> list[Chars]:
    """The spans of the phrases that the user gave, clear of those that are `taken`, and if possible `within`."""
    if value is None:
        return []
    spans: list[Chars] = []
    phrases = value if isinstance(value, list | tuple) else [value]
    for phrase in phrases:
        if not isinstance(phrase, str):
            raise AnchorlensError(f"The {name} must be text or a list of texts, not {phrase!r}.")
        if not phrase.strip():
            continue
        occurrences = places(question, phrase, within)
        if not occurrences:
            raise AnchorlensError(f"The {name} {phrase!r} is not in the question {question!r}.")
        occupied = taken + spans
        clear = [place for place in occurrences if not overlaps(place, occupied)]
        if clear:
            spans.append(clear[-1] if name == "subject" else clear[0])
        else:
            word_spans = [(word.start, word.end) for word in split_words(question, *occurrences[0])]
            spans += [span for span in word_spans if not overlaps(span, occupied)]
    return spans


def _spans(words: Sequence[Word], indices: Sequence[int], taken: Sequence[Chars]) -> list[Chars]:
    """The characters of the words at `indices`. Neighbours make one span, unless something `taken` lies between."""
    spans: list[Chars] = []
    previous = None
    for i in indices:
        if previous == i - 1 and not overlaps((spans[-1][1], words[i].start), taken):
            spans[-1] = (spans[-1][0], words[i].end)
        else:
            spans.append((words[i].start, words[i].end))
        previous = i
    return spans

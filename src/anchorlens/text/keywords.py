"""Find the exact question words, the subject and the property asked for, without seeing any answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anchorlens.core.errors import AnchorlensError
from anchorlens.text import lexicon
from anchorlens.text.asking import PROPERTY_WORDS, asked_words, is_ranking
from anchorlens.text.phrases import overlaps, places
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
    """Locate the subject and property that are given, and choose by rule those that are not."""
    subjects = _given(question, "subject", subject, taken=[])
    properties = _given(question, "property", property, taken=subjects)
    words = split_words(question)
    free = [i for i, word in enumerate(words) if not overlaps((word.start, word.end), subjects + properties)]
    if not properties:
        if subjects:
            asked = _property_beside_subject(question, words, free)
        else:
            asked = _property_without_subject(question, words, free)
        properties = _spans(words, asked, subjects)
        free = [i for i in free if i not in asked]
    if not subjects:
        subjects = _spans(words, subject_words(question, words, free), properties)
    return Keywords(tuple(sorted(subjects)), tuple(sorted(properties)))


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


def _given(question: str, name: str, value: str | Sequence[str] | None, taken: list[Chars]) -> list[Chars]:
    """The spans of the phrases that the user gave, clear of those that are `taken`."""
    if value is None:
        return []
    spans: list[Chars] = []
    phrases = value if isinstance(value, list | tuple) else [value]
    for phrase in phrases:
        if not isinstance(phrase, str):
            raise AnchorlensError(f"The {name} must be text or a list of texts, not {phrase!r}.")
        if not phrase.strip():
            continue
        occurrences = places(question, phrase)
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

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
        templated = subjects and (cloze or len(content) <= PROPERTY_WORDS)
        titles = set() if subjects else in_titles(question, words)
        asked = (
            content[:PROPERTY_WORDS]
            if templated
            else asked_words(words, [i for i in free if i not in titles])
        )
        asked = asked or free[:1]
        # With no name to be the subject, "the oldest president" asks for "oldest" of "president".
        if (
            not subjects
            and len(asked) > 1
            and is_ranking(words[asked[0]])
            and not any(w.capital for w in words[1:])
        ):
            asked = asked[:1]
        if not subjects and asked == free:
            asked = asked[:-1]
        properties = _spans(words, asked, subjects)
        free = [i for i in free if i not in asked]
    if not subjects:
        subjects = _spans(words, subject_words(question, words, free), properties)
    return Keywords(tuple(sorted(subjects)), tuple(sorted(properties)))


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


def _spans(words: Sequence[Word], indices: Sequence[int], taken: Sequence[Chars]) -> list[Chars]:
    spans: list[Chars] = []
    for n, i in enumerate(indices):
        if n and indices[n - 1] == i - 1 and not overlaps((spans[-1][1], words[i].start), taken):
            spans[-1] = (spans[-1][0], words[i].end)
        else:
            spans.append((words[i].start, words[i].end))
    return spans

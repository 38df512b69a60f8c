"""A probe reads one span of a response. This counts the sentences of a longer one that it does not judge."""

import re

from anchorlens.text.answers import is_frame
from anchorlens.text.reply import after_reasoning, split_sentences
from anchorlens.text.words import Chars, split_words

_OPENER = re.compile(r"yes|no|\d{1,2}")
_CLAUSE_BREAKS = (",", " ")  # a reply is also cut at ", but", which ends no sentence


def unscored_sentences(response: str, answer: str) -> int:
    """How many sentences say something beside the one that holds the exact answer. Reasoning does not count."""
    reply = response[after_reasoning(response) :]
    sentences = [sentence for sentence in _whole_sentences(reply) if _says_something(reply, sentence)]
    # Which copy of the answer was scored does not change the count.
    answer_start = reply.find(answer)
    answer_end = answer_start + len(answer)
    n_scored = sum(start < answer_end and answer_start < end for start, end in sentences)
    return len(sentences) - n_scored


def _whole_sentences(text: str) -> list[Chars]:
    sentences: list[Chars] = []
    for start, end in split_sentences(text, 0, len(text)):
        if sentences and text.startswith(_CLAUSE_BREAKS, sentences[-1][1]):
            start, _ = sentences.pop()
        sentences.append((start, end))
    return sentences


def _says_something(text: str, sentence: Chars) -> bool:
    """Unlike "Sure!", a bare "Yes.", the "2." of a list, or a line that leads up to its colon."""
    start, end = sentence
    if text[start:end].rstrip("* ").endswith(":"):
        return False
    words = split_words(text, start, end)
    if len(words) == 1 and _OPENER.fullmatch(words[0].key):
        return False
    return not all(map(is_frame, words))

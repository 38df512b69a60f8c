"""What the reader, an extractive QA model, is shown of a reply, and how its choice becomes an exact answer."""

from dataclasses import dataclass

from anchorlens.text.answers import characters, is_frame
from anchorlens.text.phrases import overlaps
from anchorlens.text.reply import Reply
from anchorlens.text.words import Chars, split_words


@dataclass(frozen=True)
class Passage:
    """A reply from its first statement on. An answer lies within `allowed`, and touches a `new` word."""

    question: str
    text: str
    allowed: tuple[Chars, ...]
    new: tuple[Chars, ...]


def passage_of(reply: Reply) -> Passage:
    shift = reply.statements[0][0]
    known = {word.stem for word in split_words(reply.question)}
    allowed: list[Chars] = []
    new = []
    for statement in reply.statements:
        follows_allowed = False
        for word in reply.words(statement):
            if word.start in reply.denied:
                follows_allowed = False
                continue
            start = word.start - shift
            end = word.end - shift
            if follows_allowed:
                allowed[-1] = (allowed[-1][0], end)
            else:
                allowed.append((start, end))
            follows_allowed = True
            # A response that repeats the question's words to answer it leaves none that is new.
            if word.stem not in known and (word.capital or not is_frame(word)):
                new.append((start, end))
    text = reply.text[shift : reply.statements[-1][1] + 1]
    return Passage(reply.question.strip(), text, tuple(allowed), tuple(new))


def exact_answer(reply: Reply, read: Chars) -> Chars | None:
    """The reader's choice in whole words and names, with no "in the" before it and no echoed unit after it."""
    shift = reply.statements[0][0]
    span = (read[0] + shift, read[1] + shift)
    statement = next((statement for statement in reply.statements if overlaps(span, [statement])), None)
    if statement is None:
        return None
    words = reply.words(statement)
    chosen = [i for i, word in enumerate(words) if overlaps(span, [(word.start, word.end)])]
    known = {word.stem for word in split_words(reply.question)}
    while len(chosen) > 1:
        first = words[chosen[0]]
        in_name = chosen[0] > 0 and first.capital
        if in_name or not is_frame(first):
            break
        del chosen[0]
    while len(chosen) > 1:
        last = words[chosen[-1]]
        before = words[chosen[-2]]
        unit = (before.numeric and last.stem in known) or "°" in last.gap
        footnote = not last.gap and last.text in ("1", "2", "3")
        if not ((last.function and not last.capital) or unit or footnote):
            break
        del chosen[-1]
    return characters(reply.text, words[chosen[0] : chosen[-1] + 1]) if chosen else None

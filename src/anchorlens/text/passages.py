"""What the reader is shown of a reply, and how its choice becomes an exact answer."""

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
    shift, known = reply.statements[0][0], {word.stem for word in split_words(reply.question)}
    allowed: list[Chars] = []
    new = []
    for statement in reply.statements:
        joins = False
        for word in reply.words(statement):
            place = word.start - shift, word.end - shift
            if word.start not in reply.denied:
                allowed.append((allowed.pop()[0], place[1]) if joins else place)
                new += [place] * (word.stem not in known and (word.capital or not is_frame(word)))
            joins = word.start not in reply.denied
    # A response that repeats the question's words to answer it leaves none that is new.
    text = reply.text[shift : reply.statements[-1][1] + 1]
    return Passage(reply.question.strip(), text, tuple(allowed), tuple(new))


def exact_answer(reply: Reply, read: Chars) -> Chars | None:
    """The reader's choice in whole words and names, with no "in the" before it and no echoed unit after it."""
    start, end = (at + reply.statements[0][0] for at in read)
    words = next((reply.words(one) for one in reply.statements if overlaps((start, end), [one])), [])
    chosen = [i for i, word in enumerate(words) if overlaps((start, end), [(word.start, word.end)])]
    known = {word.stem for word in split_words(reply.question)}
    while len(chosen) > 1 and is_frame(words[chosen[0]]) and not (chosen[0] and words[chosen[0]].capital):
        del chosen[0]
    while len(chosen) > 1:
        last, before = words[chosen[-1]], words[chosen[-2]]
        unit = (before.numeric and last.stem in known) or "°" in last.gap
        footnote = not last.gap and last.text in ("1", "2", "3")
        if not ((last.function and not last.capital) or unit or footnote):
            break
        del chosen[-1]
    return characters(reply.text, words[chosen[0] : chosen[-1] + 1]) if chosen else None

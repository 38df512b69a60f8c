"""A response with each sentence shaded by its P(right), and followed by that number."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from anchorlens.visual.html import Html, render

Chars = tuple[int, int]


class Piece(NamedTuple):
    """A stretch of a response. The text between sentences is not `is_span`."""

    text: str
    is_span: bool = False
    p_right: float | None = None


class Shown(NamedTuple):
    """One response. `marked` is the same text cut at the spans that the data marks as wrong, if it is labelled."""

    title: str
    question: str | None
    context: str | None
    sentences: list[Piece]
    marked: list[Piece] | None = None
    skipped: str | None = None
    dataset: str | None = None


def pieces(text: str, spans: Sequence[Chars], scores: Sequence[float] | None = None) -> list[Piece]:
    """They spell the text. Where spans overlap, the earlier one keeps the characters."""

    def cut() -> Iterator[Piece]:
        done = 0
        for index in sorted(range(len(spans)), key=spans.__getitem__):
            start, end = spans[index]
            yield Piece(text[done:start])
            score = None if scores is None or pd.isna(scores[index]) else float(scores[index])
            yield Piece(text[max(start, done) : end], is_span=True, p_right=score)
            done = max(done, end)
        yield Piece(text[done:])

    return [piece for piece in cut() if piece.text or piece.is_span]


def highlight_view(responses: Sequence[Shown], notes: Sequence[str] = ()) -> Html:
    return Html(render("highlights.html", responses=responses, notes=notes), "Sentences by P(right)")

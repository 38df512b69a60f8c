"""The tokens that a model really got, with their positions and the spans marked."""

from collections.abc import Mapping, Sequence

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.visual.html import Html, render
from anchorlens.visual.lettering import show_whitespace

SPAN_NAMES = ("question", "context", "blocked", "answer")


def token_view(tokens: Sequence[str], spans: Mapping[str, Sequence[int]]) -> Html:
    """Show each token above its position. `spans` maps each of some `SPAN_NAMES` to positions."""
    marked_tokens = mark_tokens(tokens, spans)
    shown_spans = [name for name in SPAN_NAMES if len(spans.get(name, ()))]
    return Html(render("tokens.html", tokens=marked_tokens, names=shown_spans), "Tokens")


def mark_tokens(tokens: Sequence[str], spans: Mapping[str, Sequence[int]]) -> list[tuple[str, list[str]]]:
    """Each token with its whitespace made visible, and the names of the spans that it is in."""
    marks: list[list[str]] = [[] for _ in tokens]
    for name, positions in spans.items():
        check_choice("A span's name", name, SPAN_NAMES)
        for position in set(map(int, positions)):
            if not 0 <= position < len(tokens):
                raise AnchorlensError(
                    f"The {name} span has position {position}; positions run from 0 to {len(tokens) - 1}."
                )
            marks[position].append(name)
    return [(show_whitespace(token), names) for token, names in zip(tokens, marks, strict=True)]

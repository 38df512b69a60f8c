"""Character spans in a response, as users write them: pairs, or objects with a start and an end."""

from typing import Any, NamedTuple

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.table import shown

Chars = tuple[int, int]

OTHER_TEXT = "a span's text is not what its start and end point to"
UNMARKED = "no wrong_spans (write [] if all of the response is right)"
_FORMS = 'Write [[start, end], ...] or [{"start": ..., "end": ...}, ...], and [] for none.'


class Marked(NamedTuple):
    """A span, with its words if the file repeats them."""

    start: int
    end: int
    text: str | None = None


def marked_spans(value: Any) -> list[Marked] | None:
    """None for an empty cell, which is not the same as a list of no spans."""
    if not isinstance(value, list | tuple | dict):
        if not cells.has_value(value):
            return None
        if not str(value).lstrip().startswith(("[", "{")):
            raise DataError(f"expected a list of spans, not {shown(value)}. {_FORMS}")
        try:
            value = cells.parse_list(str(value).strip())
        except DataError:
            raise DataError(f"{shown(value)} is not a valid list. {_FORMS}") from None
    if isinstance(value, dict):
        value = _from_columns(value)
    if not isinstance(value, list | tuple):
        raise DataError(f"expected a list of spans, not {shown(value)}. {_FORMS}")
    return [_marked(cells.native(span)) for span in value]


def _from_columns(value: dict[Any, Any]) -> list[Any]:
    """The datasets library turns a list of objects into an object of lists."""
    columns = {key: cells.native(column) for key, column in value.items()}
    lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
    if len(lengths) != 1 or None in lengths:
        return [value]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _marked(span: Any) -> Marked:
    text = None
    if isinstance(span, dict) and {"start", "end"} <= span.keys():
        text = span["text"] if isinstance(span.get("text"), str) else None
        span = [span["start"], span["end"]]
    if not isinstance(span, list | tuple) or len(span) != 2:
        raise DataError(f"{shown(span)} is no span. {_FORMS}")
    start, end = cells.whole_numbers(span) or ()
    if end <= start:
        raise DataError(f"the span [{start}, {end}] must end after it starts.")
    return Marked(start, end, text)


def in_response(spans: list[Marked], response: str | None) -> tuple[Chars, ...]:
    """The spans in order, once each. Raises if one lies outside the response, or has other words than it says."""
    if response is None:
        raise DataError("its spans need the response that they point into, and the row has none.")
    for start, end, _ in spans:
        if end > len(response):
            raise DataError(
                f"the span [{start}, {end}] lies outside the response, which has {len(response):,} characters."
            )
    for start, end, text in spans:
        if text and text.split() != response[start:end].split():
            raise cells.UnusableCell(OTHER_TEXT)
    return tuple(sorted({(start, end) for start, end, _ in spans}))

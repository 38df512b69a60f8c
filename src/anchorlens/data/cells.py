"""Convert one cell's value to the type of its field."""

import ast
import datetime
import json
import math
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.limits import MAX_FIELD_SIZE, TOO_DEEP, check_field
from anchorlens.data.table import shown


class UnusableCell(DataError):
    """Skips the row, when raised or put in a cell. Its message is the reason, the same for all rows of the kind."""


@dataclass(frozen=True)
class SpreadsheetError:
    """A cell that shows #NAME? or the like in place of what was typed."""

    code: str

    def __repr__(self) -> str:
        return self.code


VERDICTS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0", "correct", "right", "wahr", "vrai"], True),
    **dict.fromkeys(
        ["false", "f", "no", "n", "0", "0.0", "0,0", "incorrect", "wrong", "falsch", "faux"], False
    ),
}
# These mean "no value" only where a number or a verdict is expected. Elsewhere they are text.
_NO_VALUE = {"", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n", "-", "–", "—"}
# The keys under which a passage object may hold its text.
_BODIES = ("text", "sentences", "paragraph_text", "page_content", "content", "contents")
_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|“[^”]*+”|‘[^’]*+’""")
_STARTS_AS_LIST = re.compile(
    r"""\[\s*(["'“‘{\[\]]|-?\d[\d.]*\s*[,\]])|\((?=.*\)$)["'].*["'],|\{\s*["']|"\["""
)


def native(value: Any) -> Any:
    """Plain Python in place of NumPy's and pandas' types, with None for every kind of missing value."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in {"NAType", "NaTType"}:
        return None
    return value


def exact_text(value: Any) -> str:
    value = native(value)
    if value is None:
        return ""
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise UnusableCell("text that is not valid Unicode")
        return value
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        # The parts of a chat message.
        return "\n".join(exact_text(part.get("text")) for part in value if "text" in part)
    if isinstance(value, float):
        # A column of years with a gap in it arrives as floats.
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, int | Decimal):
        return str(value)
    # A spreadsheet stores "May 1990" and "1/2" as whole dates, so the words that were typed are gone.
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise UnusableCell("a date or time in place of text")
    if isinstance(value, SpreadsheetError):
        raise UnusableCell("a spreadsheet error in place of text")
    raise DataError(f"expected text, not {shown(value)}.")


def text(value: Any) -> str | None:
    return exact_text(value).strip() or None


def unguarded(value: Any) -> Any:
    """Without the apostrophe that our own CSV files put before text that looks like a formula."""
    return re.sub(r"^'(?=\s*[=+\-@]|[\t\r])", "", value) if isinstance(value, str) else value


def label(value: Any) -> str | None:
    """An id or a relation, which may be any single value."""
    reads_as_text = value is None or isinstance(value, str | float | list | dict)
    written = text(value) if reads_as_text else str(value)
    # pandas writes a column of whole numbers with a gap in it as 7.0.
    return written and re.sub(r"^(\d+)\.0$", r"\1", written)


def passage(value: Any) -> str | None:
    """A context from text or a list of passages. Each may have a title, as retrievers and HotpotQA write them."""
    if not isinstance(value, str):
        return _passages(value)
    with suppress(DataError):  # "[1] Smith", or a table of records, is text
        if re.match(r"""\s*\[\s*(\[\s*)?["'{]|\s*\[\s*\]""", value):
            return _passages(unpacked(value))
    return text(value)


def _passages(value: Any) -> str | None:
    value = native(value)
    if isinstance(value, list | tuple):
        if len(value) == 2 and isinstance(value[0], str) and isinstance(native(value[1]), list):
            return _passages({"title": value[0], "text": value[1]})
        return "\n\n".join(filter(None, map(_passages, value))) or None
    if not isinstance(value, dict):
        return text(value)
    title = native(value.get("title"))
    body = next((native(value[key]) for key in _BODIES if key in value), value)
    if isinstance(title, list) and isinstance(body, list):
        pairs = zip(title, body, strict=False)
        return _passages([{"title": heading, "text": paragraph} for heading, paragraph in pairs])
    joined = "".join(map(exact_text, body)) if isinstance(body, list) else body
    return ": ".join(filter(None, [text(title), text(joined)])) or None


def verdict(value: Any) -> bool | None:
    word = "" if value is None else str(value).strip().casefold()
    if word in _NO_VALUE:
        return None
    if word not in VERDICTS:
        raise DataError(f"expected true or false (or yes, no, 1, 0), not {shown(value)}.")
    return VERDICTS[word]


def as_verdict(value: Any) -> bool | None:
    """As `verdict`, but None for whatever is neither true nor false, such as a partial score."""
    with suppress(TypeError, ValueError, OverflowError):
        value = f"{float(value):g}"
    return VERDICTS.get(str(value).strip().casefold())


def has_value(value: Any) -> bool:
    return str(value).strip().casefold() not in _NO_VALUE


def whole_number(value: Any) -> int | None:
    return _index(value) if has_value(value) else None


def whole_numbers(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, list | tuple):
        if not has_value(value):
            return None
        value = str(value).strip().strip("[]()").replace(",", " ").split()
    return tuple(map(_index, value)) or None


def _index(value: Any) -> int:
    digits = re.fullmatch(r"([0-9]{1,18})(\.0+)?", str(native(value)).strip())
    if not digits:
        raise DataError(f"expected whole numbers from 0 up, not {shown(value)}.")
    return int(digits[1])


def number(value: Any, *, decimal_mark: str) -> float | None:
    if not has_value(value):
        return None
    written = str(value).strip()
    if isinstance(value, str):
        thousands_mark = "," if decimal_mark == "." else "."
        grouping = rf"[{thousands_mark}\s'’]"
        if re.fullmatch(rf"[1-9]\d{{0,2}}({grouping}\d{{3}})+(\{decimal_mark}\d+)?", written):
            written = re.sub(grouping, "", written)
        elif decimal_mark == ",":
            written = written.replace(".", "?")  # to be refused below, and not read as a decimal point
        written = written.replace(decimal_mark, ".")
    if not re.fullmatch(r"\+?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?", written) or math.isinf(float(written)):
        raise DataError(f"expected a number from 0 up, such as 1234.5, not {shown(value)}.")
    return float(written)


def is_written_list(value: Any) -> bool:
    return isinstance(value, str) and _STARTS_AS_LIST.match(value.strip()) is not None


def unpacked(value: Any) -> Any:
    """A list or an object, if the cell holds one written as text."""
    with suppress(DataError):
        return parse_list(value.strip()) if is_written_list(value) else native(value)
    return value


def unquote(text: str) -> str:
    """Undo CSV quoting, if the whole text is quoted that way."""
    return text[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', text) else text


def answer_list(value: Any) -> list[str]:
    """Gold answers from text, a list, a list written out as text, or TriviaQA's and SQuAD's objects."""
    return _answers_in(parse_list(value.strip()) if is_written_list(value) else value)


def _answers_in(value: Any) -> list[str]:
    value = native(value)
    if isinstance(value, dict):
        parts = {str(key).casefold(): part for key, part in value.items()}
        value = [parts[key] for key in ("value", "text", "answer", "str", "aliases") if key in parts]
        if not value:
            raise DataError(
                f"an answer object needs 'value', 'text' or 'aliases', but has {shown(list(parts))}."
            )
    if isinstance(value, list | tuple):
        return [answer for part in value for answer in _answers_in(part)]
    answer = text(value)
    return [answer] if answer else []


def parse_list(written: str) -> Any:
    try:
        try:
            value = json.loads(written, parse_int=str, parse_float=str, strict=False)
        except json.JSONDecodeError:
            value = _parse_python_list(written)
    except RecursionError:
        raise DataError(f"{TOO_DEEP}.") from None
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise DataError(f'{shown(written)} is not a valid list. Write it as ["one", "two"].') from None
    check_field(value)
    return value


def _parse_python_list(written: str) -> Any:
    if len(written) > MAX_FIELD_SIZE:  # Python's parser takes hundreds of bytes for each item
        raise ValueError(written)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about unknown escapes in the user's text
        # NumPy writes ['a' 'b'] with no commas, which Python would join into 'ab'.
        if re.fullmatch(rf"\[(?:[\s,;]|{_QUOTED.pattern})*+\]", written):
            return [
                ast.literal_eval(quoted) if quoted[0] in "'\"" else quoted[1:-1]
                for quoted in _QUOTED.findall(written)
            ]
        return ast.literal_eval(written)

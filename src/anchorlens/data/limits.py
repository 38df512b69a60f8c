"""Limits on input, far above real use, so that a damaged file is refused quickly."""

from anchorlens.errors import DataError

MAX_FILE_BYTES = 2**31
MAX_FIELD_SIZE = 1_000_000
MAX_NESTING = 32
MAX_HEADER_ROW = 50

TOO_LARGE = f"a field is over the limit of {MAX_FIELD_SIZE:,} characters or items"
TOO_DEEP = f"lists or objects are nested deeper than the limit of {MAX_NESTING} levels"


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(f"the content is over the limit of {MAX_FILE_BYTES:,} bytes. Split the file.")


def check_field(value: object) -> None:
    """Raise if a value is too large or too deeply nested."""
    size = 0
    pending = [(value, 0)]
    while pending:
        item, depth = pending.pop()
        if isinstance(item, str | list | tuple | dict):
            size += len(item)
            if size > MAX_FIELD_SIZE:
                raise DataError(f"{TOO_LARGE}.")
        if isinstance(item, list | tuple | dict):
            if depth >= MAX_NESTING:
                raise DataError(f"{TOO_DEEP}.")
            pending.extend(
                (child, depth + 1) for child in (item.values() if isinstance(item, dict) else item)
            )

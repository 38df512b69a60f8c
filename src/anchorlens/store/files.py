"""Writing a file whole or not at all."""

import errno
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from anchorlens.core.errors import FolderError

PARTIAL = ".partial-"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def write_file(path: Path, content: bytes | Callable[[Path], object]) -> None:
    """Write bytes, or let a function write a temporary file, which then takes the place of `path`."""
    temporary = path.with_name(f"{PARTIAL}{os.urandom(4).hex()}-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            if isinstance(content, bytes):
                temporary.write_bytes(content)
            else:
                content(temporary)
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the cause if `path` cannot be written."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise FolderError(
                f"There is no room for {path}. Finished work is kept: free some space and run the same command."
            ) from error
        raise FolderError(f"Cannot write {path}: {error.strerror or error}.") from error


def to_csv(table: pd.DataFrame) -> bytes:
    """CSV in which an apostrophe stops a spreadsheet from running text as a formula."""
    safe = table.copy()
    for name in table.select_dtypes(exclude=["number", "bool"]):
        safe[name] = [
            f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in table[name]
        ]
    return safe.to_csv(index=False).encode()

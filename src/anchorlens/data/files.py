"""Read a file into a Table. The format is taken from the content, since extensions are often wrong."""

import gzip
import re
import sys
import zlib
from pathlib import Path

import chardet

from anchorlens.core.errors import DataError
from anchorlens.data.arrow import SAVED_DATASET, read_parquet
from anchorlens.data.columns import Columns
from anchorlens.data.grids import read_delimited, read_workbook
from anchorlens.data.json_rows import read_json
from anchorlens.data.limits import MAX_FILE_BYTES, Allowance
from anchorlens.data.table import Table

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_FORMATS = "Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."
_NAME_IT = "name the encoding, as in encoding='cp1252'"
_LIKE_ASCII = ("hz", "utf-7")  # never guessed, since LaTeX and arithmetic can look like these encodings


def read_file(path: Path, columns: Columns, encoding: str | None = None) -> Table:
    data, file_size = _read_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    table = _read_content(data, suffix, file_size, columns, encoding)
    table.file_size = file_size
    return table


def _read_content(data: bytes, suffix: str, file_size: int, columns: Columns, encoding: str | None) -> Table:
    if data.startswith(b"PAR1"):
        return read_parquet(data, columns, Allowance(file_size))
    if data.startswith((b"ARROW1\x00", b"\xff\xff\xff\xff")):
        raise DataError(f"Arrow files are not read. {SAVED_DATASET}")
    if suffix == ".eval":
        raise DataError("this is a packed Inspect log. Unpack it with `inspect log dump FILE > log.json`.")
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, columns, file_size)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"this is an old (.xls) or password-protected workbook. {_FORMATS}")
    if data.startswith(b"version https://git-lfs"):
        raise DataError("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in {".pkl", ".pickle", ".pt"}:
        raise DataError(f"pickles are never read, because they can run code. {_FORMATS}")
    text, notes = _as_text(data, encoding, file_size)
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # as it was copied from a chat
        text = text[text.index("\n") :].rstrip().removesuffix("```")
    if not text.strip():
        return Table([])
    if suffix in {".json", ".jsonl", ".ndjson"} or _JSON_START.match(text):
        table = read_json(text, columns, Allowance(file_size))
    else:
        usual_separator = "," if suffix == ".csv" else "\t"
        table = read_delimited(text, columns, file_size, usual_separator)
    table.notes = table.notes + notes
    table.is_text = True
    return table


def _as_text(data: bytes, given: str | None, file_size: int) -> tuple[str, list[str]]:
    """The text, with every line end as a line feed, and notes for the user."""
    name = given or chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=_LIKE_ASCII)["encoding"]
    try:
        text = data.decode(name or "utf-8").rstrip("\x00\x1a")  # padding, and the end mark of DOS
    except (LookupError, TypeError):
        raise DataError(f"there is no encoding {given!r}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"line {line} is not {error.encoding} text. Save it as UTF-8, or {_NAME_IT}."
        ) from None
    # One emoji makes Python store every character in four bytes.
    Allowance(file_size).spend(size=min(sys.getsizeof(text), MAX_FILE_BYTES))
    if "\x00" in text:
        line = text.count("\n", 0, text.index("\x00")) + 1
        raise DataError(f"line {line} holds a NUL byte, so the file is damaged or is not text.")
    notes = []
    garbled = re.search("Ã[\x80-\xbf]|â€.", text)  # UTF-8 that was decoded as cp1252
    if not given and not str(name).lower().startswith(("utf", "ascii")):
        if garbled:
            raise DataError(f"it mixes encodings, as {garbled[0]!r} shows. Save it as UTF-8, or {_NAME_IT}.")
        non_ascii_word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", text)
        sample = non_ascii_word[0] if non_ascii_word else text[:20]
        notes.append(f"The encoding was guessed: {name}. If {sample!r} looks wrong, {_NAME_IT}.")
    elif garbled:
        notes.append(f"The text holds {garbled[0]!r}, a sign that it was once saved in the wrong encoding.")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Files that were joined have a byte-order mark at each seam.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n"), notes


def _read_bytes(path: Path) -> tuple[bytes, int]:
    """The file's content, unpacked, and its size on disk."""
    try:
        size = path.stat().st_size
        Allowance(size).spend(size=size)
        data: bytes | bytearray = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            allowance = Allowance(size)
            data = bytearray()
            with gzip.open(path) as stream:
                while block := stream.read(2**20):
                    # Each of these marks may open a cell, which takes far more memory than its byte.
                    allowance.spend(size=len(block), cells=sum(map(block.count, b",;|\t\n[{")))
                    data += block
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return bytes(data), size

"""Read a file into a Table. The format is taken from the content, since extensions are often wrong."""

import gzip
import re
import zlib
from pathlib import Path

import chardet

from anchorlens.core.errors import DataError
from anchorlens.data import limits
from anchorlens.data.columns import Columns
from anchorlens.data.grids import read_delimited, read_workbook
from anchorlens.data.json_rows import read_json
from anchorlens.data.table import Table

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_FORMATS = "Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."
_NAME_IT = "name the encoding, as in encoding='cp1252'"
_LIKE_ASCII = ("hz", "utf-7")  # never guessed, since LaTeX and arithmetic can look like these encodings


def read_file(path: Path, columns: Columns, encoding: str | None = None) -> Table:
    data = _read_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1"):
        return _read_parquet(data)
    if suffix == ".eval":
        raise DataError("this is a packed Inspect log. Unpack it with `inspect log dump FILE > log.json`.")
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, columns)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"this is an old (.xls) or password-protected workbook. {_FORMATS}")
    if data.startswith(b"version https://git-lfs"):
        raise DataError("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in {".pkl", ".pickle", ".pt"}:
        raise DataError(f"pickles are never read, because they can run code. {_FORMATS}")
    text, notes = _as_text(data, encoding)
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # as it was copied from a chat
        text = text[text.index("\n") :].rstrip().removesuffix("```")
    if not text.strip():
        return Table([])
    if suffix in {".json", ".jsonl", ".ndjson"} or _JSON_START.match(text):
        table = read_json(text, columns)
    else:
        table = read_delimited(text, columns, usual_separator="," if suffix == ".csv" else "\t")
    table.notes = table.notes + notes
    table.is_text = True
    return table


def _as_text(data: bytes, given: str | None) -> tuple[str, list[str]]:
    """The text, with every line end as a line feed, and notes for the user."""
    name = given or chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=_LIKE_ASCII)["encoding"]
    try:
        text = data.decode(name or "utf-8").rstrip("\x00\x1a")  # padding, and the end mark of DOS
    except LookupError:
        raise DataError(f"there is no encoding {given!r}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"line {line} is not {error.encoding} text. Save it as UTF-8, or {_NAME_IT}."
        ) from None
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


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        limits.check_size(size, size)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(path) as stream:
                data = stream.read(limits.most_bytes(size) + 1)
            limits.check_size(len(data), size)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return data


def _read_parquet(data: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = []
    size = 0
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        limits.check_count(file.metadata.num_rows, "rows")
        declared_size = sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks)
        limits.check_size(declared_size, len(data))
        # A text that repeats is stored once, so only reading shows the true size.
        for batch in file.iter_batches(batch_size=8, use_threads=False):
            batch_rows = batch.to_pylist()
            rows += batch_rows
            size += len(str([list(row.values()) for row in batch_rows]))
            limits.check_size(size, len(data))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"this Parquet file is damaged or cut short ({error}).") from None
    return Table(rows)

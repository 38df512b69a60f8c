"""A file to a Table. The format is taken from the content, since extensions are often wrong."""

import gzip
import re
import zlib
from pathlib import Path

from anchorlens.data import limits
from anchorlens.data.columns import Columns
from anchorlens.data.encoding import decode
from anchorlens.data.grids import read_delimited, read_workbook
from anchorlens.data.json_rows import read_json
from anchorlens.data.table import Table
from anchorlens.errors import DataError

_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[{\]])')
_FORMATS = "Save it as CSV, TSV, JSON, JSON Lines, Parquet or xlsx."


def read_file(path: Path, columns: Columns) -> Table:
    data = _read_bytes(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if data.startswith(b"PAR1"):
        return _read_parquet(data)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, columns)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise DataError(f"this is an old (.xls) or password-protected workbook. {_FORMATS}")
    if data.startswith(b"version https://git-lfs"):
        raise DataError("this is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in {".pkl", ".pickle", ".pt"}:
        raise DataError(f"pickles are never read, because they can run code. {_FORMATS}")
    text, notes = decode(data)
    text = _without_fence(text)
    if not text.strip():
        return Table([], [])
    if suffix in {".json", ".jsonl", ".ndjson"} or _JSON_START.match(text):
        table = read_json(text, columns)
    else:
        table = read_delimited(text, columns, usual_separator="," if suffix == ".csv" else "\t")
    table.notes += notes
    return table


def _without_fence(text: str) -> str:
    """Text that was copied from a chat may still be inside a Markdown code fence."""
    if text.startswith("```") and text.rstrip().endswith("\n```"):
        return text[text.index("\n") :].rstrip().removesuffix("```")
    return text


def _read_bytes(path: Path) -> bytes:
    try:
        limits.check_file_size(path.stat().st_size)
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(path) as stream:
                data = stream.read(limits.MAX_FILE_BYTES + 1)
            limits.check_file_size(len(data))
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    return data


def _read_parquet(data: bytes) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_file_size(sum(group.total_byte_size for group in groups))
        rows = file.read(use_threads=False).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"this Parquet file is damaged or cut short ({error}).") from None
    return Table(rows, [f"row {number}" for number in range(1, len(rows) + 1)])

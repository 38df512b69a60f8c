"""Parquet files and `datasets.Dataset` objects. Both store a class as a number, with its name beside the data."""

import json
import re
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.columns import NAMES, Columns
from anchorlens.data.limits import Allowance, check_count
from anchorlens.data.table import Row, Table, plain, shown

SAVED_DATASET = (
    "If `datasets` saved it, open its folder with `datasets.load_from_disk`, and pass that Dataset, "
    "or a file from its `to_parquet`."
)


def read_parquet(data: bytes, columns: Columns, allowance: Allowance) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = []
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_count(file.metadata.num_rows, "rows")
        _check_expansion(data, file, allowance)
        for batch in file.iter_batches(use_threads=False):
            rows += batch.to_pylist()
        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = description.get("info", {}).get("features") or {}
        numbered = {
            name: feature["names"] for name, feature in features.items() if _is_number(name, feature, columns)
        }
        table = with_class_names(rows, {name: features[name] for name in features if name not in numbered})
        for name, classes in numbered.items():
            table.notes.append(
                f"{shown(name)} is read by its numbers. From 0, they stand for {shown(classes)}."
            )
        return table
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise DataError(f"this Parquet file is damaged or cut short ({error}).") from None


def _is_number(column: str, feature: Any, columns: Columns) -> bool:
    """Whether a class is wanted as its number: as a label of 0 and 1, or by a path such as label==`1`."""
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return False
    classes = feature["names"]
    for field, path in {"correct": NAMES["correct"], **columns}.items():
        words = set(map(plain, re.findall(r'"[^"]*"|\w+', path or "")))
        if plain(column) not in words or any(f"'{name}'" in str(path) for name in classes):
            continue
        are_verdicts = None not in map(cells.as_verdict, classes)
        if re.search(r"`\d+`|opposite\(", str(path)) or (field == "correct" and not are_verdicts):
            return True
    return False


def _check_expansion(data: bytes, file: Any, allowance: Allowance) -> None:
    """A value that repeats is stored once, so texts are measured before any is copied."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    as_dictionary = []
    for index in range(file.metadata.num_columns):
        column = file.schema.column(index)
        chunks = [file.metadata.row_group(group).column(index) for group in range(file.num_row_groups)]
        for chunk in chunks:
            size = max(chunk.total_uncompressed_size, column.length * chunk.num_values)
            allowance.spend(size=size, cells=chunk.num_values)
        if not any(encoding.startswith("DELTA") for chunk in chunks for encoding in chunk.encodings):
            as_dictionary.append(index)
    allowance.size = 0  # the texts are now counted again, in full
    packed = pq.ParquetFile(pa.BufferReader(data), read_dictionary=as_dictionary)
    # Delta encoding shares the start of a text with the one before. It shows its size only as it is read.
    batch_size = 2**16 if len(as_dictionary) == file.metadata.num_columns else 8
    for group in range(file.num_row_groups):
        for batch in packed.iter_batches(batch_size, [group], use_threads=False):
            allowance.spend(size=sum(map(_text_size, batch.columns)))


def _text_size(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(array.type):
        return sum(map(_text_size, array.flatten()))
    if pa.types.is_nested(array.type):
        return _text_size(array.values)
    if pa.types.is_dictionary(array.type) and not pa.types.is_primitive(array.type.value_type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return 0 if pa.types.is_primitive(array.type) else array.nbytes


def with_class_names(rows: list[Row], features: dict[str, Any]) -> Table:
    """`features` describes the columns, as `datasets.Features.to_dict` does."""
    table = Table(rows)
    for column, feature in features.items():
        if '"ClassLabel"' in json.dumps(feature) and column in table.columns:
            for row in rows:
                row[column] = _named(row[column], feature)
            if "names" in feature and feature.get("_type") == "ClassLabel":
                table.class_names[column] = feature["names"]
    return table


def _named(value: Any, feature: Any) -> Any:
    if isinstance(feature, list):  # an older way to write a list's feature
        return _named(value, feature[0])
    kind = feature.get("_type")
    if kind in ("Sequence", "List", "LargeList"):
        return _named(value, feature["feature"])
    if isinstance(value, list):
        return [_named(part, feature) for part in value]
    if isinstance(value, dict) and not isinstance(kind, str):
        return {key: _named(part, feature.get(key, {})) for key, part in value.items()}
    if kind != "ClassLabel" or not isinstance(value, int):
        return value
    if value >= len(feature["names"]):
        raise DataError(f"it holds the class {value}, but has names for only {len(feature['names'])}.")
    return feature["names"][value] if value >= 0 else None  # -1 stands for no label

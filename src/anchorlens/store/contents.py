"""Which file holds which part of the results, and what it means to lose it. docs/run-folder.md has the format."""

import io
import json
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load, save

from anchorlens.core.results import CORRECTIONS, TOKENS, AttentionSample, Record, Results
from anchorlens.store.files import to_csv

RECORD = "run.json"
BACKUP = "run.backup.json"
PROBES = "probes.safetensors"
GIVEN = "given_probes.safetensors"
ATTENTION = "attention.json"

_CORE = {name: f"{name}.parquet" for name in ("examples", "effects", "scores")}
_SUMMARIES = {name: f"tables/{name}.parquet" for name in ("curves", "overview", "findings")}
_CONTROLS = {name: f"tables/{name}.parquet" for name in ("auc", "agreement", "knowledge", "self_awareness")}
_ALSO_AS_CSV = ("curves", "findings", "sources", "context_sources")
_RESULT_FILE = re.compile(r"(tables/)?\w+\.parquet|\w+\.csv")
# The first release's run.json lists no files, and its folders may hold any of these.
_UNLISTED = (
    *("saliency.parquet", "idk.parquet", "patches.parquet", "detections.parquet"),
    *("tables/patch_curves.parquet", "tables/detectors.parquet", "tables/transfer.parquet"),
    *("curves.csv", "findings.csv"),
)

RUN_TABLES = (*_CORE, *_SUMMARIES, *_CONTROLS, TOKENS)
ESSENTIAL = (*_CORE.values(), PROBES)
ALWAYS = (*ESSENTIAL, ATTENTION, *_SUMMARIES.values(), *_CONTROLS.values())


def result_files(listed: Iterable[str]) -> list[str]:
    """The files to look for in a folder whose run.json lists these. No name leads out of the folder."""
    return list(dict.fromkeys([*ALWAYS, *filter(_RESULT_FILE.fullmatch, listed), *_UNLISTED]))


def table_file(name: str, table: pd.DataFrame) -> str:
    """An analysis's table of examples lies at the top of the folder, and its other tables in tables/."""
    return f"{name}.parquet" if "id" in table else f"tables/{name}.parquet"


def parts_of(results: Results) -> dict[str, Any]:
    """What each file holds."""
    parts = {file: getattr(results, name) for name, file in (_CORE | _SUMMARIES).items()}
    parts |= {_CONTROLS[name]: table for name, table in results.controls.items()}
    for name, table in results.extras.items():
        parts[table_file(name, table)] = table
    for name in _ALSO_AS_CSV:
        if f"tables/{name}.parquet" in parts:
            parts[f"{name}.csv"] = parts[f"tables/{name}.parquet"]
    parts[PROBES] = results.probes
    if ATTENTION not in results.damaged:
        parts[ATTENTION] = results.attention
    return parts


def encode(file: str, part: Any) -> bytes:
    if file == PROBES:
        return save(part)
    if file == ATTENTION:
        return json.dumps([asdict(sample) for sample in part]).encode()
    return to_csv(part) if file.endswith(".csv") else part.to_parquet(index=False)


def decode(file: str, content: bytes, finished: list[str]) -> Any:
    """One file's part for the `finished` sets. An older release, if stopped, could leave rows of others."""
    if file == PROBES:
        return {key: array for key, array in load(content).items() if key.rpartition("/")[0] in finished}
    if file == ATTENTION:
        return [AttentionSample(**sample) for sample in json.loads(content) if sample["dataset"] in finished]
    if file.endswith(".csv"):  # a copy for people, which we never read
        return None
    table = pd.read_parquet(io.BytesIO(content))
    if "dataset" in table and not table["dataset"].isin(finished).all():
        table = table[table["dataset"].isin(finished)].reset_index(drop=True)
    for column in table.columns[table.dtypes == "object"]:  # Parquet's lists come back as arrays
        cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in table[column]]
        table[column] = pd.Series(cells, dtype=object)
    return table


def assemble(record: Record, parts: dict[str, Any], damaged: tuple[str, ...]) -> Results:
    """The results from the files that could be read. A table that could not is empty."""
    results = Results(
        record=record,
        damaged=damaged,
        probes=parts.get(PROBES, {}),
        attention=parts.get(ATTENTION, []),
        **{name: parts.get(file, pd.DataFrame()) for name, file in (_CORE | _SUMMARIES).items()},
        controls={name: parts.get(file, pd.DataFrame()) for name, file in _CONTROLS.items()},
        extras={_table_name(file): part for file, part in parts.items() if _is_extra(file)},
    )
    has_summaries = all(file in parts for file in (_SUMMARIES | _CONTROLS).values())
    return results if has_summaries else results.without_summaries()


def still_lost(results: Results) -> tuple[str, ...]:
    """The damaged files that saving these results does not mend."""

    def is_lost(file: str) -> bool:
        if file == ATTENTION:
            return not results.attention
        return _is_extra(file) and _table_name(file) not in results.extras

    return tuple(filter(is_lost, results.damaged))


def damage_notes(results: Results) -> list[str]:
    def note(file: str) -> str:
        if file == BACKUP:
            return f"{RECORD} and {BACKUP} differ, so one was edited or damaged. {RECORD} is used."
        if file not in still_lost(results):
            remedy = "It follows from the other files, and the next save writes it again."
        elif file == ATTENTION:
            remedy = "The report has no attention views until you give the run's command again."
        elif _table_name(file) == TOKENS:
            remedy = "The report shows no tokens until you give the run's command again."
        elif _table_name(file) == CORRECTIONS:
            remedy = "Take the examples anew before you correct this study further."
        else:
            remedy = "Its results are left out until you run that experiment again."
        return f"{file} is missing or damaged. {remedy}"

    return [note(file) for file in results.damaged]


def _is_extra(file: str) -> bool:
    return file.endswith(".parquet") and file not in ALWAYS


def _table_name(file: str) -> str:
    return PurePosixPath(file).stem

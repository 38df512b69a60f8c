"""Which file holds which part of the results, and what it means to lose it. docs/run-folder.md has the format."""

import io
import json
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd
from safetensors.numpy import load, save

from anchorlens.core.results import TOKENS, AttentionSample, Record, Results
from anchorlens.store.files import to_csv

RECORD, BACKUP = "run.json", "run.backup.json"
PROBES, ATTENTION = "probes.safetensors", "attention.json"

_CORE = ("examples", "effects", "scores")
_SUMMARIES = ("curves", "overview", "findings")
_CONTROLS = ("auc", "agreement", "knowledge", "self_awareness")
_EXTRAS = (
    *("saliency", "idk", "patches", "patch_curves", "detections", "detectors", "transfer"),
    *("source_scores", "sources", "source_means"),
    *("knockouts", "knockout_curves", "head_scores", "heads", "head_curves", "causal_scores", "causal_trace"),
    TOKENS,
)
_PER_EXAMPLE = (
    *_CORE,
    "saliency",
    "idk",
    "patches",
    "detections",
    "source_scores",
    "knockouts",
    "head_scores",
    "causal_scores",
)
_CSV = ("curves", "findings")
_SOURCES_CSV = "sources.csv"


def _file(table: str) -> str:
    return f"{table}.parquet" if table in _PER_EXAMPLE else f"tables/{table}.parquet"


ESSENTIAL = (*map(_file, _CORE), PROBES)
ALWAYS = (*ESSENTIAL, ATTENTION, *map(_file, _SUMMARIES + _CONTROLS))
ON_REQUEST = {_file(name): name for name in _EXTRAS}
KNOWN = (*ALWAYS, *(f"{name}.csv" for name in _CSV), _SOURCES_CSV, *ON_REQUEST)


def encode(results: Results) -> dict[str, bytes]:
    tables = {name: getattr(results, name) for name in _CORE + _SUMMARIES} | results.controls | results.extras
    files = {_file(name): table.to_parquet(index=False) for name, table in tables.items()}
    files |= {f"{name}.csv": to_csv(tables[name]) for name in _CSV} | {PROBES: save(results.probes)}
    if "sources" in tables:
        files[_SOURCES_CSV] = to_csv(tables["sources"])
    if ATTENTION not in results.damaged:
        files[ATTENTION] = json.dumps([asdict(sample) for sample in results.attention]).encode()
    return files


def decode(name: str, content: bytes, finished: list[str]) -> Any:
    """One file's part for the `finished` sets. An older release, if stopped, could leave rows of others."""
    if name == PROBES:
        return {key: value for key, value in load(content).items() if key.rpartition("/")[0] in finished}
    if name == ATTENTION:
        return [AttentionSample(**one) for one in json.loads(content) if one["dataset"] in finished]
    if not name.endswith(".parquet"):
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
        **{name: parts.get(_file(name), pd.DataFrame()) for name in _CORE + _SUMMARIES},
        controls={name: parts.get(_file(name), pd.DataFrame()) for name in _CONTROLS},
        extras={name: parts[file] for file, name in ON_REQUEST.items() if file in parts},
    )
    has_summaries = all(_file(name) in parts for name in _SUMMARIES + _CONTROLS)
    return results if has_summaries else results.without_summaries()


def still_lost(results: Results) -> tuple[str, ...]:
    """The damaged files that saving these results does not mend."""
    lacking = [file for file, name in ON_REQUEST.items() if name not in results.extras]
    return tuple(
        name for name in results.damaged if name in lacking or (name == ATTENTION and not results.attention)
    )


def damage_notes(results: Results) -> list[str]:
    def note(name: str) -> str:
        if name == BACKUP:
            return f"{RECORD} and {BACKUP} differ, so one was edited or damaged. {RECORD} is used."
        if name not in still_lost(results):
            remedy = "It follows from the other files, and the next save writes it again."
        elif name == ATTENTION:
            remedy = "The report has no attention views until you give the run's command again."
        elif name == _file(TOKENS):
            remedy = "The report shows no tokens until you give the run's command again."
        else:
            remedy = "Its results are left out until you run that experiment again."
        return f"{name} is missing or damaged. {remedy}"

    return list(map(note, results.damaged))

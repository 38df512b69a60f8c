"""Reading and writing a run's results. docs/run-folder.md describes the format."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from anchorlens.errors import FolderError
from anchorlens.results import AttentionSample, Record, Results
from anchorlens.store.files import PARTIAL, to_csv, write_file

FORMAT_VERSION = 1

_CORE = ("examples", "effects", "scores", "curves", "overview", "findings")
_CONTROLS = ("auc", "agreement", "knowledge", "self_awareness")
_EXTRAS = ("saliency", "idk", "patches", "patch_curves", "detections", "detectors", "transfer")
_PER_EXAMPLE = ("examples", "effects", "scores", "saliency", "idk", "patches", "detections")
_OUR_FILES = (
    "examples.parquet",
    "effects.parquet",
    "curves.csv",
    "report.html",
    "delta_p.png",
    "accuracy.png",
)


class RunFolder:
    """run.json is written last and lists the finished data sets, so a reader never sees half of one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.cache = self.path / "cache"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock when a process dies."""
        lock, is_new = FileLock(self.path / ".lock"), not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise FolderError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise FolderError(
                f"Cannot write to the folder {self.path}: {error.strerror or error}."
            ) from error
        try:
            for folder in (self.path, self.cache, self.path / "tables"):
                for leftover in folder.glob(f"{PARTIAL}*"):
                    leftover.unlink()
            yield
        finally:
            lock.release()
            if is_new and all(path.name == ".lock" for path in self.path.iterdir()):
                shutil.rmtree(self.path, ignore_errors=True)  # a mistyped model name leaves nothing behind

    def started_record(self) -> Record | None:
        """The record of the run that has work in this folder, or None if the folder is free."""
        has_cache = any(self.cache.glob("*.safetensors"))
        if (self.path / "run.json").exists():
            record = self.read_record()
            return record if record["datasets"] or has_cache else None
        if has_cache or any((self.path / name).exists() for name in _OUR_FILES):
            raise FolderError(
                f"{self.path} holds files that a run would overwrite, but no run.json. Choose another folder."
            )
        return None

    def read_record(self) -> Record:
        if not (self.path / "run.json").is_file():
            raise FolderError(f"{self.path} is no run folder: it has no run.json.")
        with self._reading("run.json") as path:
            record = json.loads(path.read_bytes())
            version = int(record["format_version"])
            missing = version <= FORMAT_VERSION and {"settings", "model", "datasets"} - record.keys()
        if version > FORMAT_VERSION:
            raise FolderError(
                f"{self.path} has format {version}, from a newer anchorlens. Upgrade to open it."
            )
        if missing:
            raise FolderError(f"{path} is damaged: it has no {min(missing)}.")
        return record

    def write_record(self, record: Record) -> None:
        write_file(self.path / "run.json", json.dumps(record, indent=2).encode())

    def read(self) -> Results:
        record = self.read_record()
        finished = list(record["datasets"])
        if not finished:
            raise FolderError(
                f"The run in {self.path} has not finished. Run the same command again to carry on."
            )
        with self._reading("probes.safetensors") as path:
            probes = {
                key: value for key, value in load_file(path).items() if key.rpartition("/")[0] in finished
            }
        with self._reading("attention.json") as path:
            samples = [AttentionSample(**sample) for sample in json.loads(path.read_bytes())]
        extras = [name for name in _EXTRAS if (self.path / _file(name)).exists()]
        return Results(
            record=record,
            probes=probes,
            **{name: self._read_table(name, finished) for name in _CORE},
            controls={name: self._read_table(name, finished) for name in _CONTROLS},
            extras={name: self._read_table(name, finished) for name in extras},
            attention=[sample for sample in samples if sample.dataset in finished],
        )

    def write(self, results: Results) -> None:
        tables = {name: getattr(results, name) for name in _CORE} | results.controls | results.extras
        for name, table in tables.items():
            write_file(self.path / _file(name), table.to_parquet(index=False))
        write_file(self.path / "curves.csv", to_csv(results.curves))
        write_file(self.path / "findings.csv", to_csv(results.findings))
        write_file(self.path / "probes.safetensors", save(results.probes))
        write_file(
            self.path / "attention.json",
            json.dumps([asdict(sample) for sample in results.attention]).encode(),
        )
        self.write_record(results.record)

    def _read_table(self, name: str, finished: list[str]) -> pd.DataFrame:
        with self._reading(_file(name)) as path:
            table = pd.read_parquet(path)
        if "dataset" in table and not table["dataset"].isin(finished).all():
            table = table[table["dataset"].isin(finished)].reset_index(drop=True)
        for column in table.columns[table.dtypes == "object"]:  # Parquet's lists come back as arrays
            table[column] = pd.Series(
                [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in table[column]],
                dtype=object,
            )
        return table

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise FolderError(
                f"{self.path / name} is missing or damaged ({error}). "
                "A run in a new folder can reuse this one's answers and activations."
            ) from error


def _file(table: str) -> str:
    return f"{table}.parquet" if table in _PER_EXAMPLE else f"tables/{table}.parquet"

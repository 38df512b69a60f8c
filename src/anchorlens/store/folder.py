"""A run's folder: one writer at a time, saves that are all or nothing, and checksums that show damage."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout
from pyarrow import ArrowException
from safetensors import SafetensorError

from anchorlens.core.errors import FolderError
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.store import contents
from anchorlens.store.contents import BACKUP, RECORD
from anchorlens.store.files import PARTIAL
from anchorlens.store.saves import read_saved, save_together, tidy

FORMAT_VERSION = 1

_OUR_FILES = (
    "examples.parquet",
    "effects.parquet",
    "curves.csv",
    "report.html",
    "delta_p.png",
    "accuracy.png",
    "sources.png",
)
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, ArrowException, SafetensorError)


class RunFolder:
    """run.json lists the finished data sets and each result file's checksum. run.backup.json is its copy."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.cache = self.path / "cache"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. Where the file system has flock, a process that dies frees the lock."""
        lock, is_new = FileLock(self.path / ".lock"), not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise FolderError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder. If no run is "
                f"going, a killed one has left its lock behind: delete {lock.lock_file}."
            ) from None
        except (OSError, NotImplementedError) as error:
            raise FolderError(
                f"Cannot write to the folder {self.path} and lock {lock.lock_file}: {error}."
            ) from error
        try:
            tidy(self.path)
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
        if any(one is not None for one in self._records()):
            record = self.read_record()
            return record if record["datasets"] or has_cache else None
        if has_cache or any((self.path / name).exists() for name in _OUR_FILES):
            raise FolderError(
                f"{self.path} holds files that a run would overwrite, but no run.json. Choose another folder."
            )
        return None

    def read_record(self) -> Record:
        return self._parse(self._records())[0]

    def read(self, *, to_repair: bool = False) -> Results:
        """The results, with `damaged` naming each file that is left out. Only `to_repair` may lack essential ones."""
        while True:
            records = self._records()
            results = self._read(records)
            if not results.damaged or records == self._records():  # or a writer has saved meanwhile
                break
        if not to_repair and (lost := [name for name in results.damaged if name in contents.ESSENTIAL]):
            raise FolderError(
                f"{self.path / lost[0]} is missing or damaged. Give the command that made the run again: "
                "it rebuilds the file from the cache."
            )
        return results

    def write_record(self, record: Record) -> None:
        self._save(record, {}, {})

    def write(self, results: Results, pictures: Mapping[str, bytes]) -> None:
        """Pictures have no checksum: they are drawn again at every save, and a user may replace them."""
        lost = dict.fromkeys(results.damaged, "lost")
        self._save(results.record, contents.encode(results), pictures, lost)

    def read_file(self, name: str) -> bytes | None:
        try:
            return read_saved(self.path, name)
        except OSError as error:
            raise FolderError(f"Cannot read {self.path / name}: {error.strerror or error}.") from error

    def _save(
        self,
        record: Record,
        files: dict[str, bytes],
        pictures: Mapping[str, bytes],
        lost: dict[str, str] | None = None,
    ) -> None:
        records = self._records()
        checksums = (lost or {}) | (self._parse(records)[1] if any(records) else {})
        checksums |= {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
        text = json.dumps({**record, "files": checksums}, indent=2).encode()
        new = {**files, **pictures, RECORD: text, BACKUP: text}
        save_together(self.path, {name: one for name, one in new.items() if one != self.read_file(name)})

    def _records(self) -> list[bytes | None]:
        return [self.read_file(name) for name in (RECORD, BACKUP)]

    def _parse(self, records: list[bytes | None]) -> tuple[Record, dict[str, str], tuple[str, ...]]:
        """The first whole record, its checksums, and which of the two files is in doubt."""
        if all(text is None for text in records):
            raise FolderError(f"{self.path} is no run folder: it has no run.json.")
        for text, other in zip(records, (BACKUP, RECORD), strict=True):
            if (record := _whole_record(text)) is None:
                continue
            if record["format_version"] > FORMAT_VERSION:
                raise FolderError(
                    f"{self.path} has format {record['format_version']}, from a newer anchorlens. Upgrade to open it."
                )
            agree = records[1] in (records[0], None)  # older folders have no backup
            return record, record.pop("files", {}), () if agree else (other,)
        raise FolderError(
            f"{self.path / RECORD} is damaged and has no whole backup, so nothing says which model and settings "
            "made this folder. Its Parquet tables still open in pandas. Run the study into a new folder."
        )

    def _read(self, records: list[bytes | None]) -> Results:
        record, checksums, damaged = self._parse(records)
        if not record["datasets"]:
            raise FolderError(
                f"The run in {self.path} has not finished. Run the same command again to carry on."
            )
        parts, needed = {}, [*contents.ALWAYS, *checksums]
        for name in contents.KNOWN:
            content = self.read_file(name)
            if content is not None and checksums.get(name) in (None, xxhash.xxh3_64_hexdigest(content)):
                with suppress(*_UNREADABLE):
                    parts[name] = contents.decode(name, content, list(record["datasets"]))
            if name not in parts and (name in needed or content is not None):
                damaged += (name,)
        return contents.assemble(record, parts, damaged)


def _whole_record(text: bytes | None) -> Any:
    with suppress(*_UNREADABLE):
        record = json.loads(text or b"")
        if record["format_version"] > FORMAT_VERSION:
            return record
        Settings(**record["settings"])
        return record if {"model", "datasets", "functions"} <= record.keys() else None
    return None

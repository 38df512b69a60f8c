"""A run's folder: one writer at a time, saves that are all or nothing, and checksums that show damage."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import xxhash
from filelock import FileLock, Timeout
from pyarrow import ArrowException
from safetensors import SafetensorError

from anchorlens.core.errors import FolderError
from anchorlens.core.paths import user_path
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.store import contents
from anchorlens.store.contents import BACKUP, RECORD
from anchorlens.store.files import PARTIAL
from anchorlens.store.keys import digest, model_digest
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
_IF_MOVED = "If you have moved the run's folder, open it from its new place with load."
_UNREADABLE = (OSError, ValueError, KeyError, TypeError, ArrowException, SafetensorError)


class RunIdentity(NamedTuple):
    """What tells one run from another. A run stays the same when it gains data sets or analyses."""

    setup: str  # a hash of the model, the settings, the user's functions and any corrections
    datasets: frozenset[tuple[str, str, str | None]]  # each set's name, and hashes of its rows and examples

    @classmethod
    def of(cls, record: Record) -> "RunIdentity":
        model = model_digest(record["model"])
        setup = digest([model, record["settings"], record["functions"], record.get("relabelled")])
        datasets = record["datasets"].items()
        return cls(
            setup, frozenset((name, entry["hash"], entry.get("examples_hash")) for name, entry in datasets)
        )

    def is_part_of(self, other: "RunIdentity") -> bool:
        """Whether the other is this run, perhaps with more data sets."""
        return self.setup == other.setup and self.datasets <= other.datasets


class _Manifest(NamedTuple):
    """run.json: the record, and what it says of the other files."""

    record: Record
    checksums: dict[str, str]  # of each result file
    pictures: dict[str, list[str]]  # a hash of what each one shows, and its file's checksum
    in_doubt: tuple[str, ...]  # run.json or its backup, if they differ


class Picture(NamedTuple):
    """A file that is drawn only if the folder lacks a whole one that `shows` the same. None is always drawn."""

    draw: Callable[[], bytes]
    shows: str | None = None


class Drawn(NamedTuple):
    content: bytes
    shows: str | None = None


class RunFolder:
    """run.json lists the finished data sets and each result file's checksum. run.backup.json is its copy."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path).absolute()
        self.cache = self.path / "cache"
        # By file: the checksum and the part as last read or written, so that neither is done twice.
        self._known: dict[str, tuple[str, Any]] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. Where the file system has flock, a process that dies frees the lock."""
        lock = FileLock(self.path / ".lock")
        is_new = not self.path.exists()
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
            if is_new and all(path.name == ".lock" for path in self.path.glob("*")):
                shutil.rmtree(self.path, ignore_errors=True)  # a mistyped model name leaves nothing behind

    def check_holds(self, run: RunIdentity) -> None:
        """Raise unless this run is still here. Folders get renamed, and other runs take their names."""
        if not run.is_part_of(self._identity()):
            raise FolderError(f"{self.path} now holds another run. {_IF_MOVED}")

    def started_record(self) -> Record | None:
        """The record of the run that has work in this folder, or None if the folder is free."""
        has_cache = any(self.cache.glob("*.safetensors"))
        if any(text is not None for text in self._manifest_texts()):
            record = self.read_record()
            return record if record["datasets"] or has_cache else None
        if has_cache or any((self.path / name).exists() for name in _OUR_FILES):
            raise FolderError(
                f"{self.path} holds files that a run would overwrite, but no run.json. Choose another folder."
            )
        return None

    def version(self) -> str:
        """Changes with every save."""
        return checksum_of(self.read_file(RECORD) or b"")

    def read_record(self) -> Record:
        return self._parse(self._manifest_texts()).record

    def read(self, *, to_repair: bool = False) -> Results:
        """The results, with `damaged` naming each file that is left out. Only `to_repair` may lack essential ones."""
        while True:
            texts = self._manifest_texts()
            results = self._read(self._parse(texts))
            if not results.damaged or texts == self._manifest_texts():  # or a writer has saved meanwhile
                break
        lost = [name for name in results.damaged if name in contents.ESSENTIAL]
        if lost and not to_repair:
            raise FolderError(
                f"{self.path / lost[0]} is missing or damaged. Give the command that made the run again: "
                "it rebuilds the file from the cache."
            )
        return results

    def read_file(self, name: str) -> bytes | None:
        try:
            return read_saved(self.path, name)
        except OSError as error:
            raise FolderError(f"Cannot read {self.path / name}: {error.strerror or error}.") from error

    def draw_changed(self, pictures: Mapping[str, Picture]) -> dict[str, Drawn]:
        """Draw the pictures that the folder does not hold already."""
        recorded = self._manifest().pictures
        drawn = {}
        for name, picture in pictures.items():
            if recorded.get(name) != [picture.shows, self._checksum_on_disk(name)]:
                drawn[name] = Drawn(picture.draw(), picture.shows)
        return drawn

    def write_record(self, record: Record, files: dict[str, bytes] | None = None) -> None:
        """Save the record, and with it any `files` that the run starts from."""
        self._save(self._manifest()._replace(record=record), files or {})

    def write(self, results: Results, drawn: Mapping[str, Drawn]) -> None:
        """Save the parts that have changed, with the pictures from `draw_changed`."""
        manifest = self._manifest()
        checksums = dict.fromkeys(results.damaged, "lost") | manifest.checksums
        files = {}
        for name, part in contents.parts_of(results).items():
            checksum, known_part = self._known.get(name, ("", None))
            if part is not known_part or checksum != self._checksum_on_disk(name):
                files[name] = contents.encode(name, part)
                checksum = checksum_of(files[name])
                self._known[name] = (checksum, part)
            checksums[name] = checksum
        for name, (content, shows) in drawn.items():
            files[name] = content
            if shows is not None:
                manifest.pictures[name] = [shows, checksum_of(content)]
        self._check_grows_into(RunIdentity.of(results.record))  # last, since drawing can take minutes
        self._save(manifest._replace(record=results.record, checksums=checksums), files)

    def _check_grows_into(self, run: RunIdentity) -> None:
        """Raise unless what is here is this run, or this run before its newest sets."""
        if not self._identity().is_part_of(run):
            raise FolderError(f"{self.path} now holds another run. {_IF_MOVED}")

    def _identity(self) -> RunIdentity:
        texts = self._manifest_texts()
        if all(text is None for text in texts):
            raise FolderError(f"{self.path} no longer holds this run: it has no run.json. {_IF_MOVED}")
        return RunIdentity.of(self._parse(texts).record)

    def _save(self, manifest: _Manifest, files: dict[str, bytes]) -> None:
        entries = {**manifest.record, "files": manifest.checksums, "pictures": manifest.pictures}
        text = json.dumps(entries, indent=2).encode()
        files = files | {RECORD: text, BACKUP: text}
        save_together(self.path, {name: new for name, new in files.items() if new != self.read_file(name)})

    def _checksum_on_disk(self, name: str) -> str | None:
        content = self.read_file(name)
        return None if content is None else checksum_of(content)

    def _manifest_texts(self) -> list[bytes | None]:
        return [self.read_file(name) for name in (RECORD, BACKUP)]

    def _manifest(self) -> _Manifest:
        """For a writer, whose folder may be new."""
        texts = self._manifest_texts()
        no_record: Any = {}
        return self._parse(texts) if any(texts) else _Manifest(no_record, {}, {}, ())

    def _parse(self, texts: list[bytes | None]) -> _Manifest:
        """From the first of run.json and its backup that is whole."""
        if all(text is None for text in texts):
            raise FolderError(f"{self.path} is no run folder: it has no run.json.")
        agree = texts[1] in (texts[0], None)  # older folders have no backup
        for text, other_file in zip(texts, (BACKUP, RECORD), strict=True):
            record = _whole_record(text)
            if record is None:
                continue
            if record["format_version"] > FORMAT_VERSION:
                raise FolderError(
                    f"{self.path} has format {record['format_version']}, from a newer anchorlens. Upgrade to open it."
                )
            checksums = record.pop("files", {})
            pictures = record.pop("pictures", {})
            return _Manifest(record, checksums, pictures, () if agree else (other_file,))
        raise FolderError(
            f"{self.path / RECORD} is damaged and has no whole backup, so nothing says which model and settings "
            "made this folder. Its Parquet tables still open in pandas. Run the study into a new folder."
        )

    def _read(self, manifest: _Manifest) -> Results:
        record, checksums, _, damaged = manifest
        if not record["datasets"]:
            raise FolderError(
                f"The run in {self.path} has not finished. Run the same command again to carry on."
            )
        parts = {}
        for name in contents.result_files(checksums):
            content = self.read_file(name)
            checksum = checksum_of(content or b"")
            if content is not None and checksums.get(name) in (None, checksum):
                with suppress(*_UNREADABLE):
                    parts[name] = self._decode(name, content, checksum, record, is_listed=name in checksums)
            is_expected = name in contents.ALWAYS or name in checksums
            if name not in parts and (is_expected or content is not None):
                damaged += (name,)
        return contents.assemble(record, parts, damaged)

    def _decode(self, name: str, content: bytes, checksum: str, record: Record, *, is_listed: bool) -> Any:
        known_checksum, part = self._known.get(name, ("", None))
        if checksum != known_checksum:
            part = contents.decode(name, content, list(record["datasets"]))
        if is_listed:  # an unlisted file may hold rows that its part lacks
            self._known[name] = (checksum, part)
        return part


def checksum_of(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _whole_record(text: bytes | None) -> Any:
    with suppress(*_UNREADABLE):
        record = json.loads(text or b"")
        if record["format_version"] > FORMAT_VERSION:
            return record
        Settings(**record["settings"])
        return record if {"model", "datasets", "functions"} <= record.keys() else None
    return None

"""A detector's folder: detector.json, and the safetensors file whose checksum it holds."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from anchorlens.core.errors import FolderError
from anchorlens.detectors.platt import Weights
from anchorlens.store.files import write_file

FORMAT_VERSION = 1
RECORD = "detector.json"
_KIND = "anchorlens detector"
_WEIGHTS = re.compile(r"weights-[0-9a-f]{16}\.safetensors")


def write(folder: Path, record: dict[str, Any], weights: Weights) -> None:
    """The weights are named by content and the record comes last, so a stop leaves one whole detector."""
    check_folder(folder)
    earlier = [path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)]
    content = save({name: np.ascontiguousarray(array) for name, array in weights.items()})
    name = _name_of(content)
    write_file(folder / name, content)
    header = {"kind": _KIND, "format_version": FORMAT_VERSION, "weights": name}
    write_file(folder / RECORD, json.dumps(header | record, indent=2).encode())
    for path in earlier:
        if path.name != name:
            path.unlink(missing_ok=True)


def read(folder: Path) -> tuple[dict[str, Any], Weights]:
    record = _read_record(folder)
    if record is None:
        raise FolderError(f"{folder} holds no detector: it has no {RECORD} that Detector.save wrote.")
    try:
        if record.pop("format_version") > FORMAT_VERSION:
            raise FolderError(f"{folder} holds a detector from a newer anchorlens. Upgrade to open it.")
        name = record.pop("weights")
        content = (folder / name).read_bytes() if _WEIGHTS.fullmatch(name) else b""
        if _name_of(content) != name:
            raise damaged(folder, "the weights do not match their checksum")
        return record, load(content)
    except (OSError, KeyError, TypeError, SafetensorError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, cause: object) -> FolderError:
    return FolderError(f"The detector in {folder} is damaged ({cause}). Fit and save it again.")


def _read_record(folder: Path) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    kind = record.pop("kind", None)
    return record if kind == _KIND else None


def check_folder(folder: Path) -> None:
    """Raise if it holds anything but a detector."""
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file. A detector is saved as a folder.")
    has_other_files = any(not _WEIGHTS.fullmatch(path.name) for path in folder.glob("[!.]*"))
    if has_other_files and _read_record(folder) is None:
        raise FolderError(f"{folder} holds other files and no detector. Choose a new or empty folder.")


def _name_of(content: bytes) -> str:
    return f"weights-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"

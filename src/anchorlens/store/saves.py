"""Replacing several files of a folder at once.

1. The new files are written to `.saving`. A stop here leaves the folder as it was.
2. `.saving` is renamed to `.saved`. This one step makes the save count.
3. The files move to their places. Until all have, readers look in `.saved` first, and the next writer finishes.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from anchorlens.store.files import writing

_UNFINISHED = ".saving"
_FINISHED = ".saved"


def save_together(folder: Path, files: Mapping[str, bytes]) -> None:
    staging = folder / _UNFINISHED
    try:
        for name, content in files.items():
            with writing(folder / name):
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                with (staging / name).open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
        if files:
            with writing(folder):
                staging.rename(folder / _FINISHED)
        tidy(folder)
    except BaseException:  # after Ctrl-C, leave whole files for those who read them without us
        tidy(folder)
        raise


def tidy(folder: Path) -> None:
    """Drop a save that does not count, and finish one that does. Only for the folder's one writer."""
    shutil.rmtree(folder / _UNFINISHED, ignore_errors=True)
    for path in sorted(path for path in (folder / _FINISHED).rglob("*") if path.is_file()):
        place = folder / path.relative_to(folder / _FINISHED)
        with writing(place):
            place.parent.mkdir(exist_ok=True)
            path.replace(place)
    shutil.rmtree(folder / _FINISHED, ignore_errors=True)


def read_saved(folder: Path, name: str) -> bytes | None:
    """A file as the last save that counts left it, or None if there is none."""
    for path in (folder / _FINISHED / name, folder / name):
        try:
            return path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            continue
    return None

"""Paths as users give them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as the home folder. `Path.expanduser` would raise for a file such as "~draft.csv"."""
    return Path(os.path.expanduser(path))  # noqa: PTH111

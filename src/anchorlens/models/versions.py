"""The installed releases of the libraries that we load models with."""

import re
from importlib.metadata import version


def minor_version(package: str) -> tuple[int, ...]:
    """As in (5, 23)."""
    return tuple(map(int, re.findall(r"\d+", version(package))[:2]))

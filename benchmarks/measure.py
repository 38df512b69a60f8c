"""The time and peak memory of a command, and the time of a call."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch


def measure(command: list) -> tuple[float, float, str]:
    """Seconds, peak resident gigabytes, and standard output."""
    start = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e9, output


def timed(function: Callable, *arguments: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - start


def stages_timed_by(clock: Callable[[], float]) -> AbstractContextManager:
    """A run records its stages' seconds by this clock."""
    return patch("anchorlens.core.progress.time", SimpleNamespace(perf_counter=clock))

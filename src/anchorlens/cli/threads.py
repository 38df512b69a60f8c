"""Keeps the command's threads from spinning while other jobs want the cores.

An idle OpenMP thread spins for milliseconds before it sleeps. On busy cores it then takes the time of the thread that
it waits for, and a probe's many small steps become tens of times slower.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

# For each library, the variables that say how its threads wait. GNU's OpenMP still spins for microseconds.
_WAITING = (
    {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "100", "KMP_BLOCKTIME": "0"},
    {"OPENBLAS_THREAD_TIMEOUT": "16"},
)


@contextmanager
def sleeping_threads() -> Iterator[None]:
    """It acts on libraries that are imported inside, since they read these once. The user's own choice stands."""
    added: dict[str, str] = {}
    for variables in _WAITING:
        if variables.keys().isdisjoint(os.environ):
            added |= variables
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)

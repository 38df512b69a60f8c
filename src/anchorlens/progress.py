"""Progress bars and notes on standard error, as plain text that also suits notebooks and job logs."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class Progress:
    """Shows progress unless switched off, and keeps the time that each stage took."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.seconds: dict[str, float] = defaultdict(float)

    def bar(self, label: str, total: int, unit: str = "example", **options: Any) -> tqdm:
        options |= {"disable": not self.enabled, "mininterval": 0.2 if sys.stderr.isatty() else 10}
        return tqdm(desc=label[:50], total=total, unit=unit, ncols=100, **options)

    def say(self, text: str) -> None:
        if self.enabled:
            tqdm.write(text, file=sys.stderr)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start

"""Progress bars and notes on standard error, as plain text that also suits notebooks and job logs."""

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from tqdm import tqdm

from anchorlens.core.errors import worded

Step = TypeVar("Step")

# A bar also moves by parts of an example, which the count leaves out.
_FORMAT = "{l_bar}{bar}| {n:.0f}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


class Meter:
    """How much of some work is done, from 0 to 1. Each step reports on itself, whatever it is a part of."""

    def __init__(self) -> None:
        self._report: Callable[[float], object] = lambda done: None

    def advance(self, done: float) -> None:
        self._report(done)

    @contextmanager
    def reporting(self, report: Callable[[float], object]) -> Iterator[None]:
        outer = self._report
        self._report = report
        try:
            yield
        finally:
            self._report = outer

    def part(self, start: float, end: float) -> AbstractContextManager[None]:
        """The work inside goes from `start` to `end` of the work round it."""
        outer = self._report
        return self.reporting(lambda done: outer(start + (end - start) * done))

    def over(self, steps: Sequence[Step], size: Callable[[Any], float] = len) -> Iterator[Step]:
        """The steps, each of which counts as done when the next is asked for."""
        sizes = [size(step) for step in steps]
        total = sum(sizes)
        done = 0.0
        for step, step_size in zip(steps, sizes, strict=True):
            yield step
            done += step_size
            self.advance(done / total)


class Progress:
    """Shows progress unless switched off, and keeps the time that each stage took.

    Of the ranks that share a piece of work, only one `speaks`.
    """

    def __init__(self, enabled: bool = True, *, speaks: bool = True) -> None:
        self._is_wanted = enabled
        self.enabled = enabled and speaks
        self.meter = Meter()
        self.seconds: dict[str, float] = defaultdict(float)

    def bar(self, label: str, total: int, unit: str = "example", **options: Any) -> tqdm:
        options |= {"disable": not self.enabled, "mininterval": 0.2 if sys.stderr.isatty() else 2}
        # The time left comes from the mean rate, since the latest one swings from stage to stage.
        return tqdm(
            desc=label[:50],
            total=total,
            unit=unit,
            ncols=100,
            bar_format=_FORMAT,
            smoothing=0,
            miniters=0,
            **options,
        )

    @contextmanager
    def moving(self, bar: tqdm, count: int) -> Iterator[None]:
        """The work inside moves the bar on by `count`, as the meter reports it."""
        start = bar.n

        def move(done: float) -> None:
            bar.update(max(start + count * min(done, 1) - bar.n, 0))

        with self.meter.reporting(move):
            yield
        if bar.n == start and not bar.disable:
            bar.initial += count  # it came from the cache, and says nothing of the rate
        bar.n = start + count
        bar.update(0)

    @contextmanager
    def speaking(self, speaks: bool) -> Iterator[None]:
        """For a call that rank 0 may not be making."""
        before = self.enabled
        self.enabled = self._is_wanted and speaks
        try:
            yield
        finally:
            self.enabled = before

    def say(self, text: str) -> None:
        if self.enabled:
            tqdm.write(worded(text), file=sys.stderr)

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] += time.perf_counter() - start

"""What a run takes from the levels above this one. api/stages.py fills it in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd

from anchorlens.core.progress import Progress
from anchorlens.core.results import AttentionSample, Results
from anchorlens.pipeline.analysis import Analysis
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes import FittedSet
from anchorlens.store.folder import RunFolder


class Anchoring(NamedTuple):
    """What knockout does to one set's verdicts."""

    effects: list[pd.DataFrame]
    attention: list[AttentionSample]
    noise_floor: dict[str, float] | None


class Stages(NamedTuple):
    """`knock_out` takes a set, its probes, the attention views wanted for each pathway, and any views to keep."""

    knock_out: Callable[[ExampleSet, FittedSet, int, Sequence[AttentionSample]], Anchoring]
    analyses: Sequence[Analysis]
    publish: Callable[[Results, RunFolder | None, Progress], Results]

"""Everything that a run knows, as plain tables: what the store saves and the report draws."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd


@dataclass(frozen=True, kw_only=True)
class AttentionSample:
    """One example's attention at one layer, clean and knocked out, small enough to keep with a run."""

    dataset: str
    id: str
    pathway: str
    layer: int
    tokens: list[str]
    question_positions: list[int]  # indices into `tokens`, like the next field
    answer_positions: list[int]
    heads: list[int]
    clean: list[list[list[float]]]  # head, query, key
    knocked_out: list[list[list[float]]]


@dataclass(kw_only=True)
class Results:
    """The tables of one run. docs/run-folder.md lists their columns."""

    record: dict[str, Any]
    examples: pd.DataFrame
    effects: pd.DataFrame
    scores: pd.DataFrame
    curves: pd.DataFrame
    overview: pd.DataFrame
    findings: pd.DataFrame
    controls: dict[str, pd.DataFrame]
    attention: list[AttentionSample] = field(default_factory=list)
    # Added on request: saliency, idk, patches, patch_curves, detections, detectors, transfer.
    extras: dict[str, pd.DataFrame] = field(default_factory=dict)

"""The report's table of examples, packed small enough to travel inside the page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.visual.html import pack, pack_json
from anchorlens.visual.lettering import shorten
from anchorlens.visual.series import floats

_TEXT_LENGTHS = (400, 160, 60)
_MISSING = 255


@dataclass(frozen=True)
class ExampleTable:
    """What examples.js reads."""

    rows: str  # packed JSON, an object per example
    numbers: str  # packed bytes [pathway, p_clean and p_after; layer; example]
    layers: list[int]
    shown: int
    text_length: int


def pack_examples(examples: pd.DataFrame, effects: pd.DataFrame, *, budget: int) -> ExampleTable:
    """Fit the table into `budget` bytes: first by shortening long texts, then by sampling rows."""
    layers, numbers = _knockout_by_layer(examples, effects)
    keep = np.arange(len(examples))
    lengths = list(_TEXT_LENGTHS)
    while True:
        length = lengths.pop(0) if lengths else _TEXT_LENGTHS[-1]
        rows, packed = pack_json(_rows(examples.iloc[keep], length)), pack(numbers[..., keep].tobytes())
        size = len(rows) + len(packed)
        if size <= budget or len(keep) <= 1:
            return ExampleTable(rows, packed, layers, len(keep), length)
        if not lengths:
            count = max(int(0.95 * len(keep) * budget / size), 1)
            keep = np.linspace(0, len(examples) - 1, count).astype(int)


def _knockout_by_layer(examples: pd.DataFrame, effects: pd.DataFrame) -> tuple[list[int], np.ndarray]:
    if effects.empty:
        return [], np.empty((3, 0, len(examples)), dtype=np.uint8)
    knockout = effects[effects["condition"] == "knockout"]
    layers, layer_index = np.unique(knockout["layer"].to_numpy(dtype=int), return_inverse=True)
    key = ["dataset", "id"]
    example_index = pd.MultiIndex.from_frame(examples[key]).get_indexer(
        pd.MultiIndex.from_frame(knockout[key])
    )
    percents = np.nan_to_num(np.rint(100 * floats(knockout[["p_clean", "p_after"]])), nan=_MISSING)
    values = np.vstack([knockout["pathway"].isin(["Q"]), percents.T])
    known = example_index >= 0
    numbers = np.full((3, len(layers), len(examples)), _MISSING, dtype=np.uint8)
    numbers[:, layer_index[known], example_index[known]] = values[:, known]
    return layers.tolist(), numbers


def _rows(examples: pd.DataFrame, length: int) -> list[dict[str, Any]]:
    def text(value: Any) -> str:
        return "" if pd.isna(value) else shorten(str(value), length)

    columns = [
        "dataset",
        "id",
        "question",
        "response",
        "answer",
        "answers",
        "correct",
        "truncated",
        "skipped",
    ]
    return [
        {
            "dataset": row["dataset"],
            **{name: text(row[name]) for name in ["id", "question", "response", "answer", "skipped"]},
            "gold": text(" | ".join(row["answers"])) if pd.api.types.is_list_like(row["answers"]) else "",
            "correct": None if pd.isna(row["correct"]) else bool(row["correct"]),
            "truncated": pd.notna(row["truncated"]) and bool(row["truncated"]),
        }
        for row in examples[columns].to_dict("records")
    ]

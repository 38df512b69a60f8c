"""The report's table of examples, packed small enough to travel inside the page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.example import Example, from_table
from anchorlens.core.results import TOKENS, Results
from anchorlens.visual.building import floats
from anchorlens.visual.html import pack, pack_json
from anchorlens.visual.lettering import shorten, show_whitespace

# The longest text in characters, and the longest stretch of unmarked tokens.
_SIZES = ((400, 80), (160, 24), (60, 8))
_MISSING = 255
_MARKS = {
    "answer_positions": 2,
    "blocked_positions": 1,
}  # examples.js reads these bits; 4 is the probed token


@dataclass(frozen=True)
class ExampleTable:
    """What examples.js reads."""

    rows: str  # packed JSON, an object per example
    numbers: str  # packed bytes [pathway, p_clean and p_after; layer; example]
    tokens: str  # packed JSON: the tokens' texts, and a list of numbers per example
    layers: list[int]
    shown: int
    text_length: int

    @property
    def size(self) -> int:
        return len(self.rows) + len(self.numbers) + len(self.tokens)


def pack_examples(results: Results, *, budget: int) -> ExampleTable:
    """Fit the table into `budget` bytes: first by shortening long texts, then by sampling rows."""
    examples, stored = from_table(results.examples), results.extras.get(TOKENS)
    layers, numbers = _knockout_by_layer(results.examples, results.effects)
    texts = (
        {} if stored is None else dict(zip(stored["token"], stored["text"].map(show_whitespace), strict=True))
    )
    keep, sizes = np.arange(len(examples)), list(_SIZES)
    while True:
        length, stretch = sizes.pop(0) if sizes else _SIZES[-1]
        kept = [examples[at] for at in keep]
        tokens = {"texts": texts, "rows": [_tokens(one, stretch) for one in kept] if texts else None}
        rows, packed = pack_json([_row(one, length) for one in kept]), pack(numbers[..., keep].tobytes())
        table = ExampleTable(rows, packed, pack_json(tokens), layers, len(keep), length)
        if table.size <= budget or len(keep) <= 1:
            return table
        if not sizes:
            count = max(int(0.95 * len(keep) * budget / table.size), 1)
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


def _row(example: Example, length: int) -> dict[str, Any]:
    names = ("question", "response", "answer", "skipped", "subject", "property")
    texts = {name: getattr(example, name) for name in names} | {"gold": " | ".join(example.answers)}
    return {
        **{name: shorten(text, length) for name, text in texts.items() if text},
        **{
            "dataset": example.dataset,
            "id": example.id,
            "correct": example.correct,
            "truncated": example.truncated,
        },
    }


def _tokens(example: Example, stretch: int) -> list[int]:
    """Each token as 8 · id + marks. Of the shared prompt, and of the middle of a long passage, only -count."""
    marks = [0] * len(example.token_ids)
    for name, bit in _MARKS.items():
        for at in getattr(example, name):
            marks[at] |= bit
    if example.probe_position >= 0:
        marks[example.probe_position] |= 4
    found, start = [-example.own_start()] * bool(example.own_start()), example.own_start()
    for end in range(start + 1, len(marks) + 1):
        if end == len(marks) or marks[end] != marks[start]:
            run = [8 * token + marks[start] for token in example.token_ids[start:end]]
            half = stretch // 2
            found += run if len(run) <= stretch + 1 else [*run[:half], 2 * half - len(run), *run[-half:]]
            start = end
    return found

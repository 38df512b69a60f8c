"""The report's table of examples, packed small enough to travel inside the page."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int, UInt8

from anchorlens.core.example import Example, from_table
from anchorlens.core.results import TOKENS, Results
from anchorlens.core.settings import Position, Settings
from anchorlens.visual.building import floats
from anchorlens.visual.html import pack, pack_json
from anchorlens.visual.lettering import shorten, show_whitespace


class _Detail(NamedTuple):
    """How much of each example is kept."""

    text_length: int  # characters
    longest_run: int  # of tokens that have the same marks


_DETAILS = (_Detail(400, 80), _Detail(160, 24), _Detail(60, 8))
_TEXT_FIELDS = ("question", "response", "answer", "skipped", "subject", "property")

# examples.js reads these numbers.
_MISSING = 255
_BLOCKED_MARK = 1
_ANSWER_MARK = 2
_PROBED_MARK = 4
_MARK_BITS = 3

# The pathway (1 for Q), then P(right) in percent, clean and knocked out.
KnockoutBytes = UInt8[np.ndarray, "3 layer example"]


@dataclass(frozen=True)
class ExampleTable:
    """What examples.js reads."""

    rows: str  # packed JSON, an object per example
    numbers: str  # packed `KnockoutBytes`
    tokens: str  # packed JSON: the tokens' texts, and a list of numbers per example
    layers: list[int]
    shown: int
    text_length: int

    @property
    def size(self) -> int:
        return len(self.rows) + len(self.numbers) + len(self.tokens)


def pack_examples(results: Results, *, budget: int) -> ExampleTable:
    """Fit the table into `budget` bytes: first by shortening long texts, then by sampling rows."""
    examples = from_table(results.examples)
    layers, numbers = _knockout_by_layer(results.examples, results.effects)
    token_texts = _token_texts(results)
    position = results.record["settings"].get("position", Settings.position)

    def packed(indices: Int[np.ndarray, " shown"], detail: _Detail) -> ExampleTable:
        shown = [examples[index] for index in indices]
        token_codes = None
        if token_texts:
            token_codes = [_token_codes(example, position, detail.longest_run) for example in shown]
        return ExampleTable(
            rows=pack_json([_row(example, detail.text_length) for example in shown]),
            numbers=pack(numbers[..., indices].tobytes()),
            tokens=pack_json({"texts": token_texts, "rows": token_codes}),
            layers=layers,
            shown=len(shown),
            text_length=detail.text_length,
        )

    for detail in _DETAILS:
        table = packed(np.arange(len(examples)), detail)
        if table.size <= budget or table.shown <= 1:
            return table
    while table.size > budget and table.shown > 1:
        # Aim a little under the budget, so that one more try is usually enough.
        n_shown = max(int(0.95 * table.shown * budget / table.size), 1)
        evenly_spaced = np.linspace(0, len(examples) - 1, n_shown).astype(int)
        table = packed(evenly_spaced, _DETAILS[-1])
    return table


def _token_texts(results: Results) -> dict[int, str]:
    if TOKENS not in results.extras:
        return {}
    tokens = results.extras[TOKENS]
    return dict(zip(tokens["token"], tokens["text"].map(show_whitespace), strict=True))


def _knockout_by_layer(examples: pd.DataFrame, effects: pd.DataFrame) -> tuple[list[int], KnockoutBytes]:
    if effects.empty:
        return [], np.empty((3, 0, len(examples)), dtype=np.uint8)
    knockout = effects[effects["condition"] == "knockout"]
    layers, layer_index = np.unique(knockout["layer"].to_numpy(dtype=int), return_inverse=True)
    example_keys = pd.MultiIndex.from_frame(examples[["dataset", "id"]])
    example_index = example_keys.get_indexer(pd.MultiIndex.from_frame(knockout[["dataset", "id"]]))
    has_example = example_index >= 0

    percents = np.rint(100 * floats(knockout[["p_clean", "p_after"]]))
    values = np.vstack([knockout["pathway"].isin(["Q"]), np.nan_to_num(percents, nan=_MISSING).T])
    numbers = np.full((3, len(layers), len(examples)), _MISSING, dtype=np.uint8)
    numbers[:, layer_index[has_example], example_index[has_example]] = values[:, has_example]
    return layers.tolist(), numbers


def _row(example: Example, text_length: int) -> dict[str, Any]:
    texts = {name: getattr(example, name) for name in _TEXT_FIELDS}
    texts["gold"] = " | ".join(example.answers)
    return {
        **{name: shorten(text, text_length) for name, text in texts.items() if text},
        "dataset": example.dataset,
        "id": example.id,
        "correct": example.correct,
        "truncated": example.truncated,
    }


def _token_codes(example: Example, position: Position, longest_run: int) -> list[int]:
    """A number for each token: its id, with its marks in the lowest bits.

    The shared prompt and the middle of a long run are folded. A fold is one number: minus its count of tokens.
    """
    n_shared = example.own_start()
    codes = [-n_shared] if n_shared else []
    marks = _marks(example, example.read_positions(position) if example.probe_position >= 0 else ())
    for run_marks, places in groupby(range(n_shared, len(marks)), key=marks.__getitem__):
        run = [example.token_ids[place] << _MARK_BITS | run_marks for place in places]
        if len(run) <= longest_run + 1:  # a fold of one token would save nothing
            codes += run
        else:
            n_at_each_end = longest_run // 2
            n_folded = len(run) - 2 * n_at_each_end
            codes += [*run[:n_at_each_end], -n_folded, *run[-n_at_each_end:]]
    return codes


def _marks(example: Example, probed: tuple[int, ...]) -> list[int]:
    marks = [0] * len(example.token_ids)
    for position in example.blocked_positions:
        marks[position] |= _BLOCKED_MARK
    for position in example.answer_positions:
        marks[position] |= _ANSWER_MARK
    for position in probed:
        marks[position] |= _PROBED_MARK
    return marks

"""Token patching: a right answer's question takes the subject or property of a wrong answer's.

The answer's ids stay, and later tokens move if the new words have another length. The control swaps the
random-knockout tokens for the same donor's.
"""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from anchorlens.models.rows import Reading
from anchorlens.patching.conditions import measure
from anchorlens.pipeline.workspace import Workspace
from anchorlens.seeding import generator

CONDITIONS = {
    "token_patch": ("subject", "property"),
    "token_patch_subject": ("subject",),
    "token_patch_property": ("property",),
    "token_patch_random": ("random",),
}


def token_patch(workspace: Workspace, dataset: str, limit: int | None) -> pd.DataFrame:
    everyone = workspace.examples(dataset)
    wrong = list(everyone[~everyone["correct"]].sort_values("id").itertuples())
    rows = workspace.examples(dataset, limit)
    rows = rows[rows["correct"]].reset_index(drop=True)
    pairs = [(example, _donor(example, wrong, workspace.settings.seed)) for example in rows.itertuples()]
    tables = []
    for condition, spans in CONDITIONS.items():
        swapped = {index: found for index, pair in enumerate(pairs) if (found := _swap(*pair, spans))}
        if len(swapped) < len(rows):
            workspace.progress.say(
                f"{dataset}: {condition} skips {len(rows) - len(swapped)} of {len(rows)} right answers, "
                "for which the swap would change nothing."
            )
        if swapped:
            tables.append(
                measure(workspace, dataset, rows.iloc[list(swapped)], list(swapped.values()), condition)
            )
    return pd.concat(tables, ignore_index=True) if tables else workspace.results.effects.iloc[:0]


def _donor(example: Any, wrong: Sequence[Any], seed: int) -> Any:
    """A wrong answer on another subject, and if possible with another property."""
    start = generator(seed, "token donor", example.id).randrange(len(wrong))
    fallback = None
    for offset in range(len(wrong)):
        donor = wrong[(start + offset) % len(wrong)]
        if donor.group != example.group:
            if _tokens(donor, "property") != _tokens(example, "property"):
                return donor
            fallback = fallback or donor
    return fallback


def _positions(example: Any, span: str) -> list[int]:
    if span == "subject" and not example.subject_positions and not example.property_positions:
        return example.question_positions  # the user gave positions, and they name no parts
    return getattr(example, f"{span}_positions")


def _tokens(example: Any, span: str) -> list[int]:
    return [example.token_ids[position] for position in _positions(example, span)]


def _runs(positions: Sequence[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for position in positions:
        if not runs or position != runs[-1][-1] + 1:
            runs.append([])
        runs[-1].append(position)
    return runs


def _swap(example: Any, donor: Any, spans: Sequence[str]) -> Reading | None:
    """The example with the donor's tokens, or None if they are the same."""
    if donor is None:
        return None
    original = example.token_ids[: example.probe_position + 1]
    pieces = [[token] for token in example.token_ids]
    for span in spans:
        own, given = _runs(_positions(example, span)), _runs(_positions(donor, span))
        if not own or not given:
            continue
        # Run for run. The last run takes all that the donor has left, and runs beyond the donor's are dropped.
        for index, run in enumerate(own):
            taken = given[index : None if index == len(own) - 1 else index + 1]
            pieces[run[0] : run[-1] + 1] = [[] for _ in run]
            pieces[run[0]] = [donor.token_ids[position] for part in taken for position in part]
    tokens = [token for piece in pieces[: len(original)] for token in piece]
    return None if tokens == original else Reading(tuple(tokens))

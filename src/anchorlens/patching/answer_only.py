"""Answer only: take the question's tokens out, and keep the template, any context and the answer."""

from typing import Any

import pandas as pd

from anchorlens.models.rows import Reading
from anchorlens.patching.conditions import measure
from anchorlens.pipeline.workspace import Workspace


def answer_only(workspace: Workspace, dataset: str, limit: int | None) -> pd.DataFrame:
    rows = workspace.examples(dataset, limit)
    return measure(
        workspace, dataset, rows, [_without_question(row) for row in rows.itertuples()], "answer_only"
    )


def _without_question(example: Any) -> Reading:
    # No span holds position 0, so the first token stays and an answer token never takes its place.
    start, end = example.question_start, example.question_start + example.question_length
    tokens = example.token_ids[: example.probe_position + 1]
    return Reading(tuple(tokens[:start] + tokens[end:]))

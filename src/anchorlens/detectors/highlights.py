"""What `Detector.highlight` returns."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from anchorlens.data import Question
from anchorlens.visual.highlights import Shown, highlight_view, pieces


class Highlights:
    """Responses with each sentence shaded by its P(right). As a notebook cell's value, it shows itself.

    Attributes:
        table: A row per sentence, with the `id` of its response, its `start` and `end` there, its `text`, and its
            `p_right`. That is null where `skipped` gives a reason.
    """

    def __init__(
        self, scored: pd.DataFrame, responses: Mapping[tuple[str, str], Question], notes: Sequence[str]
    ) -> None:
        shown = []
        texts = pd.Series(index=scored.index, dtype="string")
        has_several_sets = scored["dataset"].nunique() > 1
        sentences_of = scored.groupby(["dataset", "parent_id"], sort=False).groups
        for (dataset, id_), row in responses.items():
            sentences = scored.loc[sentences_of[dataset, id_]]
            placed = sentences.dropna(subset="start")
            spans = [
                (int(start), int(end)) for start, end in zip(placed["start"], placed["end"], strict=True)
            ]
            response = row.response or ""
            texts[placed.index] = [response[start:end] for start, end in spans]
            shown.append(
                Shown(
                    f"{dataset}, id {id_}:" if has_several_sets else f"Id {id_}:",
                    None if row.question == response else row.question,
                    row.context,
                    pieces(response, spans, placed["p_right"].tolist()),
                    None if row.wrong_spans is None else pieces(response, row.wrong_spans),
                    "; ".join(sentences["skipped"].dropna().unique()) or None,
                )
            )
        columns = ["id", "start", "end", "text", "p_right", "dataset", "skipped"]
        self.table = scored.assign(id=scored["parent_id"], text=texts)[columns]
        self._view = highlight_view(shown, notes)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML page that needs no network, and return its path."""
        return self._view.save(path)

    def _repr_html_(self) -> str:
        return str(self._view)

    def __repr__(self) -> str:
        return f"<Highlights of {len(self.table):,} sentences: see .table, or call .save('highlights.html')>"

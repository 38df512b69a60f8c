"""One long answer of each set, as the probe scores it and as the data marks it."""

import pandas as pd

from anchorlens.core.example import SENTENCE, SENTENCE_COLUMNS, kind_of
from anchorlens.core.results import Results
from anchorlens.stats.tables import usable
from anchorlens.visual.highlights import Shown, highlight_view, pieces
from anchorlens.visual.html import Html


def long_examples(results: Results) -> Html | None:
    """The first response that has a wrong sentence. No score plays a part in the choice."""
    shown = []
    for name in results.probed():
        rows = results.examples[results.examples["dataset"] == name]
        if kind_of(rows) != SENTENCE or not set(SENTENCE_COLUMNS) <= set(rows):
            continue
        wrong = usable(rows).query("not correct").dropna(subset="parent_id")
        if len(wrong):
            shown.append(_shown(results, rows[rows["parent_id"].isin([wrong["parent_id"].iloc[0]])]))
    return highlight_view(shown) if shown else None


def _shown(results: Results, sentences: pd.DataFrame) -> Shown:
    first = sentences.iloc[0]
    scores = results.scores
    p_right = scores[(scores["dataset"] == first["dataset"]) & scores["chosen"]].set_index("id")["p_clean"]
    spans = [(int(start), int(end)) for start, end in zip(sentences["start"], sentences["end"], strict=True)]
    marked: list[tuple[int, int]] = []
    for starts, ends in zip(sentences["wrong_starts"], sentences["wrong_ends"], strict=True):
        if isinstance(starts, list):  # a table that has been through a CSV file holds text
            marked += zip(starts, ends, strict=True)
    return Shown(
        f"{first['dataset']}, id {first['parent_id']}:",
        first["question"],
        None if pd.isna(first["context"]) else first["context"],
        pieces(first["response"], spans, p_right.reindex(sentences["id"]).tolist()),
        pieces(first["response"], marked) if marked else None,
        dataset=first["dataset"],
    )

"""Sentences on what could mislead a reader of a run's results. They hold users' text, unescaped."""

from collections.abc import Iterator

import pandas as pd

from anchorlens.core.settings import Settings
from anchorlens.stats.grid import same_size
from anchorlens.stats.tables import usable

# Percentages above which a warning speaks up.
DOMINANT_ANSWER = 20
MANY_LOST = 10
RANDOM_OFTEN_SHORT = 25
FEW_RIGHT = 10  # this one speaks up below the percentage
_ENOUGH_GRADES = 10  # and only in a set of this many rows


def about_settings(settings: Settings) -> Iterator[str]:
    if settings.probe != "logistic" and settings.penalty != Settings.penalty:
        yield f"penalty is for the logistic probe, and has no effect on {settings.probe}."
    if settings.prompt.endswith(" ") and not settings.chat:
        yield (
            "The prompt template ends in a space. Tokenizers join a space to the word after it, so the model "
            "may answer far worse. Remove the space."
        )
    if settings.block != "question":
        yield (
            "Knockout blocks the context, and no other part of a prompt is comparable to it in size and kind, so "
            "there is no fair random control. Here Q-anchored means that this knockout flips the verdict."
        )


def about_examples(examples: pd.DataFrame, settings: Settings) -> Iterator[str]:
    for name, rows in examples.groupby("dataset", sort=False):
        used = usable(rows).reindex(
            columns=[*{*rows, "subject_visible", "restated_positions", "label_by", "span_disagrees"}]
        )
        if len(used) and "restated_positions" not in rows.dropna(axis=1, how="all"):
            yield (
                f"{name}: its spans come from an earlier release, which blocks one copy of a repeated subject, and "
                "on Llama 3 and Qwen lets the template's line break into the control and out of answer_only. "
                "For corrected spans, run into a new folder and name this one with reuse."
            )
        if count := used["label_by"].isna().sum():
            yield (
                f"{name}: {count:,} labels come from an earlier release, whose rules misplace and misgrade many "
                "answers that are sentences. To grade them anew, run into a new folder and name this one with reuse."
            )
        yield from about_disagreements(name, used)
        yield from about_grades(name, used)
        hides_question = settings.block != "context"
        if hides_question and (count := used["subject_visible"].eq(True).sum()):
            yield (
                f"{name}: in {count:,} of {len(used):,} examples knockout leaves part of the subject visible: it is "
                "at position 0, is probed, or shares a token with the template. add_bos=True moves it off position 0."
            )
        if hides_question and (count := sum(map(bool, used["restated_positions"].dropna()))):
            yield (
                f"{name}: {count:,} of {len(used):,} responses restate the subject before the probed token, and "
                'knockout leaves that copy visible. To block it too, intervene with Knockout(["question", "restated"]).'
            )
        fair = same_size(used).sum()
        if settings.block == "question" and 100 * (len(used) - fair) > RANDOM_OFTEN_SHORT * len(used):
            yield (
                f"{name}: random knockout blocks as many tokens as question knockout in only {fair:,} of "
                f"{len(used):,} examples. The findings compare the two on those. The curves hold all examples, "
                "which favours question knockout."
            )
        if not settings.thinking and (
            count := rows["response"].str.match(r"(?s)\s*<think>(?!.*</think>)").sum()
        ):
            yield (
                f"{name}: {count:,} responses end inside their reasoning. If this model always reasons, "
                'set prompt="chat" and thinking=True.'
            )


def about_grades(name: object, rows: pd.DataFrame) -> Iterator[str]:
    """Gold answers that were misread look like a model that knows nothing."""
    graded = rows[rows["correct"].notna()]
    if len(graded) >= _ENOUGH_GRADES and 100 * (right := graded["correct"].sum()) < FEW_RIGHT * len(graded):
        wrong = graded[~graded["correct"].astype(bool)]
        shown = [
            f"\n  Asked {_cut(row.question)}, it said {_cut(row.response)}; "
            f"the gold is {_cut(' | '.join(row.answers))}."
            for row in wrong.iloc[[0, len(wrong) // 2, -1]].itertuples()
        ]
        yield (
            f"{name}: only {right:,} of {len(graded):,} responses are graded right. Check that the questions and "
            f"gold answers were read as you meant. Three of the rows:{''.join(shown)}"
        )


def _cut(text: object) -> str:
    return repr(str(text)[:100] + "…" * (len(str(text)) > 100))


def about_disagreements(name: object, rows: pd.DataFrame) -> Iterator[str]:
    if count := rows["span_disagrees"].eq(True).sum():
        yield (
            f"{name}: in {count:,} of {len(rows):,} rows the label and the exact answer disagree: one is right and "
            "the other matches no gold answer, or the reverse. The span_disagrees column marks them."
        )


def about_overview(overview: pd.DataFrame) -> list[str]:
    found = []
    for row in overview.to_dict("records"):
        name, rows = row["dataset"], row["rows"]
        repeated = (
            row["top_answer_share"] * row["used"] / 100 > 1.5
        )  # in a tiny set, one answer is a big share
        if repeated and row["top_answer_share"] > DOMINANT_ANSWER:
            found.append(
                f"{name}: {row['top_answer_share']:.0f}% of the answers are {row['top_answer']!r}, so the "
                "probe may read which answer was given. Compare it with the answer-only baseline."
            )
        if 100 * row["truncated"] > MANY_LOST * rows:
            found.append(
                f"{name}: {row['truncated']} of {rows} responses were cut off at the token limit, and may be "
                "graded wrong for that alone. Allow more new tokens."
            )
        if 100 * row["skipped"] > MANY_LOST * rows:
            found.append(
                f"{name}: {row['skipped']} of {rows} rows were skipped, so the results may not hold for the "
                "whole set. The examples' `skipped` column gives the reasons."
            )
        if row["retokenized"]:
            found.append(
                f"{name}: {row['retokenized']} of {rows} responses were tokenised again from text, so their "
                "tokens may differ from those first generated."
            )
    return found

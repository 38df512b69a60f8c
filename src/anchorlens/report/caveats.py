"""Sentences on what could mislead a reader of a run's results. They hold users' text, unescaped."""

from collections.abc import Collection, Iterator

import pandas as pd

from anchorlens.core.example import kind_of
from anchorlens.core.settings import Settings
from anchorlens.pipeline.unscored import unscored_sentences
from anchorlens.report.notes import about_rows
from anchorlens.stats.grid import same_size
from anchorlens.stats.tables import usable

# A warning is given above these percentages.
DOMINANT_ANSWER = 20
MANY_LOST = 10
RANDOM_OFTEN_SHORT = 25
# And below this percentage of right answers, if at least _ENOUGH_GRADES rows are graded.
FEW_RIGHT = 10
_ENOUGH_GRADES = 10

_NEWER_COLUMNS = (
    "subject_visible",
    "restated_positions",
    "label_by",
    "span_disagrees",
)  # older folders lack them
_UNFINISHED_REASONING = r"(?s)\s*<think>(?!.*</think>)"


def about_settings(settings: Settings) -> Iterator[str]:
    if settings.probe != "logistic" and settings.penalty != Settings.penalty:
        yield f"penalty is for the logistic probe, and has no effect on {settings.probe}."
    if settings.prompt.endswith(" ") and not settings.chat:
        yield (
            "The prompt template ends in a space. Tokenizers join a space to the word after it, so the model "
            "may answer far worse. Remove the space."
        )
    if settings.block == "both":
        yield "Knockout blocks the question's key words and the passage. Q-anchored means that this flips the verdict."


def about_examples(examples: pd.DataFrame, overview: pd.DataFrame, settings: Settings) -> Iterator[str]:
    for name, rows in examples.groupby("dataset", sort=False):
        used = usable(rows).reindex(columns=list({*rows, *_NEWER_COLUMNS}))
        yield from _about_earlier_releases(name, rows, used)
        yield from about_disagreements(name, used)
        yield from about_grades(name, used)
        if not kind_of(rows):
            yield from _about_paragraphs(name, used)
        if settings.block != "context":
            yield from _about_visible_subjects(name, used, overview[overview["dataset"] == name].iloc[0])
        if settings.block == "question":
            yield from _about_random_control(name, used)
        elif len(used) and overview.loc[overview["dataset"] == name, "flip_rate"].notna().any():
            yield from _about_passage_control(name, overview[overview["dataset"] == name].iloc[0])
        if not settings.thinking:
            yield from _about_reasoning(name, rows)


def _about_earlier_releases(name: object, rows: pd.DataFrame, used: pd.DataFrame) -> Iterator[str]:
    if len(used) and "restated_positions" not in rows.dropna(axis=1, how="all"):
        yield (
            f"{name}: its spans come from an earlier release, which blocks one copy of a repeated subject, and "
            "on Llama 3 and Qwen lets the template's line break into the control and out of answer_only. "
            "For corrected spans, run into a new folder and name this one with reuse."
        )
    if count := used["label_by"].isna().sum():
        yield about_rows(
            f"{name}: {count:,} labels come from an earlier release, whose rules misplace and misgrade many "
            "answers that are sentences. To grade them anew, run into a new folder and name this one with reuse.",
            count,
            len(used),
        )


def _about_paragraphs(name: object, used: pd.DataFrame) -> Iterator[str]:
    count = sum(map(bool, map(unscored_sentences, used["response"].fillna(""), used["answer"].fillna(""))))
    if 100 * count > MANY_LOST * len(used):
        yield (
            f"{name}: {count:,} of {len(used):,} responses have several sentences. The probe reads one token of "
            "each, and the label is for the question alone, so the results say nothing of their other claims."
        )


def _about_visible_subjects(name: object, used: pd.DataFrame, flip_rates: pd.Series) -> Iterator[str]:
    if count := used["subject_visible"].eq(True).sum():
        yield about_rows(
            f"{name}: in {count:,} of {len(used):,} examples knockout leaves part of the subject visible: it is "
            "at position 0, is probed, or shares a token with the template. add_bos=True moves it off position 0.",
            count,
            len(used),
        )
    if count := sum(map(bool, used["restated_positions"].dropna())):
        if pd.isna(flip_rates["restated_flip_rate"]):
            with_copy_hidden = 'To hide it too, intervene with Knockout(["question", "restated"]).'
        else:
            with_copy_hidden = (
                f"With it hidden too, {flip_rates['restated_flip_rate']:.1f}% of the probe's verdicts flip, "
                f"against {flip_rates['flip_rate']:.1f}%."
            )
        yield about_rows(
            f"{name}: {count:,} of {len(used):,} responses restate the subject before the probe reads them, and "
            f"that copy is not hidden. {with_copy_hidden}",
            count,
            len(used),
        )


def _about_random_control(name: object, used: pd.DataFrame) -> Iterator[str]:
    n_fair = same_size(used).sum()
    noun = kind_of(used) or "question"
    if 100 * (len(used) - n_fair) > RANDOM_OFTEN_SHORT * len(used):
        yield (
            f"{name}: only {n_fair:,} of {len(used):,} {noun}s have as many other words to hide as key words, "
            f"so the findings compare the two on those. The curves hold all {noun}s, which favours hiding the "
            "key words over hiding random ones."
        )


def _about_passage_control(name: object, overview: pd.Series) -> Iterator[str]:
    if pd.isna(overview["random_flip_rate"]):
        yield (
            f"{name}: hiding the passage has no random control. Either a copy of it does not fit the model's context, "
            "or the folder is from an earlier release: then run into a new one, and name this one with reuse."
        )
    elif overview["random_short"] > RANDOM_OFTEN_SHORT:
        yield (
            f"{name}: {overview['random_short']:.0f}% of the examples have no random control, since a copy of the "
            "passage does not fit the model's context. The findings compare the two on the others."
        )


def _about_reasoning(name: object, rows: pd.DataFrame) -> Iterator[str]:
    if count := rows["response"].str.match(_UNFINISHED_REASONING).sum():
        yield about_rows(
            f"{name}: {count:,} responses end inside their reasoning. If this model always reasons, "
            'set prompt="chat" and thinking=True, or raise max_new_tokens.',
            count,
            len(rows),
        )


def about_grades(name: object, rows: pd.DataFrame) -> Iterator[str]:
    """Gold answers that were misread look like a model that knows nothing."""
    graded = rows[rows["correct"].notna()] if not kind_of(rows) else rows[:0]
    n_right = graded["correct"].sum()
    if len(graded) >= _ENOUGH_GRADES and 100 * n_right < FEW_RIGHT * len(graded):
        wrong = graded[~graded["correct"].astype(bool)]
        shown = [
            f"\n  Asked {_quoted(row.question)}, it said {_quoted(row.response)}; "
            f"the gold is {_quoted(' | '.join(row.answers))}."
            for row in wrong.iloc[[0, len(wrong) // 2, -1]].itertuples()
        ]
        yield (
            f"{name}: only {n_right:,} of {len(graded):,} responses are graded right. Check that the questions and "
            f"gold answers were read as you meant. Three of the rows:{''.join(shown)}"
        )


def _quoted(value: object) -> str:
    text = str(value)
    if len(text) > 100:
        text = text[:100] + "…"
    return repr(text)


def about_disagreements(name: object, rows: pd.DataFrame) -> Iterator[str]:
    if count := rows["span_disagrees"].eq(True).sum():
        yield about_rows(
            f"{name}: in {count:,} of {len(rows):,} rows the label and the exact answer disagree: one is right and "
            "the other matches no gold answer, or the reverse. The span_disagrees column marks them.",
            count,
            len(rows),
        )


def about_overview(overview: pd.DataFrame, written_elsewhere: Collection[str] = ()) -> list[str]:
    """The sets that are `written_elsewhere` hold sentences or statements, which never had tokens of this model."""
    warnings = []
    for row in overview.to_dict("records"):
        name = row["dataset"]
        n_rows = row["rows"]
        # In a tiny set, even an answer that is given once has a big share.
        is_repeated = row["top_answer_share"] * row["used"] / 100 > 1.5
        if is_repeated and row["top_answer_share"] > DOMINANT_ANSWER:
            warnings.append(
                f"{name}: {row['top_answer_share']:.0f}% of the answers are {row['top_answer']!r}, so the "
                "probe may read which answer was given. Compare it with the answer-only baseline."
            )
        if 100 * row["truncated"] > MANY_LOST * n_rows:
            warnings.append(
                f"{name}: {row['truncated']} of {n_rows} responses were cut off at the token limit, and may be "
                "graded wrong for that alone. Allow more new tokens."
            )
        if 100 * row["skipped"] > MANY_LOST * n_rows:
            warnings.append(
                f"{name}: {row['skipped']} of {n_rows} rows were skipped, so the results may not hold for the "
                "whole set. The examples' `skipped` column gives the reasons."
            )
        if row["retokenized"] and name not in written_elsewhere:
            text = (
                f"{name}: {row['retokenized']} of {n_rows} responses were tokenised again from text, so their "
                "tokens may differ from those first generated."
            )
            warnings.append(about_rows(text, row["retokenized"], n_rows))
    return warnings

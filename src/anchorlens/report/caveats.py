"""Sentences on what could mislead a reader of a run's results. They hold users' text, unescaped."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from anchorlens.analysis.sources import LATER, SCORES
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.stats.baselines import WORD
from anchorlens.stats.grid import same_size

# Percentages above which a warning speaks up.
DOMINANT_ANSWER = 20
MANY_LOST = 10
RANDOM_OFTEN_SHORT = 25
FEW_RIGHT, _ENOUGH_GRADES = 10, 10  # this one speaks up below the percentage, in a set of this many rows
CLEAR_AUC = 0.6  # with thousands of examples, even 0.55 has an interval above chance
# This many times an interval's reach allows for folds that train on each other, and for looking at every layer.
_REACHES_BELOW = 2.5


def weak_probes(results: Results) -> dict[str, str]:
    """A sentence for each set whose probe, over the later layers, is not clearly better than chance."""
    if results.findings.empty:
        return {}
    judged, found = results.findings.query("claim == 'probe_reads_correctness'"), {}
    for name, status in zip(judged["dataset"], judged["status"], strict=True):
        table = results.controls["auc"]
        by_layer = table.loc[(table["dataset"] == name) & (table["predictor"] == "probe"), "auc"]
        auc = by_layer.iloc[len(by_layer) // 2 :].mean()
        if pd.isna(auc):
            found[name] = (
                f"{name}: too few right or wrong answers to check the probe on these examples alone."
            )
        elif status != "supported" or auc < CLEAR_AUC:
            found[name] = (
                f"{name}: the probe's held-out AUC, {auc:.2f} in the later layers, is not clearly above chance. "
                "Its curves may show only noise."
            )
    return found


def below_chance(results: Results) -> dict[str, str]:
    """A sentence for each set whose probe is reliably wrong at some layer, which noise cannot do."""
    table, found = results.controls["auc"].query("predictor == 'probe'"), {}
    upper = table["auc"] + _REACHES_BELOW * (table["auc_high"] - table["auc"])
    for name, rows in table[upper < 0.5].groupby("dataset", sort=False):
        worst = rows.loc[rows["auc"].idxmin()]
        found[str(name)] = (
            f"{name}: the probe's held-out AUC is clearly below chance, down to {worst['auc']:.2f} at layer "
            f"{worst['layer']}. The usual cause is paired rows with opposite labels in different folds: the probe "
            "learns one, and so gets the other wrong. Give such rows the same fold_group."
        )
    return found


def about_probes(results: Results) -> dict[str, str]:
    """What every figure that rests on a set's probe must say."""
    return weak_probes(results) | below_chance(results)


def about_answer_shares(results: Results) -> dict[str, str]:
    """A sentence for each set in which the answer's share of the signal does not mean what it says."""
    found = {}
    for name in results.extras[LATER]["dataset"].unique() if LATER in results.extras else ():
        used = results.examples[(results.examples["dataset"] == name) & results.examples["skipped"].isna()]
        texts = used.filter(["question", "response", "answer", "restated_positions"]).to_dict("records")
        if 100 * (count := sum(map(_restates, texts))) > MANY_LOST * len(used):
            found[name] = (
                f"{name}: {count:,} of {len(used):,} responses repeat words of the question before the probed token. "
                "They carry the question along, so the answer's share of the signal includes their match."
            )
        elif results.record["settings"]["position"] == "before_answer":
            found[name] = (
                f"{name}: the probe reads the token before the answer, so the answer can have no share."
            )
    return found


def _restates(row: dict[Any, Any]) -> bool:
    """The subject, or any word of the question but a short English one, outside the exact answer."""
    lead = row["response"].partition(row["answer"])[0] if row["answer"] else ""
    shared = set(WORD.findall(lead.casefold())) & set(WORD.findall(row["question"].casefold()))
    has_subject = isinstance(row.get("restated_positions"), list) and row["restated_positions"]
    return bool(has_subject) or any(len(word) > 3 or not word.isascii() for word in shared)


def about_sources(results: Results) -> Iterator[str]:
    yield from about_answer_shares(results).values()
    if SCORES not in results.extras:
        return
    used, scores = results.overview.set_index("dataset")["used"], results.extras[SCORES]
    for name, rows in scores[scores["layer"] == 0].groupby("dataset", sort=False):
        if 100 * (used[name] - (count := rows["skipped"].isna().sum())) > MANY_LOST * used[name]:
            causes = [f"{n:,} skipped: {why}" for why, n in rows["skipped"].value_counts().items()]
            causes += [f"a sample of {len(rows):,}"] * bool(len(rows) < used[name])
            yield f"{name}: the sources rest on {count:,} of {used[name]:,} examples ({'; '.join(causes)})."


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
        used = rows[rows["skipped"].isna()].reindex(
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

"""Notes on how rows were read, and on signs that they make no sense. They show before any model runs."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.columns import Columns, Found
from anchorlens.data.question import Question
from anchorlens.data.table import plain, shown

Unread = Mapping[str, Sequence[Any]]  # each column's values, one per question

_LONGEST_GOLD = 20  # words
_LABEL_NAME = re.compile(r"(?i)label|correct|hallucinat|judge|grade|verdict|score|match|human|\bacc")


def about_columns(found: Found, unread: list[str]) -> list[str]:
    renamed = [
        f"{shown(names[0])} as {field.split()[0]}"
        for field, names in found.items()
        if plain(names[0]).removesuffix("s") != plain(field).removesuffix("s")
    ]
    notes = [f"Columns read: {', '.join(renamed)}."] if renamed else []
    return notes + ([f"Columns not read: {shown(unread)}. They stay in the examples."] if unread else [])


def about_rows(questions: list[Question], places: list[str]) -> list[str]:
    skipped = defaultdict(list)
    for question, place in zip(questions, places, strict=True):
        if question.skipped:
            skipped[question.skipped].append(place)
    notes = [f"Skipped, {reason}: {len(rows):,} (first at {rows[0]})." for reason, rows in skipped.items()]
    generated = [row for row in questions if not row.has_response]
    if all(row.response == "" for row in questions):
        notes.append("Every response is empty. To have the model answer, pass columns={'response': None}.")
    if 0 < len(generated) < len(questions):
        notes.append(f"The model will answer the rows that have no response field: {len(generated):,}.")
    if any(row.correct is not None for row in generated):
        notes.append(
            "'correct' is given without 'response', so your labels will be put on newly generated answers. "
            "If a column holds the answers that you labelled, pass columns={'response': 'that column'}."
        )
    if (
        0
        < (labels := sum(row.correct is not None for row in questions))
        < len(questions) - sum(map(len, skipped.values()))
    ):
        notes.append(f"Only {labels:,} of {len(questions):,} rows bring a label. The others are graded here.")
    relations = defaultdict(set)
    for relation in {row.relation for row in questions if row.relation}:
        relations[plain(unicodedata.normalize("NFKC", relation))].add(relation)
    if alike := sorted(sorted(spellings) for spellings in relations.values() if len(spellings) > 1):
        notes.append(f"These relations are spelt differently, so they count as different: {shown(alike)}.")
    if broken := [
        row.context for row in questions if re.fullmatch(r"""(?s)\[["'].*["']\]""", row.context or "")
    ]:
        notes.append(
            f"Contexts such as {shown(broken[0])} are no valid lists, and are read as text: {len(broken):,}."
        )
    if any(row.token_ids or row.response_ids for row in questions):
        notes.append("Token ids are used as given, so they must come from this model's tokenizer.")
    return notes


def doubts(questions: list[Question], unread: Unread, columns: Columns) -> Iterator[str]:
    used = [row for row in questions if row.answers and not row.skipped]
    graded = [row for row in used if row.correct is None and not row.choices]
    long = [row for row in graded if min(len(gold.split()) for gold in row.answers) > _LONGEST_GOLD]
    if 4 * len(long) > len(graded):
        yield (
            f"In {len(long):,} of {len(graded):,} rows the gold answer is a paragraph, such as "
            f"{shown(long[0].answers[0])}. Hardly any response will match one. Give short answers, a 'correct' "
            "column or your own grader."
        )
    yield from _conflicts(questions, unread, may_refuse=bool(graded) and "context" not in columns)
    for name, values in unread.items() if all(row.correct is None for row in questions) else ():
        words = {str(value).strip().casefold() for value in values if cells.has_value(value)}
        is_named = _LABEL_NAME.search(name) or (len(words) > 1 and questions[0].has_response)
        if words and words <= cells.VERDICTS.keys() and is_named:
            right, wrong = (
                {"correct": name},
                {"correct": f"opposite({name if name.isidentifier() else json.dumps(name)})"},
            )
            yield (
                f"{shown(name)} looks like a label, but is not read. If true or 1 marks a right response, pass "
                f"columns={right}. If it marks a wrong one, pass columns={wrong}."
            )
    places = [tuple(text in row.answers for text in row.choices).index(True) for row in used if row.choices]
    if len(places) >= 10 and len(set(places)) == 1:
        yield "The right choice always has the same letter, which gives the label away. Shuffle the choices."


def _conflicts(questions: list[Question], unread: Unread, *, may_refuse: bool) -> Iterator[str]:
    if not (rows := _in_conflict(questions, [None] * len(questions))):
        return
    found = (
        f"rows with the same question have different gold answers: {len(rows):,} of {len(questions):,}, "
        f"such as {shown(rows[0].question)}."
    )
    spaces = {name: fmean(str(value).count(" ") for value in values) for name, values in unread.items()}
    sentences = sorted((name for name in unread if spaces[name] >= 4), key=spaces.__getitem__, reverse=True)
    for name in sentences if may_refuse and 2 * len(rows) > len(questions) else ():
        if 4 * len(_in_conflict(questions, unread[name])) < len(rows):
            raise DataError(
                f"{found} The column {shown(name)} tells them apart, and the model would not see it. To show it, "
                f"pass columns={ {'context': name} }. To go on without it, pass columns={ {'context': None} }."
            )
    yield f"Some {found} The model cannot tell them apart."


def _in_conflict(questions: list[Question], extra: Sequence[Any]) -> list[Question]:
    """The rows that look alike, even with `extra` shown, and have no gold answer in common."""
    alike = defaultdict(list)
    for row, more in zip(questions, extra, strict=True):
        if row.answers and not row.skipped:
            alike[row.question, row.context, row.choices, str(more)].append(row)
    return [
        row
        for rows in alike.values()
        if not set.intersection(*({gold.casefold() for gold in one.answers} for one in rows))
        for row in rows
    ]

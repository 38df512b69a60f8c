"""Notes on how rows were read, and on signs that they make no sense. They show before any model runs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.columns import Columns, FieldColumns
from anchorlens.data.paths import as_path
from anchorlens.data.question import Question
from anchorlens.data.table import plain, shown

Unread = Mapping[str, Sequence[Any]]  # a column that no field reads -> its value for each question

_LONGEST_GOLD = 20  # words
_LABEL_NAME = re.compile(r"(?i)label|correct|hallucinat|judge|grade|verdict|score|match|human|\bacc")


def about_renamed(field_columns: FieldColumns) -> list[str]:
    renamed = [
        f"{shown(names[0])} as {field.split()[0]}"
        for field, names in field_columns.items()
        if plain(names[0]).removesuffix("s") != plain(field).removesuffix("s")
    ]
    return [f"Columns read: {', '.join(renamed)}."] if renamed else []


def about_unread(
    unread: list[str], kept: Unread, *, has_response: bool, title: str = "Columns not read"
) -> list[str]:
    if not unread:
        return []
    note = f"{title}: {shown(unread)}."
    stems = {name.partition(".")[0] for name in kept}
    lost = [name for name in unread if name not in kept and name not in stems]
    if lost == unread:
        note += " They are empty, deeply nested or too many, so they are not kept."
    elif lost:
        note += f" Those that are empty, deeply nested or too many are not kept: {shown(lost)}."
    else:
        note += " They stay in the examples."
    if not has_response and any(isinstance(value, str) for values in kept.values() for value in values):
        note += f" If one holds the model's responses, add columns={ {'response': 'NAME'} } with its name."
    return [note]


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
            "If a column holds the answers that you labelled, pass columns={'response': 'NAME'}."
        )
    labels = sum(row.correct is not None for row in questions)
    usable = len(questions) - sum(map(len, skipped.values()))
    if 0 < labels < usable:
        notes.append(f"Only {labels:,} of {len(questions):,} rows bring a label. The others are graded here.")
    relations = defaultdict(set)
    for relation in {row.relation for row in questions if row.relation}:
        relations[plain(unicodedata.normalize("NFKC", relation))].add(relation)
    alike = sorted(sorted(spellings) for spellings in relations.values() if len(spellings) > 1)
    if alike:
        notes.append(f"These relations are spelt differently, so they count as different: {shown(alike)}.")
    broken = [row.context for row in questions if re.fullmatch(r"""(?s)\[["'].*["']\]""", row.context or "")]
    if broken:
        notes.append(
            f"Contexts such as {shown(broken[0])} are no valid lists, and are read as text: {len(broken):,}."
        )
    if any(row.token_ids or row.response_ids for row in questions):
        notes.append("Token ids are used as given, so they must come from this model's tokenizer.")
    return notes


def doubts(questions: list[Question], unread: Unread, columns: Columns) -> Iterator[str]:
    """Notes on rows that could be read, but whose labels would mislead."""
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
    right_indices = [[text in row.answers for text in row.choices].index(True) for row in used if row.choices]
    if len(right_indices) >= 10 and len(set(right_indices)) == 1:
        yield "The right choice always has the same letter, which gives the label away. Shuffle the choices."


def about_labels(questions: list[Question], unread: Unread, source_columns: list[str]) -> Iterator[str]:
    """Only the user knows whether such a column is about the response, and which way round."""
    if any(row.correct is not None for row in questions) or not any(row.has_response for row in questions):
        return
    names = []
    for name, values in unread.items():
        words = {str(value).strip().casefold() for value in values if cells.has_value(value)}
        if words and words <= cells.VERDICTS.keys() and (len(words) > 1 or _LABEL_NAME.search(name)):
            names.append(name)
    for name in names[:3]:
        path = ".".join(map(as_path, [name] if name in source_columns else name.split(".", 1)))
        right = {"correct": name if name in source_columns else path}
        wrong = {"correct": f"opposite({path})"}
        yield (
            f"{shown(name)} holds only true and false, and is not read. If true or 1 marks a right response, "
            f"pass columns={right}. If it marks a wrong one, pass columns={wrong}."
        )


def _conflicts(questions: list[Question], unread: Unread, *, may_refuse: bool) -> Iterator[str]:
    """A note if equal questions have different gold answers. An error if they lack a context that the file has."""
    rows = _in_conflict(questions, [None] * len(questions))
    if not rows:
        return
    problem = (
        f"rows with the same question have different gold answers: {len(rows):,} of {len(questions):,}, "
        f"such as {shown(rows[0].question)}."
    )
    spaces = {name: fmean(str(value).count(" ") for value in values) for name, values in unread.items()}
    prose_columns = [name for name in unread if spaces[name] >= 4]
    prose_columns.sort(key=spaces.__getitem__, reverse=True)
    if may_refuse and 2 * len(rows) > len(questions):
        for name in prose_columns:
            if 4 * len(_in_conflict(questions, unread[name])) < len(rows):
                raise DataError(
                    f"{problem} The column {shown(name)} tells them apart, and the model would not see it. "
                    f"To show it, pass columns={ {'context': name} }. "
                    f"To go on without it, pass columns={ {'context': None} }."
                )
    yield f"Some {problem} The model cannot tell them apart."


def _in_conflict(questions: list[Question], extra_column: Sequence[Any]) -> list[Question]:
    """The rows that look alike, even with `extra_column` shown, and have no gold answer in common."""
    alike = defaultdict(list)
    for row, extra_cell in zip(questions, extra_column, strict=True):
        if row.answers and not row.skipped:
            alike[row.question, row.context, row.choices, str(extra_cell)].append(row)
    conflicting = []
    for rows in alike.values():
        gold_sets = [{gold.casefold() for gold in row.answers} for row in rows]
        if not set.intersection(*gold_sets):
            conflicting += rows
    return conflicting

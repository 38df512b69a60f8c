"""A Table to Questions. No row is dropped: it is used, or skipped with a reason, or the source is refused."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from anchorlens.data import cells
from anchorlens.data.columns import (
    NAMES,
    Columns,
    find_columns,
    missing_column,
    numbered_answer_columns,
    plain,
)
from anchorlens.data.edits import with_edits
from anchorlens.data.limits import check_field
from anchorlens.data.published import UNKNOWN, Shape
from anchorlens.data.question import Question
from anchorlens.data.table import Row, Table, shown
from anchorlens.errors import DataError

Parsers = dict[str, Callable[[Any], Any]]

_PARSERS: Parsers = {
    "id": cells.label,
    "question": cells.text,
    "answers": cells.answer_list,
    "aliases": cells.answer_list,
    "subject": cells.text,
    "property": cells.text,
    "relation": cells.label,
    "context": cells.passage,
    "fold_group": cells.label,
    "response": cells.exact_text,
    "correct": cells.verdict,
    "answer_span": cells.text,
    "response_ids": cells.whole_numbers,
    "token_ids": cells.whole_numbers,
    "prompt_length": cells.whole_number,
    "question_positions": cells.whole_numbers,
    "answer_positions": cells.whole_numbers,
}


def to_questions(
    table: Table, shape: Shape, columns: Columns, *, need_answers: bool
) -> tuple[list[Question], list[str]]:
    """The questions, and notes on how they were read."""
    found = find_columns(table, {**shape.columns, **columns})
    used = {column for spellings in found.values() for column in spellings}
    # Beside a column named "gold", say, "answer 1" and "answer 2" may be a model's samples.
    if "answers" not in columns and plain(found.get("answers", ["answer"])[0]) == "answer":
        found |= {f"answers {c}": [c] for c in numbered_answer_columns(table) if c not in used}
    if "question" not in found:
        raise missing_column("question", table.columns, columns)
    if need_answers and not any(field.startswith(("answers", "aliases", "correct")) for field in found):
        raise missing_column("answers", table.columns, columns)

    is_users_own = shape is UNKNOWN or (shape.name and "response" in found)
    notes = [*shape.notes, *(_column_notes(table, found) if is_users_own else [])]
    parsers = dict(_PARSERS)
    if "popularity" in found:
        parsers["popularity"] = _number_parser(_column(table, found["popularity"]), notes)
    for field in {"answers", "aliases"} & found.keys() if shape is UNKNOWN else ():
        parsers[field] = _answers_parser(_column(table, found[field]), notes)

    questions = []
    for index, (row, place) in enumerate(zip(table.rows, table.places, strict=True)):
        question = _question(_parse_row(row, place, found, parsers, shape), index)
        questions.append(replace(question, skipped=question.skipped or _defect(question, need_answers)))
    if shape.is_examples:
        questions = with_edits(questions, table.rows)
    notes += _row_notes(questions, table.places)
    questions = _with_unique_ids(_with_dataset_in_ids(questions, table, notes), notes)
    return questions, list(dict.fromkeys(notes))


def _row_notes(questions: list[Question], places: list[str]) -> list[str]:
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
    relations = defaultdict(set)
    for relation in {row.relation for row in questions if row.relation}:
        relations[plain(unicodedata.normalize("NFKC", relation))].add(relation)
    if alike := sorted(sorted(spellings) for spellings in relations.values() if len(spellings) > 1):
        notes.append(f"These relations are spelt differently, so they count as different: {shown(alike)}.")
    if any(row.token_ids or row.response_ids for row in questions):
        notes.append("Token ids are used as given, so they must come from this model's tokenizer.")
    return notes


def _column(table: Table, spellings: list[str]) -> list[str]:
    """A column's text cells."""
    return [row[name].strip() for row in table.rows for name in spellings if isinstance(row.get(name), str)]


def _column_notes(table: Table, found: dict[str, list[str]]) -> list[str]:
    renamed = [
        f"{shown(names[0])} as {field.split()[0]}"
        for field, names in found.items()
        if plain(names[0]).removesuffix("s") != plain(field).removesuffix("s")
    ]
    unread = [column for column in table.columns if not any(column in names for names in found.values())]
    notes = [f"Columns read: {', '.join(renamed)}."] if renamed else []
    return notes + ([f"Columns not read: {shown(unread)}."] if unread else [])


def _number_parser(written: list[str], notes: list[str]) -> Callable[[Any], float | None]:
    """The decimal mark is chosen for the whole column, since "1,234" alone does not tell."""
    decimal_comma = re.compile(r".*,(\d{1,2}|\d{4,})|(0|\d{4,}|.*\..*),\d{3}|\d+(\.\d{3}){2,}")
    mark = "," if any(len(value) < 40 and decimal_comma.fullmatch(value) for value in written) else "."
    parse = partial(cells.number, decimal_mark=mark)
    marked = [value for value in written if "." in value or "," in value]
    if marked and all(re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", value) for value in marked):
        notes.append(f"Popularity {marked[0]!r} was read as {parse(marked[0]):g}; write 1234.5 to be sure.")
    return parse


def _answers_parser(written: list[str], notes: list[str]) -> Callable[[Any], list[str]]:
    plain_cells = [value for value in written if not cells.is_written_list(value)]
    if example := next((value for value in plain_cells if re.search(r"\w;|^\[.*,", value)), None):
        notes.append(f'{shown(example)} was read as one answer. Write several as ["one", "two"] or one|two.')
    if example := next((value for value in plain_cells if "|" in value), None):
        notes.append(f"Answers such as {shown(example)} were split at '|'.")

    def parse(value: Any) -> list[str]:
        is_plain = isinstance(value, str) and not cells.is_written_list(value)
        return cells.answer_list(value.split("|") if is_plain else value)

    return parse


def _parse_row(row: Row, place: str, found: dict[str, list[str]], parsers: Parsers, shape: Shape) -> Row:
    fields: Row = {}
    for field, spellings in found.items():
        column = next((name for name in spellings if name in row), None)
        if column is None:
            continue
        try:
            value = cells.native(row[column])
            check_field(value)
            if field in shape.repairs:
                value = shape.repairs[field](value)
            fields[field] = parsers[field.split()[0]](value)
        except cells.UnusableCell as reason:
            fields["skipped"] = str(reason)
        except DataError as error:
            is_optional = field in NAMES and field not in {"question", "answers"}
            hint = f" To leave the column unread, pass columns={{{field!r}: None}}." if is_optional else ""
            raise DataError(f"{place}, column {shown(column)}: {error}{hint}") from None
    return fields


def _question(fields: Row, index: int) -> Question:
    gold = [field for field in fields if field.startswith("answers")] + ["aliases"]
    answers = tuple(dict.fromkeys(answer for field in gold for answer in fields.pop(field, ())))
    fields["id"] = fields.get("id") or str(index)
    fields["question"] = fields.get("question") or ""
    if fields.get("response") == "" and (fields.get("token_ids") or fields.get("response_ids")):
        fields["response"] = None
    return Question(answers=answers, **fields)


def _defect(question: Question, need_answers: bool) -> str | None:
    if not question.question:
        return "no question"
    if need_answers and not question.answers and question.correct is None:
        return "no gold answer"
    if question.token_ids:
        if not question.prompt_length or question.prompt_length > len(question.token_ids):
            return "token_ids without a prompt_length that fits them"
        positions = (question.question_positions or ()) + (question.answer_positions or ())
        if max(positions, default=0) >= len(question.token_ids):
            return "a position beyond token_ids"
    return None


def _with_dataset_in_ids(questions: list[Question], table: Table, notes: list[str]) -> list[Question]:
    """A table of several data sets, such as a run's examples, is keyed by data set and id."""
    names = [str(row.get("dataset")) for row in table.rows]
    if len(set(names)) == 1:
        return questions
    notes.append(f"The rows of the data sets {shown(sorted(set(names)))} were read as one set.")
    if len({question.id for question in questions}) == len(questions):
        return questions
    return [replace(row, id=f"{name}/{row.id}") for name, row in zip(names, questions, strict=True)]


def _with_unique_ids(questions: list[Question], notes: list[str]) -> list[Question]:
    counts = Counter(question.id for question in questions)
    repeats = defaultdict(list)
    for index, question in enumerate(questions):
        if counts[question.id] > 1:
            repeats[question.id].append(index)
    unique = list(questions)
    for repeated, indices in repeats.items():
        copy = 2
        # Numbered by content, so that shuffling the rows does not change their ids.
        for index in sorted(indices, key=lambda index: repr(questions[index]))[1:]:
            while f"{repeated}#{copy}" in counts:
                copy += 1
            unique[index] = replace(questions[index], id=f"{repeated}#{copy}")
            copy += 1
    if repeats:
        notes.append(
            f"Repeated ids: {len(repeats):,}, such as {shown(next(iter(repeats)))}. "
            "Every row is kept; the repeats end in #2, #3 and so on."
        )
    return unique

"""Turn a Table into Questions. No row is dropped: it is used, or skipped with a reason, or the source is refused."""

import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.core.example import SENTENCE
from anchorlens.data import cells, checks, statements
from anchorlens.data.choices import (
    are_choices,
    labelled,
    with_choices,
    with_classes_as_letters,
    without_letters,
)
from anchorlens.data.columns import NAMES, Columns, FieldColumns, find_columns, missing_column
from anchorlens.data.edits import about_unread, with_edits
from anchorlens.data.harness import document_columns, read_samples
from anchorlens.data.layouts import Layout
from anchorlens.data.limits import Allowance, check_field
from anchorlens.data.own_columns import own_columns, unread_columns
from anchorlens.data.question import Question
from anchorlens.data.spans import UNMARKED, in_response, marked_spans
from anchorlens.data.table import Row, Table, plain, shown

Parsers = dict[str, Callable[[Any], Any]]

_PARSERS: Parsers = {
    "id": cells.label,
    "question": cells.text,
    "statement": cells.text,
    "answers": cells.answer_list,
    "aliases": cells.answer_list,
    "choices": labelled,
    "subject": cells.text,
    "property": cells.text,
    "relation": cells.label,
    "context": cells.passage,
    "fold_group": cells.label,
    "response": cells.exact_text,
    "correct": cells.verdict,
    "answer_span": cells.text,
    "wrong_spans": marked_spans,
    "sentence_spans": marked_spans,
    "response_ids": cells.whole_numbers,
    "token_ids": cells.whole_numbers,
    "prompt_length": cells.whole_number,
    "question_positions": cells.whole_numbers,
    "answer_positions": cells.whole_numbers,
}


def to_questions(
    table: Table, layouts: list[Layout], columns: Columns, *, need_answers: bool, long_answers: bool = False
) -> tuple[list[Question], dict[str, Row], list[str]]:
    """The questions, the user's own columns by id, and notes on how they were read.

    With `long_answers`, the responses will be split into sentences even if they have no `wrong_spans`.
    """
    # The first layout to give a field wins.
    paths = ChainMap(*(dict(layout.columns) for layout in layouts))
    otherwise = ChainMap(*(dict(layout.otherwise) for layout in layouts))
    repairs = ChainMap(*(layout.repair_of for layout in layouts))
    is_examples = any(layout.is_examples for layout in layouts)
    if not columns.get("response", True) and not is_examples:
        # A layout's labels and exact answers belong to its own responses.
        for field in {"correct", "answer_span"} & {*paths, *otherwise}:
            paths[field] = ""
    source_columns = table.columns  # before paths add theirs
    field_columns = find_columns(table, columns, paths, otherwise)
    notes: list[str] = []
    are_statements = "statement" in field_columns
    is_marked = "wrong_spans" in field_columns
    if are_statements:
        field_columns = statements.statement_columns(
            table, field_columns, columns, notes, need_labels=need_answers
        )
    long_answers |= is_examples and any(str(row.get("answer_by")) == SENTENCE for row in table.rows)
    # A summary has a passage and no question.
    may_lack_question = "context" in field_columns and (is_marked or long_answers)
    if "question" not in field_columns and not (are_statements or may_lack_question):
        raise missing_column("question", table, columns)
    is_harness = any(layout.is_harness for layout in layouts)
    if is_harness:
        read_samples(table, field_columns, columns, notes)
    if need_answers and not any(
        field.startswith(("answers", "aliases", "correct", "wrong_spans")) for field in field_columns
    ):
        raise missing_column("answers", table, columns)

    parsers = _choose_parsers(table, layouts, field_columns, notes)
    rows = _parse_rows(table, field_columns, columns, parsers, repairs)
    if are_statements:
        rows = list(map(statements.as_row, rows))
    if "subject" in field_columns and "subject" not in columns and not is_examples and _is_topic(rows):
        topic_column = field_columns.pop("subject")[0]
        notes.append(f"{shown(topic_column)} is not in the questions, so it is not read as their subject.")
        rows = [row | {"subject": None} for row in rows]
    choices = [row.pop("choices", {}) for row in rows]
    questions = [_question(row, index) for index, row in enumerate(rows)]

    if any(choices):
        choices_column = field_columns["choices"][0]
        gold_column = field_columns.get("answers", [""])[0]
        if not is_examples:
            choices = without_letters(questions, choices, notes)
            if class_names := table.class_names.get(gold_column):
                questions = with_classes_as_letters(questions, choices, class_names, notes)
        is_guess = "choices" not in paths and "choices" not in columns and not is_examples
        if is_guess and not are_choices(questions, choices, bare=plain(choices_column).startswith("ab")):
            without_choices = {**columns, "choices": None}
            is_named = choices_column in source_columns
            questions, by_id, notes = to_questions(
                table, layouts, without_choices, need_answers=need_answers, long_answers=long_answers
            )
            where = shown(choices_column) if is_named else "the options"
            notes.append(f"The gold answers are not among {where}, so no choices are read.")
            return questions, by_id, notes
        questions = with_choices(questions, choices, gold_column, notes, are_texts=is_examples)
    elif columns.get("choices"):
        raise DataError(
            f"no row has two or more choices in {shown(columns['choices'])}. Give a list of them."
        )
    else:
        field_columns.pop("choices", None)
    if are_statements:
        questions = [statements.with_defect(row, need_label=need_answers) for row in questions]
    else:
        questions = [
            replace(row, skipped=row.skipped or _defect(row, need_answers, is_marked, may_lack_question))
            for row in questions
        ]

    unread = unread_columns(source_columns, field_columns, [layout.lift for layout in layouts])
    user_columns = own_columns(table, unread, notes)
    if is_examples:
        questions = with_edits(questions, table.rows)
        notes += about_unread(unread)
    else:
        is_users_file = not layouts or (layouts[0].names_set and "response" in field_columns)
        if is_users_file:
            has_response = are_statements or "response" in field_columns
            notes += checks.about_renamed(field_columns)
            notes += checks.about_unread(unread, user_columns, has_response=has_response)
        elif is_harness:
            in_documents = document_columns(table, unread)
            notes += checks.about_unread(
                in_documents, user_columns, has_response=True, title="The documents' other fields"
            )
        if need_answers:
            notes += checks.doubts(questions, user_columns, columns)
        # A harness's other metrics do not judge the response that we read.
        if need_answers and not (is_harness or is_marked):
            notes += checks.about_labels(questions, user_columns, source_columns)
    # Users split their results by these two fields, so keep them under the file's own names as well.
    groupings = []
    for field in ("relation", "fold_group"):
        groupings += [name for name in field_columns.get(field, ()) if plain(name) != plain(field)]
    user_columns |= own_columns(table, [name for name in groupings if name in source_columns], notes)
    notes += checks.about_rows(questions, table.places)
    questions = _with_dataset_in_ids(questions, table, notes)
    questions = _with_unique_ids(questions, notes)
    by_id = {}
    for index, question in enumerate(questions):
        by_id[question.id] = {name: values[index] for name, values in user_columns.items()}
    return questions, by_id, list(dict.fromkeys(notes))


def _choose_parsers(
    table: Table, layouts: list[Layout], field_columns: FieldColumns, notes: list[str]
) -> Parsers:
    """How a number or a list of answers is written can only be told from its whole column."""
    parsers = dict(_PARSERS)
    if "popularity" in field_columns:
        parsers["popularity"] = number_parser(_column(table, field_columns["popularity"]), notes)
    if not any(layout.whole_answers or layout.names_set or layout.is_examples for layout in layouts):
        for field in ("answers", "aliases"):
            if field in field_columns:
                parsers[field] = _answers_parser(_column(table, field_columns[field]), notes)
    return parsers


def _is_topic(rows: list[Row]) -> bool:
    """MMLU's "subject" is a school subject. Read as ours, it would have every row skipped."""
    pairs = [(row["subject"], row.get("question") or "") for row in rows if row.get("subject")]
    named = [subject.casefold() in question.casefold() for subject, question in pairs]
    if any(row.get("choices") for row in rows):
        return 2 * sum(named) < len(named)
    return len(named) >= 10 and not any(named)


def _column(table: Table, spellings: list[str]) -> list[str]:
    """A column's text cells."""
    return [row[name].strip() for row in table.rows for name in spellings if isinstance(row.get(name), str)]


def number_parser(written: list[str], notes: list[str]) -> Callable[[Any], float | None]:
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
    if example := _first_match(r"\w;|^\[.*,", plain_cells):
        notes.append(f'{shown(example)} was read as one answer. Write several as ["one", "two"] or one|two.')
    if example := _first_match(r"\|", plain_cells):
        notes.append(f"Answers such as {shown(example)} were split at '|'.")
    if example := _first_match(r"\A\[-?\d[\d.]*\s*,.*\]\Z", written):
        notes.append(f'{shown(example)} was read as several answers. If it is one, write ["{example[:40]}"].')

    def parse(value: Any) -> list[str]:
        is_plain = isinstance(value, str) and not cells.is_written_list(value)
        return cells.answer_list(value.split("|") if is_plain else value)

    return parse


def _first_match(pattern: str, texts: list[str]) -> str | None:
    return next(filter(re.compile(pattern).search, texts), None)


def _parse_rows(
    table: Table, field_columns: FieldColumns, columns: Columns, parsers: Parsers, repairs: Mapping[str, Any]
) -> list[Row]:
    allowance = Allowance(table.file_size)
    allowance.spend(cells=len(table.rows) * len(field_columns))
    rows: list[Row] = []
    for row, place in zip(table.rows, table.places, strict=True):
        fields: Row = {}
        # The choices come first, since they decide how the answers are read. An error in spans names the id.
        for field in sorted(field_columns, key=lambda field: (field != "choices", field.endswith("_spans"))):
            column = next((name for name in field_columns[field] if name in row), None)
            if column is None:
                continue
            value = cells.native(row[column])
            try:
                size, n_cells = check_field(value)
                if isinstance(value, cells.UnusableCell):
                    raise value
                if field in repairs:
                    value = repairs[field](value)
                if field == "answers" and fields.get("choices"):  # a "|" in a choice does not split it
                    fields[field] = cells.answer_list(value)
                else:
                    fields[field] = parsers[field.split()[0]](value)
            except cells.UnusableCell as reason:
                fields["skipped"] = str(reason)
            except DataError as error:
                # A layout's path means nothing to the user.
                is_users = column in table.columns or field in columns
                where = f"column {shown(column)}" if is_users else f"the {field}"
                is_optional = field in NAMES and field not in {"question", "answers"}
                hint = f" To leave it unread, pass columns={{{field!r}: None}}." if is_optional else ""
                named = _with_id(place, fields) if field.endswith("_spans") else place
                raise DataError(f"{named}, {where}: {error}{hint}") from None
            allowance.spend(size=size, cells=n_cells)
        _settle_spans(fields, place)
        rows.append(fields)
    return rows


def _settle_spans(fields: Row, place: str) -> None:
    for field in ("wrong_spans", "sentence_spans"):
        spans = fields.pop(field, None)
        if spans is None or "skipped" in fields:
            continue
        try:
            fields[field] = in_response(spans, fields.get("response"))
        except cells.UnusableCell as reason:
            fields["skipped"] = str(reason)
        except DataError as error:
            raise DataError(f"{_with_id(place, fields)}, {field}: {error}") from None


def _with_id(place: str, fields: Row) -> str:
    return f"{place} (id {shown(fields['id'])})" if fields.get("id") else place


def _question(fields: Row, index: int) -> Question:
    gold_fields = [field for field in fields if field.startswith("answers")] + ["aliases"]
    answers = []
    for field in gold_fields:
        answers += fields.pop(field, ())
    fields["id"] = fields.get("id") or str(index)
    fields["question"] = fields.get("question") or ""
    if fields.get("response") == "" and (fields.get("token_ids") or fields.get("response_ids")):
        fields["response"] = None
    return Question(answers=tuple(dict.fromkeys(answers)), **fields)


def _defect(question: Question, need_answers: bool, is_marked: bool, may_lack_question: bool) -> str | None:
    if not question.question and not (may_lack_question and question.context):
        return "no question"
    if need_answers and is_marked and question.wrong_spans is None:
        return UNMARKED
    if need_answers and not is_marked and not question.answers and question.correct is None:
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

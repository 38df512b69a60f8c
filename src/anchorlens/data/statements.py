"""Tables of statements that are true or false. They have no question, and no gold answer."""

from dataclasses import replace

from anchorlens.core.errors import DataError
from anchorlens.core.example import STATEMENT
from anchorlens.data.columns import Columns, FieldColumns, find_columns
from anchorlens.data.paths import fields_of
from anchorlens.data.question import Question
from anchorlens.data.table import Row, Table, shown

_FIELDS = ("id", "statement", "correct", "subject", "relation", "popularity", "fold_group")


def statement_columns(
    table: Table, found: FieldColumns, columns: Columns, notes: list[str], *, need_labels: bool
) -> FieldColumns:
    """The fields that a statement can have. Beside one, unlike beside a response, "label" says that it is true."""
    if others := [field for field, column in columns.items() if column and field not in (*_FIELDS, "rows")]:
        raise DataError(f"a statement is read alone, so it takes no {others[0]}. Leave that mapping out.")
    field_columns = {field: found[field] for field in _FIELDS if field in found}
    if "correct" not in field_columns and "correct" not in columns and "label" in table.spellings:
        name = table.spellings["label"][0]
        field_columns["correct"] = find_columns(table, {**columns, "correct": name}, {}, {})["correct"]
        reversal = {"correct": f"opposite({name})"}
        notes.append(
            f"In {shown(name)}, 1 is read as true. If it marks a false statement, pass columns={reversal}."
        )
    if need_labels and "correct" not in field_columns:
        raise DataError(
            f"no label column was found among {fields_of(table)}. If one says whether each statement is true, "
            f"add columns={ {'correct': 'NAME'} } with its name."
        )
    return field_columns


def as_row(fields: Row) -> Row:
    """A statement is its own question and its own response."""
    statement = fields.pop("statement", None)
    return fields | {"question": statement, "response": statement, "answer_by": STATEMENT}


def with_defect(statement: Question, *, need_label: bool) -> Question:
    if not statement.question:
        return replace(statement, skipped=statement.skipped or "no statement")
    if need_label and statement.correct is None:
        return replace(statement, skipped=statement.skipped or "no label")
    return statement

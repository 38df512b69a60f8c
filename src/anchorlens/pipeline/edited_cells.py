"""Which cells of the corrections are new edits. The table may be older than the study's last corrections."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anchorlens.core.errors import DataError
from anchorlens.core.example import SENTENCE, SENTENCE_COLUMNS, STATEMENT, Example
from anchorlens.data import Question, cells
from anchorlens.data.edits import (
    COMPUTED,
    EDITABLE,
    GROUPINGS,
    LEFT_OUT,
    POSITIONS,
    TEXTS,
    check_offsets,
    checksum,
    checksums,
    edited_columns,
    skip_reason,
)
from anchorlens.data.layouts import recognise
from anchorlens.data.rows import to_questions
from anchorlens.data.table import Row, Table, plain
from anchorlens.pipeline.correction_log import History, values_of
from anchorlens.pipeline.corrections import CorrectionTable, GivenRow
from anchorlens.pipeline.same_cell import same_cell

_FOUND_AGAIN = {"correct", "answer", "subject", "property"}  # after an edit to what they follow from
_INSTEAD = {
    **dict.fromkeys(("fold", "group"), "To keep rows in one fold, give them the same fold_group. "),
    "probe_position": "To move it, edit answer or answer_positions. ",
    "blocked_positions": "To move them, edit subject, property or question_positions. ",
    "token_ids": "Edit the question or the response. ",
}


@dataclass(frozen=True)
class Correction:
    """One example's new edits."""

    row: GivenRow
    changed: set[str]  # the editable columns whose edits are applied
    repeated: set[str]  # those whose edits an earlier round has applied
    question: Question  # the row as it now reads
    left_out: str | None  # the user's reason
    groupings: Row
    user_cells: Row

    @property
    def was(self) -> Example:
        return self.row.was

    @property
    def columns(self) -> list[str]:
        """Those with a new edit."""
        return [*sorted(self.changed - self.repeated), *self.groupings, *self.user_cells]


def counted(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def find_corrections(table: CorrectionTable, history: History) -> tuple[list[Correction], list[str]]:
    """The rows that change something, and notes on what was not read."""
    comparison = _Comparison(history)
    comparison.check_computed(table.rows)
    corrections = []
    for row in table.rows:
        with _naming(row):
            if correction := comparison.correction(row):
                corrections.append(correction)
    notes = list(table.notes)
    if comparison.outdated:
        notes.append(
            "Cells that date from before an earlier correction, or from another study, were not read: "
            f"{counted(comparison.outdated)}. To set one, give only the row's id and that column."
        )
    if comparison.foreign:
        notes.append(f"Cells of columns that cannot be edited were not read: {counted(comparison.foreign)}.")
    return corrections, notes


@contextmanager
def _naming(row: GivenRow) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"The corrections, {row.place}: {error}") from None


class _Comparison:
    """Of a table with the study as it is now, and as it was after each earlier round."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.has_gaps = bool(history.unlogged())
        self.rounds = list(range(history.rounds + 1))  # after which the table may have been taken
        self.outdated: Counter[str] = Counter()
        self.foreign: Counter[str] = Counter()

    def check_computed(self, rows: list[GivenRow]) -> None:
        """Raise unless the columns that cannot be edited are all as they were after one and the same round."""
        misfits: dict[int, list[tuple[GivenRow, str]]] = {round_: [] for round_ in self.rounds}
        for row in rows:
            stored = values_of(row.was)
            # A row of `label`, or of another study, has computed values of its own.
            is_foreign = row.is_whole and not self._fitting_rounds(row, "checksums", stored["checksums"])
            for name in COMPUTED if is_foreign else (*COMPUTED, "checksums"):
                if name not in row.cells:
                    continue
                fitting = self._fitting_rounds(row, name, stored[name])
                if not is_foreign:
                    for round_ in misfits.keys() - fitting:
                        misfits[round_].append((row, name))
                elif not fitting:
                    self.foreign[name] += 1
        self.rounds = [round_ for round_ in self.rounds if not misfits[round_]]
        if not self.rounds:
            row, name = min(misfits.values(), key=len)[0]
            with _naming(row):
                raise DataError(
                    f"{name} follows from the other columns, and cannot be edited. {_INSTEAD.get(name, '')}"
                    "If you did not change it, the table is another study's: drop that column, or take "
                    "examples anew."
                )

    def _fitting_rounds(self, row: GivenRow, name: str, now: object) -> set[int]:
        cell = row.cells[name]
        values = {round_: self.history.value_after(round_, row.key, name, now) for round_ in self.rounds}
        return {round_ for round_, value in values.items() if same_cell(cell, value, may_be_rounded=True)}

    def correction(self, row: GivenRow) -> Correction | None:
        """None if the row changes nothing."""
        changed, repeated = self._edits(row)
        grouping_cells = {name: row.cells[name] for name in GROUPINGS if name in row.cells}
        groupings = self._new_cells(row, grouping_cells, vars(row.was))
        for name in groupings.keys() - {"popularity"}:
            groupings[name] = cells.label(groupings[name])
        user_cells = self._new_cells(row, row.user_cells, row.users_were)
        if not (changed or groupings or user_cells):
            return None
        _check_may_change(row.was, {*changed, *user_cells})
        # New text would undo the table's earlier edits. A replaced response stays by itself.
        if changed & TEXTS:
            changed |= {name for name in repeated if name != "response" or not cells.text(row.cells[name])}
        question, left_out = _question(row, changed)
        return Correction(row, changed, repeated, question, left_out, groupings, user_cells)

    def _edits(self, row: GivenRow) -> tuple[set[str], set[str]]:
        """The editable columns with a new edit, and those with one that the study has already."""
        touched = edited_columns(row.cells)
        check_offsets({plain(name): cell for name, cell in row.cells.items()}, touched)
        last_edits = self.history.last_edits(row.key)
        changed = set()
        repeated = set()
        for name in EDITABLE:
            if name not in row.cells:
                continue
            is_repeated = name in last_edits and _holds(row, name, last_edits[name].given)
            if is_repeated or _is_current(row, name):
                is_users = name in touched if row.is_whole else is_repeated
                if is_users:
                    repeated.add(name)
            elif name not in touched and self._is_outdated(row, name, touched):
                self.outdated[name] += 1
            else:
                changed.add(name)
        return changed, repeated

    def _is_outdated(self, row: GivenRow, name: str, touched: set[str]) -> bool:
        """Whether a cell that differs from the study's, with no checksum to show an edit, was merely left behind."""
        changes = self.history.of(row.key, name)
        if not row.is_whole:
            # So it is if the same cell came with the edit that outdated it, whose column is still there.
            has_cause = bool(self.history.last_edits(row.key).keys() & row.cells.keys())
            return (
                has_cause
                and bool(changes)
                and not changes[-1].edited
                and _holds(row, name, changes[-1].given)
            )
        held = [index for index, change in enumerate(changes) if _holds(row, name, change.before)]
        if held:
            if any(change.edited for change in changes[held[-1] :]):
                raise _undoing(name)
            return True
        cell = row.cells[name]
        is_our_reason = name == "skipped" and not str(cell).startswith(LEFT_OUT)
        follows_edit = name in _FOUND_AGAIN and touched - {"correct", "skipped"}
        if name in POSITIONS or is_our_reason or follows_edit or cell in (None, ""):
            return True
        if self.has_gaps:
            raise _undoing(name)
        return False  # the table is from `label` or another study, and its value is wanted

    def _new_cells(self, row: GivenRow, given: Row, stored: Row) -> Row:
        """For the columns that have no checksum."""
        new = {name: cell for name, cell in given.items() if not same_cell(cell, stored.get(name))}
        for name, cell in new.items() if row.is_whole else ():
            for round_ in self.rounds:
                if same_cell(cell, self.history.value_after(round_, row.key, name, stored.get(name))):
                    raise _undoing(name)
        return new


def _check_may_change(example: Example, columns: set[str]) -> None:
    """The sentences of a response share its text, and a statement is its question and its response at once."""
    fixed = {*TEXTS, "answer", "answers", "answer_positions"}
    if example.answer_by == SENTENCE and (edited := columns & {*fixed, *SENTENCE_COLUMNS}):
        raise DataError(
            f"{min(edited)} cannot be edited for one sentence. Change the row that has the wrong_spans, and run into a "
            "new folder with reuse."
        )
    if example.answer_by == STATEMENT and (edited := columns & fixed):
        raise DataError(
            f"{min(edited)} cannot be edited for a statement. Change your file, and run into a new folder with reuse."
        )


def _undoing(name: str) -> DataError:
    return DataError(
        f"it has the {name} from before an earlier correction, which may be an undoing or just an older table. "
        "To undo the correction, give only the row's id and that column, or relabel the study from before it. "
        "To keep it, take examples anew."
    )


def _holds(row: GivenRow, name: str, logged: str | None) -> bool:
    return logged is not None and checksum(name, row.cells[name]) == checksum(name, json.loads(logged))


def _is_current(row: GivenRow, name: str) -> bool:
    cell = row.cells[name]
    value = getattr(row.was, name)
    if checksum(name, cell) == checksum(name, value):
        return True
    if row.is_whole:
        # `label` finds the subject also where a run has no answer, and so looks for none.
        return (
            name in ("subject", "property")
            and "subject_spans" in row.cells
            and bool(row.was.skipped)
            and not value
        )
    if not isinstance(cell, str) or not value:
        return False
    # The report joins the gold answers, and shortens long texts.
    text = " | ".join(value) if name == "answers" else str(value)
    start = cell.strip().removesuffix("…")
    if start == cell.strip():
        return start == text.strip()
    if len(text) > len(cell) and not text.strip().startswith(start):
        raise DataError(f"its {name} ends in '…', so it was shortened. Give the whole of the new text.")
    return len(text) > len(cell)


def _question(row: GivenRow, changed: set[str]) -> tuple[Question, str | None]:
    """The row as `run` would read it with these edits, and the user's reason for leaving it out."""
    was = row.was
    reason = skip_reason(row.cells["skipped"]) if "skipped" in changed else was.skipped
    is_left_out = reason and ("skipped" in changed or reason.startswith(LEFT_OUT))
    left_out = LEFT_OUT + reason.removeprefix(LEFT_OUT) if reason and is_left_out else None
    if not changed:
        return Question(id=was.id, question=was.question, skipped=was.skipped), left_out
    stored = values_of(was)
    merged = stored | {name: row.cells[name] for name in changed}
    merged["checksums"] = checksums(stored, edited=changed)
    if left_out and changed != {"skipped"}:  # its other edits count for when it is let in again
        merged["skipped"] = None
    try:
        [question], *_ = to_questions(
            *recognise(Table([merged], ["its new values"]), {}), {}, need_answers=False
        )
    except DataError as error:  # relabel takes no columns=
        raise DataError(str(error).partition(" To leave ")[0]) from None
    if question.skipped and not left_out:
        raise DataError(f"it cannot be used: {question.skipped}.")
    return question, left_out

"""Read a run's own examples table as input, after the user may have edited it.

Its columns follow from each other: the tokens from the question, the label from the response. An edited column
wins, and what followed from its old value is cleared, to be computed again.
"""

import json
import re
import unicodedata
import zlib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.core.example import OUR_COLUMNS
from anchorlens.data import cells
from anchorlens.data.choices import labelled
from anchorlens.data.question import Question
from anchorlens.data.table import Row, plain, shown

NO_ANSWER = "no answer"
LEFT_OUT = "left out: "  # opens a reason for skipping that is the user's own


def _numbers(value: Any) -> list[int]:
    return sorted(cells.whole_numbers(value) or ())


def skip_reason(value: Any) -> str | None:
    """In a column of true and false, false is no reason."""
    return None if cells.as_verdict(value) is False else cells.text(value)


# The columns that can be edited, and their values as they survive a trip through a file. Append only.
EDITABLE: dict[str, Callable[[Any], Any]] = {
    "question": cells.text,
    "context": cells.passage,
    "answers": cells.answer_list,
    "response": cells.text,
    "correct": cells.verdict,
    "answer": cells.text,
    "subject": cells.text,
    "property": cells.text,
    "skipped": skip_reason,
    "question_positions": _numbers,
    "subject_positions": _numbers,
    "property_positions": _numbers,
    "answer_positions": _numbers,
    "choices": lambda value: list(labelled(value).values()),
}
TEXTS = {"question", "choices", "context", "response"}  # what the model reads
POSITIONS = {"question_positions", "subject_positions", "property_positions", "answer_positions"}
# These can be edited too. No other column of their row follows from them, so they need no checksum.
GROUPINGS = ("relation", "popularity", "fold_group")
KEYS = ("dataset", "id", "checksums")
COMPUTED = tuple(name for name in OUR_COLUMNS if name not in {*EDITABLE, *GROUPINGS, *KEYS})
OFFSETS = ("answer_start", "answer_end", "subject_spans", "property_spans")  # those of `label`
MISSING_TO_PANDAS = ("None", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null")
_CHECKSUMS = re.compile(r"(x[0-9a-f]{8})+")


def checksums(row: Mapping[str, Any], edited: Collection[str] = ()) -> str:
    """One for each editable column, so that a row shows which of them were changed. No value fits an `edited` one.

    The "x" before each keeps a spreadsheet from reading the cell as a number.
    """
    return "".join(
        "x00000000" if name in edited else f"x{checksum(name, row.get(name))}" for name in EDITABLE
    )


def edited_columns(row: Row) -> set[str]:
    """The columns that no longer fit the row's checksums. A column that was dropped is no edit."""
    row = {plain(column): cell for column, cell in row.items()}
    if not has_checksums(row):
        return set()
    written = str(row["checksums"]).strip()
    if not _CHECKSUMS.fullmatch(written):
        raise DataError("checksums shows which cells you have changed, and cannot be edited. Put it back.")
    edited = set()
    for name, stored in zip(EDITABLE, written.split("x")[1:], strict=False):
        if plain(name) in row and stored != checksum(name, row[plain(name)]):
            edited.add(name)
            if cells.native(row[plain(name)]) is None:
                _check_not_lost(name, stored)
    return edited


def _check_not_lost(name: str, stored: str) -> None:
    for word in MISSING_TO_PANDAS:
        if stored == checksum(name, word):
            raise DataError(
                f"its {name} was {word!r}, which pandas reads as a missing value. Give the file's path instead, or "
                "read it with keep_default_na=False. To clear the cell, put '' in it."
            )


def has_checksums(row: Row) -> bool:
    return cells.has_value(cells.native(row.get("checksums")))


def checksum(name: str, cell: Any) -> str:
    with suppress(DataError):
        cell = EDITABLE[name](cells.unguarded(cells.native(cell)))
    written = json.dumps(cell, ensure_ascii=False, default=str).replace(r"\r\n", r"\n")
    encoded = unicodedata.normalize("NFC", written).encode(errors="replace")
    return f"{zlib.crc32(encoded):08x}"


def with_edits(questions: list[Question], rows: list[Row]) -> list[Question]:
    """The questions, less whatever their edits have made out of date."""
    rows = [{plain(column): cell for column, cell in row.items()} for row in rows]
    edited = []
    for question, row, fits in zip(questions, rows, _answers_fit(questions, rows), strict=True):
        if not question.skipped:
            try:
                changed = edited_columns(row)
                check_offsets(row, changed)
                _check_positions(row, changed)
            except DataError as error:
                raise DataError(f"id {shown(question.id)}: {error}") from None
            question = _with_typed_answers(question, row, changed)
            question = _with_words(question, row, changed, positions_fit=fits or has_checksums(row))
            question = _without_stale(question, row, changed)
        edited.append(question)
    return edited


def about_unread(columns: list[str]) -> list[str]:
    """Notes on the columns of an examples table that a run does not read. It cannot tell if they were edited."""
    carried = {"labelby", "answerby", *map(plain, (*EDITABLE, *KEYS))}
    ours = set(map(plain, (*COMPUTED, *OFFSETS)))
    computed = [name for name in columns if plain(name) in ours - carried]
    others = [name for name in columns if plain(name) not in ours | carried]
    notes = []
    if computed:
        notes.append(
            f"These columns are computed anew, so an edit to one has no effect: {', '.join(computed)}."
        )
    if others:
        notes.append(f"Columns not read: {shown(others)}. They stay in the examples.")
    return notes


def check_offsets(row: Row, changed: set[str]) -> None:
    """Raise if the offsets in a table from `label` no longer spell their words. The row has plain names."""
    for words, text, columns in (
        ("answer", "response", ("answer_start", "answer_end")),
        ("subject", "question", ("subject_spans",)),
        ("property", "question", ("property_spans",)),
    ):
        has_columns = {words, text, *map(plain, columns)} <= row.keys()
        if not has_checksums(row) or not has_columns or changed & {words, text}:
            continue
        written = " ".join(str(cells.native(row[plain(column)])) for column in columns)
        offsets = [int(number) for number in re.findall(r"(?<![\w.])\d{1,9}", written)]
        if offsets and not _spells(cells.native(row[text]), offsets, cells.native(row[words])):
            raise DataError(f"{' and '.join(columns)} cannot be edited. Edit the words in {words} instead.")


def _spells(text: Any, offsets: list[int], words: Any) -> bool:
    if not isinstance(text, str) or not isinstance(words, str):  # a spreadsheet has made a number of it
        return True
    text = cells.unguarded(text)
    spans = list(zip(offsets[::2], offsets[1::2], strict=False))
    if not unicodedata.is_normalized("NFC", text):  # its file may have spelt the accents anew
        return True
    # A file may have lost the spaces that opened the text, and a character of each line end.
    for lost in range(min(offsets[0], 8 + text.count("\n")) + 1):
        parts = [text[start - lost : end - lost] for start, end in spans]
        if " ".join(parts) == cells.unguarded(words):
            return True
    return False


def _check_positions(row: Row, changed: set[str]) -> None:
    """Raise if edited positions would be lost to another edit."""
    moved = {name for name in changed & POSITIONS if _positions(row, plain(name))}
    if moved and changed & TEXTS:
        raise DataError(
            f"{min(moved)} and {min(changed & TEXTS)} are both edited, but new text has new tokens. "
            "Edit the text first, and then the positions in the new study's examples."
        )
    keyword_positions = _positions(row, "subjectpositions") | _positions(row, "propertypositions")
    keywords_moved = moved & {"subject_positions", "property_positions"}
    if (
        keywords_moved
        and "question_positions" in moved
        and keyword_positions != _positions(row, "questionpositions")
    ):
        raise DataError(f"question_positions and {min(keywords_moved)} are both edited, and disagree.")


def _with_typed_answers(question: Question, row: Row, changed: set[str]) -> Question:
    """We write gold answers as a list. Typed ones are split at "|", as in a file of questions."""
    typed = row.get("answers")
    if (
        "answers" in changed
        and isinstance(typed, str)
        and not (question.choices or cells.is_written_list(typed))
    ):
        return replace(question, answers=tuple(dict.fromkeys(cells.answer_list(typed.split("|")))))
    return question


def _answers_fit(questions: list[Question], rows: list[Row]) -> list[bool]:
    """For a table with no checksums: whether each answer's positions still fit the token that was probed."""
    probed = [_positions(row, "probeposition") for row in rows]
    fits_last = []
    fits_before = []
    for question, probe_position in zip(questions, probed, strict=True):
        positions = question.answer_positions
        fits_last.append(not positions or {max(positions)} == probe_position)
        fits_before.append(not positions or {min(positions) - 1} == probe_position)
    # The run probed the answer's last token, the one before the answer, or one that has no tie to the answer.
    fits = max(fits_last, fits_before, key=sum)
    return fits if 2 * sum(fits) >= len(fits) else [True] * len(fits)


def _with_words(question: Question, row: Row, changed: set[str], *, positions_fit: bool) -> Question:
    """Mark the spans whose token positions are to follow from their words: all but those that the user has set."""
    added_span = cells.text(row.get("answerspan")) if question.answer_span else None
    answer_words = question.answer_span or cells.text(row.get("answer"))
    keyword_positions = _positions(row, "subjectpositions") | _positions(row, "propertypositions")
    keywords_moved = bool(changed & {"subject_positions", "property_positions"})
    if keywords_moved and "question_positions" not in changed:
        question = replace(question, question_positions=tuple(sorted(keyword_positions)) or None)
    is_keywords = keyword_positions and keyword_positions == set(question.question_positions or ())
    words_win = []
    has_new_words = changed & {"subject", "property"} and (question.subject or question.property)
    replaces_positions = has_new_words and question.question_positions
    is_from_label = "subjectspans" in row and question.subject
    positions_moved = keywords_moved or ("question_positions" in changed and not is_keywords)
    if (is_keywords or replaces_positions or is_from_label) and not positions_moved:
        words_win.append("question")
    if answer_words and (added_span or (positions_fit and "answer_positions" not in changed)):
        words_win.append("answer")
    return replace(
        question,
        answer_span=answer_words,
        words_win=tuple(words_win),
        label_by=None if "correct" in changed else cells.text(row.get("labelby")),
        answer_by=None if added_span or "answer" in changed else cells.text(row.get("answerby")),
    )


def _without_stale(question: Question, row: Row, changed: set[str]) -> Question:
    """Clear the fields that followed from the old values of the `changed` columns."""
    reason = skip_reason(row.get("skipped"))
    # With no checksums: we never skip a row that has come as far as its blocked tokens.
    is_users_reason = "skipped" in changed or _positions(row, "blockedpositions")
    if reason and (is_users_reason or reason.startswith(LEFT_OUT)):
        return replace(question, skipped=LEFT_OUT + reason.removeprefix(LEFT_OUT))

    stale: set[str] = set()
    words_win = set(question.words_win)
    if changed & TEXTS:
        if question.token_ids and "response" not in changed:
            question = replace(question, response_ids=question.token_ids[question.prompt_length :] or None)
        stale |= {"token_ids", "prompt_length", "question_positions", "answer_positions"}
    if "question" in changed:
        unedited = {"subject", "property"} - changed
        keywords = [word for name in unedited for word in (getattr(question, name) or "").split()]
        if not all(word in question.question for word in keywords):
            stale |= unedited
            words_win.discard("question")

    answer_outdated = "response" in changed and "answer" not in changed
    answer_erased = "answer" in changed and not question.answer_span
    if answer_outdated or answer_erased:
        stale |= {"answer_span", "answer_positions"}
    if "response" in changed and not question.response:  # the model answers anew
        stale.add("response")
        if "correct" not in changed:
            stale.add("correct")
    elif "checksums" in row and question.response == "" and reason != NO_ANSWER:  # it never had one
        stale.add("response")

    graded_edits = changed & {"question", "choices", "answers", "response", "answer"}
    regrade = graded_edits or cells.text(row.get("answerspan"))
    label_was_given = question.label_by == "given" or not has_checksums(row)
    label_is_users = "correct" in changed or (label_was_given and "response" not in changed)
    if regrade and not label_is_users and (question.answers or question.label_by == "grader"):
        stale.add("correct")
    cleared: dict[str, Any] = dict.fromkeys(stale)
    return replace(question, words_win=tuple(sorted(words_win, reverse=True)), **cleared)


def _positions(row: Row, column: str) -> set[int]:
    with suppress(DataError):
        return set(_numbers(cells.native(row.get(column))))
    return set()

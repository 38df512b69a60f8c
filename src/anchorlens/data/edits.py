"""Read a run's own examples table as input, after the user may have edited it.

Its columns follow from each other: the tokens from the question, the label from the response. An edited column
wins, and what followed from its old value is cleared, to be computed again.
"""

import json
import unicodedata
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.choices import labelled
from anchorlens.data.question import Question
from anchorlens.data.table import Row, plain

NO_ANSWER = "no answer"
LEFT_OUT = "left out: "  # opens a reason for skipping that is the user's own


def _numbers(value: Any) -> list[int]:
    return sorted(cells.whole_numbers(value) or ())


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
    "skipped": cells.text,
    "question_positions": _numbers,
    "subject_positions": _numbers,
    "property_positions": _numbers,
    "answer_positions": _numbers,
    "choices": lambda value: list(labelled(value).values()),
}


def checksums(row: Mapping[str, Any]) -> str:
    """One for each editable column, so that a row shows which of them were changed.

    The "x" before each keeps a spreadsheet from reading the cell as a number.
    """
    return "".join(f"x{_checksum(name, row.get(name))}" for name in EDITABLE)


def edited_columns(row: Row) -> set[str]:
    """The columns that no longer fit the row's checksums. A column that was dropped is no edit."""
    row = {plain(column): cell for column, cell in row.items()}
    stored = zip(EDITABLE, str(row.get("checksums")).split("x")[1:], strict=False)
    edited = set()
    for name, checksum in stored:
        if plain(name) in row and checksum != _checksum(name, row[plain(name)]):
            edited.add(name)
    return edited


def _checksum(name: str, cell: Any) -> str:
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
            changed = edited_columns(row)
            question = _with_words(question, row, changed, positions_fit=fits or "checksums" in row)
            question = _without_stale(question, row, changed)
        edited.append(question)
    return edited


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
    if (is_keywords and not keywords_moved) or ("subjectspans" in row and question.subject):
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
    reason = cells.text(row.get("skipped"))
    if reason and ("skipped" in changed or reason.startswith(LEFT_OUT)):
        return replace(question, skipped=LEFT_OUT + reason.removeprefix(LEFT_OUT))

    stale: set[str] = set()
    words_win = set(question.words_win)
    if changed & {"question", "choices", "context", "response"}:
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
    label_was_given = question.label_by == "given" or "checksums" not in row
    label_is_users = "correct" in changed or (label_was_given and "response" not in changed)
    if regrade and not label_is_users and (question.answers or question.label_by == "grader"):
        stale.add("correct")
    cleared: dict[str, Any] = dict.fromkeys(stale)
    return replace(question, words_win=tuple(sorted(words_win, reverse=True)), **cleared)


def _positions(row: Row, column: str) -> set[int]:
    with suppress(DataError):
        return set(_numbers(cells.native(row.get(column))))
    return set()

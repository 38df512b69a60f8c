"""A run's own examples as input. Their columns follow from each other, and whichever the user has edited must win."""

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
    """One for each editable column, so that a row shows which of them were changed. No spreadsheet reads a number."""
    return "".join(f"x{_checksum(name, row.get(name))}" for name in EDITABLE)


def edited_columns(row: Row) -> set[str]:
    """The columns that no longer fit the row's checksums. A column that was dropped is no edit."""
    row = {plain(column): cell for column, cell in row.items()}
    stored = zip(EDITABLE, str(row.get("checksums")).split("x")[1:], strict=False)
    return {name for name, was in stored if plain(name) in row and was != _checksum(name, row[plain(name)])}


def _checksum(name: str, cell: Any) -> str:
    with suppress(DataError):
        cell = EDITABLE[name](cells.unguarded(cells.native(cell)))
    written = json.dumps(cell, ensure_ascii=False, default=str).replace(r"\r\n", r"\n")
    return f"{zlib.crc32(unicodedata.normalize('NFC', written).encode(errors='replace')):08x}"


def with_edits(questions: list[Question], rows: list[Row]) -> list[Question]:
    """The questions, less whatever their edits have made out of date."""
    rows = [{plain(column): cell for column, cell in row.items()} for row in rows]
    edited = []
    for question, row, fits in zip(questions, rows, _answers_fit(questions, rows), strict=True):
        if not question.skipped:
            changed = edited_columns(row)
            question = _with_words(question, row, changed, fits if "checksums" not in row else True)
            question = _without_stale(question, row, changed)
        edited.append(question)
    return edited


def _answers_fit(questions: list[Question], rows: list[Row]) -> list[bool]:
    """For a table with no checksums: whether each answer's positions still fit the token that was probed."""
    probed = [_positions(row, "probeposition") for row in rows]
    answers = [sorted(question.answer_positions or ()) for question in questions]
    # The run probed the answer's last token, the one before the answer, or one that has no tie to the answer.
    ties = [
        [not own or {own[end] + step} == at for own, at in zip(answers, probed, strict=True)]
        for end, step in ((-1, 0), (0, -1))
    ]
    tie = max(ties, key=sum)
    return tie if 2 * sum(tie) >= len(tie) else [True] * len(tie)


def _with_words(question: Question, row: Row, changed: set[str], fits: bool) -> Question:
    """The words win, unless the user has set the positions."""
    added = cells.text(row.get("answerspan")) if question.answer_span else None
    words = question.answer_span or cells.text(row.get("answer"))
    parts = _positions(row, "subjectpositions") | _positions(row, "propertypositions")
    moved = bool(changed & {"subject_positions", "property_positions"})
    if moved and "question_positions" not in changed:
        question = replace(question, question_positions=tuple(sorted(parts)) or None)
    from_parts = parts and parts == set(question.question_positions or ()) and not moved
    follows = {
        "question": from_parts or ("subjectspans" in row and question.subject),
        "answer": words and (added or (fits and "answer_positions" not in changed)),
    }
    return replace(
        question,
        answer_span=words,
        words_win=tuple(filter(follows.get, follows)),
        label_by=None if "correct" in changed else cells.text(row.get("labelby")),
        answer_by=None if added or "answer" in changed else cells.text(row.get("answerby")),
    )


def _without_stale(question: Question, row: Row, changed: set[str]) -> Question:
    stale: set[str] = set()
    words_win, reason = set(question.words_win), cells.text(row.get("skipped"))
    if reason and ("skipped" in changed or reason.startswith(LEFT_OUT)):
        return replace(question, skipped=LEFT_OUT + reason.removeprefix(LEFT_OUT))
    if changed & {"question", "choices", "context", "response"}:
        if question.token_ids and "response" not in changed:
            question = replace(question, response_ids=question.token_ids[question.prompt_length :] or None)
        stale |= {"token_ids", "prompt_length", "question_positions", "answer_positions"}
    if "question" in changed:
        kept = {"subject", "property"} - changed
        if not all(
            word in question.question for name in kept for word in (getattr(question, name) or "").split()
        ):
            stale, words_win = stale | kept, words_win - {"question"}
    if ("response" in changed and "answer" not in changed) or (
        "answer" in changed and not question.answer_span
    ):
        stale |= {"answer_span", "answer_positions"}
    if "response" in changed and not question.response:  # the model answers anew
        stale |= {"response", *({"correct"} - changed)}
    elif "checksums" in row and question.response == "" and reason != NO_ANSWER:  # it never had one
        stale.add("response")
    regrade = changed & {"question", "choices", "answers", "response", "answer"} or cells.text(
        row.get("answerspan")
    )
    given = question.label_by == "given" or ("checksums" not in row)
    is_users = "correct" in changed or (given and "response" not in changed)
    if regrade and not is_users and (question.answers or question.label_by == "grader"):
        stale.add("correct")
    cleared: dict[str, Any] = dict.fromkeys(stale)
    return replace(question, words_win=tuple(sorted(words_win, reverse=True)), **cleared)


def _positions(row: Row, column: str) -> set[int]:
    with suppress(DataError):
        return set(_numbers(cells.native(row.get(column))))
    return set()

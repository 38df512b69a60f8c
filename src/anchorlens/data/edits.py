"""A run's own examples as input. They hold words and positions, and whichever the user has edited must win."""

from contextlib import suppress
from dataclasses import replace

from anchorlens.data import cells
from anchorlens.data.columns import plain
from anchorlens.data.question import Question
from anchorlens.data.table import Row
from anchorlens.errors import DataError


def with_edits(questions: list[Question], rows: list[Row]) -> list[Question]:
    """The words win, unless the positions no longer fit the run's other columns and so were set by the user."""
    rows = [{plain(column): cell for column, cell in row.items()} for row in rows]
    probed = [_numbers(row, "probeposition") for row in rows]
    answers = [sorted(question.answer_positions or ()) for question in questions]
    # The run probed the answer's last token, the one before the answer, or one that has no tie to the answer.
    ties = [
        [not own or {own[end] + step} == at for own, at in zip(answers, probed, strict=True)]
        for end, step in ((-1, 0), (0, -1))
    ]
    tie = max(ties, key=sum)
    untied, edited = 2 * sum(tie) < len(tie), []
    for question, row, fits in zip(questions, rows, tie, strict=True):
        if question.skipped:
            edited.append(question)
            continue
        added = cells.text(row.get("answerspan")) if question.answer_span else None
        words = question.answer_span or cells.text(row.get("answer"))
        parts = _numbers(row, "subjectpositions") | _numbers(row, "propertypositions")
        follows = {
            "question": parts and parts == set(question.question_positions or ()),
            "answer": words and (fits or untied or added),
        }
        edited.append(replace(question, answer_span=words, words_win=tuple(filter(follows.get, follows))))
    return edited


def _numbers(row: Row, column: str) -> set[int]:
    with suppress(DataError):
        return set(cells.whole_numbers(cells.native(row.get(column))) or ())
    return set()

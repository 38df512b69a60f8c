"""Labels and spans for a table of questions and responses, with no model under study."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from anchorlens.core.errors import AnchorlensError, Skip
from anchorlens.core.progress import Progress
from anchorlens.core.settings import Settings
from anchorlens.data import Question, load_sets
from anchorlens.data.edits import checksums
from anchorlens.pipeline.judging import Grader, Judge, Judgement, Said
from anchorlens.pipeline.own_columns import with_own_columns
from anchorlens.pipeline.question_spans import Extractor, QuestionSpans
from anchorlens.pipeline.reader import AnswerReader, about_reader
from anchorlens.pipeline.unused_options import with_unused_options
from anchorlens.report.caveats import about_disagreements, about_grades

_COLUMNS = {
    **dict.fromkeys(("dataset", "id", "question"), "string"),
    "answers": "object",
    "response": "string",
    "correct": "boolean",
    "answer": "string",
    **dict.fromkeys(("answer_start", "answer_end"), "Int64"),
    **dict.fromkeys(("subject", "property"), "string"),
    **dict.fromkeys(("subject_spans", "property_spans"), "object"),
    **dict.fromkeys(("label_by", "answer_by"), "string"),
    "span_disagrees": "boolean",
    **dict.fromkeys(("skipped", "relation", "context", "fold_group"), "string"),
    "popularity": "float",
    "choices": "object",
    "checksums": "string",
}


def label(
    data: Any,
    *,
    reader: str = "auto",
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    grader: Grader | None = None,
    extractor: Extractor | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Grade responses and find their spans as `run` would, with no model under study.

    Args:
        data: Questions in any form that `run` takes. A row with no `response` gets only its subject and property,
            and one with no gold answer gets no label.
        reader: "auto", "rules", or a reading model's name or folder. See [`Settings`][anchorlens.Settings].
        columns: Maps our field names to your columns, or to paths into nested rows. None leaves a field unread.
        encoding: That of a text file, such as "cp1252". By default it is detected.
        grader: Your own grader, as for `run`.
        extractor: Your own extractor, as for `run`.
        progress: Show progress and warnings.

    Returns:
        One row per input row, in order, with `id`, `correct`, `answer`, `answer_start`, `answer_end`,
            `subject_spans` and `property_spans`. Spans are `[start, end)` in the characters of its `response` and
            `question`. `run` takes the table, edited or not. Its `attrs` hold the `reader` and the `warnings`.
    """
    if data is None:
        raise AnchorlensError("label needs questions: a file, a DataFrame or a list of dicts.")
    settings = Settings(reader=reader)
    display = Progress(progress)
    sets = load_sets(data, columns=columns, encoding=encoding, need_answers=False)
    sets = with_unused_options(sets, settings, grader, extractor)
    questions = [question for question_set in sets.values() for question in question_set.questions]
    answer_reader = AnswerReader(settings, display)
    answer_reader.settle(question for question in questions if question.response)
    judge = Judge(answer_reader, grader)
    spans = QuestionSpans(settings, extractor)
    rows = []
    for name, question_set in sets.items():
        with display.bar(f"{name}: labels", len(question_set.questions), "row", delay=1) as bar:
            for question in question_set.questions:
                rows.append(_row(name, question, judge, spans))
                bar.update()
    # Through objects, or pandas would turn whole numbers with gaps into floats.
    table = pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
    table = with_own_columns(table, sets, _COLUMNS)
    warnings = about_reader(answer_reader.choice)
    for name, set_rows in table.groupby("dataset", sort=False):
        warnings += [f"{name}: {note}" for note in sets[name].notes]
        for reason, count in set_rows.value_counts("skipped").items():
            warnings.append(f"{name}: {reason}: {count:,} of {len(set_rows):,} rows.")
        warnings.extend(about_disagreements(name, set_rows))
        warnings.extend(about_grades(name, set_rows))
    for warning in warnings:
        display.say(f"Note: {warning}")
    table.attrs = {"reader": answer_reader.choice, "warnings": warnings}
    return table


def _row(dataset: str, question: Question, judge: Judge, spans: QuestionSpans) -> dict[str, Any]:
    row = vars(question) | {
        "dataset": dataset,
        "answers": list(question.answers),
        "choices": list(question.choices or ()),
        "subject_spans": [],
        "property_spans": [],
    }
    if not question.skipped:
        if question.response is not None:
            [judgement] = judge.judge([Said(question, question.response)])
            row |= _answer_columns(question.response, judgement)
        try:
            keywords = spans.keywords(question)
            row |= keywords.words(question.question)
            row["subject_spans"] = [list(span) for span in keywords.subject]
            row["property_spans"] = [list(span) for span in keywords.property]
        except Skip as reason:
            row["skipped"] = row["skipped"] or str(reason)
    return row | {"checksums": checksums(row)}


def _answer_columns(response: str, judgement: Judgement) -> dict[str, Any]:
    if judgement.span is None:
        return judgement.columns | {"skipped": judgement.missing}
    start, end = judgement.span
    return judgement.columns | {"answer": response[start:end], "answer_start": start, "answer_end": end}

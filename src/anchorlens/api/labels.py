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
    settings, shown = Settings(reader=reader), Progress(progress)
    sets = load_sets(data, columns=columns, encoding=encoding, need_answers=False)
    answer_reader = AnswerReader(settings, shown)
    answer_reader.settle(row for asked in sets.values() for row in asked.questions if row.response)
    judge, spans = Judge(answer_reader, grader), QuestionSpans(settings, extractor)
    rows = []
    for name, asked in sets.items():
        with shown.bar(f"{name}: labels", len(asked.questions), "row", delay=1) as bar:
            for question in asked.questions:
                rows.append(_row(name, question, judge, spans))
                bar.update()
    # Through objects, or pandas would turn whole numbers with gaps into floats.
    table = pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
    table = with_own_columns(table, sets, _COLUMNS)
    warnings = about_reader(answer_reader.choice)
    for name, own in table.groupby("dataset", sort=False):
        warnings += [f"{name}: {note}" for note in sets[name].notes]
        warnings += [
            f"{name}: {reason}: {n:,} of {len(own):,} rows."
            for reason, n in own.value_counts("skipped").items()
        ]
        warnings += [*about_disagreements(name, own), *about_grades(name, own)]
    for warning in warnings:
        shown.say(f"Note: {warning}")
    table.attrs = {"reader": answer_reader.choice, "warnings": warnings}
    return table


def _row(dataset: str, question: Question, judge: Judge, spans: QuestionSpans) -> dict[str, Any]:
    row = vars(question) | {
        "dataset": dataset,
        "answers": list(question.answers),
        "choices": list(question.choices or ()),
    }
    row |= {"subject_spans": [], "property_spans": []}
    if not question.skipped:
        if question.response is not None:
            row |= _answer_columns(question.response, *judge.judge([Said(question, question.response)]))
        try:
            found = spans.keywords(question)
            row |= found.words(question.question)
            row |= {f"{name}_spans": [list(span) for span in own] for name, own in vars(found).items()}
        except Skip as reason:
            row["skipped"] = row["skipped"] or str(reason)
    return row | {"checksums": checksums(row)}


def _answer_columns(response: str, judged: Judgement) -> dict[str, Any]:
    if judged.span is None:
        return judged.columns | {"skipped": judged.missing}
    start, end = judged.span
    return judged.columns | {"answer": response[start:end], "answer_start": start, "answer_end": end}

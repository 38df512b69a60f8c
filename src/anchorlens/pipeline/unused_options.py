"""Notes on the options of a run that its rows leave with nothing to do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anchorlens.core.settings import PROMPT_SETTINGS, Settings
from anchorlens.data import Question, QuestionSet
from anchorlens.pipeline.judging import Grader
from anchorlens.pipeline.question_spans import Extractor


def with_unused_options(
    sets: dict[str, QuestionSet], settings: Settings, grader: Grader | None, extractor: Extractor | None
) -> dict[str, QuestionSet]:
    """An option that serves any row of the run is used. The prompt is named for each set that passes it by."""
    all_rows = [row for question_set in sets.values() for row in question_set.questions if not row.skipped]
    unused = list(_unused(all_rows, settings, grader, extractor)) if all_rows else []
    noted = {}
    for name, question_set in sets.items():
        rows = question_set.questions
        about_prompt = [*_unused_prompt(rows, settings), *_empty_fields(rows, settings)]
        noted[name] = replace(question_set, notes=[*question_set.notes, *about_prompt, *unused])
    return noted


def _unused(
    rows: Sequence[Question], settings: Settings, grader: Grader | None, extractor: Extractor | None
) -> Iterator[str]:
    usual_length = replace(settings, max_new_tokens=None).max_new_tokens
    if settings.max_new_tokens != usual_length and all(row.has_response for row in rows):
        yield "max_new_tokens changes nothing here: every row brings its response, which is read whole."
    if grader and all(row.correct is not None for row in rows):
        yield (
            "Your grader is not used: every row brings its own label. "
            "To grade them anew, pass columns={'correct': None}."
        )
    if extractor and all(_brings_spans(row) for row in rows):
        yield "Your extractor is not used: every row brings its own subject and property, or their positions."
    if settings.reader not in ("auto", "rules") and all(row.answer_span for row in rows):
        yield "The reading model is not used: every row brings its own exact answer."


def _brings_spans(row: Question) -> bool:
    return bool(row.question_positions or "question" in row.words_win or (row.subject and row.property))


def _unused_prompt(rows: Sequence[Question], settings: Settings) -> Iterator[str]:
    chosen = [name for name in PROMPT_SETTINGS if getattr(settings, name) != getattr(Settings, name)]
    count = sum(bool(row.token_ids) for row in rows)
    if chosen and count:
        yield (
            f"{count:,} of {len(rows):,} rows bring their prompt in token_ids, and keep it whatever "
            f"{chosen[0]} says. To give them this run's prompt, leave out the columns of token ids and positions."
        )


def _empty_fields(rows: Sequence[Question], settings: Settings) -> Iterator[str]:
    for field in ("context", "choices"):
        count = sum(not (getattr(row, field) or row.token_ids or row.skipped) for row in rows)
        if f"{{{field}}}" in settings.prompt and count:
            yield f"The prompt template has {{{field}}}, which stays empty in {count:,} of {len(rows):,} rows."

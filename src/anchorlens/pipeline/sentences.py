"""A long answer becomes one example for each of its sentences."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from unicodedata import is_normalized

from anchorlens.core.errors import DataError
from anchorlens.core.example import SENTENCE, SENTENCE_COLUMNS, STATEMENT, sentence_id
from anchorlens.core.settings import Settings
from anchorlens.data import Question, QuestionSet
from anchorlens.data.spans import UNMARKED
from anchorlens.data.table import Row, plain, shown
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.shards import are_sentences
from anchorlens.text.phrases import overlap_mask
from anchorlens.text.sentences import split_sentences
from anchorlens.text.words import Chars

SENTENCE_PENALTY = 0.001  # few sentences are wrong, and those of one passage are alike
NO_SENTENCE = "the response has no sentence"


def with_sentences(sets: dict[str, QuestionSet]) -> dict[str, QuestionSet]:
    """For a run: the sets that have `wrong_spans`, sentence by sentence."""
    return {name: _marked_set(question_set) for name, question_set in sets.items()}


def with_sentence_defaults(
    settings: Settings, sets: dict[str, QuestionSet], chosen: Collection[str]
) -> Settings:
    """A run with any sentences has defaults of its own, for the settings that the user has not `chosen`."""
    if not any(are_sentences(question_set.questions) for question_set in sets.values()):
        return settings
    if "position" not in chosen:
        settings = replace(settings, position="mean")
    if "penalty" not in chosen and settings.probe == "logistic":
        settings = replace(settings, penalty=SENTENCE_PENALTY)
    return settings


def _marked_set(question_set: QuestionSet) -> QuestionSet:
    rows = question_set.questions
    if all(row.wrong_spans is None for row in rows):
        if any(row.sentence_spans is not None for row in rows):
            raise DataError(f"{question_set.name} has sentence_spans, and needs wrong_spans to label them.")
        return question_set
    rows = [replace(row, skipped=row.skipped or UNMARKED) if row.wrong_spans is None else row for row in rows]
    split = by_sentence(replace(question_set, questions=rows))
    notes = [f"{len(rows):,} responses are read as {len(split.questions):,} sentences."]
    missed = [row.id for row in rows if not row.skipped and not all(_reach_sentences(row))]
    if missed:
        notes.append(
            f"Responses with a wrong span that touches no sentence, and so labels none: {len(missed):,} "
            f"(first id {shown(missed[0])})."
        )
    if decomposed := [
        row.id for row in rows if row.wrong_spans and not is_normalized("NFC", row.response or "")
    ]:
        notes.append(
            f"Responses whose accents are characters of their own: {len(decomposed):,} (first id "
            f"{shown(decomposed[0])}). The spans count each, so check that they were made on this very text."
        )
    return replace(split, notes=[*split.notes, *notes])


def _reach_sentences(row: Question) -> Sequence[bool]:
    return overlap_mask(row.wrong_spans, _sentences_of(row)) if row.wrong_spans else []


def with_responses(question_set: QuestionSet, runner: Runner) -> QuestionSet:
    """Every row with the text of its response, which the model writes if need be."""
    name = question_set.name
    lacking = [row for row in question_set.questions if row.response is None and not row.skipped]
    if not lacking:
        return question_set
    responder = Responder(runner, Labeller(runner.settings, needs_blocked=False))
    examples = runner.map(
        f"{name}: answers", lacking, partial(responder.respond, name), runner.shards(name, lacking)
    )
    if n_cut := sum(example.truncated for example in examples):
        runner.progress.say(f"Note: {name}: {n_cut:,} responses were cut off at the token limit.")
    answered = {}
    for row, example in zip(lacking, examples, strict=True):
        if example.response is None:
            answered[row.id] = replace(row, skipped=example.skipped)
        else:
            response_ids = example.token_ids[example.prompt_length :]
            answered[row.id] = replace(row, response=example.response, response_ids=response_ids)
    return replace(question_set, questions=[answered.get(row.id, row) for row in question_set.questions])


def by_sentence(question_set: QuestionSet) -> QuestionSet:
    """A row that cannot be split stays as one skipped example, so that it is counted."""
    ours = set(map(plain, SENTENCE_COLUMNS))
    questions = []
    own = {}
    for row in question_set.questions:
        users = question_set.own.get(row.id, {})
        users = {f"user_{name}" if plain(name) in ours else name: cell for name, cell in users.items()}
        spans = [] if row.skipped else _sentences_of(row)
        sentences = [_sentence(row, number, span) for number, span in enumerate(spans)]
        for sentence in sentences or [replace(_sentence(row, 0, None), skipped=row.skipped or NO_SENTENCE)]:
            questions.append(sentence)
            own[sentence.id] = _place(row, sentence.answer_chars) | users
    return replace(question_set, questions=questions, own=own)


def _sentences_of(row: Question) -> Sequence[Chars]:
    if row.answer_by == STATEMENT:
        return [(0, len(row.question))]
    return split_sentences(row.response or "") if row.sentence_spans is None else row.sentence_spans


def _wrong_within(row: Question, span: Chars) -> list[Chars]:
    start, end = span
    wrong = row.wrong_spans or ()
    return [(max(first, start), min(last, end)) for first, last in wrong if first < end and last > start]


def _sentence(row: Question, number: int, span: Chars | None) -> Question:
    """The label, gold answers and exact answer of a whole response say nothing of one sentence."""
    is_labelled = span is not None and row.wrong_spans is not None
    return replace(
        row,
        id=sentence_id(row.id, number),
        answer_chars=span,
        answer_by=row.kind or SENTENCE,
        correct=not _wrong_within(row, span) if span and is_labelled else None,
        label_by=None,
        answers=(),
        answer_span=None,
        answer_positions=None,
        wrong_spans=None,
        sentence_spans=None,
    )


def _place(row: Question, span: Chars | None) -> Row:
    wrong = _wrong_within(row, span) if span else []
    start, end = span or (None, None)
    cells = (row.id, start, end, [first for first, _ in wrong], [last for _, last in wrong])
    return dict(zip(SENTENCE_COLUMNS, cells, strict=True))

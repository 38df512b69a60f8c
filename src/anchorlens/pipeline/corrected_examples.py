"""From corrections to the examples that they give. Only a changed text needs the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from anchorlens.core.errors import AnchorlensError, DataError
from anchorlens.core.example import Example
from anchorlens.core.results import Record
from anchorlens.data.edits import NO_ANSWER, checksums
from anchorlens.pipeline.correction_log import Key
from anchorlens.pipeline.edited_cells import Correction
from anchorlens.pipeline.judging import Judge, Said
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.record import new_record
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner

Corrected = dict[Key, Example]


def other_functions(record: Record, labeller: Labeller, corrections: Sequence[Correction]) -> dict[str, str]:
    """By role, the names of the user's functions that are not the run's.

    Raises if the corrections need one of the run's that was not passed again, or if another would do nothing.
    """
    names = new_record(labeller)["functions"]
    others = {}
    for role, is_needed, advice in (
        (
            "grader",
            any(map(needs_grading, corrections)),
            "To grade rows anew, clear their correct in the whole table",
        ),
        ("extractor", any(map(_needs_keywords, corrections)), "To find subjects anew, run again with reuse"),
    ):
        function = getattr(labeller, role)
        runs_name = record["functions"][role]
        name = names[role]
        if function is not None and not callable(function):
            raise AnchorlensError(f"{role} must be a function, not {function!r}.")
        if is_needed and runs_name and not name:
            raise AnchorlensError(
                f"These corrections need the run's {role}, {runs_name}: pass it as {role}=."
            )
        if name and name != runs_name:
            if not is_needed:
                raise AnchorlensError(
                    f"{role} would change nothing: it serves only corrected rows, and none of them needs it. {advice}."
                )
            others[role] = name
    return others


def needs_grading(correction: Correction) -> bool:
    question = correction.question
    return bool(correction.changed) and question.correct is None and not question.skipped


def _needs_keywords(correction: Correction) -> bool:
    question = correction.question
    has_words = "question" in question.words_win or (question.subject and question.property)
    return needs_model(correction) and not has_words and not question.question_positions


def needs_model(correction: Correction) -> bool:
    """Whether the example's tokens or spans change."""
    if correction.question.skipped or not correction.changed:
        return False
    changed = correction.changed - {"skipped"} if correction.left_out else correction.changed
    return correction.was.response is None or not changed <= {"correct", "answers"}


def corrected_examples(corrections: Sequence[Correction], runner: Runner, labeller: Labeller) -> Corrected:
    examples = [
        _with_label(correction, labeller) for correction in corrections if not needs_model(correction)
    ]
    for name in dict.fromkeys(correction.was.dataset for correction in corrections):
        in_set = [correction for correction in corrections if correction.was.dataset == name]
        if with_new_tokens := list(filter(needs_model, in_set)):
            examples += _answered_again(name, with_new_tokens, runner, labeller)
    corrected = {(example.dataset, example.id): example for example in examples}
    for correction in corrections:
        example = corrected[correction.row.key]
        example = replace(example, skipped=correction.left_out or example.skipped, **correction.groupings)
        if example.correct is None and not example.skipped:
            raise DataError(
                f"The correction of id {example.id!r} leaves it with no label and no gold answer."
            )
        if correction.changed:
            example = replace(example, checksums=checksums(vars(example)))
        corrected[correction.row.key] = example
    return corrected


def _answered_again(
    name: str, corrections: Sequence[Correction], runner: Runner, labeller: Labeller
) -> Iterator[Example]:
    questions = [correction.question for correction in corrections]
    respond = partial(Responder(runner, labeller).respond, name)
    examples = runner.map(f"{name}: corrections", questions, respond, delay=1)
    for correction, example in zip(corrections, examples, strict=True):
        was = correction.was
        if example.skipped not in (None, NO_ANSWER, was.skipped) and not correction.left_out:
            raise DataError(f"The correction of id {example.id!r} cannot be used: {example.skipped}.")
        if "response" in correction.changed:
            yield example
        else:  # it is still the response that was cut off, or tokenised again
            yield replace(example, truncated=was.truncated, retokenized=was.retokenized)


def _with_label(correction: Correction, labeller: Labeller) -> Example:
    was = correction.was
    question = correction.question
    if question.skipped or not correction.changed:
        return was
    [judgement] = Judge(None, labeller.grader).judge([Said(question, was.response or "")])
    example = replace(was, **judgement.columns)
    return replace(example, answers=question.answers, answer_by=was.answer_by)

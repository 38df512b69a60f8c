"""From corrections to the examples that they give. Only a changed text needs the model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from anchorlens.core.errors import AnchorlensError, DataError
from anchorlens.core.example import Example
from anchorlens.core.results import Record
from anchorlens.data.edits import NO_ANSWER, checksums
from anchorlens.pipeline.corrections import Correction
from anchorlens.pipeline.judging import Judge, Said
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner

Corrected = dict[tuple[str, str], Example]  # by data set and id


def check_functions(record: Record, labeller: Labeller, corrections: Sequence[Correction]) -> None:
    """Raise if the corrections need a function of the user's that the run had, and that was not passed again."""
    questions = [correction.question for correction in corrections]
    reworded = [correction.question for correction in corrections if "question" in correction.changed]
    is_needed = {
        "grader": any(question.correct is None and not question.skipped for question in questions),
        "extractor": any(not question.subject for question in reworded),
    }
    for role, name in record["functions"].items():
        if name and is_needed[role] and getattr(labeller, role) is None:
            raise AnchorlensError(f"These corrections need the run's {role}, {name}: pass it as {role}=.")


def needs_model(correction: Correction) -> bool:
    """Whether the example's tokens or spans change."""
    if correction.question.skipped:
        return False
    return correction.was.response is None or not correction.changed <= {"correct", "answers"}


def corrected_examples(corrections: Sequence[Correction], runner: Runner, labeller: Labeller) -> Corrected:
    examples = [
        _with_label(correction, labeller) for correction in corrections if not needs_model(correction)
    ]
    for name in dict.fromkeys(correction.was.dataset for correction in corrections):
        in_set = [correction for correction in corrections if correction.was.dataset == name]
        if with_new_tokens := list(filter(needs_model, in_set)):
            examples += _answered_again(name, with_new_tokens, runner, labeller)
    for example in examples:
        if example.correct is None and not example.skipped:
            raise DataError(
                f"The correction of id {example.id!r} leaves it with no label and no gold answer."
            )
    return {(example.dataset, example.id): example for example in examples}


def _answered_again(
    name: str, corrections: Sequence[Correction], runner: Runner, labeller: Labeller
) -> Iterator[Example]:
    questions = [correction.question for correction in corrections]
    respond = partial(Responder(runner, labeller).respond, name)
    examples = runner.map(f"{name}: corrections", questions, respond, delay=1)
    for correction, example in zip(corrections, examples, strict=True):
        was = correction.was
        if example.skipped not in (None, NO_ANSWER, was.skipped):
            raise DataError(f"The correction of id {example.id!r} cannot be used: {example.skipped}.")
        if "response" in correction.changed:
            yield example
        else:  # it is still the response that was cut off, or tokenised again
            yield replace(example, truncated=was.truncated, retokenized=was.retokenized)


def _with_label(correction: Correction, labeller: Labeller) -> Example:
    was = correction.was
    question = correction.question
    if question.skipped:
        example = replace(was, skipped=question.skipped)
    else:
        [judgement] = Judge(None, labeller.grader).judge([Said(question, was.response or "")])
        example = replace(was, **judgement.columns)
        example = replace(example, answers=question.answers, answer_by=was.answer_by)
    return replace(example, checksums=checksums(vars(example)))

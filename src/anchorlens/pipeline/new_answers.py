"""Answering again under interventions. The new answers are graded as the run's were, and probed with no edit."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.example import Example, from_table
from anchorlens.core.results import Results
from anchorlens.core.seeding import generator
from anchorlens.core.settings import Site
from anchorlens.data.question import Question
from anchorlens.engine.decoding import Request, Response, Sampler
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Intervention
from anchorlens.pipeline.judging import Grader, Judge
from anchorlens.pipeline.labelling import Answered, Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.tasks import Task, probed_pass
from anchorlens.stats.tables import from_rows, of_type, usable
from anchorlens.store.cache import Tensors
from anchorlens.text.answers import is_refusal

Ids = tuple[int, ...]
Reply = tuple[int, Ids]  # an example's row, and the tokens of a response to it

_ROWS_TO_TRY = 20
_COLUMNS = (
    of_type(str, "dataset id")
    | {"sample": "int64"}
    | of_type("string", "response answer")
    | of_type("boolean", "correct changed")
    | {"p_right": float, "skipped": "string", "outcome": "string", "confidence": float}
)


class Trial(NamedTuple):
    """One way to answer every question. A temperature of 0 is greedy."""

    intervention: Intervention
    samples: int = 1
    temperature: float = 0


class _Plan(NamedTuple):
    """By row: a trial's request, or why it has none."""

    requests: dict[int, Request]
    skipped: dict[int, str]


@dataclass(frozen=True)
class ReadLayer(Task[Pass]):
    """What the probe reads of each pass, in one layer."""

    kind = "layer"
    site: Site
    layer: int

    def compute(self, engine: Engine, items: list[Pass]) -> Tensors:
        # The prefix tree, which still holds the prompts, reads all layers or none.
        return {"activations": engine.means(items, self.site)[self.layer].clone()}


def plan(examples: ExampleSet, intervention: Intervention) -> _Plan:
    """Each prompt under the intervention, which is applied as if a response of the greatest length were there."""
    if lacking := intervention.spans_of_response:
        raise AnchorlensError(
            f"The span {lacking[0]!r} lies in the response, which does not exist before the model answers. "
            "Choose a span of the prompt."
        )
    to_pass = intervention.bind(replace(examples, is_generating=True))

    def request(example: Example) -> Request:
        start = example.prompt_length
        room = min(examples.settings.max_new_tokens or 1, examples.model.get("n_ctx", math.inf) - start)
        blank = replace(
            example,
            token_ids=example.prompt_ids() + (0,) * room,
            answer_positions=tuple(range(start, start + room)),
            restated_positions=(),
            probe_position=start + room - 1,
        )
        pass_ = to_pass(blank)
        return Request(pass_.tokens[:-room], pass_.edit)

    return _Plan(*examples.prepare(request))


def with_samplers(request: Request, samples: int, temperature: float, *seed: object) -> list[Request]:
    """A request for each sample. The parts of `seed` name the example."""
    if not temperature:
        return [request] * samples
    seeds = [generator(*seed, "response", sample).getrandbits(63) for sample in range(samples)]
    return [replace(request, sampler=Sampler(temperature, number)) for number in seeds]


class NewAnswers:
    """The answers of one set under several trials. The probe at `read_layer` scores them, if the set has one."""

    def __init__(self, examples: ExampleSet, labeller: Labeller, read_layer: int | None) -> None:
        self.examples = examples
        self.read_layer = examples.probed_layer("read_layer", read_layer)
        self.labeller = labeller

    def tables(self, label: str, trials: Sequence[Trial]) -> list[pd.DataFrame]:
        """For each trial, a row per example and sample."""
        examples = self.examples
        runner = examples.runner
        plans = [plan(examples, trial.intervention) for trial in trials]
        questions = [question_of(example) for example in examples.examples]
        row_of = {question.id: row for row, question in enumerate(questions)}
        if self.labeller.reader:
            self.labeller.reader.settle(questions)
        responder = Responder(runner, self.labeller)

        def answer_shard(shard: list[Question]) -> list[list[list[dict[str, Any]]]]:
            """All trials go through a shard together, while its prompts are in the KV cache."""
            rows = [row_of[question.id] for question in shard]
            by_trial = []
            share = 0.9 / len(trials)
            for index, (trial, (requests, _)) in enumerate(zip(trials, plans, strict=True)):
                with runner.progress.meter.part(index * share, (index + 1) * share):
                    own_requests = {row: requests[row] for row in rows if row in requests}
                    by_trial.append(self._respond(responder, trial, own_requests))
            with runner.progress.meter.part(0.9, 1):
                graded = self._grade(responder, questions, by_trial)
                p_right = self._p_right(graded)

            def cells_of(row: int, trial: int) -> list[dict[str, Any]]:
                if row not in by_trial[trial]:
                    return [{"skipped": plans[trial].skipped[row]}] * trials[trial].samples
                replies = [((row, tuple(response.ids)), response) for response in by_trial[trial][row]]
                return [
                    self._cells(row, graded[reply], response) | {"p_right": p_right.get(reply)}
                    for reply, response in replies
                ]

            return [[cells_of(row, trial) for trial in range(len(trials))] for row in rows]

        by_row = runner.map(f"{examples.name}: {label}", questions, answer_shard, examples.shards)
        tables = []
        for index in range(len(trials)):
            records = []
            for question, by_trial in zip(questions, by_row, strict=True):
                for sample, cells in enumerate(by_trial[index]):
                    records.append({"dataset": examples.name, "id": question.id, "sample": sample} | cells)
            tables.append(from_rows(records, _COLUMNS))
        return tables

    def _respond(
        self, responder: Responder, trial: Trial, requests: dict[int, Request]
    ) -> dict[int, list[Response]]:
        seed = self.examples.settings.seed
        every_sample = []
        for row, request in requests.items():
            example_id = self.examples.examples[row].id
            every_sample += with_samplers(request, trial.samples, trial.temperature, seed, example_id)
        responses = iter(responder.answer(every_sample, trial.intervention.shard_prefix))
        return {row: [next(responses) for _ in range(trial.samples)] for row in requests}

    def _grade(
        self, responder: Responder, questions: list[Question], by_trial: list[dict[int, list[Response]]]
    ) -> dict[Reply, Example]:
        """Each distinct response once. One that the run gave too keeps its label, with any correction."""
        graded = {}
        new: dict[Reply, Answered] = {}
        for row in dict.fromkeys(row for by_row in by_trial for row in by_row):
            example = self.examples.examples[row]
            distinct = {
                tuple(response.ids): response for by_row in by_trial for response in by_row.get(row, ())
            }
            own_ids = example.token_ids[example.prompt_length :]
            if distinct.pop(own_ids, None):
                graded[row, own_ids] = example
            if distinct:
                answered = responder.answered(questions[row], example.prompt_ids(), list(distinct.values()))
                new.update(zip([(row, ids) for ids in distinct], answered, strict=True))
        described = responder.labeller.grade(self.examples.name, list(new.values()), responder.runner)
        return graded | dict(zip(new, described, strict=True))

    def _p_right(self, graded: dict[Reply, Example]) -> dict[Reply, float]:
        """With no edit, since a steered state would score itself."""
        examples = self.examples
        if examples.probes is None:
            return {}
        p_clean = examples.under_knockout("p_clean")[:, self.read_layer]
        p_right = {}
        passes = {}
        for reply, example in graded.items():
            row, _ = reply
            if example.skipped:
                continue
            position = examples.settings.position
            if probed_pass(example, position) == probed_pass(examples.examples[row], position):
                p_right[reply] = float(p_clean[row])
            else:
                passes[reply] = probed_pass(example, position)
        if passes:
            task = ReadLayer(examples.settings.site, self.read_layer)
            [shard] = examples.runner.compute(
                task, list(passes.values()), step="scoring new answers"
            ).shards()
            fold = np.array([examples.examples[row].fold for row, _ in passes])
            scores = examples.probes.p_right(self.read_layer, fold, shard["activations"])
            p_right.update(zip(passes, scores.tolist(), strict=True))
        return p_right

    def _cells(self, row: int, new: Example, response: Response) -> dict[str, Any]:
        old = self.examples.examples[row]
        # If only unchanged answers had a label, the accuracy would be theirs.
        correct = new.correct if old.answers or self.labeller.grader else None
        logprobs = [response.logprobs[position - new.prompt_length] for position in new.answer_positions]
        return {
            "response": new.response,
            "answer": new.answer,
            "correct": correct,
            "changed": new is not old and not is_same_answer(new.answer, old.answer),
            "skipped": new.skipped,
            "outcome": _outcome(new, correct),
            "confidence": math.exp(fmean(logprobs)) if logprobs else None,
        }


def not_answered(answers: pd.DataFrame) -> pd.DataFrame:
    """The examples to which an intervention did not apply, once for each reason."""
    return answers.loc[answers["response"].isna(), ["dataset", "id", "skipped"]].drop_duplicates()


def mixed_label_notes(results: Results, answers: pd.DataFrame) -> Iterator[str]:
    """Where new answers cannot be graded in the way that the run's were."""
    for name, rows in answers[answers["response"].notna()].groupby("dataset", sort=False):
        examples = usable(results.examples, str(name))
        examples = examples[examples["id"].isin(rows["id"])]
        is_ungraded = examples["id"].isin(rows.loc[rows["correct"].isna(), "id"])
        if is_ungraded.any():
            yield (
                f"{name}: {is_ungraded.sum():,} of {len(examples):,} questions have no gold answer, so their new "
                "answers are not graded. Give a grader."
            )
        if n_given := (examples["label_by"].isin(["given"]) & ~is_ungraded).sum():
            yield (
                f"{name}: {n_given:,} of {len(examples):,} labels of the run were given. A new response has none and "
                "is graded, so a change in accuracy may come from the grading."
            )


def warn_if_other_labels(grader: Grader, examples: pd.DataFrame) -> None:
    """Tried on a few rows alone, since each call of a grader may cost money."""
    rows = usable(examples)
    tried = from_table(rows.iloc[:: max(len(rows) // _ROWS_TO_TRY, 1)][:_ROWS_TO_TRY])
    judge = Judge(grader=grader)
    differing = [row for row in tried if judge.verdict(question_of(row), row.response or "") != row.correct]
    if differing:
        warnings.warn(
            f"This grader differs from the run's labels on {len(differing)} of {len(tried)} responses that were tried, "
            f"such as id {differing[0].id}. A change in accuracy may come from the grading.",
            stacklevel=4,
        )


def is_same_answer(first: str | None, second: str | None) -> bool:
    return first is not None and second is not None and first.casefold() == second.casefold()


def _outcome(example: Example, correct: bool | None) -> str | None:
    if correct:
        return "right"
    if example.skipped:
        return "refused" if is_refusal(example.response or "", question=example.question) else "empty"
    return None if correct is None else "wrong"


def question_of(example: Example) -> Question:
    return Question(
        id=example.id,
        question=example.question,
        answers=example.answers,
        choices=example.choices or None,
        context=example.context,
    )

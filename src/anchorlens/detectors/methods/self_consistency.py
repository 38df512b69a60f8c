"""How many sampled answers agree with the given one, after Wang et al. (arXiv:2203.11171). It reads no activations."""

from dataclasses import replace
from itertools import islice
from statistics import fmean

import numpy as np

from anchorlens.core.example import Example
from anchorlens.data.question import Question
from anchorlens.detectors.platt import Features, Weights
from anchorlens.detectors.training import Method
from anchorlens.engine.decoding import Request
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.judging import Judge, Said
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.new_answers import is_same_answer, question_of, with_samplers
from anchorlens.pipeline.responses import Responder

SAMPLES = 10
TEMPERATURE = 1.0


def agreement(_: Weights, examples: ExampleSet) -> Features:
    responder = Responder(examples.runner, Labeller(examples.settings))
    # Sets that are pooled may share ids, so the rows are numbered.
    questions = [
        replace(question_of(example), id=str(row), answers=(example.answer or "",))
        for row, example in enumerate(examples.examples)
    ]

    def in_shard(shard: list[Question]) -> list[float]:
        shares = []
        rows = [examples.examples[int(question.id)] for question in shard]
        requests = [request for example in rows for request in _requests(example, examples.settings.seed)]
        responses = iter(responder.answer(requests))
        for question, example in zip(shard, rows, strict=True):
            samples = responder.answered(question, example.prompt_ids(), list(islice(responses, SAMPLES)))
            shares.append(fmean(map(_agrees, [sample.said() for sample in samples])))
        return shares

    shares = examples.runner.map(f"{examples.name}: self-consistency", questions, in_shard, examples.shards)
    return np.array(shares)[:, None]


def _requests(example: Example, seed: int) -> list[Request]:
    """Seeded by the prompt, so that a score does not depend on the row's place in a file."""
    prompt = example.prompt_ids()
    return with_samplers(Request(prompt), SAMPLES, TEMPERATURE, seed, prompt)


def _agrees(said: Said) -> bool:
    """Whether the rules would call the sample right, if the given answer were the gold one."""
    [judgement] = Judge().judge([said])
    answer = judgement.span and said.text[slice(*judgement.span)]
    return judgement.columns["correct"] or is_same_answer(answer, said.question.answers[0])


METHODS = {
    "self_consistency": Method(
        agreement,
        passes=1 + SAMPLES,
        runs_model=True,
        only_when_named=True,
        answers_again=True,
        meaning=f"the share of {SAMPLES} sampled answers that agree with the given one",
    )
}

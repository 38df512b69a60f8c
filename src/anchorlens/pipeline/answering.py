"""All of a run's passes on one data set: the answers, then the activations clean and under both knockouts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from anchorlens.core.example import Example, to_table
from anchorlens.core.settings import RESTATED, Settings
from anchorlens.data import Question, QuestionSet
from anchorlens.pipeline.conditions import OWN_CONDITIONS
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.shards import Shards, guess_tokens


def answer_set(
    runner: Runner,
    labeller: Labeller,
    name: str,
    question_set: QuestionSet,
    shards: Shards | None = None,
    *,
    keep_last: bool = False,
) -> pd.DataFrame:
    """Fill the cache for a set, or for some of its shards, and return their examples."""
    responder = Responder(runner, labeller)
    progress = runner.progress

    def answer_shard(questions: list[Question]) -> list[Example]:
        time_shares = _time_shares(questions, runner.settings)
        with progress.timed("answers"), progress.meter.part(*time_shares["answers"]):
            examples = responder.respond(name, questions)
        shard = ExampleSet.of(name, to_table(examples), runner)
        for condition in OWN_CONDITIONS:
            with progress.timed(condition), progress.meter.part(*time_shares[condition]):
                shard.activations(condition)
        with progress.timed("knockout"), progress.meter.part(1, 1):
            shard.activations(RESTATED)
        return examples

    questions = question_set.questions
    if shards is None:
        shards = runner.shards(name, questions)
    label = f"{name}: answers, knockouts"
    return to_table(runner.map(label, questions, answer_shard, shards, keep_last=keep_last))


def _time_shares(questions: Sequence[Question], settings: Settings) -> dict[str, tuple[float, float]]:
    """Where each stage starts and ends in a shard's time, by the tokens that it is likely to compute."""
    question, context, response = guess_tokens(questions, settings)
    hidden = question if settings.block == "question" else question + context
    work = {
        "answers": question + context + 2 * response,
        "clean": 1.5 + context / 50,
        "knockout": response + context / 25,
        "random": hidden + response + context / 25,
    }
    ends = np.cumsum([0, *work.values()]) / sum(work.values())
    return dict(zip(work, pairwise(ends.tolist()), strict=True))

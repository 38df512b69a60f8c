"""The knowledge boundary: ask each question again with a prompt that allows "I don't know"."""

from functools import partial

import pandas as pd

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, Claim, Effect, q_less_a
from anchorlens.data.question import Question
from anchorlens.experiments.recipe import Recipe
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.text.answers import is_refusal
from anchorlens.visual.experiments import idk_chart


def run(examples: ExampleSet) -> pd.DataFrame:
    responder = Responder(examples.runner, Labeller(examples.settings), allow_idk=True)
    questions = [
        Question(id=one.id, question=one.question, context=one.context, choices=one.choices)
        for one in examples.examples
    ]
    answered = examples.runner.map(
        f"{examples.name}: idk", questions, partial(responder.respond, examples.name)
    )
    found = [
        (one.dataset, one.id, one.response, is_refusal(one.response, question=one.question))
        for one in answered
        if one.response is not None
    ]
    if len(found) < len(questions):
        examples.say(f"skipped {len(questions) - len(found)} prompts longer than the model's context.")
    return pd.DataFrame(found, columns=["dataset", "id", "response", "refused"])


def _answers(controls: Controls) -> Effect | None:
    refused = controls.measures.get("idk_rate")
    return None if refused is None else q_less_a(controls, 1 - refused, rate=True)


RECIPE = Recipe(
    name="idk",
    run=run,
    table="idk",
    keys=("dataset",),
    claims=[
        Claim(
            "idk", f'Q-anchored questions get "I don\'t know" less often, {SAME_VERDICT}.', "points", _answers
        )
    ],
    title="“I don't know”",
    caption="How often the model declines under a second prompt that allows it. The paper finds that it "
    "declines Q-anchored questions less often.",
    chart=lambda results: idk_chart(results.controls["knowledge"]),
)

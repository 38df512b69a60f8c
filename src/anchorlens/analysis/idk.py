"""The knowledge boundary, from Luo et al. (arXiv:2601.07422): ask again with a prompt that allows "I don't know"."""

from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from anchorlens.analysis.control_charts import measures_chart
from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, q_less_a
from anchorlens.core.results import Results, Tables
from anchorlens.pipeline.analysis import Analysis, needs_short_answers
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.new_answers import question_of
from anchorlens.pipeline.responses import Responder
from anchorlens.stats.claims import Claim, Effect
from anchorlens.text.answers import is_refusal
from anchorlens.visual.building import empty_chart
from anchorlens.visual.chart import Chart
from anchorlens.visual.words import not_run


def _answers(controls: Controls) -> Effect | None:
    refused = controls.measures.get("idk_rate")
    return None if refused is None else q_less_a(controls, 1 - refused, rate=True)


@dataclass(frozen=True, kw_only=True)
class Idk(Analysis):
    name = "idk"
    order = 33
    tables = {"idk": ("dataset",)}
    title = "“I don't know”"
    caption = (
        "How often the model declines under a second prompt that allows it. The paper finds that it "
        "declines Q-anchored questions less often."
    )
    claims = (
        Claim(
            "idk", f'Q-anchored questions get "I don\'t know" less often, {SAME_VERDICT}.', "points", _answers
        ),
    )

    def obstacle(self, examples: ExampleSet) -> str | None:
        return needs_short_answers(examples)

    def run(self, examples: ExampleSet) -> Tables:
        responder = Responder(examples.runner, Labeller(examples.settings), allow_idk=True)
        questions = [replace(question_of(example), answers=()) for example in examples.examples]
        respond = partial(responder.respond, examples.name)
        rows = []
        for example in examples.runner.map(f"{examples.name}: idk", questions, respond):
            if example.response is not None:
                refused = is_refusal(example.response, question=example.question)
                rows.append((example.dataset, example.id, example.response, refused))
        if len(rows) < len(questions):
            examples.say(f"skipped {len(questions) - len(rows)} prompts longer than the model's context.")
        return {"idk": pd.DataFrame(rows, columns=["dataset", "id", "response", "refused"])}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return idk_chart(results.controls["knowledge"])


def idk_chart(knowledge: pd.DataFrame) -> Chart:
    """How often each pathway's questions get "I don't know" under a prompt that allows it."""
    if knowledge.empty or not (knowledge["measure"] == "idk_rate").any():
        return empty_chart("“I don't know”", not_run("idk"))
    return measures_chart(knowledge, ["idk_rate"])

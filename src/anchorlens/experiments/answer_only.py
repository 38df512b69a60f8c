"""Answer only: take the question's tokens out, and keep the template, any context and the answer."""

import numpy as np
import pandas as pd

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, Claim, Effect, q_less_a
from anchorlens.experiments.recipe import Recipe
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.visual.experiments import answer_only_chart


def run(examples: ExampleSet) -> pd.DataFrame:
    examples.check_reads_answer("answer_only")
    table, skipped = examples.effects("answer_only")
    examples.say_skipped("answer_only", skipped)
    return table


def _moves(controls: Controls) -> Effect | None:
    effect = controls.effects.get("answer_only")
    return None if effect is None else q_less_a(controls, np.abs(effect["delta_p"]))


_STATEMENT = f"Dropping the question moves A-anchored verdicts less, {SAME_VERDICT}."
RECIPE = Recipe(
    name="answer_only",
    run=run,
    claims=[Claim("answer_only", _STATEMENT, "points of |ΔP|", _moves)],
    title="Answer only",
    caption="The question is removed and the answer stays. A-anchored verdicts should hardly move.",
    chart=lambda results: answer_only_chart(results.curves),
)

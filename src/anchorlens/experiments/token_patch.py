"""Token patching: a right answer's question takes the subject or property of a wrong answer's.

The control swaps the random-knockout tokens for the same donor's.
"""

import pandas as pd

from anchorlens.analysis.findings import SAME_VERDICT, Claim, more_flips, q_less_a
from anchorlens.experiments.recipe import Recipe
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import WRONG_ANSWER
from anchorlens.visual.experiments import TOKEN_PATCHES, token_patch_chart


def run(examples: ExampleSet) -> pd.DataFrame:
    tables = []
    for condition in TOKEN_PATCHES:
        table, skipped = examples.effects(condition)
        del skipped[WRONG_ANSWER]  # by design
        examples.say_skipped(condition, skipped)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


RECIPE = Recipe(
    name="token_patch",
    run=run,
    claims=[
        Claim(
            "token_patch",
            f"Token patching flips Q-anchored verdicts more often, {SAME_VERDICT}.",
            "points",
            lambda run: q_less_a(run, run.effects.get("token_patch", {}).get("flipped"), rate=True),
        ),
        Claim(
            "token_patch_beats_random",
            "Patching the exact question tokens flips more verdicts than patching other tokens.",
            "points",
            lambda run: more_flips(run, "token_patch", "token_patch_random"),
            control_of="token_patch",
        ),
    ],
    title="Token patching",
    caption="Right answers get the key words of another question. The paper finds that this flips "
    "Q-anchored verdicts far more often than A-anchored ones; the last panel is the control.",
    chart=lambda results: token_patch_chart(results.curves),
)

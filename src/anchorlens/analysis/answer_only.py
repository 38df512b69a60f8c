"""Answer only, from Luo et al. (arXiv:2601.07422): the question goes, and the template, context and answer stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, q_less_a
from anchorlens.core.example import STATEMENT
from anchorlens.core.results import Results, Tables
from anchorlens.pipeline.analysis import NO_QUESTION, Conditions, check_applies
from anchorlens.pipeline.conditions import built_in
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.curves import select
from anchorlens.visual.building import PATHWAYS, empty_chart, line_panel, paired_legend, percent_axis, sets_in
from anchorlens.visual.chart import Axis, Chart
from anchorlens.visual.words import DELTA_P, FLIP_RATE, not_run


def _moves(controls: Controls) -> Effect | None:
    effect = controls.effects.get("answer_only")
    return None if effect is None else q_less_a(controls, np.abs(effect["delta_p"]))


@dataclass(frozen=True, kw_only=True)
class AnswerOnly(Conditions):
    name = "answer_only"
    order = 31
    conditions = ("answer_only",)
    title = "Answer only"
    caption = "The question is removed and the answer stays. A-anchored verdicts should hardly move."
    claims = (
        Claim(
            "answer_only",
            f"Dropping the question moves A-anchored verdicts less, {SAME_VERDICT}.",
            "points of |ΔP|",
            _moves,
        ),
    )

    def obstacle(self, examples: ExampleSet) -> str | None:
        return NO_QUESTION if examples.kind == STATEMENT else None

    def check(self, sets: Sequence[ExampleSet]) -> None:
        sets[0].check_reads_answer("answer_only")
        check_applies(sets, built_in(sets[0].settings)["answer_only"].bind)

    def run(self, examples: ExampleSet) -> Tables:
        table, skipped = examples.effects("answer_only")
        examples.say_skipped("answer_only", skipped)
        return {"effects": table}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return answer_only_chart(results.curves)


def answer_only_chart(curves: pd.DataFrame) -> Chart:
    """Each pathway's flip rate and ΔP when the question is removed."""
    if curves.empty or not (curves["condition"] == "answer_only").any():
        return empty_chart("Answer only", not_run("answer_only"))
    rows = select(curves, "answer_only")
    by_pathway = partial(line_panel, by="pathway", styles=PATHWAYS, steps=curves["layer"].unique())
    panels = [
        by_pathway("Question removed: flip rate", rows, "flip_rate", y=percent_axis(FLIP_RATE)),
        by_pathway("Question removed: ΔP", rows, "delta_p", y=Axis(DELTA_P), levels=[0]),
    ]
    shown_sets = sets_in(curves[curves["condition"] == "answer_only"])
    return Chart(panels, legend=paired_legend(shown_sets, PATHWAYS), sets=sets_in(curves))

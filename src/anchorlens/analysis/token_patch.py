"""Token patching, from Luo et al. (arXiv:2601.07422): a right answer's question takes a wrong answer's key words.

The control swaps the random-knockout tokens for the same donor's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from anchorlens.analysis.curves import TITLES
from anchorlens.analysis.findings import SAME_VERDICT, more_flips, q_less_a
from anchorlens.core.results import Results, Tables
from anchorlens.pipeline.analysis import Conditions, check_applies
from anchorlens.pipeline.conditions import built_in
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import WRONG_ANSWER
from anchorlens.stats.claims import Claim
from anchorlens.stats.curves import select
from anchorlens.visual.building import PATHWAYS, empty_chart, line_panel, paired_legend, percent_axis, sets_in
from anchorlens.visual.chart import Arrangement, Chart
from anchorlens.visual.words import FLIP_RATE, not_run

TOKEN_PATCHES = ("token_patch", "token_patch_subject", "token_patch_property", "token_patch_random")


@dataclass(frozen=True, kw_only=True)
class TokenPatch(Conditions):
    name = "token_patch"
    order = 30
    conditions = TOKEN_PATCHES
    title = "Token patching"
    caption = (
        "Right answers get the key words of another question. The paper finds that this flips "
        "Q-anchored verdicts far more often than A-anchored ones; the last panel is the control."
    )
    claims = (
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
    )

    def check(self, sets: Sequence[ExampleSet]) -> None:
        check_applies(sets, built_in(sets[0].settings)["token_patch"].bind)

    def run(self, examples: ExampleSet) -> Tables:
        tables = []
        for condition in self.conditions:
            table, skipped = examples.effects(condition)
            unplanned = {row: reason for row, reason in skipped.items() if reason != WRONG_ANSWER}
            examples.say_skipped(condition, unplanned)
            tables.append(table)
        return {"effects": pd.concat(tables, ignore_index=True)}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return token_patch_chart(results.curves)


def token_patch_chart(curves: pd.DataFrame) -> Chart:
    """Each pathway's flip rate when another example's tokens are swapped into the question."""
    if curves.empty or not curves["condition"].isin(TOKEN_PATCHES).any():
        return empty_chart("Token patching", not_run("token_patch"))
    panels = []
    for condition in TOKEN_PATCHES:
        panel = line_panel(
            TITLES[condition],
            select(curves, condition),
            "flip_rate",
            y=percent_axis(FLIP_RATE),
            by="pathway",
            styles=PATHWAYS,
            steps=curves["layer"].unique(),
            why_empty="Too few right answers have such tokens and a donor.",
        )
        panels.append(panel)
    shown_sets = sets_in(curves[curves["condition"].isin(TOKEN_PATCHES)])
    return Chart(
        panels,
        legend=paired_legend(shown_sets, PATHWAYS),
        arrangement=Arrangement(share_y=True),
        sets=sets_in(curves),
    )

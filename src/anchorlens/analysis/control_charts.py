"""Charts of the controls, which say whether to believe the two main ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pandas as pd

from anchorlens.analysis.curves import TITLES, delta_p_chart
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.results import Results
from anchorlens.core.settings import RESTATED
from anchorlens.pipeline.analysis import Exhibit, registered
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.stats.curves import select
from anchorlens.stats.tables import usable
from anchorlens.visual.building import (
    PATHWAYS,
    UNGROUPED,
    empty_chart,
    line_panel,
    paired_legend,
    percent_axis,
    point_panel,
    sets_in,
    split_legend,
)
from anchorlens.visual.chart import DASHED, DOTTED, Arrangement, Axis, Chart, Style
from anchorlens.visual.limits import with_limits
from anchorlens.visual.words import ACCURACY, DELTA_P, FLIP_RATE, KNOCKOUT_NAMES, NO_PROBE, what_to_run

_RARE = 0.1
_AFTER_DETECT = {"transfer": "transfer", "coverage": "detections"}  # each figure's table


def check_control(name: str, results: Results) -> None:
    """Raise unless `Study.plot_control` can draw it, and say what to run where that would help."""
    if name in _AFTER_DETECT and _AFTER_DETECT[name] not in results.extras:
        if results.has_given_probes:
            raise AnchorlensError(
                "That figure needs detect, which a run with given probes lacks. How well its probes transfer "
                'is in the control "auc".'
            )
        raise AnchorlensError(f"This study has no results on {name} yet. {what_to_run('detect')}")
    if name not in CONTROL_NAMES and name in [analysis.name for analysis in registered()]:
        raise AnchorlensError(f"{name!r} is an experiment, and not a control. Run study.{name}(...).plot().")
    check_choice("name", name, [*CONTROL_NAMES, *_AFTER_DETECT])


def control_chart(name: str, results: Results) -> Chart:
    """One of the `CONTROL_NAMES`, with the warnings on the run's probes."""
    if name == "flip_rates":
        chart = flip_rates_chart(_without_rare_restating(results), KNOCKOUT_NAMES[results.block])
    elif name == "by_verdict":
        chart = by_verdict_chart(results.curves, KNOCKOUT_NAMES[results.block])
    else:
        chart = _TABLE_CHARTS[name].build(results.controls[name])
    return chart.with_notes(probe_notes(results))


def control_exhibits(results: Results) -> Iterator[Exhibit]:
    if results.curves.empty:
        return
    notes = probe_notes(results)
    flip_rates = control_chart("flip_rates", results)
    has_control = results.block == "question" or results.has_random_control
    if results.block == "question":
        yield Exhibit(
            "Question knockout against random knockout",
            "The key words matter only if blocking them flips more verdicts, and moves ΔP further, than "
            "blocking other tokens of the question. These lines hold all examples, also those with too few others.",
            flip_rates,
        )
    else:
        caption = "How many verdicts it flips, and how far it moves ΔP over all examples."
        if has_control:
            caption += " Random knockout hides as many tokens: a shuffled copy, put in after the passage."
        yield Exhibit(KNOCKOUT_NAMES[results.block], caption, flip_rates)
    if has_control:
        yield Exhibit(
            "ΔP grouped by random flips",
            "The main figure again, with random tokens blocked and the groups made from those flips. Any gap "
            "between these lines shows what grouping by flips does on its own.",
            _grouped_by_random(results).with_notes(notes),
        )
    yield Exhibit(
        "Split by what the probe first said",
        "The examples that the probe called right before knockout, apart from those that it called wrong, whether or "
        "not it was correct. If nearly all flips are in one group, “Q-anchored” mostly restates that first verdict. "
        "An accuracy gap that remains within a group is not explained by it.",
        control_chart("by_verdict", results),
    )
    n_used = results.overview.set_index("dataset")["used"]
    for name, table in results.controls.items():
        if "n" not in table:  # it counts every usable example
            table = table.assign(n=table["dataset"].map(n_used))
        if name == "knowledge":  # its accuracy and its "I don't know" rate have figures of their own
            table = table[table["measure"] == "log10_popularity"]
            if table["value"].isna().all():
                continue
        build, title, caption = _TABLE_CHARTS[name]
        if name == "auc" and (table["predictor"] == "probe_within_relation").any():
            caption += " “Within relation” compares only questions of one kind."
        yield Exhibit(title, caption, build(table).with_notes(notes))


def _without_rare_restating(results: Results) -> pd.DataFrame:
    """The curves. Where few responses restate the subject, that condition's line would only hide the knockout's."""
    curves = results.curves
    if curves.empty or not (curves["condition"] == RESTATED).any():
        return curves
    used = usable(results.examples)
    restates = used["restated_positions"].map(bool, na_action="ignore").eq(True)
    is_rare = curves["dataset"].map(restates.groupby(used["dataset"]).mean()) <= _RARE
    return curves[~(is_rare & (curves["condition"] == RESTATED))]


def _grouped_by_random(results: Results) -> Chart:
    """The control's axis reaches as deep as the main figure's curves, or a small gap would look as large."""
    panels = [(results.record["model"]["name"], results.curves)]
    chart = with_limits(delta_p_chart(panels, condition="random", grouped_by="random"))
    (panel,) = chart.panels
    bottom, top = panel.y.limits
    assert bottom is not None
    main = select(results.curves, "knockout")["delta_p"].dropna().tolist()
    deeper = replace(panel.y, limits=(min([bottom, *main]), top))
    return replace(chart, panels=[replace(panel, y=deeper)])


def flip_rates_chart(curves: pd.DataFrame, knockout: str = TITLES["knockout"]) -> Chart:
    """Flip rate and ungrouped ΔP, under each of the run's own knockouts."""
    if curves.empty:
        return empty_chart("Flip rate", NO_PROBE)
    styles = {"knockout": Style(knockout)}
    if (curves["condition"] == RESTATED).any():
        styles[RESTATED] = Style("… with the restated subject", DASHED, marker="x")
    if (curves["condition"] == "random").any():
        styles["random"] = Style(TITLES["random"], DOTTED, filled=False)
    rows = select(curves[curves["pathway"] == "all"], *styles)
    by_condition = partial(
        line_panel, by="condition", styles=styles, steps=curves["layer"].unique(), levels=[0]
    )
    panels = [
        by_condition("Flip rate", rows, "flip_rate", y=Axis(FLIP_RATE)),
        by_condition("ΔP over all examples", rows, "delta_p", y=Axis(DELTA_P)),
    ]
    return Chart(panels, legend=split_legend(sets_in(curves), styles))


def by_verdict_chart(curves: pd.DataFrame, knockout: str = TITLES["knockout"]) -> Chart:
    """Flip rate, ΔP and accuracy, apart for the examples that the probe first called right and wrong."""
    if curves.empty:
        return empty_chart("By first verdict", NO_PROBE)
    layers = curves["layer"].unique()
    ungrouped = partial(line_panel, by="pathway", styles=UNGROUPED, steps=layers)
    by_pathway = partial(line_panel, by="pathway", styles=PATHWAYS, steps=layers)
    panels = []
    for verdict in ("right", "wrong"):
        rows = select(curves, "knockout", verdict=verdict)
        group = f"The probe first said “{verdict}”"
        panels += [
            ungrouped(f"{group}\nFlip rate", rows, "flip_rate", y=percent_axis(FLIP_RATE)),
            by_pathway(f"{group}\nΔP", rows, "delta_p", y=Axis(DELTA_P), levels=[0], y_group="delta_p"),
            by_pathway(f"{group}\nAccuracy", rows, "accuracy", y=percent_axis(ACCURACY)),
        ]
    return Chart(
        panels,
        heading=knockout,
        legend=split_legend(sets_in(curves), PATHWAYS | UNGROUPED),
        arrangement=Arrangement(max_columns=3, panel_size=(2.7, 2.0)),
    )


_LAYER_PREDICTORS = {
    "probe": Style("Probe"),
    "probe_within_relation": Style("Probe, within relation", DASHED, filled=False),
    "shuffled": Style("Shuffled labels", DOTTED, marker="x"),
}
PREDICTORS = {
    "probe_best_layer": "Probe, best layer",
    "probe_best_layer_within_relation": "… within relation",
    "relation_only": "Relation only",
    "question_only": "Question only",
    "answer_only": "Answer only",
    "length": "Length",
    "min_token_probability": "Lowest token probability",
    "mean_token_probability": "Mean token probability",
    "question_overlap": "Overlap with question",
    "context_overlap": "Overlap with context",
    "position": "Position in the response",
    "all_together": "Numeric clues together",
    "probe_at_layer_0": "Probe, layer 0",
}


def auc_chart(auc: pd.DataFrame) -> Chart:
    """The probe's AUC by layer, beside the baselines that it must beat."""
    if auc.empty:
        return empty_chart("Probe AUC", NO_PROBE)
    sets = sets_in(auc)
    auc_axis = Axis("AUC", limits=(None, 1.01))
    by_layer = line_panel(
        "Probe by layer",
        auc[auc["layer"].notna()],
        "auc",
        y=auc_axis,
        by="predictor",
        styles=_LAYER_PREDICTORS,
        levels=[0.5],
    )
    baselines = point_panel(
        "Best layer and baselines",
        auc[auc["layer"].isna()],
        "auc",
        x=auc_axis,
        by="predictor",
        rows={name: label for name, label in PREDICTORS.items() if name in set(auc["predictor"])},
        sets=sets,
        levels=[0.5],
        make_room=False,
    )
    panel_height = min(max(2.8, 0.6 * len(sets)), 4)
    return Chart(
        [by_layer, baselines],
        legend=split_legend(sets, _LAYER_PREDICTORS),
        arrangement=Arrangement(panel_size=(3.4, panel_height), side_margin=1.45),
    )


_COMPARISONS = {
    "next_layer": Style("With the next layer"),
    "probe_seed": Style("With another probe seed", DASHED, filled=False),
}


def agreement_chart(agreement: pd.DataFrame) -> Chart:
    """How well pathway labels agree between neighbouring layers, and between probe seeds."""
    if agreement.empty:
        return empty_chart("Agreement of pathway labels", "No data set has probes at two layers.")
    compared_with = set(agreement["compared_with"])  # given probes have no other seed
    styles = {name: style for name, style in _COMPARISONS.items() if name in compared_with}
    by_comparison = partial(line_panel, by="compared_with", styles=styles)
    kappa_axis = Axis("Cohen's κ", limits=(None, 1.02))
    panels = [
        by_comparison("Same pathway label", agreement, "agreement", y=percent_axis("Agreement (%)")),
        by_comparison("Corrected for chance", agreement, "kappa", y=kappa_axis, levels=[0]),
    ]
    return Chart(panels, legend=split_legend(sets_in(agreement), styles))


_MEASURES = {  # each one's title and axis
    "accuracy": ("Accuracy", percent_axis(ACCURACY)),
    "log10_popularity": ("Popularity", Axis("Mean log₁₀ popularity")),
    "idk_rate": ("“I don't know”, when allowed", percent_axis("Questions refused (%)")),
}


def knowledge_chart(knowledge: pd.DataFrame) -> Chart:
    """Each pathway's accuracy and, where known, its popularity and its "I don't know" rate."""
    if knowledge.empty:
        return empty_chart("Knowledge by pathway", NO_PROBE)
    estimated = set(knowledge.loc[knowledge["value"].notna(), "measure"])
    measures = [measure for measure in _MEASURES if measure in estimated]
    return measures_chart(knowledge, measures or ["accuracy"])


def measures_chart(knowledge: pd.DataFrame, measures: list[str]) -> Chart:
    """One panel for each of the chosen measures of the knowledge table."""
    panels = []
    for measure in measures:
        title, y = _MEASURES[measure]
        panel = line_panel(
            title,
            knowledge[knowledge["measure"] == measure],
            "value",
            y=y,
            by="pathway",
            styles=PATHWAYS,
            band=("low", "high"),
            steps=knowledge["layer"].unique(),
        )
        panels.append(panel)
    shown_sets = sets_in(knowledge[knowledge["measure"].isin(measures)])
    return Chart(panels, legend=paired_legend(shown_sets, PATHWAYS), sets=sets_in(knowledge))


_PATHWAY_PREDICTORS = {
    "pathway_probe": Style("Pathway probe"),
    "probe_score": Style("Plain probe's score", DASHED, filled=False),
}


def self_awareness_chart(self_awareness: pd.DataFrame) -> Chart:
    """How well the clean state predicts the pathway, beside the plain probe's score as a predictor."""
    title = "Predicting the pathway from the clean pass"
    if self_awareness.empty:
        return empty_chart(title, "No data set has enough examples of both pathways.")
    y = Axis("AUC", limits=(None, 1.01))
    panel = line_panel(
        title, self_awareness, "auc", y=y, by="predictor", styles=_PATHWAY_PREDICTORS, levels=[0.5]
    )
    return Chart([panel], legend=split_legend(sets_in(self_awareness), _PATHWAY_PREDICTORS))


class _TableChart(NamedTuple):
    build: Callable[[pd.DataFrame], Chart]
    title: str
    caption: str


_TABLE_CHARTS = {
    "auc": _TableChart(
        auc_chart,
        "Does the probe read correctness?",
        "Held-out AUC, where 0.5 is chance. A baseline near the probe means that the kind of question, "
        "the answer's wording or the token probabilities predict correctness about as well. "
        "With shuffled labels, a probe should be at chance.",
    ),
    "agreement": _TableChart(
        agreement_chart,
        "Are pathway labels stable?",
        "How often an example keeps its pathway at the next layer, and under a probe with another seed, which "
        "splits the training examples differently. Cohen's κ is 1 for always, and 0 for as often as by chance.",
    ),
    "knowledge": _TableChart(
        knowledge_chart,
        "Popularity by pathway",
        "How well known each group's subjects are, in the sets that give a popularity. The paper finds that "
        "Q-anchored examples lie within the model's knowledge, and so are about more popular subjects.",
    ),
    "self_awareness": _TableChart(
        self_awareness_chart,
        "Self-awareness",
        "How well a second probe predicts the pathway from the clean pass. It shows something new only "
        "where it beats the plain probe's score.",
    ),
}
CONTROL_NAMES = ("flip_rates", "by_verdict", *_TABLE_CHARTS)

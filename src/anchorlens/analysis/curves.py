"""The two main charts: ΔP and answer accuracy against layer, with one panel per model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import pandas as pd

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.results import Results, Runs, titled_notes
from anchorlens.core.settings import RESTATED, Verdict
from anchorlens.pipeline.analysis import Exhibit
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.stats.curves import regrouped, select
from anchorlens.visual.building import PATHWAYS, line_panel, paired_legend, percent_axis, sets_in
from anchorlens.visual.chart import Arrangement, Axis, Chart, LinePanel
from anchorlens.visual.words import (
    ACCURACY,
    BLOCKED_WORDS,
    DELTA_P,
    KNOCKOUT_NAMES,
    NO_PROBE,
    TOO_SMALL,
    what_to_run,
)

TitledCurves = Sequence[tuple[str, pd.DataFrame]]
TITLES = {
    "knockout": KNOCKOUT_NAMES["question"],
    "random": "Random knockout",
    RESTATED: "Knockout with the restated subject",
    "token_patch": "Subject and property swapped",
    "token_patch_subject": "Subject swapped",
    "token_patch_property": "Property swapped",
    "token_patch_random": "Random tokens swapped",
    "answer_only": "Question removed",
}
# Groups made by other flips than the knockout's are not pathways, so they do not get the pathways' names.
_FLIP_GROUPS = {
    "Q": replace(PATHWAYS["Q"], label="Flipped"),
    "A": replace(PATHWAYS["A"], label="Not flipped"),
}


def delta_p_exhibit(results: Results) -> Exhibit:
    return Exhibit(
        "ΔP against layer",
        "ΔP is how many points of probability the probe's first verdict gains or loses when attention to "
        f"{BLOCKED_WORDS[results.block]} is blocked. Above 0, the probe grew surer of what it first said. Q-anchored "
        "examples are those whose verdict flips, so the two lines differ by construction: read them with the "
        "controls below.",
        chart_of_runs(delta_p_chart, [(results.record["model"]["name"], results)]),
    )


def accuracy_exhibit(results: Results) -> Exhibit:
    return Exhibit(
        "Answer accuracy against layer",
        "How often the model's original answer was right in each group. A solid line above its dashed one "
        "means that Q-anchored examples are those that the model more often gets right.",
        chart_of_runs(accuracy_chart, [(results.record["model"]["name"], results)]),
    )


def chart_of_runs(build_chart: Callable[..., Chart], runs: Runs, **groups: str) -> Chart:
    """Either chart, with each run's warnings. `groups` are its options, and curves that are not stored are computed."""
    grouped_by = groups.get("grouped_by", "knockout")
    condition = groups.get("condition", grouped_by)
    models = []
    notes = []
    named: dict[str, str] = {}
    for title, results in runs:
        curves = results.curves
        if not ((curves["condition"] == condition) & (curves["grouped_by"] == grouped_by)).any():
            curves = pd.concat([curves, regrouped(results.examples, results.effects, condition, grouped_by)])
        notes += titled_notes(runs, title, probe_notes(results))
        named |= {name: name for name in results.interventions}
        if results.block != "question":
            title = f"{title}\n{KNOCKOUT_NAMES[results.block]}"
            named["knockout"] = "Knockout"
        models.append((title, curves))
    chart = build_chart(models, named=named, **groups)
    panels = [replace(panel, run=title) for panel, (title, _) in zip(chart.panels, runs, strict=True)]
    return replace(chart, panels=panels).with_notes(notes)


def delta_p_chart(
    models: TitledCurves,
    *,
    condition: str = "knockout",
    grouped_by: str = "knockout",
    verdict: Verdict = "all",
    named: Mapping[str, str] | None = None,
) -> Chart:
    """Mean ΔP of each pathway against layer.

    `models` holds a title and a curves table for each model. `named` gives the titles of more conditions, or other
    titles for ours.
    """
    chart = _pathway_chart(models, "delta_p", Axis(DELTA_P), condition, grouped_by, verdict, named)
    if all(panel.is_empty for panel in chart.panels):
        usual_range = Axis(DELTA_P, limits=(-100, 10))
        panels = [replace(panel, y=usual_range) for panel in chart.panels]
    else:
        panels = [panel if panel.is_empty else replace(panel, levels=[0]) for panel in chart.panels]
    return replace(chart, panels=panels)


def accuracy_chart(
    models: TitledCurves,
    *,
    grouped_by: str = "knockout",
    verdict: Verdict = "all",
    named: Mapping[str, str] | None = None,
) -> Chart:
    """The share of each pathway's original answers that are right, against layer."""
    return _pathway_chart(models, "accuracy", percent_axis(ACCURACY), grouped_by, grouped_by, verdict, named)


def _pathway_chart(
    models: TitledCurves,
    value: str,
    y: Axis,
    condition: str,
    grouped_by: str,
    verdict: Verdict,
    named: Mapping[str, str] | None,
) -> Chart:
    condition_titles = TITLES | dict(named or {})
    _check_condition("grouped_by", grouped_by, condition_titles)
    _check_condition("condition", condition, condition_titles)
    check_choice("verdict", verdict, get_args(Verdict))
    styles = PATHWAYS if grouped_by == "knockout" else _FLIP_GROUPS
    subtitles = _subtitles(condition_titles, condition, grouped_by, verdict)

    panels = []
    sets = []
    for model, curves in models:
        title = "\n".join([str(model), *subtitles])
        if curves.empty:
            panels.append(LinePanel(title, x=Axis("Layer", ticks="hidden"), y=y, why_empty=NO_PROBE))
            continue
        panel = line_panel(
            title,
            select(curves, condition, grouped_by=grouped_by, verdict=verdict),
            value,
            y=y,
            by="pathway",
            styles=styles,
            steps=curves["layer"].unique(),
            why_empty=_why_empty(curves, [condition, grouped_by]),
        )
        panels.append(panel)
        sets += [dataset for dataset in sets_in(curves) if dataset not in sets]
    return Chart(
        panels, legend=paired_legend(sets, styles), arrangement=Arrangement(max_columns=5, share_y=True)
    )


def _check_condition(option: str, condition: str, known: Iterable[str]) -> None:
    try:
        check_choice(option, condition, known)
    except AnchorlensError as error:
        advice = "A condition of your own is there once you have run intervene with that name."
        raise AnchorlensError(f"{error} {advice}") from None


def _subtitles(
    condition_titles: Mapping[str, str], condition: str, grouped_by: str, verdict: str
) -> list[str]:
    """A line for each way in which the chart differs from the main one."""
    lines = []
    if condition != "knockout" or grouped_by != "knockout":
        lines.append(condition_titles[condition])
    if grouped_by not in ("knockout", condition):
        lines.append(f"Grouped by flips under: {condition_titles[grouped_by]}")
    if verdict != "all":
        lines.append(f"The probe first said “{verdict}”")
    return lines


def _why_empty(curves: pd.DataFrame, needed_conditions: Sequence[str]) -> str:
    for condition in needed_conditions:
        if not (curves["condition"] == condition).any():
            return f"This run has no results for the condition {condition!r}. {_how_to_add(condition)}"
    return TOO_SMALL


def _how_to_add(condition: str) -> str:
    if condition == "random":
        return "It needs other tokens in the question to block, or room for a copy of the passage."
    if condition == RESTATED:
        return "It needs responses that restate the subject."
    if condition not in TITLES:
        return "Run intervene with that name first."
    return what_to_run("token_patch" if condition.startswith("token_patch") else condition)

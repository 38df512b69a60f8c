"""The figure of a comparison: for each set, the studies' accuracy, and their other measures by relative depth."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import pandas as pd

from anchorlens.analysis.comparison import Pairings, StudySet, study_sets
from anchorlens.analysis.sources import BY_LAYER, SOURCES
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.tables import build, of_type, usable
from anchorlens.visual.building import line_panel, percent_axis, point_panel
from anchorlens.visual.chart import (
    DASH_DOT,
    DASHED,
    DOTTED,
    SOLID,
    Arrangement,
    Axis,
    Chart,
    Key,
    Legend,
    LinePanel,
    Panel,
    Series,
    Style,
    Ticks,
)
from anchorlens.visual.lettering import shorten

_CURVE_COLUMNS = of_type(str, "measure") | of_type(float, "layer value low high n")
_DEPTH = Axis("Relative depth", limits=(0, 1.03), ticks=Ticks(["0", "0.5", "1"], positions=[0, 0.5, 1]))
_TITLES = {
    "auc": "Probe",
    "flip_rate": "Knockout",
    "answer": "Answer alone",
    "question": "Question alone",
    "match": "Their match",
}


def comparison_chart(pairings: Pairings, table: pd.DataFrame, studies: Sequence[str]) -> Chart:
    """`table` is the comparison's. Colour and dashes stand for the study, and a measure that none has gets no panel."""
    styles = {
        study: Style(dashes=dashes)
        for study, dashes in zip(studies, cycle([SOLID, DASHED, DOTTED, DASH_DOT]), strict=False)
    }
    curves = {
        name: {study_set.study: _curves(study_set) for study_set in study_sets(set_pairings)}
        for name, set_pairings in pairings.items()
    }
    all_curves = pd.concat([curve for by_study in curves.values() for curve in by_study.values()])
    measured = set(all_curves.dropna(subset="value")["measure"])
    measures = [measure for measure in _TITLES if measure in measured]

    panels: list[Panel] = []
    for name, by_study in curves.items():
        set_panels = [_accuracy_panel(table[table["dataset"] == name])]
        set_panels += [_depth_panel(measure, by_study, styles) for measure in measures]
        if len(curves) > 1:
            set_panels = [replace(panel, title=f"{shorten(name, 40)}\n{panel.title}") for panel in set_panels]
        panels += set_panels

    shown = [study for study in studies if any(study in by_study for by_study in curves.values())]
    return Chart(
        panels,
        heading=next(iter(curves)) if len(curves) == 1 else "",
        legend=Legend([[Key(study, dataset=study, style=styles[study])] for study in shown]),
        arrangement=Arrangement(max_columns=3, panel_size=(2.3, 1.4), side_margin=0.65),
        sets=studies,
    )


def _curves(study_set: StudySet) -> pd.DataFrame:
    """Each measure by layer, on all of the study's usable rows."""
    results = study_set.results
    blocks = []
    if study_set.has_probe:
        aucs = study_set.rows_of(results.controls["auc"])
        aucs = aucs[aucs["predictor"] == "probe"]
        blocks.append({"measure": "auc"} | _arrays(aucs, "auc", "auc_low", "auc_high"))
        examples = usable(study_set.examples)
        flips = study_set.flips(examples["id"])
        rate = Bootstrap(examples["group"]).rate(flips.to_numpy()).interval().scaled(100)
        blocks.append({"measure": "flip_rate", "layer": flips.columns.to_numpy()} | rate._asdict())
    if BY_LAYER in results.extras:
        for source, rows in study_set.rows_of(results.extras[BY_LAYER]).groupby("source"):
            blocks.append({"measure": source} | _arrays(rows, "share", "low", "high"))
    curves = build(blocks, _CURVE_COLUMNS)
    return curves.assign(dataset=study_set.study, n_layers=results.record["model"]["n_layers"])


def _arrays(rows: pd.DataFrame, value: str, low: str, high: str) -> dict[str, object]:
    names = {"layer": "layer", "value": value, "low": low, "high": high, "n": "n"}
    return {name: rows[column].to_numpy(float) for name, column in names.items()}


def _accuracy_panel(set_table: pd.DataFrame) -> Panel:
    return point_panel(
        "Accuracy",
        set_table.assign(dataset=set_table["study"]),
        "value",
        x=percent_axis("Right (%)"),
        by="measure",
        rows={"accuracy": ""},
        band=("low", "high"),
    )


def _depth_panel(measure: str, curves: Mapping[str, pd.DataFrame], styles: Mapping[str, Style]) -> LinePanel:
    # Each study has its own steps. On one list of them, the others' would be gaps in its line.
    series: list[Series] = []
    for study, study_curves in curves.items():
        rows = study_curves[study_curves["measure"] == measure]
        panel = line_panel("", rows, "value", y=Axis(), styles={"": styles[study]}, band=("low", "high"))
        for line in panel.series:
            depth = (line.steps + 1) / rows["n_layers"].iloc[0]  # the share of the layers that have run
            series.append(replace(line, steps=depth))

    levels: list[float] = []
    why_empty = "No probe."
    if measure in SOURCES:
        y = _share_axis(pd.concat(curves.values()))
        levels = [0, 1]
        why_empty = "Not measured, or no clear signal."
    elif measure == "auc":
        y = Axis("AUC", limits=(None, 1.01))
        levels = [0.5]
    else:
        y = percent_axis("Flips (%)")
    return LinePanel(
        _TITLES[measure], x=_DEPTH, y=y, series=series, levels=levels if series else [], why_empty=why_empty
    )


def _share_axis(curves: pd.DataFrame) -> Axis:
    """One scale for a set's three shares. Where the signal is faint, a band may leave the frame."""
    shares = [0.0, 1.0, *curves.loc[curves["measure"].isin(SOURCES), "value"].dropna()]
    return Axis("Share of signal", limits=(min(shares) - 0.15, max(shares) + 0.15))

"""Patches and knockouts against the layer that they were made in. The spans that are compared share a panel."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple, get_args

import pandas as pd

from anchorlens.analysis.heads import span_words
from anchorlens.analysis.sweeps import EVERY_QUERY, PATCHES, Sweep
from anchorlens.core.settings import Span
from anchorlens.stats.tables import split_by
from anchorlens.visual.building import empty_chart, line_panel, sets_in, split_legend
from anchorlens.visual.chart import DASH_DOT, DASHED, DOTTED, SOLID, Arrangement, Axis, Chart, Style
from anchorlens.visual.lettering import shorten
from anchorlens.visual.words import ANSWER_CHANGE, SITE_NAMES

_SOURCE_WORDS = {"donor": "from a donor", "mean": "set to its mean", "zero": "set to zero"}
_PATHWAY_WORDS = {"all": "", "Q": "Q-anchored examples", "A": "A-anchored examples"}
# Plain dashes come late: in the other charts they mean A-anchored.
_DASHES = (SOLID, DOTTED, DASH_DOT, (9, 2), (1, 3.5), (4, 1.2, 1, 1.2, 1, 1.2), DASHED)


class _PanelRows(NamedTuple):
    model: str
    key: dict[str, Any]  # the values of the sweep's `panel` columns
    pathway: str
    rows: pd.DataFrame


def sweeps_chart(
    sweep: Sweep, models: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str], by_pathway: bool = False
) -> Chart:
    """`models` holds a title and the paired curves of each model. `sets` fixes the colours, as in other charts."""
    pathways = ["Q", "A"] if by_pathway else ["all"]
    parts = []
    for model, curves in models:
        for key, rows in split_by(_named_and_sorted(sweep, curves), sweep.panel):
            for pathway in pathways:
                parts.append(_PanelRows(model, key, pathway, rows[rows["pathway"] == pathway]))
    if not parts:
        return empty_chart(sweep.table.capitalize(), "No example could be used for every span.")

    all_rows = pd.concat([part.rows for part in parts])
    line_names = all_rows.sort_values("span_order", kind="stable")["line"].unique()
    styles = {name: Style(name, dashes) for name, dashes in zip(line_names, cycle(_DASHES))}
    panels = []
    for part in parts:
        readout = part.key["readout"]
        panel = line_panel(
            _sweep_title(part),
            part.rows,
            "delta",
            y=Axis("ΔP" if readout == "probe" else ANSWER_CHANGE),
            by="line",
            styles=styles,
            step=sweep.layer,
            x_label=_layer_label(sweep, part.key),
            levels=[0],
            y_group=readout,  # so that panels can be compared by eye
        )
        panels.append(panel)

    shown_sets = sets_in(all_rows)
    max_columns = 3 if len(panels) % 3 == 0 and not by_pathway else 2
    return Chart(
        panels,
        legend=split_legend([dataset for dataset in dict.fromkeys(sets) if dataset in shown_sets], styles),
        arrangement=Arrangement(max_columns=max_columns, side_margin=0.9),
        sets=sets,
    )


def _named_and_sorted(sweep: Sweep, curves: pd.DataFrame) -> pd.DataFrame:
    """The curves with each line's name, in an order that does not depend on which sweep ran first."""
    spans = curves["span"].astype(str)
    if sweep is PATCHES:
        line_names = [f"{span_words(span).capitalize()} patch" for span in spans]
        panel_order = curves["site"].map(list(SITE_NAMES).index)
    else:
        line_names = [_knockout_name(*pair) for pair in zip(spans, curves["queries"], strict=True)]
        panel_order = curves["window"]
    span_order = [get_args(Span).index(span.split("+")[0]) for span in spans]
    named = curves.assign(line=line_names, span_order=span_order, panel_order=panel_order)
    return named.sort_values(
        ["readout", "read_layer", "panel_order"], ascending=[False, True, True], kind="stable"
    )


def _knockout_name(span: str, queries: str) -> str:
    name = f"{span_words(span).capitalize()} hidden"
    if queries == EVERY_QUERY:
        return name
    return f"{name} from the {span_words(queries)}"


def _layer_label(sweep: Sweep, key: dict[str, Any]) -> str:
    if sweep is PATCHES:
        return "Patched layer"
    return "Blocked layer" if key["window"] == 1 else "Centre of the window"


def _sweep_title(part: _PanelRows) -> str:
    lines = []
    subjects = [words for words in (part.model, _PATHWAY_WORDS[part.pathway]) if words]
    if subjects:
        lines.append(", ".join(subjects))
    lines.append(_edit_words(part.key, part.pathway))
    lines.append(f"n = {_sample_sizes(part.rows)}")
    if part.key.get("site") == "resid_post" and (part.rows["span"] == "answer").any():
        lines.append("The answer patch is a ceiling")
    return "\n".join(lines)


def _edit_words(key: dict[str, Any], pathway: str) -> str:
    if "site" in key:
        edit = f"{SITE_NAMES[key['site']]} {_SOURCE_WORDS[key['source']]}"
    elif key["window"] == 1:
        edit = "Knockout in one layer"
    else:
        edit = f"Knockout in up to {key['window']} layers"
    if key["readout"] == "probe":
        return f"{edit}, probe at layer {key['read_layer']}"
    if pathway != "all":
        return f"{edit}, pathways at layer {key['read_layer']}"
    return edit


def _sample_sizes(rows: pd.DataFrame) -> str:
    sizes = rows.groupby("dataset", sort=False)["n"].max()
    if len(sizes) <= 1:
        return f"{max(sizes, default=0):,}"
    return ", ".join(f"{n:,} ({shorten(str(dataset), 20)})" for dataset, n in sizes.items())

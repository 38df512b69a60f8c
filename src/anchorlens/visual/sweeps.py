"""Patches and knockouts against the layer that they were made in. The spans that are compared share a panel."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any, get_args

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anchorlens.analysis.heads import span_words
from anchorlens.analysis.sweeps import EVERY_QUERY, PATCHES, Sweep
from anchorlens.core.settings import Span
from anchorlens.stats.tables import split_by
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid, same_y
from anchorlens.visual.lettering import shorten
from anchorlens.visual.series import (
    DASH_DOT,
    DASHED,
    DOTTED,
    SOLID,
    Style,
    draw_lines,
    reference_line,
    set_colours,
    split_legend,
)

SITE_NAMES = {"resid_post": "Residual stream", "attn_out": "Attention output", "mlp_out": "MLP output"}
ANSWER_CHANGE = "Change in the answer's\nprobability (points)"
_SOURCES = {"donor": "from a donor", "mean": "set to its mean", "zero": "set to zero"}
_GROUPS = {"all": "", "Q": "Q-anchored examples", "A": "A-anchored examples"}
# Plain dashes come late: in the other figures they mean A-anchored.
_DASHES = (SOLID, DOTTED, DASH_DOT, (0, (9, 2)), (0, (1, 3.5)), (0, (4, 1.2, 1, 1.2, 1, 1.2)), DASHED)


def plot_sweeps(
    sweep: Sweep, runs: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str], by_pathway: bool = False
) -> Figure:
    """`runs` holds a title and the paired curves of each model. `sets` fixes the colours, as in other figures."""
    panels = [
        (heading, key, pathway, rows[rows["pathway"] == pathway])
        for heading, curves in runs
        for key, rows in split_by(_in_order(sweep, curves), sweep.panel)
        for pathway in (("Q", "A") if by_pathway else ("all",))
    ]
    if not panels:
        return empty_figure(sweep.table.capitalize(), "No example could be used for every span.")
    drawn = pd.concat([rows for *_, rows in panels]).sort_values("order", kind="stable")
    colours = {name: one for name, one in set_colours(sets).items() if name in set(drawn["dataset"])}
    styles = {line: Style(line, dash) for line, dash in zip(drawn["line"].unique(), cycle(_DASHES))}
    figure, all_axes = panel_grid(
        [_title(*panel) for panel in panels],
        legend=split_legend(colours, styles),
        max_columns=3 if len(panels) % 3 == 0 and not by_pathway else 2,
        beside=0.9,
    )
    first_panel: dict[str, Axes] = {}
    for axes, (_, key, _, rows) in zip(all_axes, panels, strict=True):
        same_y(axes, first_panel.setdefault(key["readout"], axes))  # so that panels can be compared by eye
        lines: dict[str, Any] = {"by": "line", "styles": styles, "colours": colours, "x": sweep.layer}
        draw_lines(axes, rows, "delta", layers=rows[sweep.layer], **lines)
        reference_line(axes)
        x = (
            "Patched layer"
            if sweep is PATCHES
            else "Blocked layer"
            if key["window"] == 1
            else "Centre of the window"
        )
        label_axes(axes, x, "ΔP" if key["readout"] == "probe" else ANSWER_CHANGE)
    return figure


def _in_order(sweep: Sweep, curves: pd.DataFrame) -> pd.DataFrame:
    """With each line's name, and an order that does not depend on which sweep ran first."""
    spans = curves["span"].astype(str)
    line = spans.map(span_words).astype(str).str.capitalize()
    if sweep is PATCHES:
        line, place = line + " patch", curves["site"].map(list(SITE_NAMES).index)
    else:
        looking = [
            " hidden" + f" from the {span_words(one)}" * (one != EVERY_QUERY) for one in curves["queries"]
        ]
        line, place = line + pd.Series(looking, index=line.index, dtype=str), curves["window"]
    order = spans.map(lambda names: get_args(Span).index(names.split("+")[0]))
    named = curves.assign(line=line, order=order, place=place)
    return named.sort_values(["readout", "read_layer", "place"], ascending=[False, True, True], kind="stable")


def _title(heading: str, key: dict[str, Any], pathway: str, rows: pd.DataFrame) -> str:
    if "site" in key:
        edit = f"{SITE_NAMES[key['site']]} {_SOURCES[key['source']]}"
    else:
        edit = "Knockout in one layer" if key["window"] == 1 else f"Knockout in up to {key['window']} layers"
    if key["readout"] == "probe":
        edit += f", probe at layer {key['read_layer']}"
    elif pathway != "all":
        edit += f", pathways at layer {key['read_layer']}"
    sizes = rows.groupby("dataset", sort=False)["n"].max()
    counts = ", ".join(
        f"{n:,}" + f" ({shorten(str(name), 20)})" * (len(sizes) > 1) for name, n in sizes.items()
    )
    is_ceiling = key.get("site") == "resid_post" and (rows["span"] == "answer").any()
    who = ", ".join(filter(None, [heading, _GROUPS[pathway]]))
    parts = [who, edit, f"n = {counts or 0}", "The answer patch is a ceiling" * bool(is_ceiling)]
    return "\n".join(filter(None, parts))

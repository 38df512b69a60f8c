"""The maps of a model's inside: heads by layer, and a causal trace's token roles by layer."""

from dataclasses import replace
from typing import Any

import pandas as pd

from anchorlens.analysis import causal
from anchorlens.analysis.heads import circuit_words, top_heads
from anchorlens.stats.tables import split_by
from anchorlens.visual.building import empty_chart, floats, line_panel, signed_limits, split_legend
from anchorlens.visual.chart import DOTTED, Arrangement, Axis, BlankPanel, Chart, HeatMap, Panel, Style, Ticks
from anchorlens.visual.words import SITE_NAMES

_VERDICT_NAMES = {"right": "Probe said “right”", "wrong": "Probe said “wrong”", "all": "All examples"}
_VERDICT_COLOURS = {"right": "#332288", "wrong": "#999933", "all": "#332288"}
_HEAD_CHOICES = {"top": Style("Top heads"), "random": Style("Random heads", DOTTED)}
_N_BOXED_HEADS = 3


def heads_chart(model: str, heads: pd.DataFrame, curves: pd.DataFrame) -> Chart:
    """One circuit. Each set has a row: a map for each verdict, then the held-out check."""
    if heads.empty:
        return empty_chart("Heads", "No example has this span.")
    circuit = heads.iloc[0]
    if circuit["readout"] == "probe":
        verdicts = ["right", "wrong"]
        value_label = "Effect on the probe's logit"
    else:
        verdicts = ["all"]
        value_label = "Effect on log-probability"

    panels = []
    for dataset in heads["dataset"].unique():
        set_rows = heads[(heads["dataset"] == dataset) & heads["verdict"].isin(verdicts)]
        # One scale, so that the verdicts can be compared.
        value_limits = signed_limits(floats(set_rows["effect"]))
        for verdict in verdicts:
            rows = set_rows[set_rows["verdict"] == verdict]
            panels.append(_head_map(rows, dataset, verdict, value_label, value_limits))
        panels.append(_held_out_panel(curves[curves["dataset"] == dataset], dataset))

    colours = {_VERDICT_NAMES[verdict]: _VERDICT_COLOURS[verdict] for verdict in verdicts}
    panel_width = 2.0 if heads["head"].max() < 16 else 3.0
    return Chart(
        panels,
        heading=f"{model}: heads that carry {circuit_words(circuit)}",
        legend=split_legend(list(colours), _HEAD_CHOICES),
        arrangement=Arrangement(
            max_columns=len(verdicts) + 1, panel_size=(panel_width, 2.4), side_margin=1.4
        ),
        colours=colours,
    )


def _head_map(
    rows: pd.DataFrame, dataset: str, verdict: str, value_label: str, value_limits: tuple[float, float]
) -> Panel:
    strongest = top_heads(rows, _N_BOXED_HEADS)
    head_names = ", ".join(f"{layer}.{head}" for layer, head in strongest)
    n_examples = max(rows["n"], default=0)
    title = f"{dataset}\n{_VERDICT_NAMES[verdict]}, n = {n_examples:,}\nTop heads: {head_names or 'none'}"
    if rows.empty:
        return BlankPanel(title, dataset=dataset, why_empty="No example has this verdict.")
    return HeatMap(
        title,
        x=Axis("Head"),
        y=Axis("Layer"),
        values=floats(rows.pivot(index="layer", columns="head", values="effect")),
        value_label=value_label,
        value_limits=value_limits,
        boxed=strongest,
        dataset=dataset,
    )


def _held_out_panel(curves: pd.DataFrame, dataset: str) -> Panel:
    # The panel is about one set, so here the colours tell the verdicts apart.
    by_verdict = curves.assign(dataset=curves["verdict"].map(_VERDICT_NAMES))
    panel = line_panel(
        f"{dataset}\nKnocked out together,\non held-out examples",
        by_verdict,
        "share",
        y=Axis("Share of the full effect", limits=_share_limits(curves)),
        by="heads",
        styles=_HEAD_CHOICES,
        band=("low", "high"),
        step="k",
        why_empty="Too few examples, or no clear effect to divide.",
    )
    head_counts = sorted(set(curves["k"]))
    x = Axis(
        "Number of heads",
        limits=(0.9, 1.1 * max(head_counts, default=1)),
        ticks=Ticks([str(count) for count in head_counts], positions=head_counts),
        log=True,
    )
    return replace(panel, x=x, levels=[] if panel.is_empty else [0, 1], dataset=dataset)


def _share_limits(curves: pd.DataFrame) -> tuple[float, float]:
    """A faint effect has a band so wide that it would flatten the lines. Only such a band leaves the frame."""
    shares = pd.Series([0, 1, *curves["share"]])
    with_bands = pd.Series([*shares, *curves["low"], *curves["high"]])
    shown = with_bands.clip(shares.min() - 1, shares.max() + 1)
    return shown.min() - 0.1, shown.max() + 0.1


def causal_trace_chart(model: str, means: pd.DataFrame) -> Chart:
    """A heat map for each set and site."""
    if means.empty:
        return empty_chart("Causal trace", "No example has a subject to corrupt.")
    traces = split_by(means.sort_values("dataset", kind="stable"), causal.KEYS)
    panels = [_trace_map(key, rows) for key, rows in traces]
    max_columns = 1 if len(panels) < 4 else 2
    return Chart(
        panels,
        heading=f"{model}: what returns when one clean activation is restored",
        arrangement=Arrangement(max_columns=max_columns, panel_size=(3.9, 1.45), side_margin=2.6),
    )


def _trace_map(key: dict[str, Any], rows: pd.DataFrame) -> HeatMap:
    effects = floats(rows.pivot(index="role", columns="layer", values="effect").loc[list(causal.ROLES)])
    sample_sizes = rows.groupby("role")["n"].max()
    role_labels = []
    for role, words in causal.ROLES.items():
        short_words = words.removesuffix(" tokens").removesuffix(" token")
        role_labels.append(f"{short_words} ({sample_sizes[role]:,})")
    x_label = "Restored layer" if key["window"] == 1 else f"Centre of {key['window']} restored layers"
    return HeatMap(
        _trace_title(key, rows.iloc[0]),
        x=Axis(x_label),
        y=Axis("Token (n)", ticks=Ticks(role_labels)),
        values=effects,
        value_label="Gain (points)",
        value_limits=signed_limits(effects),
        first_row_on_top=True,
        dataset=key["dataset"],
    )


def _trace_title(key: dict[str, Any], row: pd.Series) -> str:
    readout = f"Verdict at layer {key['read_layer']}" if key["readout"] == "probe" else "Answer"
    return (
        f"{key['dataset']}: {SITE_NAMES[key['site']]}\n"
        f"{readout}: {row['clean']:.1f}% clean, {row['corrupted']:.1f}% with noise of {key['noise']:g}σ"
    )

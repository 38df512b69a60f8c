"""Charts for one prompt."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.building import empty_chart, exact_series, floats, largest_magnitude, signed_limits
from anchorlens.visual.chart import (
    DASHED,
    Arrangement,
    Axis,
    Chart,
    HeatMap,
    Key,
    Legend,
    LinePanel,
    Series,
    Style,
    Ticks,
)
from anchorlens.visual.colours import PALETTE
from anchorlens.visual.lettering import shorten, show_whitespace
from anchorlens.visual.words import ANSWER_CHANGE, KNOCKOUT_NAMES

_PASS_COLOURS = {"Clean": PALETTE[0], "Knocked out": PALETTE[1]}
_CLEAN = Style(dashes=DASHED, marker_size=6)
_KNOCKED_OUT = Style(mark_every_step=True)
_MOST_TOKEN_LABELS = 120
_MOST_LAYER_LABELS = 10


def knockout_windows_chart(table: pd.DataFrame, block: str = "question") -> Chart:
    """The answer's probability when attention is blocked in a window of layers, against its centre."""
    if table.empty:
        return empty_chart("Knockout", "No layer was knocked out.")
    window = int((table["last_layer"] - table["first_layer"]).max()) + 1
    if window == 1:
        title = f"{KNOCKOUT_NAMES[block]} in one layer at a time"
        x_label = "Layer"
    else:
        title = f"{KNOCKOUT_NAMES[block]} in windows of up to {window} layers"
        x_label = "Layer at the centre of the window"
    highest = np.nanmax(floats(table[["before", "after"]]))
    panel = LinePanel(
        title,
        x=Axis(x_label),
        y=Axis("Probability of the answer", limits=(0, 1.08 * highest or 1)),
        series=_both_passes(table, clean="before", knocked_out="after"),
    )
    return _passes_chart(panel)


def probe_scores_chart(table: pd.DataFrame, about: str = "") -> Chart:
    """One example's probe score by layer, clean and knocked out, with its Q-anchored layers shaded."""
    if table.empty:
        return empty_chart("Probe scores", "This example has no probe scores.")
    title = "The probe's verdict by layer"
    if about:
        title += f"\n{about}"
    panel = LinePanel(
        title,
        x=Axis("Layer"),
        y=Axis("Probe's P(right)", limits=(-0.03, 1.03)),
        series=_both_passes(table, clean="p_clean", knocked_out="p_after"),
        levels=[0.5],
        shaded=sorted(table.loc[table["pathway"].isin(["Q"]), "layer"]),
    )
    return _passes_chart(panel, more_keys=[Key("The verdict flips", sample="shade")])


def _both_passes(table: pd.DataFrame, *, clean: str, knocked_out: str) -> list[Series]:
    table = table.sort_values("layer")
    layers = floats(table["layer"])
    return [
        exact_series("Clean", _CLEAN, layers, floats(table[clean])),
        exact_series("Knocked out", _KNOCKED_OUT, layers, floats(table[knocked_out])),
    ]


def _passes_chart(panel: LinePanel, more_keys: Sequence[Key] = ()) -> Chart:
    keys = [Key(series.dataset, dataset=series.dataset, style=series.style) for series in panel.series]
    legend = Legend([[key] for key in (*keys, *more_keys)])
    return Chart([panel], legend=legend, arrangement=Arrangement(side_margin=0.9), colours=_PASS_COLOURS)


def patch_map_chart(table: pd.DataFrame, *, title: str, reading: str = "probability") -> Chart:
    """The change in the `reading` when one position, or one head, is patched at one layer."""
    if table.empty:
        return empty_chart(title, "No position was patched.")
    change = table["after"] - table["before"]
    if reading == "probability":
        table = table.assign(change=100 * change)
        value_label = ANSWER_CHANGE
    else:
        table = table.assign(change=change)
        value_label = f"Change in the {reading}"
    if "head" in table:
        return _signed_heads_chart(table, "change", title, value_label)

    by_position = table.pivot(index="layer", columns="position", values="change")
    tokens = table.drop_duplicates("position").set_index("position")["token"]
    token_labels = []
    for position in by_position.columns:
        token_labels.append(f"{shorten(show_whitespace(tokens[position]), 18)}  {position}")
    token_ticks = Ticks(token_labels, rotation=90, at_most=_MOST_TOKEN_LABELS, make_room=True)
    layer_ticks = Ticks([str(layer) for layer in by_position.index], at_most=_MOST_LAYER_LABELS)
    changes = floats(by_position)
    panel = HeatMap(
        title,
        x=Axis("Patched token and its position", ticks=token_ticks),
        y=Axis("Patched layer", ticks=layer_ticks),
        values=changes,
        value_label=value_label,
        value_limits=signed_limits(changes),
    )
    return Chart([panel], arrangement=Arrangement(panel_size=(3.6, 3.3), side_margin=1.9, bottom_margin=0.5))


def head_map_chart(clean: Float[np.ndarray, "layer head"]) -> Chart:
    """How much each head attends from the answer to the question."""
    weights = np.asarray(clean, dtype=float)
    if weights.ndim != 2 or not weights.size:
        raise AnchorlensError(f"A head map needs an array of shape [layer, head], not {list(weights.shape)}.")
    panel = HeatMap(
        "Attention from the answer to the question",
        x=Axis("Head"),
        y=Axis("Layer"),
        values=weights,
        value_label="Attention weight",
        value_limits=(0, largest_magnitude(weights)),
        colour_map="Blues",
    )
    return _chart_sized_for_heads(panel)


def head_effects_chart(table: pd.DataFrame, read_layer: int | None, block: str = "question") -> Chart:
    """What the knockout does in each head alone."""
    readout = "answer's log-probability" if read_layer is None else f"probe's logit at layer {read_layer}"
    title = f"{KNOCKOUT_NAMES[block]} in one head at a time"
    return _signed_heads_chart(table, "effect", title, f"Change in the\n{readout}")


def _signed_heads_chart(table: pd.DataFrame, value: str, title: str, value_label: str) -> Chart:
    values = floats(table.pivot(index="layer", columns="head", values=value))
    panel = HeatMap(
        title,
        x=Axis("Head"),
        y=Axis("Layer"),
        values=values,
        value_label=value_label,
        value_limits=signed_limits(values),
    )
    return _chart_sized_for_heads(panel)


def _chart_sized_for_heads(panel: HeatMap) -> Chart:
    n_layers, n_heads = panel.values.shape
    width = float(np.clip(0.12 * n_heads, 3.6, 7))
    height = float(np.clip(0.06 * n_layers, 3.3, 6))
    return Chart([panel], arrangement=Arrangement(panel_size=(width, height), side_margin=1.9))

"""Which heads carry a span to the readout: the maps, their checks and their chart. head_search.py has the method."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.errors import check_choice
from anchorlens.core.results import Results, Tables
from anchorlens.core.settings import check_integer, settle
from anchorlens.patching.head_search import HeadSearch, ranking
from anchorlens.patching.measured import (
    BLOCKING_COLUMNS,
    EVERY_QUERY,
    Blocking,
    notes_on_read_probes,
    span_words,
)
from anchorlens.pipeline.analysis import Exhibit
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.estimates import quotient, ratio
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.pathways import says_right
from anchorlens.stats.tables import build, from_rows, of_type, split_by, to_wide, usable
from anchorlens.visual.building import empty_chart, floats, line_panel, signed_limits, split_legend
from anchorlens.visual.chart import DOTTED, Arrangement, Axis, BlankPanel, Chart, HeatMap, Panel, Style, Ticks

CIRCUIT = ("span", "queries", "readout", "read_layer")
KEYS = ("dataset", *CIRCUIT)
MOST_SHORTFALL = 0.05
LEAST_AGREEMENT = 0.9
_ROUNDING = 1e-4  # of a logit or a log-probability

_MAP_COLUMNS = (
    of_type(str, "dataset verdict")
    | of_type("int64", "layer head")
    | of_type(float, "effect low high exact held_out full steps")
    | {"n": "int64"}
    | BLOCKING_COLUMNS
)
_SCORE_COLUMNS = (
    of_type("string", "dataset id verdict")
    | of_type("Int64", "half k")
    | of_type(float, "clean full total top random")
    | BLOCKING_COLUMNS
    | of_type("string", "group skipped")
)
_CURVE_COLUMNS = (
    of_type(str, "dataset verdict heads")
    | {"k": "int64"}
    | of_type(float, "share low high")
    | {"n": "int64"}
    | BLOCKING_COLUMNS
)
# Each example's own map, with a [layer, head] array in a cell. It serves `by=`, and is too large to save.
_EXAMPLE_MAP_COLUMNS = (
    of_type("string", "dataset id verdict group")
    | of_type(float, "full steps")
    | of_type(object, "effects exact chosen_elsewhere")
    | BLOCKING_COLUMNS
)

_VERDICT_NAMES = {"right": "Probe said “right”", "wrong": "Probe said “wrong”", "all": "All examples"}
_VERDICT_COLOURS = {"right": "#332288", "wrong": "#999933", "all": "#332288"}
_HEAD_CHOICES = {"top": Style("Top heads"), "random": Style("Random heads", DOTTED)}
_N_BOXED_HEADS = 3


@dataclass(frozen=True, kw_only=True)
class Heads(Blocking):
    name = "heads"
    order = 22
    tables = {"head_scores": KEYS, "heads": KEYS}
    summaries = ("head_curves",)
    result = "heads"
    title = "Heads that carry"
    caption = (
        "Each cell is one head's part of the full knockout's effect. The lines check the map: the top heads are "
        "chosen on half of the examples, and knocked out together in the other half. At 1 they do as much "
        "as all heads. They can do more, because some heads push the other way."
    )

    top: int
    exact: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, top=check_integer("top", self.top, 1))
        check_choice("exact", self.exact, (False, True))

    def run(self, examples: ExampleSet) -> Tables:
        measure = self.measure(examples)
        passes, skipped = examples.prepare(self.prepare(examples))
        examples.say_lacking(self.span)
        examples.say_skipped("the search for heads", skipped)
        verdicts = np.full(len(examples.rows), "all")
        if measure.probes:
            p_clean = examples.under_knockout("p_clean")[:, measure.layers[-1]]
            verdicts = np.where(says_right(p_clean), "right", "wrong")

        circuit = self.span_columns | measure.columns
        scores: list[dict[str, Any]] = [
            circuit | examples.identify(row) | {"skipped": reason} for row, reason in skipped.items()
        ]
        maps: list[dict[str, Any]] = []
        for verdict in sorted(set(verdicts[list(passes)].tolist())):
            rows = [row for row in passes if verdicts[row] == verdict]
            searcher = HeadSearch(examples, measure, {row: passes[row] for row in rows})
            search = searcher.run(self.top, self.exact)
            for index, row in enumerate(rows):
                shared: dict[str, Any] = (
                    circuit | examples.identify(row) | {"verdict": verdict, "full": search.full[index]}
                )
                arrays = {
                    name: getattr(search, name)[index].reshape(searcher.shape)
                    for name in ("effects", "exact", "chosen_elsewhere")
                }
                maps.append(shared | arrays | {"steps": search.steps[index]})
                shared |= {
                    "half": search.halves[index],
                    "clean": search.clean[index],
                    "total": search.effects[index].sum(),
                }
                for size, top, by_chance in zip(
                    search.sizes, search.top[index], search.random[index], strict=True
                ):
                    scores.append(shared | {"k": size, "top": top, "random": by_chance})
        example_maps = from_rows(maps, _EXAMPLE_MAP_COLUMNS)
        return {
            "heads": mean_maps(example_maps),
            "head_scores": from_rows(scores, _SCORE_COLUMNS),
            "example_maps": example_maps,
        }

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        return {"head_curves": head_curves(results.extras["head_scores"])}

    @classmethod
    def warnings(cls, results: Results) -> Iterable[str]:
        return about_heads(results.extras["heads"]) if "heads" in results.extras else ()

    @classmethod
    def chart(cls, results: Results) -> Chart:
        """One circuit. A figure that is split has only the tables by example, from which its maps follow."""
        extras = results.extras
        if "heads" in extras:
            return _circuit_chart(results, extras["heads"], extras["head_curves"])
        chart = _circuit_chart(results, mean_maps(extras["example_maps"]), extras["head_curves"])
        return chart.with_notes(
            ["The lines knock out the top heads of the whole set, and not each group's own."]
        )

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        if not cls.can_chart(results):
            return
        for circuit, heads in split_by(results.extras["heads"], CIRCUIT):
            curves = results.extras["head_curves"].merge(heads[list(KEYS)].drop_duplicates())
            title = f"{cls.title} {circuit_words(circuit)}"
            yield Exhibit(title, cls.caption, _circuit_chart(results, heads, curves))


def mean_maps(example_maps: pd.DataFrame) -> pd.DataFrame:
    """A row for each set, verdict and head."""
    blocks = []
    for key, rows in split_by(example_maps, (*KEYS, "verdict")):
        shape = rows["effects"].iloc[0].shape
        effects, exact, chosen = (
            np.stack(rows[name].tolist()).reshape(len(rows), -1)
            for name in ("effects", "exact", "chosen_elsewhere")
        )
        layer, head = np.indices(shape).reshape(2, -1)
        interval = Bootstrap(rows["group"]).mean(effects).interval()
        by_head = {
            "layer": layer,
            "head": head,
            "effect": effects.mean(0),
            "low": interval.low,
            "high": interval.high,
            "exact": exact.mean(0),
            "held_out": ratio(np.where(chosen, exact, 0).sum(0), chosen.sum(0)),
        }
        blocks.append(
            key | by_head | {"full": rows["full"].mean(), "steps": rows["steps"].mean(), "n": len(rows)}
        )
    return build(blocks, _MAP_COLUMNS)


def top_heads(heads: pd.DataFrame, k: int) -> list[tuple[int, int]]:
    """The first `k` (layer, head) pairs of one map's rows."""
    first = heads.iloc[ranking(heads["effect"].to_numpy())[:k]]
    return list(zip(first["layer"].tolist(), first["head"].tolist(), strict=True))


def head_curves(scores: pd.DataFrame) -> pd.DataFrame:
    """The share of the full knockout's effect that k heads give, where that effect is clearly not 0."""
    blocks = []
    for key, rows in split_by(usable(scores), (*KEYS, "verdict")):
        examples = rows.drop_duplicates("id")
        bootstrap = Bootstrap(examples["group"])
        sign = np.sign(examples["full"].mean())
        for heads in ("top", "random"):
            by_k = to_wide(rows, heads, examples["id"], "k")
            full = np.broadcast_to(examples[["full"]].to_numpy(), by_k.shape)
            share = quotient(bootstrap.mean(sign * by_k.to_numpy()), bootstrap.mean(sign * full))
            estimate = {"share": share.value, "low": share.low, "high": share.high, "n": share.n}
            blocks.append(key | estimate | {"heads": heads, "k": by_k.columns.to_numpy(int)})
    return build(blocks, _CURVE_COLUMNS)


def head_checks(heads: pd.DataFrame) -> pd.DataFrame:
    """One row per map. `agreement` is the cosine between the effects and the exact knockouts, where both are known."""
    checks = []
    for key, rows in split_by(heads, (*KEYS, "verdict")):
        effect, exact = rows.dropna(subset="exact")[["effect", "exact"]].to_numpy().T
        agreement = float(ratio(effect @ exact, np.sqrt((effect @ effect) * (exact @ exact))))
        checks.append(
            key
            | {name: rows[name].iloc[0] for name in ("n", "steps", "full")}
            | {"total": rows["effect"].sum(), "checked": len(exact), "agreement": agreement}
            | {"has_intervals": rows["low"].notna().any()}
        )
    return pd.DataFrame(checks)


def about_heads(heads: pd.DataFrame) -> Iterator[str]:
    """A sentence for each check that a map fails."""
    for row in head_checks(heads).to_dict("records"):
        verdict = "" if row["verdict"] == "all" else f", “{row['verdict']}” verdicts"
        name = f"{row['dataset']}{verdict}, heads that carry {circuit_words(row)}"
        if abs(row["total"] - row["full"]) > max(MOST_SHORTFALL * abs(row["full"]), _ROUNDING):
            yield (
                f"{name}: the effects do not add up. Their sum is {row['total']:.3g}, and the full knockout "
                f"gives {row['full']:.3g}."
            )
        if row["agreement"] < LEAST_AGREEMENT:
            yield (
                f"{name}: the effects disagree with the exact knockouts of {row['checked']} heads (cosine "
                f"{row['agreement']:.2f}). The heads may stand in for each other. exact=True checks them all."
            )
        if not row["has_intervals"]:
            yield f"{name}: n = {row['n']} is too few for intervals or a held-out check."


def circuit_words(key: Any) -> str:
    """As in "the subject to the probe at layer 12"."""
    through = "" if key["queries"] == EVERY_QUERY else f" through the {span_words(key['queries'])}"
    end = (
        f"the probe at layer {key['read_layer']}" if key["readout"] == "probe" else "the answer's probability"
    )
    return f"the {span_words(key['span'])}{through} to {end}"


def _circuit_chart(results: Results, heads: pd.DataFrame, curves: pd.DataFrame) -> Chart:
    notes = [*notes_on_read_probes(results, heads), *about_heads(heads)]
    return heads_chart(results.model_name, heads, curves).with_notes(notes)


def heads_chart(model: str, heads: pd.DataFrame, curves: pd.DataFrame) -> Chart:
    """One circuit. Each set has a row: a map for each verdict, then the held-out check."""
    if heads.empty:
        return empty_chart("Heads", "No example has this span.")
    circuit = heads.iloc[0]
    if circuit["readout"] == "probe":
        verdicts = ["right", "wrong"]
        value_label = "Effect on the probe's logit"
        score = "probe's logit (the log-odds of “right”)"
    else:
        verdicts = ["all"]
        value_label = "Effect on log-probability"
        score = "answer's log-probability"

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
        [replace(panel, reads_probe=circuit["readout"] == "probe") for panel in panels],
        heading=f"{model}: heads that carry {circuit_words(circuit)}",
        legend=split_legend(list(colours), _HEAD_CHOICES),
        definitions=[
            f"Red heads lower the {score} when they are knocked out, and blue ones raise it. Head 12.3 is head 3 of "
            "layer 12. The top heads are framed: they go furthest in the direction of the full knockout."
        ],
        why_missing="there are too few examples, or no clear effect to divide",
        arrangement=Arrangement(
            max_columns=len(verdicts) + 1, panel_size=(panel_width, 2.4), side_margin=1.4
        ),
        colours=colours,
    )


def _head_map(
    rows: pd.DataFrame, dataset: str, verdict: str, value_label: str, value_limits: tuple[float, float]
) -> Panel:
    strongest = top_heads(rows, _N_BOXED_HEADS)
    n_examples = max(rows["n"], default=0)
    title = f"{dataset}\n{_VERDICT_NAMES[verdict]}, n = {n_examples:,}\nTop heads: {_named(strongest)}"
    if rows.empty:
        return BlankPanel(title, dataset=dataset, why_empty="No example has this verdict.")
    if opposing := _larger_opposing_heads(rows, _N_BOXED_HEADS):
        more = ", …" if len(opposing) > _N_BOXED_HEADS else ""
        title += f"\nLarger, but the other way:\n{_named(opposing[:_N_BOXED_HEADS])}{more}"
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


def _larger_opposing_heads(heads: pd.DataFrame, k: int) -> list[tuple[int, int]]:
    """The heads that only their sign keeps out of the top `k`, largest first."""
    ranked = heads.iloc[ranking(heads["effect"].to_numpy())]
    weakest_of_top = ranked["effect"].iloc[:k].abs().min()
    others = ranked.iloc[k:].iloc[::-1]
    larger = others[others["effect"].abs() > weakest_of_top]
    return list(zip(larger["layer"].tolist(), larger["head"].tolist(), strict=True))


def _named(heads: list[tuple[int, int]]) -> str:
    return ", ".join(f"{layer}.{head}" for layer, head in heads) or "none"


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

"""Figures of whole runs: each says what was knocked out, and warns of a probe that is near chance."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis import heads
from anchorlens.analysis.sources import BY_LAYER
from anchorlens.analysis.summary import regrouped
from anchorlens.analysis.sweeps import Sweep
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results
from anchorlens.report.caveats import about_answer_shares, about_probes
from anchorlens.stats.tables import SOURCE_COLUMNS, empty
from anchorlens.visual import controls
from anchorlens.visual.circuits import plot_causal_trace, plot_heads
from anchorlens.visual.curves import KNOCKOUTS
from anchorlens.visual.detectors import plot_transfer
from anchorlens.visual.layout import add_notes
from anchorlens.visual.sources import plot_sources
from anchorlens.visual.sweeps import plot_sweeps


def title(results: Results) -> str:
    return PurePath(results.record["model"]["name"]).name


def knockout_title(results: Results) -> str:
    return KNOCKOUTS[results.block]


def with_warnings(figure: Figure, results: Results, datasets: Iterable[str] | None = None) -> Figure:
    """`datasets` are those that the figure shows, by default all."""
    weak = about_probes(results)
    shown = weak.keys() if datasets is None else set(datasets)
    return add_notes(figure, [text for name, text in weak.items() if name in shown])


def control_panels(name: str, results: Results) -> Figure:
    if name == "transfer":
        return plot_transfer(results.extras[name])
    table, labels = (
        results.controls.get(name, results.curves),
        [knockout_title(results)] * (name == "flip_rates"),
    )
    return with_warnings(getattr(controls, f"plot_{name}")(table, *labels), results)


def source_panels(panels: Sequence[tuple[str, Results]]) -> Figure:
    tables, notes = [], []
    for heading, results in panels:
        own = results.extras.get(BY_LAYER, empty(SOURCE_COLUMNS))
        found = [*about_probes(results).items(), *about_answer_shares(results).items()]
        notes += [
            f"{heading}, " * (len(panels) > 1) + text for name, text in found if name in set(own["dataset"])
        ]
        tables.append((heading, own))
    return add_notes(plot_sources(tables, [name for _, one in panels for name in one.probed()]), notes)


def sweep_panels(
    sweep: Sweep, panels: Sequence[tuple[str, Results, pd.DataFrame]], *, by_pathway: bool = False
) -> Figure:
    """`panels` holds a title, a run and its rows of the sweep's table. A set that lacks a span is named."""
    curves, notes = [], []
    for heading, results, table in panels:
        if by_pathway and table["pathway"].isna().all():
            raise AnchorlensError(f"{heading} has no probe for these sets, and so no pathways.")
        curves.append((heading, own := sweep.paired_curves(table)))
        found = _probe_notes(results, table) if by_pathway or (table["readout"] == "probe").any() else []
        lacking = table[["dataset", "span"]].drop_duplicates().merge(own, how="left").query("n.isna()")
        found += [f"{row.dataset}: no example is drawn for the {row.span}." for row in lacking.itertuples()]
        notes += [f"{heading}, " * (len(panels) > 1) + text for text in found]
    sets = [name for _, one, table in panels for name in (*one.probed(), *table["dataset"].unique())]
    return add_notes(plot_sweeps(sweep, curves, sets, by_pathway), notes)


def head_panels(results: Results, tables: Mapping[str, pd.DataFrame]) -> Figure:
    """One circuit, from its rows by head and by example."""
    table = tables[heads.HEADS]
    figure = plot_heads(title(results), table, heads.head_curves(tables[heads.SCORES]))
    return add_notes(
        figure, [*_probe_notes(results, table.query("readout == 'probe'")), *heads.about_heads(table)]
    )


def causal_panels(results: Results, means: pd.DataFrame) -> Figure:
    notes = _probe_notes(results, means.query("readout == 'probe'"))
    return add_notes(plot_causal_trace(title(results), means), notes)


def _probe_notes(results: Results, table: pd.DataFrame) -> list[str]:
    return [text for name, text in about_probes(results).items() if (table["dataset"] == name).any()]


def plot_panels(plot: Callable[..., Figure], panels: Sequence[tuple[str, Results]], **options: str) -> Figure:
    """ΔP or accuracy. Curves for a grouping that is not stored are computed now."""
    grouped_by = options.get("grouped_by", "knockout")
    condition, tables, notes, named = options.get("condition", grouped_by), [], [], dict[str, str]()
    for heading, results in panels:
        curves = results.curves
        if not ((curves["condition"] == condition) & (curves["grouped_by"] == grouped_by)).any():
            curves = pd.concat([curves, regrouped(results.examples, results.effects, condition, grouped_by)])
        notes += [f"{heading}, " * (len(panels) > 1) + text for text in about_probes(results).values()]
        named |= {name: name for name in results.interventions}
        if (blocked := knockout_title(results)) != KNOCKOUTS["question"]:
            heading, named["knockout"] = f"{heading}\n{blocked}", "Knockout"
        tables.append((heading, curves))
    return add_notes(plot(tables, named=named, **options), notes)

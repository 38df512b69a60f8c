"""Figures of whole runs: each says what was knocked out, and warns of a probe that is near chance."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath

import pandas as pd

from anchorlens.analysis import heads
from anchorlens.analysis.sources import BY_LAYER
from anchorlens.analysis.summary import regrouped
from anchorlens.analysis.sweeps import Sweep
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results
from anchorlens.report.caveats import about_answer_shares, about_probes
from anchorlens.stats.tables import SOURCE_COLUMNS, empty
from anchorlens.visual import controls
from anchorlens.visual.chart import Chart
from anchorlens.visual.circuits import causal_trace_chart, heads_chart
from anchorlens.visual.curves import KNOCKOUTS
from anchorlens.visual.detectors import transfer_chart
from anchorlens.visual.sources import sources_chart
from anchorlens.visual.sweeps import sweeps_chart


def title(results: Results) -> str:
    return PurePath(results.record["model"]["name"]).name


def knockout_title(results: Results) -> str:
    return KNOCKOUTS[results.block]


def with_warnings(chart: Chart, results: Results, datasets: Iterable[str] | None = None) -> Chart:
    """`datasets` are those that the figure shows, by default all."""
    weak = about_probes(results)
    shown = weak.keys() if datasets is None else set(datasets)
    return chart.with_notes([text for name, text in weak.items() if name in shown])


def control_panels(name: str, results: Results) -> Chart:
    if name == "transfer":
        return transfer_chart(results.extras[name])
    table, labels = (
        results.controls.get(name, results.curves),
        [knockout_title(results)] * (name == "flip_rates"),
    )
    return with_warnings(getattr(controls, f"{name}_chart")(table, *labels), results)


def source_panels(panels: Sequence[tuple[str, Results]]) -> Chart:
    tables, notes = [], []
    for heading, results in panels:
        own = results.extras.get(BY_LAYER, empty(SOURCE_COLUMNS))
        found = [*about_probes(results).items(), *about_answer_shares(results).items()]
        notes += [
            f"{heading}, " * (len(panels) > 1) + text for name, text in found if name in set(own["dataset"])
        ]
        tables.append((heading, own))
    return sources_chart(tables, [name for _, one in panels for name in one.probed()]).with_notes(notes)


def sweep_panels(
    sweep: Sweep, panels: Sequence[tuple[str, Results, pd.DataFrame]], *, by_pathway: bool = False
) -> Chart:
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
    return sweeps_chart(sweep, curves, sets, by_pathway).with_notes(notes)


def head_panels(results: Results, tables: Mapping[str, pd.DataFrame]) -> Chart:
    """One circuit, from its rows by head and by example."""
    table = tables[heads.HEADS]
    chart = heads_chart(title(results), table, heads.head_curves(tables[heads.SCORES]))
    return chart.with_notes(
        [*_probe_notes(results, table.query("readout == 'probe'")), *heads.about_heads(table)]
    )


def causal_panels(results: Results, means: pd.DataFrame) -> Chart:
    notes = _probe_notes(results, means.query("readout == 'probe'"))
    return causal_trace_chart(title(results), means).with_notes(notes)


def _probe_notes(results: Results, table: pd.DataFrame) -> list[str]:
    return [text for name, text in about_probes(results).items() if (table["dataset"] == name).any()]


def plot_panels(plot: Callable[..., Chart], panels: Sequence[tuple[str, Results]], **options: str) -> Chart:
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
    return plot(tables, named=named, **options).with_notes(notes)

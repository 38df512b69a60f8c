"""Figures of whole runs: each says what was knocked out, and warns of a probe that is near chance."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis.caveats import about_answer_shares, about_probes
from anchorlens.analysis.sources import BY_LAYER
from anchorlens.analysis.summary import regrouped
from anchorlens.analysis.tables import SOURCE_COLUMNS, empty
from anchorlens.results import Results
from anchorlens.visual.curves import KNOCKOUTS
from anchorlens.visual.layout import add_notes
from anchorlens.visual.sources import plot_sources


def title(results: Results) -> str:
    return PurePath(results.record["model"]["name"]).name


def knockout_title(results: Results) -> str:
    return KNOCKOUTS[results.block]


def with_warnings(figure: Figure, results: Results, datasets: Iterable[str] | None = None) -> Figure:
    """`datasets` are those that the figure shows, by default all."""
    weak = about_probes(results)
    shown = weak.keys() if datasets is None else set(datasets)
    return add_notes(figure, [text for name, text in weak.items() if name in shown])


def source_panels(panels: Sequence[tuple[str, Results]], table: pd.DataFrame | None = None) -> Figure:
    """The figure of the sources. `table` takes the place of a single run's own."""
    tables, notes = [], []
    for heading, results in panels:
        own = results.extras.get(BY_LAYER, empty(SOURCE_COLUMNS)) if table is None else table
        found = [*about_probes(results).items(), *about_answer_shares(results).items()]
        notes += [
            f"{heading}, " * (len(panels) > 1) + text for name, text in found if name in set(own["dataset"])
        ]
        tables.append((heading, own))
    return add_notes(plot_sources(tables, [name for _, one in panels for name in one.probed()]), notes)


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

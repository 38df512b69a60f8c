"""What every public plot shares: which sets it shows, how they are split, and where it is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis import subsets
from anchorlens.analysis.sweeps import Sweep
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import By, Experiment, Names, Results, Size, listed_names
from anchorlens.report import runs
from anchorlens.report.publishing import summarise
from anchorlens.visual.canvas import users_canvas
from anchorlens.visual.chart import Chart
from anchorlens.visual.drawing import draw as draw_chart

Panels = Sequence[tuple[str, Results]]
Draw = Callable[[Results], Chart]


def plot_runs(
    draw: Callable[[Panels], Chart],
    panels: Panels,
    by: By | None = None,
    datasets: Names = None,
    ax: Any = None,
    figsize: Size = None,
) -> Figure:
    """`panels` holds a title and the results of each run. Each needs at least one of the chosen sets."""
    canvas = users_canvas(ax, figsize)  # a mistake shows before any work
    names = listed_names(datasets)
    known = [name for _, one in panels for name in one.record["datasets"]]
    shown, sets = [], list[str]()
    for heading, results in panels:
        own = [name for name in names if name in results.record["datasets"] or name not in known]
        chosen = results.datasets(own or datasets, probed=False)
        results = results if by is None else subsets.split(results, by)
        sets += results.record["datasets"]
        if datasets is not None:
            results = subsets.only(
                results, [one for one in results.record["datasets"] if results.origin(one) in chosen]
            )
        shown.append((heading, results if by is None else summarise(results)))
    return draw_chart(draw(shown), replace(canvas, sets=tuple(dict.fromkeys(sets))))


def plot_run(draw: Draw, results: Results, *options: Any, **keywords: Any) -> Figure:
    """The same for a figure of one run."""
    return plot_runs(lambda shown: draw(shown[0][1]), [("", results)], *options, **keywords)


def plot_curves(plot: Callable[..., Chart], panels: Panels, *options: Any, **groups: Any) -> Figure:
    """ΔP or accuracy. `groups` say which curves are drawn."""
    return plot_runs(partial(runs.plot_panels, plot, **groups), panels, *options)


def plot_sweep(sweep: Sweep, panels: Panels, by: By | None = None, *options: Any, **keywords: Any) -> Figure:
    """A sweep can also be split by "pathway", which is no column of the examples."""
    by_pathway = isinstance(by, str) and by == "pathway"

    def draw(shown: Panels) -> Chart:
        tables = [(heading, one, one.extras[sweep.table]) for heading, one in shown]
        return runs.sweep_panels(sweep, tables, by_pathway=by_pathway)

    return plot_runs(draw, panels, None if by_pathway else by, *options, **keywords)


def plot_prompt(
    draw: Callable[[], Chart],
    by: By | None = None,
    datasets: Names = None,
    ax: Any = None,
    figsize: Size = None,
) -> Figure:
    if by is not None or datasets is not None:
        raise AnchorlensError("This figure shows one prompt, so it takes no by or datasets.")
    return draw_chart(draw(), users_canvas(ax, figsize))


def of_prompt(table: pd.DataFrame, draw: Callable[[], Chart]) -> Experiment:
    return Experiment(table, partial(plot_prompt, draw))


def with_probe_warnings(draw: Draw, table: pd.DataFrame) -> Draw:
    """The figure, with the warnings on the probes of the table's sets."""
    names = set(table["dataset"])
    return lambda shown: runs.with_warnings(
        draw(shown), shown, [one for one in shown.probed() if shown.origin(one) in names]
    )

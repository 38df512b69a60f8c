"""What every public plot shares: which sets it shows, how they are split, and where it is drawn."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis import subsets
from anchorlens.analysis.older_tables import with_all_intervals
from anchorlens.analysis.summary import summarise
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import By, Experiment, Names, Results, Runs, Size, listed_names
from anchorlens.pipeline.analysis import Analysis
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.visual.absences import with_missing_sets
from anchorlens.visual.canvas import users_canvas
from anchorlens.visual.chart import Chart
from anchorlens.visual.drawing import draw
from anchorlens.visual.terms import terms_of


class PlotOptions(NamedTuple):
    """The options of every plot. `Study.plot_delta_p` describes them."""

    by: By | None = None
    datasets: Names = None
    ax: Any = None
    figsize: Size = None

    def extra_split(self, analysis: type[Analysis]) -> str | None:
        """`by`, if it is no column of the examples but a split that the analysis draws itself."""
        return self.by if isinstance(self.by, str) and self.by in analysis.extra_splits else None


def plot_runs(chart_of: Callable[[Runs], Chart], runs: Runs, options: PlotOptions) -> Figure:
    """Each run needs at least one of the chosen sets."""
    canvas = users_canvas(options.ax, options.figsize)  # a mistake shows before any work
    known = {name for _, results in runs for name in results.record["datasets"]}
    shown = []
    sets: list[str] = []
    for title, results in runs:
        # Another run's set is no mistake here. One that no run has is, and `datasets` raises for it.
        elsewhere = known - results.record["datasets"].keys()
        asked = [name for name in listed_names(options.datasets) if name not in elsewhere]
        chosen = results.datasets(asked or options.datasets, probed=False)
        if options.by is None:
            results = with_all_intervals(results)
            sets += results.record["datasets"]
        else:
            results = subsets.split(results, options.by)
            # Groups that are not drawn would use up the clearest colours.
            sets += [group for group in results.parts_of(chosen) if group in results.probed()]
        if options.datasets is not None:
            results = subsets.only(results, results.parts_of(chosen))
        if options.by is not None:
            results = summarise(results)
        shown.append((title, results))
    chart = terms_of(*(results for _, results in runs)).chart(with_missing_sets(chart_of(shown), shown))
    return draw(chart, replace(canvas, sets=tuple(dict.fromkeys(sets))))


def plot_run(chart_of: Callable[[Results], Chart], results: Results, options: PlotOptions) -> Figure:
    return plot_runs(lambda runs: chart_of(runs[0][1]), [("", results)], options)


def plot_analysis(
    analysis: type[Analysis], results: Results, ran_on: Collection[str], **keywords: Any
) -> Figure:
    """The figure of one call, which `ran_on` these sets."""
    options = PlotOptions(**keywords)
    if options.datasets is None:
        options = options._replace(datasets=list(ran_on))
    extra_split = options.extra_split(analysis)

    def chart_of(shown: Results) -> Chart:
        chart = analysis.split_chart(shown, extra_split) if extra_split else analysis.chart(shown)
        if analysis.gets_probe_warnings:
            return chart.with_notes(probe_notes(shown, shown.parts_of(ran_on)))
        return chart

    return plot_run(chart_of, results, options._replace(by=None) if extra_split else options)


def plot_prompt(chart: Chart, options: PlotOptions) -> Figure:
    if options.by is not None or options.datasets is not None:
        raise AnchorlensError("This figure shows one prompt, so it takes no by or datasets.")
    return draw(chart, users_canvas(options.ax, options.figsize))


def of_prompt(table: pd.DataFrame, chart_of: Callable[[], Chart]) -> Experiment:
    return Experiment(table, lambda **options: plot_prompt(chart_of(), PlotOptions(**options)))

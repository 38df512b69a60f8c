"""Comparing studies, from their stored tables alone."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.analysis.comparison import Pairings, comparison_table, pair_studies, shared_table
from anchorlens.analysis.comparison_chart import comparison_chart
from anchorlens.api.entry import Studies, runs_of
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.progress import Progress
from anchorlens.core.results import Names, Runs, Size
from anchorlens.core.settings import several
from anchorlens.report.comparison_latex import comparison_latex
from anchorlens.report.comparison_notes import (
    about_measures,
    about_other_questions,
    about_other_settings,
    about_sharing,
    comparison_warnings,
)
from anchorlens.visual.canvas import users_canvas
from anchorlens.visual.drawing import draw


class Comparison:
    """The result of `compare`. Printed, it says how many questions are shared.

    Attributes:
        table: A row per `dataset`, `measure` and `study`. `value` is the study's own, on its `n` examples, with a 95%
            interval in `low` and `high`. `difference`, `difference_low` and `difference_high` are that study less the
            first, on the shared questions that both could use. What cannot be measured is NaN.
        shared: A row per `dataset` and `study` after the first. Of the `rows` of the set that it calls
            `name_in_study`, `shared` are also the first study's. Both have a usable answer to `paired` of those, and
            the sources of `paired_sources`.
        warnings: What to know before trusting a difference, such as other settings.
    """

    def __init__(self, runs: Runs, pairings: Pairings, warnings: list[str]) -> None:
        self._runs = runs
        self._pairings = pairings
        self._table = comparison_table(pairings)
        self.table: pd.DataFrame = self._table.copy()
        self.shared: pd.DataFrame = shared_table(pairings)
        self.warnings = warnings

    def plot(self, *, datasets: Names = None, ax: Any = None, figsize: Size = None) -> Figure:
        """Each study's accuracy, and its other measures against relative depth, on its own examples.

        The options are those of [`Study.plot_delta_p`][anchorlens.Study.plot_delta_p].
        """
        canvas = users_canvas(ax, figsize)
        names = list(self._pairings) if datasets is None else several("datasets", datasets)
        for name in names:
            check_choice("dataset", name, self._pairings)
        pairings = {name: self._pairings[name] for name in names}
        chart = comparison_chart(pairings, self._table, [title for title, _ in self._runs])
        notes = about_other_settings(self._runs) + about_other_questions(pairings) + about_measures(pairings)
        return draw(chart.with_notes(notes), canvas)

    def to_latex(self) -> str:
        """The values and differences with their intervals, as a LaTeX table that needs no package."""
        return comparison_latex(self._runs, self._pairings, self._table)

    def __repr__(self) -> str:
        heading = f"Comparison of {', '.join(title for title, _ in self._runs)}: see .table and .plot()"
        return "\n".join([heading, *about_sharing(self._pairings)])


def compare(studies: Studies, *, datasets: Names = None, progress: bool = True) -> Comparison:
    """Accuracy, AUC, flip rate and the sources' shares of several studies, with paired differences from the first.

    As in `compare({"135M": first, "gpt2": second})`. It needs no model. Questions are matched by their text, whatever
    their ids and their sets' names. A study that shares none with the first is refused.

    Args:
        studies: Two or more, as a list or as a dict whose keys are their titles.
        datasets: Only these sets, by their names in the first study.
        progress: Say how many questions are shared, and show the warnings.
    """
    runs = runs_of(studies)
    if len(runs) < 2:
        raise AnchorlensError("A comparison needs at least two studies.")
    titles = [title for title, _ in runs]
    if len(set(titles)) < len(titles):  # folders of one name, in different places
        runs = [(f"{title} ({number})", results) for number, (title, results) in enumerate(runs, 1)]
    pairings = pair_studies(runs, datasets)
    warnings = comparison_warnings(runs, pairings, name_left_out=datasets is None)
    comparison = Comparison(runs, pairings, warnings)
    reporter = Progress(progress)
    for sentence in about_sharing(pairings):
        reporter.say(sentence)
    for warning in warnings:
        reporter.say(f"Note: {warning}")
    return comparison

"""What a chart was asked for and does not draw. That is said under it, and has no key in the legend."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from anchorlens.core.results import Results, Runs, titled_notes
from anchorlens.visual.chart import Chart, Key, Legend, Panel, Series


def with_missing_sets(chart: Chart, runs: Runs) -> Chart:
    """The chart with a note on each run's sets that lack a probe, or that only other runs' panels show."""
    in_any_panel = _drawn_sets(chart.panels)
    notes = []
    for title, results in runs:
        panels = [panel for panel in chart.panels if len(runs) == 1 or panel.run == title]
        drawn = _drawn_sets(panels)
        unprobed = []
        if any(panel.reads_probe for panel in panels):
            unprobed = [
                name for name in results.record["datasets"] if name not in (*results.probed(), *drawn)
            ]
        run_notes = _no_probe_notes(results, unprobed)
        elsewhere = [name for name in in_any_panel if name not in drawn and name not in unprobed]
        if drawn and elsewhere:  # an empty panel says why
            run_notes.append(
                f"{_listed(elsewhere)}: not drawn, as this run has too few such results, or none."
            )
        notes += titled_notes(runs, title, run_notes)
    return chart.with_notes(notes)


def without_idle_keys(chart: Chart) -> Chart:
    """The chart with no key for a set or a style that is not drawn, and with a note on those sets.

    A set that is drawn keeps the keys of all its lines, so that the legend's columns match. The note names the lines.
    """
    lines = {(series.dataset, series.style.label) for panel in chart.panels for series in _drawn(panel)}
    sets = {dataset for dataset, _ in lines}
    styles = {label for _, label in lines}

    def is_in_use(key: Key) -> bool:
        if key.dataset is not None:
            return key.dataset in sets
        return key.sample == "shade" or key.style.label in styles

    def in_use(blocks: Sequence[Sequence[Key]]) -> list[list[Key]]:
        return [list(filter(is_in_use, block)) for block in blocks]

    missing = []
    for block in chart.legend.blocks:
        for key in block:
            if key.dataset is None:
                continue
            if key.dataset not in sets:
                missing.append(key.dataset)
            elif key.sample == "line" and (key.dataset, key.style.label) not in lines:
                missing.append(key.label)
    chart = replace(chart, legend=Legend(in_use(chart.legend.blocks), in_use(chart.legend.short)))
    if not missing or not lines:  # an empty panel says why
        return chart
    return chart.with_notes([f"{_listed(missing)}: not drawn, as {chart.why_missing}."])


def _no_probe_notes(results: Results, unprobed: Sequence[str]) -> list[str]:
    """The groups of a split figure lack their whole set's probe, so the note names that set."""
    entries = results.record["datasets"]
    names = list(dict.fromkeys(entries[name].get("part_of", name) for name in unprobed))
    if not names:
        return []
    lack = "it has no probe" if len(names) == 1 else "they have no probe"
    return [
        f"{_listed(names)}: not drawn, as {lack}. A probe needs enough right answers and enough wrong ones."
    ]


def _drawn_sets(panels: Iterable[Panel]) -> list[str]:
    names = []
    for panel in panels:
        if panel.dataset is None:
            names += [series.dataset for series in _drawn(panel)]
        else:
            names.append(panel.dataset)
    return list(dict.fromkeys(names))


def _drawn(panel: Panel) -> list[Series]:
    return [series for series in panel.series if np.isfinite(series.value).any()]


def _listed(names: Sequence[str]) -> str:
    """Once each. The name of a group can hold a comma."""
    separator = "; " if any("," in name for name in names) else ", "
    return separator.join(dict.fromkeys(names))

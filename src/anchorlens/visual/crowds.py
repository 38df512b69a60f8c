"""With more sets in a panel than colours can tell apart, each set gets small panels of its own."""

from dataclasses import replace

from matplotlib import rcParams

from anchorlens.visual.building import split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, Legend, LinePanel, Panel, PointPanel, Style
from anchorlens.visual.lettering import shorten
from anchorlens.visual.limits import with_limits

MOST_SETS = 6  # charts.js has the same rule


def is_crowded(chart: Chart) -> bool:
    return any(len({series.dataset for series in panel.series}) > MOST_SETS for panel in chart.panels)


def split_by_set(chart: Chart) -> Chart:
    """The chart's panels once for each set, with the limits that they have with all the sets in them."""
    chart = with_limits(chart, x_margin=rcParams["axes.xmargin"], y_margin=rcParams["axes.ymargin"])
    is_one_panel = len(chart.panels) == 1
    sets = dict.fromkeys(series.dataset for panel in chart.panels for series in panel.series)
    small_panels = []
    for dataset in sets:
        name = shorten(dataset, 60)
        for panel in chart.panels:
            title = name if is_one_panel else f"{name}\n{panel.title}"
            small_panels.append(_one_set(panel, dataset, title))

    has_rows = any(isinstance(panel, PointPanel) for panel in chart.panels)
    has_one_y_label = len({panel.y.label for panel in chart.panels}) == 1
    arrangement = Arrangement(
        max_columns=4 if is_one_panel else len(chart.panels),
        panel_size=(1.9, 1.6 if has_rows else 1.2),
        share_y=has_one_y_label and not has_rows,
        side_margin=1.6 if has_rows else 0.8,
    )
    return replace(
        chart,
        panels=small_panels,
        heading=chart.panels[0].title if is_one_panel else chart.heading,
        legend=_legend_of_styles(chart),
        arrangement=arrangement,
    )


def _one_set(panel: Panel, dataset: str, title: str) -> Panel:
    return replace(
        panel,
        title=title,
        x=_for_small_panel(panel.x),
        y=_for_small_panel(panel.y),
        series=[series for series in panel.series if series.dataset == dataset],
        dataset=dataset,
        y_group=None,
        why_empty="",
    )


def _for_small_panel(axis: Axis) -> Axis:
    """A small panel has a fixed margin, and picks its own numbers."""
    if isinstance(axis.ticks, str):
        return replace(axis, ticks="auto")
    return replace(axis, ticks=replace(axis.ticks, make_room=False))


def _legend_of_styles(chart: Chart) -> Legend:
    """The titles name the sets, so only the styles of line need keys."""
    styles: dict[str, Style] = {}
    for panel in chart.panels:
        if isinstance(panel, LinePanel):
            styles |= {series.style.label: series.style for series in panel.series}
    return split_legend([], {label: style for label, style in styles.items() if label in chart.legend.styles})

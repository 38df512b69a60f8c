"""Which charts the report shows in each section, and which are also saved as pictures."""

from anchorlens.analysis.control_charts import control_exhibits
from anchorlens.analysis.curves import (
    accuracy_chart,
    accuracy_exhibit,
    chart_of_runs,
    delta_p_chart,
    delta_p_exhibit,
)
from anchorlens.core.results import Results
from anchorlens.pipeline.analysis import Analysis, Exhibit, Section, registered
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.visual.absences import with_missing_sets
from anchorlens.visual.chart import Chart
from anchorlens.visual.terms import terms_of


def exhibits(results: Results) -> dict[str, list[Exhibit]]:
    sections = {
        "opening": [delta_p_exhibit(results), accuracy_exhibit(results)],
        "main": _section(results, "main"),
        "controls": list(control_exhibits(results)),
        "circuits": _section(results, "circuits"),
        "further": _section(results, "further"),
    }
    runs = [(results.model_name, results)]
    terms = terms_of(results)

    def finished(exhibit: Exhibit) -> Exhibit:
        chart = terms.chart(with_missing_sets(exhibit.chart, runs))
        return Exhibit(terms(exhibit.title), terms(exhibit.caption), chart)

    return {name: list(map(finished, section)) for name, section in sections.items()}


def pictures(results: Results) -> dict[str, Chart]:
    """By the name of each one's file."""
    runs = [(results.model_name, results)]
    charts = {
        "delta_p.png": chart_of_runs(delta_p_chart, runs),
        "accuracy.png": chart_of_runs(accuracy_chart, runs),
    }
    for analysis in analyses_in(results, "main"):
        if analysis.can_chart(results):
            charts[f"{analysis.name}.png"] = _warned(analysis, analysis.chart(results), results)
    terms = terms_of(results)
    return {name: terms.chart(with_missing_sets(chart, runs)) for name, chart in charts.items()}


def analyses_in(results: Results, section: Section) -> list[type[Analysis]]:
    return [
        analysis for analysis in registered() if analysis.section == section and analysis.has_run(results)
    ]


def _section(results: Results, section: Section) -> list[Exhibit]:
    return [
        exhibit._replace(chart=_warned(analysis, exhibit.chart, results))
        for analysis in analyses_in(results, section)
        for exhibit in analysis.exhibits(results)
    ]


def _warned(analysis: type[Analysis], chart: Chart, results: Results) -> Chart:
    return chart.with_notes(probe_notes(results)) if analysis.gets_probe_warnings else chart

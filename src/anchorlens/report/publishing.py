"""Saving a run with its summaries, pictures and report. Only what has changed is made again."""

import io
from dataclasses import replace
from functools import partial

from matplotlib import rcParams

from anchorlens.analysis.older_tables import with_all_intervals
from anchorlens.analysis.summary import all_claims, summarise
from anchorlens.core.progress import Progress
from anchorlens.core.results import Results
from anchorlens.report import gallery
from anchorlens.report.page import render_report
from anchorlens.report.warnings import all_warnings
from anchorlens.store.contents import still_lost
from anchorlens.store.folder import Drawn, Picture, RunFolder
from anchorlens.store.keys import digest
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import Chart
from anchorlens.visual.drawing import draw

REPORT = "report.html"

_OUTDATED = (
    b'<div class="al-notice"><b>Out of date.</b> An experiment has added results that this page lacks. '
    b"If it is not running any more, <code>anchorlens report</code> writes the page again.</div>"
)


def publish(results: Results, folder: RunFolder | None, progress: Progress) -> Results:
    """Bring the summaries up to date, and save them with the pictures and the report."""
    results = _up_to_date(results, progress)
    if folder is None:
        return results
    try:
        progress.say("Drawing the figures and the report")
        with progress.timed("pictures"):
            drawn = folder.draw_changed(_pictures(results))
    except Exception:  # a picture that fails must not cost the results
        folder.write(results, _report_marked_outdated(folder))
        raise
    with progress.timed("saving"):
        folder.write(results, drawn)
    return results


def checkpoint(results: Results, folder: RunFolder) -> Results:
    """The same with no drawing, for work that goes on. The report says that it lags."""
    results = _up_to_date(results, Progress(False))
    folder.write(results, _report_marked_outdated(folder))
    return results


def report_file(results: Results) -> bytes:
    results = with_all_intervals(results)
    return render_report(results, warnings=all_warnings(results), claims=all_claims()).encode()


def _up_to_date(results: Results, progress: Progress) -> Results:
    if not results.has_summaries:
        progress.say("Computing intervals and controls")
    with progress.timed("statistics"):
        results = summarise(results)
    return replace(results, damaged=still_lost(results))


def _pictures(results: Results) -> dict[str, Picture]:
    canvas = Canvas(sets=tuple(results.record["datasets"]))
    style = {name: repr(rcParams[name]) for name in rcParams if name != "backend"}  # the user may change it
    pictures = {REPORT: Picture(partial(report_file, results))}
    for name, chart in gallery.pictures(results).items():
        shows = digest([chart.digest(), canvas.sets, style])
        pictures[name] = Picture(partial(_png, chart, canvas), shows)
    return pictures


def _png(chart: Chart, canvas: Canvas) -> bytes:
    image = io.BytesIO()
    draw(chart, canvas).savefig(image, format="png")
    return image.getvalue()


def _report_marked_outdated(folder: RunFolder) -> dict[str, Drawn]:
    page = folder.read_file(REPORT)
    if not page or _OUTDATED in page:
        return {}
    return {REPORT: Drawn(page.replace(b"<header>", _OUTDATED + b"<header>", 1))}

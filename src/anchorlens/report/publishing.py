"""From a run's per-example tables to what people read: its summaries, warnings, figures and report."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace

import pandas as pd

from anchorlens.analysis import causal, heads, sources, summary
from anchorlens.analysis.claims import CLAIMS
from anchorlens.analysis.findings import Claim
from anchorlens.analysis.sweeps import KNOCKOUTS, PATCHES
from anchorlens.core.progress import Progress
from anchorlens.core.results import Results
from anchorlens.core.settings import Settings
from anchorlens.detectors.metrics import table_from_detections
from anchorlens.experiments import RECIPES
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline.reader import about_reader
from anchorlens.report import caveats
from anchorlens.report.gallery import Exhibit
from anchorlens.report.notebook import study_summary
from anchorlens.report.page import render_report
from anchorlens.report.runs import plot_panels, source_panels, title
from anchorlens.store.contents import damage_notes, still_lost
from anchorlens.store.folder import RunFolder
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.curves import accuracy_chart, delta_p_chart
from anchorlens.visual.drawing import draw as draw_chart

# For a table by example, the table that follows from it, and how.
MEANS: dict[str, tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    PATCHES.table: ("patch_curves", PATCHES.curves),
    KNOCKOUTS.table: ("knockout_curves", KNOCKOUTS.curves),
    heads.SCORES: (heads.CURVES, heads.head_curves),
    causal.SCORES: (causal.MEANS, causal.causal_means),
}
_OUTDATED = (
    b'<div class="al-notice"><b>Out of date.</b> An experiment has added results that this page lacks. '
    b"If it is not running any more, <code>anchorlens report</code> writes the page again.</div>"
)


def summarise(results: Results) -> Results:
    """The results, with any table that follows from the others and is lacking."""
    extras = dict(results.extras)
    for name, (means, compute) in MEANS.items():
        if name in extras and means not in extras:
            extras[means] = compute(extras[name])
    if "detections" in extras and "detectors" not in extras:
        extras["detectors"] = table_from_detections(extras["detections"], results.examples)
    if sources.SCORES in extras and not extras.keys() >= set(sources.DERIVED):
        extras |= sources.source_tables(results.examples, extras[sources.SCORES])
    results = replace(results, extras=extras)
    if not results.overview.empty:
        return results
    tables, added = (results.examples, results.effects, results.scores), results.interventions
    return replace(
        results, **summary.analyse(*tables, extras=extras, claims=all_claims(), self_grouped=added)._asdict()
    )


def with_tables(results: Results, tables: dict[str, pd.DataFrame], keys: Sequence[str]) -> Results:
    """The results with these rows in place of any with the same `keys`, and without the means that they outdate."""
    for name, rows in tables.items():
        results = results.with_rows(name, rows, keys)
    outdated = [MEANS[name][0] for name in tables if name in MEANS]
    return replace(
        results, extras={name: one for name, one in results.extras.items() if name not in outdated}
    )


def publish(results: Results, folder: RunFolder | None, progress: Progress, *, draw: bool = True) -> Results:
    """Bring the summaries up to date, and save them with the pictures. Without `draw`, the report says that it lags."""
    if results.overview.empty:
        progress.say("Computing intervals and controls")
    with progress.timed("statistics"):
        results = summarise(results)
    results = replace(results, damaged=still_lost(results))
    if folder is None:
        return results
    try:
        progress.say("Drawing the figures and the report")
        with progress.timed("pictures"):
            pictures = _pictures(results) if draw else _marked_outdated(folder)
    except Exception:  # a picture that fails must not cost the results
        folder.write(results, _marked_outdated(folder))
        raise
    with progress.timed("saving"):
        folder.write(results, pictures)
    return results


def _pictures(results: Results) -> dict[str, bytes]:
    files, panels = {"report.html": report_page(results)}, [(title(results), results)]
    charts = {
        "delta_p.png": plot_panels(delta_p_chart, panels),
        "accuracy.png": plot_panels(accuracy_chart, panels),
    }
    if sources.BY_LAYER in results.extras:
        charts["sources.png"] = source_panels(panels)
    for name, chart in charts.items():
        draw_chart(chart, Canvas(sets=tuple(results.record["datasets"]))).savefig(
            image := io.BytesIO(), format="png"
        )
        files[name] = image.getvalue()
    return files


def _marked_outdated(folder: RunFolder) -> dict[str, bytes]:
    page = folder.read_file("report.html")
    return (
        {"report.html": page.replace(b"<header>", _OUTDATED + b"<header>", 1)}
        if page and _OUTDATED not in page
        else {}
    )


def warnings(results: Results) -> list[str]:
    """Everything that a reader should know before trusting the numbers."""
    found, model, settings = (
        damage_notes(results),
        results.record["model"],
        Settings(**results.record["settings"]),
    )
    if edits := sorted(editing_hooks(model)):
        found.append(f"These results are for the model under your hooks: {', '.join(edits)}.")
    found += [*caveats.about_settings(settings), *about_reader(results.record.get("reader"))]
    for name, record in results.record["datasets"].items():
        found += [f"{name}: {note}" for note in record["notes"]]
        if record["no_probe"]:
            found.append(f"{name} has no probe: {record['no_probe']}")
        if noise := record["noise_floor"]:
            found.append(
                f"{name}: rounding in {model['dtype']} alone flips {noise['flip_rate']:.1f}% "
                f"of verdicts, and moves ΔP by up to {noise['max_abs_delta_p']:.1f} points. "
                "That compares two passes in this dtype: a run in float32 can differ by more."
            )
    found += caveats.about_probes(results).values()
    return [
        *found,
        *caveats.about_sources(results),
        *(heads.about_heads(results.extras[heads.HEADS]) if heads.HEADS in results.extras else ()),
        *caveats.about_overview(results.overview),
        *caveats.about_examples(results.examples, settings),
    ]


def report_page(results: Results) -> bytes:
    done = (
        Exhibit(one.title, one.caption, one.chart(results))
        for one in RECIPES.values()
        if one.has_run(results)
    )
    return render_report(results, warnings=warnings(results), claims=all_claims(), experiments=done).encode()


def notebook_summary(results: Results) -> str:
    return study_summary(results, warnings=warnings(results), claims=all_claims())


def all_claims() -> list[Claim]:
    return [*CLAIMS, *(claim for recipe in RECIPES.values() for claim in recipe.claims)]

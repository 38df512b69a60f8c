"""From a run's per-example tables to what people read: its summaries, warnings, figures and report."""

from dataclasses import replace

from anchorlens.analysis import caveats, summary
from anchorlens.analysis.claims import CLAIMS
from anchorlens.analysis.findings import Claim
from anchorlens.experiments import RECIPES
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.progress import Progress
from anchorlens.results import Results
from anchorlens.settings import Settings
from anchorlens.store.files import write_file
from anchorlens.store.folder import RunFolder
from anchorlens.visual.curves import plot_accuracy, plot_delta_p
from anchorlens.visual.gallery import Exhibit
from anchorlens.visual.report import render_report
from anchorlens.visual.runs import plot_panels, title
from anchorlens.visual.summary import study_summary


def publish(results: Results, folder: RunFolder | None, progress: Progress, *, draw: bool = True) -> Results:
    """Bring the summaries up to date, then the folder and its pictures."""
    if results.overview.empty:
        progress.say("Computing intervals and controls")
        with progress.timed("statistics"):
            tables, added = (results.examples, results.effects, results.scores), results.interventions
            found = summary.analyse(*tables, extras=results.extras, claims=all_claims(), self_grouped=added)
        results = replace(results, **found._asdict())
    if folder:
        with progress.timed("saving"):
            folder.write(results)
    if folder and draw:
        progress.say("Drawing the figures and the report")
        with progress.timed("pictures"):
            for name, plot in (("delta_p.png", plot_delta_p), ("accuracy.png", plot_accuracy)):
                write_file(folder.path / name, plot_panels(plot, [(title(results), results)]).savefig)
            write_file(folder.path / "report.html", report_page(results))
    return results


def warnings(results: Results) -> list[str]:
    """Everything that a reader should know before trusting the numbers."""
    found, model, settings = [], results.record["model"], Settings(**results.record["settings"])
    if edits := sorted(editing_hooks(model)):
        found.append(f"These results are for the model under your hooks: {', '.join(edits)}.")
    found += caveats.about_settings(settings)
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
    found += caveats.weak_probes(results).values()
    return [
        *found,
        *caveats.about_overview(results.overview),
        *caveats.about_examples(results.examples, settings),
    ]


def report_page(results: Results) -> bytes:
    done = [
        Exhibit(one.title, one.caption, one.plot(results)) for one in RECIPES.values() if one.has_run(results)
    ]
    return render_report(results, warnings=warnings(results), claims=all_claims(), experiments=done).encode()


def notebook_summary(results: Results) -> str:
    return study_summary(results, warnings=warnings(results), claims=all_claims())


def all_claims() -> list[Claim]:
    return [*CLAIMS, *(claim for recipe in RECIPES.values() for claim in recipe.claims)]

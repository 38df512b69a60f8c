"""Making, opening and comparing studies."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from anchorlens.analysis.sweeps import PATCHES
from anchorlens.api.plotting import plot_curves, plot_runs, plot_sweep
from anchorlens.api.study import Study
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.progress import Progress
from anchorlens.core.results import By, Experiment, Names, Results, Size
from anchorlens.core.settings import MODEL_OPTIONS, Settings, Verdict
from anchorlens.data import load_sets
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.pipeline.labelling import Extractor, Grader, Labeller
from anchorlens.pipeline.recorded_model import RecordedModel, check_options
from anchorlens.pipeline.run import run_study, start_job
from anchorlens.pipeline.runner import Runner, recorded_shard_sizes
from anchorlens.report import publishing, runs
from anchorlens.store.cache import Cache
from anchorlens.store.contents import damage_notes
from anchorlens.store.folder import RunFolder
from anchorlens.visual import curves

Folder = str | os.PathLike[str]
Studies = Study | Sequence[Study] | Mapping[str, Study]
Patched = Experiment | Study


def run(
    model: Any = None,
    data: Any = None,
    *,
    out: Folder | None = None,
    reuse: Folder | None = None,
    columns: Mapping[str, str | None] | None = None,
    encoding: str | None = None,
    grader: Grader | None = None,
    extractor: Extractor | None = None,
    sources: bool = True,
    batch_tokens: int | None = None,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Answer, grade, probe and knock out, and sort the examples into Q-anchored and A-anchored.

    Args:
        model: A hub name, a local folder, a HookedTransformer or a TransformerBridge. By default
            SmolLM2-135M-Instruct.
        data: A set's name, a file, a DataFrame, a `datasets.Dataset`, a list of dicts, or a dict of name to any
            of these. By default the built-in questions.
        out: The run folder. A stopped run carries on, and new data sets join those that are there.
            None writes nothing.
        reuse: Another run folder of the same model, whose answers and activations are used where they fit.
        columns: Maps our field names to your columns, or to paths into nested rows. None leaves a field unread.
        encoding: That of a text file, such as "cp1252". By default it is detected.
        grader: `grader(question, response, answers)` returns whether the response is right.
        extractor: `extractor(question)` returns `(subject, property)`: each a substring, a list of them, or None.
        sources: Also measure [where the probe's signal comes from][anchorlens.Study.sources]. That changes no other
            number, so it can be added to the folder later.
        batch_tokens: The most new tokens in one pass: 1,024 on a CPU and 8,192 elsewhere. It halves by itself
            when memory runs out.
        progress: Show progress and warnings.
        **options: Any field of [`Settings`][anchorlens.Settings], such as `limit` and `probe`, and for a model
            given by name any keyword of [`load_model`][anchorlens.load_model], such as `device` and `dtype`.
    """
    loading = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    settings = Settings.from_keywords(options)
    check_choice("sources", sources, (False, True))
    for role, function in (("grader", grader), ("extractor", extractor)):
        if function is not None and not callable(function):
            raise AnchorlensError(f"{role} must be a function, not {function!r}.")
    sets = load_sets(
        data,
        limit=settings.limit,
        seed=settings.seed,
        columns=columns,
        encoding=encoding,
        need_answers=grader is None,
    )
    folder, earlier = (None if path is None else RunFolder(path) for path in (out, reuse))
    labeller = Labeller(settings, grader, extractor)
    job = start_job(model, settings, folder, progress, batch_tokens=batch_tokens, **loading)
    said = [f"{name}: {note}" for name, one in sets.items() for note in one.notes]
    for note in said:  # now, while stopping costs nothing
        job.progress.say(f"Note: {note}")
    results, runner = run_study(
        job, sets, labeller, publishing.publish, folder=folder, reuse=earlier, with_sources=sources
    )
    for warning in publishing.warnings(results):
        if warning not in said:
            runner.progress.say(f"Note: {warning}")
    return Study(results, folder, runner)


def load(folder: Folder, *, model: Any = None, progress: bool = True, **options: Any) -> Study:
    """Open a run folder. No model is loaded until an experiment needs one.

    Args:
        folder: The run folder.
        model: The run's model, if it cannot be loaded by its recorded name. Another model is refused.
        progress: Show progress.
        **options: `batch_tokens`, and any keyword of [`load_model`][anchorlens.load_model].
    """
    check_options("load", options)
    place, shown = RunFolder(folder), Progress(progress)
    results = publishing.summarise(place.read())
    for note in damage_notes(results):
        shown.say(f"Note: {note}")
    settings, about = Settings(**results.record["settings"]), results.record["model"]
    cache = Cache(None if editing_hooks(about) else place.cache, shown)
    recorded = RecordedModel(model, settings.mode, shown, about, **options)
    return Study(
        results, place, Runner(settings, recorded, cache, shown, recorded_shard_sizes(results.record))
    )


def plot_delta_p(
    studies: Studies,
    *,
    condition: str = "knockout",
    grouped_by: str = "knockout",
    verdict: Verdict = "all",
    by: By | None = None,
    datasets: Names = None,
    ax: Any = None,
    figsize: Size = None,
) -> Figure:
    """ΔP against layer, one panel per study. A dict's keys are the titles. The options are `Study.plot_delta_p`'s."""
    return plot_curves(
        curves.delta_p_chart,
        _panels(studies),
        by,
        datasets,
        ax,
        figsize,
        condition=condition,
        grouped_by=grouped_by,
        verdict=verdict,
    )


def plot_accuracy(
    studies: Studies,
    *,
    grouped_by: str = "knockout",
    verdict: Verdict = "all",
    by: By | None = None,
    datasets: Names = None,
    ax: Any = None,
    figsize: Size = None,
) -> Figure:
    """Answer accuracy against layer, one panel per study. A dict's keys are the titles."""
    return plot_curves(
        curves.accuracy_chart,
        _panels(studies),
        by,
        datasets,
        ax,
        figsize,
        grouped_by=grouped_by,
        verdict=verdict,
    )


def plot_sources(
    studies: Studies, *, by: By | None = None, datasets: Names = None, ax: Any = None, figsize: Size = None
) -> Figure:
    """The sources of the probe's signal against layer, one row of panels per study. See `Study.sources`."""
    return plot_runs(runs.source_panels, _panels(studies), by, datasets, ax, figsize)


def plot_patch(
    experiments: Patched | Sequence[Patched] | Mapping[str, Patched],
    *,
    by: By | None = None,
    datasets: Names = None,
    ax: Any = None,
    figsize: Size = None,
) -> Figure:
    """Patching sweeps side by side, as in `plot_patch({"135M": first, "360M": second})`.

    It takes results of `Study.patch`, or studies, which show all their sweeps. A dict's keys are the titles.
    `by="pathway"` gives the Q-anchored and the A-anchored examples a panel each.
    """
    panels = _titled(experiments, (Study, Experiment), "results of study.patch, or studies")
    for title, results in panels:
        if PATCHES.table not in results.extras:
            raise AnchorlensError(f"{title} holds no patching sweep. Run patch on its study first.")
    return plot_sweep(PATCHES, panels, by, datasets, ax, figsize)


def _panels(studies: Studies) -> list[tuple[str, Results]]:
    return _titled(studies, (Study,), "studies, from run or load")


def _titled(given: Any, kinds: tuple[Any, ...], wanted: str) -> list[tuple[str, Results]]:
    listed = list(
        given.values() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]
    )
    if not listed or not all(isinstance(one, kinds) and one._results for one in listed):
        raise AnchorlensError(f"Pass one or more {wanted}.")
    titles = list(given) if isinstance(given, Mapping) else [runs.title(one._results) for one in listed]
    if len(set(titles)) < len(titles):  # several runs of one model
        folders = [getattr(one, "folder", None) for one in listed]
        titles = [
            f"{title} ({folder.name if folder else index + 1})"
            for index, (title, folder) in enumerate(zip(titles, folders, strict=True))
        ]
    return [(str(title), one._results) for title, one in zip(titles, listed, strict=True)]

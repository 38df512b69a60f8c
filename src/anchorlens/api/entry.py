"""Making, opening and comparing studies."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import Figure

from anchorlens.analysis.context_sources import ContextSources
from anchorlens.analysis.curves import accuracy_chart, chart_of_runs, delta_p_chart
from anchorlens.analysis.sources import Sources
from anchorlens.analysis.summary import summarise
from anchorlens.api.given_probes import settle_probes
from anchorlens.api.plotting import PlotOptions, plot_runs
from anchorlens.api.run_state import RunState
from anchorlens.api.stages import run_stages
from anchorlens.api.study import Study
from anchorlens.core.errors import IN_SHELL, AnchorlensError, check_choice
from anchorlens.core.model_options import ModelOptions
from anchorlens.core.progress import Progress
from anchorlens.core.results import By, Experiment, Names, Results, Runs, Size
from anchorlens.core.settings import Settings, Verdict
from anchorlens.data import load_sets
from anchorlens.models.user_hooks import editing_hooks
from anchorlens.patching.anchored_patching import PatchSweep
from anchorlens.pipeline.given_probes import read_given
from anchorlens.pipeline.labelling import Extractor, Grader, Labeller
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.run import Run
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sentences import with_sentence_defaults, with_sentences
from anchorlens.pipeline.shards import recorded_shard_sizes
from anchorlens.pipeline.unused_options import with_unused_options
from anchorlens.report.caveats import about_settings
from anchorlens.report.warnings import closing_words
from anchorlens.store.cache import open_cache
from anchorlens.store.contents import damage_notes
from anchorlens.store.folder import RunFolder
from anchorlens.visual.words import call_for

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
    probe_dataset: str | None = None,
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
        probe_dataset: With `probe=study`, the one set of that study whose probes are used. By default a set gets
            those of the set with its name, or else the mean of all sets' probes.
        sources: Also measure [where the probe's signal comes from][anchorlens.Study.sources]. That changes no other
            number, so it can be added to the folder later. Sentences get it only from that method.
        batch_tokens: The most new tokens in one pass: 1,024 on a CPU, and by free memory on CUDA. It halves by itself
            when memory runs out.
        progress: Show progress and warnings.
        **options: Any field of [`Settings`][anchorlens.Settings], such as `limit` and `probe`, and for a model
            given by name any keyword of [`load_model`][anchorlens.load_model], such as `device` and `dtype`.
            Under torchrun, `tensor_parallel=N` splits each copy of such a model over N ranks.
            `probe=study`, or `probe={layer: Probe(direction, bias)}`, uses those probes as they are, and fits none.
    """
    options["batch_tokens"] = batch_tokens
    model_options = ModelOptions.pop_from(options)
    folder = None if out is None else RunFolder(out)
    settings, given_probes = settle_probes(options, probe_dataset, folder)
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
    sets = with_sentences(sets)
    if given_probes is None or given_probes.study is None:  # or the probes' own position holds
        settings = with_sentence_defaults(settings, sets, chosen=options)
    labeller = Labeller(settings, grader, extractor)
    sets = with_unused_options(sets, settings, grader, extractor)
    stages = run_stages(settings.block, sources=sources)
    job = Run(model, labeller, stages, folder, progress, model_options, given_probes)
    early_notes = list(about_settings(settings))
    early_notes += [f"{name}: {note}" for name, question_set in sets.items() for note in question_set.notes]
    for note in early_notes:  # now, while stopping costs nothing
        job.progress.say(f"Note: {note}")
    results, runner = job.carry_out(sets, None if reuse is None else RunFolder(reuse))
    if job.progress.enabled and not IN_SHELL.get():  # the command prints the whole summary
        job.progress.say(closing_words(results))
    return Study(RunState(results, folder, runner, grader))


def load(folder: Folder, *, model: Any = None, progress: bool = True, **options: Any) -> Study:
    """Open a run folder. No model is loaded until an experiment needs one.

    Args:
        folder: The run folder.
        model: The run's model, if it cannot be loaded by its recorded name. Another model is refused.
        progress: Show progress.
        **options: `batch_tokens`, `tensor_parallel`, and any keyword of [`load_model`][anchorlens.load_model].
    """
    model_options = ModelOptions.from_keywords("load", options)
    run_folder = RunFolder(folder)
    return Study(open_state(run_folder.read(), run_folder, model, model_options, Progress(progress)))


def open_state(
    stored: Results, folder: RunFolder | None, model: Any, options: ModelOptions, progress: Progress
) -> RunState:
    """Stored results, ready for experiments. With no folder, what those add is kept in memory."""
    results = summarise(stored)
    for note in damage_notes(results):
        progress.say(f"Note: {note}")
    record = results.record
    settings = Settings(**record["settings"])
    cache = open_cache(None if editing_hooks(record["model"]) else folder, record, progress)
    recorded_model = RecordedModel(model, settings.mode, progress, record["model"], options)
    given_probes = read_given(folder, record) if folder else None
    runner = Runner(settings, recorded_model, progress, cache, recorded_shard_sizes(record), given_probes)
    return RunState(results, folder, runner)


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
    chart = partial(chart_of_runs, delta_p_chart, condition=condition, grouped_by=grouped_by, verdict=verdict)
    return plot_runs(chart, runs_of(studies), PlotOptions(by, datasets, ax, figsize))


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
    chart = partial(chart_of_runs, accuracy_chart, grouped_by=grouped_by, verdict=verdict)
    return plot_runs(chart, runs_of(studies), PlotOptions(by, datasets, ax, figsize))


def plot_sources(
    studies: Studies, *, by: By | None = None, datasets: Names = None, ax: Any = None, figsize: Size = None
) -> Figure:
    """The sources of the probe's signal against layer, one row of panels per study. See `Study.sources`."""
    runs = runs_of(studies)
    has_only_passages = all(
        ContextSources.has_run(results) and not Sources.has_run(results) for _, results in runs
    )
    kind = ContextSources if has_only_passages else Sources
    return plot_runs(kind.side_by_side, runs, PlotOptions(by, datasets, ax, figsize))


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
    runs = _titled(experiments, (Study, Experiment), "results of study.patch, or studies")
    for title, results in runs:
        if not PatchSweep.can_chart(results):
            raise AnchorlensError(
                f"{title} holds no patching sweep. Run patch first, with {call_for('patch')}."
            )
    options = PlotOptions(by, datasets, ax, figsize)
    if options.extra_split(PatchSweep):
        return plot_runs(partial(PatchSweep.side_by_side, by_pathway=True), runs, options._replace(by=None))
    return plot_runs(PatchSweep.side_by_side, runs, options)


def runs_of(studies: Studies) -> Runs:
    return _titled(studies, (Study,), "studies, from run or load")


def _titled(given: Any, kinds: tuple[Any, ...], wanted: str) -> Runs:
    """The results of one study or experiment, or of a list or dict of them, each with a title of its own."""
    if isinstance(given, Mapping):
        holders = list(given.values())
    else:
        holders = list(given) if isinstance(given, Iterable) else [given]
    all_results = [_results_of(holder) for holder in holders if isinstance(holder, kinds)]
    with_results = [results for results in all_results if results is not None]
    if not holders or len(with_results) < len(holders):
        raise AnchorlensError(f"Pass one or more {wanted}.")
    titles = list(given) if isinstance(given, Mapping) else [results.model_name for results in with_results]
    if len(set(titles)) < len(titles):  # several runs of one model
        for index, holder in enumerate(holders):
            folder = getattr(holder, "folder", None)
            titles[index] += f" ({folder.name if folder else index + 1})"
    return list(zip(map(str, titles), with_results, strict=True))


def _results_of(holder: Study | Experiment) -> Results | None:
    return holder._state.results if isinstance(holder, Study) else holder._results

"""Making, opening and comparing studies."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from anchorlens.data import load_sets
from anchorlens.errors import AnchorlensError
from anchorlens.pipeline.examples import Extractor, Grader, Labeller
from anchorlens.pipeline.outputs import panel
from anchorlens.pipeline.run import run_study
from anchorlens.pipeline.workspace import Workspace
from anchorlens.progress import Progress
from anchorlens.settings import Settings
from anchorlens.store.cache import Cache
from anchorlens.store.folder import RunFolder
from anchorlens.study import Study
from anchorlens.visual import curves

Folder = str | os.PathLike[str]
Studies = Study | Sequence[Study] | Mapping[str, Study]
_LOADING = ("device", "dtype", "device_map", "offload_folder", "revision", "trust_remote_code")


def run(
    model: Any = None,
    data: Any = None,
    *,
    out: Folder | None = None,
    reuse: Folder | None = None,
    columns: Mapping[str, str | None] | None = None,
    grader: Grader | None = None,
    extractor: Extractor | None = None,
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
        columns: Maps our field names to your columns. None leaves a field unread.
        grader: `grader(question, response, answers)` returns whether the response is right.
        extractor: `extractor(question)` returns `(subject, property)`: each a substring, a list of them, or None.
        batch_tokens: The most new tokens in one pass: 1,024 on a CPU and 8,192 elsewhere. It halves by itself
            when memory runs out.
        progress: Show progress and warnings.
        **options: Any field of [`Settings`][anchorlens.Settings], such as `limit` and `seed`, and for a model
            given by name any keyword of [`load_model`][anchorlens.load_model], such as `device` and `dtype`.
    """
    loading = {name: options.pop(name) for name in _LOADING if name in options}
    settings = Settings.from_keywords(options)
    for role, function in (("grader", grader), ("extractor", extractor)):
        if function is not None and not callable(function):
            raise AnchorlensError(f"{role} must be a function, not {function!r}.")
    sets = load_sets(
        data, limit=settings.limit, seed=settings.seed, columns=columns, need_answers=grader is None
    )
    workspace = run_study(
        model,
        sets,
        Labeller(settings, grader, extractor),
        folder=None if out is None else RunFolder(out),
        reuse=None if reuse is None else RunFolder(reuse),
        show_progress=progress,
        batch_tokens=batch_tokens,
        **loading,
    )
    study = Study(workspace)
    for warning in study.warnings:
        workspace.progress.say(f"Note: {warning}")
    return study


def load(folder: Folder, *, model: Any = None, progress: bool = True, **options: Any) -> Study:
    """Open a run folder. No model is loaded until an experiment needs one.

    Args:
        folder: The run folder.
        model: The run's model, if it cannot be loaded by its recorded name. Another model is refused.
        progress: Show progress.
        **options: `batch_tokens`, and any keyword of [`load_model`][anchorlens.load_model].
    """
    if unknown := options.keys() - {*_LOADING, "batch_tokens"}:
        raise AnchorlensError(
            f"load has no option {min(unknown)!r}. It takes batch_tokens, {', '.join(_LOADING)}."
        )
    place, shown = RunFolder(folder), Progress(progress)
    return Study(Workspace(*place.read(), place, Cache(place.cache, shown), shown, model, **options))


def plot_delta_p(
    studies: Studies, *, condition: str = "knockout", grouped_by: str = "knockout", verdict: str = "all"
) -> Figure:
    """ΔP against layer, one panel a study. A dict's keys are the titles. See `Study.plot_delta_p`."""
    return curves.plot_delta_p(_panels(studies), condition=condition, grouped_by=grouped_by, verdict=verdict)


def plot_accuracy(studies: Studies, *, grouped_by: str = "knockout", verdict: str = "all") -> Figure:
    """Answer accuracy against layer, one panel a study. A dict's keys are the titles."""
    return curves.plot_accuracy(_panels(studies), grouped_by=grouped_by, verdict=verdict)


def _panels(studies: Studies) -> list[tuple[str, Any]]:
    listed = list(
        studies.values()
        if isinstance(studies, Mapping)
        else [studies]
        if isinstance(studies, Study)
        else studies
    )
    if not listed or not all(isinstance(study, Study) for study in listed):
        raise AnchorlensError("Pass one or more studies, from run or load.")
    panels = [panel(study._workspace.results) for study in listed]
    titles = list(studies) if isinstance(studies, Mapping) else [title for title, _ in panels]
    if len(set(titles)) < len(titles):  # several runs of one model
        titles = [
            f"{title} ({study.folder.name if study.folder else index + 1})"
            for index, (title, study) in enumerate(zip(titles, listed, strict=True))
        ]
    return [(str(title), table) for title, (_, table) in zip(titles, panels, strict=True)]

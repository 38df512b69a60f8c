"""A check of the method on one model: three sets with a known source, and what flips and shares recover of it."""

import os
from typing import Any

from anchorlens.analysis.calibration import BLOCK_ROWS, FEWEST_BLOCKS, plant, recovery
from anchorlens.analysis.sources import Sources
from anchorlens.api.given_probes import gives_probes
from anchorlens.api.plotting import PlotOptions, plot_run
from anchorlens.api.stages import run_stages
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.model_options import ModelOptions
from anchorlens.core.results import Experiment
from anchorlens.core.settings import PLANTED_ROWS, Settings, check_integer
from anchorlens.pipeline import record as records
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.run import Run
from anchorlens.report.warnings import closing_notes
from anchorlens.store.folder import RunFolder


def calibrate(
    model: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    limit: int = PLANTED_ROWS,
    progress: bool = True,
    **options: Any,
) -> Experiment:
    """Plant the signal in the answer, in the question and in their match, and see what the method recovers.

    The three sets are made from the built-in facts that the model knows. Each is planted twice: with bare
    answers, and with sentences that restate the question.

    Args:
        model: As for `run`.
        out: A run folder for the planted sets, which `load` opens like any other. None writes nothing.
        limit: The most rows in each set.
        progress: Show progress and warnings.
        **options: Settings and the model's options, as for `run`.

    Returns:
        A table with a row per source, over the middle third of the layers: the `planted` source, `flip_rate` (the
            percent that is Q-anchored), the shares `answer`, `question`, `match` and `knockout_share`, the planted
            share's interval in `low` and `high`, and `recovered`: whether that share is within 0.15 of 1. The same
            columns for the sentences start with `sentence_`.
    """
    if gives_probes(options.get("probe")):
        raise AnchorlensError(
            "calibrate fits probes to planted labels, so it takes no given probes: probe must be 'logistic', "
            "'mass_mean' or a linear scikit-learn classifier."
        )
    model_options = ModelOptions.pop_from(options)
    settings = Settings.from_keywords({"reader": "rules"} | options)
    n_blocks = check_integer("limit", limit, FEWEST_BLOCKS * BLOCK_ROWS) // BLOCK_ROWS
    folder = None if out is None else RunFolder(out)
    labeller = Labeller(settings)
    old = folder.started_record() if folder else None
    if folder and old:  # before the model spends minutes on the facts
        records.check_same_settings(folder, old, records.new_record(labeller), {})
    job = Run(model, labeller, run_stages("question"), folder, progress, model_options)
    with job.ranks.together():
        sets = plant(job.runner.fresh(), job.ranks, n_blocks)
    results, _ = job.carry_out(sets)
    for note in closing_notes(results):
        job.progress.say(f"Note: {note}")
    return Experiment(
        recovery(results, list(sets)),
        lambda **options: plot_run(Sources.chart, results, PlotOptions(**options)),
    )

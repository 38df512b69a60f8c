"""A check of the method on one model: three sets with a known source, and what flips and shares recover of it."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from anchorlens.analysis.sources import LATER, SCORES, SOURCES, source_tables
from anchorlens.api.plotting import plot_runs
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Experiment, Results
from anchorlens.core.settings import MODEL_OPTIONS, PLANTED_ROWS, Settings, check_integer
from anchorlens.data import Question, QuestionSet, load_sets
from anchorlens.pipeline import record as records
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.opening import open_run
from anchorlens.pipeline.planted import pair_up, planted_sets
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.run import Job, run_study, start_job
from anchorlens.pipeline.runner import Runner
from anchorlens.report import publishing, runs
from anchorlens.store.cache import Cache
from anchorlens.store.folder import RunFolder
from anchorlens.text.prompts import continue_prompt

_FEWEST_BLOCKS, _BLOCK_ROWS = 15, 4
_TOLERANCE = 0.15


def calibrate(
    model: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    limit: int = PLANTED_ROWS,
    progress: bool = True,
    **options: Any,
) -> Experiment:
    """Plant the signal in the answer, in the question and in their match, and see what the method recovers.

    The three sets are made from the built-in facts that the model knows. Their responses are bare answers, so a good
    result says nothing about sentences that restate the question.

    Args:
        model: As for `run`.
        out: A run folder for the planted sets, which `load` opens like any other. None writes nothing.
        limit: The most rows in each set.
        progress: Show progress and warnings.
        **options: Settings and the model's options, as for `run`.

    Returns:
        A table with a row per set, over the middle third of the layers: the `planted` source, `flip_rate` (the percent
            that is Q-anchored), the shares `answer`, `question`, `match` and `knockout_share`, the planted share's
            interval in `low` and `high`, and `recovered`: whether that share is within 0.15 of 1.
    """
    loading = {name: options.pop(name) for name in MODEL_OPTIONS if name in options}
    settings = Settings.from_keywords({"reader": "rules"} | options)
    blocks = check_integer("limit", limit, _FEWEST_BLOCKS * _BLOCK_ROWS) // _BLOCK_ROWS
    folder, labeller = None if out is None else RunFolder(out), Labeller(settings)
    if folder and (old := folder.started_record()):  # before the model spends minutes on the facts
        records.check_same_settings(folder, old, records.new_record(labeller), {})
    job = start_job(model, settings, folder, progress, **loading)
    sets = _planted(job, settings, blocks)
    results, runner = run_study(
        job, sets, labeller, publishing.publish, folder=folder, reuse=None, with_sources=True
    )
    for warning in publishing.warnings(results):
        runner.progress.say(f"Note: {warning}")
    draw = partial(plot_runs, runs.source_panels, [(runs.title(results), results)])
    return Experiment(_recovery(results, list(sets)), draw)


def _planted(job: Job, settings: Settings, blocks: int) -> dict[str, QuestionSet]:
    model, ranks, progress = job
    runner, asked = Runner(settings, model, Cache(None, progress), progress), load_sets(None)
    labeller = Labeller(settings, reading=AnswerReader(settings, progress))
    open_run(runner, labeller, asked, None, None, None, ranks)
    responder, facts = Responder(runner, labeller), []
    for name, own in asked.items():
        answered = runner.map(
            f"{name}: what the model knows", own.questions, partial(responder.respond, name)
        )
        facts += [
            replace(fact, response=one.answer)
            for fact, one in zip(own.questions, answered, strict=True)
            if one.correct and not (one.skipped or one.span_disagrees)
        ]
    if len(pairs := pair_up(facts, blocks, settings.seed)) < _FEWEST_BLOCKS:
        raise AnchorlensError(
            f"The model answers {len(facts):,} of the built-in questions right, which gives {len(pairs)} pairs of "
            f"facts, and calibration needs {_FEWEST_BLOCKS}. Try another prompt or a larger model."
        )
    progress.say(f"The model knows {len(facts):,} built-in facts, of which {2 * len(pairs):,} are planted.")

    def with_ids(row: Question) -> Question:
        prompt = responder.prompter.build(row.question).tokens
        return replace(
            row, response_ids=tuple(continue_prompt(responder.tokenizer, prompt, row.response or "").ids)
        )

    planted = planted_sets(pairs, settings.seed)
    return {name: QuestionSet(name, "planted", list(map(with_ids, rows))) for name, rows in planted.items()}


def _recovery(results: Results, names: list[str]) -> pd.DataFrame:
    n_layers = results.record["model"]["n_layers"]
    middle = range(n_layers // 3, n_layers - n_layers // 3)
    effects, rows = results.effects.query("condition == 'knockout' and layer in @middle"), []
    names = results.datasets(names)  # says why, if a set has no probe
    means = source_tables(results.examples, results.extras[SCORES], middle)[LATER]
    for name in names:
        shares = means[means["dataset"] == name].set_index("source")
        planted = shares.loc[name.lower()]
        rows.append(
            {"dataset": name, "planted": planted.name, "first_layer": middle[0], "last_layer": middle[-1]}
            | {
                "n": planted["n"],
                "flip_rate": 100 * effects.loc[effects["dataset"] == name, "flipped"].mean(),
            }
            | {source: shares.loc[source, "share"] for source in SOURCES}
            | {column: planted[column] for column in ("knockout_share", "low", "high")}
            | {"recovered": bool(abs(planted["share"] - 1) <= _TOLERANCE)}
        )
    return pd.DataFrame(rows)

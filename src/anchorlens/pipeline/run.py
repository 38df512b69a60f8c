"""A whole run.

1. Read the questions, and claim the folder. Mistakes show before the model loads.
2. Answer each question, grade the answer and find the spans.
3. Read the probed activation clean, with the question knocked out, and with random tokens knocked out.
4. Fit a probe a layer on the clean activations, and apply it to all three.
5. Summarise, save and draw.

Steps 2 and 3 go shard by shard through the cache, so a run that was stopped carries on where it was.
"""

import math
import os
from contextlib import nullcontext
from typing import Any

import pandas as pd

from anchorlens.analysis.tables import EFFECT_COLUMNS, SCORE_COLUMNS, build
from anchorlens.data import QuestionSet
from anchorlens.errors import AnchorlensError, DataError
from anchorlens.models.engine import Engine
from anchorlens.models.loading import adapt
from anchorlens.pipeline import record as records
from anchorlens.pipeline.activations import SHARD_SIZE
from anchorlens.pipeline.examples import Labeller
from anchorlens.pipeline.outputs import write_pictures
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.sets import SetResult, SetRunner
from anchorlens.pipeline.workspace import Workspace, summarised
from anchorlens.progress import Progress
from anchorlens.results import Results
from anchorlens.settings import DEFAULT_MODEL, Settings
from anchorlens.store.cache import Cache
from anchorlens.store.folder import Probes, RunFolder


def run_study(
    model: Any,
    sets: dict[str, QuestionSet],
    labeller: Labeller,
    *,
    folder: RunFolder | None,
    reuse: RunFolder | None,
    show_progress: bool,
    batch_tokens: int | None,
    **loading: Any,
) -> Workspace:
    _check_contexts(sets, labeller.settings)
    ranks = Ranks(loading.get("device"))
    if ranks.count > 1 and folder is None:
        raise AnchorlensError("Several ranks need a run folder that all of them can reach: set out.")
    leads, progress = ranks.index == 0, Progress(show_progress and ranks.index == 0)
    record, lender = records.new_record(labeller), reuse and reuse.read_record()
    with folder.locked() if folder and leads else nullcontext():
        old = folder.started_record() if folder else None
        if folder and old:
            records.check_same_settings(folder, old, record, sets)
        engine = _load(model, labeller.settings, ranks, progress, batch_tokens, loading)
        record["model"] = records.model_record(engine)
        for place, other in ((folder, old), (reuse, lender)):
            if place and other:
                records.check_same_model(place, other, record)
        cache = Cache(folder.cache if folder else None, progress, borrowed=reuse.cache if reuse else None)
        runner = SetRunner(engine, labeller, cache, progress)
        record = old or record
        if folder and leads and not old:
            folder.write_record(record)
        _share_out(runner, {name: sets[name] for name in sets if name not in record["datasets"]}, ranks)
        finished = _finish(runner, sets, record, folder) if leads else None
    ranks.wait()
    if finished is None:
        assert folder is not None
        finished = folder.read()
    return Workspace(*finished, folder, Cache(folder.cache, progress) if folder else cache, progress, engine)


def _check_contexts(sets: dict[str, QuestionSet], settings: Settings) -> None:
    for name, questions in sets.items():
        has_context = any(row.context for row in questions.questions)
        if settings.block != "question" and not has_context:
            raise DataError(f'block="{settings.block}" needs a context field, and {name} has none.')
        if has_context and "{question}" in settings.prompt and "{context}" not in settings.prompt:
            raise DataError(f"{name} has a context field, but the prompt template has no {{context}} for it.")


def _load(
    model: Any,
    settings: Settings,
    ranks: Ranks,
    progress: Progress,
    batch_tokens: int | None,
    loading: dict[str, Any],
) -> Engine:
    if model is None or isinstance(model, str | os.PathLike):
        progress.say(f"Loading {model or DEFAULT_MODEL}")
        if ranks.count > 1 and loading.get("device_map") is None:
            loading = loading | {"device": ranks.device}
    with progress.timed("loading and checking the model"):
        return Engine(adapt(model, **loading), mode=settings.mode, batch_tokens=batch_tokens)


def _share_out(runner: SetRunner, sets: dict[str, QuestionSet], ranks: Ranks) -> None:
    if ranks.count == 1:
        return
    ranks.wait()  # until the folder is ours
    dealt = 0
    for name, questions in sets.items():
        runner.run_model(name, questions, ranks.index, ranks.count, dealt)
        dealt += math.ceil(len(questions.questions) / SHARD_SIZE)
    ranks.wait()


def _finish(
    runner: SetRunner, sets: dict[str, QuestionSet], record: records.Record, folder: RunFolder | None
) -> tuple[Results, Probes]:
    progress, labeller = runner.progress, runner.labeller
    earlier, weights = folder.read() if folder and record["datasets"] else (None, {})
    new: list[SetResult] = []
    for name, questions in sets.items():
        if name not in record["datasets"]:
            new.append(runner.fit(name, runner.run_model(name, questions), views=2 if len(sets) == 1 else 1))
            record["datasets"][name] = records.set_record(questions, new[-1])
            weights |= new[-1].weights
        elif folder and (labeller.grader or labeller.extractor):
            records.check_same_examples(
                folder, record["datasets"][name], name, runner.run_model(name, questions)
            )
    progress.say("Computing intervals and controls")
    with progress.timed("statistics"):
        results = earlier if earlier and not new else _combine(record, earlier, new)
    if folder:
        progress.say("Drawing the figures and the report")
        with progress.timed("saving"):
            folder.write(results, weights)
        with progress.timed("pictures"):
            write_pictures(folder, results)
    if new:
        record["seconds"] = {stage: round(seconds, 2) for stage, seconds in progress.seconds.items()}
        if folder:
            folder.write_record(record)
    return results, weights


def _combine(record: records.Record, earlier: Results | None, new: list[SetResult]) -> Results:
    def stacked(name: str, tables: list[pd.DataFrame], empty: pd.DataFrame) -> pd.DataFrame:
        filled = [table for table in ([getattr(earlier, name)] if earlier else []) + tables if len(table)]
        return pd.concat(filled, ignore_index=True) if filled else empty

    return summarised(
        record=record,
        examples=stacked("examples", [result.examples for result in new], new[0].examples),
        effects=stacked(
            "effects", [table for result in new for table in result.effects], build([], EFFECT_COLUMNS)
        ),
        scores=stacked(
            "scores", [table for result in new for table in result.scores], build([], SCORE_COLUMNS)
        ),
        attention=(earlier.attention if earlier else [])
        + [sample for result in new for sample in result.attention],
        extras=earlier.extras if earlier else {},
    )

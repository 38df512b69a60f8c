"""A whole run.

1. Read the questions, and claim the folder. Mistakes show before the model loads.
2. Answer each question, grade the answer and find the spans.
3. Read the probed activation clean, with the question knocked out, and with random tokens knocked out.
4. Fit a probe per layer on the clean activations, and apply it to all three.
5. Read it again with a donor's question, and with a donor's answer, for the sources.
6. Summarise, save and draw.

The passes go shard by shard through the cache, so a run that was stopped carries on where it was.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import pandas as pd

from anchorlens.core.errors import AnchorlensError, DataError
from anchorlens.core.progress import Progress
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.data import QuestionSet
from anchorlens.pipeline import record as records
from anchorlens.pipeline import sources
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.opening import open_run
from anchorlens.pipeline.own_columns import with_own_columns
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.reader import AnswerReader, recorded_reader
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.repair import repair
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sets import SetResult, fit, joined, run_model
from anchorlens.pipeline.token_texts import with_token_texts
from anchorlens.probes import check_probe
from anchorlens.store.cache import Cache
from anchorlens.store.folder import RunFolder

Sets = dict[str, QuestionSet]


class Job(NamedTuple):
    """This process's part in a run. Its model is loaded when first needed."""

    model: RecordedModel
    ranks: Ranks
    progress: Progress


def start_job(
    given: Any, settings: Settings, folder: RunFolder | None, show_progress: bool, **options: Any
) -> Job:
    """`options` are those of `RecordedModel`."""
    check_probe(settings)
    ranks = Ranks(options.get("device"))
    if ranks.count > 1 and folder is None:
        raise AnchorlensError("Several ranks need a run folder that all of them can reach: set out.")
    if ranks.count > 1 and isinstance(given, str | os.PathLike | None) and options.get("device_map") is None:
        options["device"] = ranks.device
    progress = Progress(show_progress and ranks.index == 0)
    return Job(RecordedModel(given, settings.mode, progress, **options), ranks, progress)


def run_study(
    job: Job,
    sets: Sets,
    labeller: Labeller,
    publish: Callable[[Results, RunFolder | None, Progress], Results],
    *,
    folder: RunFolder | None,
    reuse: RunFolder | None,
    with_sources: bool,
) -> tuple[Results, Runner]:
    """`publish` is step 6."""
    (model, ranks, progress), settings = job, labeller.settings
    _check_contexts(sets, settings)
    leads, results = ranks.index == 0, None
    cache = Cache(
        folder.cache if folder else None, progress, borrowed=Cache(reuse.cache, progress) if reuse else None
    )
    runner = Runner(settings, model, cache, progress)
    with folder.locked() if folder and leads else nullcontext():
        if folder:
            ranks.check_shared(folder.path)
        old = folder.started_record() if folder else None
        sets = records.as_recorded(sets, folder, old)
        labeller = replace(
            labeller, reading=AnswerReader(settings, progress, recorded_reader(old) if old else None)
        )
        record = open_run(runner, labeller, sets, folder, old, reuse, ranks)
        new = {name: asked for name, asked in sets.items() if name not in record["datasets"]}
        if ranks.count > 1 and runner.cache is cache:  # ranks meet in the cache on disk
            _share_out(runner, labeller, new, ranks, with_sources)
        if leads:
            results = _gather(runner, labeller, sets, record, folder, with_sources)
            results = replace(results, examples=with_own_columns(results.examples, sets))
            results = with_token_texts(results, runner)
            if with_sources:
                probed = [ExampleSet.from_results(results, [name], runner) for name in results.probed()]
                results = sources.complete(results, probed)
            results = publish(runner.with_routes(results), folder, progress)
            if new:
                results.record["seconds"] = {
                    stage: round(time, 2) for stage, time in progress.seconds.items()
                }
            if new and folder:
                folder.write_record(results.record)
    ranks.wait()
    if results is None:
        assert folder is not None
        results = folder.read()
    if folder and not record["model"].get("hooks"):
        runner.cache = Cache(folder.cache, progress)
    return results, runner.fresh()


def _check_contexts(sets: Sets, settings: Settings) -> None:
    for name, questions in sets.items():
        has_context = any(row.context for row in questions.questions)
        if settings.block != "question" and not has_context:
            raise DataError(f'block="{settings.block}" needs a context field, and {name} has none.')
        if has_context and "{question}" in settings.prompt and "{context}" not in settings.prompt:
            raise DataError(f"{name} has a context field, but the prompt template has no {{context}} for it.")


def _share_out(runner: Runner, labeller: Labeller, sets: Sets, ranks: Ranks, with_sources: bool) -> None:
    ranks.wait()  # until the record is written
    dealt, answered = count(), {}
    for name, asked in sets.items():
        own = [
            shard
            for shard in runner.shards(name, asked.questions)
            if next(dealt) % ranks.count == ranks.index
        ]
        answered[name] = run_model(runner, labeller, name, asked, own)
    for name, asked in sets.items() if with_sources else ():  # donors come from all the ranks' examples
        examples = pd.concat(ranks.gather(answered[name])).set_index("id", drop=False)
        ordered = examples.loc[[row.id for row in asked.questions]].reset_index(drop=True)
        first = (ranks.index - next(dealt)) % ranks.count
        sources.fill_cache(runner, name, ordered, slice(first, None, ranks.count))
    ranks.wait()


def _gather(
    runner: Runner,
    labeller: Labeller,
    sets: Sets,
    record: Record,
    folder: RunFolder | None,
    with_sources: bool,
) -> Results:
    """The per-example tables of the folder's finished sets and of the new ones."""
    earlier = folder.read(to_repair=True) if folder and record["datasets"] else None
    if earlier:
        earlier = repair(replace(earlier, record=record), runner, labeller, sets)
    new: list[SetResult] = []
    for name, asked in sets.items():
        if name not in record["datasets"]:
            examples = run_model(runner, labeller, name, asked, keep_last=with_sources)
            if with_sources:  # before the probes, while the last shard's prompts are in the KV cache
                sources.fill_cache(runner, name, examples)
                runner.engine.release()
            new.append(fit(runner, name, examples, views=2 if len(sets) == 1 else 1))
            record["datasets"][name] = records.set_record(asked, new[-1], runner.shard_sizes[name])
        elif folder and earlier:
            stored = earlier.examples[earlier.examples["dataset"] == name]
            records.check_same_examples(folder, runner.prompter(), labeller, asked, stored)
            if runner.engine.user_hooks.active:
                again = fit(runner, name, run_model(runner, labeller, name, asked), 0)
                records.check_same_under_hooks(folder, earlier, name, again)
    if earlier and not new:
        return earlier
    if not earlier:  # by now we have seen which hooks edit on these inputs
        record["model"]["hooks"] = runner.engine.user_hooks.record()
    return joined(record, new, earlier)

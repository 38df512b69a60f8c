"""A new run from an old one and its corrections. The model computes only what they change."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pandas as pd

from anchorlens.analysis.sources import SCORES
from anchorlens.core.errors import AnchorlensError, DataError, FolderError
from anchorlens.core.example import OUR_COLUMNS, UNSET, Example, from_table, to_table
from anchorlens.core.progress import Progress
from anchorlens.core.results import TOKENS, Record, Results
from anchorlens.data import fingerprint
from anchorlens.data.edits import NO_ANSWER, checksums
from anchorlens.pipeline.corrections import Correction
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import OWN_CONDITIONS
from anchorlens.pipeline.judging import Judge, Said
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.reader import AnswerReader, recorded_reader
from anchorlens.pipeline.record import examples_hash
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sets import SetResult, fit, joined
from anchorlens.pipeline.token_texts import with_token_texts
from anchorlens.store.cache import Cache
from anchorlens.store.folder import RunFolder


def relabel(
    old: Results,
    corrections: Sequence[Correction],
    source: Runner,
    labeller: Labeller,
    publish: Callable[[Results, RunFolder | None, Progress], Results],
    folder: RunFolder | None,
) -> tuple[Results, Runner]:
    """`source` is the old run's runner, whose cache is only read."""
    progress, record = source.progress, _new_record(old.record, corrections)
    _check_functions(old.record, labeller, corrections)
    on_disk = folder and not record["model"].get("hooks")
    cache = Cache(folder.cache if folder and on_disk else None, progress, borrowed=source.cache)
    runner = Runner(source.settings, source.model, cache, progress, source.shard_sizes)
    with folder.locked() if folder else nullcontext():
        if folder and _holds_finished(folder, record):
            return publish(folder.read(), folder, progress), runner
        reading = AnswerReader(source.settings, progress, recorded_reader(old.record))
        reading.settle(one.question for one in corrections if not _only_label(one))
        record["reader"] = reading.choice
        # In memory, so that a mistake in the corrections leaves no folder behind.
        scratch = Runner(
            source.settings, source.model, Cache(None, progress, borrowed=source.cache), progress
        )
        corrected = _corrected(corrections, scratch, replace(labeller, reading=reading))
        if folder:
            folder.write_record({**record, "datasets": {}})
        sets = [_refit(old, name, corrected, runner) for name in record["datasets"]]
        for about, result in zip(record["datasets"].values(), sets, strict=True):
            about |= {"no_probe": result.no_probe, "noise_floor": result.noise_floor}
            about["examples_hash"] = examples_hash(result.examples)
        results = replace(joined(record, sets), extras=_kept_sources(old, sets))
        own = old.examples.drop(columns=list(OUR_COLUMNS), errors="ignore")
        examples = results.examples.drop(columns=own.columns, errors="ignore").join(own)
        results = replace(results, examples=examples)
        if TOKENS in old.extras:  # or a corrected label alone would load the model
            results = with_token_texts(
                replace(results, extras=results.extras | {TOKENS: old.extras[TOKENS]}), runner
            )
        return publish(runner.with_routes(results), folder, progress), runner.fresh()


def _kept_sources(old: Results, sets: Sequence[SetResult]) -> dict[str, pd.DataFrame]:
    """Those of the unchanged sets. New folds mean new donors, and so passes that the user has not asked for."""
    if (scores := old.extras.get(SCORES)) is None:
        return {}
    same = [
        name
        for name, new in zip(old.record["datasets"], sets, strict=True)
        if new.examples.equals(old.examples[old.examples["dataset"] == name].reset_index(drop=True))
    ]
    kept = scores[scores["dataset"].isin(same)].reset_index(drop=True)
    return {SCORES: kept} if len(kept) else {}


def _new_record(old: Record, corrections: Sequence[Correction]) -> Record:
    record = copy.deepcopy(old)
    record.pop("interventions", None)
    record.pop("seconds", None)
    for name, about in record["datasets"].items():
        if own := sorted((one for one in corrections if one.was.dataset == name), key=lambda one: one.was.id):
            counts = Counter(column for one in own for column in sorted(one.changed))
            about["notes"].append(
                f"Rows relabelled: {len(own):,} ({', '.join(f'{c} {n:,}' for c, n in counts.items())})."
            )
            edits = fingerprint(one.question for one in own)
            about["hash"] = hashlib.sha256((about["hash"] + edits).encode()).hexdigest()
    digest = hashlib.sha256(
        " ".join(one["hash"] + one["examples_hash"] for one in record["datasets"].values()).encode()
    )
    record["relabelled"] = digest.hexdigest()[:16]
    return record


def _holds_finished(folder: RunFolder, record: Record) -> bool:
    """The same corrections carry on in their folder, and any other run there is refused."""
    found = folder.started_record()
    if found and any(found.get(key) != record.get(key) for key in ("relabelled", "settings", "model")):
        raise FolderError(f"{folder.path} holds another run. Choose a new folder for the relabelled one.")
    return bool(found and found["datasets"])


def _check_functions(record: Record, labeller: Labeller, corrections: Sequence[Correction]) -> None:
    needs = {
        "grader": any(one.question.correct is None and not one.question.skipped for one in corrections),
        "extractor": any("question" in one.changed and not one.question.subject for one in corrections),
    }
    for role, name in record["functions"].items():
        if name and needs[role] and getattr(labeller, role) is None:
            raise AnchorlensError(f"These corrections need the run's {role}, {name}: pass it as {role}=.")


def _only_label(correction: Correction) -> bool:
    """Whether the example's tokens and spans stay as they are, so that it needs no model."""
    answered = correction.was.response is not None
    return bool(correction.question.skipped) or (answered and correction.changed <= {"correct", "answers"})


def _corrected(
    corrections: Sequence[Correction], runner: Runner, labeller: Labeller
) -> dict[tuple[str, str], Example]:
    examples = [_with_label(one, labeller) for one in corrections if _only_label(one)]
    for name in dict.fromkeys(one.was.dataset for one in corrections):
        if own := [one for one in corrections if one.was.dataset == name and not _only_label(one)]:
            responder, questions = Responder(runner, labeller), [one.question for one in own]
            found = runner.map(f"{name}: corrections", questions, partial(responder.respond, name), delay=1)
            for one, example in zip(own, found, strict=True):
                if example.skipped not in (None, NO_ANSWER, one.was.skipped):
                    raise DataError(f"The correction of id {example.id!r} cannot be used: {example.skipped}.")
                # A response that is unchanged is still the one that was cut off, or tokenised again.
                same = "response" not in one.changed
                examples.append(
                    replace(example, truncated=one.was.truncated, retokenized=one.was.retokenized)
                    if same
                    else example
                )
    for example in examples:
        if example.correct is None and not example.skipped:
            raise DataError(
                f"The correction of id {example.id!r} leaves it with no label and no gold answer."
            )
    return {(example.dataset, example.id): example for example in examples}


def _with_label(correction: Correction, labeller: Labeller) -> Example:
    was, question = correction.was, correction.question
    if question.skipped:
        example = replace(was, skipped=question.skipped)
    else:
        [judged] = Judge(None, labeller.grader).judge([Said(question, was.response or "")])
        example = replace(replace(was, **judged.columns), answers=question.answers, answer_by=was.answer_by)
    return replace(example, checksums=checksums(vars(example)))


def _refit(old: Results, name: str, corrected: dict[tuple[str, str], Example], runner: Runner) -> SetResult:
    stored = old.examples[old.examples["dataset"] == name].reset_index(drop=True)
    before = from_table(stored)
    after = [corrected.get((name, one.id), one) for one in before]
    regroup = any(
        (one.question, one.subject) != (was.question, was.subject)
        for one, was in zip(after, before, strict=True)
    )
    table = to_table(
        [
            replace(one, fold=UNSET, group=None if regroup else was.group)
            for one, was in zip(after, before, strict=True)
        ]
    )
    examples = ExampleSet.of(name, table, runner)
    for condition in OWN_CONDITIONS:
        examples.store(condition, delay=1)
    views = [view for view in old.attention if view.dataset == name]
    if after != before:
        same = {one.id for one, was in zip(after, before, strict=True) if _same_view(one, was)}
        return fit(
            runner,
            name,
            table,
            2 if len(old.record["datasets"]) == 1 else 1,
            [view for view in views if view.id in same],
        )
    about = old.record["datasets"][name]
    return SetResult(
        stored,
        [old.effects[(old.effects["dataset"] == name) & old.effects["condition"].isin(OWN_CONDITIONS)]],
        [old.scores[old.scores["dataset"] == name]],
        {key: array for key, array in old.probes.items() if key.rpartition("/")[0] == name},
        views,
        about["no_probe"],
        about["noise_floor"],
    )


def _same_view(new: Example, old: Example) -> bool:
    shown = ("skipped", "token_ids", "probe_position", "answer_positions", "blocked_positions")
    return all(getattr(new, name) == getattr(old, name) for name in shown)

"""A new run from an old one and its corrections. The model computes only what they change."""

import copy
import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from anchorlens.core.errors import FolderError
from anchorlens.core.example import OUR_COLUMNS, UNSET, Example, from_table, to_table
from anchorlens.core.results import TOKENS, Record, Results, Tables
from anchorlens.data import fingerprint
from anchorlens.pipeline.corrected_examples import Corrected, check_functions, corrected_examples, needs_model
from anchorlens.pipeline.corrections import Correction
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.fitting import SetResult, fit_set, joined, views_per_pathway
from anchorlens.pipeline.interventions import OWN_CONDITIONS
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.record import examples_hash
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.stages import Stages
from anchorlens.pipeline.token_texts import with_token_texts
from anchorlens.store.cache import open_cache
from anchorlens.store.folder import RunFolder


def relabel(
    old: Results,
    corrections: Sequence[Correction],
    old_runner: Runner,
    labeller: Labeller,
    stages: Stages,
    folder: RunFolder | None,
) -> tuple[Results, Runner]:
    """The old run's cache is only read."""
    progress = old_runner.progress
    record = _new_record(old.record, corrections)
    check_functions(old.record, labeller, corrections)
    cache_folder = None if record["model"].get("hooks") else folder

    def runner_for(folder: RunFolder | None, record: Record) -> Runner:
        return old_runner.fresh(open_cache(folder, record, progress, reused=old_runner.cache))

    with folder.locked() if folder else nullcontext():
        if folder and _holds_finished(folder, record):
            results = stages.publish(folder.read(), folder, progress)
            return results, runner_for(cache_folder, results.record)
        reader = AnswerReader(old_runner.settings, progress, old.record)
        reader.settle(correction.question for correction in corrections if needs_model(correction))
        record["reader"] = reader.choice
        # In memory, so that a mistake in the corrections leaves no folder behind.
        corrected = corrected_examples(
            corrections, runner_for(None, record), replace(labeller, reader=reader)
        )
        unfinished: Record = {**record, "datasets": {}}
        if folder:
            folder.write_record(unfinished)
        runner = runner_for(cache_folder, unfinished)
        sets = [_refit(old, name, corrected, runner, stages) for name in record["datasets"]]
        results = _new_results(old, record, sets, stages)
        if TOKENS in old.extras:  # or a corrected label alone would load the model
            results = with_token_texts(results, runner)
        results = stages.publish(runner.with_routes(results), folder, progress)
        return results, runner_for(folder, results.record) if cache_folder else runner.fresh()


def _new_record(old: Record, corrections: Sequence[Correction]) -> Record:
    record = copy.deepcopy(old)
    record.pop("interventions", None)
    record.pop("seconds", None)
    for name, entry in record["datasets"].items():
        in_set = [correction for correction in corrections if correction.was.dataset == name]
        if not in_set:
            continue
        in_set.sort(key=lambda correction: correction.was.id)
        counts = Counter(column for correction in in_set for column in sorted(correction.changed))
        by_column = ", ".join(f"{column} {count:,}" for column, count in counts.items())
        entry["notes"].append(f"Rows relabelled: {len(in_set):,} ({by_column}).")
        edits = fingerprint(correction.question for correction in in_set)
        entry["hash"] = hashlib.sha256((entry["hash"] + edits).encode()).hexdigest()
    hashes = " ".join(entry["hash"] + entry["examples_hash"] for entry in record["datasets"].values())
    record["relabelled"] = hashlib.sha256(hashes.encode()).hexdigest()[:16]
    return record


def _holds_finished(folder: RunFolder, record: Record) -> bool:
    """The same corrections carry on in their folder, and any other run there is refused."""
    started = folder.started_record()
    if started and any(started.get(key) != record.get(key) for key in ("relabelled", "settings", "model")):
        raise FolderError(f"{folder.path} holds another run. Choose a new folder for the relabelled one.")
    return bool(started and started["datasets"])


def _refit(old: Results, name: str, corrected: Corrected, runner: Runner, stages: Stages) -> SetResult:
    stored = old.examples[old.examples["dataset"] == name].reset_index(drop=True)
    pairs = [(before, corrected.get((name, before.id), before)) for before in from_table(stored)]
    regroup = any(
        (before.question, before.subject) != (after.question, after.subject) for before, after in pairs
    )
    table = to_table(
        [replace(after, fold=UNSET, group=None if regroup else before.group) for before, after in pairs]
    )
    examples = ExampleSet.of(name, table, runner)
    for condition in OWN_CONDITIONS:
        examples.activations(condition, delay=1)
    views = [view for view in old.attention if view.dataset == name]
    if any(before != after for before, after in pairs):
        unchanged = {before.id for before, after in pairs if _looks_the_same(before, after)}
        kept_views = [view for view in views if view.id in unchanged]
        return fit_set(
            runner, stages, name, table, views_per_pathway(len(old.record["datasets"])), kept_views
        )
    entry = old.record["datasets"][name]
    return SetResult(
        stored,
        [old.effects[(old.effects["dataset"] == name) & old.effects["condition"].isin(OWN_CONDITIONS)]],
        [old.scores[old.scores["dataset"] == name]],
        {key: array for key, array in old.probes.items() if key.rpartition("/")[0] == name},
        views,
        entry["no_probe"],
        entry["noise_floor"],
    )


def _looks_the_same(before: Example, after: Example) -> bool:
    """In an attention view."""
    shown = ("skipped", "token_ids", "probe_position", "answer_positions", "blocked_positions")
    return all(getattr(before, name) == getattr(after, name) for name in shown)


def _new_results(old: Results, record: Record, sets: list[SetResult], stages: Stages) -> Results:
    for entry, result in zip(record["datasets"].values(), sets, strict=True):
        entry["no_probe"] = result.no_probe
        entry["noise_floor"] = result.noise_floor
        entry["examples_hash"] = examples_hash(result.examples)
    results = joined(record, sets)
    users_columns = old.examples.drop(columns=list(OUR_COLUMNS), errors="ignore")
    examples = results.examples.drop(columns=users_columns.columns, errors="ignore").join(users_columns)
    return replace(results, examples=examples, extras=_kept_tables(old, sets, stages))


def _kept_tables(old: Results, sets: Sequence[SetResult], stages: Stages) -> Tables:
    """The run's own analyses, for the unchanged sets. New folds would need passes that the user has not asked for."""
    unchanged = [
        name
        for name, result in zip(old.record["datasets"], sets, strict=True)
        if result.examples.equals(old.examples[old.examples["dataset"] == name].reset_index(drop=True))
    ]
    run_tables = {name for analysis in stages.analyses for name in analysis.tables}
    kept = {}
    for name, table in old.extras.items():
        if name == TOKENS:
            kept[name] = table
        elif name in run_tables and table["dataset"].isin(unchanged).any():
            kept[name] = table[table["dataset"].isin(unchanged)].reset_index(drop=True)
    return kept

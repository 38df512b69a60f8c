"""A new run from an old one and its corrections. The model computes only what they change."""

import copy
import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from operator import attrgetter

import pandas as pd

from anchorlens.core.errors import FolderError
from anchorlens.core.example import OUR_COLUMNS, UNSET, Example, from_table, to_table
from anchorlens.core.results import CORRECTIONS, TOKENS, Record, Results, Tables
from anchorlens.core.settings import RESTATED
from anchorlens.data import QuestionSet, fingerprint
from anchorlens.pipeline.conditions import OWN_CONDITIONS
from anchorlens.pipeline.corrected_examples import (
    Corrected,
    corrected_examples,
    needs_grading,
    needs_model,
    other_functions,
)
from anchorlens.pipeline.correction_log import RELABELLED, Change, History, as_json, differs, values_of
from anchorlens.pipeline.corrections import CorrectionTable
from anchorlens.pipeline.edited_cells import Correction, counted, find_corrections
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.fitting import SetResult, fit_set, joined, views_per_pathway
from anchorlens.pipeline.given_probes import files_of
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.own_columns import with_own_columns
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.record import examples_hash
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.same_cell import same_cell
from anchorlens.pipeline.stages import Stages
from anchorlens.pipeline.token_texts import with_token_texts
from anchorlens.store.cache import open_cache
from anchorlens.store.folder import RunFolder

_ABOUT_TABLE = "The last corrections: "  # opens the notes that the next round replaces
_GRADED = {"question", "choices", "answers", "response"}
_NO_CHANGE = "They change nothing, since every cell has the value that the study has."


def relabel(
    old: Results,
    table: CorrectionTable,
    old_runner: Runner,
    labeller: Labeller,
    stages: Stages,
    folder: RunFolder | None,
) -> tuple[Results, Runner]:
    """The old run's cache is only read."""
    progress = old_runner.progress
    history = History(old)
    corrections, table_notes = find_corrections(table, history)
    record = _new_record(old.record, corrections, other_functions(old.record, labeller, corrections))
    progress.say(f"The corrections change {len(corrections):,} of {len(old.examples):,} rows.")
    if not corrections:
        warnings.warn(f"{_ABOUT_TABLE}{_NO_CHANGE}", stacklevel=3)
        table_notes.append(_NO_CHANGE)
    elif labeller.grader and not any(map(needs_grading, corrections)):
        table_notes.append("The grader was not used, since no corrected row is graded again.")
    for note in table_notes:
        progress.say(f"Note: {note}")
        record["datasets"][table.rows[0].was.dataset]["notes"].append(_ABOUT_TABLE + note)
    cache_folder = None if record["model"].get("hooks") else folder

    def runner_for(folder: RunFolder | None, record: Record) -> Runner:
        return old_runner.fresh(open_cache(folder, record, progress, reused=old_runner.cache))

    with folder.locked() if folder else nullcontext():
        is_finished = bool(folder and _holds_finished(folder, record))
        corrected: Corrected = {}
        # A function's name does not show that its code is unchanged, but its results do.
        if not is_finished or labeller.grader or labeller.extractor:
            reader = AnswerReader(old_runner.settings, progress, old.record)
            reader.settle(correction.question for correction in corrections if needs_model(correction))
            record["reader"] = reader.choice
            # In memory, so that a mistake in the corrections leaves no folder behind.
            corrected = corrected_examples(
                corrections, runner_for(None, record), replace(labeller, reader=reader)
            )
        if folder and is_finished:
            results = folder.read()
            _check_same_examples(folder, results, corrected)
            results = stages.publish(results, folder, progress)
            return results, runner_for(cache_folder, results.record)
        for name, entry in record["datasets"].items():
            for note in _about_outcomes(_in_set(corrections, name), corrected):
                progress.say(f"Note: {name}: {note}")
                entry["notes"].append(note)
        unfinished: Record = {**record, "datasets": {}}
        if folder:
            folder.write_record(unfinished, files_of(old_runner.given_probes))
        runner = runner_for(cache_folder, unfinished)
        sets = [_refit(old, name, corrected, runner, stages) for name in record["datasets"]]
        results = _new_results(old, record, sets, stages)
        results = replace(results, examples=_with_user_cells(results.examples, corrections))
        if corrections or history.all:
            log = history.with_round(_changes(history.rounds + 1, old, results, corrections))
            results = replace(results, extras=results.extras | {CORRECTIONS: log})
        if TOKENS in old.extras:  # or a corrected label alone would load the model
            results = with_token_texts(results, runner)
        results = stages.publish(runner.with_routes(results), folder, progress)
        return results, runner_for(folder, results.record) if cache_folder else runner.fresh()


def _in_set(corrections: Sequence[Correction], name: str) -> list[Correction]:
    in_set = [correction for correction in corrections if correction.was.dataset == name]
    return sorted(in_set, key=lambda correction: correction.was.id)


def _new_record(old: Record, corrections: Sequence[Correction], functions: dict[str, str]) -> Record:
    """`functions` are those of the user's that the run did not have."""
    record = copy.deepcopy(old)
    record.pop("interventions", None)
    record.pop("generations", None)
    record.pop("seconds", None)
    for name, entry in record["datasets"].items():
        entry["notes"] = [note for note in entry["notes"] if not note.startswith(_ABOUT_TABLE)]
        in_set = _in_set(corrections, name)
        if not in_set:
            continue
        counts = Counter(column for correction in in_set for column in correction.columns)
        entry["notes"].append(f"{RELABELLED}{len(in_set):,} ({counted(counts)}).")
        for role, function in functions.items():
            entry.setdefault("corrected_with", {}).setdefault(role, []).append(function)
        edits = fingerprint(correction.question for correction in in_set)
        for correction in in_set:  # and what a question does not show
            is_hidden = correction.left_out and not correction.question.skipped
            if correction.groupings or correction.user_cells or is_hidden:
                edits += as_json(
                    [correction.was.id, correction.groupings, correction.user_cells, correction.left_out]
                )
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


def _check_same_examples(folder: RunFolder, finished: Results, corrected: Corrected) -> None:
    for stored in from_table(finished.examples):
        example = corrected.get((stored.dataset, stored.id), stored)
        if (example.correct, example.question_positions) != (stored.correct, stored.question_positions):
            raise FolderError(
                f"{folder.path} holds another run: your functions now give other labels or spans. Choose a new folder."
            )


def _about_outcomes(corrections: Sequence[Correction], corrected: Corrected) -> Iterator[str]:
    """Notes on edits that did less, or more, than the user may expect."""
    n_kept = 0
    n_overruled = 0
    still_skipped: Counter[str] = Counter()
    for correction in corrections:
        example = corrected[correction.row.key]
        if example.skipped and correction.changed and not correction.left_out:
            still_skipped[example.skipped] += 1
        if "correct" in correction.changed or not correction.changed & _GRADED:
            continue
        n_kept += correction.question.correct is not None
        # With no checksums, the old label in a row may have been typed there on purpose.
        label = None if correction.row.is_whole else correction.row.cells.get("correct")
        n_overruled += label is not None and not same_cell(label, example.correct)
    if n_kept:
        yield (
            f"Corrected rows that keep their label, which was given or has no gold answer to go by: {n_kept:,}. "
            "To change one, edit correct."
        )
    if n_overruled:
        yield (
            f"Corrected rows that came with their old label, and were graded the other way: {n_overruled:,}. "
            "To set a label back, correct it alone."
        )
    if still_skipped:
        yield f"Corrected rows that are skipped, and so change no result: {counted(still_skipped)}."


def _with_user_cells(examples: pd.DataFrame, corrections: Sequence[Correction]) -> pd.DataFrame:
    edits = {correction.row.key: correction.user_cells for correction in corrections if correction.user_cells}
    if not edits:
        return examples
    stored = examples.drop(columns=list(OUR_COLUMNS)).astype(object).to_dict("index")
    sets = {name: QuestionSet(name, "", []) for name in examples["dataset"].unique()}
    for index, name, id_ in zip(examples.index, examples["dataset"], examples["id"], strict=True):
        row = {str(column): cell for column, cell in stored[index].items()}
        sets[name].own[id_] = row | edits.get((name, id_), {})
    return with_own_columns(examples, sets)


def _changes(round_: int, old: Results, new: Results, corrections: Sequence[Correction]) -> Iterator[Change]:
    """Every cell that the user edited, and every one that changed with them, such as the folds of other rows."""
    by_key = {correction.row.key: correction for correction in corrections}
    for before, after in zip(from_table(old.examples), from_table(new.examples), strict=True):
        values = values_of(before)
        columns = [name for name, value in values_of(after).items() if differs(values[name], value)]
        edited = []
        given = {}
        if correction := by_key.get((before.dataset, before.id)):
            edited = [*correction.columns, *sorted(correction.repeated)]
            given = correction.row.cells | correction.row.user_cells
            values = correction.row.users_were | values
        for name in dict.fromkeys([*edited, *columns]):
            cell = as_json(given[name]) if name in given else None
            yield Change(
                round_, before.dataset, before.id, name, name in edited, as_json(values.get(name)), cell
            )


def _refit(old: Results, name: str, corrected: Corrected, runner: Runner, stages: Stages) -> SetResult:
    stored = old.examples[old.examples["dataset"] == name].reset_index(drop=True)
    pairs = [(before, corrected.get((name, before.id), before)) for before in from_table(stored)]
    ties = attrgetter("question", "subject", "fold_group")
    regroup = any(ties(before) != ties(after) for before, after in pairs)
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
    is_runs_own = old.effects["condition"].isin([*OWN_CONDITIONS, RESTATED])
    return SetResult(
        stored,
        [old.effects[(old.effects["dataset"] == name) & is_runs_own]],
        [old.scores[old.scores["dataset"] == name]],
        {key: array for key, array in old.probes.items() if key.rpartition("/")[0] == name},
        views,
        entry["no_probe"],
        entry["noise_floor"],
        entry.get("seen"),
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
        if result.seen is not None:
            entry["seen"] = result.seen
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

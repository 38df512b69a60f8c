"""run.json: what a run records, and whether a folder holds the same run."""

import hashlib
import json
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.errors import FolderError
from anchorlens.core.example import from_table
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.data import QuestionSet, fingerprint
from anchorlens.models.identity import difference
from anchorlens.pipeline.fitting import SetResult
from anchorlens.pipeline.labelling import Labeller
from anchorlens.store.folder import FORMAT_VERSION, RunFolder
from anchorlens.text.prompts import Prompter

Sets = dict[str, QuestionSet]

_PACKAGES = ("anchorlens", "transformer-lens", "transformers", "torch", "numpy", "pandas", "scikit-learn")


def new_record(labeller: Labeller) -> Record:
    functions = {"grader": labeller.grader, "extractor": labeller.extractor}
    return {
        "format_version": FORMAT_VERSION,
        "settings": asdict(labeller.settings),
        "functions": {role: function and _name_of(function) for role, function in functions.items()},
        "packages": {name: version(name) for name in _PACKAGES},
        "model": {},
        "datasets": {},
    }


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def set_record(questions: QuestionSet, result: SetResult, shard_size: int) -> dict[str, Any]:
    seen = {} if result.seen is None else {"seen": result.seen}
    return {
        "source": questions.source,
        "hash": data_hash(questions),
        "examples_hash": examples_hash(result.examples),
        "rows": len(questions.questions),
        "supplied": sum(row.has_response for row in questions.questions),
        "supplied_prompts": sum(bool(row.token_ids) for row in questions.questions),
        "notes": list(questions.notes),
        "no_probe": result.no_probe,
        "noise_floor": result.noise_floor,
        "shard_size": shard_size,
        **seen,
    }


def what_ranks_share(record: Record, sets: Sets) -> dict[str, Any]:
    model = record["model"]
    return {
        **{key: str(value) for key, value in record["settings"].items()},
        **{key: model.get(key) for key in ("dtype", "model_class", "transformer_lens", "framing")},
        "tensor_parallel": model["loading"].get("tensor_parallel"),
        "quantisation": model.get("quantisation"),
        "weights": model["all_weights"],
        "reading model": (record["reader"] or {}).get("weights"),
        "data": {name: data_hash(question_set) for name, question_set in sets.items()},
    }


def as_recorded(sets: Sets, folder: RunFolder | None, record: Record | None) -> Sets:
    """The sets as an older folder had them: with their repeated rows, or with that release's built-in aliases."""
    matched = dict(sets)
    if not folder or not record:
        return matched
    for name, question_set in sets.items():
        entry = record["datasets"].get(name)
        if entry is None or entry["hash"] == data_hash(question_set):
            continue
        earlier = _earlier_form(name, question_set, folder)
        if earlier and entry["hash"] == data_hash(earlier):
            matched[name] = earlier
    return matched


def _earlier_form(name: str, question_set: QuestionSet, folder: RunFolder) -> QuestionSet | None:
    if question_set.source == "built-in":
        stored = folder.read(to_repair=True).examples
        if len(stored):
            gold = {example.id: example.answers for example in from_table(stored[stored["dataset"] == name])}
            rows = [replace(row, answers=gold.get(row.id, ())) for row in question_set.questions]
            return replace(question_set, questions=rows)
    return question_set.with_repeats


def check_same_settings(folder: RunFolder, old: Record, new: Record, sets: Sets) -> None:
    # A setting that an older folder lacks had its default there.
    was = asdict(Settings(**old["settings"])) | old["functions"]
    now = new["settings"] | new["functions"]
    changed = [
        f"{name} is {was[name]!r} there and {now[name]!r} here" for name in now if was[name] != now[name]
    ]
    changed += [
        f"its {name} has other rows"
        for name, questions in sets.items()
        if name in old["datasets"] and old["datasets"][name]["hash"] != data_hash(questions)
    ]
    if changed:
        raise _another_run(folder, "; ".join(changed))


def check_same_model(folder: RunFolder, old: Record, new: Record) -> None:
    was = old["model"]
    if reason := difference(was, new["model"]):
        raise FolderError(
            f"{folder.path} holds another run, of {was['name']}, and this model is not that one: {reason}."
        )


def check_same_examples(
    folder: RunFolder, prompter: Prompter, labeller: Labeller, question_set: QuestionSet, stored: pd.DataFrame
) -> None:
    """A function's name does not show that its code is unchanged, but its results do."""
    questions = {question.id: question for question in question_set.questions}
    pairs = [(questions[example.id], example) for example in from_table(stored)]
    if not all(labeller.agrees(question, example) for question, example in pairs):
        raise _another_run(folder, f"your functions now give other labels or spans on {question_set.name}")
    # An older folder has no digest of its prompts, so one of them is built again and compared. That cannot work
    # for a template that writes the date, which such a folder did not record.
    if prompter.prompt_format.digest or prompter.writes_date:
        return
    built = [example for question, example in pairs if example.token_ids and not question.token_ids]
    if built:
        example = built[0]
        prompt = prompter.build(example.question, example.context, example.choices)
        if tuple(prompt.tokens.ids) != example.token_ids[: example.prompt_length]:
            raise _another_run(folder, "the chat template or the tokenizer has changed")


def check_same_under_hooks(folder: RunFolder, recorded: Results, name: str, again: SetResult) -> None:
    """A hook's name does not show what it does, so the set is computed `again` and compared."""
    same = recorded.record["datasets"][name]["examples_hash"] == examples_hash(again.examples)
    for table in again.effects:
        both = table.merge(recorded.effects, on=["dataset", "id", "layer", "condition"])
        same &= np.allclose(both[["p_clean_x", "p_after_x"]], both[["p_clean_y", "p_after_y"]], atol=1e-3)
    if not same:
        raise _another_run(folder, f"the model's hooks now give other results on {name}")


def data_hash(questions: QuestionSet) -> str:
    return fingerprint(sorted(questions.questions, key=lambda row: row.id))


def examples_hash(examples: pd.DataFrame) -> str:
    columns = ["id", "token_ids", "correct", "question_positions", "subject_positions", "answer_positions"]
    rows = examples[columns].sort_values("id").astype(object).to_numpy().tolist()
    return hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()[:16]


def _another_run(folder: RunFolder, reason: str) -> FolderError:
    return FolderError(
        f"{folder.path} holds another run: {reason}. Choose a new folder, and name this one with reuse "
        "to keep its answers and activations."
    )

"""run.json: what a run records, and whether a folder holds the same run."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from anchorlens.data import QuestionSet, fingerprint
from anchorlens.errors import FolderError
from anchorlens.models.engine import Engine
from anchorlens.models.identity import difference
from anchorlens.pipeline.examples import Labeller
from anchorlens.pipeline.sets import SetResult
from anchorlens.store.folder import FORMAT_VERSION, RunFolder

Record = dict[str, Any]
_PACKAGES = ("anchorlens", "transformer-lens", "transformers", "torch", "numpy", "pandas", "scikit-learn")


def new_record(labeller: Labeller) -> Record:
    functions = {"grader": labeller.grader, "extractor": labeller.extractor}
    return {
        "format_version": FORMAT_VERSION,
        "settings": asdict(labeller.settings),
        "functions": {
            role: function and getattr(function, "__qualname__", type(function).__qualname__)
            for role, function in functions.items()
        },
        "packages": {name: version(name) for name in _PACKAGES},
        "datasets": {},
    }


def model_record(engine: Engine) -> Record:
    model = engine.identify()
    local = Path(model["name"]).is_dir()
    source = Path(model["name"]).absolute() if local else model["name"]
    return model | {
        "name": Path(source).name if local else source,
        "source": str(source),
        "device": engine.adapter.device.type,
    }


def set_record(questions: QuestionSet, result: SetResult) -> Record:
    return {
        "source": questions.source,
        "hash": _data_hash(questions),
        "examples_hash": _examples_hash(result.examples),
        "rows": len(questions.questions),
        "notes": list(questions.notes),
        "no_probe": result.no_probe,
        "noise_floor": result.noise_floor,
    }


def check_same_settings(folder: RunFolder, old: Record, new: Record, sets: dict[str, QuestionSet]) -> None:
    was, now = old["settings"] | old["functions"], new["settings"] | new["functions"]
    changed = [
        f"{name} is {was[name]!r} there and {now[name]!r} here"
        for name in now
        if was.get(name, now[name]) != now[name]
    ]
    changed += [
        f"its {name} has other rows"
        for name, questions in sets.items()
        if name in old["datasets"] and old["datasets"][name]["hash"] != _data_hash(questions)
    ]
    if changed:
        raise _another_run(folder, "; ".join(changed))


def check_same_model(folder: RunFolder, old: Record, new: Record) -> None:
    was, now = old["model"], new["model"]
    reason = difference(was, now) or (
        was["dtype"] != now["dtype"] and f"its dtype is {now['dtype']}, not {was['dtype']}"
    )
    if reason:
        raise FolderError(
            f"{folder.path} holds another run, of {was['name']}, and this model is not that one: {reason}."
        )


def check_same_examples(folder: RunFolder, recorded: Record, name: str, examples: pd.DataFrame) -> None:
    """A function's name does not show that its code is unchanged, but its results do."""
    if recorded["examples_hash"] != _examples_hash(examples):
        raise _another_run(folder, f"the grader or extractor now gives other labels or spans on {name}")


def _data_hash(questions: QuestionSet) -> str:
    return fingerprint(sorted(questions.questions, key=lambda row: row.id))


def _examples_hash(examples: pd.DataFrame) -> str:
    columns = ["id", "token_ids", "correct", "question_positions", "subject_positions", "answer_positions"]
    rows = examples[columns].sort_values("id").astype(object).to_numpy().tolist()
    return hashlib.sha256(json.dumps(rows, default=str).encode()).hexdigest()[:16]


def _another_run(folder: RunFolder, reason: str) -> FolderError:
    return FolderError(
        f"{folder.path} holds another run: {reason}. Choose a new folder, and name this one with reuse "
        "to keep its answers and activations."
    )

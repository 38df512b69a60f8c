"""Rebuilding the damaged files of a finished run, from its cache or from the model."""

from dataclasses import replace
from typing import Any

import pandas as pd

from anchorlens.core.errors import FolderError
from anchorlens.core.results import Results
from anchorlens.pipeline.answering import answer_set
from anchorlens.pipeline.fitting import fit_set, joined, views_per_pathway
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.record import Sets, examples_hash
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.stages import Stages
from anchorlens.store.contents import ATTENTION, ESSENTIAL


def repair(results: Results, runner: Runner, labeller: Labeller, stages: Stages, sets: Sets) -> Results:
    """Files that are whole stay as they are."""
    lost = [file for file in results.damaged if file in (*ESSENTIAL, ATTENTION)]
    if not lost:
        return results
    runner.progress.say(f"Rebuilding what is missing or damaged: {', '.join(lost)}")
    names = list(results.record["datasets"])
    refitted = []
    for name in names:
        if results.examples.empty:
            table = _answer_again(results, runner, labeller, name, sets)
        else:
            table = results.examples[results.examples["dataset"] == name].reset_index(drop=True)
        refitted.append(fit_set(runner, stages, name, table, views_per_pathway(len(names))))
    rebuilt = joined(results.record, refitted)
    parts = [file.split(".")[0] for file in lost]
    mended: dict[str, Any] = {part: getattr(rebuilt, part) for part in parts}
    if "effects" in mended:
        results.record.pop("interventions", None)
        runner.progress.say("effects.parquet also held any experiments and interventions: run those again.")
        results = results.without_summaries()
    return replace(results, **mended, damaged=tuple(file for file in results.damaged if file not in lost))


def _answer_again(
    results: Results, runner: Runner, labeller: Labeller, name: str, sets: Sets
) -> pd.DataFrame:
    recorded = results.record["datasets"]
    if name not in sets:
        raise FolderError(
            f"examples.parquet is damaged, and rebuilding it needs all of {', '.join(recorded)}."
        )
    table = answer_set(runner, labeller, name, sets[name])
    if examples_hash(table) != recorded[name]["examples_hash"]:
        raise FolderError(
            f"examples.parquet is damaged, and {name} now gives other labels or spans than the other files "
            "rest on. Choose a new folder, and name this one with reuse to keep its answers."
        )
    return table

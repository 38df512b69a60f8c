"""Rebuilding the damaged files of a finished run, from its cache or from the model."""

from dataclasses import replace
from typing import Any

from anchorlens.core.errors import FolderError
from anchorlens.core.results import Results
from anchorlens.data import QuestionSet
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.record import examples_hash
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sets import fit, joined, run_model
from anchorlens.store.contents import ATTENTION, ESSENTIAL


def repair(results: Results, runner: Runner, labeller: Labeller, sets: dict[str, QuestionSet]) -> Results:
    """Files that are whole stay as they are."""
    lost = [name for name in results.damaged if name in (*ESSENTIAL, ATTENTION)]
    if not lost:
        return results
    runner.progress.say(f"Rebuilding what is missing or damaged: {', '.join(lost)}")
    recorded, again = results.record["datasets"], []
    for name, about in recorded.items():
        if not results.examples.empty:
            examples = results.examples[results.examples["dataset"] == name].reset_index(drop=True)
        elif name not in sets:
            raise FolderError(
                f"examples.parquet is damaged, and rebuilding it needs all of {', '.join(recorded)}."
            )
        elif (
            examples_hash(examples := run_model(runner, labeller, name, sets[name])) != about["examples_hash"]
        ):
            raise FolderError(
                f"examples.parquet is damaged, and {name} now gives other labels or spans than the other files "
                "rest on. Choose a new folder, and name this one with reuse to keep its answers."
            )
        again.append(fit(runner, name, examples, views=2 if len(recorded) == 1 else 1))
    rebuilt = joined(results.record, again)
    mended: dict[str, Any] = {part: getattr(rebuilt, part) for part in (name.split(".")[0] for name in lost)}
    if "effects" in mended:
        results.record.pop("interventions", None)
        runner.progress.say("effects.parquet also held any experiments and interventions: run those again.")
        results = results.without_summaries()
    return replace(results, **mended, damaged=tuple(name for name in results.damaged if name not in lost))

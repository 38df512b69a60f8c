"""Comparing detectors on held-out folds, and across its data sets."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from anchorlens.core.progress import Progress
from anchorlens.core.results import Names, Results
from anchorlens.core.settings import Settings
from anchorlens.detectors.metrics import REFERENCE, detector_table
from anchorlens.detectors.platt import Scores, Weights
from anchorlens.detectors.registry import METHODS, check_method, obstacle, predict, train
from anchorlens.detectors.training import Training, whole_split
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes import assign_groups
from anchorlens.probes.crossfit import Mask
from anchorlens.stats.intervals import auc_within
from anchorlens.stats.tables import build

Tables = dict[str, pd.DataFrame]

_TRANSFER_COLUMNS = {"detector": str, "trained_on": str, "tested_on": str, "auc": float}
# What a new result replaces in each table.
_KEYS = {
    "detectors": ["dataset", "detector"],
    "detections": ["dataset", "detector"],
    "transfer": ["detector", "trained_on"],
}


def compare(
    examples: ExampleSet, names: list[str], others: list[ExampleSet], pooled: "Comparison | None" = None
) -> Iterator[Tables]:
    """One set's new rows, as they are finished: first those of the detectors that need no model."""
    comparison = Comparison(examples, pooled)
    free = [name for name in names if not METHODS[name].runs_model]
    yield comparison.tables(free) | {"transfer": comparison.transfer(free, others)}
    yield from (comparison.tables([name]) for name in names if name not in free)


def pool(examples: ExampleSet) -> "Comparison | None":
    """For training on several sets together, unless there is one, or they share too much to be split."""
    together = Comparison(examples)
    splits = together.training.splits
    can_split = len(splits) > examples.settings.folds and all(split.can_fit for split in splits)
    return together if examples.rows["dataset"].nunique() > 1 and can_split else None


class Comparison:
    """One set's detectors: for each fold one that never saw it, and for transfer one that saw every fold."""

    def __init__(self, examples: ExampleSet, pooled: "Comparison | None" = None) -> None:
        everything = whole_split(examples)
        self.examples, self.pooled, self.fold = examples, pooled, everything.fold
        self.training = Training(examples, [*everything.nested(), everything])
        self._scores: dict[str, Scores] = {}
        self._on_all_folds: dict[str, Weights] = {}

    def scores(self, name: str) -> Scores:
        """Each row's P(right), from the detector that never saw its fold."""
        if name not in self._scores:
            runs_model = METHODS[name].runs_model
            training = self.training.without_last() if runs_model else self.training
            trained, scores = train(name, training), np.full(len(self.fold), np.nan)
            for split, (_, p) in zip(training.splits, trained, strict=True):
                scores[~split.train] = p[~split.train]
            self._scores[name] = scores
            if not runs_model:
                self._on_all_folds[name] = trained[-1][0]
        return self._scores[name]

    def best_scores(self, name: str) -> Scores:
        """The same, but a detector that gains by it has learnt from the other sets too."""
        if self.pooled is None or not METHODS[name].pools_sets:
            return self.scores(name)
        return self.pooled.scores(name)[self.pooled.examples.rows["dataset"] == self.examples.name]

    def tables(self, names: list[str]) -> Tables:
        rows, scores = self.examples.rows, {name: self.best_scores(name) for name in (REFERENCE, *names)}
        detections = [rows[["dataset", "id"]].assign(detector=name, score=p) for name, p in scores.items()]
        return {
            "detectors": detector_table(self.examples.name, rows, scores),
            "detections": pd.concat(detections, ignore_index=True),
        }

    def transfer(self, names: list[str], others: list[ExampleSet]) -> pd.DataFrame:
        """Trained on this set alone: the out-of-fold AUC on it, and the AUC on other sets' unseen subjects."""
        aucs = {
            (name, self.examples.name): auc_within(self.training.correct, self.scores(name), None)
            for name in names
        }
        for other in others:
            unseen, correct = _unseen(self.examples.rows, other.rows), other.rows["correct"].to_numpy(bool)
            if shared := (~unseen).sum():
                self.examples.say(
                    f"transfer to {other.name} leaves out {shared} examples whose subject or question is in both."
                )
            for name in names:
                p = predict(name, self._on_all_folds[name], other)
                aucs[name, other.name] = auc_within(correct[unseen], p[unseen], None)
        blocks = [
            {"detector": name, "trained_on": self.examples.name, "tested_on": tested_on, "auc": auc}
            for (name, tested_on), auc in aucs.items()
        ]
        return build(blocks, _TRANSFER_COLUMNS)


def choose(names: Names, settings: Settings, progress: Progress) -> list[str]:
    """The named detectors and the reference, or by default all that the run allows."""
    if names is None:
        reasons = {name: obstacle(name, settings) for name in METHODS}
        for reason in filter(None, reasons.values()):
            progress.say(f"Skipped: {reason}")
        return [name for name, reason in reasons.items() if not reason]
    asked = [names] if isinstance(names, str) else list(names)
    for name in asked:
        check_method(name, settings)
    return [name for name in METHODS if name in asked or name == REFERENCE]


def _unseen(train: pd.DataFrame, test: pd.DataFrame) -> Mask:
    both = pd.concat([train, test])
    groups = assign_groups(both["question"], both["subject"])
    seen = set(groups[: len(train)])
    return np.array([group not in seen for group in groups[len(train) :]])


def added(results: Results, tables: Tables) -> Results:
    """The results with new rows, in one order however many calls made them."""

    def rank(column: pd.Series) -> pd.Series:
        order = METHODS if column.name == "detector" else results.record["datasets"]
        return column.map({value: index for index, value in enumerate(order)})

    for name, table in tables.items():
        merged = results.with_rows(name, table, _KEYS[name]).extras[name]
        merged = merged.sort_values(
            _KEYS[name] + ["tested_on"] * (name == "transfer"), key=rank, ignore_index=True
        )
        results = replace(results, extras=results.extras | {name: merged})
    return results

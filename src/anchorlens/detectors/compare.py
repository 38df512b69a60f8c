"""Comparing detectors on a run's own folds, and across its data sets."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from anchorlens.analysis.intervals import auc_within
from anchorlens.analysis.tables import build
from anchorlens.detectors.evidence import Evidence, chosen_sets, from_run
from anchorlens.detectors.linear import Mask, Scores, Split, Weights
from anchorlens.detectors.methods import METHODS, check_method, obstacle, predict, train
from anchorlens.detectors.metrics import REFERENCE, detector_table
from anchorlens.detectors.training import Training
from anchorlens.pipeline.workspace import Workspace, merged
from anchorlens.probes import assign_groups

DETECTORS = tuple(METHODS)
Names = str | Sequence[str] | None

_TRANSFER_COLUMNS = {"detector": str, "trained_on": str, "tested_on": str, "auc": float}
# What a new result replaces in each table.
_KEYS = {
    "detectors": ["dataset", "detector"],
    "detections": ["dataset", "detector"],
    "transfer": ["detector", "trained_on"],
}


def detect(
    workspace: Workspace, names: Names = None, datasets: Names = None
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Fit the detectors on each set, and add them to the run. Returns the new rows of its three tables.

    They are the comparison, the out-of-fold scores, and the AUC on each of the run's other sets.
    """
    chosen = _choose(workspace, names)
    found: dict[str, pd.DataFrame] = {}

    def keep(tables: dict[str, pd.DataFrame]) -> None:
        found.update(_added(workspace, found, tables))
        saved = _added(workspace, workspace.results.extras, tables)
        workspace.commit(effects=None, draw=False, **saved)

    with workspace.editing():
        sets = chosen_sets(workspace, datasets)
        evidence = {name: from_run(workspace, [name]) for name in workspace.datasets()}
        for dataset in sets:
            comparison = Comparison(evidence[dataset])
            others = [other for name, other in evidence.items() if name != dataset]
            free = [name for name in chosen if not METHODS[name].runs_model]
            tables = comparison.tables(free)
            keep(tables | {"transfer": comparison.transfer(free, others)})
            for name in chosen:
                if name not in free:
                    keep(comparison.tables([name]))
        workspace.commit()
    return found["detectors"], found["detections"], found["transfer"]


class Comparison:
    """One set's detectors: for each fold one that never saw it, and for transfer one that saw every fold."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.fold = evidence.rows["fold"].to_numpy(dtype=int)
        splits = [Split(self.fold != held_out, self.fold) for held_out in np.unique(self.fold)]
        self.training = Training(evidence, [*splits, Split(np.ones(len(self.fold), dtype=bool), self.fold)])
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

    def tables(self, names: list[str]) -> dict[str, pd.DataFrame]:
        rows, scores = self.evidence.rows, {name: self.scores(name) for name in (REFERENCE, *names)}
        detections = [rows[["dataset", "id"]].assign(detector=name, score=p) for name, p in scores.items()]
        return {
            "detectors": detector_table(self.evidence.name, rows, scores),
            "detections": pd.concat(detections, ignore_index=True),
        }

    def transfer(self, names: list[str], others: list[Evidence]) -> pd.DataFrame:
        """The out-of-fold AUC on this set, and the AUC on each other set's unseen subjects and questions."""
        aucs = {
            (name, self.evidence.name): auc_within(self.training.correct, self.scores(name), None)
            for name in names
        }
        for other in others:
            unseen, correct = _unseen(self.evidence.rows, other.rows), other.rows["correct"].to_numpy(bool)
            if shared := (~unseen).sum():
                self.evidence.progress.say(
                    f"Transfer from {self.evidence.name} to {other.name} leaves out {shared} examples "
                    "whose subject or question is in both."
                )
            for name in names:
                p = predict(name, self._on_all_folds[name], other)
                aucs[name, other.name] = auc_within(correct[unseen], p[unseen], None)
        blocks = [
            {"detector": name, "trained_on": self.evidence.name, "tested_on": tested_on, "auc": auc}
            for (name, tested_on), auc in aucs.items()
        ]
        return build(blocks, _TRANSFER_COLUMNS)


def _choose(workspace: Workspace, names: Names) -> list[str]:
    if names is None:
        reasons = {name: obstacle(name, workspace.settings) for name in DETECTORS}
        for reason in filter(None, reasons.values()):
            workspace.progress.say(f"Skipped: {reason}")
        return [name for name, reason in reasons.items() if not reason]
    asked = [names] if isinstance(names, str) else list(names)
    for name in asked:
        check_method(name, workspace.settings)
    return [name for name in DETECTORS if name in asked or name == REFERENCE]


def _unseen(train: pd.DataFrame, test: pd.DataFrame) -> Mask:
    both = pd.concat([train, test])
    groups = assign_groups(both["question"], both["subject"])
    seen = set(groups[: len(train)])
    return np.array([group not in seen for group in groups[len(train) :]])


def _added(
    workspace: Workspace, old: dict[str, pd.DataFrame], new: dict[str, pd.DataFrame]
) -> dict[str, pd.DataFrame]:
    """The tables with their new rows, in one order however many calls made them."""
    sets = list(workspace.results.record["datasets"])

    def rank(column: pd.Series) -> pd.Series:
        order = DETECTORS if column.name == "detector" else sets
        return column.map({value: index for index, value in enumerate(order)})

    return {
        name: merged(old.get(name), table, _KEYS[name]).sort_values(
            _KEYS[name] + ["tested_on"] * (name == "transfer"), key=rank, ignore_index=True
        )
        for name, table in new.items()
    }

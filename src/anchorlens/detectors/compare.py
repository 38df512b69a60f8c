"""Comparing detectors on held-out folds, and across a run's data sets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from jaxtyping import Int

from anchorlens.core.example import SENTENCE, STATEMENT
from anchorlens.core.progress import Progress
from anchorlens.core.results import Names, Results, Tables, listed_names
from anchorlens.core.settings import Settings
from anchorlens.detectors.abstaining import coverage_chart
from anchorlens.detectors.metrics import REFERENCE, detector_table, table_from_detections
from anchorlens.detectors.platt import Scores, Weights
from anchorlens.detectors.registry import METHODS, check_method, definitions, obstacle, predict, train
from anchorlens.detectors.training import Training, whole_split
from anchorlens.pipeline.analysis import Analysis, Draft, Exhibit
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.probe_warnings import probe_notes
from anchorlens.probes.ties import groups_of
from anchorlens.stats.intervals import auc_within
from anchorlens.stats.tables import build
from anchorlens.visual.building import empty_chart, floats, point_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, HeatMap, Ticks
from anchorlens.visual.lettering import shorten
from anchorlens.visual.words import what_to_run

_NO_SCORER = -1
_TRANSFER_COLUMNS = {"detector": str, "trained_on": str, "tested_on": str, "auc": float}


@dataclass(frozen=True, kw_only=True)
class Detect(Analysis):
    name = "detect"
    order = 50
    tables = {
        "detections": ("dataset", "detector"),
        "detectors": ("dataset", "detector"),
        "transfer": ("detector", "trained_on"),
    }
    summaries = ("detectors",)  # added with each set's scores, and made from those again if it is lost
    result = "detectors"
    gets_probe_warnings = False  # its own figure shows how good each probe is
    title = "Hallucination detectors"
    caption = (
        "Held-out AUC on the same folds. A detector beats the plain probe only where the interval of "
        "its gain lies wholly above 0."
    )

    detectors: tuple[str, ...]

    @classmethod
    def of(cls, names: Names, settings: Settings, kind: str | None, progress: Progress) -> "Detect":
        """With the named detectors and the reference, or by default with all that the run allows."""
        if names is None:
            reasons = {
                name: obstacle(name, settings)
                for name, method in METHODS.items()
                if not method.only_when_named
            }
            for name in reasons:
                if kind == SENTENCE and METHODS[name].runs_model:
                    reasons[name] = f"{name} takes a pass for each sentence, so it runs only if you name it."
            for reason in filter(None, reasons.values()):
                progress.say(f"Skipped: {reason}")
            return cls(detectors=tuple(name for name, reason in reasons.items() if not reason))
        asked = listed_names(names)
        for name in asked:
            check_method(name, settings, kind)
        return cls(detectors=tuple(name for name in METHODS if name in asked or name == REFERENCE))

    def add_to(self, draft: Draft, sets: Sequence[ExampleSet]) -> Tables:
        """The sets are not independent: "combined" learns from all that are chosen, and transfer tests on all."""
        every_set = {name: draft.examples(name) for name in draft.results.probed()}
        chosen = [examples.name for examples in sets]
        in_run_order = [name for name in every_set if name in chosen]
        pooled = pool(draft.examples(*in_run_order))
        added = replace(draft.results, extras={})
        for name in chosen:
            others = [examples for examples in every_set.values() if examples.name != name]
            for tables in compare(every_set[name], self.detectors, others, pooled):
                added = self.merged(added, tables)
                draft.update(self.merged(draft.results, tables))
        return added.extras

    def merged(self, results: Results, tables: Tables) -> Results:
        """The rows come in one order, however many calls made them."""

        def rank(column: pd.Series) -> pd.Series:
            order = METHODS if column.name == "detector" else results.record["datasets"]
            return column.map({value: index for index, value in enumerate(order)})

        results = super().merged(results, tables)
        extras = dict(results.extras)
        for name in tables:
            keys = [column for column in (*self.tables[name], "tested_on") if column in extras[name]]
            extras[name] = extras[name].sort_values(keys, key=rank, ignore_index=True)
        return replace(results, extras=extras)

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        return {"detectors": table_from_detections(results.extras["detections"], results.examples)}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return detectors_chart(results.extras["detectors"])

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        notes = probe_notes(results)
        if "detectors" in results.extras:
            yield Exhibit(cls.title, cls.caption, cls.chart(results).with_notes(notes))
        if "detections" in results.extras:
            yield Exhibit(
                "Risk against coverage",
                "How many of the accepted answers are wrong, if only those with the highest scores are accepted. "
                "At the right edge all are, so the risk is the model's own.",
                coverage_chart(results).with_notes(notes),
            )
        # With one set, the only cell would repeat the figure above.
        if "transfer" in results.extras and results.extras["transfer"]["tested_on"].nunique() > 1:
            yield Exhibit(
                "Transfer between sets",
                "AUC of a detector trained on one set and tested on another, where 0.5 is chance.",
                transfer_chart(results.extras["transfer"]).with_notes(notes),
            )


def compare(
    examples: ExampleSet, names: Sequence[str], others: list[ExampleSet], pooled: "Comparison | None" = None
) -> Iterator[Tables]:
    """One set's new rows, as they are finished: first those of the detectors that need no model."""
    comparison = Comparison(examples, pooled)
    without_model = [name for name in names if not METHODS[name].runs_model]
    yield comparison.tables(without_model) | {"transfer": comparison.transfer(without_model, others)}
    for name in names:
        if METHODS[name].runs_model:
            yield comparison.tables([name])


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
        self.examples = examples
        self.pooled = pooled
        self.fold = everything.fold
        self.training = Training(examples, [*everything.nested(), everything])
        self._scores: dict[str, Scores] = {}
        self._weights: dict[str, list[Weights]] = {}  # without each fold in turn, and then on all of them

    def scores(self, name: str) -> Scores:
        """Each row's P(right), from the detector that never saw its fold."""
        if name in self._scores:
            return self._scores[name]
        # The last split holds every fold and serves only transfer, which leaves out detectors that run the model.
        runs_model = METHODS[name].runs_model
        training = self.training.without_last() if runs_model else self.training
        trained = train(name, training)
        scores = np.full(len(self.fold), np.nan)
        for split, (_, p) in zip(training.splits, trained, strict=True):
            scores[~split.train] = p[~split.train]
        self._scores[name] = scores
        if not runs_model:
            self._weights[name] = [weights for weights, _ in trained]
        return scores

    def best_scores(self, name: str) -> Scores:
        """The same, but a detector that gains by it has learnt from the other sets too."""
        if self.pooled is None or not METHODS[name].pools_sets:
            return self.scores(name)
        in_this_set = self.pooled.examples.rows["dataset"] == self.examples.name
        return self.pooled.scores(name)[in_this_set]

    def tables(self, names: list[str]) -> Tables:
        rows = self.examples.rows
        scores = {name: self.best_scores(name) for name in (REFERENCE, *names)}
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
            scorer = self._scorers(other)
            correct = other.rows["correct"].to_numpy(bool)
            if shared := (scorer == _NO_SCORER).sum():
                self.examples.say(
                    f"transfer to {other.name} leaves out {shared} examples whose subject or question is in both."
                )
            for name in names:
                p = np.full(len(scorer), np.nan)
                for split in set(scorer.tolist()) - {_NO_SCORER}:
                    p[scorer == split] = predict(name, self._weights[name][split], other)[scorer == split]
                aucs[name, other.name] = auc_within(correct, p, None)
        blocks = [
            {"detector": name, "trained_on": self.examples.name, "tested_on": tested_on, "auc": auc}
            for (name, tested_on), auc in aucs.items()
        ]
        return build(blocks, _TRANSFER_COLUMNS)

    def _scorers(self, other: ExampleSet) -> Int[np.ndarray, " row"]:
        """For each of another set's rows, the split whose detector has seen nothing that it is tied to.

        A set of negations is tied to its originals throughout. So a statement may go to the detector of their fold.
        """
        groups = groups_of([self.examples.rows, other.rows])
        folds, split_of_row = np.unique(self.fold, return_inverse=True)
        seen_in = defaultdict(set)
        for group, split in zip(groups, split_of_row.tolist(), strict=False):
            seen_in[group].add(split)
        scorers = []
        for group in groups[len(self.fold) :]:
            if group not in seen_in:
                scorers.append(len(folds))
            elif other.kind == STATEMENT and len(seen_in[group]) == 1:
                scorers.append(min(seen_in[group]))
            else:
                scorers.append(_NO_SCORER)
        return np.array(scorers)


def detectors_chart(table: pd.DataFrame) -> Chart:
    """Each detector's AUC, and its paired gain over the plain probe, with 95% intervals."""
    if table.empty:
        return empty_chart("Detectors", "No detector could be fitted.")
    sets = sets_in(table)
    rows = {detector: shorten(detector, 40) for detector in table["detector"].unique()}
    auc = point_panel(
        "Telling right from wrong", table, "auc", x=Axis("AUC"), by="detector", rows=rows, levels=[0.5]
    )
    gain = point_panel(
        "Gain over the plain probe",
        table,
        "gain",
        x=Axis("AUC points (0.01 each)"),
        by="detector",
        rows=rows,
        levels=[0],
    )
    row_height = max(0.26, 0.085 * len(sets))
    panel_height = max(1.4, len(rows) * row_height)
    arrangement = Arrangement(panel_size=(3.4, panel_height), share_y=True, side_margin=0.25)
    return Chart(
        [auc, gain],
        legend=split_legend(sets),
        definitions=definitions(table["detector"]),
        arrangement=arrangement,
    )


def transfer_chart(transfer: pd.DataFrame) -> Chart:
    """AUC when a detector is trained on one set and tested on another, with one panel per detector."""
    if transfer.empty:
        return empty_chart(
            "Transfer between sets", f"No detector was trained on these sets. {what_to_run('detect')}"
        )
    sets = list(dict.fromkeys([*transfer["trained_on"], *transfer["tested_on"]]))
    labels = [shorten(dataset, 24) for dataset in sets]
    panels = []
    for detector in transfer["detector"].unique():
        rows = transfer[transfer["detector"] == detector]
        auc = rows.pivot(index="trained_on", columns="tested_on", values="auc").reindex(sets, columns=sets)
        panel = HeatMap(
            f"{detector}: AUC",
            x=Axis("Tested on", ticks=Ticks(labels, rotation=45, make_room=True)),
            y=Axis("Trained on", ticks=Ticks(labels, make_room=True)),
            values=floats(auc),
            value_label="AUC",
            value_limits=(0, 1),
            first_row_on_top=True,
            write_values=True,
        )
        panels.append(panel)
    side = max(2.0, 0.5 * len(sets))
    cells = "On the diagonal, a set is tested on its own held-out folds."
    if any(np.isnan(panel.values).any() for panel in panels):
        cells += " A grey cell was not measured."
    return Chart(
        panels,
        definitions=[*definitions(transfer["detector"]), cells],
        arrangement=Arrangement(panel_size=(side, side), share_y=True, side_margin=0.5),
    )

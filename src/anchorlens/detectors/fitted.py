"""A detector that is trained on a whole run, saved, and used on new questions."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from anchorlens.data import Question, load_sets
from anchorlens.detectors import saving
from anchorlens.detectors.evidence import Evidence, chosen_sets, from_run
from anchorlens.detectors.linear import Split, Weights
from anchorlens.detectors.methods import METHODS, check_method, predict, train
from anchorlens.detectors.training import Training, p_q_anchored
from anchorlens.errors import AnchorlensError, ModelError
from anchorlens.models.engine import Engine
from anchorlens.models.identity import difference
from anchorlens.models.loading import adapt
from anchorlens.pipeline.activations import reading_of, split_into_shards
from anchorlens.pipeline.examples import Extractor, Labeller, examples_table
from anchorlens.pipeline.responses import TOO_LONG, Responder
from anchorlens.pipeline.workspace import Workspace
from anchorlens.probes.folds import assign_folds, assign_groups
from anchorlens.progress import Progress
from anchorlens.settings import Settings
from anchorlens.store.cache import Cache

Folder = str | os.PathLike[str]
_OPTIONS = (
    *("batch_tokens", "device", "dtype", "device_map"),
    *("offload_folder", "revision", "trust_remote_code"),
)
_MODEL_FIELDS = {"name", "source", "revision", "dtype", "n_layers", "d_model", "weights", "signature"}
_COLUMNS = [
    *("dataset", "id", "question", "response", "answer"),
    *("p_right", "p_q_anchored", "pathway", "correct", "truncated", "retokenized", "skipped"),
]


class Detector:
    """A fitted hallucination detector for one model, from `Study.detector` or `load_detector`.

    It prompts, finds spans and reads activations with the settings of the run that trained it.
    """

    def __init__(self, record: dict[str, Any], weights: Weights, engine: Callable[[], Engine]) -> None:
        self._record, self._weights, self._engine = record, weights, engine
        self._settings = Settings(**record["settings"])

    @property
    def name(self) -> str:
        """The kind of detector, such as "combined"."""
        return self._record["name"]

    def save(self, folder: Folder) -> Path:
        """Write the detector as JSON and safetensors, and return the folder.

        Args:
            folder: A new or empty folder, or one with an earlier detector, which is replaced.
        """
        path = Path(folder).expanduser()
        saving.write(path, self._record, self._weights)
        return path

    def score(
        self,
        data: Any,
        *,
        model: Any = None,
        columns: Mapping[str, str | None] | None = None,
        extractor: Extractor | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Say how likely each answer is to be right. The model answers the rows that have no `response`.

        Args:
            data: Questions in any form that `run` takes. Gold answers are not needed.
            model: The detector's model, if it is not to be loaded by its recorded name. Another is refused.
            columns: Maps our field names to your columns.
            extractor: The run's `extractor`, if it had one.
            progress: Show progress.

        Returns:
            One row an input row, in order. `p_right` is calibrated on the training sets, and `pathway` is "Q"
                where the predicted `p_q_anchored` is above 0.5. They are null where `skipped` gives a reason.
                `correct` is filled only for rows with gold answers, and plays no part in the score.
        """
        if data is None:
            raise AnchorlensError("score needs questions: a file, a DataFrame or a list of dicts.")
        if extractor is None and self._record["extractor"] and METHODS[self.name].uses_spans:
            raise AnchorlensError(
                f"This detector was trained on spans from {self._record['extractor']}: pass it as extractor=."
            )
        sets, shown = load_sets(data, columns=columns, need_answers=False), Progress(progress)
        engine = self._engine() if model is None else _checked(self._record, _load(self._record, model, {}))
        labeller, tables = Labeller(self._settings, extractor=extractor), []
        for name, questions in sets.items():
            asked, parts = questions.questions, []
            with shown.bar(f"{name}: scoring", len(asked)) as bar:
                for shard in split_into_shards([row.question for row in asked], [row.id for row in asked]):
                    scored = self._score_shard(engine, labeller, name, [asked[index] for index in shard])
                    parts.append(scored.set_axis(shard))
                    bar.update(len(shard))
            tables.append(pd.concat(parts).sort_index())
            for reason, count in tables[-1]["skipped"].value_counts().items():
                shown.say(f"{name}: skipped {count} of {len(asked)} rows: {reason}.")
        return pd.concat(tables, ignore_index=True)

    def _score_shard(
        self, engine: Engine, labeller: Labeller, name: str, questions: list[Question]
    ) -> pd.DataFrame:
        quiet = Progress(False)
        scratch, settings = Cache(None, quiet), self._settings
        answered = Responder(engine, settings, scratch).respond(questions)
        table = examples_table([labeller.describe(name, row) for row in answered])
        good = table["skipped"].isna().to_numpy()
        rows, p = table[good].reset_index(drop=True), np.full((2, len(table)), np.nan)

        @cache
        def all_layers(condition: str) -> Tensor:
            return engine.read([reading_of(row, condition) for row in rows.itertuples()], settings.site)

        def read(condition: str, layer: int) -> Tensor:
            return all_layers(condition)[:, layer]

        if good.any():
            n_layers = engine.adapter.n_layers
            evidence = Evidence(name, rows, read, n_layers, settings, lambda: engine, scratch, quiet)
            p[:, good] = p_q_anchored(self._weights, evidence)
            p[0, good] = predict(self.name, self._weights, evidence)
        engine.reset()
        unscored = np.isnan(p[0])
        p[1, unscored] = np.nan
        table["skipped"] = table["skipped"].mask(good & unscored, TOO_LONG)  # P(True) asks a longer question
        pathway = pd.Series(np.where(p[1] > 0.5, "Q", "A"), dtype="string").mask(unscored)
        return table.assign(p_right=p[0], p_q_anchored=p[1], pathway=pathway)[_COLUMNS]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} ({entry['used']:,})" for name, entry in self._record["datasets"].items())
        return f"<Detector {self.name} for {self._record['model']['name']}, trained on {sizes}>"


def fit_detector(
    workspace: Workspace, name: str = "combined", datasets: str | Sequence[str] | None = None
) -> Detector:
    """Train one detector on all usable rows of the chosen sets."""
    check_method(name, workspace.settings)
    # Its passes are kept in the folder's cache, which has one writer.
    with workspace.editing() if METHODS[name].runs_model else nullcontext():
        evidence = from_run(workspace, chosen_sets(workspace, datasets))
        everything = Split(np.ones(len(evidence.rows), dtype=bool), _folds(evidence))
        [(weights, _)] = train(name, Training(evidence, [everything]))
    run, by_set = workspace.results.record, evidence.rows.groupby("dataset", sort=False)["correct"]
    record = {
        "name": name,
        **copy.deepcopy({key: run[key] for key in ("settings", "model", "packages")}),
        "extractor": run["functions"]["extractor"],
        "datasets": {
            dataset: {
                "hash": run["datasets"][dataset]["hash"],
                "used": len(labels),
                "right": int(labels.sum()),
            }
            for dataset, labels in by_set
        },
    }
    return Detector(record, weights, workspace.engine)


def load_detector(folder: Folder, *, model: Any = None, **loading: Any) -> Detector:
    """Open a saved detector. No model is loaded until it scores.

    Args:
        folder: Where `Detector.save` wrote it.
        model: The detector's model, if it cannot be loaded by its recorded name. Another model is refused.
        **loading: `batch_tokens`, and any keyword of [`load_model`][anchorlens.load_model].
    """
    if unknown := loading.keys() - _OPTIONS:
        raise AnchorlensError(
            f"load_detector has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}."
        )
    path = Path(folder).expanduser()
    record, weights = saving.read(path)
    loaded = cache(lambda: _load(record, model, loading))
    try:
        missing = {"extractor", "datasets"} - record.keys() | _MODEL_FIELDS - record["model"].keys()
        if missing:
            raise KeyError(min(missing))
        check_method(record["name"], Settings(**record["settings"]))
    except (KeyError, TypeError, AttributeError, AnchorlensError) as error:
        raise saving.damaged(path, error) from error
    return Detector(record, weights, lambda: _checked(record, loaded()))


def _folds(evidence: Evidence) -> np.ndarray:
    """One set keeps the run's folds. Several are split afresh, as a subject may be in more than one."""
    rows, settings = evidence.rows, evidence.settings
    if rows["dataset"].nunique() == 1:
        return rows["fold"].to_numpy(dtype=int)
    groups = assign_groups(rows["question"], rows["subject"])
    return assign_folds(
        groups, rows["correct"].to_numpy(bool), n_folds=settings.folds, seed=settings.probe_seed
    )


def _load(record: dict[str, Any], model: Any, loading: dict[str, Any]) -> Engine:
    recorded, options = record["model"], dict(loading)
    batch_tokens = options.pop("batch_tokens", None)
    if model is None:
        model, options = recorded["source"], {"revision": recorded["revision"]} | options
    if isinstance(model, str | os.PathLike):
        options = {"dtype": recorded["dtype"]} | options
    return Engine(adapt(model, **options), mode=record["settings"]["mode"], batch_tokens=batch_tokens)


def _checked(record: dict[str, Any], engine: Engine) -> Engine:
    """Checked on every use: the model's owner may have changed it or added hooks since."""
    engine.reset()
    if reason := difference(record["model"], engine.identify()):
        raise ModelError(
            f"This detector is for {record['model']['name']}, and this model is not that one: {reason}."
        )
    return engine

"""A detector that is trained on a whole run, saved, and used on new questions."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.example import SENTENCE, Example, to_table
from anchorlens.core.model_options import DEFAULT_OPTIONS, ModelOptions
from anchorlens.core.paths import user_path
from anchorlens.core.progress import Progress
from anchorlens.core.results import Record
from anchorlens.core.settings import Settings
from anchorlens.data import Question, load_sets
from anchorlens.data.table import shown
from anchorlens.detectors import saving
from anchorlens.detectors.abstaining import Promise, check_certificate, train_and_certify
from anchorlens.detectors.highlights import Highlights
from anchorlens.detectors.platt import Weights
from anchorlens.detectors.registry import METHODS, check_method, predict, train
from anchorlens.detectors.training import Training, p_q_anchored, whole_split
from anchorlens.models.adapter import TOO_LONG
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Extractor, Labeller
from anchorlens.pipeline.reader import AnswerReader, about_reader, recorded_reader
from anchorlens.pipeline.record import Sets
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sentences import by_sentence, with_responses
from anchorlens.pipeline.unscored import unscored_sentences
from anchorlens.stats.tables import from_rows

Folder = str | os.PathLike[str]
_LONG_RESPONSE = 256  # tokens
_MODEL_FIELDS = {"name", "source", "revision", "dtype", "n_layers", "d_model", "weights", "signature"}
_COLUMNS = [
    *("dataset", "id", "question", "response", "answer"),
    *("p_right", "p_q_anchored", "pathway", "correct", "truncated", "retokenized", "skipped"),
    "unscored_sentences",
]


class Detector:
    """A fitted hallucination detector for one model, from `Study.detector` or `load_detector`.

    It prompts, finds spans and reads activations with the settings of the run that trained it.
    """

    def __init__(self, record: dict[str, Any], weights: Weights, model: RecordedModel) -> None:
        self._record = record
        self._weights = weights
        self._model = model
        self._settings = Settings(**record["settings"])

    @property
    def name(self) -> str:
        """The kind of detector, such as "combined"."""
        return self._record["name"]

    @property
    def threshold(self) -> float | None:
        """The lowest `p_right` that is accepted. None if no `risk` was asked for, or none could be certified."""
        return self._record.get("certificate", {}).get("threshold")

    def save(self, folder: Folder) -> Path:
        """Write the detector as JSON and safetensors, and return the folder.

        Args:
            folder: A new or empty folder, or one with an earlier detector, which is replaced.
        """
        path = user_path(folder)
        saving.write(path, self._record, self._weights)
        return path

    def score(
        self,
        data: Any,
        *,
        model: Any = None,
        columns: Mapping[str, str | None] | None = None,
        encoding: str | None = None,
        extractor: Extractor | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Say how likely each answer is to be right. The model answers the rows that have no `response`.

        One span of each response is scored, its exact `answer`. If responses have further sentences, it warns. A
        detector that was fitted on sentences gives a row for each instead, with `parent_id`, `start` and `end`.

        Args:
            data: Questions in any form that `run` takes. Gold answers are not needed.
            model: The detector's model, if it is not to be loaded by its recorded name. Another is refused.
            columns: Maps our field names to your columns, or to paths into nested rows. None leaves a field unread.
            encoding: That of a text file, such as "cp1252". By default it is detected.
            extractor: The run's `extractor`, if it had one.
            progress: Show progress.

        Returns:
            One row per input row, in order. `p_right` is calibrated on the training sets, and `pathway` is "Q"
                where the predicted `p_q_anchored` is above 0.5. They are null where `skipped` gives a reason.
                `correct` is filled only for rows with gold answers, and plays no part in the score.
                `unscored_sentences` counts the response's other sentences, which `p_right` does not judge. With a
                `risk`, `accept` says whether `p_right` reaches the `threshold`. If there is none, no row is accepted.
        """
        is_by_sentence = self._record.get("fitted_on") == SENTENCE
        check_choice("progress", progress, (False, True))
        reporter = Progress(progress)
        sets = self._read("score", data, columns, encoding, extractor, is_by_sentence)
        runner = self._runner(model, reporter)
        if is_by_sentence:
            scored = self._score_sentences(self._answered(sets, runner, None), runner, extractor)
        else:
            scored = self._score_sets(sets, runner, extractor)
            _warn_of_unscored(scored)
        if "certificate" in self._record:
            scored["accept"] = scored["p_right"] >= (np.inf if self.threshold is None else self.threshold)
            if self.threshold is None:
                reporter.say("Note: This detector has no certified threshold, so it accepts no answer.")
        return scored

    def highlight(
        self,
        data: Any,
        *,
        model: Any = None,
        columns: Mapping[str, str | None] | None = None,
        encoding: str | None = None,
        extractor: Extractor | None = None,
        max_new_tokens: int | None = None,
        progress: bool = True,
    ) -> Highlights:
        """Show each response with its sentences shaded by their P(right). It needs no labels.

        A detector that was not fitted on sentences warns that they are out of its range. The options that are not
        listed here are those of `score`.

        Args:
            data: Rows with a `question`, a `context` or both. The model answers those that have no `response`.
                `sentence_spans` replace our splitting, and any `wrong_spans` are shown beside the scores.
            max_new_tokens: The longest response that the model writes. By default 256, or the run's if that is more.
        """
        check_choice("progress", progress, (False, True))
        sets = self._read("highlight", data, columns, encoding, extractor, long_answers=True)
        notes = []
        if (fitted_on := self._record.get("fitted_on")) != SENTENCE:
            notes.append(
                f"This detector was fitted on {'statements' if fitted_on else 'short answers'}, so the sentences of a "
                "long response are out of its range, and their scores may mean little. Fit one on rows that have "
                "wrong_spans."
            )
            warnings.warn(notes[0], stacklevel=2)
        runner = self._runner(model, Progress(progress))
        sets = self._answered(sets, runner, max_new_tokens)
        responses = {(name, row.id): row for name, rows in sets.items() for row in rows.questions}
        return Highlights(self._score_sentences(sets, runner, extractor), responses, notes)

    def _read(
        self,
        call: str,
        data: Any,
        columns: Mapping[str, str | None] | None,
        encoding: str | None,
        extractor: Extractor | None,
        long_answers: bool,
    ) -> Sets:
        if data is None:
            raise AnchorlensError(f"{call} needs questions: a file, a DataFrame or a list of dicts.")
        self._check_extractor(extractor)
        return load_sets(
            data, columns=columns, encoding=encoding, need_answers=False, long_answers=long_answers
        )

    def _runner(self, model: Any, progress: Progress) -> Runner:
        return Runner(
            self._settings, self._model if model is None else _recorded_model(self._record, model), progress
        )

    def _answered(self, sets: Sets, runner: Runner, max_new_tokens: int | None) -> Sets:
        if max_new_tokens is None:
            max_new_tokens = max(self._settings.max_new_tokens or 1, _LONG_RESPONSE)
        writing = Runner(
            replace(self._settings, max_new_tokens=max_new_tokens), runner.model, runner.progress
        )
        return {name: with_responses(question_set, writing) for name, question_set in sets.items()}

    def _score_sentences(self, sets: Sets, runner: Runner, extractor: Extractor | None) -> pd.DataFrame:
        sets = {name: by_sentence(question_set) for name, question_set in sets.items()}
        scored = self._score_sets(sets, runner, extractor, needs_blocked=METHODS[self.name].uses_spans)
        places = [sets[name].own[id_] for name, id_ in zip(scored["dataset"], scored["id"], strict=True)]
        types = {"parent_id": "string", "start": "Int64", "end": "Int64"}
        return scored.drop(columns="unscored_sentences").join(from_rows(places, types))

    def _score_sets(
        self, sets: Sets, runner: Runner, extractor: Extractor | None, *, needs_blocked: bool = True
    ) -> pd.DataFrame:
        reporter = runner.progress
        reader = AnswerReader(self._settings, reporter, self._record)
        reader.settle(question for question_set in sets.values() for question in question_set.questions)
        notes = [f"{name}: {note}" for name, question_set in sets.items() for note in question_set.notes]
        for note in [*notes, *about_reader(reader.choice)]:
            reporter.say(f"Note: {note}")
        labeller = Labeller(self._settings, extractor=extractor, reader=reader, needs_blocked=needs_blocked)
        responder = Responder(runner, labeller)
        tables = []
        for name, question_set in sets.items():
            questions = question_set.questions
            score_shard = partial(self._score_shard, responder, name)
            rows = runner.map(f"{name}: scoring", questions, score_shard, runner.shards(name, questions))
            table = self._table(*zip(*rows, strict=True))
            for reason, count in table["skipped"].value_counts().items():
                reporter.say(f"{name}: skipped {count} of {len(rows)} rows: {reason}.")
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def _check_extractor(self, extractor: Extractor | None) -> None:
        trained_with = self._record["extractor"]
        uses_spans = METHODS[self.name].uses_spans
        if extractor is None:
            if trained_with and uses_spans:
                raise AnchorlensError(
                    f"This detector was trained on spans from {trained_with}: pass it as extractor=."
                )
        elif not callable(extractor):
            raise AnchorlensError(f"extractor must be a function, not {extractor!r}.")
        elif not trained_with and not uses_spans:
            raise AnchorlensError(
                f"extractor would change no score: the detector {self.name} does not read the question's subject "
                "or property. Leave it out."
            )

    def _score_shard(
        self, responder: Responder, name: str, questions: list[Question]
    ) -> list[tuple[Example, float, float]]:
        examples = responder.respond(name, questions)
        p_right = np.full(len(questions), np.nan)
        p_q = np.full(len(questions), np.nan)
        is_usable = [example.skipped is None for example in examples]
        if any(is_usable):
            example_set = ExampleSet.of(name, to_table(examples), responder.runner)
            p_right[is_usable] = predict(self.name, self._weights, example_set)
            p_q[is_usable] = p_q_anchored(self._weights, example_set)
        responder.runner.cache.discard(lambda _: True)
        return list(zip(examples, p_right, p_q, strict=True))

    def _table(
        self, examples: Sequence[Example], p_right: Sequence[float], p_q: Sequence[float]
    ) -> pd.DataFrame:
        table = to_table(examples)
        unscored = np.isnan(p_right)
        # A usable row can still lack a score: P(True) asks a longer question, which may not fit the context.
        too_long = table["skipped"].isna() & unscored
        pathway = pd.Series(np.where(np.greater(p_q, 0.5), "Q", "A"), dtype="string")
        n_other_sentences = [
            unscored_sentences(example.response or "", example.answer or "") for example in examples
        ]
        return table.assign(
            skipped=table["skipped"].mask(too_long, TOO_LONG),
            p_right=p_right,
            p_q_anchored=np.where(unscored, np.nan, p_q),
            pathway=pathway.mask(unscored),
            unscored_sentences=pd.Series(n_other_sentences, dtype="Int64").mask(unscored),
        )[_COLUMNS]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} ({entry['used']:,})" for name, entry in self._record["datasets"].items())
        about = f"Detector {self.name} for {self._record['model']['name']}, trained on {sizes}"
        if certificate := self._record.get("certificate"):
            threshold = "no threshold" if self.threshold is None else f"the threshold {self.threshold:.3f}"
            about += f", with {threshold} for {Promise(certificate['risk'], certificate['confidence'])}"
        return f"<{about}>"


def _warn_of_unscored(scored: pd.DataFrame) -> None:
    """A Python warning, so that it shows without progress too."""
    partly_scored = scored[scored["unscored_sentences"].fillna(0) > 0]
    if partly_scored.empty:
        return
    first = partly_scored.iloc[0]
    warnings.warn(
        f"{len(partly_scored):,} of {len(scored):,} responses have several sentences, and p_right is for one span of "
        f"each, such as {shown(first['answer'])} in id {shown(first['id'])}. The rest was not scored, and may be "
        f"false. The column unscored_sentences counts it: {partly_scored['unscored_sentences'].sum():,} in all. "
        "To score another claim, give it a row with its own question, or use highlight.",
        stacklevel=3,
    )


def fit_detector(name: str, examples: ExampleSet, run: Record, promise: Promise | None = None) -> Detector:
    """Train one detector on all of `examples`, or on those that are not set aside to certify a threshold."""
    rows = examples.rows
    certified = {}
    if promise is None:
        [(weights, _)] = train(name, Training(examples, [whole_split(examples)]))
    else:
        weights, trained_on, certificate, verdict = train_and_certify(name, examples, promise)
        rows = rows[trained_on]
        certified["certificate"] = certificate
        if certificate["threshold"] is None:  # a Python warning, so that it shows without progress too
            warnings.warn(verdict, stacklevel=3)
        else:
            examples.runner.progress.say(verdict)
    record = {
        "name": name,
        **copy.deepcopy({key: run[key] for key in ("settings", "model", "packages")}),
        "extractor": run["functions"]["extractor"],
        "reader": recorded_reader(run),
        "datasets": {
            dataset: {
                "hash": run["datasets"][dataset]["hash"],
                "used": len(labels),
                "right": int(labels.sum()),
            }
            for dataset, labels in rows.groupby("dataset", sort=False)["correct"]
        },
        **certified,
        **({"fitted_on": examples.kind} if examples.kind else {}),
    }
    return Detector(record, weights, examples.runner.model)


def load_detector(folder: Folder, *, model: Any = None, **loading: Any) -> Detector:
    """Open a saved detector. No model is loaded until it scores.

    Args:
        folder: Where `Detector.save` wrote it.
        model: The detector's model, if it cannot be loaded by its recorded name. Another model is refused.
        **loading: `batch_tokens`, `tensor_parallel`, and any keyword of [`load_model`][anchorlens.load_model].
    """
    options = ModelOptions.from_keywords("load_detector", loading)
    path = user_path(folder)
    record, weights = saving.read(path)
    try:
        missing = {"extractor", "datasets"} - record.keys()
        missing |= _MODEL_FIELDS - record["model"].keys()
        if missing:
            raise KeyError(min(missing))
        check_method(record["name"], Settings(**record["settings"]))
        if "certificate" in record:
            check_certificate(record["certificate"])
    except (KeyError, TypeError, AttributeError, AnchorlensError) as error:
        raise saving.damaged(path, error) from error
    return Detector(record, weights, _recorded_model(record, model, options))


def _recorded_model(
    record: dict[str, Any], model: Any, options: ModelOptions = DEFAULT_OPTIONS
) -> RecordedModel:
    mode = record["settings"]["mode"]
    return RecordedModel(model, mode, Progress(False), record["model"], options, for_detector=True)

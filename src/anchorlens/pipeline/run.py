"""A whole run.

1. Read the questions, and claim the folder. Mistakes show before the model loads.
2. Answer each question, grade the answer and find the spans.
3. Read the probed activation clean, with the question knocked out, and with random tokens knocked out.
4. Fit a probe per layer on the clean activations, unless the probes are given.
5. Apply it to the knockouts, which sorts the examples into Q-anchored and A-anchored.
6. Add the analyses that belong to every run of short answers, which by default are the sources.
7. Summarise, save and draw.

The passes go shard by shard through the cache, so a run that was stopped carries on where it was.
"""

import os
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

import pandas as pd

from anchorlens.core.errors import AnchorlensError, DataError
from anchorlens.core.example import kind_of
from anchorlens.core.model_options import ModelOptions
from anchorlens.core.progress import Progress
from anchorlens.core.ranks import ModelCopy
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.models.loading import is_by_name
from anchorlens.pipeline import record as records
from anchorlens.pipeline.analysis import Draft
from anchorlens.pipeline.answering import answer_set
from anchorlens.pipeline.fitting import SetResult, fit_set, joined, views_per_pathway, with_planned_folds
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.own_columns import with_own_columns
from anchorlens.pipeline.ranks import Ranks
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.record import Sets
from anchorlens.pipeline.recorded_model import RecordedModel
from anchorlens.pipeline.repair import repair
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.stages import Stages
from anchorlens.pipeline.starting import start_run
from anchorlens.pipeline.token_texts import with_token_texts
from anchorlens.probes import check_probe
from anchorlens.probes.given import GivenProbes
from anchorlens.store.cache import FolderCache
from anchorlens.store.folder import RunFolder


class Run:
    """This process's part in a run. Its model is loaded when first needed."""

    def __init__(
        self,
        model: Any,
        labeller: Labeller,
        stages: Stages,
        folder: RunFolder | None,
        show_progress: bool,
        options: ModelOptions,
        given_probes: GivenProbes | None = None,
    ) -> None:
        self.labeller = labeller
        self.stages = stages
        self.folder = folder
        settings = labeller.settings
        if given_probes is None:
            check_probe(settings)
        is_by_name(model, options)  # these two raise before any rank waits for the others
        self.copy = ModelCopy(options.tensor_parallel or 1)
        self.ranks = Ranks(options.device)
        self.progress = Progress(show_progress, speaks=self.ranks.leads)
        if self.ranks.device is not None:
            if folder is None:
                raise AnchorlensError("Several ranks need a run folder that all of them can reach: set out.")
            if isinstance(model, str | os.PathLike | None) and options.device_map is None:
                if options.device is not None and str(options.device) != self.ranks.device.type:
                    self.progress.say(f"Note: Each rank takes its own device, and not {options.device}.")
                options = replace(options, device=self.ranks.device)
        recorded_model = RecordedModel(model, settings.mode, self.progress, options=options)
        self.runner = Runner(settings, recorded_model, self.progress, given_probes=given_probes)

    def carry_out(self, sets: Sets, reuse: RunFolder | None = None) -> tuple[Results, Runner]:
        """The results, and the runner for what a study adds to them."""
        with self.ranks.together():
            return self._carry_out(sets, reuse)

    def _carry_out(self, sets: Sets, reuse: RunFolder | None) -> tuple[Results, Runner]:
        _check_contexts(sets, self.runner.settings)
        folder = self.folder
        results = None
        with folder.locked() if folder and self.ranks.leads else nullcontext():
            old = None
            if folder:
                self.ranks.check_shared(folder.path)
                old = folder.started_record()
            sets = records.as_recorded(sets, folder, old)
            reader = AnswerReader(self.runner.settings, self.progress, old)
            self.labeller = replace(self.labeller, reader=reader)
            record = start_run(self.runner, self.labeller, sets, self.ranks, folder, old, reuse)
            new_sets = {name: sets[name] for name in sets if name not in record["datasets"]}
            if self.ranks.count > 1 and self.runner.cache.is_shared:  # where the ranks meet
                self._compute_own_shards(new_sets)
            if self.copy.index == 0:  # a few passes are left, which need all ranks of the model
                unsaved = self._finish(sets, record)
                self.copy.gather(None)  # until they have read what they need of the folder
                if self.ranks.leads:
                    results = self.stages.publish(unsaved, folder, self.progress)
                    if new_sets:
                        self._record_seconds(results.record)
        self.ranks.wait()
        if results is None:
            assert folder is not None
            results = folder.read()
        self.ranks.wait()  # so that no rank starts an analysis while another is still reading
        if folder and not record["model"].get("hooks"):
            return results, self.runner.fresh(FolderCache(folder, results.record, self.progress))
        return results, self.runner.fresh()

    def _compute_own_shards(self, sets: Sets) -> None:
        """The shards are dealt to the model's copies in turn."""
        ranks = self.ranks
        n_copies = ranks.count // self.copy.size
        for name, question_set in sets.items():
            self.runner.shards(name, question_set.questions)
        # All must cut the sets alike, whatever memory each has. By now the record is written, too.
        self.runner.shard_sizes = ranks.gather(self.runner.shard_sizes)[0]
        turns = count()
        answered = {}
        for name, question_set in sets.items():
            shards = self.runner.shards(name, question_set.questions)
            own_shards = [shard for shard in shards if next(turns) % n_copies == self.copy.index]
            answered[name] = answer_set(self.runner, self.labeller, name, question_set, own_shards)
        if self.stages.analyses:
            for name, question_set in sets.items():
                # Donors come from all the ranks' examples.
                by_copy = ranks.gather(answered[name])[:: self.copy.size]
                table = pd.concat(by_copy).set_index("id", drop=False)
                table = table.loc[[question.id for question in question_set.questions]]
                first = (self.copy.index - next(turns)) % n_copies
                self._precompute(name, table.reset_index(drop=True), slice(first, None, n_copies))
        ranks.wait()

    def _precompute(self, name: str, table: pd.DataFrame, share: slice = slice(None)) -> None:
        if not kind_of(table) and (examples := with_planned_folds(self.runner, name, table)):
            for analysis in self.stages.analyses:
                if not analysis.obstacle(examples):
                    analysis.precompute(examples, share)

    def _finish(self, sets: Sets, record: Record) -> Results:
        results = self._gather(sets, record)
        results = replace(results, examples=with_own_columns(results.examples, sets))
        draft = Draft(with_token_texts(results, self.runner), self.runner)
        probed = [draft.examples(name) for name in results.probed()]
        short_answers = [examples for examples in probed if not examples.kind]
        for analysis in self.stages.analyses:
            analysis.add_to(
                draft, [examples for examples in short_answers if not analysis.obstacle(examples)]
            )
        return self.runner.with_routes(draft.results)

    def _gather(self, sets: Sets, record: Record) -> Results:
        """The per-example tables of the folder's finished sets and of the new ones."""
        earlier = None
        if self.folder and record["datasets"]:
            earlier = replace(self.folder.read(to_repair=True), record=record)
            earlier = repair(earlier, self.runner, self.labeller, self.stages, sets)
        new = []
        for name, question_set in sets.items():
            if name not in record["datasets"]:
                result = self._answer_and_fit(name, sets)
                record["datasets"][name] = records.set_record(
                    question_set, result, self.runner.shard_sizes[name]
                )
                new.append(result)
            elif earlier:
                self._check_unchanged(name, sets, earlier)
        if earlier and not new:
            return earlier
        if not earlier:  # by now we have seen which hooks edit on these inputs
            record["model"]["hooks"] = self.runner.engine.user_hooks.record()
        return joined(record, new, earlier)

    def _answer_and_fit(self, name: str, sets: Sets) -> SetResult:
        has_analyses = bool(self.stages.analyses)
        table = answer_set(self.runner, self.labeller, name, sets[name], keep_last=has_analyses)
        if has_analyses:  # before the probes, while the last shard's prompts are in the KV cache
            self._precompute(name, table)
            self.runner.engine.release()
        return fit_set(self.runner, self.stages, name, table, views_per_pathway(len(sets)))

    def _check_unchanged(self, name: str, sets: Sets, earlier: Results) -> None:
        """Raise if the user's functions or hooks now give a finished set other results."""
        assert self.folder is not None
        stored = earlier.examples[earlier.examples["dataset"] == name]
        records.check_same_examples(self.folder, self.runner.prompter(), self.labeller, sets[name], stored)
        if self.runner.engine.user_hooks.active:
            table = answer_set(self.runner, self.labeller, name, sets[name])
            again = fit_set(self.runner, self.stages, name, table, n_views=0)
            records.check_same_under_hooks(self.folder, earlier, name, again)

    def _record_seconds(self, record: Record) -> None:
        record["seconds"] = {stage: round(seconds, 2) for stage, seconds in self.progress.seconds.items()}
        if self.folder:
            self.folder.write_record(record)


def _check_contexts(sets: Sets, settings: Settings) -> None:
    for name, question_set in sets.items():
        has_context = any(question.context for question in question_set.questions)
        if settings.block != "question" and not has_context:
            raise DataError(f'block="{settings.block}" needs a context field, and {name} has none.')
        usable = [question for question in question_set.questions if not question.skipped]
        if settings.block == "question" and usable and not any(question.question for question in usable):
            raise DataError(f'{name} has no question to knock out. Set block="context" to hide its passages.')
        if has_context and "{question}" in settings.prompt and "{context}" not in settings.prompt:
            raise DataError(f"{name} has a context field, but the prompt template has no {{context}} for it.")

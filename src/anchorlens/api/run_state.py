"""What a `Study` holds, and the one way in which an analysis is run and saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

from anchorlens.analysis.summary import summarise
from anchorlens.api.plotting import plot_analysis
from anchorlens.core.errors import AnchorlensError, FolderError
from anchorlens.core.progress import Progress
from anchorlens.core.results import Experiment, Names, Results, Tables
from anchorlens.pipeline.analysis import Analysis, Draft, stacked, without_obstacles
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.labelling import Grader, Labeller
from anchorlens.pipeline.new_answers import warn_if_other_labels
from anchorlens.pipeline.reader import AnswerReader
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.sharing import Team, sharing
from anchorlens.report.publishing import REPORT, checkpoint, publish
from anchorlens.store.cache import FolderCache, open_cache
from anchorlens.store.folder import RunFolder, RunIdentity


class RunState:
    """A run's results, its folder if it has one, the way to its model, and the user's grader if it was given."""

    def __init__(
        self, results: Results, folder: RunFolder | None, runner: Runner, grader: Grader | None = None
    ) -> None:
        self.results = results
        self.folder = folder
        self.runner = runner
        self.grader = grader
        self.default_report: Path | None = folder.path / REPORT if folder else None

    def add(self, *analyses: Analysis, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Run one analysis, or the same one with several options, and save its rows. Returns them together."""
        analyses = tuple(
            analysis for index, analysis in enumerate(analyses) if analysis not in analyses[:index]
        )
        tables = self._stored(analyses, datasets, limit)
        if tables is None:
            tables = self._run_and_save(analyses, datasets, limit)
        analysis = analyses[0]
        results = analysis.narrowed(self.results, tables)
        table = (tables | results.extras)[analysis.result or analysis.first_table()]
        draw = partial(plot_analysis, type(analysis), results, results.datasets(datasets, probed=False))
        return Experiment(table, draw, curves=analysis.curves(results, tables), results=results)

    def labeller(self, grader: Grader | None) -> Labeller:
        """For grading new answers as the run's were."""
        record = self.results.record
        if grader is not None and not callable(grader):
            raise AnchorlensError(f"grader must be a function, not {grader!r}.")
        if grader is not None and grader is not self.grader:
            warn_if_other_labels(grader, self.results.examples)
        grader = grader or self.grader
        if grader is None and record["functions"]["grader"]:
            raise AnchorlensError(
                f"This run was graded by your function {record['functions']['grader']}, which a folder cannot keep. "
                "Make this call in Python, and pass that function as grader."
            )
        settings = self.runner.settings
        return Labeller(settings, grader, reader=AnswerReader(settings, self.runner.progress, record))

    def check_folder(self) -> None:
        """Raise unless the folder, if there is one, still holds this run."""
        if self.folder:
            self.folder.check_holds(RunIdentity.of(self.results.record))

    @contextmanager
    def editing(self, *call: object) -> Iterator[Runner]:
        """Hold the folder, and start from what is in it now, so that nobody's additions are lost.

        Ranks that give the same `call` share the work.
        """
        if self.folder is None:
            yield self.runner.fresh()
            return
        self.check_folder()  # before the lock, which would make the folder anew
        runner = self.runner.fresh()
        run = RunIdentity.of(self.results.record)
        with sharing(self.folder, [run.setup, sorted(run.datasets), *call], runner.model.copy) as team:
            self.check_folder()
            self.results = summarise(team.read_results() if team else self.folder.read())
            runner.team = team
            try:
                with runner.progress.speaking(team is None or team.leads):
                    yield runner
            finally:
                runner.team = None

    def reading_runner(self) -> Runner:
        """For a call that saves no result. If the folder has lost this run, the model computes what was cached."""
        if isinstance(self.runner.cache, FolderCache):
            try:
                self.check_folder()
            except FolderError as error:
                self.runner.progress.say(f"Note: {error} This call does without its cache.")
                return self.runner.fresh(open_cache(None, self.results.record, self.runner.progress))
        return self.runner.fresh()

    def examples(self, runner: Runner, *datasets: str) -> ExampleSet:
        return ExampleSet.from_results(self.results, datasets, runner)

    def _samples(
        self, analysis: Analysis, runner: Runner, datasets: Names, limit: int | None
    ) -> list[ExampleSet]:
        names = self.results.datasets(datasets, probed=analysis.needs_probe)
        return [self.examples(runner, name).sample(limit) for name in names]

    def _stored(self, analyses: Sequence[Analysis], datasets: Names, limit: int | None) -> Tables | None:
        """The rows, if none has to be computed. That needs no lock, so it works in a folder that is read-only."""
        parts = []
        for analysis in analyses:
            if not analysis.reuses_rows:
                return None
            for examples in self._samples(analysis, self.runner, datasets, limit):
                tables = analysis.stored(self.results, examples)
                if tables is None:
                    return None
                parts.append(tables)
        return stacked(parts)

    def _run_and_save(self, analyses: Sequence[Analysis], datasets: Names, limit: int | None) -> Tables:
        with self.editing([analysis.in_call("") for analysis in analyses], datasets, limit) as runner:
            team = runner.team
            if team:
                analyses = [analysis.in_call(team.token) for analysis in analyses]
            folder = self.folder if team is None or team.leads else None
            sets = without_obstacles(analyses[0], self._samples(analyses[0], runner, datasets, limit))
            for analysis in analyses:
                analysis.check(sets)
            draft = Draft(self.results, runner, partial(self._checkpoint, runner, folder))
            try:
                if team and team.follows and runner.cache.is_shared:
                    self._work_ahead(team, analyses, sets)
                parts = [analysis.add_to(draft, sets) for analysis in analyses]
                if team:
                    team.leave_cache()
                self.results = publish(runner.with_routes(draft.results), folder, Progress(False))
            finally:
                if folder or not runner.cache.is_shared:
                    analyses[0].tidy(folder.read_record() if folder else self.results.record, runner.cache)
        return stacked(parts)

    def _work_ahead(self, team: Team, analyses: Sequence[Analysis], sets: Sequence[ExampleSet]) -> None:
        """The leader starts on the first set, which may have a single shard. So the others start from the last."""
        _, *later = product(analyses, sets)
        for analysis, examples in reversed(later):
            with team.working_ahead():
                analysis.work_ahead(self.results, examples)

    def _checkpoint(self, runner: Runner, folder: RunFolder | None, results: Results) -> Results:
        results = runner.with_routes(results)
        self.results = checkpoint(results, folder) if folder else summarise(results)
        return self.results

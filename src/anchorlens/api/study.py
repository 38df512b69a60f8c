"""A finished run: its tables and figures, and the experiments that can be added to it."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from anchorlens.analysis.answer_only import AnswerOnly
from anchorlens.analysis.auc_within import AucWithin
from anchorlens.analysis.context_sources import ContextSources
from anchorlens.analysis.control_charts import check_control, control_chart
from anchorlens.analysis.curves import accuracy_chart, chart_of_runs, delta_p_chart
from anchorlens.analysis.idk import Idk
from anchorlens.analysis.saliency import Saliency
from anchorlens.analysis.sources import Sources
from anchorlens.analysis.steering_curves import SteeringCurves
from anchorlens.analysis.summary import all_claims
from anchorlens.analysis.token_patch import TokenPatch
from anchorlens.api.plotting import PlotOptions, plot_run, plot_runs
from anchorlens.api.run_state import RunState
from anchorlens.api.stages import run_stages
from anchorlens.api.tracing import Trace, trace_example, trace_text
from anchorlens.core.errors import AnchorlensError, check_choice, option_name
from anchorlens.core.example import SENTENCE, kind_of
from anchorlens.core.paths import user_path
from anchorlens.core.results import TOKENS, By, Experiment, Names, Runs, Size
from anchorlens.core.settings import (
    Part,
    Reads,
    Settings,
    Site,
    Source,
    Span,
    Verdict,
    check_integer,
    several,
)
from anchorlens.data import Question
from anchorlens.detectors.abstaining import Promise, coverage_chart
from anchorlens.detectors.compare import Detect, transfer_chart
from anchorlens.detectors.fitted import Detector, fit_detector
from anchorlens.detectors.registry import METHODS, check_method
from anchorlens.hooks.wiring import Hooks
from anchorlens.patching.anchored_patching import PatchSweep
from anchorlens.patching.causal_trace import CausalTrace
from anchorlens.patching.circuit import Circuit
from anchorlens.patching.generation import Generation
from anchorlens.patching.heads import Heads
from anchorlens.patching.intervene import Intervene, activations
from anchorlens.patching.knockout_sweep import KnockoutSweep
from anchorlens.patching.user_function import Batch
from anchorlens.pipeline.corrections import read_corrections
from anchorlens.pipeline.interventions import Intervention, Spans
from anchorlens.pipeline.labelling import Extractor, Grader, Labeller
from anchorlens.pipeline.relabel import relabel
from anchorlens.pipeline.sharing import taking_turns
from anchorlens.probes import Probes
from anchorlens.report import paper
from anchorlens.report.notebook import study_summary
from anchorlens.report.publishing import report_file
from anchorlens.report.summary import in_words
from anchorlens.report.warnings import all_warnings
from anchorlens.stats.layers import choose_layer, choose_probed_layer
from anchorlens.store.files import write_file
from anchorlens.store.folder import RunFolder


class Probe(NamedTuple):
    """A probe on raw activations: P(right) = sigmoid(h · direction + bias).

    `Study.probe` returns one, and `run` takes your own as `probe={layer: Probe(direction, bias)}`.
    """

    direction: Float[Tensor, " d_model"]
    bias: float


class Study:
    """The results of `run`, `load` or `load_example`.

    The experiments add their rows to the study, and to its folder and report if it has one. Each takes `datasets`
    (one name or several; by default all that have a probe) and `limit` (a seeded sample of each set). Running one
    again replaces its earlier rows, and one that was stopped carries on from the cache.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def examples(self) -> pd.DataFrame:
        """One row per input row: the response, its label, its spans, or why it was skipped."""
        return _detached(self._state.results.examples)

    @property
    def effects(self) -> pd.DataFrame:
        """One row per example, layer and condition: the probe before and after, ΔP and the pathway."""
        return self._state.results.effects.copy()

    @property
    def curves(self) -> pd.DataFrame:
        """Mean ΔP, flip rate and accuracy by layer and pathway, with 95% intervals."""
        return self._state.results.curves.copy()

    @property
    def overview(self) -> pd.DataFrame:
        """One row per data set: counts, accuracy, probe AUC and flip rates."""
        return self._state.results.overview.copy()

    @property
    def findings(self) -> pd.DataFrame:
        """Each of the paper's claims, with its status, effect and interval."""
        return self._state.results.findings.copy()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The other tables by name: the controls, the probes' scores, and what experiments have added."""
        results = self._state.results
        return {
            name: _detached(table)
            for name, table in (results.controls | {"scores": results.scores} | results.extras).items()
            if name != TOKENS
        }

    @property
    def settings(self) -> Settings:
        """The settings of the run."""
        return self._state.runner.settings

    @property
    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        return dict(copy.deepcopy(self._state.results.record))

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the numbers, such as why a set has no probe."""
        return list(map(str, all_warnings(self._state.results)))

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._state.folder.path if self._state.folder else None

    def summary(self) -> str:
        """In plain words, by fixed rules: does the probe work, what does it read, and does "two pathways" hold?"""
        return in_words(self._state.results)

    def methods(self) -> str:
        """A paragraph for a paper's methods, from the run's own record. It marks which choices are ours."""
        return paper.methods(self._state.results)

    def to_latex(self) -> str:
        """The main numbers of each data set, as a LaTeX table that needs no package."""
        return paper.latex_table(self._state.results)

    def sources(
        self, *, part: Part | None = None, datasets: Names = None, limit: int | None = None
    ) -> Experiment:
        """How much of the probe's signal comes from the answer alone, the question alone, and their match.

        The measure is ours, not the paper's. As in `study.sources().plot()`. The model runs only for examples that the
        study has not measured yet. In a sentence, all that comes before the exact answer counts as the question.

        Args:
            part: "context" exchanges the passage alone, and divides the signal among the answer, the context and their
                match. By default "question", or "context" for sentences in a run with `block="context"`.
            datasets: The sets to measure.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `layer` and `source`. `share` is a fraction, with its 95% interval in
                `low` and `high`. It can lie outside 0 to 1, and is NaN where the probe has no clear signal.
                Beside it are `knockout_share` (what knockout removes), `gap` (the signal, in logits) and `n`.
        """
        results = self._state.results
        if part is None:
            is_about_passages = results.block == "context" and kind_of(results.examples) == SENTENCE
            part = "context" if is_about_passages else "question"
        check_choice("part", part, get_args(Part))
        return self._state.add(
            ContextSources() if part == "context" else Sources(), datasets=datasets, limit=limit
        )

    def auc(self, *, within: str, datasets: Names = None, limit: int | None = None) -> Experiment:
        """The AUC of the probe and of each baseline, among examples that agree in a column. It runs no model.

        As in `study.auc(within="model")`, which rules out that the probe only tells who wrote a response.

        Args:
            within: A column of the examples.
            datasets: The sets to measure.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `predictor` and `value` of the column, with `auc`, its 95% interval and
                `n`. The rows with no `value` pool all pairs that share one. They stand alone if there are over 20.
        """
        return self._state.add(AucWithin(within=within), datasets=datasets, limit=limit)

    def plot_delta_p(
        self,
        *,
        condition: str = "knockout",
        grouped_by: str = "knockout",
        verdict: Verdict = "all",
        by: By | None = None,
        datasets: Names = None,
        ax: Any = None,
        figsize: Size = None,
    ) -> Figure:
        """ΔP against layer, for each data set and pathway. Every plot takes the last four options.

        Args:
            condition: The intervention whose ΔP is drawn, such as "random" or a name given to `intervene`.
            grouped_by: The condition whose flips make the groups. They differ by construction under that condition.
            verdict: Only the examples that the probe first called "right", or "wrong". Or "all".
            by: A column of `examples`, or a Series with its index. Each value is drawn as a set of its own, with
                the whole set's probes.
            datasets: Draw only these sets.
            ax: Your own Matplotlib axes, one for each panel. A single subplot is divided among several panels.
            figsize: `(width, height)` in inches, or a width alone. With this or `ax`, a warning that would stand
                under the figure is a Python warning instead.
        """
        chart = partial(
            chart_of_runs, delta_p_chart, condition=condition, grouped_by=grouped_by, verdict=verdict
        )
        return plot_runs(chart, self._as_runs(), PlotOptions(by, datasets, ax, figsize))

    def plot_accuracy(
        self,
        *,
        grouped_by: str = "knockout",
        verdict: Verdict = "all",
        by: By | None = None,
        datasets: Names = None,
        ax: Any = None,
        figsize: Size = None,
    ) -> Figure:
        """The accuracy of each pathway's original answers against layer. The options are those of `plot_delta_p`."""
        chart = partial(chart_of_runs, accuracy_chart, grouped_by=grouped_by, verdict=verdict)
        return plot_runs(chart, self._as_runs(), PlotOptions(by, datasets, ax, figsize))

    def plot_control(
        self, name: str, *, by: By | None = None, datasets: Names = None, ax: Any = None, figsize: Size = None
    ) -> Figure:
        """One control: "flip_rates", "by_verdict", "auc", "agreement", "knowledge" or "self_awareness".

        After `detect` there are also "coverage", for the risk against it, and "transfer", which cannot be split. The
        options are those of `plot_delta_p`.
        """
        results = self._state.results
        options = PlotOptions(by, datasets, ax, figsize)
        check_control(name, results)
        if name == "coverage":
            return plot_run(coverage_chart, results, options)
        if name != "transfer":
            return plot_run(partial(control_chart, name), results, options)
        if by is not None:
            raise AnchorlensError("Transfer is measured between whole sets, so it takes no by.")
        return plot_run(lambda shown: transfer_chart(shown.extras["transfer"]), results, options)

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the report as one HTML file, by default into the run folder, and return its path."""
        if path is None:
            path = self._state.default_report
            if path is None:
                raise AnchorlensError("This study has no folder: give the report a path.")
            self._state.check_folder()
        file = user_path(path)
        write_file(file, report_file(self._state.results))
        return file

    def probe(self, layer: int, *, dataset: str | None = None, fold: int | None = None) -> Probe:
        """The probe at one layer, for the run's site and position.

        Args:
            layer: Counted from 0.
            dataset: Needed if several sets have a probe.
            fold: The probe that never saw this fold, and gave its examples' `p_clean`. By default the mean of all
                folds' probes, which suits new text but has seen every example of the study. If the probes were given,
                the default is the one that scores rows which they never saw.
        """
        name = self._one_set(dataset, probed=True)
        probes = Probes.stored(self._state.results.probes, name)
        if fold is None and (given := self._state.runner.given_probes):
            probes = given.mean(name, probes.n_layers)
        weight, bias = (part[:, self._probed_layer(layer)] for part in probes)
        if fold is None:
            return Probe(weight.mean(0), float(bias.mean()))
        fold = check_integer("fold", fold, 0, len(bias) - 1)
        return Probe(weight[fold].clone(), float(bias[fold]))

    def activations(
        self, layer: int, *, dataset: str | None = None, condition: str = "clean"
    ) -> Float[Tensor, "example d_model"]:
        """What the probe reads at one layer, for the set's unskipped rows of `examples`, in their order.

        They come from the cache, in float32. A row is NaN if the condition left that example out.

        Args:
            layer: Counted from 0.
            dataset: Needed if the study has several sets.
            condition: "clean", or any condition of `effects`.
        """
        examples = self._state.examples(self._state.reading_runner(), self._one_set(dataset, probed=False))
        return activations(self._state.results, examples, condition, self._layer("layer", layer))

    def trace(
        self,
        id: str | int | None = None,
        *,
        dataset: str | None = None,
        question: str | None = None,
        answer: str | None = None,
        subject: str | None = None,
        property: str | None = None,
        context: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> Trace:
        """One example or any text, with the probe's verdict by layer, clean and knocked out.

        As in `study.trace(question="What is the capital of Peru?", answer="Cusco").plot_scores()`. A question or
        subject of the study is scored by the probes that never saw it, and any other by the mean of all folds' probes.
        The probes learned from the run's own answers, so they may misjudge text of another kind.

        Args:
            id: An example of the study. Leave it out to give your own text.
            dataset: The example's set, if several have this id. For your own text, the set whose probes are used:
                by default the one with the most similar question.
            question: Your own question. It gets the run's prompt.
            answer: The response to score, which may be a sentence. By default the model's own.
            subject: The words to knock out. By default the run's rule finds them.
            property: More words to knock out.
            context: A passage to show. A question of the study gets that of its first row, unless this is "".
            choices: The options to show. By default those of that row.
        """
        if isinstance(choices, str):
            raise AnchorlensError("choices must be a list of texts.")
        text: dict[str, Any] = {
            "response": answer,
            "subject": subject,
            "property": property,
            "context": context,
            "choices": None if choices is None else tuple(map(str, choices)),
        }
        state = self._state
        if id is None and question is not None:
            return trace_text(
                state.results, state.runner, Question(id="", question=question, **text), dataset
            )
        if id is None or question is not None or any(part is not None for part in text.values()):
            raise AnchorlensError("Give either the id of an example, or your own question= and answer=.")
        return trace_example(state.results, state.runner, str(id), dataset)

    def explore(
        self, *, question: str | None = None, answer: str | None = None, dataset: str | None = None
    ) -> Any:
        """A Jupyter widget for `trace`: type a question and an answer, and pick the tokens, layers and heads to block.

        Args:
            question: The text to start with. By default that of a right answer of the study.
            answer: Its answer. By default the model's own.
            dataset: The set whose probes are used, as for `trace`.
        """
        from anchorlens.api.explorer import explore  # ipywidgets is slow to import

        return explore(self._state.results, self._state.runner, question, answer, dataset)

    def relabel(
        self,
        edited_rows: Any,
        *,
        out: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
        grader: Grader | None = None,
        extractor: Extractor | None = None,
    ) -> "Study":
        """A new study with your corrections, from this one's answers and activations. This one stays as it is.

        A corrected label needs no pass of the model. A corrected answer or subject needs those of its own row.
        The probes of the changed sets are fitted again, unless they were given. Experiments are not carried over. Nor
        are the sources of a changed set, whose donors follow its new folds: `sources()` measures them again. The same
        table can be edited further and given to the new study, whose `tables["corrections"]` logs each round.

        Args:
            edited_rows: `examples` after your edits, or any of its rows and columns with `id`, as a DataFrame, a list
                of dicts or a file. You can edit `correct`, the gold `answers`, the exact `answer`, `subject`,
                `property`, `question`, `choices`, `context`, `response`, the positions of the question, subject,
                property and answer, `relation`, `popularity`, `fold_group` and your own columns. To leave a row
                out, give a reason in `skipped`. An edit to any other column is refused.
            out: The new run folder. None writes nothing.
            encoding: That of a text file, such as "cp1252". By default it is detected.
            grader: Grades the corrected rows that need a new label, and no others. Pass the run's, if it had one.
            extractor: Finds the subject of the corrected rows that need one. Pass the run's, if it had one.
        """
        old = self._state.results
        corrections = read_corrections(edited_rows, old.examples, encoding)
        runner = self._state.reading_runner()
        folder = None if out is None else RunFolder(out)
        labeller = Labeller(self.settings, grader, extractor)
        if runner.model.copy.size > 1:
            raise AnchorlensError(
                f"relabel does not work with {option_name('tensor_parallel')}. It needs few passes or none, so open "
                f"the run in one process, with {option_name('device_map', 'auto')} if the model needs it."
            )
        with taking_turns(folder):  # the first rank does the work, and the others find it done
            results, runner = relabel(old, corrections, runner, labeller, run_stages(old.block), folder)
        return Study(RunState(results, folder, runner, self._state.grader))

    def intervene(
        self,
        intervention: Intervention | Callable[[Batch], Hooks],
        *,
        name: str | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Run any intervention over the examples, and read every layer with the probes that never saw them.

        As in `study.intervene(al.Knockout("subject", layers=range(6)), name="early")`. The table has the columns of
        `effects`. Almost any disturbance flips some verdicts, so compare it with the same edit of "random" tokens.

        Args:
            intervention: A `Knockout`, `Patch`, `Swap` or `Steer`, or a function from a batch to a hook list. The batch
                has `.examples`, `.tokens` and `.positions(span)`. Its rows have no padding, and end at the probed
                token. A function cannot be recognised again, so after a stop it starts afresh.
            name: The condition's name in the tables and plots. By default the intervention's `label`.
            datasets: The sets to run it on.
            limit: The most examples per set.
        """
        return self._state.add(
            Intervene.of(intervention, name, self.settings), datasets=datasets, limit=limit
        )

    def generate(
        self,
        intervention: Intervention | Callable[[Batch], Hooks] | None = None,
        *,
        name: str | None = None,
        samples: int = 1,
        temperature: float | None = None,
        read_layer: int | None = None,
        grader: Grader | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Have the model answer again under any intervention, and grade the new answers.

        As in `study.generate(al.Knockout("subject"), name="blind")`. The edit holds through every generated token.

        Args:
            intervention: As for `intervene`, on spans of the prompt. None leaves the model as it is.
            name: The condition's name in the table and the plot. By default what it does.
            samples: How many responses each example gets.
            temperature: 0 is greedy. By default 0 for one sample, and 1 for several. The run's seed and the example's
                id decide the draws.
            read_layer: The layer of the probe that gives `p_right`. By default two thirds of the way up.
            grader: The run's `grader`, if it had one and the study was opened with `load`.
            datasets: The sets to answer.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `id`, `condition` and `sample`. It has the `response`, its exact `answer`,
                `correct`, and whether the answer `changed` from the run's. `p_right` comes from the unedited model,
                unless `skipped` says why there is none. `outcome` is "right", "wrong", "refused" or "empty", and
                `confidence` the edited model's probability per token of the answer. `.curves` has the means.
        """
        labeller = self._state.labeller(grader)
        generation = Generation.of(intervention, name, samples, temperature, read_layer, labeller)
        return self._state.add(generation, datasets=datasets, limit=limit)

    def steer(
        self,
        *,
        layer: int | None = None,
        strengths: Sequence[float] = (-4, -2, 2, 4),
        controls: int = 5,
        grader: Grader | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Steer along the probe's direction and along random ones, and see what becomes of the answers.

        As in `study.steer(layer=14).plot()`. It adds two claims to `findings`.

        Args:
            layer: Where to steer. By default two thirds of the way up.
            strengths: In standard deviations of the clean activations along the probe's direction.
            controls: How many random directions. Each pushes as far as the probe's does, at both signs.
            grader: As for `generate`.
            datasets: The sets to answer.
            limit: The most examples per set.

        Returns:
            The table of `generate`, with `layer`, `direction` ("probe", "random_0", ...) and `strength`. `.curves` has
                the means with 95% intervals, at strength 0 too.
        """
        curves = SteeringCurves(
            layer=self._probed_layer(layer),
            strengths=strengths,
            controls=controls,
            labeller=self._state.labeller(grader),
        )
        return self._state.add(curves, datasets=datasets, limit=limit)

    def patch(
        self,
        *,
        span: Span | Sequence[Span] = "question",
        site: Site | Sequence[Site] = "resid_post",
        source: Source = "donor",
        readout: Reads = "probe",
        read_layer: int | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Patch each layer alone, and read the change downstream. The table has a row per example and layer.

        As in `study.patch(span=["question", "answer"], site="attn_out").plot()`, which draws both in one panel.
        A residual patch of the answer overwrites the probed token, so its effect is a ceiling.

        Args:
            span: Any span of `Knockout`, or several to compare.
            site: "resid_post", "attn_out" or "mlp_out", or several.
            source: "donor", "mean" or "zero", as for `Patch`.
            readout: "probe" reads the probe at `read_layer` and patches the layers below it. "answer" reads the
                probability of the model's own answer, patches every layer, and needs no probe.
            read_layer: The layer of the verdicts and pathways. By default two thirds of the way up.
            datasets: The sets to patch.
            limit: The most examples per set.
        """
        sweeps = [
            PatchSweep(span=each_span, site=each_site, source=source, readout=readout, read_layer=read_layer)
            for each_span, each_site in product(several("span", span), several("site", site))
        ]
        return self._state.add(*sweeps, datasets=datasets, limit=limit)

    def knockout(
        self,
        *,
        span: Span | Sequence[Spans] = "question",
        queries: Span | Sequence[Spans | None] | None = None,
        window: int = 1,
        readout: Reads = "probe",
        read_layer: int | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Block a span in each layer alone, or in a window round it. The table has a row per example and layer.

        As in `study.knockout(span=["subject", "property"], window=5).plot()`. The other layers still see the span, so
        a flat line does not show that it is unused.

        Args:
            span: Any span of `Knockout`, or several to compare. A list among them is blocked as one.
            queries: The span that may not look, or several to compare. None is every later token.
            window: How many layers are blocked at once. Windows shrink at the ends.
            readout: "probe" reads the probe at `read_layer`, and blocks the layers up to it. "answer" reads the
                probability of the model's own answer, and needs no probe.
            read_layer: The layer of the verdicts and pathways. By default two thirds of the way up.
            datasets: The sets to run it on.
            limit: The most examples per set.
        """
        sweeps = [
            KnockoutSweep(span=hidden, queries=looking, window=window, readout=readout, read_layer=read_layer)
            for hidden, looking in product(several("span", span), several("queries", queries))
        ]
        return self._state.add(*sweeps, datasets=datasets, limit=limit)

    def heads(
        self,
        *,
        span: Spans = "question",
        queries: Spans | None = None,
        readout: Reads = "probe",
        read_layer: int | None = None,
        top: int = 10,
        exact: bool = False,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Circuit:
        """Find the heads that carry a span to the probe, or to the answer's probability.

        As in `study.heads(read_layer=12, limit=100).plot()`. Integrated gradients divide the full knockout's effect
        among the heads. Heads overlap, so a head's part is not what knocking it out alone would do: `exact` is.

        Args:
            span: Any span of `Knockout`. A list is blocked as one.
            queries: The span that may not look. By default every later token.
            readout: "probe" reads the logit of the probe at `read_layer`, with a map for each first verdict. "answer"
                reads the log-probability of the model's own answer, with one map, and needs no probe.
            read_layer: The probe's layer, for `readout="probe"`. By default two thirds of the way up.
            top: How many of the largest heads are checked by exact knockout, alone and together.
            exact: Knock out every head alone, which takes a pass for each.
            datasets: The sets to search.
            limit: The most examples per set.
        """
        search = Heads(
            span=span, queries=queries, readout=readout, read_layer=read_layer, top=top, exact=exact
        )
        circuit = Circuit(self._state.add(search, datasets=datasets, limit=limit), self._state.runner.model)
        for warning in circuit.warnings:
            self._state.runner.progress.say(f"Note: {warning}")
        return circuit

    def causal_trace(
        self,
        *,
        site: Site | Sequence[Site] = "resid_post",
        window: int | None = None,
        noise: float = 3.0,
        draws: int = 3,
        readout: Reads = "answer",
        read_layer: int | None = None,
        datasets: Names = None,
        limit: int | None = None,
    ) -> Experiment:
        """Add noise to the subject, restore one token's clean activation, and see how much of the answer returns.

        As in `study.causal_trace(site="mlp_out", limit=50).plot()`. It shows where the clean state is enough to bring
        the answer back, which need not be where the fact is stored.

        Args:
            site: "resid_post", "attn_out" or "mlp_out", or several.
            window: How many layers are restored at once. By default 1 for "resid_post", and else a fifth of them.
            noise: Its size, in standard deviations of the token embeddings.
            draws: How many draws of noise each example gets.
            readout: "answer" reads the probability of the model's own answer, and needs no probe. "probe" reads that
                of the first verdict of the probe at `read_layer`.
            read_layer: The probe's layer, for `readout="probe"`. By default two thirds of the way up.
            datasets: The sets to trace.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `site`, `role` and `layer`. `effect` is the mean gain in points, with its
                95% interval in `low` and `high`, over the `n` examples that have such a token. `clean` and
                `corrupted` are the mean probabilities of all examples, in percent.
        """
        traces = [
            CausalTrace(
                site=each_site,
                window=window,
                noise=noise,
                draws=draws,
                readout=readout,
                read_layer=read_layer,
            )
            for each_site in several("site", site)
        ]
        return self._state.add(*traces, datasets=datasets, limit=limit)

    def token_patch(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Give right answers the subject, the property, both, or random tokens of a wrong answer's question."""
        return self._state.add(TokenPatch(), datasets=datasets, limit=limit)

    def answer_only(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Drop the question, keep the template and the answer, and read the probes again."""
        return self._state.add(AnswerOnly(), datasets=datasets, limit=limit)

    def saliency(
        self, *, layer: int | None = None, datasets: Names = None, limit: int | None = None
    ) -> Experiment:
        """Measure how much the probe depends on attention from the answer to the question.

        Args:
            layer: The probe's layer. By default two thirds of the way up.
            datasets: The sets to measure.
            limit: The most examples per set.
        """
        return self._state.add(Saliency(layer=self._probed_layer(layer)), datasets=datasets, limit=limit)

    def idk(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Ask again with a prompt that allows "I don't know", and compare its rate between the pathways."""
        return self._state.add(Idk(), datasets=datasets, limit=limit)

    def detect(self, detectors: Names = None, *, datasets: Names = None) -> Experiment:
        """Fit hallucination detectors, and compare each with the plain probe on held-out folds.

        "combined" learns from the chosen sets together, and each of the others from the set that it is tested on.
        The out-of-fold scores go to `tables["detections"]`, and the AUC on other sets to `tables["transfer"]`.

        Args:
            detectors: One name or several. By default all but "self_consistency", which samples answers. "p_true" and
                "reweighting" run the model too, once for each example, so sentences get them only by name.
            datasets: The sets to compare them on.
        """
        self._check_fits_probes()
        detect = Detect.of(
            detectors, self.settings, kind_of(self._state.results.examples), self._state.runner.progress
        )
        return self._state.add(detect, datasets=datasets)

    def detector(
        self,
        name: str = "combined",
        *,
        risk: float | None = None,
        confidence: float | None = None,
        datasets: Names = None,
    ) -> Detector:
        """Train one detector on the chosen sets, to score new answers and, with a `risk`, to accept or abstain.

        Args:
            name: Any detector of `detect`.
            risk: The largest share of accepted answers that may be wrong, such as 0.2. Half of the groups are then
                set aside to certify a `threshold`. If none can be, a warning says about how many examples it takes.
            confidence: The chance that the guarantee holds. By default 0.9.
            datasets: The sets to learn from.
        """
        self._check_fits_probes()
        promise = Promise.of(risk, confidence)
        check_method(name, self.settings)
        state = self._state
        # Its passes are kept in the folder's cache, which has one writer.
        editing = state.editing("detector", name, datasets)
        with editing if METHODS[name].runs_model else nullcontext(state.reading_runner()) as runner:
            examples = state.examples(runner, *state.results.datasets(datasets))
            check_method(name, self.settings, examples.kind)
            return fit_detector(name, examples, state.results.record, promise)

    def __copy__(self) -> "Study":
        """What is added to the copy is not added to this study."""
        return Study(copy.copy(self._state))

    def __repr__(self) -> str:
        record = self._state.results.record
        sizes = ", ".join(f"{name} ({entry['rows']:,})" for name, entry in record["datasets"].items())
        return f"<Study of {record['model']['name']} on {sizes}>"

    def _repr_html_(self) -> str:
        results = self._state.results
        return study_summary(results, warnings=all_warnings(results), claims=all_claims())

    def _layer(self, name: str, value: int | None) -> int:
        return choose_layer(name, value, self._state.results.record["model"]["n_layers"])

    def _probed_layer(self, layer: int | None) -> int:
        results = self._state.results
        return choose_probed_layer("layer", layer, results.record["model"]["n_layers"], results.layers)

    def _check_fits_probes(self) -> None:
        if self._state.results.has_given_probes:
            raise AnchorlensError(
                "A detector fits probes of its own, and this run's were given. Use the study that they came from, "
                "or run these data again without them, and name this run's folder with reuse."
            )

    def _one_set(self, dataset: str | None, *, probed: bool) -> str:
        first, *others = self._state.results.datasets(dataset, probed=probed)
        if others:
            raise AnchorlensError(
                f"The study has several data sets: set dataset to one of {', '.join([first, *others])}."
            )
        return first

    def _as_runs(self) -> Runs:
        return [(self._state.results.model_name, self._state.results)]


def _detached(table: pd.DataFrame) -> pd.DataFrame:
    """A copy that the user may edit, with copies of the lists in its cells too."""
    table = table.copy()
    for column in table.columns[table.dtypes == "object"]:
        table[column] = pd.Series([_copied(cell) for cell in table[column]], index=table.index, dtype=object)
    return table


def _copied(cell: Any) -> Any:
    """Much faster than `deepcopy` on a long list of token ids."""
    is_flat_list = isinstance(cell, list) and (not cell or isinstance(cell[0], int | str))
    return list(cell) if is_flat_list else copy.deepcopy(cell)

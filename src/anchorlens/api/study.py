"""A finished run: its tables and figures, and the experiments that can be added to it."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from anchorlens.analysis import causal
from anchorlens.analysis.heads import HEADS
from anchorlens.analysis.sources import BY_LAYER, SCORES, source_tables
from anchorlens.analysis.sweeps import KNOCKOUTS, PATCHES, Sweep
from anchorlens.api import plotting
from anchorlens.api.plotting import Draw, with_probe_warnings
from anchorlens.api.tracing import Trace, trace_example, trace_text
from anchorlens.core.errors import AnchorlensError, FolderError, check_choice
from anchorlens.core.progress import Progress
from anchorlens.core.results import TOKENS, By, Experiment, Names, Results, Size
from anchorlens.core.settings import Reads, Settings, Site, Source, Span, Verdict, check_integer
from anchorlens.data import Question
from anchorlens.detectors import compare
from anchorlens.detectors.fitted import Detector, fit_detector
from anchorlens.detectors.registry import METHODS, check_method
from anchorlens.experiments import RECIPES, intervene
from anchorlens.experiments.function import Batch
from anchorlens.hooks.wiring import Hooks
from anchorlens.patching.causal import NOISE, CausalTrace
from anchorlens.patching.circuit import Circuit
from anchorlens.patching.heads import HeadSearch
from anchorlens.patching.layers import KnockoutSweep, PatchSweep
from anchorlens.patching.plan import Plan, Tables, several
from anchorlens.pipeline import sources
from anchorlens.pipeline.corrections import read_corrections
from anchorlens.pipeline.example_set import ExampleSet, choose_layer
from anchorlens.pipeline.interventions import Intervention, Spans
from anchorlens.pipeline.labelling import Extractor, Grader, Labeller
from anchorlens.pipeline.relabel import relabel
from anchorlens.pipeline.runner import Runner
from anchorlens.pipeline.typed import Typist
from anchorlens.probes import Probes
from anchorlens.report import paper, publishing, runs
from anchorlens.report.verdict import in_words
from anchorlens.store.files import write_file
from anchorlens.store.folder import RunFolder
from anchorlens.visual import curves, experiments
from anchorlens.visual.chart import Chart
from anchorlens.visual.detectors import detectors_chart


class Probe(NamedTuple):
    """A fitted probe on raw activations: P(right) = sigmoid(h · direction + bias)."""

    direction: Float[Tensor, " d_model"]
    bias: float


class Study:
    """The results of `run` or `load`.

    The experiments add their rows to the study, and to its folder and report if it has one. Each takes `datasets`
    (one name or several; by default all that have a probe) and `limit` (a seeded sample of each set). Running one
    again replaces its earlier rows, and one that was stopped carries on from the cache.
    """

    def __init__(self, results: Results, folder: RunFolder | None, runner: Runner) -> None:
        self._results, self._folder, self._runner = results, folder, runner

    @property
    def examples(self) -> pd.DataFrame:
        """One row per input row: the response, its label, its spans, or why it was skipped."""
        return self._results.examples.copy()

    @property
    def effects(self) -> pd.DataFrame:
        """One row per example, layer and condition: the probe before and after, ΔP and the pathway."""
        return self._results.effects.copy()

    @property
    def curves(self) -> pd.DataFrame:
        """Mean ΔP, flip rate and accuracy by layer and pathway, with 95% intervals."""
        return self._results.curves.copy()

    @property
    def overview(self) -> pd.DataFrame:
        """One row per data set: counts, accuracy, probe AUC and flip rates."""
        return self._results.overview.copy()

    @property
    def findings(self) -> pd.DataFrame:
        """Each of the paper's claims, with its status, effect and interval."""
        return self._results.findings.copy()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The other tables by name: the controls, the probes' scores, and what experiments have added."""
        results = self._results
        return {
            name: table.copy()
            for name, table in (results.controls | {"scores": results.scores} | results.extras).items()
            if name != TOKENS
        }

    @property
    def settings(self) -> Settings:
        """The settings of the run."""
        return self._runner.settings

    @property
    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        return dict(copy.deepcopy(self._results.record))

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the numbers, such as why a set has no probe."""
        return publishing.warnings(self._results)

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._folder.path if self._folder else None

    def summary(self) -> str:
        """What the run found, and whether "two pathways" holds on it: three or four sentences, by fixed rules."""
        return in_words(self._results)

    def methods(self) -> str:
        """A paragraph for a paper's methods, from the run's own record. It marks which choices are ours."""
        return paper.methods(self._results)

    def to_latex(self) -> str:
        """The main numbers of each data set, as a LaTeX table that needs no package."""
        return paper.latex_table(self._results)

    def sources(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """How much of the probe's signal comes from the answer alone, the question alone, and their match.

        The measure is ours, not the paper's. As in `study.sources().plot()`. The model runs only for examples that the
        study has not measured yet. If responses restate the question, the answer's share includes the match.

        Args:
            datasets: The sets to measure.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `layer` and `source`. `share` is a fraction, with its 95% interval in
                `low` and `high`. It can lie outside 0 to 1, and is NaN where the probe has no clear signal.
                Beside it are `knockout_share` (what knockout removes), `gap` (the signal, in logits) and `n`.
        """

        def samples(runner: Runner) -> list[ExampleSet]:
            return [self._examples(runner, name).sample(limit) for name in self._results.datasets(datasets)]

        if any(sources.stored_rows(self._results, one) is None for one in samples(self._runner)):
            with self._editing() as runner:
                self._commit(sources.complete(self._results, samples(runner)), runner)
        results = self._results
        scores = pd.concat([sources.stored_rows(results, one) for one in samples(self._runner)])
        tables = {SCORES: scores} | source_tables(results.examples, scores)
        return self._experiment(
            tables[BY_LAYER], lambda shown: runs.source_panels([(runs.title(shown), shown)]), tables
        )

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
        panels = [(runs.title(self._results), self._results)]
        return plotting.plot_curves(
            curves.delta_p_chart,
            panels,
            by,
            datasets,
            ax,
            figsize,
            condition=condition,
            grouped_by=grouped_by,
            verdict=verdict,
        )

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
        panels = [(runs.title(self._results), self._results)]
        return plotting.plot_curves(
            curves.accuracy_chart, panels, by, datasets, ax, figsize, grouped_by=grouped_by, verdict=verdict
        )

    def plot_control(
        self, name: str, *, by: By | None = None, datasets: Names = None, ax: Any = None, figsize: Size = None
    ) -> Figure:
        """One control: "flip_rates", "by_verdict", "auc", "agreement", "knowledge" or "self_awareness".

        After `detect` there is also "transfer", which cannot be split. The options are those of `plot_delta_p`.
        """
        results = self._results
        check_choice(
            "name",
            name,
            ["flip_rates", "by_verdict", *results.controls, *results.extras.keys() & {"transfer"}],
        )
        if name == "transfer" and by is not None:
            raise AnchorlensError("Transfer is measured between whole sets, so it takes no by.")
        return plotting.plot_run(partial(runs.control_panels, name), results, by, datasets, ax, figsize)

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the report as one HTML file, by default into the run folder, and return its path."""
        if path is None:
            if self.folder is None:
                raise AnchorlensError("This study has no folder: give the report a path.")
            path = self.folder / "report.html"
        write_file(Path(path), publishing.report_page(self._results))
        return Path(path)

    def probe(self, layer: int, *, dataset: str | None = None, fold: int | None = None) -> Probe:
        """The probe at one layer, for the run's site and position.

        Args:
            layer: Counted from 0.
            dataset: Needed if several sets have a probe.
            fold: The probe that never saw this fold, and gave its examples' `p_clean`. By default the mean of all
                folds' probes, which suits new text but has seen every example of the study.
        """
        probes = Probes.stored(self._results.probes, self._one_set(dataset, probed=True))
        weight, bias = (part[:, self._layer("layer", layer)] for part in probes)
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
        examples = self._examples(self._runner.fresh(), self._one_set(dataset, probed=False))
        return intervene.activations(self._results, examples, condition, self._layer("layer", layer))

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
        text: dict[str, Any] = {
            "response": answer,
            "subject": subject,
            "property": property,
            "context": context,
        }
        if isinstance(choices, str):
            raise AnchorlensError("choices must be a list of texts.")
        text["choices"] = None if choices is None else tuple(map(str, choices))
        if id is None and question is not None:
            return trace_text(
                self._results, self._runner, Question(id="", question=question, **text), dataset
            )
        if id is None or question is not None or any(one is not None for one in text.values()):
            raise AnchorlensError("Give either the id of an example, or your own question= and answer=.")
        return trace_example(self._results, self._runner, str(id), dataset)

    def explore(
        self, *, question: str | None = None, answer: str | None = None, dataset: str | None = None
    ) -> Any:
        """A Jupyter widget for `trace`: type a question and an answer, and pick the tokens, layers and heads to block.

        Args:
            question: The text to start with. By default that of a right answer of the study.
            answer: Its answer. By default the model's own.
            dataset: The set whose probes are used, as for `trace`.
        """
        from anchorlens.api.explorer import Explorer

        typist, context = Typist(self._results, self._runner, dataset), ""
        if question is None:
            first = (
                typist.known.sort_values("correct", ascending=False, kind="stable")
                .fillna({"context": ""})
                .iloc[0]
            )
            question, answer, context = (
                first["question"],
                answer or first["response"].strip(),
                first["context"],
            )
        else:
            context = next(
                iter(typist.known.loc[typist.known["question"] == question, "context"].dropna()), ""
            )
        return Explorer(typist, question, answer or "", context).box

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
        The probes of the changed sets are fitted again. Experiments are not carried over. Nor are the sources of a
        changed set, whose donors follow its new folds: `sources()` measures them again.

        Args:
            edited_rows: `examples` after your edits, or any of its rows and columns with `id`, as a DataFrame, a list
                of dicts or a file. You can edit `correct`, the gold `answers`, the exact `answer`, `subject`,
                `property`, `question`, `choices`, `context` and `response`. To leave a row out, give a reason
                in `skipped`.
            out: The new run folder. None writes nothing.
            encoding: That of a text file, such as "cp1252". By default it is detected.
            grader: The run's `grader`, if it had one and a row must be graded again.
            extractor: The run's `extractor`, if it had one and a subject must be found again.
        """
        corrections, runner = (
            read_corrections(edited_rows, self._results.examples, encoding),
            self._runner.fresh(),
        )
        runner.progress.say(
            f"The corrections change {len(corrections):,} of {len(self._results.examples):,} rows."
        )
        folder, labeller = None if out is None else RunFolder(out), Labeller(self.settings, grader, extractor)
        results, runner = relabel(self._results, corrections, runner, labeller, publishing.publish, folder)
        return Study(results, folder, runner)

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
            intervention: A `Knockout`, a `Patch`, a `Swap`, or a function from a batch to a hook list. The batch has
                `.examples`, `.tokens` and `.positions(span)`. Its rows have no padding, and end at the probed token.
                A function cannot be recognised again, so after a stop it starts afresh.
            name: The condition's name in the tables and plots. By default the intervention's `label`.
            datasets: The sets to run it on.
            limit: The most examples per set.
        """
        value = intervene.as_intervention(intervention)
        name = intervene.check_name(value.label if name is None else name, self.settings)
        limit = None if limit is None else check_integer("limit", limit, 1)
        with self._editing() as runner:
            sets = [self._examples(runner, one).sample(limit) for one in self._results.datasets(datasets)]
            try:
                results, table = intervene.run(self._results, sets, name, value, limit)
                self._commit(results.without_summaries(), runner)
            finally:
                intervene.forget_functions(
                    self._folder.read_record() if self._folder else self._results.record, runner.cache
                )
        return self._effects(
            table, lambda shown: experiments.intervention_chart(shown.curves, name, value.label)
        )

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
        plan = partial(
            PatchSweep, source=source, readout=readout, read_layer=self._layer("read_layer", read_layer)
        )
        plans = [
            plan(span=one, site=place) for one, place in product(several("span", span), several("site", site))
        ]
        return self._sweep(PATCHES, self._carry_out(plans, datasets, limit))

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
        plan = partial(
            KnockoutSweep, window=window, readout=readout, read_layer=self._layer("read_layer", read_layer)
        )
        pairs = product(several("span", span), several("queries", queries))
        plans = [plan(span=one, queries=looking) for one, looking in pairs]
        return self._sweep(KNOCKOUTS, self._carry_out(plans, datasets, limit))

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
            read_layer: The probe's layer. By default two thirds of the way up.
            top: How many of the largest heads are checked by exact knockout, alone and together.
            exact: Knock out every head alone, which takes a pass for each.
            datasets: The sets to search.
            limit: The most examples per set.
        """
        layer = self._layer("read_layer", read_layer)
        plan = HeadSearch(span=span, queries=queries, readout=readout, read_layer=layer, top=top, exact=exact)
        tables = self._carry_out([plan], datasets, limit)
        results = replace(self._results, extras=tables)

        def draw(shown: Results) -> Chart:
            return runs.head_panels(shown, shown.extras if HEADS in shown.extras else search_again(shown))

        def search_again(groups: Results) -> Tables:
            """A head's effect is kept only as a mean, so each group of a split figure needs a search of its own."""
            parts = groups.examples.assign(
                part=groups.examples["dataset"], dataset=groups.examples["dataset"].map(groups.origin)
            )
            with self._editing() as runner:
                sets = [
                    self._examples(runner, name).sample(limit) for name in tables[HEADS]["dataset"].unique()
                ]
                return _stacked([plan.run(part) for one in sets for part in one.parts(parts)])

        circuit = Circuit(tables, partial(plotting.plot_run, draw, results), results, self._runner.model)
        for warning in circuit.warnings:
            self._runner.progress.say(f"Note: {warning}")
        return circuit

    def causal_trace(
        self,
        *,
        site: Site | Sequence[Site] = "resid_post",
        window: int | None = None,
        noise: float = NOISE,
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
            read_layer: The probe's layer. By default two thirds of the way up.
            datasets: The sets to trace.
            limit: The most examples per set.

        Returns:
            A table with a row per `dataset`, `site`, `role` and `layer`. `effect` is the mean gain in points, with its
                95% interval in `low` and `high`, over the `n` examples that have such a token. `clean` and
                `corrupted` are the mean probabilities of all examples, in percent.
        """
        layer = self._layer("read_layer", read_layer)
        plan = partial(
            CausalTrace, window=window, noise=noise, draws=draws, readout=readout, read_layer=layer
        )
        tables = self._carry_out([plan(site=one) for one in several("site", site)], datasets, limit)
        table = causal.causal_means(tables[causal.SCORES])
        return self._experiment(
            table,
            lambda shown: runs.causal_panels(shown, shown.extras[causal.MEANS]),
            tables | {causal.MEANS: table},
        )

    def token_patch(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Give right answers the subject, the property, both, or random tokens of a wrong answer's question."""
        return self._effects(*self._follow("token_patch", datasets, limit))

    def answer_only(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Drop the question, keep the template and the answer, and read the probes again."""
        return self._effects(*self._follow("answer_only", datasets, limit))

    def saliency(
        self, *, layer: int | None = None, datasets: Names = None, limit: int | None = None
    ) -> Experiment:
        """How much the probe at `layer` (by default two thirds up) depends on attention from answer to question."""
        table, draw = self._follow("saliency", datasets, limit, layer=self._layer("layer", layer))
        return self._experiment(table, with_probe_warnings(draw, table), {"saliency": table})

    def idk(self, *, datasets: Names = None, limit: int | None = None) -> Experiment:
        """Ask again with a prompt that allows "I don't know", and compare its rate between the pathways."""
        table, draw = self._follow("idk", datasets, limit)
        return self._experiment(table, with_probe_warnings(draw, table))

    def detect(self, detectors: Names = None, *, datasets: Names = None) -> Experiment:
        """Fit hallucination detectors, and compare each with the plain probe on held-out folds.

        "combined" learns from the chosen sets together, and each of the others from the set that it is tested on.
        The out-of-fold scores go to `tables["detections"]`, and the AUC on other sets to `tables["transfer"]`.

        Args:
            detectors: One name or several. By default all, of which "p_true" and "reweighting" run the model.
            datasets: The sets to compare them on.
        """
        names = compare.choose(detectors, self.settings, self._runner.progress)
        with self._editing() as runner:
            chosen, new = self._results.datasets(datasets), replace(self._results, extras={})
            sets = {name: self._examples(runner, name) for name in self._results.datasets()}
            pooled = compare.pool(self._examples(runner, *(name for name in sets if name in chosen)))
            for name in chosen:
                others = [sets[one] for one in sets if one != name]
                for tables in compare.compare(sets[name], names, others, pooled):
                    new = compare.added(new, tables)
                    self._commit(compare.added(self._results, tables), runner, draw=False)
            self._commit(self._results, runner)
        return self._experiment(
            new.extras["detectors"], lambda shown: detectors_chart(shown.extras["detectors"]), new.extras
        )

    def detector(self, name: str = "combined", *, datasets: Names = None) -> Detector:
        """Train one detector on all usable examples of the chosen sets, to score new answers."""
        check_method(name, self.settings)
        # Its passes are kept in the folder's cache, which has one writer.
        with self._editing() if METHODS[name].runs_model else nullcontext(self._runner.fresh()) as runner:
            return fit_detector(
                name, self._examples(runner, *self._results.datasets(datasets)), self._results.record
            )

    def __repr__(self) -> str:
        record = self._results.record
        sizes = ", ".join(f"{name} ({entry['rows']:,})" for name, entry in record["datasets"].items())
        return f"<Study of {record['model']['name']} on {sizes}>"

    def _repr_html_(self) -> str:
        return publishing.notebook_summary(self._results)

    def _layer(self, name: str, value: int | None) -> int:
        return choose_layer(name, value, self._results.record["model"]["n_layers"])

    def _one_set(self, dataset: str | None, *, probed: bool) -> str:
        first, *others = self._results.datasets(dataset, probed=probed)
        if others:
            raise AnchorlensError(
                f"The study has several data sets: set dataset to one of {', '.join([first, *others])}."
            )
        return first

    def _examples(self, runner: Runner, *names: str) -> ExampleSet:
        return ExampleSet.from_results(self._results, names, runner)

    def _carry_out(self, plans: Sequence[Plan], datasets: Names, limit: int | None) -> Tables:
        """Run each plan on each set, and save it as soon as it is done. Returns the new rows."""
        plans, done = list(dict.fromkeys(plans)), list[Tables]()
        with self._editing() as runner:
            names = self._results.datasets(datasets, probed=plans[0].readout == "probe")
            sets = [self._examples(runner, name).sample(limit) for name in names]
            for plan in plans:
                plan.check(sets)
            for plan, examples in product(plans, sets):
                done.append(plan.run(examples))
                self._commit(publishing.with_tables(self._results, done[-1], plan.keys), runner, draw=False)
            self._commit(self._results, runner)
        return _stacked(done)

    def _sweep(self, sweep: Sweep, tables: Tables) -> Experiment:
        results = replace(self._results, extras=tables)
        draw = partial(plotting.plot_sweep, sweep, [(runs.title(results), results)])
        table = tables[sweep.table]
        return Experiment(table, draw, curves=sweep.paired_curves(table), results=results)

    def _follow(
        self, name: str, datasets: Names, limit: int | None, **options: int
    ) -> tuple[pd.DataFrame, Draw]:
        """Run one of the paper's experiments and keep its rows. Returns them, and a way to draw them."""
        recipe = RECIPES[name]
        with self._editing() as runner:
            sets = [self._examples(runner, one).sample(limit) for one in self._results.datasets(datasets)]
            table = pd.concat([recipe.run(examples, **options) for examples in sets], ignore_index=True)
            self._commit(
                self._results.with_rows(recipe.table, table, recipe.keys).without_summaries(), runner
            )
        return table, recipe.chart

    def _effects(self, table: pd.DataFrame, draw: Draw) -> Experiment:
        own_curves = self.curves.merge(table[["dataset", "condition"]].drop_duplicates())
        return self._experiment(table, with_probe_warnings(draw, table), curves=own_curves)

    def _experiment(
        self, table: pd.DataFrame, draw: Draw, own: Tables | None = None, curves: pd.DataFrame | None = None
    ) -> Experiment:
        """`own` are the tables to draw from, if the study's may hold the rows of other calls too."""
        results = self._results if own is None else replace(self._results, extras=own)
        return Experiment(table, partial(plotting.plot_run, draw, results), curves=curves)

    @contextmanager
    def _editing(self) -> Iterator[Runner]:
        """Hold the folder, and start from what is in it now, so that nobody's additions are lost."""
        with self._folder.locked() if self._folder else nullcontext():
            if self._folder:
                found, own = self._folder.read(), self._results.record
                if (found.record["settings"], found.record["model"]) != (own["settings"], own["model"]):
                    raise FolderError(f"{self._folder.path} now holds another run.")
                self._results = publishing.summarise(found)
            yield self._runner.fresh()

    def _commit(self, results: Results, runner: Runner, *, draw: bool = True) -> None:
        self._results = publishing.publish(
            runner.with_routes(results), self._folder, Progress(False), draw=draw
        )


def _stacked(parts: Sequence[Tables]) -> Tables:
    return {name: pd.concat([one[name] for one in parts], ignore_index=True) for name in parts[0]}

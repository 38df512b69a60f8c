"""A finished run: its tables and figures, and the experiments that can be added to it."""

import copy
import os
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from anchorlens.detectors import compare
from anchorlens.detectors.fitted import Detector, fit_detector
from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.experiment import Experiment
from anchorlens.patching import addons
from anchorlens.patching.activations import Plan
from anchorlens.patching.answer_only import answer_only
from anchorlens.patching.idk import idk
from anchorlens.patching.saliency import saliency
from anchorlens.patching.tokens import token_patch
from anchorlens.pipeline import outputs
from anchorlens.pipeline.workspace import Workspace
from anchorlens.settings import Settings, check_integer
from anchorlens.store.files import write_file
from anchorlens.tracing import Trace, trace_example
from anchorlens.visual import controls, curves, experiments
from anchorlens.visual.detectors import plot_detectors, plot_transfer
from anchorlens.visual.summary import study_summary

Datasets = str | Sequence[str] | None


class Probe(NamedTuple):
    """A fitted probe on raw activations: P(right) = sigmoid(h · direction + bias)."""

    direction: Float[Tensor, " d_model"]
    bias: float


class Study:
    """The results of `run` or `load`.

    The experiments add their rows to the study, and to its folder and report if it has one. Each takes `datasets`
    (one name or several; by default all that have a probe) and `limit` (a seeded sample of each set). Running one
    again replaces its earlier rows.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    @property
    def examples(self) -> pd.DataFrame:
        """One row an input row: the response, its label, its spans, or why it was skipped."""
        return self._workspace.results.examples.copy()

    @property
    def effects(self) -> pd.DataFrame:
        """One row an example, layer and condition: the probe before and after, ΔP and the pathway."""
        return self._workspace.results.effects.copy()

    @property
    def curves(self) -> pd.DataFrame:
        """Mean ΔP, flip rate and accuracy by layer and pathway, with 95% intervals."""
        return self._workspace.results.curves.copy()

    @property
    def overview(self) -> pd.DataFrame:
        """One row a data set: counts, accuracy, probe AUC and flip rates."""
        return self._workspace.results.overview.copy()

    @property
    def findings(self) -> pd.DataFrame:
        """Each of the paper's claims, with its status, effect and interval."""
        return self._workspace.results.findings.copy()

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The other tables by name: the controls, the probes' scores, and what experiments have added."""
        results = self._workspace.results
        return {
            name: table.copy()
            for name, table in (results.controls | {"scores": results.scores} | results.extras).items()
        }

    @property
    def settings(self) -> Settings:
        """The settings of the run."""
        return self._workspace.settings

    @property
    def record(self) -> dict[str, Any]:
        """The contents of run.json."""
        return copy.deepcopy(self._workspace.results.record)

    @property
    def warnings(self) -> list[str]:
        """What to know before trusting the numbers, such as why a set has no probe."""
        return outputs.warnings(self._workspace.results)

    @property
    def folder(self) -> Path | None:
        """The run folder, if there is one."""
        return self._workspace.folder.path if self._workspace.folder else None

    def plot_delta_p(
        self, *, condition: str = "knockout", grouped_by: str = "knockout", verdict: str = "all"
    ) -> Figure:
        """ΔP against layer, for each data set and pathway.

        Args:
            condition: The intervention whose ΔP is drawn, such as "random".
            grouped_by: The condition whose flips make the groups: "knockout", or for "random" also "random".
            verdict: Only examples whose first verdict was "right" or "wrong", or "all".
        """
        panels = [outputs.panel(self._workspace.results)]
        return curves.plot_delta_p(panels, condition=condition, grouped_by=grouped_by, verdict=verdict)

    def plot_accuracy(self, *, grouped_by: str = "knockout", verdict: str = "all") -> Figure:
        """The accuracy of each pathway's original answers against layer."""
        return curves.plot_accuracy(
            [outputs.panel(self._workspace.results)], grouped_by=grouped_by, verdict=verdict
        )

    def plot_control(self, name: str) -> Figure:
        """One control: "flip_rates", "by_verdict", "auc", "agreement", "knowledge" or "self_awareness".

        After `detect` there is also "transfer".
        """
        results = self._workspace.results
        if name == "transfer" and name in results.extras:
            return plot_transfer(results.extras[name])
        tables = {"flip_rates": results.curves, "by_verdict": results.curves} | results.controls
        check_choice("name", name, tables)
        return getattr(controls, f"plot_{name}")(tables[name])

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write the report as one HTML file, by default into the run folder, and return its path."""
        if path is None:
            if self.folder is None:
                raise AnchorlensError("This study has no folder: give the report a path.")
            path = self.folder / "report.html"
        write_file(Path(path), outputs.report_page(self._workspace.results))
        return Path(path)

    def probe(self, layer: int, *, dataset: str | None = None, fold: int | None = None) -> Probe:
        """The probe at one layer, for the run's site and position.

        Args:
            layer: Counted from 0.
            dataset: Needed if several sets have a probe.
            fold: The probe that never saw this fold, and gave its examples' `p_clean`. By default the mean of all
                folds' probes, which suits new text but has seen every example of the study.
        """
        names = self._workspace.datasets(dataset)
        if len(names) > 1:
            raise AnchorlensError(
                f"Each data set has its own probe: set dataset to one of {', '.join(names)}."
            )
        weight, bias = (
            part[:, self._workspace.layer("layer", layer)] for part in self._workspace.probe(names[0])
        )
        if fold is None:
            return Probe(weight.mean(0), float(bias.mean()))
        fold = check_integer("fold", fold, 0, len(bias) - 1)
        return Probe(weight[fold].clone(), float(bias[fold]))

    def trace(self, id: str | int, *, dataset: str | None = None) -> Trace:
        """One example, with its probe scores and pathway by layer. Name the set if several have this id."""
        return trace_example(self._workspace, str(id), dataset)

    def patch(
        self,
        *,
        span: str | Sequence[str] = "question",
        site: str | Sequence[str] = "resid_post",
        source: str = "donor",
        readout: str = "probe",
        read_layer: int | None = None,
        datasets: Datasets = None,
        limit: int | None = None,
    ) -> Experiment:
        """Patch each layer alone, and read the change downstream. The table has a row an example and layer.

        Args:
            span: "question", "answer" or "last_prompt_token", or several.
            site: "resid_post", "attn_out" or "mlp_out", or several.
            source: "donor" (an example of the same fold and span length with the opposite verdict), "mean" (over
                the span's tokens in all patched examples) or "zero".
            readout: "probe" reads the probe at `read_layer` and patches the layers below it. "answer" reads the
                probability of the model's own answer, patches every layer, and needs no probe.
            read_layer: The layer of the verdicts and pathways. By default two thirds of the way up.
            datasets: The sets to patch.
            limit: The most examples a set.
        """
        spans, sites = ([value] if isinstance(value, str) else list(value) for value in (span, site))
        layer = self._workspace.layer("read_layer", read_layer)
        plans = [
            Plan(one_span, one_site, source, readout, layer) for one_span, one_site in product(spans, sites)
        ]
        table, means = addons.add_patches(self._workspace, list(dict.fromkeys(plans)), datasets, limit)
        return Experiment(table, partial(experiments.plot_patch, means))

    def token_patch(self, *, datasets: Datasets = None, limit: int | None = None) -> Experiment:
        """Give right answers the subject, the property, both, or random tokens of a wrong answer's question."""
        table = addons.add_effects(self._workspace, token_patch, datasets, limit)
        return Experiment(table, partial(experiments.plot_token_patch, self.curves))

    def answer_only(self, *, datasets: Datasets = None, limit: int | None = None) -> Experiment:
        """Drop the question, keep the template and the answer, and read the probes again."""
        table = addons.add_effects(self._workspace, answer_only, datasets, limit)
        return Experiment(table, partial(experiments.plot_answer_only, self.curves))

    def saliency(
        self, *, layer: int | None = None, datasets: Datasets = None, limit: int | None = None
    ) -> Experiment:
        """How much the probe at `layer` (by default two thirds up) depends on attention from answer to question."""
        experiment = partial(saliency, layer=self._workspace.layer("layer", layer))
        table = addons.add_table(
            self._workspace, "saliency", ["dataset", "layer"], experiment, datasets, limit
        )
        return Experiment(table, partial(experiments.plot_saliency, table))

    def idk(self, *, datasets: Datasets = None, limit: int | None = None) -> Experiment:
        """Ask again with a prompt that allows "I don't know", and compare its rate between the pathways."""
        table = addons.add_table(self._workspace, "idk", ["dataset"], idk, datasets, limit)
        return Experiment(table, partial(experiments.plot_idk, self._workspace.results.controls["knowledge"]))

    def detect(
        self, detectors: str | Sequence[str] | None = None, *, datasets: Datasets = None
    ) -> Experiment:
        """Fit hallucination detectors on the run's folds, and compare each with the plain probe.

        The out-of-fold scores go to `tables["detections"]`, and the AUC on other sets to `tables["transfer"]`.

        Args:
            detectors: One name or several. By default all, of which "p_true" and "reweighting" run the model.
            datasets: The sets to compare them on.
        """
        table = compare.detect(self._workspace, detectors, datasets)[0]
        return Experiment(table, partial(plot_detectors, table))

    def detector(self, name: str = "combined", *, datasets: Datasets = None) -> Detector:
        """Train one detector on all usable examples of the chosen sets, to score new answers."""
        return fit_detector(self._workspace, name, datasets)

    def __repr__(self) -> str:
        record = self._workspace.results.record
        sizes = ", ".join(f"{name} ({entry['rows']:,})" for name, entry in record["datasets"].items())
        return f"<Study of {record['model']['name']} on {sizes}>"

    def _repr_html_(self) -> str:
        return study_summary(self._workspace.results, warnings=self.warnings)

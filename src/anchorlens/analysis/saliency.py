"""Saliency, from Luo et al. (arXiv:2601.07422): abs(A·∂L/∂A) on the attention from the answer to the question.

L is the cross-entropy of the probe at layer k against the example's label. The mean runs over heads, edges and
layers up to k.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, q_less_a
from anchorlens.core.errors import check_choice
from anchorlens.core.example import Example
from anchorlens.core.results import Results, Tables
from anchorlens.core.settings import Position, Site
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass, Scale, Target
from anchorlens.engine.readouts import Gradient, ProbeLoss
from anchorlens.pipeline.analysis import Analysis
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.tasks import Task, probed_pass
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.estimates import Estimate, ratio
from anchorlens.store.cache import Tensors
from anchorlens.visual.building import PATHWAYS, empty_chart, exact_series, floats, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, Histogram
from anchorlens.visual.words import not_run

UNIFORM_BIMODALITY = 5 / 9  # Sarle's coefficient of a flat distribution; two clear modes give more


@dataclass(frozen=True)
class MeanSaliency(Task[Example]):
    kind = "saliency"
    site: Site
    layer: int
    weight: Float[Tensor, "fold d_model"]
    bias: Float[Tensor, " fold"]
    position: Position = "answer"

    def compute(self, engine: Engine, items: list[Example]) -> Tensors:
        readout = Gradient(ProbeLoss(self.site, layers=[self.layer]), lambda gradient: gradient.abs().mean())
        passes = [self._scaled_by_ones(example, engine.adapter.n_heads) for example in items]
        return {"saliency": torch.stack(engine.run(passes, readout))}

    def released_inputs(self, items: list[Example]) -> object:
        return None if self.position == "mean" else [self.site, self.layer, self.weight, self.bias, items]

    def _scaled_by_ones(self, example: Example, n_heads: int) -> Pass:
        """With A scaled by ones, the gradient on the ones is A·∂L/∂A."""
        queries = example.answer_positions
        keys = example.blocked_positions
        ones = torch.ones(()).expand(self.layer + 1, n_heads, len(queries), len(keys))
        target = Target(
            self.layer, self.weight[example.fold], float(self.bias[example.fold]), bool(example.correct)
        )
        return probed_pass(example, self.position, Scale(queries, keys, ones), target)


def _logarithm(controls: Controls) -> Float[np.ndarray, "example layer"] | None:
    """Saliency spans orders of magnitude, so a few examples would decide a plain mean. A 0 has no logarithm."""
    if "saliency" not in controls.extras:
        return None
    saliency = controls.grid.spread(controls.extras["saliency"], ["saliency"])["saliency"]
    return np.log10(np.where(saliency > 0, saliency, np.nan))


def _bimodality(controls: Controls) -> Effect | None:
    logarithm = _logarithm(controls)
    if logarithm is None:
        return None
    bootstrap = controls.grid.bootstrap
    centred = logarithm - bootstrap.mean(logarithm).value
    moments = [bootstrap.mean(centred**power) for power in (1, 2, 3, 4)]
    value = _sarle(*(moment.value for moment in moments))
    replicates = _sarle(*(moment.replicates for moment in moments))
    # Saliency is asked for one layer at a time, so most layers have none.
    later = np.arange(len(value))[controls.grid.later]
    measured = later[~np.isnan(value[later])]
    estimate = Estimate(value, replicates, moments[0].n, moments[0].groups).average(measured)
    return Effect(estimate.interval().scaled(1, origin=UNIFORM_BIMODALITY), float(estimate.groups[0]))


def _sarle(m1: np.ndarray, m2: np.ndarray, m3: np.ndarray, m4: np.ndarray) -> np.ndarray:
    """Sarle's coefficient, (skewness² + 1) / kurtosis, from the first four raw moments."""
    second = m2 - m1**2
    third = m3 - 3 * m1 * m2 + 2 * m1**3
    fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
    return ratio(third**2 + second**3, second * fourth)


@dataclass(frozen=True, kw_only=True)
class Saliency(Analysis):
    name = "saliency"
    order = 32
    tables = {"saliency": ("dataset", "layer")}
    title = "Saliency"
    caption = (
        "How strongly the probe's loss depends on attention from the answer to the question. The paper "
        "finds two peaks, which should then match the two pathways."
    )
    claims = (
        Claim(
            "saliency_bimodal",
            "Saliency from the question to the answer is bimodal.",
            "bimodality above 5/9",
            _bimodality,
        ),
        Claim(
            "saliency",
            f"Q-anchored examples have higher saliency, {SAME_VERDICT}.",
            "log10 saliency",
            lambda run: q_less_a(run, _logarithm(run)),
        ),
    )

    layer: int

    def run(self, examples: ExampleSet) -> Tables:
        examples.check_reads_answer("Saliency")
        probes = examples.probes
        assert probes is not None
        settings = examples.settings
        task = MeanSaliency(
            settings.site,
            self.layer,
            probes.weight[:, self.layer],
            probes.bias[:, self.layer],
            settings.position,
        )
        by_row = examples.compute(task, examples.examples).by_item()
        table = examples.rows[["dataset", "id"]].assign(
            layer=self.layer,
            saliency=[value.item() for value in by_row.values()],
            pathway=examples.under_knockout("pathway")[:, self.layer],
        )
        return {"saliency": table}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return saliency_chart(results.extras["saliency"])


def saliency_chart(saliency: pd.DataFrame, *, layer: int | None = None) -> Chart:
    """The distribution of saliency in each pathway, for the probe at `layer` (by default the last)."""
    if saliency.empty:
        return empty_chart("Saliency", not_run("saliency"))
    if layer is not None:
        check_choice("layer", layer, sorted(saliency["layer"].unique().tolist()))
    sets = sets_in(saliency)
    panels = []
    for dataset in sets:
        rows = saliency[saliency["dataset"] == dataset]
        shown_layer = rows["layer"].max() if layer is None else layer
        panels.append(_saliency_histogram(rows[rows["layer"] == shown_layer], dataset, shown_layer))
    return Chart(
        panels, legend=split_legend([], PATHWAYS), arrangement=Arrangement(bottom_margin=0.75), sets=sets
    )


def _saliency_histogram(rows: pd.DataFrame, dataset: str, layer: int) -> Histogram:
    saliency = floats(rows["saliency"])
    has_logarithm = np.isfinite(saliency) & (saliency > 0)
    x_label = "log₁₀ saliency"
    if not has_logarithm.all():
        x_label += f"\n({(~has_logarithm).sum():,} at 0 or missing, not shown)"

    series = []
    edges = np.empty(0)
    if has_logarithm.any():
        logarithms = np.log10(saliency[has_logarithm])
        n_bins = int(np.clip(np.sqrt(len(logarithms)), 5, 40))
        edges = np.histogram_bin_edges(logarithms, bins=n_bins)
        centres = (edges[1:] + edges[:-1]) / 2
        for pathway, style in PATHWAYS.items():
            in_pathway = rows["pathway"].isin([pathway]).to_numpy()[has_logarithm]
            counts, _ = np.histogram(logarithms[in_pathway], edges)
            series.append(exact_series(dataset, style, centres, counts))
    return Histogram(
        f"{dataset}, layer {layer}",
        x=Axis(x_label),
        y=Axis("Examples"),
        series=series,
        edges=edges.tolist(),
        dataset=dataset,
        why_empty="No example has a saliency above 0 at this layer.",
    )

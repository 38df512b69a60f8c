"""Saliency: abs(A·∂L/∂A) on the attention edges from the answer's tokens to the question's.

L is the cross-entropy of the probe at layer k against the example's label. The mean runs over heads, edges and
layers up to k.
"""

import numpy as np
import pandas as pd
import torch

from anchorlens.analysis.controls import Controls
from anchorlens.analysis.findings import SAME_VERDICT, Claim, Effect, q_less_a
from anchorlens.core.example import Example
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Pass, Scale, Target
from anchorlens.engine.readouts import Gradient, ProbeLoss
from anchorlens.experiments.recipe import Recipe
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.estimates import Estimate, ratio
from anchorlens.store.cache import Tensors
from anchorlens.visual.experiments import saliency_chart

UNIFORM_BIMODALITY = 5 / 9  # Sarle's coefficient of a flat distribution; two clear modes give more


def run(examples: ExampleSet, layer: int) -> pd.DataFrame:
    examples.check_reads_answer("Saliency")
    assert examples.probes is not None
    weight, bias = (part[:, layer] for part in examples.probes)
    site = examples.settings.site
    readout = Gradient(ProbeLoss(site, layers=[layer]), lambda gradient: gradient.abs().mean())

    def with_ones(example: Example) -> Pass:
        """With A scaled by ones, the gradient on the ones is A·∂L/∂A."""
        queries, keys = example.answer_positions, example.blocked_positions
        ones = torch.ones(()).expand(layer + 1, examples.model["n_heads"], len(queries), len(keys))
        target = Target(layer, weight[example.fold], float(bias[example.fold]), bool(example.correct))
        return Pass(example.probed_tokens(), Scale(queries, keys, ones), target=target)

    def work(shard: list[Example]) -> list[float]:
        def compute(engine: Engine) -> Tensors:
            return {"saliency": torch.stack(engine.run(list(map(with_ones, shard)), readout))}

        return examples.runner.cached("saliency", [site, layer, weight, bias, shard], compute)[
            "saliency"
        ].tolist()

    values = examples.runner.map(f"{examples.name}: saliency", examples.examples, work)
    pathway = examples.under_knockout("pathway")[:, layer]
    return examples.rows[["dataset", "id"]].assign(layer=layer, saliency=values, pathway=pathway)


def _logarithm(controls: Controls) -> np.ndarray | None:
    """Saliency spans orders of magnitude, so a few examples would decide a plain mean. A 0 has no logarithm."""
    if "saliency" not in controls.extras:
        return None
    saliency = controls.grid.spread(controls.extras["saliency"], ["saliency"])["saliency"]
    return np.log10(np.where(saliency > 0, saliency, np.nan))


def _bimodal(controls: Controls) -> Effect | None:
    if (log := _logarithm(controls)) is None:
        return None
    centred = log - controls.grid.bootstrap.mean(log).value
    moments = [controls.grid.bootstrap.mean(centred**power) for power in (1, 2, 3, 4)]
    value = _sarle(*(moment.value for moment in moments))
    replicates = _sarle(*(moment.replicates for moment in moments))
    # Saliency is asked for one layer at a time, so most layers have none.
    later = np.arange(len(value))[controls.grid.later]
    estimate = Estimate(value, replicates, moments[0].n, moments[0].groups).average(
        later[~np.isnan(value[later])]
    )
    return Effect(estimate.interval().scaled(1, origin=UNIFORM_BIMODALITY), float(estimate.groups[0]))


def _sarle(m1: np.ndarray, m2: np.ndarray, m3: np.ndarray, m4: np.ndarray) -> np.ndarray:
    """Sarle's coefficient, (skewness² + 1) / kurtosis, from the first four raw moments."""
    second = m2 - m1**2
    third = m3 - 3 * m1 * m2 + 2 * m1**3
    fourth = m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4
    return ratio(third**2 + second**3, second * fourth)


RECIPE = Recipe(
    name="saliency",
    run=run,
    table="saliency",
    keys=("dataset", "layer"),
    claims=[
        Claim(
            "saliency_bimodal",
            "Saliency from the question to the answer is bimodal.",
            "bimodality above 5/9",
            _bimodal,
        ),
        Claim(
            "saliency",
            f"Q-anchored examples have higher saliency, {SAME_VERDICT}.",
            "log10 saliency",
            lambda run: q_less_a(run, _logarithm(run)),
        ),
    ],
    title="Saliency",
    caption="How strongly the probe's loss depends on attention from the answer to the question. The paper "
    "finds two peaks, which should then match the two pathways.",
    chart=lambda results: saliency_chart(results.extras["saliency"]),
)

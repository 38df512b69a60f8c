"""When to accept a detector's answer: a certified threshold, and the figure of risk against coverage."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results
from anchorlens.core.seeding import generator
from anchorlens.core.settings import check_number, settle
from anchorlens.detectors.platt import Weights
from anchorlens.detectors.registry import definitions, predict, train
from anchorlens.detectors.training import Training, whole_groups, whole_split
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.probes.crossfit import Mask
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.risk import Scored, certify, examples_needed, fewest_accepted, testing_order
from anchorlens.stats.tables import build, of_type, split_by, usable
from anchorlens.visual.building import empty_chart, line_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart
from anchorlens.visual.words import not_run

_COVERAGES = np.arange(5, 101, 5)  # in percent
_CURVE_COLUMNS = (
    of_type(str, "dataset detector") | of_type("int64", "coverage n") | of_type(float, "value low high")
)


@dataclass(frozen=True)
class Promise:
    """With this `confidence`, at most the share `risk` of the accepted answers is wrong."""

    risk: float
    confidence: float

    def __post_init__(self) -> None:
        for name, example in (("risk", "0.2 for 20%"), ("confidence", "0.9 for 90%")):
            value = check_number(name, getattr(self, name))
            if not 0 < value < 1:
                raise AnchorlensError(
                    f"{name} must be above 0 and below 1, such as {example}, not {value:g}."
                )
            settle(self, **{name: value})

    @classmethod
    def of(cls, risk: Any, confidence: Any) -> "Promise | None":
        """From the user's arguments."""
        if risk is None and confidence is not None:
            raise AnchorlensError("confidence is that of a threshold's guarantee, so it needs a risk too.")
        return None if risk is None else cls(risk, 0.9 if confidence is None else confidence)

    def __str__(self) -> str:
        return f"a risk of {100 * self.risk:g}% at {100 * self.confidence:g}% confidence"


class Certificate(TypedDict):
    """As detector.json holds it. Of the examples that were `tested`, so many were `accepted`, and of those `wrong`."""

    risk: float
    confidence: float
    threshold: float | None
    tested: int
    accepted: int
    wrong: int


def check_certificate(certificate: Certificate) -> None:
    """For one that was read from a file."""
    Promise(certificate["risk"], certificate["confidence"])
    if certificate["threshold"] is not None:
        check_number("threshold", certificate["threshold"])


class Certified(NamedTuple):
    weights: Weights
    trained_on: Mask
    certificate: Certificate
    verdict: str  # in words


def train_and_certify(name: str, examples: ExampleSet, promise: Promise) -> Certified:
    """Half of the groups train the detector and order the thresholds. One example of each other group tests them."""
    rows = examples.rows
    seed = examples.settings.probe_seed
    groups = pd.Series(whole_groups(examples))
    # No label plays a part in either choice.
    shuffled = sorted(set(groups), key=lambda group: generator(seed, "set aside", group).random())
    is_set_aside = groups.isin(shuffled[: len(shuffled) // 2]).to_numpy()
    draws = pd.Series(
        [generator(seed, "tested", *row).random() for row in rows[["dataset", "id"]].to_numpy()]
    )
    speaks_for_group = (draws == draws.groupby(groups).transform("min")).to_numpy()

    everything = whole_split(examples)
    split = replace(everything, train=~is_set_aside)
    if not split.can_fit:
        is_set_aside = np.zeros_like(is_set_aside)
        split = everything
    [(weights, held_out)] = train(name, Training(examples, [split]))
    # Those that are set aside go through the frozen detector, just as new answers will.
    scores = np.where(is_set_aside, predict(name, weights, examples), held_out)

    def scored(among: Mask | bool) -> Scored:
        return Scored(scores[among & speaks_for_group], split.labels[among & speaks_for_group])

    tested = scored(is_set_aside)
    order = testing_order(scored(split.train), promise.risk)
    threshold = certify(order, tested, promise.risk, promise.confidence)
    [accepted], [wrong] = tested.counts(np.array([np.inf if threshold is None else threshold]))
    certificate = Certificate(
        risk=promise.risk,
        confidence=promise.confidence,
        threshold=threshold,
        tested=len(tested.score),
        accepted=int(accepted),
        wrong=int(wrong),
    )
    if threshold is None:
        verdict = _why_none(promise, scored(True), len(tested.score), len(rows))
    else:
        verdict = (
            f"A threshold of {threshold:.3f} is certified for {promise}. It accepts {accepted:,} of the "
            f"{len(tested.score):,} examples that were set aside to test it, and {wrong:,} of those are wrong."
        )
    return Certified(weights, split.train, certificate, verdict)


def _why_none(promise: Promise, by_group: Scored, n_tested: int, n_rows: int) -> str:
    def as_rows(tested: int) -> str:
        """Only one example of a group is tested, and only half of the groups."""
        return f"{float(f'{2 * tested * n_rows / len(by_group.score):.2g}'):,.0f}"

    opening = f"No threshold can be certified for {promise}, so no answer is accepted."
    needed = examples_needed(by_group, promise.risk, promise.confidence)
    if needed is None:
        fewest = fewest_accepted(promise.risk, promise.confidence)
        return (
            f"{opening} It takes {fewest:,} accepted answers with no error, and so at least {as_rows(fewest)} examples "
            f"like these {n_rows:,}. As no threshold looks that safe on them, it may take far more, or a higher risk."
        )
    # If these should have been enough, the test was unlucky, and twice as many will seldom be.
    needed = needed if needed > n_tested else 2 * n_tested
    return f"{opening} That needs about {as_rows(needed)} examples like these {n_rows:,}, or a higher risk."


def coverage_curves(results: Results) -> pd.DataFrame:
    """The percentage that is wrong among each detector's highest held-out scores."""
    blocks = []
    for dataset, detections in results.extras["detections"].groupby("dataset", sort=False):
        rows = usable(results.examples, str(dataset))
        bootstrap = Bootstrap(rows["group"])
        is_wrong = ~rows["correct"].to_numpy(bool)
        tie_breakers = [generator("tie", id).random() for id in rows["id"]]
        for detector, scores in detections.groupby("detector", sort=False):
            score = scores.set_index("id")["score"].reindex(rows["id"]).to_numpy(float)
            rank = np.lexsort([tie_breakers, -score]).argsort()
            is_accepted = rank[:, None] < np.ceil(np.isfinite(score).sum() * _COVERAGES / 100)
            risk = bootstrap.rate(is_wrong, where=is_accepted).interval().scaled(100)
            blocks.append({"dataset": dataset, "detector": detector, "coverage": _COVERAGES} | risk._asdict())
    return build(blocks, _CURVE_COLUMNS)


def coverage_chart(results: Results) -> Chart:
    if results.extras["detections"].empty:
        return empty_chart("Risk against coverage", not_run("detect"))
    curves = coverage_curves(results)
    panels = [
        line_panel(
            key["detector"],
            rows,
            "value",
            y=Axis("Risk: wrong (%)", limits=(0, None)),
            band=("low", "high"),
            step="coverage",
            x_label="Coverage: accepted (%)",
            y_group="risk",
        )
        for key, rows in split_by(curves, ["detector"])
    ]
    return Chart(
        panels,
        legend=split_legend(sets_in(curves)),
        definitions=[
            *definitions(curves["detector"]),
            "The answers with the highest held-out scores are accepted first. These curves give no guarantee.",
        ],
        arrangement=Arrangement(share_y=True),
    )

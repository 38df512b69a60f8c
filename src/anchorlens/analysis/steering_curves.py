"""The causal test of a probe: does pushing along its direction change the answers more than a random push does?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens.analysis.controls import Controls
from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results, Tables
from anchorlens.core.settings import check_integer, check_number, settle, several
from anchorlens.pipeline.analysis import Analysis, Exhibit, check_applies, needs_short_answers
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Intervention
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.new_answers import NewAnswers, Trial, mixed_label_notes, not_answered
from anchorlens.pipeline.steering import Steer
from anchorlens.stats.claims import Claim, Effect
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.outcomes import PROBABILITIES, SHARES, by_example, mean_outcomes
from anchorlens.stats.tables import build, of_type, split_by, usable
from anchorlens.visual.building import line_panel, percent_axis, sets_in, split_legend
from anchorlens.visual.chart import DASHED, Arrangement, Axis, Chart, Style

Right = Float[np.ndarray, " example"]  # the share of an example's answers that are right

_PROBE = "probe"
_ENDINGS = {"": "value", "_low": "low", "_high": "high"}
_CURVE_COLUMNS = {
    "dataset": str,
    "layer": "int64",
    "direction": str,
    "strength": float,
    "n": "int64",
} | of_type(float, " ".join(measure + ending for measure in (*SHARES, *PROBABILITIES) for ending in _ENDINGS))
_STYLES = {
    _PROBE: Style("Probe's direction", mark_every_step=True),
    "random": Style("Random directions", DASHED, filled=False, mark_every_step=True),
}
_PANELS = {
    "right": ("Right", percent_axis("Answers (%)")),
    "wrong": ("Wrong", percent_axis("Answers (%)")),
    "refused": ("Refused", percent_axis("Answers (%)")),
    "empty": ("No answer", percent_axis("Answers (%)")),
    "confidence": ("The model's confidence", Axis("Probability per token", limits=(0, 1))),
    "p_right": ("The probe, with no steering", Axis("P(right)", limits=(0, 1))),
}
_DEFINITIONS = (
    "σ is the standard deviation of the clean activations along the probe's direction. Random pushes are as long.",
    "The probe's band is a 95% interval. That of the random directions runs from the lowest of them to the highest.",
)


class _Answers:
    """Whether each example is right, at the layer that was steered last."""

    def __init__(self, controls: Controls) -> None:
        steered = controls.extras["steered"]
        unsteered = controls.extras["unsteered"]
        self.grid = controls.grid
        self.layer = steered["layer"].iloc[-1]
        self.rows = steered[steered["layer"] == self.layer]
        self.unsteered = self._right(unsteered[unsteered["layer"] == self.layer])
        self.strengths = self.rows.loc[self.rows["direction"] == _PROBE, "strength"].unique()
        # A random direction has no sign of its own, so each one is a rival both ways.
        directions = [name for name in self.rows["direction"].unique() if name != _PROBE]
        self.rivals = [(name, sign) for name in directions for sign in (1, -1)]

    def along(self, direction: str = _PROBE, sign: int = 1) -> Right:
        return self._at(direction, sign * self.strengths[self.strengths > 0])

    def swing(self, direction: str = _PROBE, sign: int = 1) -> Right:
        """Along the direction, less against it."""
        return self.along(direction, sign) - self._at(direction, sign * self.strengths[self.strengths < 0])

    def over_closest(self, value: Right, rivals: Sequence[Right], most: int) -> Effect | None:
        """The gain with the lowest lower bound, which is above 0 only if all are. No gain can exceed `most`."""
        if np.isnan(value).all():
            return None
        gains = []
        for rival in rivals:
            gain = replace(self.grid.bootstrap.mean(value - rival), bounds=(-most, most))
            gains.append(Effect(gain.interval().scaled(100), float(gain.groups[0]), f"at layer {self.layer}"))
        return min(gains, key=lambda gain: np.nan_to_num(gain.interval.low[0], nan=-np.inf))

    def _at(self, direction: str, strengths: np.ndarray) -> Right:
        """The mean over these strengths. With none, the answers as they are."""
        if not len(strengths):
            return self.unsteered
        rows = self.rows
        return self._right(rows[(rows["direction"] == direction) & rows["strength"].isin(strengths)])

    def _right(self, rows: pd.DataFrame) -> Right:
        return by_example(rows, self.grid.ids)["right"].to_numpy()


def _answers(controls: Controls) -> _Answers | None:
    return _Answers(controls) if controls.extras.keys() >= {"steered", "unsteered"} else None


def _raises_accuracy(controls: Controls) -> Effect | None:
    answers = _answers(controls)
    if answers is None or not (answers.strengths > 0).any():
        return None
    rivals = [answers.unsteered, *(answers.along(*rival) for rival in answers.rivals)]
    return answers.over_closest(answers.along(), rivals, most=1)


def _beats_random(controls: Controls) -> Effect | None:
    answers = _answers(controls)
    if answers is None or not answers.rivals:
        return None
    return answers.over_closest(answers.swing(), [answers.swing(*rival) for rival in answers.rivals], most=2)


@dataclass(frozen=True, kw_only=True)
class SteeringCurves(Analysis):
    name = "steer"
    order = 42
    tables = {"steered": ("dataset", "layer"), "unsteered": ("dataset", "layer")}
    summaries = ("steering_curves",)
    caption = (
        "The model answers while its residual stream is pushed. The probe's direction matters only where its line "
        "leaves the band of the random ones."
    )
    claims = (
        Claim(
            "steering_beats_random",
            "Steering along the probe's direction gives more right answers than steering against it, by more than "
            "for any random direction.",
            "points",
            _beats_random,
        ),
        Claim(
            "steering_raises_accuracy",
            "Steering along the probe's direction gives more right answers than no steering, and than any random "
            "direction.",
            "points",
            _raises_accuracy,
        ),
    )

    layer: int
    strengths: Sequence[float]
    controls: int
    labeller: Labeller = field(repr=False, compare=False)

    def __post_init__(self) -> None:
        strengths = sorted(
            {check_number("strengths", value) for value in several("strengths", self.strengths)}
        )
        if not any(strengths):
            raise AnchorlensError("strengths must hold a number other than 0.")
        settle(self, strengths=tuple(strengths), controls=check_integer("controls", self.controls, 0))

    def obstacle(self, examples: ExampleSet) -> str | None:
        return needs_short_answers(examples)

    def check(self, sets: Sequence[ExampleSet]) -> None:
        strongest = Steer(layers=self.layer, strength=max(self.strengths, key=abs))
        check_applies(sets, strongest.bind)

    def run(self, examples: ExampleSet) -> Tables:
        both_signs = sorted({sign * strength for strength in self.strengths for sign in (1, -1) if strength})
        pushes = [(_PROBE, strength) for strength in self.strengths]
        pushes += [(f"random_{index}", strength) for index in range(self.controls) for strength in both_signs]
        steers = [Steer(layers=self.layer, strength=strength, direction=name) for name, strength in pushes]
        # The run's own responses cannot stand for strength 0, since they may have been supplied.
        trials = [Trial(intervention) for intervention in (Intervention(), *steers)]
        unsteered, *by_push = NewAnswers(examples, self.labeller, None).tables("steering", trials)
        examples.say_skipped("steering", not_answered(by_push[0])["skipped"].to_dict())
        tables = []
        for table, steer in zip(by_push, steers, strict=True):
            table.insert(2, "condition", steer.label)
            tables.append(table.assign(layer=self.layer, direction=steer.direction, strength=steer.strength))
        return {
            "steered": pd.concat(tables, ignore_index=True),
            "unsteered": unsteered.assign(layer=self.layer),
        }

    @classmethod
    def summarise(cls, results: Results) -> Tables:
        if "unsteered" not in results.extras:
            return {}
        unsteered = results.extras["unsteered"]
        blocks = []
        for key, steered in split_by(results.extras["steered"], ["dataset", "layer"]):
            examples = usable(results.examples, key["dataset"])
            bootstrap = Bootstrap(examples["group"])
            at_zero = unsteered[
                (unsteered["dataset"] == key["dataset"]) & (unsteered["layer"] == key["layer"])
            ]
            at_zero = at_zero[~at_zero["id"].isin(not_answered(steered)["id"])]
            for direction, rows in steered.groupby("direction", sort=False):
                by_strength = {0.0: at_zero} | dict(list(rows.groupby("strength")))
                for strength in sorted(by_strength):
                    means = by_example(by_strength[strength], pd.Index(examples["id"]))
                    place = {"direction": direction, "strength": strength, "n": means["changed"].count()}
                    blocks.append(key | place | _curve_cells(bootstrap, means))
        return {"steering_curves": build(blocks, _CURVE_COLUMNS)}

    def curves(self, results: Results, tables: Tables) -> pd.DataFrame:
        return results.extras["steering_curves"]

    @classmethod
    def warnings(cls, results: Results) -> Iterator[str]:
        if "steered" in results.extras:
            yield from mixed_label_notes(results, results.extras["steered"])

    @classmethod
    def left_out(cls, results: Results) -> pd.DataFrame | None:
        return not_answered(results.extras["steered"]) if "steered" in results.extras else None

    @classmethod
    def chart(cls, results: Results) -> Chart:
        return _chart(results.extras["steering_curves"])

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        if cls.can_chart(results):
            for key, curves in split_by(results.extras["steering_curves"], ["layer"]):
                yield Exhibit(f"Steering at layer {key['layer']}", cls.caption, _chart(curves))


def _curve_cells(bootstrap: Bootstrap, means: pd.DataFrame) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for measure, interval in mean_outcomes(bootstrap, means):
        cells |= {measure + ending: getattr(interval, part) for ending, part in _ENDINGS.items()}
    return cells


def _chart(curves: pd.DataFrame) -> Chart:
    is_probe = curves["direction"] == _PROBE
    random = curves[~is_probe].groupby(["dataset", "strength"], sort=False)
    panels = []
    for measure, (title, y) in _PANELS.items():
        columns = {
            measure + ending: (measure, how)
            for ending, how in zip(_ENDINGS, ("mean", "min", "max"), strict=True)
        }
        together = random.agg(n=("n", "first"), **columns).reset_index().assign(direction="random")
        # Each kind of line has its own strengths, or it would have gaps at those of the other.
        draw = partial(
            line_panel, title, y=y, by="direction", styles=_STYLES, step="strength", x_label="Strength (σ)"
        )
        probe = draw(curves[is_probe], measure)
        controls = draw(together, measure) if len(together) else replace(probe, series=[])
        panels.append(replace(controls, series=[*controls.series, *probe.series]))
    return Chart(
        panels,
        heading=f"Steering at layer {curves['layer'].iloc[0]}",
        legend=split_legend(sets_in(curves), _STYLES),
        definitions=_DEFINITIONS,
        arrangement=Arrangement(max_columns=3),
    )

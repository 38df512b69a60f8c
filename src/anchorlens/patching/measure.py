"""What an edit is measured by: the probe at one layer, or the model's own answer."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from anchorlens.core.example import Example
from anchorlens.core.settings import Position, Site
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Edit, Pass, Target
from anchorlens.engine.readouts import LogProbability, ProbeLogit, Readout
from anchorlens.pipeline.tasks import probed_pass
from anchorlens.probes import Probes
from anchorlens.stats.pathways import says_right

Numbers = Float[np.ndarray, "*shape"]


@dataclass(frozen=True)
class Measure:
    """A pass's score: the probe's logit at the last of `layers`, or with no `probes` the answer's log-probability."""

    layers: range  # those in which an edit can change the score
    probes: Probes | None = None
    site: Site = "resid_post"
    position: Position = "answer"

    @property
    def columns(self) -> dict[str, Any]:
        """What a table says of it."""
        if self.probes:
            return {"readout": "probe", "read_layer": self.layers[-1]}
        return {"readout": "answer", "read_layer": None}

    @property
    def readout(self) -> Readout:
        return ProbeLogit(self.site, layers=[self.layers[-1]]) if self.probes else LogProbability()

    def as_read(self, example: Example) -> Example:
        """The example, with spans that end at the last token that can change the score."""
        return example if self.probes else replace(example, probe_position=max(example.answer_positions) - 1)

    def ask(self, example: Example, edit: Edit | None = None) -> Pass:
        if not self.probes:
            predicting = tuple(position - 1 for position in example.answer_positions)
            return Pass(example.token_ids[: max(example.answer_positions) + 1], edit, predicting)
        layer = self.layers[-1]
        weight = self.probes.weight[example.fold, layer]
        bias = float(self.probes.bias[example.fold, layer])
        return probed_pass(example, self.position, edit, Target(layer, weight, bias))

    def probability(self, scores: Numbers) -> Numbers:
        """The probe's P(right), or the answer's probability."""
        return expit(scores) if self.probes else np.exp(scores)

    def kept(self, probability: Numbers, clean: Numbers) -> Numbers:
        """The probability, in points, of the `clean` pass's verdict or of the answer."""
        if self.probes:
            probability = np.where(says_right(clean), probability, 1 - probability)
        return 100 * probability


def windows(layers: range, width: int) -> list[range]:
    """The `width` layers round each of `layers`. Windows shrink at the ends."""
    return [layers[max(centre - (width - 1) // 2, 0) : centre + width // 2 + 1] for centre in layers]


def check_window(width: int, n_layers: int) -> None:
    """A warning, since the result is right, and one width may serve models of several depths."""
    if width >= 2 * n_layers - 1 > 1:
        warnings.warn(
            f"With window={width}, every window holds all {n_layers} layers, so the result is the same at each.",
            stacklevel=3,
        )


def in_windows(edit: Edit, windows: Sequence[Sequence[int]]) -> list[Edit]:
    return [replace(edit, layers=tuple(window)) for window in windows]


def compare(
    engine: Engine, passes: Sequence[Pass], edits: Sequence[Sequence[Edit]], readout: Readout
) -> Float[Tensor, "sequence plain_and_edits"]:
    """Each pass's score with no edit, and then with each of its `edits` alone."""
    variants = []
    for sequence, its_edits in zip(passes, edits, strict=True):
        variants += [replace(sequence, edit=edit) for edit in (None, *its_edits)]
    return torch.stack(engine.run(variants, readout)).unflatten(0, (len(passes), -1))


def sweep(
    engine: Engine, passes: Sequence[Any], windows: Sequence[Sequence[int]], readout: Readout
) -> Float[Tensor, "sequence plain_and_windows"]:
    """Each pass's score with no edit, and then with its edit in each window of layers alone."""
    return compare(engine, passes, [in_windows(sequence.edit, windows) for sequence in passes], readout)

"""Steering as an intervention. Its scale is that of Li et al., "Inference-Time Intervention" (arXiv:2306.03341)."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, Skip, check_choice
from anchorlens.core.example import Example
from anchorlens.core.settings import STEERING_MODES, SteeringMode, check_integer, check_number, settle
from anchorlens.engine.passes import Pass, Push, Steering
from anchorlens.hooks.steering import as_vectors, check_fits, unit
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Apply, Intervention, Layers, listed, whole_numbers
from anchorlens.pipeline.tasks import probed_pass
from anchorlens.store.keys import digest

Vector = Float[Tensor, " d_model"]

_RANDOM = re.compile(r"random(?:_(\d{1,9}))?")
_IN_WORDS = {"probe": "the probe's direction", "mass_mean": "the difference of the class means"}


@dataclass(frozen=True, kw_only=True)
class Steer(Intervention):
    """Pushes the residual stream along a direction, as in `Steer(layers=14, strength=2)`.

    It acts on the last prompt token and on each one after it, at the site that the run probes. It adds strength × σ ×
    the unit direction, where σ is the standard deviation of the set's clean activations along that direction.

    Attributes:
        layers: Counted from 0. Each has its own direction and σ. By default the one two thirds of the way up.
        strength: In units of σ. A positive one pushes towards "right".
        direction: "probe", or "mass_mean" (right answers' mean less wrong ones'), both from the folds that the example
            is not in. "random", or "random_1" and so on for others, is a control as long as the probe's push. Or
            your own tensor of d_model numbers, whose length plays no part.
        mode: "add", or "remove" to take out all that lies along the direction. That takes no strength.
    """

    layers: Layers = None
    strength: float = 1.0
    direction: str | Vector | tuple[float, ...] = "probe"
    mode: SteeringMode = "add"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, STEERING_MODES)
        strength = check_number("strength", self.strength)
        if self.mode == "remove" and strength != 1:
            raise AnchorlensError('The mode "remove" takes out the whole direction, so it takes no strength.')
        layers = whole_numbers("layers", self.layers)
        settle(self, layers=layers, strength=strength, direction=_plain_direction(self.direction))

    @property
    def label(self) -> str:
        if not isinstance(self.direction, str):
            direction = f"your direction {digest(self.direction)[:6]}"
        else:
            direction = _IN_WORDS.get(self.direction, f"the direction {self.direction}")
        if self.mode == "remove":
            label = f"Removal of {direction}"
        else:
            label = f"Steering by {self.strength:+g}σ along {direction}"
        return label if self.layers is None else f"{label}, {listed('layer', self.layers)}"

    @property
    def needs_probe(self) -> bool:
        return isinstance(self.direction, str)

    def bind(self, examples: Any) -> Apply:
        whole: ExampleSet = examples.whole  # so that an example's push does not depend on the sample
        self._check_size(whole.model["d_model"])
        clean = {layer: whole.read("clean", layer).double() for layer in self._layers(whole)}
        by_fold = {}
        for fold in {example.fold for example in examples.examples}:
            vectors = {layer: self._vector(whole, fold, layer, clean[layer]) for layer in clean}
            if all(vector.isfinite().all() for vector in vectors.values()):
                by_fold[fold] = Steering(whole.settings.site, self.mode, vectors)

        def apply(example: Example) -> Pass:
            if example.fold not in by_fold:
                raise Skip("the other folds give no direction")
            push = Push(by_fold[example.fold], example.prompt_length - 1)
            return probed_pass(example, whole.settings.position, push)

        return apply

    def _check_size(self, d_model: int) -> None:
        if not isinstance(self.direction, str) and len(self.direction) != d_model:
            raise AnchorlensError(
                f"direction has {len(self.direction):,} numbers, and this model's residual stream has {d_model:,}."
            )

    def _layers(self, examples: ExampleSet) -> list[int]:
        layers: Any = self.layers or [examples.probed_layer("layers", None)]
        if self.needs_probe and self.direction != "mass_mean":
            return [examples.probed_layer("layers", layer) for layer in layers]
        return [check_integer("layers", layer, 0, examples.n_layers - 1) for layer in layers]

    def _vector(
        self, examples: ExampleSet, fold: int, layer: int, clean: Float[Tensor, "example d_model"]
    ) -> Vector:
        """NaN where there is no direction, as when the probe's weights are all 0."""
        if not isinstance(self.direction, str):
            direction = scaled_along = torch.tensor(self.direction, dtype=torch.float64)
        elif self.direction == "mass_mean":
            in_training = torch.tensor(examples.rows["fold"].to_numpy(int) != fold)
            correct = torch.tensor(examples.rows["correct"].to_numpy(bool))
            right = clean[in_training & correct].mean(0)
            direction = scaled_along = right - clean[in_training & ~correct].mean(0)
        else:
            assert examples.probes is not None
            direction = scaled_along = examples.probes.weight[fold, layer].double()
            if named := _RANDOM.fullmatch(self.direction):
                rng = np.random.default_rng([examples.settings.seed, layer, int(named[1] or 0)])
                direction = torch.from_numpy(rng.standard_normal(len(direction)))
        if self.mode == "remove":
            return unit(direction).float()
        spread = (clean @ unit(scaled_along)).std()
        vector = self.strength * spread * unit(direction)
        if spread.isfinite():
            check_fits(f"A strength of {self.strength:g}", vector, getattr(torch, examples.model["dtype"]))
        return vector.float()


def _plain_direction(direction: Any) -> str | tuple[float, ...]:
    """As run.json keeps it."""
    if isinstance(direction, str):
        if direction not in _IN_WORDS and not _RANDOM.fullmatch(direction):
            raise AnchorlensError(
                f'direction must be "probe", "mass_mean", "random" or a tensor, not {direction!r}.'
            )
        return direction
    vectors = as_vectors("direction", direction)
    if len(vectors) > 1:
        raise AnchorlensError(f"direction must be one vector, not a tensor of shape {list(vectors.shape)}.")
    if not vectors.any():
        raise AnchorlensError("direction is 0, so it points nowhere.")
    return tuple(vectors[0].tolist())

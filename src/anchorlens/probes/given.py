"""Probes that a run is given and does not fit: those of another study, or the user's own directions."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from safetensors.numpy import load, save

from anchorlens.core.errors import AnchorlensError
from anchorlens.core.results import Results
from anchorlens.core.settings import GIVEN_PROBES, check_integer
from anchorlens.probes.layers import Probes
from anchorlens.probes.ties import Ties
from anchorlens.stats.tables import usable


@dataclass(frozen=True, eq=False)
class SourceSet:
    """One set's probes, at the given layers alone, and the rows that they were fitted on.

    The user's directions are a set with one fold, no rows and no best layer.
    """

    probes: Probes
    best_layers: list[int]  # by fold
    rows: list[tuple[Ties, int]]  # each with its fold

    @cached_property
    def folds_by_name(self) -> dict[str, set[int]]:
        folds = defaultdict(set)
        for ties, fold in self.rows:
            for name in ties.names():
                folds[name].add(fold)
        return dict(folds)


class HeldOut(NamedTuple):
    """The folds of a source set that hold a row or its ties. A fold's probe has seen all the other folds."""

    source: str
    folds: frozenset[int]


@dataclass(frozen=True, eq=False)
class GivenProbes:
    """`study` has the `folder`, `model` and `settings` of the run that fitted them. Directions have none."""

    layers: list[int]
    sets: dict[str, SourceSet]
    study: dict[str, Any] | None = None

    @classmethod
    def of_study(cls, results: Results, names: list[str], folder: str | None) -> "GivenProbes":
        record = results.record
        study = {"folder": folder, "model": record["model"], "settings": record["settings"]}
        sets = {name: _source_set(results, name) for name in names}
        return cls(list(range(record["model"]["n_layers"])), sets, study)

    @classmethod
    def of_directions(cls, by_layer: Mapping[Any, Any]) -> "GivenProbes":
        if not by_layer:
            raise AnchorlensError("probe is an empty dict. Give {layer: Probe(direction, bias)}.")
        checked = {}
        for key, probe in by_layer.items():
            layer = check_integer("A layer of probe", key, 0)
            checked[layer] = _checked(layer, probe)
        layers = sorted(checked)
        directions, biases = zip(*(checked[layer] for layer in layers), strict=True)
        [(usual_size, _)] = Counter(map(len, directions)).most_common(1)
        for layer, direction in zip(layers, directions, strict=True):
            if len(direction) != usual_size:
                raise AnchorlensError(
                    f"The direction of layer {layer} has {len(direction)} numbers, and another has {usual_size}. "
                    "Each needs the model's d_model."
                )
        probes = Probes(torch.stack(directions)[None], torch.stack(biases)[None])
        if not probes.weight.any():
            raise AnchorlensError("Every direction of probe is 0, so all answers would get the same score.")
        return cls(layers, {"": SourceSet(probes, [], [])})

    @cached_property
    def setting(self) -> str:
        """What the run's settings hold in place of a kind of probe. Where the probes came from does not count."""
        hashed = hashlib.sha256(json.dumps(self._description()).encode())
        for array in self._arrays().values():
            hashed.update(array.tobytes())
        return GIVEN_PROBES + hashed.hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        """Their entry in run.json."""
        if self.study is None:
            return {"layers": self.layers, "study": None}
        study = self.study | {"model": self.study["model"]["name"], "datasets": list(self.sets)}
        return {"layers": self.layers, "study": study}

    def check_fits(self, n_layers: int, d_model: int) -> None:
        size = next(iter(self.sets.values())).probes.weight.shape[-1]
        if size != d_model:
            raise AnchorlensError(f"A direction of probe has {size} numbers, and this model needs {d_model}.")
        check_integer("A layer of probe", self.layers[-1], 0, n_layers - 1)

    def sources_for(self, dataset: str) -> list[str]:
        """The sets whose probes score a new one: that of the same name if there is one, and otherwise all."""
        return [dataset] if dataset in self.sets else list(self.sets)

    def held_out(self, dataset: str, ties: Ties) -> HeldOut | None:
        """None for a row that no probe has seen. A set with its very question comes before one with its subject."""
        names = ties.names()
        for name in names:
            for source in self.sources_for(dataset):
                folds_by_name = self.sets[source].folds_by_name
                if name in folds_by_name:
                    folds = frozenset(fold for tie in names for fold in folds_by_name.get(tie, ()))
                    return HeldOut(source, folds)
        return None

    def of_folds(self, source: str, n_layers: int) -> Probes:
        return self.sets[source].probes.spread(self.layers, n_layers)

    def mean(self, dataset: str, n_layers: int) -> Probes:
        """One fold: the probe for the rows that none has seen. Each source set counts the same."""
        means = [self.of_folds(source, n_layers).mean() for source in self.sources_for(dataset)]
        return Probes.joined(means).mean()

    def best_layer(self, dataset: str) -> int | None:
        """The layer that most folds of the study chose, or of several the middle one."""
        chosen = [layer for source in self.sources_for(dataset) for layer in self.sets[source].best_layers]
        if not chosen:
            return None
        modes = pd.Series(chosen).mode()
        return int(modes.iloc[len(modes) // 2])

    def to_bytes(self) -> bytes:
        text = json.dumps(self._description() | {"study": self.study})
        return save(self._arrays() | {"description": np.frombuffer(text.encode(), np.uint8)})

    @classmethod
    def from_bytes(cls, content: bytes) -> "GivenProbes":
        arrays = load(content)
        description = json.loads(arrays["description"].tobytes())
        sets = {}
        for name, entry in description["sets"].items():
            rows = [(Ties(*ties), fold) for ties, fold in entry["rows"]]
            sets[name] = SourceSet(Probes.stored(arrays, name), entry["best_layers"], rows)
        return cls(description["layers"], sets, description["study"])

    def _description(self) -> dict[str, Any]:
        sets = {
            name: {"best_layers": source.best_layers, "rows": source.rows}
            for name, source in self.sets.items()
        }
        return {"layers": self.layers, "sets": sets}

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for name, source in self.sets.items():
            arrays |= source.probes.named(name) | {f"{name}/layers": np.array(self.layers, np.int64)}
        return arrays


def _source_set(results: Results, name: str) -> SourceSet:
    fitted = usable(results.examples, name)
    # A skipped row trained nothing, but its group may have.
    rows = results.examples[results.examples["dataset"] == name]
    rows = rows[rows["group"].isin(fitted["group"])].sort_values("id")
    fold_of_group = dict(zip(fitted["group"], map(int, fitted["fold"]), strict=True))
    folds = [fold_of_group[group] for group in rows["group"]]
    scores = results.scores
    chosen = scores[(scores["dataset"] == name) & scores["chosen"]].merge(fitted[["id", "fold"]], on="id")
    best_layers = chosen.groupby("fold")["layer"].first().tolist()
    probes = Probes.stored(results.probes, name)
    return SourceSet(probes, best_layers, list(zip(Ties.of(rows), folds, strict=True)))


def _checked(layer: int, probe: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The direction and the bias in float32. scikit-learn's `coef_` and `intercept_` serve as they are."""
    if not isinstance(probe, tuple) or len(probe) != 2:
        raise AnchorlensError(
            f"probe[{layer}] must be a Probe(direction, bias), not a {type(probe).__name__}."
        )
    direction = _numbers(f"The direction of layer {layer}", probe[0])
    bias = _numbers(f"The bias of layer {layer}", probe[1])
    if direction.squeeze().ndim > 1:
        raise AnchorlensError(
            f"The direction of layer {layer} must be one vector, and has the shape {list(direction.shape)}."
        )
    if bias.numel() != 1:
        raise AnchorlensError(f"The bias of layer {layer} must be one number, not {bias.numel()}.")
    return direction.flatten(), bias.reshape(())


def _numbers(what: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        numbers = value.detach().cpu().float()
    else:
        try:
            numbers = torch.from_numpy(np.array(value, dtype=float)).float()
        except (TypeError, ValueError):
            raise AnchorlensError(f"{what} must be numbers, not a {type(value).__name__}.") from None
    if not numbers.isfinite().all():
        raise AnchorlensError(f"{what} holds NaN or an infinite value.")
    return numbers

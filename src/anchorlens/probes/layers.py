"""A data set's probes, one layer at a time, with the probes that its controls need.

Beside the probe itself, each layer gets one on shuffled labels, two under other fold splits, and one cross-fitted
inside each fold's training set. The last kind never sees its fold. So it can pick the best layer for that fold,
and label the training rows of that fold's pathway probe, which predicts whether knockout flips the verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.special import expit
from torch import Tensor

from anchorlens.core.settings import Settings
from anchorlens.probes.crossfit import MIN_PER_CLASS, Split, cross_fit, held_out
from anchorlens.probes.fitters import fitter
from anchorlens.probes.folds import NoProbe, assign_folds, check_enough
from anchorlens.probes.solver import float64_device, logits
from anchorlens.stats.intervals import auc_within
from anchorlens.stats.pathways import flipped

Read = Callable[[str, int], Float[Tensor, "example d_model"]]
_PATHWAYS = ("pathway", "pathway_seed1", "pathway_seed2")


class Probes(NamedTuple):
    """One set's probes. Row f scores the examples of fold f, and never saw them. A layer with no probe is NaN."""

    weight: Float[Tensor, "fold layer d_model"]
    bias: Float[Tensor, "fold layer"]

    @classmethod
    def stored(cls, arrays: dict[str, np.ndarray], dataset: str) -> "Probes":
        return cls(torch.tensor(arrays[f"{dataset}/weight"]), torch.tensor(arrays[f"{dataset}/bias"]))

    @classmethod
    def joined(cls, parts: Sequence["Probes"]) -> "Probes":
        """The folds of all the parts, in their order."""
        return cls(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))

    @property
    def n_layers(self) -> int:
        return self.bias.shape[1]

    @property
    def layers(self) -> list[int]:
        """Those that have a probe."""
        return self.bias[0].isfinite().nonzero().flatten().tolist()

    def mean(self) -> "Probes":
        """One fold, the mean of these."""
        return Probes(self.weight.mean(0, keepdim=True), self.bias.mean(0, keepdim=True))

    def spread(self, layers: list[int], n_layers: int) -> "Probes":
        """These probes as the `layers` of a model that has `n_layers`."""
        n_folds, _, d_model = self.weight.shape
        weight = torch.full((n_folds, n_layers, d_model), torch.nan)
        bias = torch.full((n_folds, n_layers), torch.nan)
        weight[:, layers] = self.weight
        bias[:, layers] = self.bias
        return Probes(weight, bias)

    def logit(
        self, layer: int, fold: Int[np.ndarray, " example"], activations: Float[Tensor, "example d_model"]
    ) -> Float[np.ndarray, " example"]:
        by_fold = logits(activations, self.weight[:, layer], self.bias[:, layer]).numpy()
        return by_fold[np.arange(len(fold)), fold]

    def p_right(
        self, layer: int, fold: Int[np.ndarray, " example"], activations: Float[Tensor, "example d_model"]
    ) -> Float[np.ndarray, " example"]:
        return expit(self.logit(layer, fold, activations))

    def named(self, dataset: str) -> dict[str, np.ndarray]:
        """As probes.safetensors holds them."""
        parts = self._asdict() | {"layers": np.arange(self.n_layers)}
        return {f"{dataset}/{name}": np.ascontiguousarray(np.asarray(part)) for name, part in parts.items()}


@dataclass(frozen=True)
class FittedSet:
    fold: Int[np.ndarray, " example"]
    probes: Probes
    clean: Float[np.ndarray, "example layer"]  # P(right) at the layers that have a probe, like the next field
    knockout: Float[np.ndarray, "example layer"]
    scores: pd.DataFrame


def fit_set(
    examples: pd.DataFrame,
    read: Read,
    settings: Settings,
    n_layers: int,
    device: str | torch.device = "cpu",
    on_layer: Callable[[], object] = lambda: None,
) -> FittedSet:
    """Fit the probes of one set's usable `examples`, or raise `NoProbe`.

    `read(condition, layer)` gives the "clean" or "knockout" activations, in the order of `examples`.
    """
    splits = _splits(examples, settings)
    layers = []
    for layer in range(n_layers):
        clean = read("clean", layer).to(float64_device(device))
        knockout = read("knockout", layer).to(float64_device(device))
        layers.append(_fit_layer(splits, clean, knockout, settings, device))
        on_layer()
    # Each of these has its examples or folds first, and its layers second.
    stacked = {name: np.stack([arrays[name] for arrays in layers], axis=1) for name in layers[0]}
    fold = splits["pathway"].fold
    best_layer_of_fold = stacked["inner_auc"].argmax(axis=1)
    columns = {
        "p_clean": stacked["clean"],
        "chosen": best_layer_of_fold[fold, None] == np.arange(n_layers),
        "p_shuffled": stacked["shuffled"],
        "shuffled_label": splits["shuffled"].labels.repeat(n_layers),
        **{name: np.where(stacked[name], "Q", "A") for name in _PATHWAYS},
        "p_pathway": stacked["p_pathway"],
    }
    scores = score_table(examples, range(n_layers), columns)
    weights = torch.from_numpy(stacked["weights"]).float()
    probes = Probes(weights[..., :-1], weights[..., -1])
    return FittedSet(fold, probes, stacked["clean"], stacked["knockout"], scores)


def score_table(
    examples: pd.DataFrame, layers: Sequence[int], columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """One row per example and layer."""
    keys = (
        examples[["dataset", "id"]].iloc[np.arange(len(examples)).repeat(len(layers))].reset_index(drop=True)
    )
    keys["layer"] = np.tile(layers, len(examples))
    return keys.assign(**{name: values.ravel() for name, values in columns.items()})


def plan_folds(examples: pd.DataFrame, settings: Settings) -> Int[np.ndarray, " example"]:
    """The folds that `fit_set` will use, or raise `NoProbe`."""
    return _splits(examples, settings)["pathway"].fold


def _splits(examples: pd.DataFrame, settings: Settings) -> dict[str, Split]:
    groups = examples["group"].to_numpy(dtype=object)
    correct = examples["correct"].to_numpy(dtype=bool)
    check_enough(groups, correct, n_folds=settings.folds)
    splits = {}
    for index, name in enumerate(_PATHWAYS):
        fold = assign_folds(groups, correct, n_folds=settings.folds, seed=[settings.probe_seed, index])
        splits[name] = Split(np.ones_like(correct), fold, correct)
    main = splits["pathway"]
    splits["shuffled"] = replace(main, labels=_shuffled(examples["id"], main, settings.probe_seed))
    rarest = min(split.rarer_class.min() for split in (*splits.values(), *main.nested()))
    if rarest == 0 or len(set(main.fold)) < settings.folds:
        raise NoProbe(
            f"The {correct.sum()} right and {(~correct).sum()} wrong answers cannot be spread "
            f"over {settings.folds} folds with each subject kept in one: add questions about other subjects."
        )
    return splits


def _fit_layer(
    splits: dict[str, Split], clean: Tensor, knockout: Tensor, settings: Settings, device: str | torch.device
) -> dict[str, np.ndarray]:
    fit = fitter(settings, clean, device)
    main = splits["pathway"]
    inner_splits = {f"inside {fold}": split for fold, split in enumerate(main.nested())}
    all_splits = splits | inner_splits
    probes = cross_fit(fit, list(all_splits.values()), penalty=settings.penalty)
    before = dict(zip(all_splits, expit(held_out(probes, clean)), strict=True))
    after = dict(zip(all_splits, expit(held_out(probes, knockout)), strict=True))
    flips = {name: flipped(before[name], after[name]) for name in all_splits}
    inner_auc = [
        auc_within(main.labels[split.train], before[name][split.train], None)
        for name, split in inner_splits.items()
    ]

    train = np.stack([split.train for split in inner_splits.values()])
    inner_flips = np.stack([flips[name] for name in inner_splits])
    rarest = min((train & side).sum(axis=1).min() for side in (inner_flips, ~inner_flips))
    p_pathway = np.full(len(clean), np.nan)
    if rarest >= MIN_PER_CLASS:
        weight, bias = fit(train, inner_flips, penalty=settings.penalty)
        pathway_logits = logits(clean, weight, bias).numpy()
        p_pathway = expit(pathway_logits[np.arange(len(clean)), main.fold])
    return {
        "weights": probes[0].weights[:-1],  # the main probe's, for each fold
        "clean": before["pathway"],
        "knockout": after["pathway"],
        "shuffled": before["shuffled"],
        **{name: flips[name] for name in _PATHWAYS},
        "p_pathway": p_pathway,
        "inner_auc": np.array(inner_auc),
    }


def _shuffled(ids: pd.Series, split: Split, seed: int) -> np.ndarray:
    """Within folds, so that the folds stay stratified; in id order, so that row order does not matter."""
    rng = np.random.default_rng([seed, 3])
    shuffled = split.labels.copy()
    by_id = np.argsort(ids.to_numpy(dtype=object), kind="stable")
    for fold in np.unique(split.fold):
        members = by_id[split.fold[by_id] == fold]
        shuffled[members] = rng.permutation(split.labels[members])
    return shuffled

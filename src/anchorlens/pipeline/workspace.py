"""A run's results, probes, cache and model: what a Study and its experiments work on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import probes
from anchorlens.analysis.summary import analyse
from anchorlens.errors import AnchorlensError, FolderError, ModelError, check_choice
from anchorlens.models.engine import Engine
from anchorlens.models.identity import difference
from anchorlens.models.loading import adapt, choose_device
from anchorlens.pipeline.activations import Activations
from anchorlens.pipeline.examples import usable
from anchorlens.pipeline.outputs import write_pictures
from anchorlens.progress import Progress
from anchorlens.results import Results
from anchorlens.seeding import generator
from anchorlens.settings import Settings, check_integer
from anchorlens.store.cache import Cache
from anchorlens.store.folder import Probes, RunFolder


def default_layer(n_layers: int) -> int:
    """Two thirds of the way up: fixed in advance, so that no label chooses it."""
    return min(2 * n_layers // 3, n_layers - 1)


def summarised(**tables: Any) -> Results:
    """Results whose curves, controls, findings and overview are computed from the per-example tables."""
    extras = tables.get("extras", {})
    found = analyse(
        tables["examples"],
        tables["effects"],
        tables["scores"],
        saliency=extras.get("saliency"),
        idk=extras.get("idk"),
    )
    summaries = {name: getattr(found, name) for name in ("curves", "controls", "findings", "overview")}
    return Results(**tables | summaries)


class Workspace:
    """`model` is the user's model or an engine. If it is None, the recorded one is loaded when first needed."""

    def __init__(
        self,
        results: Results,
        weights: Probes,
        folder: RunFolder | None,
        cache: Cache,
        progress: Progress,
        model: Any = None,
        **options: Any,
    ) -> None:
        self.results, self.weights, self.folder, self.cache, self.progress = (
            results,
            weights,
            folder,
            cache,
            progress,
        )
        self.settings = Settings(**results.record["settings"])
        self.n_layers: int = results.record["model"]["n_layers"]
        self.activations = Activations(cache, self.settings, self.engine)
        self._model, self._options = model, options

    def engine(self) -> Engine:
        """The run's model, checked on every call: its owner may have changed it or added hooks since."""
        recorded = self.results.record["model"]
        if not isinstance(self._model, Engine):
            options = dict(self._options)
            batch_tokens = options.pop("batch_tokens", None)
            if self._model is None:
                self.progress.say(f"Loading {recorded['source']}")
                options = {"dtype": recorded["dtype"], "revision": recorded["revision"]} | options
            adapter = adapt(recorded["source"] if self._model is None else self._model, **options)
            self._model = Engine(adapter, mode=self.settings.mode, batch_tokens=batch_tokens)
        self._model.reset()
        if reason := difference(recorded, self._model.identify()):
            raise ModelError(
                f"This is not the model that the run used: {reason}. "
                f"Pass that {recorded['model_class']} as load(folder, model=...)."
            )
        return self._model

    @property
    def device(self) -> torch.device:
        """Where the model is, or would be loaded."""
        if isinstance(self._model, Engine):
            return self._model.adapter.device
        if isinstance(self._model, torch.nn.Module):
            return adapt(self._model).device
        return choose_device(self._options.get("device"), self._options.get("device_map"))

    def datasets(self, chosen: str | Sequence[str] | None = None, *, probed: bool = True) -> list[str]:
        """The chosen sets' names. By default all of them, or with `probed` all that have a probe."""
        records = self.results.record["datasets"]
        names = [chosen] if isinstance(chosen, str) else list(records if chosen is None else chosen)
        for name in names:
            check_choice("dataset", name, records)
        lacking = [name for name in names if probed and records[name]["no_probe"]]
        if lacking and (chosen is not None or lacking == names):
            raise AnchorlensError(f"{lacking[0]} has no probe: {records[lacking[0]]['no_probe']}")
        return [name for name in names if name not in lacking]

    def examples(self, dataset: str, limit: int | None = None) -> pd.DataFrame:
        """A set's usable rows, or a seeded sample of them."""
        rows = usable(self._all_rows(dataset))
        if limit is None:
            return rows
        keys = [generator(self.settings.seed, "sample", id).random() for id in rows["id"]]
        return rows.iloc[np.sort(np.argsort(keys)[: check_integer("limit", limit, 1)])].reset_index(drop=True)

    def layer_reader(self, dataset: str, condition: str) -> Callable[[int], Float[Tensor, "n d_model"]]:
        """Reads one layer of "clean", "knockout" or "random" activations, in the order of `examples(dataset)`."""
        return self.activations.by_layer(self._all_rows(dataset), condition)

    def probe(self, dataset: str) -> tuple[Float[Tensor, "fold layer d_model"], Float[Tensor, "fold layer"]]:
        return torch.tensor(self.weights[f"{dataset}/weight"]), torch.tensor(self.weights[f"{dataset}/bias"])

    def apply_probe(
        self, dataset: str, rows: pd.DataFrame, activations: Float[Tensor, "n layer d_model"]
    ) -> Float[np.ndarray, "n layer"]:
        return probes.apply(*self.probe(dataset), rows["fold"].to_numpy(int), activations)

    def knockout(self, dataset: str, ids: Sequence[str], column: str) -> np.ndarray:
        """A column of the knockout's effects, as [example, layer]."""
        effects = self.results.effects
        chosen = effects[(effects["dataset"] == dataset) & (effects["condition"] == "knockout")]
        return chosen.pivot(index="id", columns="layer", values=column).loc[list(ids)].to_numpy()

    def layer(self, name: str, value: int | None) -> int:
        return (
            default_layer(self.n_layers)
            if value is None
            else check_integer(name, value, 0, self.n_layers - 1)
        )

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Hold the folder, and start from what is in it now, so that nobody's additions are lost."""
        if self.folder is None:
            yield
            return
        with self.folder.locked():
            results, weights = self.folder.read()
            if any(results.record[key] != self.results.record[key] for key in ("settings", "model")):
                raise FolderError(f"{self.folder.path} now holds another run.")
            self.results, self.weights = results, weights
            yield

    def commit(
        self, *, effects: pd.DataFrame | None = None, draw: bool = True, **extras: pd.DataFrame
    ) -> None:
        """Take new tables, inside `editing`, and bring the summaries, the folder and the report up to date."""
        results = replace(self.results, extras=self.results.extras | extras)
        if effects is not None:
            results = replace(results, effects=effects)
        if effects is not None or extras.keys() & {"saliency", "idk"}:
            results = summarised(**vars(results))
        self.results = results
        if self.folder is not None:
            self.folder.write(results, self.weights)
            if draw:
                write_pictures(self.folder, results)

    def _all_rows(self, dataset: str) -> pd.DataFrame:
        return self.results.examples[self.results.examples["dataset"] == dataset]


def merged(old: pd.DataFrame | None, new: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """`new`, after the rows of `old` that have other values of `keys`."""
    if old is None or old.empty:
        return new
    found = old[keys].merge(new[keys].drop_duplicates(), how="left", indicator=True)["_merge"]
    return pd.concat([old[(found == "left_only").to_numpy()], new], ignore_index=True)

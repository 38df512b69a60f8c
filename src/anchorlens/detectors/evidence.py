"""What a detector may look at."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.errors import AnchorlensError
from anchorlens.models.engine import Engine
from anchorlens.pipeline.workspace import Workspace
from anchorlens.progress import Progress
from anchorlens.settings import Settings
from anchorlens.store.cache import Cache


@dataclass(frozen=True)
class Evidence:
    """Usable rows of the examples table, their activations, and the model for detectors that run it again.

    `read(condition, layer)` gives the "clean" or "knockout" activations, in the order of `rows`.
    """

    name: str
    rows: pd.DataFrame
    read: Callable[[str, int], Float[Tensor, "row d_model"]]
    n_layers: int
    settings: Settings
    engine: Callable[[], Engine]
    cache: Cache
    progress: Progress
    device: str | torch.device = "cpu"  # where probes are fitted


def chosen_sets(workspace: Workspace, datasets: str | Sequence[str] | None) -> list[str]:
    """The named sets, once each. By default all that have a probe."""
    if names := workspace.datasets(datasets):
        return list(dict.fromkeys(names))
    raise AnchorlensError("datasets must name at least one set, or be None for all of them.")


def from_run(workspace: Workspace, datasets: Sequence[str]) -> Evidence:
    """The usable rows of some of a run's sets, one set after another."""
    reader = cache(workspace.layer_reader)
    return Evidence(
        name=", ".join(datasets),
        rows=pd.concat([workspace.examples(name) for name in datasets], ignore_index=True),
        read=lambda condition, layer: torch.cat([reader(name, condition)(layer) for name in datasets]),
        n_layers=workspace.n_layers,
        settings=workspace.settings,
        engine=cache(workspace.engine),
        cache=workspace.cache,
        progress=workspace.progress,
        device=workspace.device,
    )

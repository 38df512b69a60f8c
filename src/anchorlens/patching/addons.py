"""Running an experiment over a study's data sets, and adding its rows to the run."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from anchorlens.analysis.curves import SWEEP_KEYS, patch_curves
from anchorlens.patching.activations import Patcher, Plan
from anchorlens.pipeline.workspace import Workspace, merged

Datasets = str | Sequence[str] | None
PerSet = Callable[[Workspace, str, int | None], pd.DataFrame]


def add_effects(
    workspace: Workspace, experiment: PerSet, datasets: Datasets, limit: int | None
) -> pd.DataFrame:
    with workspace.editing():
        table = _over_sets(workspace, experiment, datasets, limit)
        workspace.commit(effects=merged(workspace.results.effects, table, ["dataset", "condition"]))
    return table


def add_table(
    workspace: Workspace,
    name: str,
    keys: list[str],
    experiment: PerSet,
    datasets: Datasets,
    limit: int | None,
) -> pd.DataFrame:
    with workspace.editing():
        table = _over_sets(workspace, experiment, datasets, limit)
        changed: dict[str, Any] = {name: merged(workspace.results.extras.get(name), table, keys)}
        workspace.commit(**changed)
    return table


def add_patches(
    workspace: Workspace, plans: Sequence[Plan], datasets: Datasets, limit: int | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The new rows and their curves. Each sweep is saved as it ends."""
    for plan in plans:
        plan.check(workspace.settings.position)
    tables = []
    with workspace.editing():
        for plan in plans:
            for dataset in workspace.datasets(datasets, probed=plan.readout == "probe"):
                table = Patcher(workspace, dataset, plan).run(limit)
                for reason, count in table["skipped"].value_counts().items():
                    workspace.progress.say(
                        f"{dataset}: skipped {count} of {table['id'].nunique()} examples: {reason}."
                    )
                patches = merged(workspace.results.extras.get("patches"), table, SWEEP_KEYS)
                tables.append(table)
                workspace.commit(patches=patches, patch_curves=patch_curves(patches), draw=False)
        workspace.commit()
    table = pd.concat(tables, ignore_index=True)
    return table, patch_curves(table)


def _over_sets(
    workspace: Workspace, experiment: PerSet, datasets: Datasets, limit: int | None
) -> pd.DataFrame:
    return pd.concat(
        [experiment(workspace, name, limit) for name in workspace.datasets(datasets)], ignore_index=True
    )

"""What the experiments that edit the input share: read the probes on other tokens, and record the effect."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from anchorlens.analysis.pathways import effects_table
from anchorlens.models.rows import Reading
from anchorlens.pipeline.activations import split_into_shards
from anchorlens.pipeline.workspace import Workspace


def measure(
    workspace: Workspace, dataset: str, rows: pd.DataFrame, readings: Sequence[Reading], condition: str
) -> pd.DataFrame:
    """The rows of the effects table for one condition, with one reading an example."""
    ids = rows["id"].tolist()
    after = np.empty((len(rows), workspace.n_layers))
    with workspace.progress.bar(f"{dataset}: {condition}", len(rows)) as bar:
        for shard in split_into_shards(rows["question"].tolist(), ids):
            activations = workspace.activations.read([readings[index] for index in shard])
            after[shard] = workspace.apply_probe(dataset, rows.iloc[shard], activations)
            bar.update(len(shard))
    clean, knocked = (workspace.knockout(dataset, ids, column) for column in ("p_clean", "p_after"))
    return effects_table(dataset, ids, condition, clean, after, knocked)

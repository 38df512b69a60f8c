"""What screening the heads costs beside knocking each out alone, and how well the two agree. For docs/circuits.md."""

import time
from collections import Counter
from itertools import product
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

import anchorlens as al
from anchorlens.pipeline.example_set import ExampleSet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETS = ["Countries", "Places"]
LAYER = 12
LIMIT = 64
BATCH = 8


def timed_search(model, name: str, exact: bool) -> tuple[al.Study, al.Circuit, Counter]:
    """Seconds per example, by step. The study is new, so no step comes from the cache."""
    study = al.run(model, name, sources=False)
    seconds = Counter()
    compute = ExampleSet.compute

    def timed(self, task, *rest, **options):
        start = time.perf_counter()
        result = compute(self, task, *rest, **options)
        seconds[task.kind] += (time.perf_counter() - start) / LIMIT
        return result

    with patch.object(ExampleSet, "compute", timed):
        return study, study.heads(read_layer=LAYER, limit=LIMIT, exact=exact), seconds


@torch.no_grad()
def by_hooks(model, examples: pd.DataFrame) -> float:
    """Seconds per example for a user's loop: one batch, a pass for each head, and no layer past the probe's."""
    rows = [
        torch.tensor(example.token_ids[: example.probe_position + 1]) for example in examples.itertuples()
    ]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    keys = list(examples["blocked_positions"])
    start = time.perf_counter()
    for layer, head in tqdm(list(product(range(LAYER + 1), range(model.cfg.n_heads))), leave=False):
        edits = al.hooks.knockout(keys, layers=layer, heads=head)
        model.run_with_hooks(tokens, fwd_hooks=edits, stop_at_layer=LAYER + 1)
    return (time.perf_counter() - start) / len(rows)


def main() -> None:
    model = al.load_model(MODEL, dtype="float32")
    for name in SETS:
        _, _, usual = timed_search(model, name, exact=False)
        study, circuit, exact = timed_search(model, name, exact=True)
        for verdict, rows in circuit.table.groupby("verdict"):
            print(
                f"{name}, {verdict}: n = {rows['n'].iloc[0]}, sum {rows['effect'].sum():.3f} of "
                f"{rows['full'].iloc[0]:.3f}, r = {np.corrcoef(rows['effect'], rows['exact'])[0, 1]:.3f}"
            )
        loop = by_hooks(model, study.examples.dropna(subset="fold").sample(BATCH, random_state=0))
        print(
            f"{name}, seconds per example: screening {usual['screening_heads']:.3f}, "
            f"heads() {usual.total():.3f}, exact=True {exact['checking_heads']:.3f}, a loop of hooks {loop:.3f}"
        )


if __name__ == "__main__":
    main()

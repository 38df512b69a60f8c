"""The passes behind the sources: each example's answer after a donor's question, and the donor's answer after its own.

analysis/sources.py turns the probe's logits on them into shares.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from anchorlens import probes
from anchorlens.analysis.sources import DERIVED, LOGITS, SCORES
from anchorlens.core.errors import Skip
from anchorlens.core.example import Example
from anchorlens.core.results import Results
from anchorlens.engine.passes import Pass
from anchorlens.pipeline.donors import source_donors
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.runner import Runner, Shards
from anchorlens.pipeline.sets import with_groups

_STEP = "sources"


class Crossing(NamedTuple):
    """By row of the set. Pass 2·row has the row's own answer, and pass 2·row + 1 its own question."""

    donors: dict[int, str]
    skipped: dict[int, str]
    passes: dict[int, Pass]
    shards: Shards


def crossed(asks: Example, answers: Example) -> Pass:
    """One example's whole prompt, with any context, and the other's response up to its probed token."""
    return Pass(asks.token_ids[: asks.prompt_length] + answers.probed_tokens()[answers.prompt_length :])


def cross(examples: ExampleSet) -> Crossing:
    """Donors come from the whole set, so that an example's result does not depend on the sample."""
    whole, found, by_prompt = examples.whole, Crossing({}, {}, {}, []), defaultdict(list)
    draw = source_donors(whole.examples, examples.settings.seed)
    n_ctx = examples.model.get("n_ctx") or examples.runner.engine.adapter.n_ctx
    for row, own in enumerate(examples.examples):
        try:
            donor = draw(own)
            pair = {2 * row: crossed(donor, own), 2 * row + 1: crossed(own, donor)}
            if max(len(one.tokens) for one in pair.values()) > n_ctx:
                raise Skip("with the donor's tokens it would not fit the model's context")
        except Skip as reason:
            found.skipped[row] = str(reason)
            continue
        found.donors[row] = donor.id
        found.passes.update(pair)
        by_prompt[donor.id].append(2 * row)
        by_prompt[own.id].append(2 * row + 1)
    # Passes go with the shard of their prompt, which is then computed once. The last shard's may still be there.
    for shard in reversed(whole.shards):
        numbers = [by_prompt[whole.examples[row].id] for row in shard]
        found.shards.append(
            [at for own in numbers for at in sorted(own, key=lambda at: found.passes[at].tokens)]
        )
    return found


def fill_cache(runner: Runner, name: str, examples: pd.DataFrame, share: slice = slice(None)) -> None:
    """Run a `share` of the shards for a set that is answered, and has no probes yet."""
    used = ExampleSet.of(name, with_groups(examples), runner)
    try:
        used = replace(used, rows=used.rows.assign(fold=probes.plan_folds(used.rows, runner.settings)))
    except probes.NoProbe:
        return
    with runner.progress.timed(_STEP):
        crossing = cross(used)
        used.store_passes(_STEP, crossing.passes, crossing.shards[share], delay=1)


def measure(examples: ExampleSet) -> pd.DataFrame:
    """One row per example and layer, with the probe's four logits. A skipped example has none."""
    whole, crossing, n_layers = examples.whole, cross(examples), examples.n_layers
    assert examples.probes is not None
    stored = examples.store_passes(_STEP, crossing.passes, crossing.shards, delay=1)
    examples.say_skipped(_STEP, Counter(crossing.skipped.values()))
    kept, ids = sorted(crossing.donors), examples.rows["id"]
    fold, in_whole = (
        examples.rows["fold"].to_numpy(int)[kept],
        pd.Index(whole.rows["id"]).get_indexer(ids[kept]),
    )
    logits = np.full((len(LOGITS), len(ids), n_layers), np.nan)
    for layer in range(n_layers if kept else 0):
        mixed = stored.layer(layer)
        own = [whole.read(condition, layer)[in_whole] for condition in ("clean", "knockout")]
        for index, activations in enumerate([*own, mixed[0::2], mixed[1::2]]):
            logits[index, kept, layer] = examples.probes.logit(layer, fold, activations)
    about = examples.rows[["dataset", "id"]].assign(
        donor=pd.Series(crossing.donors, dtype="string"), skipped=pd.Series(crossing.skipped, dtype="string")
    )
    by_layer = about.loc[about.index.repeat(n_layers)].reset_index(drop=True)
    columns = {name: values.ravel() for name, values in zip(LOGITS, logits, strict=True)}
    return by_layer.assign(layer=np.tile(np.arange(n_layers), len(ids)), **columns)


def stored_rows(results: Results, examples: ExampleSet) -> pd.DataFrame | None:
    """The rows that `measure` would give, if the results hold them all."""
    if (scores := results.extras.get(SCORES)) is None:
        return None
    rows = scores[(scores["dataset"] == examples.name) & scores["id"].isin(examples.rows["id"])]
    return rows if len(rows) == len(examples.rows) * examples.n_layers else None


def complete(results: Results, sets: Sequence[ExampleSet]) -> Results:
    """The results with the rows of every set that lacks some."""
    for examples in sets:
        if stored_rows(results, examples) is None:
            with examples.runner.progress.timed(_STEP):
                results = results.with_rows(SCORES, measure(examples), ["dataset"])
            results = replace(results, extras={k: v for k, v in results.extras.items() if k not in DERIVED})
    return results

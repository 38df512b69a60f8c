"""A user's own intervention as a condition of the run: its rows, its record and its activations."""

import json
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.results import Record, Results
from anchorlens.core.settings import Settings
from anchorlens.experiments.function import Function
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import OWN_CONDITIONS, Intervention, Knockout, Patch, Swap, built_in
from anchorlens.store.cache import Cache

_ROUNDING = 1e-3  # in points
_KINDS = {kind.__name__: kind for kind in (Knockout, Patch, Swap, Function)}


def as_intervention(given: Any) -> Intervention:
    if isinstance(given, type) or not (isinstance(given, Intervention) or callable(given)):
        raise AnchorlensError(
            "An intervention is Knockout(...), Patch(...), Swap(...) or a function from a batch to a hook list, "
            f"not {given!r}."
        )
    return given if isinstance(given, Intervention) else Function(given)


def check_name(name: Any, settings: Settings) -> str:
    taken = built_in(settings)
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in taken:
        raise AnchorlensError(
            f"name can be any line of text but {', '.join(map(repr, taken))}, and not {name!r}."
        )
    return name


def run(
    results: Results, sets: list[ExampleSet], name: str, intervention: Intervention, limit: int | None
) -> tuple[Results, pd.DataFrame]:
    """The results with the condition's rows, and those rows. A name never stands for two interventions."""
    entry, tables, counts = json.loads(json.dumps(intervention.describe())), [], {}
    say = sets[0].runner.progress.say
    for examples in sets:
        table, skipped = examples.effects(name, intervention)
        examples.say_skipped(name, skipped)
        counts[examples.name] = {"limit": limit, "examples": len(examples.rows), "skipped": dict(skipped)}
        tables.append(table)
    table = pd.concat(tables, ignore_index=True)
    if table.empty:
        raise AnchorlensError(f"{intervention.label} applies to no example: {skipped.most_common(1)[0][0]}.")
    if table["delta_p"].abs().max() < _ROUNDING:
        say(
            f"Note: {name} moves no probe. If it should, see whether this model ignores the edit: check_model."
        )
    recorded = results.interventions
    old = recorded.get(name, entry | {"datasets": {}})
    kept = {dataset: own for dataset, own in old["datasets"].items() if dataset not in counts}
    if kept and any(old[key] != entry[key] for key in entry):
        say(f"{name} was another intervention, so its rows for {', '.join(kept)} are dropped.")
        kept = {}
    effects = results.effects
    others = effects[(effects["condition"] != name) | effects["dataset"].isin(list(kept))]
    record = results.record.copy()
    record["interventions"] = recorded | {name: entry | {"datasets": kept | counts}}
    return replace(results, record=record, effects=pd.concat([others, table], ignore_index=True)), table


def forget_functions(record: Record, cache: Cache) -> None:
    """Delete the activations of users' functions that failed or were replaced, which nothing can find again."""
    entries = record.get("interventions", {}).values()
    live = tuple(entry["fields"]["token"] for entry in entries if entry["kind"] == "Function")
    cache.discard(lambda shard: shard.startswith("function-") and not shard.startswith(live))


def activations(
    results: Results, whole: ExampleSet, condition: str, layer: int
) -> Float[Tensor, "example d_model"]:
    added = {name: own for name, own in results.interventions.items() if whole.name in own["datasets"]}
    known = built_in(whole.settings) if whole.probes else OWN_CONDITIONS
    check_choice("condition", condition, [*known, *added])
    entry, found = added.get(condition), torch.full((len(whole.rows), whole.model["d_model"]), torch.nan)
    examples = whole.sample(entry["datasets"][whole.name]["limit"]) if entry else whole
    stored = examples.store(condition, _KINDS[entry["kind"]](**entry["fields"]) if entry else None, delay=1)
    places = pd.Index(whole.rows["id"]).get_indexer(examples.rows["id"])
    if stored.rows:
        found[places[sorted(stored.rows)]] = stored.layer(layer).float()
    found[places[list(stored.skipped)]] = torch.nan
    return found

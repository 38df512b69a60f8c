"""A user's own intervention as a condition of the run: its rows, its record, its chart and its activations."""

import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.results import Record, Results, Tables
from anchorlens.core.settings import RESTATED, Settings
from anchorlens.patching.user_function import TOKEN_PREFIX, Function, in_call
from anchorlens.pipeline.analysis import Conditions, Draft, Exhibit, applies_to_none
from anchorlens.pipeline.conditions import OWN_CONDITIONS, built_in
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.interventions import Intervention, Knockout, Patch, Swap
from anchorlens.pipeline.steering import Steer
from anchorlens.stats.curves import select
from anchorlens.store.cache import Cache
from anchorlens.visual.building import PATHWAYS, UNGROUPED, line_panel, sets_in, split_legend
from anchorlens.visual.chart import Axis, Chart
from anchorlens.visual.words import DELTA_P, FLIP_RATE, KNOCKOUT_NAMES

_ROUNDING = 1e-3  # in points
_VALUES: tuple[Any, ...] = (Knockout, Patch, Swap, Steer)
_KINDS = {kind.__name__: kind for kind in (*_VALUES, Function)}


@dataclass(frozen=True, kw_only=True)
class Intervene(Conditions):
    """`condition` is its name in the tables, which never stands for two interventions. `label` says what it does."""

    name = "intervene"
    order = 40

    intervention: Intervention
    condition: str
    label: str

    @classmethod
    def of(cls, given: Any, name: Any, settings: Settings) -> "Intervene":
        """From the user's arguments."""
        intervention = as_intervention(given)
        label = given.label if isinstance(given, Intervention) else intervention.label
        condition = check_name(label if name is None else name, taken=built_in(settings))
        return cls(intervention=intervention, condition=condition, label=label)

    def in_call(self, token: str) -> "Intervene":
        return replace(self, intervention=in_call(self.intervention, token))

    def work_ahead(self, results: Results, examples: ExampleSet) -> None:
        examples.activations(self.condition, self.intervention)

    def add_to(self, draft: Draft, sets: Sequence[ExampleSet]) -> Tables:
        """All the sets are added at once, so that a failure leaves no trace."""
        by_set = [examples.effects(self.condition, self.intervention) for examples in sets]
        tables = []
        counts = {}
        all_reasons = Counter[str]()
        for examples, (table, skipped) in zip(sets, by_set, strict=True):
            if isinstance(self.intervention, Function):
                self.intervention.check_same_on_all_ranks(examples, self.condition)
                _say_unmoved(examples, self.condition, table)
            elif isinstance(self.intervention, Knockout | Patch | Swap):
                examples.say_lacking(self.intervention.span)
            examples.say_skipped(self.condition, skipped)
            reasons = Counter(skipped.values())
            all_reasons += reasons
            counts[examples.name] = {
                "limit": examples.limit,
                "examples": len(examples.rows),
                "skipped": dict(reasons),
            }
            tables.append(table)
        effects = pd.concat(tables, ignore_index=True)
        if effects.empty:
            raise applies_to_none(self.label, all_reasons)
        if effects["delta_p"].abs().max() < _ROUNDING:
            draft.runner.progress.say(f"Note: {self.condition} moves no probe. {_why_unmoved(sets[0])}")
        draft.update(self._with_condition(draft, effects, counts))
        return {"effects": effects}

    def _with_condition(self, draft: Draft, effects: pd.DataFrame, counts: dict[str, Any]) -> Results:
        results = draft.results
        entry = json.loads(json.dumps(self.intervention.describe() | {"label": self.label}))
        earlier = results.interventions.get(self.condition, entry | {"datasets": {}})
        other_sets = {name: count for name, count in earlier["datasets"].items() if name not in counts}
        if other_sets and any(earlier[key] != entry[key] for key in entry):
            draft.runner.progress.say(
                f"{self.condition} was another intervention, so its rows for {', '.join(other_sets)} are dropped."
            )
            other_sets = {}
        is_kept = (results.effects["condition"] != self.condition) | results.effects["dataset"].isin(
            list(other_sets)
        )
        record = results.record.copy()
        record["interventions"] = results.interventions | {
            self.condition: entry | {"datasets": other_sets | counts}
        }
        effects = pd.concat([results.effects[is_kept], effects], ignore_index=True)
        return replace(results, record=record, effects=effects).without_summaries()

    def tidy(self, saved: Record, cache: Cache) -> None:
        """Delete the activations of users' functions that failed or were replaced, which nothing can find again."""
        entries = saved.get("interventions", {}).values()
        live = tuple(entry["fields"]["token"] for entry in entries if entry["kind"] == "Function")
        cache.discard(lambda shard: shard.startswith(TOKEN_PREFIX) and not shard.startswith(live))

    def narrowed(self, results: Results, tables: Tables) -> Results:
        record = results.record.copy()
        record["interventions"] = {self.condition: results.interventions[self.condition]}
        return replace(super().narrowed(results, tables), record=record)

    @classmethod
    def has_run(cls, results: Results) -> bool:
        return bool(results.interventions)

    @classmethod
    def chart(cls, results: Results) -> Chart:
        [(condition, entry)] = results.interventions.items()
        return intervention_chart(results.curves, condition, entry["label"])

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        pathways = f"The pathways are those of {KNOCKOUT_NAMES[results.block].lower()}"
        for condition, entry in results.interventions.items():
            sentences = [entry["label"], pathways]
            for dataset, count in entry["datasets"].items():
                skips = [f"{n:,} skipped ({reason})" for reason, n in count["skipped"].items()]
                sentences.append(", ".join([f"{dataset}: {count['examples']:,} examples", *skips]))
            chart = intervention_chart(results.curves, condition, entry["label"])
            yield Exhibit(condition, ". ".join(sentences) + ".", chart)


def activations(
    results: Results, whole: ExampleSet, condition: str, layer: int
) -> Float[Tensor, "example d_model"]:
    """One layer under any condition of the run, with NaN for the examples that it left out."""
    added = {name: entry for name, entry in results.interventions.items() if whole.name in entry["datasets"]}
    known = built_in(whole.settings) if whole.probes else OWN_CONDITIONS
    check_choice("condition", condition, [*known, *added])
    if condition == RESTATED:  # only the examples that restate the subject have a pass of their own
        restated = whole.activations(condition, delay=1).layer(layer)
        return restated.where(~restated.isnan(), whole.activations("knockout", delay=1).layer(layer))
    if condition not in added:
        return whole.activations(condition, delay=1).layer(layer)
    entry = added[condition]
    if entry["kind"] not in _KINDS:
        raise AnchorlensError(
            f"{condition} came from your class {entry['kind']}, which cannot be rebuilt. Run intervene again."
        )
    sample = whole.sample(entry["datasets"][whole.name]["limit"])
    intervention = _KINDS[entry["kind"]](**entry["fields"])
    rows = pd.Index(whole.rows["id"]).get_indexer(sample.rows["id"])
    padded = torch.full((len(whole.rows), whole.model["d_model"]), torch.nan)
    padded[rows] = sample.activations(condition, intervention, delay=1).layer(layer)
    return padded


def _why_unmoved(examples: ExampleSet) -> str:
    last_probed = examples.layers[-1]
    if last_probed < examples.n_layers - 1:
        return f"The last of the given probes is at layer {last_probed}, and no later edit can reach it."
    return "If it should, see whether this model ignores the edit: check_model."


def _say_unmoved(examples: ExampleSet, condition: str, effects: pd.DataFrame) -> None:
    """A user's function may leave an example alone on purpose, so the example stays in, and is counted."""
    is_unmoved = effects["delta_p"].abs().groupby(effects["id"]).max() < _ROUNDING
    if is_unmoved.any() and not is_unmoved.all():
        examples.say(
            f"{condition} moves no probe in {is_unmoved.sum():,} of {len(is_unmoved):,} examples, "
            "which count as ΔP = 0."
        )


def check_name(name: Any, taken: Collection[str] = ()) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable() or name in taken:
        but = f" but {', '.join(map(repr, taken))}" if taken else ""
        raise AnchorlensError(f"name can be any line of text{but}, and not {name!r}.")
    return name


def as_intervention(given: Any) -> Intervention:
    """A subclass becomes the plain value that it stands for, since only that can be read back from run.json."""
    for kind in _VALUES:
        if not isinstance(given, kind):
            continue
        for method in ("bind", "swapped"):
            if getattr(type(given), method, None) is not getattr(kind, method, None):
                raise AnchorlensError(
                    f"{type(given).__name__} changes what a {kind.__name__} does, which a run cannot record. "
                    "Give a function from a batch to a hook list instead."
                )
        return kind(**{field.name: getattr(given, field.name) for field in fields(kind)})
    if isinstance(given, type) or not callable(given):
        raise AnchorlensError(
            "An intervention is Knockout(...), Patch(...), Swap(...), Steer(...) or a function from a batch to a hook "
            f"list, not {given!r}."
        )
    return Function(given)


def intervention_chart(curves: pd.DataFrame, name: str, label: str) -> Chart:
    """A user's intervention: ΔP for the knockout's pathways, then ΔP and the flip rate over all examples."""
    rows = select(curves, name)
    by_layer = partial(line_panel, by="pathway", steps=curves["layer"].unique(), levels=[0])
    panels = [
        by_layer("ΔP by pathway", rows, "delta_p", y=Axis(DELTA_P), styles=PATHWAYS, y_group="delta_p"),
        by_layer("ΔP, all examples", rows, "delta_p", y=Axis(DELTA_P), styles=UNGROUPED, y_group="delta_p"),
        by_layer("Flip rate, all examples", rows, "flip_rate", y=Axis(FLIP_RATE), styles=UNGROUPED),
    ]
    shown_sets = sets_in(curves[curves["condition"] == name])
    return Chart(
        panels,
        heading=label if name == label else f"{name}: {label}",
        legend=split_legend(shown_sets, PATHWAYS | UNGROUPED),
        sets=sets_in(curves),
    )

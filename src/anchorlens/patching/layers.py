"""Activation patching: for each layer alone, replace the activation at a span and read the change downstream.

The idea is that of causal tracing: Meng et al., "Locating and Editing Factual Associations in GPT" (arXiv:2202.05262).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.analysis.pathways import delta_p
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Edit, Pass
from anchorlens.engine.readouts import Activations, LogProbability, Readout
from anchorlens.errors import AnchorlensError, Skip, check_choice
from anchorlens.example import Example
from anchorlens.interventions import Patch
from anchorlens.pipeline.example_set import SMALL_SHARD, ExampleSet
from anchorlens.pipeline.runner import split_into_shards
from anchorlens.settings import Position, Site, Source
from anchorlens.store.cache import Tensors

SweptSpan = Literal["question", "answer", "last_prompt_token"]
Reads = Literal["probe", "answer"]
_COLUMNS = {
    **dict.fromkeys(("dataset", "id"), "string"),
    **dict.fromkeys(("patched_layer", "read_layer"), "Int64"),
    **dict.fromkeys(("span", "site", "source", "donor", "readout"), "string"),
    **dict.fromkeys(("before", "after", "delta"), float),
    **dict.fromkeys(("pathway", "group", "skipped"), "string"),
}


@dataclass(frozen=True)
class Plan:
    """One sweep. Verdicts and pathways are those at `read_layer`, for either readout."""

    span: SweptSpan
    site: Site
    source: Source
    readout: Reads
    read_layer: int

    def check(self, probe_position: Position) -> None:
        for name, kind in (("span", SweptSpan), ("site", Site), ("source", Source), ("readout", Reads)):
            check_choice(name, getattr(self, name), get_args(kind))
        if self.span == "answer" and (self.readout == "answer" or probe_position == "before_answer"):
            raise AnchorlensError(
                "This readout comes before the answer appears, so patching the answer cannot change it. "
                'Use span="question" or "last_prompt_token".'
            )
        if self.readout == "probe" and self.read_layer == 0:
            raise AnchorlensError("read_layer must be at least 1: the patched layers lie below it.")


def answer_pass(example: Example, edit: Edit | None = None) -> Pass:
    """The pass whose `LogProbability` is that of the exact answer."""
    answer = example.answer_positions
    return Pass(example.token_ids[: max(answer) + 1], edit, tuple(position - 1 for position in answer))


def sweep(
    engine: Engine, passes: Sequence[Any], windows: Sequence[Sequence[int]], readout: Readout
) -> Float[Tensor, "sequence clean_and_windows *found"]:
    """Each pass's readout with no edit, and then with its edit in each window of layers alone."""
    rows = [
        replace(one, edit=replace(one.edit, layers=tuple(window)) if window else None)
        for one in passes
        for window in ((), *windows)
    ]
    return torch.stack(engine.run(rows, readout)).unflatten(0, (len(passes), -1))


def patch_layers(examples: ExampleSet, plan: Plan) -> pd.DataFrame:
    """One plan's rows of the patches table."""
    layer, runner, probed = plan.read_layer, examples.runner, plan.readout == "probe"
    layers, donors = range(layer if probed else examples.n_layers), examples.patch_donors(plan.span, layer)
    apply = Patch(plan.span, site=plan.site, layers=layers, source=plan.source).bind(examples, donors)
    pathways = (
        examples.under_knockout("pathway")[:, layer] if examples.probes else [None] * len(examples.rows)
    )
    about = {
        one.id: asdict(plan) | {"dataset": one.dataset, "id": one.id, "group": one.group, "pathway": pathway}
        for one, pathway in zip(examples.examples, pathways, strict=True)
    }
    passes, rows = {}, {}
    for example in examples.examples:
        try:
            passes[example] = apply(example) if probed else answer_pass(example, apply(example).edit)
        except Skip as reason:
            rows[example] = [about[example.id] | {"skipped": str(reason)}]
    readout = Activations(examples.settings.site, layers=[layer]) if probed else LogProbability()

    def work(shard: list[Example]) -> np.ndarray:
        own, fold = [passes[example] for example in shard], [example.fold for example in shard]
        probe = [part[fold, layer, None].double() for part in examples.probes or () if probed]

        def compute(engine: Engine) -> Tensors:
            found = sweep(engine, own, [[one] for one in layers], readout)
            return {
                "p": ((found.flatten(2) * probe[0]).sum(-1) + probe[1]).sigmoid() if probed else found.exp()
            }

        return runner.cached("patch", [readout, probe, own], compute)["p"].numpy()

    label, chosen = f"{examples.name}: patching the {plan.span}", list(passes)
    for example, p in zip(
        chosen, runner.map(label, chosen, work, split_into_shards(chosen, SMALL_SHARD)), strict=True
    ):
        deltas = delta_p(p[0], p[1:]) if probed else 100 * (p[1:] - p[0])
        same = about[example.id] | {
            "donor": donors(example).id if plan.source == "donor" else None,
            "before": p[0],
        }
        rows[example] = [
            same | {"patched_layer": one, "after": p[1 + one], "delta": deltas[one]} for one in layers
        ]
    ordered = sorted(rows, key=lambda example: example.token_ids)
    table = pd.DataFrame(
        [row for example in ordered for row in rows[example]], columns=list(_COLUMNS)
    ).astype(_COLUMNS)
    examples.say_skipped("patching", Counter(table["skipped"].dropna()))
    return table

"""Activation patching: for each layer alone, replace the activation at a span and read the change downstream.

The idea is that of causal tracing, from Meng et al. (arXiv:2202.05262).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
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
from anchorlens.errors import AnchorlensError, check_choice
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
    layers = range(plan.read_layer if plan.readout == "probe" else examples.n_layers)
    donors = examples.patch_donors(plan.span, plan.read_layer)
    apply = Patch(plan.span, site=plan.site, layers=layers, source=plan.source).bind(examples, donors)
    passes, skipped = examples.passes(apply)
    chosen = [examples.examples[row] for row in passes]
    label, shards = f"{examples.name}: patching the {plan.span}", split_into_shards(chosen, SMALL_SHARD)
    work = partial(_probabilities, examples, plan, layers)
    found = dict(zip(passes, examples.runner.map(label, list(passes.items()), work, shards), strict=True))
    pathways = examples.under_knockout("pathway")[:, plan.read_layer] if examples.probes else None
    rows = []
    for row, example in sorted(enumerate(examples.examples), key=lambda pair: pair[1].token_ids):
        about = asdict(plan) | {"dataset": example.dataset, "id": example.id, "group": example.group}
        about["pathway"] = None if pathways is None else pathways[row]
        if row in skipped:
            rows.append(about | {"skipped": skipped[row]})
            continue
        before, after = found[row][0], found[row][1:]
        deltas = delta_p(before, after) if plan.readout == "probe" else 100 * (after - before)
        about |= {"donor": donors(example).id if plan.source == "donor" else None, "before": before}
        rows += [about | {"patched_layer": one, "after": after[one], "delta": deltas[one]} for one in layers]
    examples.say_skipped("patching", Counter(skipped.values()))
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)


def _probabilities(
    examples: ExampleSet, plan: Plan, layers: range, shard: list[tuple[int, Pass]]
) -> Float[np.ndarray, "example clean_and_layers"]:
    passes, probe = [one for _, one in shard], []
    readout: Readout = LogProbability()
    if plan.readout == "answer":
        passes = [answer_pass(examples.examples[row], one.edit) for row, one in shard]
    else:
        fold = [examples.examples[row].fold for row, _ in shard]
        probe = [part[fold, plan.read_layer, None].double() for part in examples.probes or ()]
        readout = Activations(examples.settings.site, layers=[plan.read_layer])

    def compute(engine: Engine) -> Tensors:
        found = sweep(engine, passes, [[layer] for layer in layers], readout)
        return {"p": ((found.flatten(2) * probe[0]).sum(-1) + probe[1]).sigmoid() if probe else found.exp()}

    return examples.runner.cached("patch", [readout, probe, passes], compute)["p"].numpy()

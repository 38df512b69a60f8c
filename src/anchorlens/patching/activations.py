"""Activation patching: for each layer alone, replace the activation at a span and read the change downstream."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens import hooks
from anchorlens.analysis.pathways import delta_p
from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.models.engine import Engine
from anchorlens.models.rows import Ids
from anchorlens.models.sweep import Sweep
from anchorlens.pipeline.workspace import Workspace
from anchorlens.seeding import generator
from anchorlens.settings import SITES

SPANS = ("question", "answer", "last_prompt_token")
SOURCES = ("donor", "mean", "zero")
READOUTS = ("probe", "answer")
_CHUNK = 64  # examples whose donors are held at once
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

    span: str
    site: str
    source: str
    readout: str
    read_layer: int

    def check(self, probe_position: str) -> None:
        for name, choices in (("span", SPANS), ("site", SITES), ("source", SOURCES), ("readout", READOUTS)):
            check_choice(name, getattr(self, name), choices)
        if self.span == "answer" and (self.readout == "answer" or probe_position == "before_answer"):
            raise AnchorlensError(
                "This readout comes before the answer appears, so patching the answer cannot change it. "
                'Use span="question" or "last_prompt_token".'
            )
        if self.readout == "probe" and self.read_layer == 0:
            raise AnchorlensError("read_layer must be at least 1: the patched layers lie below it.")

    def positions(self, example: Any) -> list[int]:
        return (
            [example.prompt_length - 1]
            if self.span == "last_prompt_token"
            else getattr(example, f"{self.span}_positions")
        )


def patch_layers(
    engine: Engine, tokens: Ids, positions: Ids, site: str, values: Float[Tensor, "layer *rest"], readout: Any
) -> list[tuple[float, float]]:
    """The readout before and after patching each layer that `values` has, alone."""
    return engine.sweep(
        tokens,
        positions,
        [range(layer, layer + 1) for layer in range(len(values))],
        lambda rows, layer, cut: hooks.patch(site, rows, values[layer], layers=layer, cached=cut),
        readout,
    )


class Patcher:
    """Runs one plan over one data set."""

    def __init__(self, workspace: Workspace, dataset: str, plan: Plan) -> None:
        self.workspace, self.dataset, self.plan, self.engine = workspace, dataset, plan, workspace.engine()
        self.engine.checker.patching(plan.site)
        self.n_patched = plan.read_layer if plan.readout == "probe" else workspace.n_layers
        rows = workspace.examples(dataset).sort_values("id")
        self.probed = not workspace.results.record["datasets"][dataset]["no_probe"]
        rows = rows.assign(verdict=None, pathway=None)
        if self.probed:
            self.weight, self.bias = (part[:, plan.read_layer].double() for part in workspace.probe(dataset))
            rows["verdict"] = workspace.knockout(dataset, rows["id"], "p_clean")[:, plan.read_layer] > 0.5
            rows["pathway"] = workspace.knockout(dataset, rows["id"], "pathway")[:, plan.read_layer]
        self.everyone = {example.id: example for example in rows.itertuples()}
        self.candidates = defaultdict(list)
        for example in self.everyone.values():
            self.candidates[self._kind(example, example.verdict)].append(example)

    def run(self, limit: int | None) -> pd.DataFrame:
        # In token order, each example reuses most of the previous one's prefix.
        chosen = [self.everyone[id] for id in self.workspace.examples(self.dataset, limit)["id"]]
        chosen.sort(key=lambda example: example.token_ids)
        chunks = [chosen[first : first + _CHUNK] for first in range(0, len(chosen), _CHUNK)]
        fixed = torch.zeros(self.workspace.n_layers, self.engine.adapter.d_model)
        if self.plan.source == "mean" and chosen:
            total = sum(values.float().sum(1) for chunk in chunks for values in self._capture(chunk))
            fixed = fixed + total / sum(len(self.plan.positions(example)) for example in chosen)
        records = []
        with self.workspace.progress.bar(
            f"{self.dataset}: patching the {self.plan.span}", len(chosen)
        ) as bar:
            for chunk in chunks:
                donors = (
                    {example.id: self._donor(example) for example in chunk}
                    if self.plan.source == "donor"
                    else {}
                )
                found = [donor for donor in donors.values() if donor]
                given = dict(zip((donor.id for donor in found), self._capture(found), strict=True))
                for example in chunk:
                    donor = donors.get(example.id)
                    records += self._records(example, donor, given[donor.id] if donor else fixed)
                    bar.update()
        return pd.DataFrame(records, columns=list(_COLUMNS)).astype(_COLUMNS)

    def _kind(self, example: Any, verdict: bool | None) -> tuple[object, ...]:
        return len(self.plan.positions(example)), *((example.fold, verdict) if self.probed else ())

    def _donor(self, example: Any) -> Any:
        """The same fold and span length, and the opposite verdict. With no probe: another subject and answer."""
        options = self.candidates[self._kind(example, not example.verdict)]
        if not self.probed:
            options = [
                other for other in options if other.group != example.group and other.answer != example.answer
            ]
        return (
            generator(self.workspace.settings.seed, "donor", example.id).choice(options) if options else None
        )

    def _capture(self, examples: Sequence[Any]) -> list[Float[Tensor, "layer pos d_model"]]:
        positions = [self.plan.positions(example) for example in examples]
        return self.engine.capture([example.token_ids for example in examples], positions, self.plan.site)

    def _records(
        self, example: Any, donor: Any, values: Float[Tensor, "layer *rest"]
    ) -> list[dict[str, Any]]:
        record = asdict(self.plan) | {
            name: getattr(example, name) for name in ("dataset", "id", "pathway", "group")
        }
        positions = self.plan.positions(example)
        if self.plan.source == "donor" and donor is None:
            needs = (
                "of the same fold and span length with the opposite verdict"
                if self.probed
                else "of the same span length"
            )
            return [record | {"skipped": f"no donor {needs}"}]
        if not positions:
            return [record | {"skipped": "the span is empty"}]

        def readout(sweep: Sweep) -> Float[Tensor, " row"]:
            if self.plan.readout == "answer":
                return sweep.probability(example.answer_positions)
            read = sweep.activations(
                self.workspace.settings.site, self.plan.read_layer, example.probe_position
            )
            return torch.sigmoid(
                (read.double() * self.weight[example.fold]).sum(-1) + self.bias[example.fold]
            )

        pairs = patch_layers(
            self.engine, example.token_ids, positions, self.plan.site, values[: self.n_patched], readout
        )
        before, after = np.array(pairs).T
        deltas = delta_p(before, after) if self.plan.readout == "probe" else 100 * (after - before)
        return [
            record
            | {
                "patched_layer": layer,
                "donor": donor and donor.id,
                "before": pair[0],
                "after": pair[1],
                "delta": delta,
            }
            for layer, (pair, delta) in enumerate(zip(pairs, deltas, strict=True))
        ]

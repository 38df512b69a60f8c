"""One data set through steps 1 to 6: answers, labels, spans, knockouts, probes and ΔP."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from anchorlens import probes
from anchorlens.analysis.pathways import delta_p, effects_table
from anchorlens.data import QuestionSet
from anchorlens.models.engine import Engine
from anchorlens.models.patterns import attention_patterns
from anchorlens.pipeline.activations import CONDITIONS, Activations, reading_of, split_into_shards
from anchorlens.pipeline.examples import Labeller, Row, examples_table, usable
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.workspace import default_layer
from anchorlens.progress import Progress
from anchorlens.results import AttentionSample
from anchorlens.store.cache import Cache
from anchorlens.store.folder import Probes
from anchorlens.text.positions import token_labels

_NOISE_SAMPLE = 128
# Attention views grow with the square of their length, and the report must stay small.
_VIEW_TOKENS, _VIEW_HEADS = 80, 4


@dataclass
class SetResult:
    examples: pd.DataFrame
    effects: list[pd.DataFrame] = field(default_factory=list)
    scores: list[pd.DataFrame] = field(default_factory=list)
    weights: Probes = field(default_factory=dict)
    attention: list[AttentionSample] = field(default_factory=list)
    no_probe: str | None = None
    noise_floor: dict[str, float] | None = None


class SetRunner:
    def __init__(self, engine: Engine, labeller: Labeller, cache: Cache, progress: Progress) -> None:
        self.engine, self.labeller, self.settings, self.progress = (
            engine,
            labeller,
            labeller.settings,
            progress,
        )
        self.responder = Responder(engine, self.settings, cache)
        self.activations = Activations(cache, self.settings, lambda: engine)

    def run_model(
        self, name: str, questions: QuestionSet, rank: int = 0, ranks: int = 1, first: int = 0
    ) -> pd.DataFrame:
        """Fill the cache for this rank's shards, and return their examples. Shards are dealt out from `first`."""
        asked = questions.questions
        shards = split_into_shards([row.question for row in asked], [row.id for row in asked])
        shards = shards[(rank - first) % ranks :: ranks]
        rows: dict[int, Row] = {}
        with self.progress.bar(f"{name}: answers, knockouts", sum(map(len, shards))) as bar:
            for shard in shards:
                self.engine.reset()
                bar.set_postfix_str("answering")
                with self.progress.timed("answers"):
                    answered = self.responder.respond([asked[index] for index in shard])
                    described = [self.labeller.describe(name, row) for row in answered]
                rows.update(zip(shard, described, strict=True))
                good = list(usable(examples_table(described)).itertuples())
                for condition in CONDITIONS if good else ():
                    bar.set_postfix_str(condition)
                    with self.progress.timed(condition):
                        self.activations.shard([reading_of(example, condition) for example in good])
                bar.set_postfix_str("", refresh=False)
                bar.update(len(shard))
        self.engine.reset()
        return examples_table([rows[index] for index in sorted(rows)])

    def fit(self, name: str, examples: pd.DataFrame, views: int) -> SetResult:
        """Probes and their verdicts for a set whose shards are in the cache."""
        subjects = [None if pd.isna(subject) else subject for subject in examples["subject"]]
        examples = examples.assign(
            group=pd.array(probes.assign_groups(examples["question"].tolist(), subjects), dtype="string")
        )
        rows, n_layers = usable(examples), self.engine.adapter.n_layers
        if rows.empty:
            return SetResult(
                examples, no_probe=f"Every row was skipped, most often for: {examples['skipped'].mode()[0]}."
            )
        readers = {condition: self.activations.by_layer(examples, condition) for condition in CONDITIONS}
        try:
            with (
                self.progress.timed("probes"),
                self.progress.bar(f"{name}: probes", n_layers, "layer") as bar,
            ):
                fitted = probes.fit_set(
                    rows,
                    lambda condition, layer: readers[condition](layer),
                    n_layers=n_layers,
                    penalty=self.settings.penalty,
                    n_folds=self.settings.folds,
                    seed=self.settings.probe_seed,
                    device=self.engine.adapter.device,
                    on_layer=lambda *_: bar.update(),
                )
        except probes.NoProbe as reason:
            return SetResult(examples, no_probe=str(reason))
        examples.loc[examples["skipped"].isna(), "fold"] = fitted.fold
        ids, clean, knocked = rows["id"].to_numpy(), fitted.p["clean"], fitted.p["knockout"]
        drawn = (rows["random_positions"].map(len) > 0).to_numpy()
        effects = [
            effects_table(name, ids, "knockout", clean, knocked, knocked),
            effects_table(
                name, ids[drawn], "random", clean[drawn], fitted.p["random"][drawn], knocked[drawn]
            ),
        ]
        weights = {
            "layers": np.arange(n_layers),
            "weight": fitted.weight.numpy(),
            "bias": fitted.bias.numpy(),
        }
        with self.progress.timed("attention views and noise floor"):
            attention, noise = self._attention(rows, effects[0], views), self._noise_floor(rows, fitted)
        named = {f"{name}/{key}": np.ascontiguousarray(value) for key, value in weights.items()}
        return SetResult(examples, effects, [fitted.scores], named, attention, None, noise)

    def _noise_floor(self, rows: pd.DataFrame, fitted: probes.FittedSet) -> dict[str, float] | None:
        """In half precision, what an empty knockout does when it is batched another way."""
        if self.engine.adapter.dtype.itemsize >= 4:
            return None
        chosen = np.unique(np.linspace(0, len(rows) - 1, _NOISE_SAMPLE).astype(int))
        readings = [reading_of(example, "clean") for example in rows.iloc[chosen].itertuples()]
        again = self.engine.read(readings, self.settings.site, plain=True)
        before, after = (
            fitted.p["clean"][chosen],
            probes.apply(fitted.weight, fitted.bias, fitted.fold[chosen], again),
        )
        return {
            "n": len(chosen),
            "flip_rate": float(100 * ((before > 0.5) != (after > 0.5)).mean()),
            "max_abs_delta_p": float(np.abs(delta_p(before, after)).max()),
        }

    def _attention(self, rows: pd.DataFrame, effects: pd.DataFrame, count: int) -> list[AttentionSample]:
        layer = default_layer(self.engine.adapter.n_layers)
        placed = rows.merge(effects.loc[effects["layer"] == layer, ["id", "pathway"]], on="id")
        chosen = (
            placed.sort_values("id")
            .groupby("pathway", observed=True)
            .head(count)
            .sort_values("pathway", ascending=False)
        )
        return [self._sample(example, layer) for example in chosen.itertuples()]

    def _sample(self, example: Any, layer: int) -> AttentionSample:
        tokens = example.token_ids[: max(example.answer_positions) + 1]
        first = max(len(tokens) - _VIEW_TOKENS, 0)
        both = attention_patterns(self.engine, tokens, example.blocked_positions, layer)
        flow = both[0][:, example.answer_positions][:, :, example.blocked_positions].sum((1, 2))
        heads = sorted(flow.argsort(descending=True)[:_VIEW_HEADS].tolist())
        clean, knocked_out = both[:, heads, first:, first:].double().round(decimals=3).tolist()
        return AttentionSample(
            dataset=example.dataset,
            id=example.id,
            pathway=example.pathway,
            layer=layer,
            tokens=token_labels(self.engine.adapter.tokenizer, tokens)[first:],
            question_positions=[at - first for at in example.blocked_positions if at >= first],
            answer_positions=[at - first for at in example.answer_positions if at >= first],
            heads=heads,
            clean=clean,
            knocked_out=knocked_out,
        )

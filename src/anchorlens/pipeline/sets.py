"""One data set through a run: answers, labels, spans, knockouts, probes and ΔP."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch

from anchorlens import probes
from anchorlens.core.example import Example, to_table
from anchorlens.core.results import AttentionSample, Record, Results
from anchorlens.core.settings import Settings
from anchorlens.data import Question, QuestionSet
from anchorlens.engine.passes import Pass
from anchorlens.engine.patterns import attention_patterns
from anchorlens.engine.readouts import Activations
from anchorlens.engine.tree import Tree
from anchorlens.pipeline.example_set import ExampleSet, choose_layer
from anchorlens.pipeline.interventions import OWN_CONDITIONS
from anchorlens.pipeline.labelling import Labeller
from anchorlens.pipeline.responses import Responder
from anchorlens.pipeline.runner import Runner, Shards, guess_tokens
from anchorlens.stats.pathways import delta_p, effects_table, flipped
from anchorlens.stats.tables import EFFECT_COLUMNS, SCORE_COLUMNS, empty
from anchorlens.text.positions import token_labels

_NOISE_SAMPLE = 128
# Attention views grow with the square of their length, and the report must stay small.
_VIEW_TOKENS, _VIEW_HEADS = 80, 4


@dataclass
class SetResult:
    examples: pd.DataFrame
    effects: list[pd.DataFrame] = field(default_factory=list)
    scores: list[pd.DataFrame] = field(default_factory=list)
    probes: dict[str, np.ndarray] = field(default_factory=dict)
    attention: list[AttentionSample] = field(default_factory=list)
    no_probe: str | None = None
    noise_floor: dict[str, float] | None = None


def run_model(
    runner: Runner,
    labeller: Labeller,
    name: str,
    asked: QuestionSet,
    shards: Shards | None = None,
    *,
    keep_last: bool = False,
) -> pd.DataFrame:
    """Fill the cache for a set, or for some of its shards, and return their examples."""
    responder = Responder(runner, labeller)

    def work(questions: list[Question]) -> list[Example]:
        parts, progress = _stages(questions, runner.settings), runner.progress
        with progress.timed("answers"), progress.meter.part(*parts["answers"]):
            examples = responder.respond(name, questions)
        shard = ExampleSet.of(name, to_table(examples), runner)
        for condition in OWN_CONDITIONS:
            with progress.timed(condition), progress.meter.part(*parts[condition]):
                shard.store(condition)
        return examples

    shards = runner.shards(name, asked.questions) if shards is None else shards
    return to_table(
        runner.map(f"{name}: answers, knockouts", asked.questions, work, shards, keep_last=keep_last)
    )


def _stages(questions: Sequence[Question], settings: Settings) -> dict[str, tuple[float, float]]:
    """Where each stage starts and ends in a shard's time, by the tokens that it is likely to compute."""
    question, context, response = guess_tokens(questions, settings)
    hidden = question + context * (settings.block != "question")
    work = {
        "answers": question + context + 2 * response,
        "clean": 1.5 + context / 50,
        "knockout": response + context / 25,
        "random": hidden + response + context / 25,
    }
    ends = np.cumsum([0, *work.values()]) / sum(work.values())
    return dict(zip(work, pairwise(ends.tolist()), strict=True))


def with_groups(examples: pd.DataFrame) -> pd.DataFrame:
    """A copy. Stored groups stay, since the stored folds rest on them."""
    if examples["group"].notna().all():
        return examples.copy()
    groups = probes.assign_groups(examples["question"], examples["subject"], examples.get("fold_group", ()))
    return examples.assign(group=pd.array(groups, dtype="string"))


def fit(
    runner: Runner, name: str, examples: pd.DataFrame, views: int, drawn: Sequence[AttentionSample] = ()
) -> SetResult:
    """Probes and their verdicts for a set whose shards are in the cache. Views that are `drawn` save new ones."""
    examples, progress = with_groups(examples), runner.progress
    used = ExampleSet.of(name, examples, runner)
    if used.rows.empty:
        return SetResult(
            examples, no_probe=f"Every row was skipped, most often for: {examples['skipped'].mode()[0]}."
        )
    try:
        with progress.timed("probes"), progress.bar(f"{name}: probes", used.n_layers, "layer") as bar:
            fitted = probes.fit_set(
                used.rows, used.read, runner.settings, used.n_layers, runner.model.device, bar.update
            )
    except probes.NoProbe as reason:
        return SetResult(examples, no_probe=str(reason))
    examples.loc[examples["skipped"].isna(), "fold"] = fitted.fold
    knockout = effects_table(
        name, used.rows["id"], "knockout", fitted.clean, fitted.knockout, fitted.knockout
    )
    used = replace(used, rows=used.rows.assign(fold=fitted.fold), probes=fitted.probes, knockout=knockout)
    effects = [knockout, used.effects("random", delay=1)[0]]
    with progress.timed("attention views and noise floor"):
        attention, noise = _attention(used, views, drawn), _noise_floor(used, fitted)
    return SetResult(examples, effects, [fitted.scores], fitted.probes.named(name), attention, None, noise)


def joined(record: Record, new: list[SetResult], earlier: Results | None = None) -> Results:
    """The per-example tables of the `earlier` sets, then those of the new ones."""
    old = earlier or Results(
        record=record,
        examples=new[0].examples[:0],
        effects=empty(EFFECT_COLUMNS),
        scores=empty(SCORE_COLUMNS),
    )

    def stacked(first: pd.DataFrame, more: list[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat([table for table in (first, *more) if len(table)] or [first], ignore_index=True)

    return replace(
        old.without_summaries(),
        record=record,
        examples=stacked(old.examples, [result.examples for result in new]),
        effects=stacked(old.effects, [table for result in new for table in result.effects]),
        scores=stacked(old.scores, [table for result in new for table in result.scores]),
        probes=old.probes | {key: array for result in new for key, array in result.probes.items()},
        attention=old.attention + [sample for result in new for sample in result.attention],
    )


def _noise_floor(used: ExampleSet, fitted: probes.FittedSet) -> dict[str, float] | None:
    """In half precision, what an empty knockout does when it is batched another way."""
    if getattr(torch, used.model["dtype"]).itemsize >= 4:
        return None
    engine = used.runner.engine
    chosen = np.unique(np.linspace(0, len(used.rows) - 1, _NOISE_SAMPLE).astype(int))
    passes = [Pass(used.examples[row].probed_tokens()) for row in chosen]
    again = torch.cat(engine.run(passes, Activations(used.settings.site), without=Tree.name), dim=1)
    before = fitted.clean[chosen]
    after = np.column_stack(
        [fitted.probes.p_right(k, fitted.fold[chosen], own) for k, own in enumerate(again)]
    )
    return {
        "n": len(chosen),
        "flip_rate": float(100 * flipped(before, after).mean()),
        "max_abs_delta_p": float(np.abs(delta_p(before, after)).max()),
    }


def _attention(used: ExampleSet, count: int, drawn: Sequence[AttentionSample]) -> list[AttentionSample]:
    layer = choose_layer("layer", None, used.n_layers)
    placed = sorted(
        zip(used.examples, used.under_knockout("pathway")[:, layer], strict=True), key=lambda pair: pair[0].id
    )
    if drawn:
        pathways = {example.id: own for example, own in placed}
        return [replace(sample, pathway=pathways[sample.id]) for sample in drawn]
    return [
        _sample(used.runner, example, layer, pathway)
        for pathway in "QA"
        for example in [example for example, own in placed if own == pathway][:count]
    ]


def _sample(runner: Runner, example: Example, layer: int, pathway: str) -> AttentionSample:
    both = attention_patterns(runner.engine, example, layer, last=_VIEW_TOKENS)
    first = both.shape[-1] - both.shape[-2]
    answer = [at - first for at in example.answer_positions if at >= first]
    flow = both[0][:, answer][:, :, list(example.blocked_positions)].sum((1, 2))
    heads = sorted(flow.argsort(descending=True)[:_VIEW_HEADS].tolist())
    clean, knocked_out = both[:, heads, :, first:].double().round(decimals=3).tolist()
    return AttentionSample(
        dataset=example.dataset,
        id=example.id,
        pathway=pathway,
        layer=layer,
        tokens=token_labels(runner.engine.adapter.tokenizer, example.token_ids[: both.shape[-1]])[first:],
        question_positions=[at - first for at in example.blocked_positions if at >= first],
        answer_positions=answer,
        heads=heads,
        clean=clean,
        knocked_out=knocked_out,
    )

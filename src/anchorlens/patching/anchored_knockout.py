"""Q-/A-anchored knockout, from Luo et al., "Two Pathways to Truthfulness" (arXiv:2601.07422). Every run does it.

Later tokens are kept from attending to the question's key words, and the probes are read again. At each layer, an
example whose verdict flips is Q-anchored, and any other is A-anchored. Knocking out random tokens is the control.
A response that restates the subject shows it again, so such responses are also read with that copy hidden.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from anchorlens.core.example import Example
from anchorlens.core.results import AttentionSample
from anchorlens.core.settings import RESTATED
from anchorlens.engine.engine import Engine
from anchorlens.engine.patterns import attention_patterns
from anchorlens.engine.tree import Tree
from anchorlens.models.rounding import recorded_precision
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.stages import Anchoring
from anchorlens.pipeline.tasks import probed_pass
from anchorlens.probes import FittedSet
from anchorlens.stats.pathways import delta_p, effects_table, flipped
from anchorlens.text.positions import token_labels

_NOISE_SAMPLE = 128
# Attention views grow with the square of their length, and the report must stay small.
_VIEW_TOKENS = 80
_VIEW_HEADS = 4


def knock_out(
    examples: ExampleSet, fitted: FittedSet, n_views: int, kept_views: Sequence[AttentionSample]
) -> Anchoring:
    """ΔP and the pathway of each example and layer, with `n_views` attention views of each pathway."""
    knockout = effects_table(
        examples.name,
        examples.rows["id"],
        "knockout",
        fitted.clean,
        fitted.knockout,
        fitted.knockout,
        examples.layers,
    )
    examples = replace(examples, knockout=knockout)
    control, skipped = examples.effects("random", delay=1)
    if examples.settings.block == "question":  # the overview counts the examples that have no such token
        skipped = {row: reason for row, reason in skipped.items() if examples.examples[row].random_positions}
    examples.say_skipped("random knockout", skipped)
    restated = _with_restated_hidden(examples, knockout)
    with examples.runner.progress.timed("attention views and noise floor"):
        views = _attention_views(examples, n_views, kept_views)
        noise_floor = _noise_floor(examples, fitted)
    return Anchoring([knockout, control, *restated], views, noise_floor)


def _with_restated_hidden(examples: ExampleSet, knockout: pd.DataFrame) -> list[pd.DataFrame]:
    """If any response restates the subject: the knockout's effects again, with those copies hidden too."""
    restating, _ = examples.effects(RESTATED, delay=1)
    if restating.empty:
        return []
    others = knockout[~knockout["id"].isin(restating["id"])].assign(condition=RESTATED)
    by_cell = pd.concat([restating, others]).set_index(["id", "layer"])
    in_order = by_cell.loc[pd.MultiIndex.from_frame(knockout[["id", "layer"]])].reset_index()
    return [in_order[knockout.columns].astype(knockout.dtypes)]


def _noise_floor(examples: ExampleSet, fitted: FittedSet) -> dict[str, float] | None:
    """In half precision, what an empty knockout does when it is batched another way. So it uses no cache."""
    if recorded_precision(examples.model).itemsize >= 4:
        return None
    rows = np.unique(np.linspace(0, len(examples.rows) - 1, _NOISE_SAMPLE).astype(int))
    settings = examples.settings
    passes = [probed_pass(examples.examples[row], settings.position) for row in rows]
    by_layer = examples.runner.engine.means(passes, settings.site, without=Tree.name)
    before = fitted.clean[rows]
    after = np.column_stack(
        [fitted.probes.p_right(layer, fitted.fold[rows], by_layer[layer]) for layer in examples.layers]
    )
    return {
        "n": len(rows),
        "flip_rate": float(100 * flipped(before, after).mean()),
        "max_abs_delta_p": float(np.abs(delta_p(before, after)).max()),
    }


def _attention_views(
    examples: ExampleSet, n_views: int, kept_views: Sequence[AttentionSample]
) -> list[AttentionSample]:
    layer = examples.probed_layer("layer", None)
    pathway_of = dict(zip(examples.rows["id"], examples.under_knockout("pathway")[:, layer], strict=True))
    if kept_views:
        return [replace(view, pathway=pathway_of[view.id]) for view in kept_views]
    by_id = sorted(examples.examples, key=lambda example: example.id)
    views = []
    for pathway in "QA":
        members = [example for example in by_id if pathway_of[example.id] == pathway]
        views += [_view(examples.runner.engine, example, layer, pathway) for example in members[:n_views]]
    return views


def _view(engine: Engine, example: Example, layer: int, pathway: str) -> AttentionSample:
    """The heads that attend most from the answer to the blocked tokens."""
    patterns = attention_patterns(engine, example, layer, last=_VIEW_TOKENS)  # clean, then knocked out
    n_queries, n_keys = patterns.shape[-2:]
    first = n_keys - n_queries
    answer = [position - first for position in example.answer_positions if position >= first]
    question = [position - first for position in example.blocked_positions if position >= first]
    to_blocked = patterns[0][:, answer][:, :, list(example.blocked_positions)].sum((1, 2))
    heads = sorted(to_blocked.argsort(descending=True)[:_VIEW_HEADS].tolist())
    clean, knocked_out = patterns[:, heads, :, first:].double().round(decimals=3).tolist()
    return AttentionSample(
        dataset=example.dataset,
        id=example.id,
        pathway=pathway,
        layer=layer,
        tokens=token_labels(engine.adapter.tokenizer, example.token_ids[:n_keys])[first:],
        question_positions=question,
        answer_positions=answer,
        heads=heads,
        clean=clean,
        knocked_out=knocked_out,
    )

"""Detectors that read no activations: token probabilities, length, and asking the model.

P(True) is from Kadavath et al., "Language Models (Mostly) Know What They Know" (arXiv:2207.05221).
"""

from dataclasses import dataclass

import numpy as np
import torch

from anchorlens.core.errors import Skip
from anchorlens.core.example import STATEMENT, Example
from anchorlens.detectors.platt import Features, Weights
from anchorlens.detectors.training import Method
from anchorlens.engine.engine import Engine
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.pipeline.shards import split_into_shards
from anchorlens.pipeline.tasks import Task
from anchorlens.stats.baselines import log_lengths
from anchorlens.store.cache import Tensors
from anchorlens.text.options import as_shown
from anchorlens.text.prompts import continue_prompt

SELF_CHECK = "{question}\nProposed answer: {answer}\nIs it correct, yes or no?"
STATEMENT_CHECK = "{statement}\nIs that true, yes or no?"


Check = tuple[list[int], list[list[int]]]  # the ids of a prompt, and those of "Yes" and of "No" after it


@dataclass(frozen=True)
class YesOverNo(Task[Check]):
    """The log-odds of "Yes" against "No"."""

    kind = "p_true"

    def compute(self, engine: Engine, items: list[Check]) -> Tensors:
        prompts = []
        verdicts = []
        for prompt, yes_and_no in items:
            for verdict in yes_and_no:
                prompts.append(prompt)
                verdicts.append(verdict)
        logprobs = [sum(scored.logprobs) for scored in engine.score(prompts, verdicts)]
        yes, no = torch.tensor(logprobs).reshape(-1, 2).T
        return {"log_odds": yes - no}

    def released_inputs(self, items: list[Check]) -> object:
        return items


def p_true(_: Weights, examples: ExampleSet) -> Features:
    """What the model says when it is asked about its answer. NaN where that prompt is too long."""
    runner = examples.runner
    adapter = runner.engine.adapter
    # A model that thinks first would not open with its verdict.
    prompter = runner.prompter(thinking=False)

    def ask(example: Example) -> Check:
        text = SELF_CHECK.format(question=as_shown(example.question, example.choices), answer=example.answer)
        if example.answer_by == STATEMENT:
            text = STATEMENT_CHECK.format(statement=example.question)
        prompt = prompter.build(text, example.context).tokens
        verdicts = [continue_prompt(adapter.tokenizer, prompt, word).ids for word in ("Yes", "No")]
        if len(prompt.ids) + max(map(len, verdicts)) > adapter.n_ctx:
            raise Skip(adapter.too_long)
        return prompt.ids, verdicts

    checks, skipped = examples.prepare(ask)
    shards = [[row for row in shard if row in checks] for shard in split_into_shards(examples.examples)]
    computed = runner.compute(YesOverNo(), checks, shards, label=f"{examples.name}: P(True)")
    log_odds = np.full((len(examples.rows), 1), np.nan)
    for row, value in computed.by_item().items():
        log_odds[row] = value.item()
    if skipped:
        examples.say(f"P(True) skipped {len(skipped)} prompts longer than the model's context.")
    return log_odds


def _column(name: str, meaning: str) -> Method:
    return Method(lambda _, examples: examples.rows[[name]].to_numpy(dtype=float), meaning=meaning)


METHODS = {
    "mean_probability": _column("mean_logprob", "the mean log-probability of the answer's tokens"),
    "min_probability": _column("min_logprob", "the probability of the answer's least likely token"),
    "entropy": _column("entropy", "how unsure the model was over the answer's tokens"),
    "length": Method(
        lambda _, examples: log_lengths(examples.rows),
        meaning="the lengths of the question, answer and response",
    ),
    "p_true": Method(
        p_true, passes=2, runs_model=True, meaning="what the model says when asked if its answer is correct"
    ),
}

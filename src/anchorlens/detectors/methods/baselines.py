"""Detectors that read no activations: token probabilities, length, and asking the model.

P(True) is from Kadavath et al., "Language Models (Mostly) Know What They Know" (arXiv:2207.05221).
"""

import numpy as np
import torch

from anchorlens.core.example import Example
from anchorlens.detectors.platt import Features, Weights
from anchorlens.detectors.training import Method
from anchorlens.engine.engine import Engine
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.baselines import log_lengths
from anchorlens.store.cache import Tensors
from anchorlens.text.options import as_shown
from anchorlens.text.prompts import continue_prompt

SELF_CHECK = "{question}\nProposed answer: {answer}\nIs it correct, yes or no?"


def p_true(_: Weights, examples: ExampleSet) -> Features:
    """The log-odds of "Yes" against "No" when the model is asked about its answer. NaN if too long."""
    runner, adapter = examples.runner, examples.runner.engine.adapter
    # A model that thinks first would not open with its verdict.
    prompter = runner.prompter(thinking=False)

    def ask(example: Example) -> tuple[list[int], list[list[int]]]:
        asked = as_shown(example.question, example.choices)
        text = SELF_CHECK.format(question=asked, answer=example.answer)
        prompt = prompter.build(text, example.context).tokens
        return prompt.ids, [continue_prompt(adapter.tokenizer, prompt, word).ids for word in ("Yes", "No")]

    def work(shard: list[Example]) -> np.ndarray:
        asked, log_odds = list(map(ask, shard)), np.full(len(shard), np.nan)
        fits = [len(prompt) + max(map(len, verdicts)) <= adapter.n_ctx for prompt, verdicts in asked]
        checks = [check for check, fitting in zip(asked, fits, strict=True) if fitting]

        def score(engine: Engine) -> Tensors:
            pairs = [(prompt, verdict) for prompt, verdicts in checks for verdict in verdicts]
            scored = engine.score([prompt for prompt, _ in pairs], [verdict for _, verdict in pairs])
            yes, no = torch.tensor([sum(verdict.logprobs) for verdict in scored]).reshape(-1, 2).T
            return {"log_odds": yes - no}

        log_odds[fits] = runner.cached("p_true", checks, score)["log_odds"].numpy()
        return log_odds

    found = np.array(runner.map(f"{examples.name}: P(True)", examples.examples, work))
    if skipped := np.isnan(found).sum():
        examples.say(f"P(True) skipped {skipped} prompts longer than the model's context.")
    return found[:, None]


def _column(name: str) -> Method:
    return Method(lambda _, examples: examples.rows[[name]].to_numpy(dtype=float))


METHODS = {
    "mean_probability": _column("mean_logprob"),
    "min_probability": _column("min_logprob"),
    "entropy": _column("entropy"),
    "length": Method(lambda _, examples: log_lengths(examples.rows)),
    "p_true": Method(p_true, passes=2, runs_model=True),
}

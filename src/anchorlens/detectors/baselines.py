"""Detectors that read no activations: token probabilities, length, and asking the model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from anchorlens.detectors.evidence import Evidence
from anchorlens.detectors.linear import Features
from anchorlens.models.engine import Engine
from anchorlens.pipeline.activations import split_into_shards
from anchorlens.store.cache import Tensors
from anchorlens.text.prompts import Prompter, continue_prompt

SELF_CHECK = "{question}\nProposed answer: {answer}\nIs it correct, yes or no?"
_VERDICTS = ("Yes", "No")


def column(name: str, evidence: Evidence) -> Features:
    return evidence.rows[[name]].to_numpy(dtype=float)


def lengths(evidence: Evidence) -> Features:
    """The logarithms of the question's, the answer's and the response's lengths in tokens."""
    rows = evidence.rows
    response = rows["token_ids"].map(len) - rows["prompt_length"]
    counts = [rows["question_length"], rows["answer_positions"].map(len), response]
    return np.log1p(np.column_stack([count.to_numpy(dtype=float) for count in counts]))


def p_true(evidence: Evidence) -> Features:
    """The log-odds of "Yes" against "No" when the model is asked about its answer. NaN if too long."""
    rows, engine = list(evidence.rows.itertuples()), evidence.engine()
    # A model that thinks first would not open with its verdict.
    settings = replace(evidence.settings, thinking=False)
    prompter = Prompter(engine.adapter.tokenizer, settings, engine.adapter.bos)
    log_odds = np.full(len(rows), np.nan)
    with evidence.progress.bar(f"{evidence.name}: P(True)", len(rows)) as bar:
        for shard in split_into_shards([row.question for row in rows], [row.id for row in rows]):
            asked = {index: _ask(prompter, rows[index]) for index in shard}
            fitting = {
                index: (prompt, verdicts)
                for index, (prompt, verdicts) in asked.items()
                if len(prompt) + max(map(len, verdicts)) <= engine.adapter.n_ctx
            }
            if checks := list(fitting.values()):
                name = evidence.cache.ensure("p_true", checks, partial(_score, engine, checks))
                log_odds[list(fitting)] = evidence.cache.load(name)["log_odds"].numpy()
            bar.update(len(shard))
    if skipped := np.isnan(log_odds).sum():
        evidence.progress.say(
            f"{evidence.name}: P(True) skipped {skipped} prompts longer than the model's context."
        )
    return log_odds[:, None]


def _ask(prompter: Prompter, row: Any) -> tuple[list[int], list[list[int]]]:
    text = SELF_CHECK.format(question=row.question, answer=row.answer)
    prompt = prompter.build(text, None if pd.isna(row.context) else row.context).tokens
    return prompt.ids, [continue_prompt(prompter.tokenizer, prompt, word).ids for word in _VERDICTS]


def _score(engine: Engine, checks: list[tuple[list[int], list[list[int]]]]) -> Tensors:
    engine.reset()
    scored = engine.score(
        [prompt for prompt, verdicts in checks for _ in verdicts],
        [verdict for _, verdicts in checks for verdict in verdicts],
    )
    engine.reset()
    yes, no = torch.tensor([sum(verdict.logprobs) for verdict in scored]).reshape(-1, 2).T
    return {"log_odds": yes - no}

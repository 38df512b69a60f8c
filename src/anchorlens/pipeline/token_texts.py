"""The text of each token that a run's examples use, so that its report can show them with no model at hand."""

from dataclasses import replace
from itertools import chain

import pandas as pd

from anchorlens.core.results import TOKENS, Results
from anchorlens.pipeline.runner import Runner
from anchorlens.text.positions import encode, to_text


def with_token_texts(results: Results, runner: Runner) -> Results:
    """The model is loaded only if a token is new."""
    stored = results.extras.get(TOKENS)
    texts = {} if stored is None else dict(zip(stored["token"], stored["text"], strict=True))
    new_tokens = set(chain(*results.examples["token_ids"])) - texts.keys()
    if not new_tokens:
        return results
    tokenizer = runner.engine.adapter.tokenizer
    prefix = encode(tokenizer, "0").ids  # decoded alone, a token might lose its leading space
    prefix_length = len(to_text(tokenizer, prefix))
    for token in new_tokens:
        texts[token] = to_text(tokenizer, [*prefix, token])[prefix_length:]
    table = pd.DataFrame(sorted(texts.items()), columns=["token", "text"])
    return replace(results, extras=results.extras | {TOKENS: table})

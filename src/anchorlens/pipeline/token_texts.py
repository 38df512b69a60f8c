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
    if not (new := set(chain(*results.examples["token_ids"])) - texts.keys()):
        return results
    tokenizer = runner.engine.adapter.tokenizer
    lead = encode(tokenizer, "0").ids  # decoded alone, a token might lose its leading space
    skip = len(to_text(tokenizer, lead))
    texts |= {token: to_text(tokenizer, [*lead, token])[skip:] for token in new}
    table = pd.DataFrame(sorted(texts.items()), columns=["token", "text"])
    return replace(results, extras=results.extras | {TOKENS: table})

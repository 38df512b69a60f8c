"""Knockout and patching for a single prompt, read as the probability of its answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from anchorlens import hooks
from anchorlens.errors import AnchorlensError
from anchorlens.models.engine import Engine
from anchorlens.models.rows import shared_length
from anchorlens.patching.activations import patch_layers
from anchorlens.progress import Progress
from anchorlens.text.positions import token_labels


@dataclass(frozen=True)
class Marked:
    """A prompt and its response as token ids, and the positions that matter."""

    tokens: list[int]
    prompt_length: int
    question: list[int]
    answer: list[int]
    context: Sequence[int] = ()
    blocked: Sequence[int] = ()


def knockout_windows(engine: Engine, marked: Marked, width: int) -> pd.DataFrame:
    """One row for each layer, knocking out the `width` layers round it. Windows shrink at the ends."""
    n_layers = engine.adapter.n_layers
    windows = [
        range(max(centre - (width - 1) // 2, 0), min(centre + width // 2 + 1, n_layers))
        for centre in range(n_layers)
    ]
    # A token after the last one that is read cannot be seen anyway.
    blocked = [position for position in marked.blocked if position < max(marked.answer)]
    pairs = engine.sweep(
        marked.tokens,
        blocked,
        windows,
        lambda rows, layer, cut: hooks.knockout(rows, layers=layer, mode=engine.mode, cached=cut),
        lambda sweep: sweep.probability(marked.answer),
    )
    rows = [
        (layer, window[0], window[-1], *pair)
        for layer, (window, pair) in enumerate(zip(windows, pairs, strict=True))
    ]
    return pd.DataFrame(rows, columns=["layer", "first_layer", "last_layer", "before", "after"])


def align(own: Sequence[int], donor: Sequence[int], labels: tuple[list[str], list[str]]) -> dict[int, int]:
    """The donor's position for each of our positions, from the first that differs.

    Prompts of one length align position by position. Otherwise their common ending aligns, and so does the last
    token of the part that differs, which is where a model gathers a subject. The rest of that part has no match.
    """
    start = shared_length([own, donor])
    shift = len(donor) - len(own)
    if shift == 0:
        return {position: position for position in range(start, len(own))}
    ending = shared_length([own[start:][::-1], donor[start:][::-1]])
    if ending == 0:
        raise AnchorlensError(
            f"The donor has {len(donor)} tokens and the prompt {len(own)}, and they end differently "
            f"({labels[1][-1]!r} and {labels[0][-1]!r}), so their positions cannot be aligned. "
            "Choose a donor that differs only in its subject."
        )
    both_differ = min(len(own), len(donor)) - ending > start
    return {position: position + shift for position in range(len(own) - ending - both_differ, len(own))}


def patch_map(
    engine: Engine, marked: Marked, donor: Sequence[int] | None, site: str, progress: Progress
) -> pd.DataFrame:
    """Patch each layer and prompt position alone, with the donor's activation or with zeros."""
    adapter, own = engine.adapter, marked.tokens[: marked.prompt_length]
    labels = token_labels(adapter.tokenizer, own)
    first = min(marked.question, default=1)
    if donor is None:
        zeros = torch.zeros(adapter.n_layers, adapter.d_model)
        values = dict.fromkeys(range(first, len(own)), zeros)
        shared = first
    else:
        matched = align(own, donor, (labels, token_labels(adapter.tokenizer, donor)))
        captured = engine.capture([donor], [list(matched.values())], site)[0].unbind(1) if matched else ()
        values = dict(zip(matched, captured, strict=True))
        shared = shared_length([own, donor])
    response = engine.score([own], [marked.tokens[len(own) :]])[0]
    clean = float(
        torch.tensor([response.logprobs[at - len(own)] for at in marked.answer]).double().sum().exp()
    )
    # Show the question, and of a long shared opening only its last tokens.
    shown = range(max(min(first, shared) - 4, 0) if donor is not None else first, len(own))
    rows = []
    with progress.bar("Patching", len(values), "position") as bar:
        for position in shown:
            # Before the prompts differ their activations are the same, and a patch changes nothing.
            pairs = [(clean, clean if position < shared else float("nan"))] * adapter.n_layers
            if position in values:
                pairs = patch_layers(
                    engine,
                    marked.tokens,
                    [position],
                    site,
                    values[position],
                    lambda sweep: sweep.probability(marked.answer),
                )
                bar.update()
            rows += [(layer, position, labels[position], *pair) for layer, pair in enumerate(pairs)]
    return pd.DataFrame(rows, columns=["layer", "position", "token", "before", "after"])

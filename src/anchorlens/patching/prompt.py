"""Knockout and patching for a single prompt, read as the probability of its answer.

Knockout in a window of layers is from Geva et al., "Dissecting Recall of Factual Associations" (arXiv:2304.14767).
"""

from collections.abc import Sequence

import pandas as pd
import torch

from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Edit, Overwrite, Pass
from anchorlens.engine.readouts import Activations, LogProbability
from anchorlens.engine.rows import shared_length
from anchorlens.errors import AnchorlensError
from anchorlens.example import Example
from anchorlens.patching.layers import answer_pass, sweep
from anchorlens.progress import Progress
from anchorlens.settings import Site
from anchorlens.text.positions import token_labels


def knockout_windows(engine: Engine, example: Example, width: int) -> pd.DataFrame:
    """One row for each layer, knocking out the `width` layers round it. Windows shrink at the ends."""
    layers = range(engine.adapter.n_layers)
    windows = [layers[max(centre - (width - 1) // 2, 0) : centre + width // 2 + 1] for centre in layers]
    before, *after = _probabilities(engine, example, Block(example.blocked_positions, engine.mode), windows)
    rows = [(layer, windows[layer][0], windows[layer][-1], before, after[layer]) for layer in layers]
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
    engine: Engine, example: Example, donor: Sequence[int] | None, site: Site, progress: Progress
) -> pd.DataFrame:
    """Patch each layer and prompt position alone, with the donor's activation or with zeros."""
    adapter, own = engine.adapter, example.token_ids[: example.prompt_length]
    labels, layers = token_labels(adapter.tokenizer, own), range(adapter.n_layers)
    shared = first = min(example.question_positions, default=1)
    values = dict.fromkeys(range(first, len(own)), torch.zeros(adapter.n_layers, 1, adapter.d_model))
    if donor is not None:
        matched = align(own, donor, (labels, token_labels(adapter.tokenizer, donor)))
        [found] = engine.run(
            [Pass(tuple(donor), read=tuple(matched.values()))], Activations(site, layers=layers)
        )
        values, shared = dict(zip(matched, found.split(1, dim=1), strict=False)), shared_length([own, donor])
    clean, rows = float(engine.run([answer_pass(example)], LogProbability())[0].exp()), []
    with progress.bar("Patching", len(values), "position") as bar:
        # Show the question, and of a long shared prefix only its last tokens.
        for position in range(max(min(first, shared) - 4, 0) if donor is not None else first, len(own)):
            # Before the prompts differ their activations are the same, and a patch changes nothing.
            before, after = clean, [clean if position < shared else float("nan")] * len(layers)
            if position in values:
                edit = Overwrite(site, (position,), dict(enumerate(values[position])))
                before, *after = _probabilities(engine, example, edit, [[layer] for layer in layers])
                bar.update()
            rows += [(layer, position, labels[position], before, after[layer]) for layer in layers]
    return pd.DataFrame(rows, columns=["layer", "position", "token", "before", "after"])


def _probabilities(
    engine: Engine, example: Example, edit: Edit, windows: Sequence[Sequence[int]]
) -> list[float]:
    return sweep(engine, [answer_pass(example, edit)], windows, LogProbability())[0].exp().tolist()

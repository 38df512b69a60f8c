"""Cutting work into shards. The cache finds a shard only if it is cut the same way again."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorlens.core.example import SENTENCE, parent_id
from anchorlens.core.results import Record
from anchorlens.core.settings import Settings
from anchorlens.data.question import Question
from anchorlens.engine.decoding import usual_length
from anchorlens.engine.memory import Sizes

Shards = list[list[int]]

SHARD_SIZE = 384
SMALL_SHARD = 64  # for work that holds the activations of whole spans
_BYTES_A_TOKEN = 4


class TokenCounts(NamedTuple):
    """The mean tokens of a row's parts."""

    question: float
    context: float
    response: float


def split_into_shards(rows: Iterable[Any], size: int | None = None) -> Shards:
    """The indices of questions or examples, in equal shards. Sorting brings shared prefixes together."""
    rows = list(rows)
    if are_sentences(rows):
        return _by_passage(rows, size or SHARD_SIZE)
    keys = [(row.question, row.id) for row in rows]
    if not keys:
        return []
    order = sorted(range(len(keys)), key=keys.__getitem__)
    n_shards = math.ceil(len(order) / (size or SHARD_SIZE))
    return [shard.tolist() for shard in np.array_split(order, n_shards)]


def are_sentences(rows: Sequence[Any]) -> bool:
    """Older tables lack the column."""
    return any(str(getattr(row, "answer_by", None)) == SENTENCE for row in rows)


def _by_passage(rows: Sequence[Any], size: int) -> Shards:
    """A shard ends where the passage changes. One that grows far too long ends where the response does."""
    keys = [
        (row.context if isinstance(row.context, str) else row.question, parent_id(row.id)) for row in rows
    ]
    shards: Shards = [[]]
    previous = None
    for index in sorted(range(len(rows)), key=lambda index: (keys[index], rows[index].id)):
        if previous and keys[index] != previous:
            most = size if keys[index][0] != previous[0] else max(4 * size, SHARD_SIZE)
            if len(shards[-1]) >= most:
                shards.append([])
        shards[-1].append(index)
        previous = keys[index]
    return shards


def _sentences_that_fit(questions: Sequence[Question], settings: Settings, capacity: int) -> int:
    """With room for both knockouts of each response, and for a passage that is far longer than the mean."""
    responses = {parent_id(question.id): question for question in questions}
    n_responses = capacity / (3 * sum(guess_tokens(list(responses.values()), settings)))
    return math.ceil(n_responses * len(questions) / len(responses))


def shard_size(questions: Sequence[Question], settings: Settings, capacity: int) -> int:
    """Long rows get smaller shards, so that what answering computes is still in the KV cache for the knockouts."""
    if are_sentences(questions):
        return min(_sentences_that_fit(questions, settings, capacity), SHARD_SIZE)
    return min(math.ceil(capacity / sum(guess_tokens(questions, settings))), SHARD_SIZE)


def largest_shard_size(questions: Sequence[Question], settings: Settings, sizes: Sizes, n_copies: int) -> int:
    """As many rows as a GPU's free memory takes, but few enough that each of the model's copies gets a shard."""
    question, context, response = guess_tokens(questions, settings)
    # A knockout computes the question and the response again, and every response may run to its limit.
    row_tokens = context + 2 * (question + max(response, settings.max_new_tokens or 1))
    share = max(math.ceil(len(questions) / n_copies), SHARD_SIZE)
    if are_sentences(questions):
        return min(_sentences_that_fit(questions, settings, sizes.capacity), sizes.rows, share)
    return min(math.ceil(sizes.capacity / row_tokens), sizes.rows, share)


def recorded_shard_sizes(record: Record | None) -> dict[str, int]:
    """Those of the finished sets, and those that were chosen by free memory before any work."""
    if record is None:
        return {}
    finished = {name: entry.get("shard_size", SHARD_SIZE) for name, entry in record["datasets"].items()}
    return record.get("shard_sizes", {}) | finished


def guess_tokens(questions: Sequence[Question], settings: Settings) -> TokenCounts:
    """From the texts' lengths, with no tokenizer."""

    def tokens(text: str | None) -> float:
        return len((text or "").encode(errors="replace")) / _BYTES_A_TOKEN

    def counts(row: Question) -> TokenCounts:
        response_ids = row.response_ids or (row.token_ids or ())[row.prompt_length :]
        response = len(response_ids) or tokens(row.response) or usual_length(settings.max_new_tokens or 1)
        question = " ".join([row.question, *(row.choices or ())])
        return TokenCounts(tokens(question), tokens(row.context), response)

    if not questions:
        return TokenCounts(1, 0, 1)
    return TokenCounts(*np.mean([counts(row) for row in questions], axis=0).tolist())

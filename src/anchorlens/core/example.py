"""One row of a study, and the table that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

import pandas as pd

from anchorlens.core.errors import check_choice
from anchorlens.core.settings import Position, Span

UNSET = -1  # null in the table

# Two values of `answer_by`, for examples whose answer is a sentence of a long response, or a whole statement.
SENTENCE = "sentence"
STATEMENT = "statement"
# A sentence has these beside the fields: its response's id, its characters there, and those that are marked wrong.
SENTENCE_COLUMNS = ("parent_id", "start", "end", "wrong_starts", "wrong_ends")


def sentence_id(parent_id: str, number: int) -> str:
    return f"{parent_id}:{number}"


def parent_id(sentence_id: str) -> str:
    return sentence_id.rpartition(":")[0]


@dataclass(frozen=True, kw_only=True)
class Example:
    """A question, its response and their tokens. The fields are the columns of `Study.examples`."""

    dataset: str = ""
    id: str = ""
    question: str
    answers: tuple[str, ...] = ()
    response: str | None = None
    answer: str | None = None
    correct: bool | None = None
    truncated: bool = False
    retokenized: bool = False
    skipped: str | None = None
    subject: str | None = None
    property: str | None = None
    relation: str | None = None
    context: str | None = None
    group: str | None = None
    popularity: float | None = None
    mean_logprob: float | None = None
    min_logprob: float | None = None
    entropy: float | None = None
    fold: int = UNSET
    prompt_length: int = UNSET
    question_start: int = UNSET
    question_length: int = UNSET
    probe_position: int = UNSET
    token_ids: tuple[int, ...] = ()
    question_positions: tuple[int, ...] = ()
    subject_positions: tuple[int, ...] = ()
    property_positions: tuple[int, ...] = ()
    context_positions: tuple[int, ...] = ()
    blocked_positions: tuple[int, ...] = ()
    random_positions: tuple[int, ...] = ()
    answer_positions: tuple[int, ...] = ()
    subject_visible: bool | None = None
    repeat_positions: tuple[int, ...] = ()
    restated_positions: tuple[int, ...] = ()
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()
    label_by: str | None = None
    answer_by: str | None = None
    span_disagrees: bool | None = None
    checksums: str | None = None
    fold_group: str | None = None
    choices: tuple[str, ...] = ()

    def probed_tokens(self) -> tuple[int, ...]:
        """The tokens up to the probed one. Later ones cannot change what the probe reads."""
        return self.token_ids[: self.probe_position + 1]

    def read_positions(self, position: Position) -> tuple[int, ...]:
        """Those whose mean the probe reads, under the run's `position`."""
        if position == "mean":
            return tuple(self.span("answer"))
        return (self.probe_position,)

    def prompt_ids(self) -> tuple[int, ...]:
        return self.token_ids[: self.prompt_length]

    def own_start(self) -> int:
        """The position of the example's own first token. Those before it are the prompt that all examples share."""
        return max(min([self.question_start, *self.context_positions[:1]]), 0)

    def span(self, name: Span | Sequence[Span]) -> list[int]:
        """The positions of one span or several, among `probed_tokens`."""
        whole: Sequence[int] = range(self.question_start, self.question_start + self.question_length)
        exact = self.question_positions
        if whole and len(exact) == len(whole) and exact[0] == whole[0]:
            # Positions that the user gave may be all that is known of the question, and may have gaps.
            whole = exact
        positions: set[int] = set()
        for span in span_names(name):
            if span == "last_prompt_token":
                positions.add(self.prompt_length - 1)
            elif span == "whole_question":
                positions.update(whole)
            else:
                positions.update(getattr(self, f"{span}_positions"))
        return sorted(position for position in positions if position <= self.probe_position)


OUR_COLUMNS = tuple(field.name for field in fields(Example))  # any other is the user's own


def span_names(spans: Span | Sequence[Span], what: str = "span") -> tuple[Span, ...]:
    """One span or several, checked."""
    names = tuple(spans) if isinstance(spans, list | tuple) and spans else (spans,)
    for name in names:
        check_choice(what, name, get_args(Span))
    return names


_DTYPES: dict[object, object] = {
    str: "string",
    str | None: "string",
    bool: bool,
    bool | None: "boolean",
    float | None: float,
}


def to_table(examples: Sequence[Example]) -> pd.DataFrame:
    columns = {}
    for field in fields(Example):
        cells = [getattr(example, field.name) for example in examples]
        if field.type is int:
            numbers = [None if cell == UNSET else cell for cell in cells]
            columns[field.name] = pd.Series(numbers, dtype="Int64")
        elif field.type in _DTYPES:
            columns[field.name] = pd.Series(cells, dtype=_DTYPES[field.type])
        else:
            columns[field.name] = pd.Series([list(cell) for cell in cells], dtype=object)
    return pd.DataFrame(columns)


def kind_of(table: pd.DataFrame) -> str | None:
    """SENTENCE or STATEMENT if any of the examples is one, and None for short answers."""
    kinds = set(table["answer_by"].dropna()) if "answer_by" in table else set()
    return next((kind for kind in (SENTENCE, STATEMENT) if kind in kinds), None)


def kinds_of(table: pd.DataFrame) -> dict[str, str | None]:
    """The same for each data set."""
    return {str(name): kind_of(rows) for name, rows in table.groupby("dataset", sort=False)}


def shared_kind(table: pd.DataFrame) -> str | None:
    """The kind that all data sets have, if they have the same."""
    kinds = set(kinds_of(table).values())
    return kinds.pop() if len(kinds) == 1 else None


def from_table(table: pd.DataFrame) -> list[Example]:
    rows: list[dict[Any, Any]] = [{} for _ in range(len(table))]
    for name, column in table.filter(OUR_COLUMNS).items():
        for values, cell, is_known in zip(rows, column.tolist(), column.notna().tolist(), strict=True):
            if is_known:  # a null leaves the field at its default
                values[name] = tuple(cell) if isinstance(cell, list) else cell
    return [Example(**values) for values in rows]

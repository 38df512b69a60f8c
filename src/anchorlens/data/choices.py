"""Multiple choice: gold answers and responses that are an index or a letter become the choice's text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

from anchorlens.data import cells
from anchorlens.data.question import Question
from anchorlens.data.table import plain
from anchorlens.errors import DataError

Labelled = dict[str, str]  # a choice's own label, or else its letter -> its text
Readings = dict[str, Callable[[Labelled], Sequence[str]]]

# The names that each reading gives to a row's choices.
_READINGS: Readings = {
    "text": lambda choices: [text.casefold() for text in choices.values()],
    "letter": lambda choices: [label.casefold() for label in choices],
    "place": lambda choices: list(ascii_lowercase[: len(choices)]),
    "index from 0": lambda choices: [str(at) for at in range(len(choices))],
    "index from 1": lambda choices: [str(at + 1) for at in range(len(choices))],
}
_INDICES = ("index from 0", "index from 1")


def labelled(value: Any) -> Labelled:
    """From a list of texts or of {label, text}, the hub's two parallel lists, {"A": text}, or "a|b"."""
    value = cells.unpacked(value)
    if isinstance(value, dict) and "text" in value:
        texts = cells.native(value["text"])
        value = dict(zip(cells.native(value.get("label", ascii_lowercase)), texts, strict=False))
    elif not isinstance(value, dict):
        items = value if isinstance(value, list | tuple) else cells.exact_text(value).split("|")
        if len(items) > len(ascii_lowercase):
            raise DataError(
                f"there are {len(items)} choices, and only {len(ascii_lowercase)} letters for them."
            )
        objects = [item if isinstance(item, dict) else {"text": item} for item in items]
        pairs = zip(ascii_lowercase, objects, strict=False)
        value = {item.get("label", letter): item.get("text", item) for letter, item in pairs}
    if any(len(str(label)) > 2 for label in value):  # a column of other options, such as a temperature
        return {}
    texts = {str(label): cells.text(text) or "" for label, text in value.items()}
    while texts and not texts[last := next(reversed(texts))]:
        del texts[last]
    return texts if len(texts) > 1 else {}


def with_choices(
    questions: list[Question], choices: list[Labelled], gold_column: str, notes: list[str], *, are_texts: bool
) -> list[Question]:
    """One reading is chosen for the whole column, since "2" may be an index in one row and a choice in the next."""
    golds = [(gold, own) for row, own in zip(questions, choices, strict=True) if own for gold in row.answers]
    best = "text" if are_texts else _best_reading(golds, plain(gold_column), notes)
    open_ended = [
        "" if row.token_ids or row.response_ids or row.answer_span else row.response or ""
        for row in questions
    ]
    said = [(text, own) for text, own in zip(open_ended, choices, strict=True) if own and text.strip()]
    fits = {name: all(_read(name, *pair) for pair in said) for name in ("text", *_INDICES)}
    base = best if best in _INDICES else _INDICES[fits[_INDICES[1]] and not fits[_INDICES[0]]]
    all_indices, indexed, read = fits[base] and (best == base or not fits["text"]), 0, []
    for row, own, response in zip(questions, choices, open_ended, strict=True):
        order = (best, "text", "letter", "place", base)
        texts = [next(filter(None, (_read(name, gold, own) for name in order)), None) for gold in row.answers]
        if own and row.answers and not any(texts):
            row = replace(row, skipped=row.skipped or "the gold answer is none of the choices")
        answers = tuple(dict.fromkeys(text or gold for text, gold in zip(texts, row.answers, strict=True)))
        # Among numbers, a response of 3 may just be a wrong answer.
        may_be_index = all_indices or not any(re.search(r"\d", text) for text in own.values())
        if may_be_index and (text := _read(base, response, own)):
            row, indexed = replace(row, response=text), indexed + 1
        read.append(replace(row, answers=answers, choices=tuple(own.values()) or None))
    if indexed:
        notes.append(f"Responses that are an {base} were replaced by their choice's text: {indexed:,}.")
    return read


def _read(reading: str, name: str, choices: Labelled) -> str | None:
    if reading == "text" and name in choices.values():  # "Co" and "CO" may both be there
        return name
    name = name.strip().casefold()
    if reading != "text":
        name = re.sub(r"^\(|[.)]$", "", name)
        with suppress(ValueError):
            name = f"{float(name):g}"
    return dict(zip(_READINGS[reading](choices), choices.values(), strict=False)).get(name)


def _best_reading(golds: list[tuple[str, Labelled]], column: str, notes: list[str]) -> str:
    read = {name: [_read(name, *pair) for pair in golds] for name in _READINGS}
    counts = {name: sum(map(bool, texts)) for name, texts in read.items()}
    tied = [name for name in _READINGS if counts[name] == max(counts.values())]
    if re.search("index|idx|key", column) and tied != ["text"]:
        tied = [name for name in tied if name != "text"]
    best, *rivals = [name for name in tied if name == tied[0] or read[name] != read[tied[0]]]
    if best == "text" and rivals and "text" not in column:
        raise DataError(
            f"every gold answer could be a choice's text or its {rivals[0]}, such as {golds[0][0]!r}. "
            "Say which: name the column answer_key for an index or a letter, or answer_text for the text."
        )
    if best in _INDICES:
        doubt = " None is 0: if yours count from 1, write letters instead." if rivals else ""
        notes.append(f"Each gold answer was read as an {best}, so {golds[0][0]} is {read[best][0]!r}.{doubt}")
    return best

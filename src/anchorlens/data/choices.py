"""Multiple choice: gold answers and responses that are an index or a letter become the choice's text."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.question import Question
from anchorlens.data.table import plain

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
_NUMBER = re.compile(r"(?i)\d|\b(zero|one|two|three|four|five|six|seven|eight|nine|ten)\b")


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


def are_choices(questions: list[Question], choices: list[Labelled], *, bare: bool) -> bool:
    """Whether the gold answers bear out a guess from a column's name. `bare` columns, A and B, can be anything."""
    golds = [(row.answers, own) for row, own in zip(questions, choices, strict=True) if own and row.answers]
    readings = ("letter", *["text"] * (max(map(len, choices)) > 2)) if bare else _READINGS
    fitting = sum(
        any(_read(name, gold, own) for name in readings for gold in answers) for answers, own in golds
    )
    return fitting >= 0.9 * max(len(golds), 1) if bare else 2 * fitting >= len(golds)


def with_choices(
    questions: list[Question], choices: list[Labelled], gold_column: str, notes: list[str], *, are_texts: bool
) -> list[Question]:
    """One reading is chosen for the whole column, since "2" may be an index in one row and a choice in the next."""
    golds = [(gold, own) for row, own in zip(questions, choices, strict=True) if own for gold in row.answers]
    best = "text" if are_texts else _best_reading(golds, plain(gold_column), notes)
    read = [
        _with_gold(row, own, best, notes) if own else row for row, own in zip(questions, choices, strict=True)
    ]
    return read if are_texts else _with_responses(read, choices, best, notes)


def _with_gold(row: Question, choices: Labelled, best: str, notes: list[str]) -> Question:
    """A row that the column's reading does not fit may be written another way."""
    others = [] if best in _INDICES or _has_numbers(choices) else [_INDICES[0]]
    found = []
    for gold in row.answers:
        name = next(
            (name for name in (best, "text", "letter", "place", *others) if _read(name, gold, choices)), None
        )
        found.append(name and _read(name, gold, choices))
        notes += [f"Gold answers that are a bare number were read as an {name}."] * (name in others)
    reason = "the gold answer is none of the choices" if found and not any(found) else None
    answers = tuple(dict.fromkeys(text or gold for text, gold in zip(found, row.answers, strict=True)))
    return replace(row, answers=answers, choices=tuple(choices.values()), skipped=row.skipped or reason)


def _with_responses(
    questions: list[Question], choices: list[Labelled], best: str, notes: list[str]
) -> list[Question]:
    """The model sees the letters A, B, C. A response that names its choice another way becomes that choice's text."""
    given = {
        at: (row.response, choices[at])
        for at, row in enumerate(questions)
        if row.response and choices[at] and not (row.token_ids or row.response_ids or row.answer_span)
    }
    fits = {name: all(_read(name, *pair) for pair in given.values()) for name in ("text", *_INDICES)}
    index = best if best in _INDICES else _INDICES[fits[_INDICES[1]] and not fits[_INDICES[0]]]
    if given and fits["text"] and fits[index]:
        notes.append("Every response could be a choice's text or its index. They were read as text.")
    read, changed = list(questions), Counter[str]()
    for at, (response, own) in given.items() if not fits["text"] else ():
        readings = ["letter"] * (list(_READINGS["letter"](own)) != list(_READINGS["place"](own)))
        # Among numbers, a response of 3 may just be a wrong answer.
        readings += [index] * (fits[index] or not _has_numbers(own))
        if name := next((name for name in readings if _read(name, response, own)), None):
            read[at] = replace(read[at], response=_read(name, response, own))
            changed["the file's own label" if name == "letter" else f"an {name}"] += 1
    notes += [
        f"Responses that are {kind} were replaced by their choice's text: {n:,}."
        for kind, n in changed.items()
    ]
    return read


def _has_numbers(choices: Labelled) -> bool:
    return any(_NUMBER.search(text) for text in choices.values())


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

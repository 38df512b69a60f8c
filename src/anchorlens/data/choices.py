"""Multiple choice: gold answers and responses that are an index or a letter become the choice's text."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.question import Question
from anchorlens.data.table import plain, shown

Labelled = dict[str, str]  # a choice's own label, or else its letter -> its text
Readings = dict[str, Callable[[Labelled], Sequence[str]]]

# A reading is a way in which a file may refer to choices. Each gives the names of a row's choices, in order.
_READINGS: Readings = {
    "text": lambda choices: [text.casefold() for text in choices.values()],
    "letter": lambda choices: [label.casefold() for label in choices],
    "place": lambda choices: list(ascii_lowercase[: len(choices)]),
    "letter and text": lambda choices: [f"{label} {text}".casefold() for label, text in choices.items()],
    "index from 0": lambda choices: [str(index) for index in range(len(choices))],
    "index from 1": lambda choices: [str(index + 1) for index in range(len(choices))],
}
_INDICES = ("index from 0", "index from 1")
_ROMAN = ("I", "II", "III", "IV", "V", "VI")
# "(A)5", "[A] 5", "A) 5", "a: 5", "A.5", "**Option A:** 5" and "1. Lima", but not "1.5", "1:30", "1 - 2" or "A.D.".
_LETTERED = re.compile(
    r"(?s)(?!\d ?[-–:] \d$|[a-z] - [a-z]$)(?:\*\*)?(?:(?:Option|Choice) )?[(\[（]?"
    r"(?P<mark>[A-Za-z]|\d\d?|(?i:i[iv]i?|vi))"
    r"(?:[ .]?[)\]）][.:]?|[：、．\t]|[.:](?=\s|\*\*)| ?[-–] |(?<=[A-Z])[.:](?![A-Za-z](?:\.|$)))"
    r"(?:\*\*)?\s*(?P<text>\S.*)"
)
_LIKE_INITIAL = re.compile(r"\w+ ?[.–-] ?[^\W\d]")
_JOINS_LETTERS = re.compile(r"(?i)(and|or|only)\b|[&,]")  # as in "(a) and (b)"
_NUMBER = re.compile(r"(?i)\d|\b(zero|one|two|three|four|five|six|seven|eight|nine|ten)\b")


def labelled(value: Any) -> Labelled:
    """A row's choices, from a list of texts or of {label, text}, two parallel lists, {"A": text}, or "a|b"."""
    value = cells.unpacked(value)
    if isinstance(value, dict) and "text" in value:
        texts = cells.native(value["text"])
        labels = cells.native(value.get("label", ascii_lowercase))
        value = dict(zip(labels, texts, strict=False))
    elif not isinstance(value, dict):
        listed = value if isinstance(value, list | tuple) else cells.exact_text(value).split("|")
        if len(listed) > len(ascii_lowercase):
            raise DataError(
                f"there are {len(listed)} choices, and only {len(ascii_lowercase)} letters for them."
            )
        objects = [choice if isinstance(choice, dict) else {"text": choice} for choice in listed]
        pairs = zip(ascii_lowercase, objects, strict=False)
        value = {choice.get("label", letter): choice.get("text", choice) for letter, choice in pairs}
    if any(len(str(label)) > 2 for label in value):  # a column of other options, such as a temperature
        return {}
    texts = {str(label): cells.text(text) or "" for label, text in value.items()}
    # A row with fewer choices than the others ends in empty ones.
    while texts and not next(reversed(texts.values())):
        texts.popitem()
    return texts if len(texts) > 1 else {}


def without_letters(questions: list[Question], choices: list[Labelled], notes: list[str]) -> list[Labelled]:
    """The choices without letters or numbers of their own, since ours are put before them."""
    matches = list(map(_own_letters, choices))
    lettered = {match[0] for row_matches in matches for match in row_matches}
    is_usual = 2 * sum(map(bool, matches)) > sum(map(bool, choices))
    stripped = list(choices)
    for index, (question, row_matches) in enumerate(zip(questions, matches, strict=True)):
        if not row_matches:
            continue
        texts = [match["text"] for match in row_matches]
        marks = [match["mark"] for match in row_matches]
        # "A. Lincoln" and "B. Obama" may be names. It takes the rest of the file, or the gold answer, to tell.
        may_be_names = all(_LIKE_INITIAL.match(match[0]) for match in row_matches)
        if may_be_names and set(question.answers).isdisjoint(texts):
            is_weak_sign = len(lettered) == 2 or (len(lettered) == len(marks) and marks != sorted(marks))
            if not is_usual or (is_weak_sign and not lettered.isdisjoint(question.answers)):
                continue
        labels = list(choices[index]) if _has_own_labels(choices[index]) else marks
        stripped[index] = dict(zip(labels, texts, strict=True))
    if count := sum(new is not old for new, old in zip(stripped, choices, strict=True)):
        notes.append(f"The choices' own letters or numbers were taken off, in {count:,} of the rows.")
    return stripped


def _own_letters(choices: Labelled) -> list[re.Match[str]]:
    """Each choice's mark and text, if all have marks that make up one series. They may have been shuffled."""
    matches = list(filter(None, map(_LETTERED.fullmatch, choices.values())))
    marks = {match["mark"].upper() for match in matches}
    count = len(choices)
    series: list[Iterable[object]] = [
        ascii_uppercase,
        "FGHJK",
        _ROMAN,
        range(count),
        range(1, count + 1),
        choices,
    ]
    is_series = any(marks == {str(mark).upper() for mark in islice(part, count)} for part in series)
    if len(marks) < count or not is_series or all(_JOINS_LETTERS.match(match["text"]) for match in matches):
        return []
    return matches


def with_classes_as_letters(
    questions: list[Question], choices: list[Labelled], names: list[str], notes: list[str]
) -> list[Question]:
    """Gold classes that do not name the choices, such as choice1 or opa, stand for them in order."""
    if len(names) < max(map(len, choices)) or all(len(name) == 1 and name.isalpha() for name in names):
        return questions
    pairs = list(zip(questions, choices, strict=True))
    stem = names[0][:-1]
    if any(names == [f"{stem}{first + index}" for index in range(len(names))] for first in (0, 1)):
        are_texts = all(set(names) >= set(row.values()) for row in choices)
    else:
        named = [
            gold.casefold() in str(row).casefold() for question, row in pairs for gold in question.answers
        ]
        are_texts = 2 * sum(named) >= len(named) or len(names) > max(map(len, choices))
    if are_texts:
        return questions
    notes.append(f"The gold classes {shown(names)} were read as the choices in order.")
    resolved = []
    for question, row_choices in pairs:
        letters = dict(zip(names, row_choices, strict=False))
        answers = tuple(letters.get(gold, gold) for gold in question.answers)
        resolved.append(replace(question, answers=answers))
    return resolved


def are_choices(questions: list[Question], choices: list[Labelled], *, bare: bool) -> bool:
    """Whether the gold answers fit a column that only its name suggests as the choices.

    `bare` columns, named A, B and so on, can hold anything, so nearly all rows must fit.
    """
    if not bare:
        readings = list(_READINGS)
    elif max(map(len, choices)) > 2:
        readings = ["letter", "text", "letter and text"]
    else:
        readings = ["letter", "letter and text"]
    fits = []
    for row, row_choices in zip(questions, choices, strict=True):
        if row_choices and row.answers:
            fits.append(
                any(_read(reading, gold, row_choices) for reading in readings for gold in row.answers)
            )
    if bare:
        return sum(fits) >= 0.9 * max(len(fits), 1)
    return 2 * sum(fits) >= len(fits)


def with_choices(
    questions: list[Question], choices: list[Labelled], gold_column: str, notes: list[str], *, are_texts: bool
) -> list[Question]:
    """One reading is chosen for the whole column, since "2" may be an index in one row and a choice in the next."""
    pairs = list(zip(questions, choices, strict=True))
    golds = [(gold, row_choices) for row, row_choices in pairs if row_choices for gold in row.answers]
    best = "text" if are_texts else _best_reading(golds, plain(gold_column), notes)
    resolved = [
        _with_gold(row, row_choices, best, notes) if row_choices else row for row, row_choices in pairs
    ]
    return resolved if are_texts else _with_responses(resolved, choices, best, notes)


def _with_gold(row: Question, choices: Labelled, best: str, notes: list[str]) -> Question:
    """The row with its gold answers as the choices' text. If the `best` reading does not fit, the others are tried."""
    last_resort = [] if best in _INDICES or _has_numbers(choices) else [_INDICES[0]]
    readings = [best, "text", "letter", "place", "letter and text", *last_resort]
    texts = []
    for gold in row.answers:
        reading = _first_fitting(readings, gold, choices)
        texts.append(_read(reading, gold, choices) if reading else None)
        if reading in last_resort:
            notes.append(f"Gold answers that are a bare number were read as an {reading}.")
    reason = "the gold answer is none of the choices" if texts and not any(texts) else None
    answers = tuple(dict.fromkeys(text or gold for text, gold in zip(texts, row.answers, strict=True)))
    return replace(row, answers=answers, choices=tuple(choices.values()), skipped=row.skipped or reason)


def _with_responses(
    questions: list[Question], choices: list[Labelled], best: str, notes: list[str]
) -> list[Question]:
    """The model sees the letters A, B, C. A response that names its choice another way becomes that choice's text."""
    given = {
        index: (row.response, choices[index])
        for index, row in enumerate(questions)
        if row.response and choices[index] and not (row.token_ids or row.response_ids or row.answer_span)
    }
    fits_all = {}
    for name in ("text", "letter", *_INDICES):
        fits_all[name] = all(_read(name, response, row_choices) for response, row_choices in given.values())
    if best in _INDICES:
        index_reading = best
    elif fits_all["index from 1"] and not fits_all["index from 0"]:
        index_reading = "index from 1"
    else:
        index_reading = "index from 0"
    resolved = list(questions)
    if fits_all["text"]:
        if given and fits_all[index_reading]:
            notes.append("Every response could be a choice's text or its index. They were read as text.")
        return resolved
    replaced = Counter[str]()
    for index, (response, row_choices) in given.items():
        readings = []
        if _has_own_labels(row_choices) and (fits_all["letter"] or not fits_all[index_reading]):
            readings += ["letter", "letter and text"]
        # Among numbers, a response of 3 may just be a wrong answer.
        if fits_all[index_reading] or not _has_numbers(row_choices):
            readings.append(index_reading)
        if reading := _first_fitting(readings, response, row_choices):
            resolved[index] = replace(resolved[index], response=_read(reading, response, row_choices))
            kind = "the file's own label" if reading.startswith("letter") else f"an {reading}"
            replaced[kind] += 1
    for kind, count in replaced.items():
        notes.append(f"Responses that are {kind} were replaced by their choice's text: {count:,}.")
    return resolved


def _first_fitting(readings: list[str], name: str, choices: Labelled) -> str | None:
    return next((reading for reading in readings if _read(reading, name, choices)), None)


def _has_own_labels(choices: Labelled) -> bool:
    return _READINGS["letter"](choices) != _READINGS["place"](choices)


def _has_numbers(choices: Labelled) -> bool:
    return any(_NUMBER.search(text) for text in choices.values())


def _read(reading: str, name: str, choices: Labelled) -> str | None:
    """The text of the choice that `name` refers to under this reading."""
    if reading == "text" and name in choices.values():  # "Co" and "CO" may both be there
        return name
    lettered = _LETTERED.fullmatch(name.strip())
    name = name.strip().casefold()
    if reading == "letter and text":
        name = f"{lettered['mark']} {lettered['text']}".casefold() if lettered else ""
    elif reading != "text":
        name = re.sub(r"^\(|[.)]$", "", name)
        with suppress(ValueError):
            name = f"{float(name):g}"
    text_by_name = dict(zip(_READINGS[reading](choices), choices.values(), strict=False))
    return text_by_name.get(name)


def _best_reading(golds: list[tuple[str, Labelled]], column: str, notes: list[str]) -> str:
    """The reading that fits the most gold answers. The column's name may settle a tie."""
    texts = {name: [_read(name, gold, choices) for gold, choices in golds] for name in _READINGS}
    counts = {name: sum(map(bool, texts[name])) for name in _READINGS}
    tied = [name for name in _READINGS if counts[name] == max(counts.values())]
    if re.search("index|idx|key", column) and tied != ["text"]:
        tied = [name for name in tied if name != "text"]
    best = tied[0]
    rivals = [name for name in tied if texts[name] != texts[best]]
    if best == "text" and rivals and "text" not in column:
        raise DataError(
            f"every gold answer could be a choice's text or its {rivals[0]}, such as {golds[0][0]!r}. "
            "Say which: name the column answer_key for an index or a letter, or answer_text for the text."
        )
    if best in _INDICES:
        doubt = " None is 0: if yours count from 1, write letters instead." if rivals else ""
        notes.append(
            f"Each gold answer was read as an {best}, so {golds[0][0]} is {texts[best][0]!r}.{doubt}"
        )
    return best

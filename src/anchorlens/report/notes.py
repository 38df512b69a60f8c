"""A run's warnings as they follow its summary: one note for each kind, and none about a handful of rows."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from anchorlens.report.quoting import few_names

# A handful is no more than this many rows, and no more than this percentage of its set.
HANDFUL = 10

# What varies between two warnings of one kind: an aside, a quoted text, a list, a number or a layout.
_PARTICULARS = re.compile(
    r"""\(.*?\)|(?<!\w)'.*?'(?!\w)|".*?"|\[.*?\]|-?\d[\d,.e+-]*|(?<=^Recognised as).*"""
)
_FIGURE = re.compile(r"\d+(,\d+)* of \d+(,\d+)*|\d+(\.\d+)?%|(?<=AUC, )\d\.\d+")


class MinorWarning(str):
    """A warning about a handful of rows."""


def about_rows(text: str, count: int, total: int) -> str:
    """The warning about `count` rows of `total`, marked if that is a handful."""
    is_handful = count <= HANDFUL and 100 * count <= HANDFUL * total
    return MinorWarning(text) if is_handful else text


def notes_by_kind(warnings: Iterable[str], sets: Collection[str]) -> list[str]:
    """The first warning of each kind, with the other sets that it goes for.

    Warnings are of one kind if they differ only in their set and their particulars. So those of any analysis are
    merged, with no more to declare than a sentence that opens with the set's name.
    """
    of_kind = defaultdict(list)
    for warning in warnings:
        if not isinstance(warning, MinorWarning):
            name, sentence = _split(warning, sets)
            first_line = sentence.partition("\n")[0]
            of_kind[_PARTICULARS.sub("", first_line) if name else warning].append((name, warning))
    return [_merged(group) for group in of_kind.values()]


def _split(warning: str, sets: Collection[str]) -> tuple[str, str]:
    """The set that a warning opens with, if any, and what it says of it."""
    for name in sorted(sets, key=len, reverse=True):
        rest = warning.removeprefix(name)
        if warning.startswith(name) and rest.startswith((": ", ", ", " has no probe: ")):
            return name, rest.partition(": ")[2]
    return "", warning


def _merged(group: list[tuple[str, str]]) -> str:
    (first_set, first), *others = group
    other_sets = {}
    for name, warning in others:
        if name != first_set:
            figure = _FIGURE.search(warning.removeprefix(name).partition("\n")[0])
            other_sets[name] = f"{name} ({figure[0]})" if figure else name
    additions = []
    if other_sets:
        additions.append(f"Similarly for {few_names(list(other_sets.values()))}.")
    if unnamed := len(others) - len(other_sets):
        additions.append(f"The report has {unnamed} more of this kind.")
    if not additions:
        return first
    separator = "\n" if "\n" in first else " "
    return first + separator + " ".join(additions)

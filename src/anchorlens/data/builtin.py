"""The built-in questions: model-written facts that ship with the package.

Each file `facts/<set>/<relation>.tsv` starts with the question, in which `{}` stands for the subject and
square brackets mark the property. Every other line is a subject, a tab, and its answers joined by `|`.
"""

import re
import unicodedata
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from anchorlens.core.errors import check_choice

BUILTIN_SETS: tuple[str, ...] = ("Countries", "Places", "Science", "Culture")


def builtin_rows(name: str) -> list[dict[str, Any]]:
    """Return one set's rows, with the keys id, question, answers, subject, property and relation.

    Rows come relation by relation, so draw a sample at random rather than from the top.
    """
    check_choice("The built-in set", name, BUILTIN_SETS)
    folder = files("anchorlens.data") / "facts" / name.lower()
    rows: list[dict[str, Any]] = []
    for file in sorted(folder.iterdir(), key=lambda file: file.name):
        if file.name.endswith(".tsv"):
            rows += _relation_rows(file.name.removesuffix(".tsv"), file.read_text(encoding="utf-8"))
    return rows


def _relation_rows(relation: str, text: str) -> Iterator[dict[str, Any]]:
    template, *facts = text.splitlines()
    before, asked_for, after = re.split(r"[\[\]]", template)
    for fact in facts:
        phrase, answers = fact.split("\t")
        # A lower-case article belongs to the sentence ("the Netherlands"), a capital one to a title.
        subject = phrase.removeprefix("the ")
        yield {
            "id": f"{relation}-{_slug(subject)}",
            "question": (before + asked_for + after).format(phrase),
            "answers": answers.split("|"),
            "subject": subject,
            "property": asked_for,
            "relation": relation,
        }


def _slug(subject: str) -> str:
    """Ids come from the subject, not the line number, so that adding a fact changes no other id."""
    plain = unicodedata.normalize("NFKD", subject).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[a-z0-9]+", plain.lower()))

"""Our texts are written for a knockout of the question. Here they are put into the terms of what a run hides."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import pandas as pd

from anchorlens.core.example import STATEMENT, shared_kind
from anchorlens.core.results import Results
from anchorlens.visual.chart import Chart

_USERS_FIELDS = {"dataset", "run", "sets", "colours"}


@dataclass(frozen=True)
class Terms:
    """`hidden` is the noun for what knockout hides. `phrases` are whole ones, which no set's name is likely to hold."""

    hidden: str
    phrases: Mapping[str, str]

    def __call__(self, text: str) -> str:
        if not self.phrases:
            return text

        def translated(match: re.Match[str]) -> str:
            words = self.phrases[match[0]]
            opens_sentence = re.search(r"(^|[.?]\s|\n|“)$", text[: match.start()])
            return words[0].upper() + words[1:] if opens_sentence else words

        longest_first = sorted(self.phrases, key=len, reverse=True)
        return re.sub("|".join(map(re.escape, longest_first)), translated, text)

    @property
    def anchored(self) -> str:
        """What an example is called if knockout flips its verdict."""
        return self.phrases.get("Q-anchored", "Q-anchored")

    def chart(self, chart: Chart) -> Chart:
        return self._within(chart) if self.phrases else chart

    def _within(self, part: Any) -> Any:
        if isinstance(part, str):
            return self(part)
        if type(part) in (list, tuple):
            return type(part)(map(self._within, part))
        if is_dataclass(part) and not isinstance(part, type):
            ours = [field.name for field in fields(part) if field.name not in _USERS_FIELDS]
            return replace(part, **{name: self._within(getattr(part, name)) for name in ours})
        return part


# The paper hid questions, so it found nothing about passages or statements.
_NOT_THE_PAPERS = {"The paper finds": "The paper's idea predicts"}
QUESTION = Terms("question", {})
PASSAGE = Terms(
    "passage",
    {
        "Q-anchored": "passage-anchored",
        "Q-Anchored": "Passage-Anchored",
        "Q-anchored questions": "passage-anchored examples",
        "Q less A": "Passage less A",
        "Question knockout": "Context knockout",
        "from the answer to the question": "from the answer to the passage",
        "hiding the key words": "hiding the passage",
        "hiding other words": "hiding a shuffled copy of it",
        "It claims that a model checks some answers against the question": (
            "It would mean that a model checks some answers against the passage"
        ),
        **_NOT_THE_PAPERS,
    },
)
SUBJECT = Terms(
    "subject",
    {
        "Q-anchored": "subject-anchored",
        "Q-Anchored": "Subject-Anchored",
        "Q-anchored questions": "subject-anchored statements",
        "Q less A": "Subject less A",
        "Question knockout": "Subject knockout",
        "the question's key words": "the statement's subject",
        "carry the question": "carry the subject",
        "the exact question tokens": "the subject's tokens",
        "other tokens of the question": "other tokens of the statement",
        "the key words of another question": "the subject of another statement",
        "from the answer to the question": "from the statement to its subject",
        **_NOT_THE_PAPERS,
    },
)


def terms_for(block: str, examples: pd.DataFrame) -> Terms:
    if block == "context":
        return PASSAGE
    return SUBJECT if shared_kind(examples) == STATEMENT else QUESTION


def terms_of(*runs: Results) -> Terms:
    """Runs that hide different things keep the paper's terms, and their titles say what each hides."""
    first, *others = (terms_for(results.block, results.examples) for results in runs)
    return first if all(terms is first for terms in others) else QUESTION

"""Who finds the answer in a sentence, a reader model or the rules. It is settled once, and recorded."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from anchorlens.core.errors import ModelError
from anchorlens.core.progress import Progress
from anchorlens.core.settings import DEFAULT_READER, Settings
from anchorlens.data.question import Question
from anchorlens.text.answers import answer_of
from anchorlens.text.passages import Passage
from anchorlens.text.reply import read_reply
from anchorlens.text.words import Chars

if TYPE_CHECKING:
    from anchorlens.pipeline.reader_model import Reader
    from anchorlens.pipeline.runner import Runner

# A reader's name, revision and weights. With no name it is the rules, and may say why.
ReaderRecord = dict[str, Any]
RULES: ReaderRecord = {"name": None}


class AnswerReader:
    """It keeps to the choice in the `record` of a run or a detector. `choice` is None until a sentence needs one."""

    def __init__(
        self, settings: Settings, progress: Progress, record: Mapping[str, Any] | None = None
    ) -> None:
        self.settings = settings
        self.progress = progress
        self.choice = recorded_reader(record) if record else None
        if settings.reader == "rules":
            self.choice = RULES

    def settle(self, questions: Iterable[Question]) -> None:
        """Choose now if these rows may need a reader, so that a run cannot change its mind halfway."""
        if self.choice is not None:
            return
        named = self.settings.reader != "auto"
        if not named and not any(map(self._may_need, questions)):
            return
        try:
            self._reader = self._load(self.settings.reader if named else DEFAULT_READER)
            self.choice = self._reader.identity
        except ModelError as error:
            if named:
                raise
            self.choice = RULES | {"reason": str(error)}

    def covers(self, question: Question) -> bool:
        """Whether the reader is for this row. The short prompt's answers are left to the rules."""
        if not self.choice or not self.choice["name"]:
            return False
        return self.settings.reader != "auto" or self._is_free_form(question)

    def read(self, passages: Sequence[Passage], runner: "Runner | None" = None) -> list[Chars | None]:
        """The answer in each passage. With a `runner` it goes through the cache."""
        if runner is None or not passages:
            return [self._read(passage) for passage in passages]
        from anchorlens.pipeline.reader_task import cached_spans  # `label` by the rules needs no torch

        assert self.choice is not None
        return cached_spans(runner, self.choice["weights"], self._read, passages)

    def _read(self, passage: Passage) -> Chars | None:
        return self._reader.read(passage)

    def _is_free_form(self, question: Question) -> bool:
        return self.settings.chat or question.has_response

    def _may_need(self, question: Question) -> bool:
        if question.skipped or question.answer_span or question.kind or not self._is_free_form(question):
            return False
        if question.response is None:
            return not question.answer_positions
        answer = answer_of(read_reply(question.question, question.response, question.choices))
        return answer is not None and answer.open

    @cached_property
    def _reader(self) -> "Reader":
        assert self.choice is not None
        remedy = "Make it available again, or start afresh in a new folder."
        try:
            reader = self._load(self.choice["name"], self.choice["revision"])
        except ModelError as error:
            raise ModelError(f"{error} It is the reader that this work began with. {remedy}") from error
        if reader.identity["weights"] != self.choice["weights"]:
            raise ModelError(
                f"{self.choice['name']} is no longer the reader that this work began with. {remedy}"
            )
        return reader

    def _load(self, name: str, revision: str | None = None) -> "Reader":
        from anchorlens.pipeline.reader_model import Reader

        self.progress.say(f"Loading the reader, {name}")
        return Reader(name, revision)


def recorded_reader(record: Mapping[str, Any]) -> ReaderRecord | None:
    """The choice of a run or a detector. One from before there were readers keeps to the rules."""
    return record.get("reader", RULES)


def about_reader(choice: ReaderRecord | None) -> list[str]:
    if not (choice and "reason" in choice):
        return []
    return [
        "The reader could not be loaded, so rules found the answers in sentences, and they misplace more of them. "
        f"{choice['reason']}"
    ]

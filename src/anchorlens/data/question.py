"""One row of input, whatever file or table it came from."""

import builtins
from dataclasses import dataclass

from anchorlens.core.example import SENTENCE, STATEMENT


@dataclass(frozen=True, kw_only=True)
class Question:
    """A question, its gold answers, and whatever else the user already has for it."""

    id: str
    question: str
    answers: tuple[str, ...] = ()
    choices: tuple[str, ...] | None = None  # shown to the model; a gold answer is one of their texts
    subject: str | None = None
    property: str | None = None
    relation: str | None = None
    popularity: float | None = None
    context: str | None = None
    fold_group: str | None = None  # rows that share one stay in one fold

    # Each of these replaces a step of ours.
    response: str | None = None
    correct: bool | None = None
    answer_span: str | None = None  # the words of the response that answer
    response_ids: tuple[int, ...] | None = None
    token_ids: tuple[int, ...] | None = None  # prompt, then response
    prompt_length: int | None = None
    question_positions: tuple[int, ...] | None = None
    answer_positions: tuple[int, ...] | None = None
    # For a long answer, in the characters of its response. A run makes a row of each sentence, at `answer_chars`.
    wrong_spans: tuple[tuple[int, int], ...] | None = None
    sentence_spans: tuple[tuple[int, int], ...] | None = None
    answer_chars: tuple[int, int] | None = None
    # These three are set when a run's own examples are read back.
    # The spans, "question" or "answer", whose positions were computed from their words and not set by the user.
    words_win: tuple[str, ...] = ()
    # Who gave the label and the exact answer in that run. None if the user has changed them since.
    # `answer_by` also marks a sentence or a statement.
    label_by: str | None = None
    answer_by: str | None = None

    skipped: str | None = None  # why the row cannot be used; it is kept so that it is counted

    @builtins.property
    def has_response(self) -> bool:
        return self.response is not None or bool(self.response_ids or self.token_ids)

    @builtins.property
    def kind(self) -> str | None:
        """SENTENCE or STATEMENT, and None for a question with a short answer."""
        return self.answer_by if self.answer_by in (SENTENCE, STATEMENT) else None

    def given(self) -> dict[str, object]:
        """The fields that the row has. Leaving out the others keeps saved runs' hashes when a field is added."""
        ours = ("words_win", "label_by", "answer_by")
        return {name: value for name, value in vars(self).items() if value is not None and name not in ours}

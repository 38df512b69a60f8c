"""One row of input, whatever file or table it came from."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Question:
    """A question, its gold answers, and whatever else the user already has for it."""

    id: str
    question: str
    answers: tuple[str, ...] = ()
    subject: str | None = None
    property: str | None = None
    relation: str | None = None
    popularity: float | None = None
    context: str | None = None

    # Each of these replaces a step of ours.
    response: str | None = None
    correct: bool | None = None
    answer_span: str | None = None  # the words of the response that answer
    response_ids: tuple[int, ...] | None = None
    token_ids: tuple[int, ...] | None = None  # prompt, then response
    prompt_length: int | None = None
    question_positions: tuple[int, ...] | None = None
    answer_positions: tuple[int, ...] | None = None
    # For a run's own examples: "question" or "answer", if those positions only follow from the words.
    words_win: tuple[str, ...] = ()

    skipped: str | None = None  # why the row cannot be used; it is kept so that it is counted

    def given(self) -> dict[str, object]:
        """The fields that the row has. Leaving out the others keeps saved runs' hashes when a field is added."""
        return {
            name: value for name, value in vars(self).items() if value is not None and name != "words_win"
        }

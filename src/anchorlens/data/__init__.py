"""Questions from files, tables, the published sets and the built-in facts."""

from anchorlens.data.origins import QuestionSet, read_questions
from anchorlens.data.question import Question
from anchorlens.data.sets import fingerprint, load_sets

__all__ = ["Question", "QuestionSet", "fingerprint", "load_sets", "read_questions"]

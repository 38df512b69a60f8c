"""The published sets: where they are on the hub, how their files are recognised, and their quirks."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from anchorlens.data.cells import answer_list, native, unguarded
from anchorlens.data.columns import Columns, plain
from anchorlens.data.grids import unquote
from anchorlens.data.table import Row, Table
from anchorlens.errors import DataError
from anchorlens.hub import RATE_LIMITED, is_rate_limit, raise_if_rate_limited

GUESSED_NAME = "Taken for TriviaQA, by its fields. If it is another set, give it a name: --data NAME=FILE."


@dataclass(frozen=True)
class HubSet:
    name: str
    repository: str
    config: str | None
    split: str


HUB_SETS = {
    "popqa": HubSet("PopQA", "akariasai/PopQA", None, "test"),
    "triviaqa": HubSet("TriviaQA", "mandarjoshi/trivia_qa", "rc.nocontext", "validation"),
    "hotpotqa": HubSet("HotpotQA", "hotpotqa/hotpot_qa", "distractor", "validation"),
    "nq": HubSet("NQ", "google-research-datasets/nq_open", "nq_open", "validation"),
}


def download(hub_set: HubSet) -> Any:
    import datasets
    from huggingface_hub import try_to_load_from_cache

    try:
        if not try_to_load_from_cache(hub_set.repository, "README.md", repo_type="dataset"):
            raise_if_rate_limited(hub_set.repository, "README.md", kind="dataset")
        return datasets.load_dataset(hub_set.repository, hub_set.config, split=hub_set.split)
    except Exception as error:  # the hub's client, its HTTP library and the cache each have their own
        if is_rate_limit(error):
            raise DataError(RATE_LIMITED) from error
        cause = str(error).strip().split("\n")[0][:200] or type(error).__name__
        raise DataError(
            f"it could not be loaded from the Hugging Face hub ({cause}). If you have it as a file, "
            f"pass the path: --data {hub_set.name}=FILE, or data={{{hub_set.name!r}: 'FILE'}}."
        ) from error


@dataclass(frozen=True)
class Shape:
    """A known layout of rows. The user's `columns` override its own."""

    name: str | None = None
    columns: Columns = field(default_factory=dict)
    repairs: dict[str, Callable[[Any], Any]] = field(default_factory=dict)  # by field, before parsing
    notes: tuple[str, ...] = ()
    is_examples: bool = False  # a run's own


def _without_csv_quotes(question: Any) -> Any:
    return unquote(question.strip()) if isinstance(question, str) and '""' in question else question


def _without_unk(answer: Any) -> list[str]:
    return [alias for alias in answer_list(answer) if alias != "<unk>"]


def _paragraphs(context: Any) -> Any:
    """HotpotQA's context is pairs of a title and sentences, or, on the hub, two parallel lists."""
    try:
        pairs = (
            zip(context["title"], context["sentences"], strict=True) if isinstance(context, dict) else context
        )
        return [f"{title}: {''.join(sentences)}" for title, sentences in pairs]
    except (KeyError, TypeError, ValueError):
        return context


UNKNOWN = Shape()


def recognise(table: Table) -> Shape:
    names = {plain(column): column for column in table.columns}
    present = names.keys()

    def values(name: str) -> list[Any]:
        return [native(row.get(names[name])) for row in table.rows]

    is_labels = present >= {"subjectspans", "answerstart"}  # the table that `label` made
    if is_labels or present >= {"tokenids", "probeposition", "dataset", "answers"}:  # or a run's own examples
        texts = ("id", "question", "response", "answer_span", "subject", "property", "context") * is_labels
        return Shape(
            columns={"answer_span": names.get("answerspan") or names.get("answer")},
            repairs=dict.fromkeys(texts, unguarded),
            is_examples=True,
        )
    if present >= {"subj", "prop", "possibleanswers"}:
        return Shape("PopQA")
    if present >= {"knownid", "prompt", "attribute"}:
        return Shape(columns={"response": None})  # its "prediction" is another model's text
    if present >= {"question", "questionid", "questionsource"} or present == {
        "question",
        "answer",
        "aliases",
    }:
        return Shape(
            "TriviaQA",
            repairs={"question": _without_csv_quotes, "answers": _without_unk},
            notes=() if "questionid" in present else (GUESSED_NAME,),
        )
    has_hotpot_types = "type" in present and all(
        str(kind) in {"bridge", "comparison"} for kind in values("type")
    )
    if "question" in present and ("supportingfacts" in present or has_hotpot_types):
        note = "HotpotQA's context paragraphs are read only with columns={'context': 'context'}."
        return Shape(
            "HotpotQA",
            columns={"context": None} | ({} if "relation" in present else {"relation": names.get("type")}),
            repairs={"context": _paragraphs},
            notes=(note,) if "context" in present else (),
        )
    if present == {"question", "answer"} and all(map(_looks_like_nq, values("question"), values("answer"))):
        return Shape("NQ")
    return UNKNOWN


def _looks_like_nq(question: Any, answer: Any) -> bool:
    """NQ's two field names are anybody's, so its style has to match too."""
    is_list = isinstance(answer, list) or str(answer).startswith("[")
    return is_list and isinstance(question, str) and question.islower() and not question.endswith("?")


def relation_rows(relation: Row) -> list[Row]:
    """One cloze prompt for each pair in a file of Hernandez et al., from the file's first template."""
    try:
        template = relation["prompt_templates"][0]
        pairs = [(_unescape(pair["subject"]), _unescape(pair["object"])) for pair in relation["samples"]]
        return [
            {
                "question": template.replace("{}", subject),
                "answers": [answer],
                "subject": subject,
                "relation": relation.get("name"),
            }
            for subject, answer in pairs
        ]
    except (LookupError, TypeError, AttributeError):
        raise DataError(
            "a relation needs prompt_templates, and samples with a subject and an object."
        ) from None


def _unescape(text: str) -> str:
    """Some of those files were escaped twice."""
    return re.sub(r"\\u([0-9a-fA-F]{4})", lambda match: chr(int(match[1], 16)), text)

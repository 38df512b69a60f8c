"""The samples that lm-evaluation-harness logs. A response is only what the model wrote or chose.

A sample holds the requests that were made for one document, and a result for each:

- generate_until: a prompt and stopping rules, and the text that was written, once for each repeat;
- multiple_choice: a prompt and a continuation for each option, and its log-likelihood. The options may be in the
  prompts instead, with one continuation for all. For mutual information, each is scored again with no prompt;
- loglikelihood and loglikelihood_rolling: the log-likelihood of one given text. The model chose nothing.
"""

import os
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_uppercase
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data import cells
from anchorlens.data.choices import labelled
from anchorlens.data.columns import ROWS, Columns, FieldColumns, how_to_map
from anchorlens.data.paths import fields_of, follow
from anchorlens.data.table import Row, Table, shown

_ONLY_SCORED = "the log only scores a given text"


@dataclass(frozen=True)
class Sample:
    row: Row
    prompts: list[str]  # one for each request
    continuations: list[str]
    written: list[str]  # one text for each repeat
    scores: list[float]  # one log-likelihood for each option

    @property
    def has_options(self) -> bool:
        # A task may score each of its gold answers, and then its target lists them all.
        target = follow("target", self.row)
        all_gold = isinstance(target, list) and len(target) == len(self.scores)
        all_gold = all_gold and list(map(str, target)) == list(map(str, range(len(target))))
        return len(self.scores) > 1 and not all_gold

    @property
    def chosen(self) -> int:
        return self.scores.index(max(self.scores))


@dataclass(frozen=True)
class Options:
    texts: list[str]  # in the order of the scores
    choices: list[str] | None  # to show to the model; None if the question lists them itself
    response: str


def with_one_filter(table: Table) -> Table:
    """A task logs every document once for each of its filters. Only the first filter's rows are kept."""
    filters = [row.get("filter") for row in table.rows]
    first, *others = dict.fromkeys(map(str, filters))
    if any(filters):
        kept = [index for index, name in enumerate(filters) if str(name) == first]
        note = f"whose filter is not {first!r}."
        if others:
            another = {ROWS: f"[?filter=='{others[0]}']"}
            note += f" To read another, pass columns={another}."
    else:  # older logs do not name the filter
        firsts: dict[str, int] = {}
        for index, row in enumerate(table.rows):
            firsts.setdefault(str(follow("[doc_id, doc, resps]", row)), index)
        kept = list(firsts.values())
        note = "that repeat an earlier sample, as they do for a task's later filters."
    if len(kept) == len(table.rows):
        return table
    return replace(
        table,
        rows=[table.rows[index] for index in kept],
        places=[table.places[index] for index in kept],
        notes=[*table.notes, f"Left out: {len(table.rows) - len(kept):,} rows {note}"],
    )


def read_samples(table: Table, field_columns: FieldColumns, columns: Columns, notes: list[str]) -> None:
    """Add to the table and to `field_columns` what the requests tell. The user's `columns` win."""
    samples = list(map(_sample, table.rows))
    if all(sample.written for sample in samples):
        fields = _generated(samples, notes)
        is_placeholder = "correct" not in fields and all(str(row.get("target")) == "0" for row in table.rows)
        if is_placeholder and field_columns.get("answers") == ["target"] and "answers" not in columns:
            del field_columns["answers"]  # a task with no gold answers, such as IFEval, logs 0
    elif any(sample.has_options for sample in samples):
        fields = _multiple_choice(samples, table, field_columns, columns, notes)
    elif any(sample.written for sample in samples):
        raise DataError(
            "some of its samples were generated, and others only scored. Give each task's own log."
        )
    elif "response" in columns:
        texts = [sample.continuations[:1] for sample in samples]
        golds = [_names(_cell(sample, field_columns, "answers")) for sample in samples]
        is_other_gold = any(
            text and text[0].strip() not in gold for text, gold in zip(texts, golds, strict=True)
        )
        fields = {"answers": texts} if is_other_gold else {}
    else:
        passages = _passages_not_read(samples, field_columns)
        raise DataError(
            f"{_ONLY_SCORED}, so it holds no response of the model's. To have the model answer its questions, "
            f"add columns={ {'response': None} | _as_context(passages, columns) }."
        )
    if not columns.get("response", True):  # the log's labels are not for new responses
        fields.pop("correct", None)
    for field, values in fields.items():
        if field not in columns:
            # The column's name tells choices.py that a gold answer is a choice's text, and no index.
            field_columns[field] = [f"logged {field} text"]
            for row, value in zip(table.rows, values, strict=True):
                row[field_columns[field][0]] = value
    passages = _passages_not_read(samples, field_columns)
    if passages and "context" not in columns:
        notes.append(
            f"The log's prompts also held {shown(passages)}, which the model will not see here. "
            f"To show one as a passage, add columns={_as_context(passages, {}) or {'context': 'NAME'}}."
        )


def document_columns(table: Table, names: list[str]) -> list[str]:
    """Those of `names` that are fields of the documents, and not the log's own."""
    keys = {key for row in table.rows for key in _document(row)}
    keys -= {name.removeprefix("doc.") for name in table.columns if name.startswith("doc.")}
    return [name for name in names if name in keys or name.startswith("doc.")]


def _document(row: Row) -> Row:
    document = follow("doc", row)
    return document if isinstance(document, dict) else {}


def _sample(row: Row) -> Sample:
    requests = _requests(follow("arguments", row))
    prompts = [_prompt(request[0]) for request in requests]
    continuations = [request[1] for request in requests if request[1:] and isinstance(request[1], str)]
    written = follow("resps[0]", row)
    if not isinstance(written, list) or not written:
        written = [written]
    is_text = all(isinstance(text, str | None) for text in written) and not (continuations and written[1:])
    has_no_prompt = (
        "word_perplexity" in row or "bits_per_byte" in row or any(len(part) == 1 for part in requests)
    )
    is_rolling = has_no_prompt and re.fullmatch(r"-?[\d.e+-]+", str(written[0]))
    if is_text and not is_rolling:
        return Sample(row, prompts, [], [text or "" for text in written], [])
    scores = []
    with suppress(TypeError, ValueError):
        scores = list(map(float, follow("resps[*][0][0] || filtered_resps[*][0]", row)))
    half = len(prompts) // 2
    if half and all(prompts[:half]) and not any(prompts[half:]):  # for mutual information
        return Sample(row, prompts[:half], continuations[:half], [], scores[:half])
    return Sample(row, prompts, continuations, [], scores)


def _requests(arguments: Any) -> list[list[Any]]:
    """Each request's arguments. Newer logs number them in objects, and the oldest hold only the first request's."""
    if isinstance(arguments, dict):
        # By length first, so that gen_args_10 follows gen_args_9.
        objects = [arguments[key] for key in sorted(arguments, key=lambda key: (len(key), key))]
        arguments = [[part[key] for key in sorted(part)] for part in objects if isinstance(part, dict)]
    if not isinstance(arguments, list) or not arguments:
        return []
    if isinstance(arguments[0], str):
        return [arguments]
    return [request for request in arguments if isinstance(request, list) and request]


def _prompt(value: Any) -> str:
    """For a model behind a chat API, the prompt is a list that holds its messages as JSON."""
    if isinstance(value, list) and value:
        messages = follow("chat[*].content", {"chat": value[0]})
        value = "\n".join(map(str, messages or ()))
    return value if isinstance(value, str) else ""


def _generated(samples: list[Sample], notes: list[str]) -> dict[str, list[Any]]:
    fields = {"response": [sample.written[0] for sample in samples]}
    if any(len(set(sample.written)) > 1 for sample in samples):
        notes.append("The model answered each question several times, and only its first response is read.")
        filter_name = str(samples[0].row.get("filter"))
        if filter_name != "none" and "first" not in filter_name:
            notes.append("The log's scores may be for a vote among those, so they are not read as labels.")
            return fields
    labels = _labels(samples, ("exact_match", "acc", "em"), notes)
    return fields | {"correct": labels} if labels else fields


def _labels(samples: list[Sample], metrics: tuple[str, ...], notes: list[str]) -> list[Any]:
    """The first of `metrics` that each sample has, unless one is outside 0 to 1. A partial score is no label."""
    scores = [follow(f"not_null({', '.join(metrics)})", sample.row) for sample in samples]
    labels = list(map(cells.as_verdict, scores))
    given = filter(cells.has_value, scores)
    partial = [score for score in given if cells.as_verdict(score) is None]
    with suppress(TypeError, ValueError, OverflowError):
        if len(labels) > labels.count(None) and all(0 < float(score) < 1 for score in partial):
            return labels
    notes.append(f"The log gives no labels, since it has no {' or '.join(metrics)} of 0 and 1.")
    return []


def _multiple_choice(
    samples: list[Sample], table: Table, field_columns: FieldColumns, columns: Columns, notes: list[str]
) -> dict[str, list[Any]]:
    scored = [sample for sample in samples if sample.has_options]
    accuracies = filter(cells.has_value, (sample.row.get("acc") for sample in scored))
    if None in map(cells.as_verdict, accuracies):
        if not (columns.get("answers") or columns.get("correct")):
            raise DataError(
                "its acc is not just 0 or 1, so the task has a scoring of its own, and its target may not be the "
                f"gold answer. The columns are {fields_of(table)}. {how_to_map('answers', table)}"
            )
        labels = []
    else:  # acc_norm and exact_match do not judge the likeliest option
        labels = _labels(scored, ("acc", "em"), notes)
    options = []
    for sample in scored:
        sample_options = _options(sample, field_columns, columns)
        if sample_options is None:
            raise DataError(
                f"the log does not give the text of the options that it scores. The columns are {fields_of(table)}. "
                f"If some hold the options, add columns={ {'choices': '[FIRST, SECOND]'} } with all their names "
                "in order, or with the name of one list."
            )
        options.append(sample_options)
    notes.append("The model scored each option, and its response is the likeliest.")
    if (
        field_columns.get("answers") == ["target"]
        and len(set(scored[0].prompts)) > 1
        and "answers" not in columns
    ):
        del field_columns["answers"]  # it is the ending that all options share
    read: dict[str, list[Any]] = {
        "response": [sample_options.response for sample_options in options],
        "choices": [sample_options.choices for sample_options in options],
        "answers": _golds(scored, options, labels, field_columns),
        "correct": labels,
    }
    fields = {}
    for field, values in read.items():
        if values:
            remaining = iter(values)
            unusable = cells.UnusableCell(_ONLY_SCORED)
            fields[field] = [next(remaining) if sample.has_options else unusable for sample in samples]
    return fields


def _options(sample: Sample, field_columns: FieldColumns, columns: Columns) -> Options | None:
    """None unless it is certain which text each score belongs to."""
    count = len(sample.scores)
    scored = [text.strip() for text in sample.continuations]
    bare = [text.strip("().") for text in scored]
    given = []  # the choices that the document or the user names
    with suppress(DataError):
        given = list(labelled(_cell(sample, field_columns, "choices")).values())
    if len(given) != count:
        given = []

    if len(scored) != count:  # only the first request was logged
        fits = given and (not scored or scored[0] == given[0] or bare[0] == "A")
        return Options(given, given, given[sample.chosen]) if fits else None
    if len(set(sample.prompts)) > 1:  # the options are in the prompts, where these part
        shared = len(os.path.commonprefix(sample.prompts))  # noqa: RUF071 (these are no paths)
        pairs = zip(sample.prompts, given, strict=False)
        fits = given and all(text in prompt[max(shared - len(text), 0) :] for prompt, text in pairs)
        return Options(given, given, given[sample.chosen]) if fits and len(set(scored)) == 1 else None

    response = sample.continuations[sample.chosen]
    are_letters = [mark.upper() for mark in bare] == list(ascii_uppercase[:count])
    listed = _listed(bare, sample)
    if not are_letters and not listed:
        if sorted(map(str.casefold, given)) == sorted(map(str.casefold, scored)):
            return Options(scored, given, response)
        if given and columns.get("choices"):
            return Options(given, given, given[sample.chosen])
        return Options(scored, scored, response)
    question = str(_cell(sample, field_columns, "question"))
    in_question = all(re.search(rf"(?<!\w){re.escape(mark)}[.):]", question) for mark in bare)
    if given == scored:
        given = []
    if not columns.get("choices", True) or (in_question and not given):
        return Options(scored, None, response)
    texts = (given if columns.get("choices") else listed) or given
    if not texts:
        return None
    is_clear = are_letters and set(bare).isdisjoint(texts)  # among blood groups, B would be read as a text
    return Options(texts, texts, response if is_clear else texts[sample.chosen])


def _listed(marks: list[str], sample: Sample) -> list[str]:
    """The options that the prompt lists last under these letters or numbers, if each is a text of the document."""
    if any(len(mark) > 2 for mark in marks):
        return []
    lines = dict(re.findall(r"(?m)^[ (]*(\w{1,2})[.):] *(.*)", sample.prompts[0]))
    texts = [lines.get(mark, "").strip() for mark in marks]
    in_document = {str(value).strip() for value in follow("[doc.*, doc.*.*][][][]", sample.row) or ()}
    return texts if all(texts) and in_document.issuperset(texts) else []


def _golds(
    samples: list[Sample], options: list[Options], labels: list[Any], field_columns: FieldColumns
) -> list[list[str]]:
    """The right options' texts, by the reading of the target or the document's answer that fits best.

    A target of 2 may be an index or an option's text. The log's own labels tell which. Empty if nothing does.
    """
    targets = [sample.row.get("target") for sample in samples]
    answers = [_cell(sample, field_columns, "answers") for sample in samples]
    readings: list[tuple[list[Any], str]] = [(targets, name) for name in ("index", "text", "letter")]
    readings += [(answers, name) for name in ("index", "text", "letter", "number")]
    ranked = defaultdict(list)
    for values, reading in readings:
        golds = [_gold(*parts, reading) for parts in zip(values, samples, options, strict=True)]
        agreeing = [
            (sample_options.texts[sample.chosen] in gold) == label
            for sample, sample_options, gold, label in zip(samples, options, golds, labels, strict=False)
        ]
        ranked[sum(map(bool, golds)), sum(agreeing), values is targets].append(golds)
    (fitting, *_), (best, *rivals) = max(ranked.items(), key=lambda entry: entry[0])
    return best if 2 * fitting > len(samples) and all(golds == best for golds in rivals) else []


def _gold(value: Any, sample: Sample, options: Options, reading: str) -> list[str]:
    count = len(options.texts)
    names = {
        "index": list(map(str, range(count))),
        "number": list(map(str, range(1, count + 1))),
        "letter": list(ascii_uppercase),
        "text": options.texts,
    }[reading]
    text_of = dict(zip(names, options.texts, strict=False))
    if reading == "text" and len(set(sample.continuations)) == count:
        text_of |= zip(map(str.strip, sample.continuations), options.texts, strict=True)
    wanted = [str(value).strip()] if str(value).strip() in text_of else _names(value)
    return [text_of[name] for name in wanted if name in text_of]


def _names(value: Any) -> list[str]:
    with suppress(DataError):
        return cells.answer_list(value)
    return []


def _cell(sample: Sample, field_columns: FieldColumns, field: str) -> Any:
    return next((sample.row[name] for name in field_columns.get(field, ()) if name in sample.row), None)


def _passages_not_read(samples: list[Sample], field_columns: FieldColumns) -> list[str]:
    """The document's sentences that most of the prompts held, and that are no part of what we show."""
    counts = Counter[str]()
    for sample in samples:
        question = str(_cell(sample, field_columns, "question")).strip()
        others = [_cell(sample, field_columns, field) for field in ("context", "choices", "answers")]
        read = "\n".join([question, *(text for value in others for text in _names(value))])
        prompt = "".join(sample.prompts[:1])
        for name, value in _document(sample.row).items():
            text = value.strip() if isinstance(value, str) else ""
            if text.count(" ") >= 4 and text in prompt and text not in read and question not in text:
                counts[name] += 1
    return [name for name, count in counts.items() if 2 * count > len(samples)]


def _as_context(passages: list[str], columns: Columns) -> dict[str, str]:
    return {"context": passages[0]} if len(passages) == 1 and "context" not in columns else {}

"""Measure labels and spans against people's judgements, and print the tables of docs/grading.md.

    python scripts/agreement.py FOLDER

The folder holds JSON Lines files. evouna_nq, evouna_triviaqa and nq301 have `question`, `answers`, `response` and
`human`. subjects_freebaseqa and subjects_mintaka have `question` and `entities`, as character spans.
"""

import argparse
import hashlib
import json
import re
from pathlib import Path
from statistics import fmean

import anchorlens as al
from anchorlens.text.phrases import overlaps
from anchorlens.text.words import Chars, split_words

GRADED = {"EVOUNA NQ": "evouna_nq", "EVOUNA TriviaQA": "evouna_triviaqa", "NQ301": "nq301"}
MARKED = {"FreebaseQA": "subjects_freebaseqa", "Mintaka": "subjects_mintaka"}


def held_out(path: Path) -> list[dict]:
    """The rules were developed on the questions whose hash is even."""
    with path.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    return [row for row in rows if hashlib.sha256(row["question"].encode()).digest()[0] % 2]


def gold_places(row: dict) -> list[tuple[int, int]]:
    patterns = (rf"(?i)(?<!\w){re.escape(gold.strip())}(?!\w)" for gold in row["answers"] if gold.strip())
    return [match.span() for pattern in patterns for match in re.finditer(pattern, row["response"])]


def grading(rows: list[dict], reader: str) -> dict[str, float]:
    fields = [{key: row[key] for key in ("question", "answers", "response")} for row in rows]
    table = al.label(fields, reader=reader)
    assert reader == "rules" or table.attrs["reader"]["name"], "The reader could not be loaded."
    human_labels = [row["human"] for row in rows]
    pairs = list(zip(table["correct"].fillna(False), human_labels, strict=True))
    spans = zip(table["answer_start"].fillna(0), table["answer_end"].fillna(0), strict=True)
    on_gold = [
        overlaps(span, gold_places(row))
        for row, span in zip(rows, spans, strict=True)
        if row["human"] and row.get("system") != "fid" and gold_places(row)  # fid gives short answers
    ]
    return {
        "agreement": fmean(ours == theirs for ours, theirs in pairs),
        "false accepts": fmean(ours and not theirs for ours, theirs in pairs),
        "span on gold": fmean(on_gold),
        "label and span disagree": table["span_disagrees"].sum() / len(rows),
    }


def covers_entity(spans: list[Chars], entities: list[list[Chars]]) -> bool:
    """Whether the spans touch every word of some entity."""
    return any(all(overlaps(word, spans) for word in entity) for entity in entities if entity)


def subjects(rows: list[dict]) -> dict[str, float]:
    table = al.label([{"question": row["question"]} for row in rows], reader="rules")
    scores: dict[str, list[float]] = {"subject": [], "with the property": [], "words blocked": []}
    for row, subject, asked in zip(rows, table["subject_spans"], table["property_spans"], strict=True):
        words = split_words(row["question"])
        # Some marks take in a "the" or an "'s", which we do not count as part of a name.
        name_words = [(word.start, word.end) for word in words if word.key not in ("a", "an", "the", "s")]
        entities = [[word for word in name_words if overlaps(word, [span])] for span in row["entities"]]
        blocked = subject + asked
        scores["subject"].append(covers_entity(subject, entities))
        scores["with the property"].append(covers_entity(blocked, entities))
        scores["words blocked"].append(fmean(overlaps((word.start, word.end), blocked) for word in words))
    return {name: fmean(values) for name, values in scores.items()}


def contains_gold(row: dict) -> bool:
    return any(gold.strip() and gold.lower() in row["response"].lower() for gold in row["answers"])


def show(title: str, rows: list[dict], shares: dict[str, float]) -> None:
    figures = ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    print(f"{title} ({len(rows):,} rows): {figures}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for title, name in MARKED.items():
        rows = held_out(folder / f"{name}.jsonl")
        show(title, rows, subjects(rows))
        lowered = [row | {"question": row["question"].lower()} for row in rows]
        show(f"{title}, in lower case", rows, subjects(lowered))
    for title, name in GRADED.items():
        rows = held_out(folder / f"{name}.jsonl")
        agrees = fmean(contains_gold(row) == row["human"] for row in rows)
        show(f"{title}, substring", rows, {"agreement": agrees})
        for reader in ("rules", "auto"):
            show(f"{title}, {reader}", rows, grading(rows, reader))


if __name__ == "__main__":
    main()

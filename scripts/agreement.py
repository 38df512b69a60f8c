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
from anchorlens.text.words import split_words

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
    pairs = list(zip(table["correct"].fillna(False), (row["human"] for row in rows), strict=True))
    spans = zip(table["answer_start"].fillna(0), table["answer_end"].fillna(0), strict=True)
    sentences = [
        overlaps(span, gold_places(row))
        for row, span in zip(rows, spans, strict=True)
        if row["human"] and row.get("system") != "fid" and gold_places(row)  # fid gives short answers
    ]
    return {
        "agreement": fmean(ours == theirs for ours, theirs in pairs),
        "false accepts": fmean(ours and not theirs for ours, theirs in pairs),
        "span on gold": fmean(sentences),
        "label and span disagree": table["span_disagrees"].sum() / len(rows),
    }


def subjects(rows: list[dict]) -> dict[str, float]:
    table = al.label([{"question": row["question"]} for row in rows], reader="rules")
    found: dict[str, list[float]] = {"subject": [], "with the property": [], "words blocked": []}
    for row, subject, asked in zip(rows, table["subject_spans"], table["property_spans"], strict=True):
        words = split_words(row["question"])
        # Some marks take in a "the" or an "'s", which we do not count as part of a name.
        entities = [
            [w for w in words if overlaps((w.start, w.end), [span]) and w.key not in ("a", "an", "the", "s")]
            for span in row["entities"]
        ]
        for name, spans in (("subject", subject), ("with the property", subject + asked)):
            found[name].append(
                any(all(overlaps((w.start, w.end), spans) for w in one) for one in entities if one)
            )
        found["words blocked"].append(fmean(overlaps((w.start, w.end), subject + asked) for w in words))
    return {name: fmean(values) for name, values in found.items()}


def show(title: str, rows: list[dict], shares: dict[str, float]) -> None:
    print(
        f"{title} ({len(rows):,} rows): " + ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for title, name in MARKED.items():
        rows = held_out(folder / f"{name}.jsonl")
        show(title, rows, subjects(rows))
        show(
            f"{title}, in lower case",
            rows,
            subjects([row | {"question": row["question"].lower()} for row in rows]),
        )
    for title, name in GRADED.items():
        rows = held_out(folder / f"{name}.jsonl")
        held = [
            any(gold.strip() and gold.lower() in row["response"].lower() for gold in row["answers"])
            for row in rows
        ]
        agrees = fmean(ours == row["human"] for ours, row in zip(held, rows, strict=True))
        show(f"{title}, substring", rows, {"agreement": agrees})
        for reader in ("rules", "auto"):
            show(f"{title}, {reader}", rows, grading(rows, reader))


if __name__ == "__main__":
    main()

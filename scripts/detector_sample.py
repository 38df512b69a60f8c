"""Run the development sample for detectors: questions that share no text or subject with the report sample.

    python scripts/detector_sample.py DATA_FOLDER runs/development

The report sample is `--limit 1500` of each set at seed 0. A larger sample contains a smaller one, so this one
is what `--limit 2500` adds to it, less any question that repeats a question or subject.
"""

import argparse
from pathlib import Path
from typing import Any

import anchorlens as al
from anchorlens.data import load_sets

FILES = {
    "PopQA": "popqa.tsv",
    "TriviaQA": "triviaqa.jsonl",
    "HotpotQA": "hotpotqa_dev.jsonl",
    "NQ": "nq_open_dev.jsonl",
}
REPORT_SIZE = 1500
DEVELOPMENT_SIZE = 1000


def development_sample(folder: Path) -> dict[str, list[dict[str, Any]]]:
    files = {name: folder / file for name, file in FILES.items()}
    report = load_sets(files, limit=REPORT_SIZE)
    larger = load_sets(files, limit=REPORT_SIZE + DEVELOPMENT_SIZE)
    sample = {}
    for name in files:
        seen = {text for row in report[name].questions for text in (row.question, row.subject) if text}
        sample[name] = [
            {field: value for field, value in vars(row).items() if value is not None}
            for row in larger[name].questions
            if row.question not in seen and row.subject not in seen
        ]
    return sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(FILES.values())}")
    parser.add_argument("out", type=Path, help="the run folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    options = parser.parse_args()
    try:
        study = al.run(
            options.model,
            development_sample(options.data),
            dtype=options.dtype,
            sources=False,
            out=options.out,
        )
    except al.AnchorlensError as error:
        parser.error(str(error))
    print(study.overview.to_string())


if __name__ == "__main__":
    main()

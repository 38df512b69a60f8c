"""Measure the probes of sentences and statements, for docs/results.md.

The folder holds ragtruth/qa.jsonl, ragtruth/summary.jsonl and statements/*.csv. Finished work is kept in runs/long.
"""

import argparse
import random
from pathlib import Path

import pandas as pd

import anchorlens as al

SIZES = ("135M", "360M")
COLUMNS = {
    "qa": {"question": "source.question", "context": "source.passages"},
    "summary": {"context": "source"},
}
TOPICS = ("cities", "element_symb", "sp_en_trans", "facts")
PARTS = (*COLUMNS, "sources", "statements", "planted")
COLOURS = ("red", "blue", "green", "yellow", "black", "white")


def run(size: str, name: str, data: object, **options: object) -> al.Study:
    return al.run(f"HuggingFaceTB/SmolLM2-{size}-Instruct", data, out=f"runs/long/{size}-{name}", **options)


def run_marked(size: str, task: str, folder: Path) -> al.Study:
    columns = {"rows": "responses[]", "wrong_spans": "labels"} | COLUMNS[task]
    return run(size, task, folder / "ragtruth" / f"{task}.jsonl", columns=columns, block="context")


def show(title: str, table: pd.DataFrame) -> None:
    print(f"\n{title}\n{table.round(3).to_string()}", flush=True)


def sentences(study: al.Study) -> None:
    show("Overview", study.overview.T)
    aucs = study.tables["auc"]
    show("AUC", aucs[aucs["layer"].isna()])
    show("By layer", aucs[aucs["predictor"] == "probe"].set_index("layer")[["auc"]].T)
    show("Within a writer", study.auc(within="model").table.query("value.isna()"))
    show("Findings", study.findings[["claim", "status", "effect", "low", "high"]])


def statements(size: str, folder: Path) -> None:
    files = [folder / "statements" / f"{prefix}{topic}.csv" for topic in TOPICS for prefix in ("", "neg_")]
    study = run(size, "statements", files)
    show("Held out", study.detect("probe").table)
    transfer = study.tables["transfer"].query("detector == 'probe'")
    show("Transfer", transfer.pivot_table("auc", "trained_on", "tested_on", sort=False))
    study.plot_control("transfer").savefig(f"docs/assets/statements-{size}.png", dpi=100)


def planted(size: str) -> None:
    """Three sets, each with a label that follows from one source."""
    rng = random.Random(0)
    sets: dict[str, list[dict[str, object]]] = {"match": [], "answer": [], "context": []}
    for source, rows in sets.items():
        for number in range(300):
            shown = rng.choice(COLOURS)
            said = shown if source == "match" and rng.random() < 0.4 else rng.choice(COLOURS)
            labels = {"match": said == shown, "answer": said in COLOURS[:3], "context": shown in COLOURS[:3]}
            box = f"box {number}"
            prompt = {
                "context": f"The {box} is {shown}.",
                "question": f"What colour is {box}?",
                "subject": box,
            }
            rows.append(prompt | {"response": said, "correct": labels[source]})
    study = run(size, "planted", sets, block="context", reader="rules", sources=False)
    study.sources(part="context")
    show("Planted", study.tables["context_source_means"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        for part in arguments.parts:
            print(f"\n== {size}, {part}")
            if part in COLUMNS:
                sentences(run_marked(size, part, arguments.folder))
            elif size != SIZES[0]:
                print("Measured on the smaller model alone.")
            elif part == "statements":
                statements(size, arguments.folder)
            elif part == "planted":
                planted(size)
            else:
                study = run_marked(size, "qa", arguments.folder)
                study.sources(part="context").plot().savefig("docs/assets/passage-sources.png", dpi=110)
                show("Shares", study.tables["context_source_means"])


if __name__ == "__main__":
    main()

"""Measure knockout, steering and abstaining by the answers of two small models, for docs/results.md.

Finished work is kept in runs/generation, so the command can be stopped and started again.
"""

import argparse
import json
from pathlib import Path

import pandas as pd

import anchorlens as al

SIZES = ("135M", "360M")


def with_interval(row: pd.Series, value: str = "value") -> str:
    return f"{row[value]:z.1f} ({row['low']:z.1f} to {row['high']:z.1f})"


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def knockouts(size: str, study: al.Study) -> None:
    third = study.record["model"]["n_layers"] // 3
    for name, knockout in {
        "Key words": al.Knockout("question"),
        "Key words, first third": al.Knockout("question", layers=range(third)),
        "Random words": al.Knockout("random"),
    }.items():
        for dataset, means in study.generate(knockout, name=name).curves.groupby("dataset", sort=False):
            of = means.set_index("measure")
            shares = [f"{of.at[measure, 'value']:.0f}" for measure in ("changed", "right_in_run", "right")]
            contrast = (
                with_interval(of.loc["changed_q_less_a"]) if "changed_q_less_a" in of.index else "too few"
            )
            print_row(size, name, dataset, *shares, contrast)


def steering(size: str, study: al.Study) -> None:
    result = study.steer()
    if size == SIZES[0]:
        result.plot().savefig("docs/assets/steering.png", dpi=110)
    print(result.curves.pivot_table("right", ["dataset", "direction"], "strength", sort=False).round(1))
    for _, finding in study.findings[study.findings["claim"].str.startswith("steering")].iterrows():
        print_row(
            size, finding["dataset"], finding["claim"], finding["status"], with_interval(finding, "effect")
        )


def abstaining(size: str, study: al.Study) -> None:
    names = ["min_probability", "self_consistency", "probe", "combined"]
    print(study.detect(names).table.pivot(index="detector", columns="dataset", values="auc").round(3))
    for name in names:
        for risk in (0.1, 0.2):
            folder = study.detector(name, risk=risk).save(study.folder.with_name("detector"))
            print_row(size, name, json.loads((folder / "detector.json").read_text())["certificate"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=SIZES, help="135M, 360M or both")
    for size in parser.parse_args().sizes:
        study = al.run(f"HuggingFaceTB/SmolLM2-{size}-Instruct", out=Path("runs/generation") / size)
        for measure in (knockouts, steering, abstaining):
            measure(size, study)


if __name__ == "__main__":
    main()

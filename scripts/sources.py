"""Measure the sources of four small models on the built-in sets and PopQA, for docs/results.md.

Finished runs are kept in runs/sources, so the command can be stopped and started again.
"""

import argparse
from pathlib import Path

import anchorlens as al
from anchorlens.data.builtin import BUILTIN_SETS

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "gpt2-medium",
    "EleutherAI/pythia-410m",
]


def print_rows(model: str, study: al.Study) -> None:
    overview = study.overview.set_index("dataset")
    for name, means in study.tables["source_means"].groupby("dataset", sort=False):
        shares = [f"{row.share:z.2f} ({row.low:z.2f} to {row.high:z.2f})" for row in means.itertuples()]
        about = [f"{means['n'].iloc[0]:,}", f"{overview.loc[name, 'accuracy']:.0f}"]
        cells = [model, name, *about, *shares, f"{means['knockout_share'].iloc[0]:z.2f}"]
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a folder with popqa.tsv; by default the hub")
    folder = parser.parse_args().data
    data = {name: name for name in BUILTIN_SETS}
    data["PopQA"] = folder / "popqa.tsv" if folder else "popqa"
    studies = {}
    for model in MODELS:
        out = Path("runs/sources") / Path(model).name
        al.run(model, data, limit=1500, dtype="float32", out=out)
        studies[out.name] = al.load(out)  # without the model, which is then freed
        print(studies[out.name].summary())
        print_rows(out.name, studies[out.name])
    al.plot_sources(studies).savefig("docs/assets/sources.png", dpi=130)


if __name__ == "__main__":
    main()

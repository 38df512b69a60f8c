"""Run several models on the four published sets, and draw the two figures with one panel a model.

    python scripts/figures.py small       # the figures and tables of docs/results.md
    python scripts/figures.py published   # the paper's models; needs GPUs and access to gated weights

Finished runs are kept in runs/, so the command can be stopped and started again. A model that cannot run is left out.
"""

import argparse
import gc
import sys
from pathlib import Path

import torch

import anchorlens as al
from anchorlens.stats.layers import later_half

FILES = {
    "PopQA": "popqa.tsv",
    "TriviaQA": "triviaqa.jsonl",
    "HotpotQA": "hotpotqa_dev.jsonl",
    "NQ": "nq_open_dev.jsonl",
}
SMALL = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"limit": 1500, "dtype": "float32"},
    "HuggingFaceTB/SmolLM2-360M-Instruct": {"limit": 1500, "dtype": "float32"},
}
PUBLISHED_DELTA_P = [
    "meta-llama/Meta-Llama-3-8B",
    "meta-llama/Meta-Llama-3-70B",
    "mistralai/Mistral-7B-v0.3",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-32B",
]
PUBLISHED_ACCURACY = ["meta-llama/Llama-3.2-1B", "meta-llama/Llama-3.2-3B"]
PUBLISHED = {
    name: {"dtype": "bfloat16", "device_map": "auto"} for name in PUBLISHED_ACCURACY + PUBLISHED_DELTA_P
}


def print_pathways(study: al.Study) -> None:
    """A row for each set. Means are over the later half of the layers."""
    first = later_half(study.record["model"]["n_layers"]).start
    curves = study.curves.query(f"condition == grouped_by == 'knockout' and layer >= {first}")
    means = curves.groupby(["dataset", "verdict", "pathway"])[["delta_p", "flip_rate"]].mean()
    for row in study.overview.itertuples():
        if row.dataset not in means.index:
            print(f"{row.dataset} has no probe.")
            continue
        delta_p = [f"{means.at[(row.dataset, 'all', pathway), 'delta_p']:+.0f}" for pathway in "QA"]
        flips = [means.at[(row.dataset, verdict, "all"), "flip_rate"] for verdict in ("right", "wrong")]
        percentages = [f"{rate:.0f}" for rate in (row.flip_rate, row.random_flip_rate, *flips)]
        print(
            "|",
            " | ".join([row.dataset, f"{row.accuracy:.0f}", f"{row.probe_auc:.2f}", *delta_p, *percentages]),
            "|",
        )
    print(study.findings.pivot(index="claim", columns="dataset", values="status").to_string())


def print_further_experiments(study: al.Study) -> None:
    for experiment in (study.token_patch, study.answer_only, study.saliency, study.idk):
        experiment(datasets="PopQA")
    print(study.findings.query("dataset == 'PopQA'").drop(columns="statement").round(2).to_string())
    print(study.detect(datasets=["PopQA", "TriviaQA"]).table.round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", choices=["small", "published"])
    parser.add_argument(
        "--data", type=Path, help=f"a folder with {', '.join(FILES.values())}; by default the hub"
    )
    options = parser.parse_args()
    data = {name: options.data / file if options.data else name for name, file in FILES.items()}
    if options.models == "small":
        models = SMALL
        delta_p_models = accuracy_models = list(SMALL)
        runs = Path("runs/results")
        pictures = Path("docs/assets")
        dpi = 150
    else:
        models = PUBLISHED
        delta_p_models = PUBLISHED_DELTA_P
        accuracy_models = PUBLISHED_ACCURACY
        runs = pictures = Path("runs/published")
        dpi = 300
    finished = []
    for model, settings in models.items():
        try:
            # The study gets no name, since that would keep its model in memory.
            print_pathways(al.run(model, data, out=runs / Path(model).name, **settings))
            finished.append(model)
        except (al.AnchorlensError, torch.OutOfMemoryError) as error:
            print(f"Left out {model}: {error}", file=sys.stderr)
        gc.collect()  # free one model's weights before the next loads
        torch.cuda.empty_cache()
    for name, draw, wanted in (
        ("delta_p", al.plot_delta_p, delta_p_models),
        ("accuracy", al.plot_accuracy, accuracy_models),
    ):
        shown = [model for model in wanted if model in finished]
        if shown:
            path = pictures / f"{name}.png"
            studies = [al.load(runs / Path(model).name) for model in shown]
            draw(studies).savefig(path, dpi=dpi)
            print(f"Wrote {path}, with {', '.join(shown)}")
    if not finished:
        sys.exit("No model finished, so there is nothing to draw.")
    if options.models == "small":
        print_further_experiments(al.load(runs / Path(finished[0]).name))


if __name__ == "__main__":
    main()

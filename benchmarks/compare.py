"""Time anchorlens beside the alternatives, on the same questions and prompt, and check that they agree.

    python benchmarks/compare.py [--questions 320] [--literal 5]

(a) The literal protocol in TransformerLens: one example and one layer at a time. It is timed on a few examples.
(b) A script in plain transformers and scikit-learn.
(c) anchorlens, by stage.
(d) The floor: the matrix products of three passes over the tokens that are not shared.

Each runs in its own process, for a peak memory of its own. Loading the model is left out of (a) to (c). Then the
whole default command is timed, from start-up to report, against its own floor.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from measure import measure
from transformers import AutoConfig, AutoModel

from anchorlens.settings import DEFAULT_MODEL

CONTENDERS = Path(__file__).with_name("contenders.py")


def seconds_a_token() -> float:
    """The blocks' matrix products for one token, at the best rate of several batch sizes."""
    with torch.device("meta"):
        blocks = AutoModel.from_config(AutoConfig.from_pretrained(DEFAULT_MODEL)).layers
    weights = [torch.randn(weight.shape) for weight in blocks.parameters() if weight.ndim == 2]
    rates = []
    for tokens in (256, 512, 1024):
        inputs = {width: torch.randn(tokens, width) for width in {weight.shape[1] for weight in weights}}
        start = time.perf_counter()
        for weight in weights:
            torch.nn.functional.linear(inputs[weight.shape[1]], weight)
        rates.append((time.perf_counter() - start) / tokens)
    print(f"Matrix products: {2 * sum(weight.numel() for weight in weights) / min(rates) / 1e9:.0f} GFLOP/s")
    return min(rates)


def floor(run: Path, token_seconds: float) -> float:
    rows = [ids.tolist() for ids in pd.read_parquet(run / "examples.parquet")["token_ids"]]
    shared = len(os.path.commonprefix(rows))  # noqa: RUF071 - no paths
    unshared = sum(len(row) - shared for row in rows)
    print(f"{len(rows):,} examples: {shared} shared tokens, and {unshared / len(rows):.1f} more on average")
    return 3 * unshared * token_seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--questions", type=int, default=320, help="a sample of the built-in questions")
    parser.add_argument("--literal", type=int, default=5, help="how many of them (a) is timed on")
    options = parser.parse_args()
    print(f"{DEFAULT_MODEL}, float32, {torch.get_num_threads()} CPU threads")
    token_seconds = seconds_a_token()
    with tempfile.TemporaryDirectory() as scratch:
        run, default, found = Path(scratch) / "run", Path(scratch) / "default", {}
        for name, count in (
            ("anchorlens", options.questions),
            ("script", options.questions),
            ("literal", options.literal),
        ):
            _, peak, output = measure([sys.executable, CONTENDERS, name, run, count])
            found[name] = json.loads(output.splitlines()[-1]) | {"peak": peak}
        lowest = floor(run, token_seconds)
        command, command_peak, _ = measure(
            [sys.executable, "-m", "anchorlens", "run", "--device=cpu", "--no-sources", f"--out={default}"]
        )
        command_floor = floor(default, token_seconds)
        command_stages = json.loads((default / "run.json").read_text())["seconds"]

    ours, script, literal = found["anchorlens"], found["script"], found["literal"]
    print(f"\n{'':<44}{'ms an example':>14}{'peak GB':>9}")
    for label, entry in (
        ("(a) literal, knockout only", literal),
        ("(b) plain transformers", script),
        ("(c) anchorlens", ours),
    ):
        print(f"{label:<44}{1000 * entry['seconds'] / entry['examples']:>14.1f}{entry['peak']:>9.2f}")
        for stage, seconds in entry["stages"].items():
            print(f"      {stage:<38}{1000 * seconds / entry['examples']:>14.1f}")
    print(f"{'(d) floor':<44}{1000 * lowest / ours['examples']:>14.1f}\n")
    knockout = ours["stages"]["knockout"] / ours["examples"]
    print(f"Knockout: {literal['seconds'] / literal['examples'] / knockout:.0f} times faster than (a)")
    print(f"Whole study: {script['seconds'] / ours['seconds']:.1f} times faster than (b)")
    print(
        f"Default command: {command:.1f} s and {command_peak:.2f} GB, "
        f"{command / command_floor:.2f} times its floor of {command_floor:.1f} s"
    )
    drawing = sum(command_stages[stage] for stage in ("probes", "statistics", "pictures"))
    print(f"Probes, statistics and pictures: {100 * drawing / command:.1f}% of it. Stages: {command_stages}")
    for label, entry in (("(a)", literal), ("(b)", script)):
        print(f"Largest difference in probability between {label} and (c): {entry['difference']:.1e}")
    print(f"Responses that differ between (b) and (c): {script['other_responses']}")
    if literal["difference"] > 1e-4 or script["difference"] > 1e-3 or script["other_responses"]:
        sys.exit("The numbers differ.")


if __name__ == "__main__":
    main()

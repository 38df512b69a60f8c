"""Time a study beside the alternatives, on the same questions and prompt, and check that they agree.

    python benchmarks/compare.py [--prompt short] [--questions 320] [--literal 5]

(a) The literal protocol in TransformerLens: one example and one layer at a time. It is timed on a few examples.
(b) A script in plain transformers and scikit-learn.
(c) The same script, which sorts its rows by length and caches the prefix that they share.
(d) anchorlens.

Each runs in its own process, for a peak memory of its own, and loading the model is left out. With the short
prompt, the whole default command is then timed, from start-up to report.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from floor import PASSES, Floor
from measure import measure

from anchorlens.core.settings import DEFAULT_MODEL

CONTENDERS = Path(__file__).with_name("contenders.py")
LABELS = {
    "literal": "(a) literal, knockout only",
    "script": "(b) plain transformers",
    "cached_script": "(c) with a cached prefix",
    "anchorlens": "(d) anchorlens",
}


def compare(run: Path, floor: Floor, options: argparse.Namespace) -> None:
    results = {}
    for name in reversed(LABELS):
        count = options.literal if name == "literal" else options.questions
        _, peak, output = measure([sys.executable, CONTENDERS, name, run, count, options.prompt])
        results[name] = json.loads(output.splitlines()[-1]) | {"peak": peak, "count": count}
    examples = pd.read_parquet(run / "examples.parquet")
    ours = results["anchorlens"]
    rows = [ids.tolist() for ids in examples["token_ids"]]
    shared = len(os.path.commonprefix(rows))  # noqa: RUF071 - no paths
    print(f"{shared} shared tokens, and {sum(map(len, rows)) / len(rows) - shared:.1f} more on average")
    print(f"\n{'':<44}{'ms an example':>14}{'peak GB':>9}{'times ours':>12}{'difference':>12}")
    for name, label in LABELS.items():
        entry = results[name]
        our_seconds = ours["stages"]["knockout"] if name == "literal" else ours["seconds"]
        ms = ms_each(entry["seconds"], entry)
        ratio = ms / ms_each(our_seconds, ours)
        print(f"{label:<44}{ms:>14.1f}{entry['peak']:>9.2f}{ratio:>12.1f}{entry.get('difference', 0):>12.0e}")
        for stage, seconds in entry["stages"].items():
            print(f"      {stage:<38}{ms_each(seconds, entry):>14.1f}")
    print(f"{'The floor':<44}{ms_each(floor.seconds(examples), ours):>14.1f}\n")
    if any(entry.get("difference", 0) > 1e-3 or entry.get("other_responses") for entry in results.values()):
        sys.exit(f"The numbers or the responses differ: {results}")


def ms_each(seconds: float, entry: dict) -> float:
    """Milliseconds for each of a contender's examples."""
    return 1000 * seconds / entry["count"]


def time_command(run: Path, floor: Floor) -> None:
    seconds, peak, _ = measure([sys.executable, "-m", "anchorlens", "run", "--device=cpu", f"--out={run}"])
    stages = json.loads((run / "run.json").read_text())["seconds"]
    passes = sum(stages[stage] for stage in PASSES)
    lowest = floor.seconds(pd.read_parquet(run / "examples.parquet"))
    print(f"Default command: {seconds:.1f} s and {peak:.2f} GB. Stages: {stages}")
    print(f"Its passes, without the sources: {passes:.1f} s, or {passes / lowest:.2f} times their floor")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompt", choices=["short", "chat"], default="short")
    parser.add_argument("--questions", type=int, default=320, help="a sample of the built-in questions")
    parser.add_argument("--literal", type=int, default=5, help="how many of them (a) is timed on")
    options = parser.parse_args()
    floor = Floor()
    print(f"{DEFAULT_MODEL}, float32, {torch.get_num_threads()} CPU threads, {floor.rate / 1e9:.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch) / "run", floor, options)
        if options.prompt == "short":
            time_command(Path(scratch) / "default", floor)


if __name__ == "__main__":
    main()

"""A study's passes on long answers, against one plain pass of each whole row.

It takes RAGTruth's QA file, and times both on its first sources.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import anchorlens as al
from anchorlens.core.settings import DEFAULT_MODEL

COLUMNS = {
    "rows": "responses[]",
    "question": "source.question",
    "context": "source.passages",
    "wrong_spans": "labels",
}
PASSES = ("answers", "clean", "knockout", "random")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--sources", type=int, default=8, help="How many passages, each with all its responses"
    )
    arguments = parser.parse_args()
    lines = arguments.file.read_text(encoding="utf-8").splitlines()[: arguments.sources]
    study = al.run(data=list(map(json.loads, lines)), columns=COLUMNS, block="context", progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    seconds = {stage: study.record["seconds"][stage] for stage in PASSES}

    rows = study.examples.drop_duplicates("parent_id")["token_ids"]
    model = AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=torch.float32, attn_implementation="sdpa"
    )
    start = time.perf_counter()
    with torch.inference_mode():
        for tokens in rows:
            model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1)
    plain = time.perf_counter() - start
    print(
        f"{len(rows)} responses, {len(study.examples)} sentences. Seconds: {seconds}, and {plain:.1f} for plain passes."
    )
    print(
        f"That is {sum(seconds.values()) / plain:.2f} plain passes. The run's peak memory is {peak:.1f} GB."
    )


if __name__ == "__main__":
    main()

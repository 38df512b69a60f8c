"""Time the probes of a 70B-sized model on synthetic activations, read one layer at a time from disk.

    python benchmarks/large_probes.py [--layers 80] [--d-model 8192] [--examples 5000] [--device cuda]

All 80 layers would fill about 200 GB, so the layers cycle over two distinct sets of bfloat16 files (0.5 GB).
The system will probably keep those in its cache: add the time of reading 0.25 GB a layer from your disk.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score

from anchorlens import Settings, probes

DISTINCT_LAYERS = 2


def write_layer(folder: Path, layer: int, correct: np.ndarray, d_model: int) -> None:
    """Activations with a decaying spectrum, a few huge features and one direction that knows the label."""
    generator = torch.Generator().manual_seed(layer)
    factors = torch.randn(len(correct), 256, generator=generator)
    factors[:, 8] += 1.5 * torch.from_numpy(correct)
    loadings = torch.randn(256, d_model, generator=generator) / torch.arange(1, 257).sqrt()[:, None]
    noise = torch.randn(len(correct), d_model, generator=generator)
    noise[:, :4] += 100
    for condition, disturbance in (("clean", 0), ("knockout", 1)):
        disturbed = factors + disturbance * torch.randn(factors.shape, generator=generator)
        states = torch.addmm(noise, disturbed, loadings).bfloat16()
        save_file({"states": states}, folder / f"{condition}-{layer}.safetensors")


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--d-model", type=int, default=8192)
    parser.add_argument("--examples", type=int, default=5000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    correct = np.random.default_rng(0).random(options.examples) < 0.4
    ids = np.arange(options.examples).astype(str)
    examples = pd.DataFrame({"dataset": "synthetic", "id": ids, "group": ids, "correct": correct})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for layer in range(min(DISTINCT_LAYERS, options.layers)):
            write_layer(folder, layer, correct, options.d_model)
        print(f"The layers cycle over {DISTINCT_LAYERS} distinct sets of files.")

        def read(condition: str, layer: int) -> torch.Tensor:
            return load_file(folder / f"{condition}-{layer % DISTINCT_LAYERS}.safetensors")["states"]

        start = time.perf_counter()
        fitted = probes.fit_set(
            examples,
            read,
            Settings(),
            n_layers=options.layers,
            device=options.device,
            on_layer=lambda: print(f"A layer is done after {time.perf_counter() - start:.1f} s"),
        )
        seconds = time.perf_counter() - start

    print(f"{options.layers} layers × {options.d_model} dimensions × {options.examples} examples")
    print(f"{seconds / options.layers:.2f} s a layer on {options.device}, threads: {torch.get_num_threads()}")
    print(f"Peak memory: {peak_gigabytes():.2f} GB, imports and making the data included")
    if options.device.startswith("cuda"):
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated(options.device) / 1e9:.2f} GB")
    print(f"Held-out AUC at the last layer: {roc_auc_score(correct, fitted.clean[:, -1]):.3f}")


if __name__ == "__main__":
    main()

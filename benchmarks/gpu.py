"""Studies and experiments on random weights, each beside its matrix products and a plain transformers script.

    python benchmarks/gpu.py [--shape llama-3-8b] [--size 0.1] [WORK ...]

With a GPU the model has Llama-3-8B's shape. Without one it has 32 layers of width 16, so that little but the
host's time is left, the times are CPU seconds of one thread, and it takes 3% of the rows.
It fails if the script gets other numbers.
"""

import argparse
import math
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
from decoding_step import compare_steps
from floor import PASSES, Floor
from measure import stages_timed_by
from plain_script import PlainScript
from shapes import SHAPES, coin, questions, random_models, with_passages
from watching import Call, DeviceWork, counted_passes, engine_calls

import anchorlens as al
from anchorlens.core.progress import Progress
from anchorlens.engine.engine import Engine
from anchorlens.models.loading import adapt
from anchorlens.models.rounding import tolerance

HAS_GPU = torch.cuda.is_available()
SHORT = 4  # the tokens of a short answer
# The rows, the tokens of a passage, and the run's options.
STUDIES = {
    "short": (3610, 0, {"max_new_tokens": SHORT, "sources": True}),
    "long-answers": (1024, 0, {"max_new_tokens": 64}),
    "passages-720": (256, 720, {}),
    "passages-4000": (64, 4000, {}),
    "hidden-4000": (64, 4000, {"block": "context"}),
    "passages-16000": (16, 16_000, {}),
    "hidden-16000": (16, 16_000, {"block": "context"}),
}
# How many examples each gets.
EXPERIMENTS = {
    "patch": 128,
    "knockout": 128,
    "causal_trace": 16,
    "heads": 64,
    "saliency": 128,
    "token_patch": 1024,
    "answer_only": 1024,
    "idk": 1024,
    "intervene": 1024,
}
DECODING = "decoding"


def clock() -> float:
    if not HAS_GPU:
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable) -> tuple:
    start = clock()
    result = work()
    return result, clock() - start


def reset_peak() -> float:
    """The gigabytes in use, from which a new peak is counted."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> float:
    if HAS_GPU:
        return torch.cuda.max_memory_allocated() / 1e9
    with suppress(OSError):  # only Linux says
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return math.nan


class Benchmark:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        device = "cuda" if HAS_GPU else "cpu"
        self.dtype = torch.bfloat16 if HAS_GPU else torch.float32
        self.options = options
        self.model, self.plain = random_models(options.shape, self.dtype, device, folder, options.layers)
        self.floor = Floor(self.plain.config, self.dtype, device, clock)
        self.script = PlainScript(self.plain, budget=65_536 if HAS_GPU else 8192)
        self.problems: list[str] = []
        self._short_study = None

    def count(self, full_size: int) -> int:
        return math.ceil(full_size * self.options.size)

    def run(self, rows: list[dict], **options) -> al.Study:
        options = {"max_new_tokens": SHORT, "sources": False} | options
        with stages_timed_by(clock):
            return al.run(self.model, rows, grader=coin, reader="rules", progress=False, **options)

    def study(self, name: str) -> list[dict]:
        """The seconds are those that the run records for its stages, so they include grading and saving."""
        full_size, length, options = STUDIES[name]
        count = self.count(full_size)
        rows = with_passages(count, length, self.model.tokenizer) if length else questions(count)
        calls_by_part: dict[str, list[Call]] = {"passes": [], "sources": []}
        before = reset_peak()
        with engine_calls(clock) as calls, _stages_of(calls, calls_by_part):
            study = self.run(rows, **options)
        more_memory = peak() - before
        seconds = study.record["seconds"]
        line = self.line(name, count, calls_by_part["passes"], sum(seconds[stage] for stage in PASSES))
        line |= {"products": self.floor.seconds(study.examples), "more GB": more_memory}
        if length:
            sample = [
                torch.tensor([list(ids)], device=self.plain.device) for ids in study.examples["token_ids"]
            ]
            passes = [timed(partial(self.plain.model, row, use_cache=False))[1] for row in sample[:4]]
            line["x SDPA pass"] = line["seconds"] / count / (sum(passes) / len(passes))
        if not options.get("sources"):
            return [line]
        self._short_study = study
        return [line, self.line("its sources", count, calls_by_part["sources"], seconds["sources"])]

    def experiment(self, name: str) -> list[dict]:
        """The seconds are those inside the engine."""
        if self._short_study is None:
            self._short_study = self.run(questions(max(self.count(1024), 60)))
        work = getattr(self._short_study, name)
        if name == "intervene":
            work = partial(
                work, al.Knockout("question", layers=range(self.model.cfg.n_layers)[1::2]), name="some_layers"
            )
        count = self.count(EXPERIMENTS[name])
        with engine_calls(clock) as calls:
            work(limit=count)
        return [self.line(name, count, calls, sum(call.seconds for call in calls))]

    def line(self, name: str, count: int, calls: list[Call], seconds: float) -> dict:
        line = {"work": name, "rows": count, "seconds": seconds}
        if not self.options.only_ours:
            line["script"] = sum(self.by_script(name, call) for call in calls)
            # Counting slows the host, so the calls are made again.
            with counted_passes() as passes, DeviceWork(self.plain) as device:
                for call in calls:
                    if call.method == "generate" or call is calls[0]:  # a new shard
                        call.engine.release()
                    getattr(call.engine, call.method)(*call.inputs, **call.options)
            calls[0].engine.release()
            line |= {"products": device.flops / self.floor.rate, "passes": len(passes), "waits": device.waits}
        return line

    def by_script(self, name: str, call: Call) -> float:
        """The script's seconds for the same call. NaN if SDPA cannot do it."""
        if call.method == "generate":
            requests, rule = call.inputs
            prompts = [list(request.prompt) for request in requests]
            responses, seconds = timed(partial(self.script.generate, prompts, rule.max_new_tokens))
            same = [ids[0] == response.ids[0] for ids, response in zip(responses, call.result, strict=True)]
            # Random weights have many near ties, which rounding decides.
            agrees = sum(same) >= (0.5 if HAS_GPU else 0.98) * len(same)
        elif call.method == "run" and self.script.takes(*call.inputs):
            readings, seconds = timed(partial(self.script.run, *call.inputs))
            theirs, ours = (
                torch.cat([part.flatten() for part in parts]).float() for parts in (readings, call.result)
            )
            agrees = (theirs - ours).norm() <= tolerance(self.dtype) * theirs.norm()
        else:
            return math.nan
        if not agrees:
            self.problems.append(f"{name}: the script's {call.method} gives other results")
        return seconds


def _stages_of(calls: list[Call], calls_by_part: dict[str, list[Call]]):
    """Sorts a run's calls by the stage that they are in. Those for the report's views are in neither part."""
    timed_stage = Progress.timed

    @contextmanager
    def sorting(progress: Progress, stage: str):
        first = len(calls)
        with timed_stage(progress, stage):
            yield
        calls_by_part.get("passes" if stage in PASSES else stage, []).extend(calls[first:])

    return patch.object(Progress, "timed", sorting)


def show(lines: list[dict]) -> None:
    table = pd.DataFrame(lines).set_index("work")
    for column in ("products", "script"):
        if column in table:
            table[f"x {column}"] = table["seconds"] / table[column]
    print(table.to_string(float_format="{:.3g}".format, na_rep=""))


def main() -> None:
    every_work = [DECODING, *STUDIES, *EXPERIMENTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", nargs="*", help=f"by default all of {', '.join(every_work)}")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b" if HAS_GPU else "narrow")
    parser.add_argument("--size", type=float, default=1 if HAS_GPU else 0.03, help="the share of the rows")
    parser.add_argument("--layers", type=int, help="fewer layers than the shape has")
    parser.add_argument("--only-ours", action="store_true", help="leave out the script and the counts")
    options = parser.parse_args()
    if unknown := set(options.work) - set(every_work):
        parser.error(f"{min(unknown)} is not one of {', '.join(every_work)}")
    if not options.size > 0:
        parser.error("--size must be above 0")
    if not HAS_GPU:
        torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")  # of probes that mean nothing
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = Benchmark(options, Path(scratch))
        device = torch.cuda.get_device_name() if HAS_GPU else "one CPU thread"
        print(f"{options.shape} in {benchmark.dtype} on {device}, {benchmark.floor.rate / 1e9:,.0f} GFLOP/s")
        benchmark.run(questions(8))  # so that no work pays for imports and first kernels
        for name in options.work or every_work:
            if name == DECODING:
                print(compare_steps(Engine(adapt(benchmark.model)), benchmark.script, clock), flush=True)
            else:
                lines += benchmark.study(name) if name in STUDIES else benchmark.experiment(name)
                print(f"{name}: done", file=sys.stderr, flush=True)
    if lines:
        show(lines)
    if benchmark.problems:
        sys.exit("\n".join(benchmark.problems))


if __name__ == "__main__":
    main()

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.mark.full
def test_the_gpu_benchmark_runs_and_its_script_gets_our_numbers():
    work = ["short", "passages-720", "patch", "causal_trace", "intervene"]
    command = [sys.executable, BENCHMARK, "--shape=narrow", "--layers=3", "--size=0.02", *work]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    assert set(work) <= {line.split()[0] for line in finished.stdout.splitlines()}

"""A few cells of each published matrix. scripts/ioi.py checks them all."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import anchorlens as al

ROOT = Path(__file__).parents[2]
FILE = ROOT.parent / "shared/data/ioi/gpt2.json"


@pytest.mark.full
@pytest.mark.real
@pytest.mark.skipif(not FILE.exists(), reason="needs shared/data")
def test_the_hooks_repeat_the_largest_cell_of_each_ioi_matrix():
    script, data = runpy.run_path(str(ROOT / "scripts/ioi.py")), json.loads(FILE.read_text())
    model, matrices = al.load_model("gpt2", dtype="float32"), script["matrices"](data)
    assert len(matrices) == 8
    for site, expected in matrices.items():
        layer, column = map(int, np.unravel_index(np.abs(expected).argmax(), expected.shape))
        found = script["patcher"](model, data, site)(layer, column)
        assert found == pytest.approx(expected[layer, column], abs=1e-4), site

"""Whole runs against their recorded tables: a change of the code moves no number beyond rounding."""

import pandas as pd
import pytest
import tiny
from golden import studies

PROBABILITY = 1e-3  # the solver stops within this of the optimum, wherever rounding leads it


def recorded(run):
    return {path.stem: pd.read_parquet(path) for path in (studies.HERE / run).glob("*.parquet")}


def assert_close(found, expected, name, *, tolerance=PROBABILITY, outliers=0.0):
    """`outliers` is the share of a column that may differ, where rounding can tip a verdict or a token."""
    found, expected = found.reset_index(drop=True), expected.reset_index(drop=True)
    assert (list(found.columns), len(found)) == (list(expected.columns), len(expected)), name
    for column in expected:
        new, old = found[column], expected[column]
        if old.dtype.kind == "f":
            scale = 100 if old.abs().max() > 1.5 else old.abs().max()  # points, or a probability or less
            same = ((new - old).abs() <= tolerance * scale) | (new.isna() & old.isna())
        else:
            new, old = (part.map(lambda cell: str(pd.Series(cell).tolist())) for part in (new, old))
            same = new.fillna("") == old.fillna("")
        assert (~same).mean() <= outliers, f"{name}.{column}:\n{pd.concat([new, old], axis=1)[~same]}"


@pytest.mark.tl3
@pytest.mark.parametrize("run", ["tiny", pytest.param("variants", marks=pytest.mark.full)])
def test_a_tiny_run_with_every_experiment_and_detector(run):
    """As a HookedTransformer where there is one, and otherwise as a bridge."""
    found, expected = getattr(studies, run)(tiny.load(studies.MODEL, tiny.KINDS[-1])), recorded(run)
    assert found.keys() == expected.keys()
    for name, table in expected.items():
        assert_close(found[name], table, name)


@pytest.mark.real
def test_one_set_of_the_default_run():
    found = studies.default("Science")
    for name, table in recorded("default").items():
        assert_close(found[name], table.query("dataset == 'Science'"), name, tolerance=5e-3, outliers=0.02)

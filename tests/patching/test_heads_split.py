"""A map of heads is split by a column with no pass of the model."""

import numpy as np
import pytest
import tiny
from filelock import FileLock

import anchorlens as al
from anchorlens.engine.engine import Engine


@pytest.mark.usefixtures("quick_pictures")
def test_a_split_map_only_draws_and_equals_a_search_of_each_part(model_of, tmp_path, monkeypatch):
    for bound in ("_FEWEST_STEPS", "_MOST_STEPS"):  # or an example's steps would depend on its company
        monkeypatch.setattr(f"anchorlens.patching.head_search.{bound}", 4)
    rows = [row | {"part": "odd" if index % 2 else "even"} for index, row in enumerate(tiny.answered(12))]
    options = {"prompt": "raw", "progress": False}
    circuit = al.run(model_of(), rows, out=tmp_path, **options).heads(readout="answer", top=2)
    alone = [al.run(model_of(), rows[start::2], **options).heads(readout="answer", top=2) for start in (0, 1)]

    monkeypatch.delattr(Engine, "run")
    files = sorted(tmp_path.rglob("*"))
    with FileLock(tmp_path / ".lock"):
        figure = circuit.plot(by="part")
    assert {*tmp_path.rglob("*")} <= {*files, tmp_path / ".lock"}
    maps = [axes for axes in figure.axes if axes.images]
    assert [axes.get_title().split("\n")[0] for axes in maps] == ["part = even", "part = odd"]
    for axes, search in zip(maps, alone, strict=True):
        expected = search.table.pivot(index="layer", columns="head", values="effect")
        np.testing.assert_allclose(axes.images[0].get_array(), expected, atol=1e-5)
    assert not np.allclose(*(axes.images[0].get_array() for axes in maps), atol=1e-2)

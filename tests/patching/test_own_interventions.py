"""A user's functions and subclasses give what the equal plain value gives, also after the folder is opened again."""

from dataclasses import dataclass

import numpy as np
import pytest
import tiny
import torch

import anchorlens as al

pytestmark = pytest.mark.usefixtures("quick_pictures")
OPTIONS = {"prompt": "raw", "folds": 3, "penalty": 1, "sources": False, "progress": False}
ROWS = [row for row in tiny.answered(40) if "capital" in row["question"]]


@pytest.mark.parametrize("other_column", ["property", "correct", "relation"])
def test_sets_with_the_same_texts_get_their_own_activations_under_a_function(model_of, other_column):
    first = [row | {"property": "capital", "relation": "first"} for row in ROWS]
    changes = {
        "property": lambda row: "is",
        "correct": lambda row: not row["correct"],
        "relation": lambda row: "other",
    }
    second = [row | {other_column: changes[other_column](row)} for row in first]
    study = al.run(model_of(), {"A": first, "B": second}, **OPTIONS)

    def hide_some(batch):
        """Each of the three columns decides what is hidden."""
        chosen = [example.correct and example.relation == "first" for example in batch.examples]
        return al.hooks.knockout(
            [span * hides for span, hides in zip(batch.positions("property"), chosen, strict=True)]
        )

    study.intervene(hide_some, name="function")
    study.intervene(al.Knockout("property"), name="value")
    for dataset, rows in study.examples.groupby("dataset"):
        hidden, clean = (study.activations(2, dataset=dataset, condition=name) for name in ("value", "clean"))
        is_chosen = torch.tensor((rows["correct"] & (rows["relation"] == "first")).to_numpy(bool))
        expected = torch.where(is_chosen[:, None], hidden, clean)
        assert not torch.allclose(hidden, clean, atol=1e-2)
        torch.testing.assert_close(
            study.activations(2, dataset=dataset, condition="function"), expected, atol=1e-4, rtol=0
        )


class Named(al.Knockout):
    @property
    def label(self):
        return "My knockout"


@dataclass(frozen=True)
class EarlyPatch(al.Patch):
    depth: int = 1

    def __post_init__(self):
        object.__setattr__(self, "layers", range(self.depth))


class Removal(al.Swap):
    def __init__(self):
        super().__init__("subject", source="nothing")


@pytest.fixture(scope="module")
def study(model_of, tmp_path_factory):
    return al.run(model_of(), ROWS, out=tmp_path_factory.mktemp("run"), **OPTIONS)


@pytest.mark.parametrize(
    ("subclassed", "plain"),
    [
        (Named("subject", layers=1), al.Knockout("subject", layers=1)),
        (EarlyPatch("subject", depth=2), al.Patch("subject", layers=[0, 1])),
        (Removal(), al.Swap("subject", source="nothing")),
    ],
)
def test_a_subclass_runs_and_is_read_back(study, subclassed, plain):
    table = study.intervene(subclassed, name="mine").table
    np.testing.assert_array_equal(table["p_after"], study.intervene(plain, name="plain").table["p_after"])
    reopened = al.load(study.folder, model="no model is needed", progress=False)
    mine, expected = (reopened.activations(2, condition=name) for name in ("mine", "plain"))
    torch.testing.assert_close(mine, expected, equal_nan=True)
    assert reopened.record["interventions"]["mine"]["label"] == subclassed.label


@pytest.mark.parametrize(
    ("base", "method"), [(al.Knockout, "bind"), (al.Patch, "bind"), (al.Swap, "swapped")]
)
def test_a_subclass_that_does_something_else_is_refused_at_once(study, base, method):
    different = type("Different", (base,), {method: lambda *_: 1 / 0})
    with pytest.raises(al.AnchorlensError, match=f"Different changes what a {base.__name__} does"):
        study.intervene(different(), name="different")

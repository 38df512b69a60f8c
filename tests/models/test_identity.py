"""A model with other weights, hooks or dtype never gets another model's results."""

import shutil
from itertools import product

import numpy as np
import pytest
import reference
import tiny
import torch

import anchorlens as al

pytestmark = pytest.mark.usefixtures("quick_pictures")
POINT = "blocks.0.hook_resid_post"


@pytest.fixture
def editable(folder_of, kind):
    """A model that the test may change."""
    return tiny.load(folder_of(), kind)


def balanced(rows):
    """The fewest that get a probe: under a hook, each row is a pass of its own."""
    right = [row for row in rows if tiny.coin(row["question"])]
    wrong = [row for row in rows if not tiny.coin(row["question"])]
    return right[:10] + wrong[:10]


def run(model, rows=None, sources=False, **options):
    rows = rows or balanced(tiny.answered())
    return al.run(model, rows, folds=3, sources=sources, progress=False, **options)


def late(strength=3.0):
    def steer(resid, hook):
        resid[:, 30:, :8] += strength

    return steer


def on_one_token(model, strength=3.0):
    """A hook that no trial input sets off."""
    seen, token = [], model.tokenizer.encode(" capital", add_special_tokens=False)[0]
    model.hook_dict["hook_embed"].add_hook(lambda embedded, hook: seen.append(embedded))
    with torch.no_grad():
        model(torch.tensor([[token]]))
    model.reset_hooks()

    def steer(embedded, hook):
        hit = (embedded == seen[0][0, 0]).all(-1, keepdim=True)
        return embedded + strength * hit if hit.any() else None

    return steer


def add_with_pytorch(model, steer):
    return model.blocks[0].mlp.register_forward_hook(lambda module, given, output: steer(output, None))


# Each class holds hooks in its own way. Whether a trial input sets one off does not depend on the class.
@pytest.mark.parametrize(
    ("kind", "how"), [*product(tiny.KINDS, ["late", "pytorch"]), ("bridge", "one token")]
)
def test_a_hook_never_meets_the_results_of_the_model_without_it(editable, tmp_path, how):
    study = run(editable, out=tmp_path / "plain")
    before = {path: path.read_bytes() for path in study.folder.rglob("*") if path.is_file()}
    if how == "pytorch":
        add_with_pytorch(editable, late())
    else:
        editable.add_hook(*((POINT, late()) if how == "late" else ("hook_embed", on_one_token(editable))))
    for attempt in (lambda: run(editable, out=study.folder), lambda: study.intervene(al.Knockout(layers=0))):
        with pytest.raises(al.AnchorlensError, match="hook"):
            attempt()
    assert {path: path.read_bytes() for path in study.folder.rglob("*") if path.is_file()} == before
    hooked = run(editable, out=tmp_path / "hooked")
    assert (hooked.effects["p_clean"] - study.effects["p_clean"]).abs().max() > 1e-3
    assert len(hooked.record["model"]["hooks"]) == 1
    assert not list(hooked.folder.glob("cache/*"))
    assert (
        hooked.record["routes"]["clean"][0]["declined"]["shared prefix"] == "the model has hooks of its own"
    )


@pytest.mark.parametrize(
    ("kind", "how"), [(tiny.KINDS[-1], "late"), pytest.param("bridge", "one token", marks=pytest.mark.full)]
)
def test_a_run_under_a_hook_takes_that_hook_again_and_no_other(editable, tmp_path, how):
    def hooked(strength):
        editable.reset_hooks()
        editable.add_hook(
            *((POINT, late(strength)) if how == "late" else ("hook_embed", on_one_token(editable, strength)))
        )
        return editable

    study = run(hooked(3), out=tmp_path)
    assert run(hooked(3), out=tmp_path).effects.equals(study.effects)
    assert (
        al.load(tmp_path, model=editable, progress=False)
        .intervene(lambda batch: [])
        .table["delta_p"]
        .abs()
        .max()
        < 1e-3
    )
    with pytest.raises(al.AnchorlensError, match="holds another run"):
        run(hooked(4), out=tmp_path)
    for other in (hooked(4), None):
        with pytest.raises(al.AnchorlensError, match="not the model that the run used"):
            al.load(tmp_path, model=other, progress=False).answer_only()


def test_hooks_that_only_look_leave_experiments_and_the_cache_alone(editable, tmp_path):
    seen = []
    add_with_pytorch(editable, lambda output, hook: seen.append(0))
    study = run(editable, sources=True, out=tmp_path)
    assert study.record["model"]["hooks"] == []
    assert list(tmp_path.glob("cache/activations-*"))
    editable.add_hook(POINT, lambda resid, hook: seen.append(1))
    assert len(study.answer_only().table)
    assert set(seen) == {0, 1}


@pytest.mark.parametrize("rows", [slice(None), 0])
def test_a_hook_on_the_last_position_acts_as_on_one_example_at_a_time(editable, plain, rows):
    def steer(resid, hook=None):
        resid[rows, -1, :8] += 3.0

    editable.add_hook(POINT, steer)
    study = run(editable, balanced(tiny.questions()), grader=tiny.coin, max_new_tokens=1, batch_tokens=4096)
    handle = reference.blocks(plain)[0].register_forward_hook(lambda module, given, output: steer(output))
    try:
        examples = study.examples.dropna(subset="fold")
        assert len(examples) == 20
        for example in examples.iloc[::2].itertuples():
            prompt = example.token_ids[: example.prompt_length]
            assert example.token_ids == prompt + reference.greedy(plain, prompt, 1)
            expected = reference.probe(
                study, example, 2, reference.forward(plain, example.token_ids)[1][2, -1]
            )
            reported = study.effects.query("id == @example.id and layer == 2")["p_clean"]
            np.testing.assert_allclose(reported, expected, atol=1e-4)
    finally:
        handle.remove()


def test_an_edit_of_any_one_weight_is_noticed(editable, tmp_path):
    study = run(editable, out=tmp_path)
    weights = list(getattr(editable, "original_model", editable).parameters())
    for weight in weights[:: len(weights) // 7]:
        corner = weight.data[(-1,) * (weight.ndim - 1)]
        corner[-1] += 2**-12
        for attempt in (lambda: run(editable, reuse=tmp_path), study.answer_only):
            with pytest.raises(al.AnchorlensError, match="its weights differ"):
                attempt()
        corner[-1] -= 2**-12


def test_a_moved_model_is_loaded_in_the_recorded_dtype(folder_of, tmp_path):
    expected = run(folder_of(), dtype="bfloat16", out=tmp_path / "a")
    copy, moved = (
        shutil.copytree(expected.folder, tmp_path / "b"),
        shutil.copytree(folder_of(), tmp_path / "moved"),
    )
    for options in ({"model": tiny.load(moved)}, {"dtype": "float32"}):
        with pytest.raises(al.AnchorlensError, match="its dtype is float32, not bfloat16"):
            al.load(copy, progress=False, **options).answer_only()
    assert al.load(copy, model=moved, progress=False).answer_only().table.equals(expected.answer_only().table)

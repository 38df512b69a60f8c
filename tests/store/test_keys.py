"""A shard's key holds everything that decides its values."""

import dataclasses
import json
from functools import partial

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.analysis.saliency import MeanSaliency
from anchorlens.core.example import from_table
from anchorlens.detectors.methods.baselines import YesOverNo
from anchorlens.detectors.methods.reweighting import ReadReweighted, StrengthGradients
from anchorlens.engine.decoding import Request, Sampler
from anchorlens.engine.passes import (
    Block,
    Custom,
    Fade,
    Noise,
    Overwrite,
    Pass,
    Push,
    Scale,
    Steering,
    Target,
)
from anchorlens.engine.readouts import Gradient, LogProbability, ProbeLogit
from anchorlens.patching.causal_trace import Corruptions, Draw, Restore
from anchorlens.patching.head_search import FullKnockout, IntegrateGradients, KnockOutHeads
from anchorlens.patching.sweep import SweepWindows
from anchorlens.patching.user_function import _HookBuilder
from anchorlens.pipeline.new_answers import ReadLayer
from anchorlens.pipeline.reader_task import FindAnswers, FindAnswersInWindows
from anchorlens.pipeline.responses import Answer, Generate, Score
from anchorlens.pipeline.tasks import ReadActivations, SumActivations, Task
from anchorlens.store.keys import digest, model_digest
from anchorlens.text.passages import Passage

STORED = tiny.FORMAT_1.parent / "a07340d" / "run"
EXAMPLE = from_table(al.load(STORED).examples)[0]
TOKENS = (5, 6, 7, 8)
BLOCK = Block((1,), "mask", (3,), ((0, 1),), layers=(0,))
NOISE = Noise((1,), 3.0, 7)
READOUT = ProbeLogit("resid_post", layers=[2])
BLOCKED = Pass(TOKENS, BLOCK, target=Target(2, torch.ones(3), 0.5))
SCALED = Pass(TOKENS, Scale((3,), (1,), torch.ones(2, 1, 1, 1)))
PUSH = Push(Steering("resid_post", "add", {1: torch.ones(3)}), 3)
PASSES = [
    Pass(TOKENS, noise=NOISE),
    Pass(TOKENS, Block((1,), "mask")),
    Pass(TOKENS, Fade(BLOCK, torch.ones(2, 2))),
    Pass(TOKENS, Overwrite("mlp_out", (1,), {0: torch.ones(1, 3)}, (2,))),
    Pass(TOKENS, Overwrite("mlp_out", (1,), Pass((9, 10), read=(1,)))),
    Pass(TOKENS, Custom(_HookBuilder("function-0", list), EXAMPLE)),
    BLOCKED,
    SCALED,
]
WORK = [
    (ReadActivations("resid_post"), PASSES),
    (SumActivations("attn_out"), [Pass(TOKENS, read=(1, 2))]),
    (Generate(3, True, (0, 1)), [[5, 6], [5, 7]]),
    (Answer(Generate(3, True, (0, 1)), "new"), [Request(TOKENS, PUSH, Sampler(0.7, 5))]),
    (ReadLayer("resid_post", 1), [Pass(TOKENS)]),
    (Score(), [([5, 6], [7])]),
    (FindAnswers("hash", len), [Passage("Who?", "It was Ann.", ((0, 10),), ((7, 10),))]),
    (FindAnswersInWindows("hash", len), [Passage("Who?", "It was Ann.", ((0, 10),), ((7, 10),))]),
    (SweepWindows("patch", LogProbability(), [[0], [1]]), [BLOCKED]),
    (Restore(READOUT, 3, "mlp_out", 1), [Corruptions(Pass(TOKENS), [Draw(NOISE, {"last": 3})])]),
    (FullKnockout(READOUT, (3, 4)), [BLOCKED]),
    (IntegrateGradients(READOUT, (3, 4), 2), [BLOCKED]),
    (KnockOutHeads(READOUT, (3, 4), [[1]]), [(BLOCKED, [[2, 3]])]),
    (MeanSaliency("resid_post", 2, torch.ones(3, 4), torch.ones(3)), [EXAMPLE]),
    (YesOverNo(), [([5, 6], [[7], [8]])]),
    (ReadReweighted("resid_post", [1]), [[SCALED]]),
    (
        StrengthGradients("resid_post", [torch.ones(2, 2)], [torch.ones(2, 4)], [torch.ones(3, 2)]),
        [(0, EXAMPLE)],
    ),
]


def variants(value):
    """Copies of the value, each with one change somewhere inside it."""
    if dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            for changed in variants(getattr(value, field.name)):
                yield dataclasses.replace(value, **{field.name: changed})
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from (value | {name: changed} for changed in variants(part))
    elif isinstance(value, list | tuple):
        rebuild = getattr(value, "_make", type(value))
        for index, part in enumerate(value):
            yield from (rebuild([*value[:index], changed, *value[index + 1 :]]) for changed in variants(part))
        is_record = hasattr(value, "_make") or len(set(map(type, value))) > 1
        if value and not is_record:
            yield rebuild([*value, value[0]])
    elif isinstance(value, torch.Tensor):
        nudged = value.clone()
        nudged.view(-1)[-1] += 1e-6
        yield from (nudged, value.double(), value[None])
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int | float):
        yield value + 1
    elif isinstance(value, str):
        yield value + "x"
    elif value is None:
        yield (1,)


def tasks_in_the_package(kind=Task):
    for subclass in kind.__subclasses__():
        if subclass.__module__.startswith("anchorlens") and not subclass.__name__.startswith("_"):
            yield subclass
        yield from tasks_in_the_package(subclass)


def name_of(task, items, model="model"):
    return task.key(items).file_name(model)


def test_every_task_is_tested_here():
    assert {type(task) for task, _ in WORK} == set(tasks_in_the_package())


@pytest.mark.parametrize(("task", "items"), WORK, ids=[type(task).__name__ for task, _ in WORK])
def test_changing_any_input_changes_the_key(task, items):
    names = [name_of(task, items), name_of(task, items, "another model")]
    names += [name_of(changed, items) for changed in variants(task)]
    names += [name_of(task, changed) for changed in variants(items) if is_shaped_like(changed, items)]
    assert len(set(names)) == len(names) > 4
    assert name_of(dataclasses.replace(task), list(items)) == names[0]


def is_shaped_like(changed, items):
    """`variants` also puts a tuple in place of a missing edit, which no pass can have."""
    return not any(isinstance(getattr(item, "edit", None), tuple) for item in changed)


POSITIONS = st.lists(st.integers(1, 2), min_size=1, max_size=2, unique=True).map(tuple)
BLOCKS = st.builds(
    Block, POSITIONS, st.sampled_from(["mask", "zero"]), st.none() | POSITIONS, layers=st.none() | POSITIONS
)
SHARDS = st.lists(
    st.builds(Pass, st.sampled_from([TOKENS, TOKENS[::-1]]), st.none() | BLOCKS), min_size=1, max_size=2
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(SHARDS, SHARDS)
def test_two_shards_have_one_key_only_if_they_are_equal(first, second):
    keys = [ReadActivations("resid_post").key(shard) for shard in (first, second)]
    assert (keys[0].file_name("model") == keys[1].file_name("model")) == (first == second)
    assert (keys[0].row_keys("model")[0] == keys[1].row_keys("model")[0]) == (first[0] == second[0])
    assert keys[0].row_keys("model") != keys[0].row_keys("another model")


def test_the_models_part_follows_its_weights_and_not_its_name_or_device():
    model = json.loads((STORED / "run.json").read_text())["model"]
    assert model_digest(model | {"name": "moved", "source": "elsewhere", "device": "cuda"}) == model_digest(
        model
    )
    for name in ("dtype", "weights", "all_weights", "signature"):
        assert model_digest(model | {name: next(variants(model[name]))}) != model_digest(model)


def test_a_value_that_could_hide_an_input_is_refused():
    scale = 2

    def inner(gradient):
        return scale * gradient

    for function in (
        inner,
        lambda gradient: gradient,
        partial(torch.sum, dim=0),
        torch.ones(2).add,
        object(),
    ):
        with pytest.raises(TypeError, match="cannot be part of a cache key"):
            digest(Gradient(READOUT, function))
    assert digest(Gradient(READOUT, torch.flatten)) != digest(Gradient(READOUT, torch.abs))


def test_a_task_whose_options_are_not_fields_is_refused():
    class Plain(Score):
        def __init__(self, scale):
            self.scale = scale

    with pytest.raises(TypeError, match=r"Plain\.scale cannot be part of a cache key"):
        name_of(Plain(2), [([5], [6])])


@pytest.mark.usefixtures("quick_pictures")
def test_two_models_share_no_shard(folder_of, tmp_path):
    shards = []
    for seed in (0, 1):
        al.run(folder_of(seed=seed), tiny.answered(12), out=tmp_path / str(seed), progress=False)
        shards.append({path.name for path in (tmp_path / str(seed) / "cache").iterdir()})
    assert len(shards[0]) == len(shards[1]) == 4
    assert shards[0].isdisjoint(shards[1])

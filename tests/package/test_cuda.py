"""CUDA against the CPU. With a GPU, the other tests' models run on it too: see `tiny.DEVICE`."""

import pandas as pd
import pytest
import tiny
import torch

import anchorlens as al
from anchorlens.core.model_options import ModelOptions
from anchorlens.detectors.methods import reweighting
from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Activations
from anchorlens.models.loading import adapt, choose_dtype

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("quick_pictures"),
]
OPTIONS = {"grader": tiny.coin, "max_new_tokens": 3, "progress": False}


def assert_same(found, expected):
    assert found.examples["token_ids"].tolist() == expected.examples["token_ids"].tolist()
    columns = ["id", "condition", "layer", "p_clean", "p_after"]
    pd.testing.assert_frame_equal(found.effects[columns], expected.effects[columns], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_run_equals_the_cpu_s(folder_of, kind, family):
    found, expected = (
        al.run(tiny.load(folder_of(family), kind, device=device), tiny.questions(), prompt="raw", **OPTIONS)
        for device in ("cuda", "cpu")
    )
    assert_same(found, expected)


def test_experiments_and_detectors_equal_the_cpu_s(folder_of, kind, monkeypatch):
    monkeypatch.setattr(reweighting, "STEPS", 2)
    studies = []
    for device in ("cuda", "cpu"):
        study = al.run(tiny.load(folder_of(), kind, device=device), tiny.answered(), folds=3, progress=False)
        for sweep in (study.patch, study.knockout, study.heads, study.causal_trace):
            sweep(limit=6)
        for experiment in (study.token_patch, study.answer_only, study.saliency, study.idk, study.detect):
            experiment()
        study.generate(al.Knockout("subject", heads=[(1, 2)]), samples=2, limit=6)
        study.steer(strengths=[4], controls=1, limit=6)
        studies.append(study)
    assert_same(*studies)
    sweeps = ("patches", "knockouts", "heads", "causal_scores")
    for name in (*sweeps, "saliency", "idk", "generations", "steered", "detections"):
        pd.testing.assert_frame_equal(*(study.tables[name] for study in studies), atol=2e-3, obj=name)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_runs_and_detectors_move_between_devices(folder_of, tmp_path, first, second):
    study = al.run(folder_of(), tiny.answered(), device=first, out=tmp_path / "run", progress=False)
    detector = study.detector()
    moved = al.load_detector(detector.save(tmp_path / "detector"), device=second)
    scores = (one.score(tiny.answered(9), progress=False) for one in (detector, moved))
    pd.testing.assert_frame_equal(*scores, atol=1e-3)
    reopened = al.load(tmp_path / "run", device=second, progress=False)
    pd.testing.assert_frame_equal(reopened.saliency().table, study.saliency().table, atol=1e-4)


def test_asking_for_the_cpu_leaves_the_gpu_alone(folder_of, tmp_path):
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    al.run(folder_of(), tiny.answered(), device="cpu", out=tmp_path, progress=False).detect("probe")
    al.load(tmp_path, device="cpu", progress=False).detect("mixture")
    assert torch.cuda.memory_stats().get("allocation.all.allocated", 0) == before


def test_the_default_dtype_follows_the_model_s_size(folder_of):
    adapter = adapt(folder_of())
    assert (adapter.device.type, adapter.dtype) == ("cuda", torch.float32)
    large = tiny.config("llama3", hidden_size=8192, intermediate_size=28672, num_hidden_layers=80)
    assert choose_dtype(ModelOptions(), adapter.device, large).itemsize == 2


def test_an_automatic_device_map_gives_the_same_run(folder_of):
    found = al.run(folder_of(), tiny.questions(), device_map="auto", dtype="float32", **OPTIONS)
    assert found.record["model"]["device"] == "cuda"
    assert_same(found, al.run(folder_of(), tiny.questions(), device="cpu", **OPTIONS))


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="offloading needs TransformerLens 4")
@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_a_split_between_the_gpu_and_the_host_is_refused(folder_of, tmp_path, rest):
    with pytest.raises(al.AnchorlensError, match="between a GPU and the CPU or disk"):
        al.load_model(folder_of(), device_map={"model": 0, "lm_head": rest}, offload_folder=str(tmp_path))


def test_really_running_out_of_memory_shrinks_the_batch(folder_of, kind):
    model = tiny.load(folder_of(), kind)
    generator = torch.Generator().manual_seed(0)
    passes = [
        Pass(tuple(row), Block((1,), "mask"))
        for row in torch.randint(900, (384, 100), generator=generator).tolist()
    ]
    expected = Engine(adapt(model)).run(passes, Activations("resid_post"))
    engine = Engine(adapt(model), batch_tokens=40_000)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 50e6
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        found = engine.run(passes, Activations("resid_post"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert engine._budget < 40_000
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_tf32_that_the_user_switched_on_works_and_stays_on(folder_of):
    expected = al.run(folder_of(), tiny.answered(), device="cpu", progress=False)
    torch.set_float32_matmul_precision("high")
    try:
        found = al.run(folder_of(), tiny.answered(), progress=False)
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (found.effects["p_after"] - expected.effects["p_after"]).abs().max() < 0.02

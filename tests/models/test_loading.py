import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers

import anchorlens as al
from anchorlens.core.model_options import ModelOptions
from anchorlens.models.loading import choose_device, choose_dtype


@pytest.mark.parametrize(
    ("hub_says", "message"),
    [
        ("You are trying to access a gated repo.", "gated. Accept its terms"),
        (
            "a/b is not a local folder and is not a valid model identifier listed on",
            "the hub has no such model",
        ),
        ("We couldn't connect to the hub to load the files", "cannot be reached"),
    ],
)
def test_hub_failures_get_one_clear_message(monkeypatch, hub_says, message):
    def fail(*args, **options):
        raise OSError(hub_says)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    with pytest.raises(al.AnchorlensError, match=f"Cannot load the model a/b: .*{message}"):
        al.load_model("a/b")


def test_remote_code_is_not_run_by_default(tmp_path, folder_of):
    folder = Path(shutil.copytree(folder_of(), tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(al.AnchorlensError, match="trust_remote_code"):
        al.load_model(folder)
    assert not (tmp_path / "ran").exists()


def test_wrong_models_and_options(tmp_path, folder_of, plain, model):
    for given, options, message in [
        (tmp_path / "absent", {}, "no model folder"),
        (tmp_path, {}, "no config.json"),
        (plain, {}, "not a LlamaForCausalLM"),
        (model, {"dtype": "bfloat16"}, "only for a model given by name"),
        (folder_of(), {"dtype": "int4"}, "'float32', 'bfloat16', 'float16'"),
        (folder_of(), {"device": "gpu"}, "device 'gpu' cannot be used"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            al.run(given, tiny.answered(), progress=False, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": 99}, "device '99' cannot be used"),
        ({"device_map": np.int64(99)}, "device '99' cannot be used"),
        ({"device": 0, "device_map": 0}, "not both"),
        ({"dtype": 0}, "dtype must be one of"),
        ({"revision": "main"}, "is a local folder"),
        ({"revision": 3000}, "revision must be the name"),
        ({"offload_folder": "spill"}, "needs a device_map"),
        ({"offload_folder": "spill", "device_map": "cpu"}, "needs a device_map"),
        ({"offload_folder": "spill", "device_map": {"": "cpu"}}, "needs a device_map"),
        ({"trust_remote_code": "no"}, "trust_remote_code must be"),
        ({"batch_tokens": 0}, "batch_tokens must be a whole number"),
    ],
    ids=str,
)
def test_a_loading_option_that_cannot_act_is_refused(folder_of, options, message):
    with pytest.raises(al.AnchorlensError, match=message):
        al.run(folder_of(), tiny.answered(2), progress=False, **options)


@pytest.mark.parametrize("option", ["device", "device_map"])
def test_the_first_gpu_is_not_taken_for_no_choice(model_of, folder_of, option):
    with pytest.raises(al.AnchorlensError, match=f"{option} can be set only for a model given by name"):
        al.load(tiny.FORMAT_1 / "run", model=model_of(), **{option: np.int64(0)})
    if not torch.cuda.is_available():
        with pytest.raises(al.AnchorlensError, match="device '0' cannot be used"):
            al.run(folder_of(), tiny.answered(2), progress=False, **{option: 0})


@pytest.mark.parametrize("device_map", ["cpu", torch.device("cpu"), "auto"], ids=repr)
def test_a_device_map_may_be_one_device_or_a_strategy(folder_of, device_map):
    al.check_model(al.load_model(folder_of(), device_map=device_map), sites=[])


def test_overflow_in_float16_is_named(folder_of, kind):
    model = tiny.load(folder_of(), kind, torch.float16)
    for weight in model.parameters():
        weight.data *= 1000
    with pytest.raises(al.AnchorlensError, match=r"overflow\. If it runs in float16"):
        al.check_model(model)


def test_a_device_map_without_a_gpu_gets_float32(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    options = ModelOptions(device_map={"model": "cpu", "lm_head": "disk"})
    place = choose_device(None, options.device_map)
    assert choose_dtype(options, place, tiny.config("llama3")) == torch.float32
    assert choose_device(None, "cpu").type == "cpu"
    assert choose_device(None, "auto").type == choose_device(None, {"model": 0}).type == "cuda"


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="disk offload needs TransformerLens 4")
def test_disk_offload_gives_the_same_run(tmp_path, folder_of):
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"), "cpu")
    places |= dict.fromkeys(("model.layers.1", "model.layers.2", "lm_head"), "disk")
    split = al.load_model(folder_of(), device_map=places, offload_folder=str(tmp_path))
    assert any(weight.is_meta for weight in split.original_model.parameters())
    options = {"data": tiny.questions(), "grader": tiny.coin, "max_new_tokens": 3, "progress": False}
    found, expected = al.run(split, **options), al.run(folder_of(), device="cpu", **options)
    assert found.record["model"]["all_weights"] == expected.record["model"]["all_weights"]
    assert found.examples["token_ids"].tolist() == expected.examples["token_ids"].tolist()
    torch.testing.assert_close(
        *(torch.tensor(one.effects["p_after"].to_numpy()) for one in (found, expected)), atol=1e-4, rtol=0
    )

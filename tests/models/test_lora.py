"""Adapters are merged and recorded, or refused. They are never ignored."""

import json
import shutil
from importlib.util import find_spec

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens.models.lora import describe_layers
from anchorlens.models.wording import model_details

TOKENS = torch.tensor([[0, 300, 400, 500]])
QUICK = {"data": tiny.answered(2), "sources": False, "progress": False}
needs_peft = pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
pytestmark = [pytest.mark.usefixtures("quick_pictures"), pytest.mark.filterwarnings("ignore::UserWarning")]


def assert_same_logits(folder, adapted):
    logits = al.load_model(folder, device="cpu")(TOKENS)
    torch.testing.assert_close(logits, adapted(TOKENS).logits, atol=5e-4, rtol=0)
    with adapted.disable_adapter():
        assert (logits - adapted(TOKENS).logits).abs().max() > 0.05


def reopened(folder, **options):
    return al.load(folder, progress=False, **options)._state.runner.model.engine()


@needs_peft
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama3", {"use_dora": True}),
        ("llama3", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama3.2", {"target_modules": ["embed_tokens"]}),  # the head is tied
        ("llama3.2", {"target_modules": ["lm_head"]}),
        ("llama3", {"config_class": "IA3Config"}),
        ("gpt2", {}),
        ("pythia", {}),
    ],
    ids=str,
)
def test_an_adapters_folder_gives_pefts_logits(folder_of, tmp_path, family, settings):
    assert_same_logits(tmp_path, tiny.save_adapter(tmp_path, folder_of(family), **settings))


@needs_peft
def test_an_adapter_beside_its_base_is_merged_and_the_base_is_checked(folder_of, tmp_path):
    shutil.copytree(folder_of("gpt2"), tmp_path, dirs_exist_ok=True)
    assert_same_logits(tmp_path, tiny.save_adapter(tmp_path, folder_of("gpt2")))
    tiny.edit_weights(tmp_path, lambda weights: {k: v for k, v in weights.items() if "ln_f" not in k})
    with pytest.raises(al.AnchorlensError, match=r"Missing: transformer\.ln_f"):
        al.load_model(tmp_path)


@needs_peft
def test_a_run_records_its_adapter_and_finds_it_again(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(folder_of(), tmp_path / "base")
    monkeypatch.chdir(tmp_path)
    tiny.save_adapter("tuned", "base")
    tiny.tokenizer("Tuned. " + tiny.CHAT).save_pretrained("tuned")
    study = al.run("tuned", out="run", prompt="chat", **QUICK)
    record = study.record["model"]
    assert (record["name"], record["source"]) == ("tuned", str(tmp_path / "tuned"))
    assert model_details(record) == "3 layers, float32, with a LoRA adapter of rank 4 merged into base"
    monkeypatch.chdir(tmp_path / "run")
    tokenizer = reopened(".").adapter.tokenizer
    assert tokenizer.decode(study.examples["token_ids"][0]).startswith("Tuned.")
    with pytest.raises(al.AnchorlensError, match="weights differ"):
        reopened(".", model=folder_of())
    with pytest.raises(al.AnchorlensError, match="base model was not found"):
        al.load_model("../tuned")


@needs_peft
def test_a_run_that_names_no_adapter_gets_the_one_that_transformers_gave_it(folder_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(folder_of(), "tuned")
    tiny.save_adapter("tuned", folder_of())
    al.run(TransformerBridge.boot_transformers(str(tmp_path / "tuned")), out="run", **QUICK)
    file = tmp_path / "run" / "run.json"
    model = json.loads(file.read_text())["model"]
    del model["adapter"]
    tiny.edit_json(file, model=model)
    assert reopened("run", model="tuned").adapter.describe()["adapter"]["merged"] is False


@needs_peft
def test_a_chat_template_with_no_vocabulary_is_used(folder_of, tmp_path):
    tiny.save_adapter(tmp_path, folder_of())
    (tmp_path / "chat_template.jinja").write_text("Tuned. " + tiny.CHAT)
    assert al.load_model(tmp_path).tokenizer.chat_template.startswith("Tuned.")


@needs_peft
def test_an_adapter_that_peft_cannot_merge_is_named(folder_of, tmp_path):
    tiny.save_adapter(tmp_path, folder_of(), lora_bias=True)
    with pytest.raises(al.AnchorlensError, match=f"{tmp_path.name} cannot be merged.*lora_bias"):
        al.load_model(tmp_path)


@needs_peft
def test_an_adapter_that_does_not_fit_is_refused(folder_of, tmp_path):
    tiny.save_adapter(tmp_path, folder_of())
    file = tmp_path / "adapter_model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    name = min(weights)
    for damaged, message in [
        ({key: weights[key] for key in weights if key != name}, "Missing: .*layers.0.mlp.down_proj.lora_A"),
        ({f"_orig_mod.{key}": weights[key] for key in weights}, "no place in the model: _orig_mod"),
        (weights | {name.replace(".0.", ".7."): weights[name].clone()}, "no place in the model: .*layers.7"),
        (weights | {name: torch.ones(3, 3)}, "size mismatch for .*down_proj"),
    ]:
        save_file(damaged, file)
        with pytest.raises(al.AnchorlensError, match=f"does not fit its base model.*{message}"):
            al.load_model(tmp_path)


@needs_peft
@pytest.mark.skipif(tiny.HAS_HOOKED, reason="disk offload needs TransformerLens 4")
def test_an_adapter_on_offloaded_weights_is_refused(folder_of, tmp_path):
    tiny.save_adapter(tmp_path, folder_of())
    with pytest.raises(al.AnchorlensError, match=r"offloaded weights\. Merge it first"):
        al.load_model(tmp_path, device_map={"model": "cpu", "lm_head": "disk"})


@pytest.mark.parametrize("beside_base", [False, True])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "LoRA adapter, which needs peft: pip install peft.*merge_and_unload"),
        ({"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, "for PREFIX_TUNING. It adds tokens"),
        ({"task_type": "SEQ_CLS"}, "adapter for SEQ_CLS"),
        ({"alora_invocation_tokens": [7]}, "acts only after certain tokens"),
        ({"init_lora_weights": "pissa_niter_4"}, "cannot be repeated"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(
    folder_of, tmp_path, monkeypatch, beside_base, settings, message
):
    monkeypatch.setattr("anchorlens.models.lora.find_spec", lambda name: None)
    if beside_base:
        shutil.copytree(folder_of(), tmp_path, dirs_exist_ok=True)
    settings = {"peft_type": "LORA", "base_model_name_or_path": folder_of()} | settings
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(tmp_path)


def test_an_adapters_weights_with_no_config_are_not_passed_over(folder_of, tmp_path):
    shutil.copytree(folder_of(), tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(al.AnchorlensError, match=r"no adapter_config\.json"):
        al.load_model(tmp_path)


@needs_peft
def test_a_model_that_holds_pefts_layers_is_recorded_with_their_state(folder_of, tmp_path):
    adapted = tiny.save_adapter(tmp_path / "lora", folder_of())
    expected = adapted(TOKENS).logits
    model = TransformerBridge.boot_transformers(folder_of(), hf_model=adapted.get_base_model())
    torch.testing.assert_close(model(TOKENS), expected, atol=1e-4, rtol=0)
    record = al.run(model, out=tmp_path / "run", **QUICK).record["model"]
    assert model_details(record) == "3 layers, float32, with a LoRA adapter of rank 4 on its base model"
    with pytest.raises(al.AnchorlensError, match="weights differ"):
        reopened(tmp_path / "run")
    with adapted.disable_adapter(), pytest.raises(al.AnchorlensError, match="switched on or off"):
        reopened(tmp_path / "run", model=model)


@needs_peft
def test_pefts_layers_are_described_by_their_own_settings(folder_of, tmp_path):
    adapted = tiny.save_adapter(tmp_path, folder_of(), use_dora=True, trainable_token_indices=[300])
    assert describe_layers(adapted.get_base_model())["kind"] == "DoRA"


@needs_peft
def test_the_layers_of_an_activated_lora_are_refused(folder_of, tmp_path):
    adapted = tiny.save_adapter(tmp_path, folder_of(), alora_invocation_tokens=[400], task_type="CAUSAL_LM")
    model = TransformerBridge.boot_transformers(folder_of(), hf_model=adapted.get_base_model())
    with pytest.raises(al.AnchorlensError, match="would do nothing"):
        al.check_model(model)


@needs_peft
@pytest.mark.parametrize(
    ("inner", "message"), [(True, "bypasses the adapter on .*"), (False, "wraps a PeftModel")]
)
def test_layers_of_peft_that_transformer_lens_passes_by_are_refused(folder_of, tmp_path, inner, message):
    adapted = tiny.save_adapter(tmp_path, folder_of("gpt2"), target_modules=["c_attn"])
    network = adapted.get_base_model() if inner else adapted
    model = TransformerBridge.boot_transformers(folder_of("gpt2"), hf_model=network)
    with pytest.raises(al.AnchorlensError, match=f"{message}.*merge_and_unload"):
        al.run(model, **QUICK)

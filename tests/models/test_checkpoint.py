"""A model that is not wholly its checkpoint is refused, by the names of its weights."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf

import anchorlens as al
from anchorlens.models.checkpoint import load_on_cpu
from anchorlens.models.loading import adapt
from anchorlens.models.weights import hash_weights

TOKENS = torch.tensor([[0, 300, 400, 500]])
LAYER = "model.layers.1"


@pytest.fixture
def copy_of(folder_of, tmp_path):
    return lambda family="llama3": Path(shutil.copytree(folder_of(family), tmp_path / "model"))


def renamed(rename):
    return lambda weights: {rename(name): weight for name, weight in weights.items()}


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


def adding(*names, shape=(32,)):
    return lambda weights: weights | {name: torch.ones(shape) for name in names}


DAMAGE = {
    "compiled": (renamed("_orig_mod.{}".format), r"Missing: lm_head.weight, .* model._orig_mod.save_pre"),
    "distributed": (renamed("module.{}".format), "start with 'module'"),
    "both": (renamed("module._orig_mod.{}".format), "start with 'module._orig_mod'"),
    "unmerged": (renamed(lambda name: name.replace("q_proj.", "q_proj.base_layer.")), "merge_and_unload"),
    "no head": (without("lm_head"), "Missing: lm_head.weight. So it was not trained to predict"),
    "one norm": (without("1.input_layernorm"), f"Missing: {LAYER}.input_layernorm.weight. "),
    "shape": (adding("model.norm.weight", shape=(16,)), r"model.norm.weight is \[16\], not \[32\]"),
    "bias": (
        adding(f"{LAYER}.self_attn.q_proj.bias"),
        f"no place in the model: {LAYER}.self_attn.q_proj.bias",
    ),
    "head's bias": (adding("lm_head.bias"), "no place in the model: lm_head.bias"),
    "norm": (adding(f"{LAYER}.self_attn.q_norm.weight"), "q_norm.weight"),
    "positions": (adding("model.embed_positions.weight"), "embed_positions"),
    "lora": (adding(f"base_model.model.{LAYER}.mlp.up_proj.lora_A.weight"), "unmerged adapter"),
}


@pytest.mark.parametrize(("edit", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damaged_weights_are_named(copy_of, edit, message):
    folder = copy_of()
    tiny.edit_weights(folder, edit)
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(folder)


@pytest.mark.parametrize("family", ["llama3", "gpt2"])
@pytest.mark.parametrize(
    ("layers", "message"), [(2, r"no place in the model: \S+\.2\."), (4, r"Missing: \S+\.3\.")]
)
def test_a_config_with_other_layers_is_refused(copy_of, family, layers, message):
    folder = copy_of(family)
    tiny.edit_json(folder / "config.json", **{"n_layer" if family == "gpt2" else "num_hidden_layers": layers})
    if family == "gpt2":  # as on the hub
        tiny.edit_weights(folder, renamed(lambda name: name.removeprefix("transformer.")))
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(folder)


@pytest.mark.parametrize("head", [hf.AutoModel, hf.AutoModelForSequenceClassification])
def test_a_model_for_another_task_is_refused(copy_of, head):
    folder = copy_of()
    head.from_config(tiny.config("llama3")).save_pretrained(folder)
    with pytest.raises(al.AnchorlensError, match="not trained to predict the next token"):
        al.load_model(folder)


def test_a_classifier_with_a_tied_head_lacks_nothing_and_is_warned_of(copy_of):
    folder = copy_of("llama3.2")
    hf.AutoModelForSequenceClassification.from_config(tiny.config("llama3.2")).save_pretrained(folder)
    with pytest.warns(UserWarning, match=r"head for another task \(score\.weight\)"):
        logits = al.load_model(folder, device="cpu")(TOKENS)
    torch.testing.assert_close(logits, tiny.plain(folder)(TOKENS).logits, atol=1e-4, rtol=0)


def test_a_multimodal_model_needs_only_the_weights_that_text_reaches(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": tiny.VOCABULARY, "num_key_value_heads": 1, "head_dim": 8}
    vision = sizes | {"image_size": 16, "patch_size": 4}
    config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    whole = hf.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    tiny.edit_weights(tmp_path, without("vision"))
    first = al.load_model(tmp_path, device="cpu")
    torch.testing.assert_close(first(TOKENS), whole(TOKENS).logits, atol=1e-4, rtol=0)
    torch.rand(1)
    second = al.load_model(tmp_path, device="cpu")
    assert hash_weights(first.original_model) == hash_weights(second.original_model)
    tiny.edit_weights(tmp_path, without("q_norm"))
    with pytest.raises(al.AnchorlensError, match=r"Missing: \S+q_norm\.weight\. "):
        al.load_model(tmp_path)


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}, {"model": "cpu", "lm_head": "disk"}], ids=str)
def test_a_shard_that_is_absent_or_short_is_named(copy_of, plain, tmp_path, device_map):
    if tiny.HAS_HOOKED and "disk" in str(device_map):
        pytest.skip("disk offload needs TransformerLens 4")
    folder = copy_of()
    (folder / "model.safetensors").unlink()
    plain.save_pretrained(folder, max_shard_size="120KB")
    head, *_, last = sorted(folder.glob("model-*"))
    options = {"device_map": device_map}
    shutil.copy(last, head)
    with pytest.raises(al.AnchorlensError, match=r"Missing: lm_head\.weight"):
        al.load_model(folder, **options)
    last.unlink()
    with pytest.raises(al.AnchorlensError, match=last.name):
        al.load_model(folder, **options)


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias"]),
        (
            "pythia",
            [f"gpt_neox.layers.0.attention.{end}" for end in ("bias", "masked_bias", "rotary_emb.inv_freq")],
        ),
        ("gptj", ["transformer.h.0.attn.embed_positions", "h.1.attn.embed_positions"]),
        ("llama3.2", ["v_head.summary.weight", "mtp.layers.0.norm.weight"]),
    ],
)
def test_old_buffers_and_side_heads_are_harmless(copy_of, folder_of, family, extra):
    folder = copy_of(family)
    tiny.edit_weights(folder, adding(*extra))
    logits = al.load_model(folder, device="cpu")(TOKENS)
    torch.testing.assert_close(logits, tiny.plain(folder_of(family))(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama3", "gpt2", "qwen3"])
def test_a_folder_with_no_tokenizer_is_refused(copy_of, family):
    folder = copy_of(family)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(al.AnchorlensError, match="has no tokenizer"):
        al.load_model(folder)


@pytest.mark.skipif(tiny.DEVICE != "cpu", reason="a GPU reports it with an assertion of its own")
def test_a_tokenizer_with_more_tokens_than_the_model_is_named(folder_of):
    with pytest.raises(al.AnchorlensError, match="only 262 embeddings"):
        adapt(folder_of(vocab_size=262)).run([[0, 300]])


def test_a_folder_is_not_taken_for_an_alias_of_transformer_lens(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    shutil.copytree(folder_of(), tmp_path / "gpt2-small")
    monkeypatch.chdir(tmp_path)
    assert al.load_model("gpt2-small").cfg.n_layers == tiny.N_LAYERS


def test_a_reading_model_is_held_to_the_same(tmp_path):
    def load():
        return load_on_cpu(hf.AutoModelForQuestionAnswering, str(tmp_path), None, task="point")

    tiny.save_reader(tmp_path)
    tiny.edit_weights(tmp_path, adding("bert.pooler.dense.bias", "cls.predictions.bias"))
    assert load()[2:] == (str(tmp_path), None)
    tiny.edit_weights(tmp_path, adding("bert.encoder.layer.1.output.dense.bias"))
    with pytest.raises(al.AnchorlensError, match=r"no place in the model: bert\.encoder\.layer\.1"):
        load()
    tiny.save_reader(tmp_path, head=hf.AutoModel)
    with pytest.raises(al.AnchorlensError, match="not trained to point"):
        load()

"""4-bit models run as in plain transformers, and are recorded truly. The rest are refused for the true reason."""

import copy
import json
import re
import shutil
from functools import cache
from importlib.util import find_spec

import pytest
import tiny
import torch
import transformers as hf

import anchorlens as al
from anchorlens.models.identity import difference, identify
from anchorlens.models.loading import adapt
from anchorlens.models.user_hooks import UserHooks
from anchorlens.models.wording import model_details

TOKENS = torch.tensor([[0, 300, 400, 500]])
WIDE = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 128}
needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
pytestmark = pytest.mark.usefixtures("quick_pictures")


@pytest.fixture(scope="module")
def four_bits(folder_of, tmp_path_factory):
    @cache
    def save(family="llama3", **settings):
        folder = str(tmp_path_factory.mktemp("quantised"))
        config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
        tiny.plain(folder_of(family, **WIDE), quantization_config=config, device_map="cpu").save_pretrained(
            folder
        )
        tiny.tokenizer().save_pretrained(folder)
        return folder

    return save


def plain(folder):
    """With the kernel that every CPU has."""
    network = tiny.plain(folder, device_map="cpu")
    for module in network.modules():
        module.support_avx512bf16_for_cpu = False
    return network


def identity_of(model):
    return identify(UserHooks(adapt(model)))


@needs_bitsandbytes
def test_a_run_in_4_bits_equals_plain_transformers(four_bits, tmp_path):
    from pipeline.test_protocol import check_against_the_literal_protocol

    options = {"grader": tiny.coin, "max_new_tokens": 2, "sources": False, "progress": False}
    study = al.run(four_bits(), tiny.questions(), out=tmp_path, device="cpu", **options)
    check_against_the_literal_protocol(study, plain(four_bits()), count=4)
    details = "3 layers, float32, quantised to 4 bits as nf4 with bitsandbytes and multiplied in float32"
    assert model_details(study.record["model"]) == details
    assert (al.load(tmp_path, progress=False).saliency(limit=2).table["saliency"] > 0).all()


@needs_bitsandbytes
def test_the_identity_is_stable_and_sees_the_scales(four_bits):
    folder = four_bits(bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16")
    model = al.load_model(folder)
    layers = adapt(model).four_bit_layers
    for layer in layers:  # as on a CPU where a first pass would repack the weights
        layer.support_avx512bf16_for_cpu = True
    recorded = json.loads(json.dumps(identity_of(model)))
    assert all(layer.support_avx512bf16_for_cpu for layer in layers)
    assert recorded == identity_of(al.load_model(folder))
    assert recorded["quantisation"]["compute_dtype"] == "bfloat16"
    al.trace(model, "The capital of Peru is", answer="Lima")  # the checks allow for bfloat16

    released = copy.copy(recorded)
    del released["quantisation"]
    assert difference(released, recorded) is None
    layers[-1].weight.quant_state.state2.absmax[0] *= 1.001
    assert difference(recorded, identity_of(model)) == "its weights differ"


@needs_bitsandbytes
@pytest.mark.skipif(not find_spec("peft"), reason="needs peft")
def test_an_adapter_on_4_bits_stays_unmerged(four_bits, tmp_path):
    adapted = tiny.save_adapter(tmp_path, plain(four_bits()))
    model = al.load_model(tmp_path, device="cpu")
    torch.testing.assert_close(model(TOKENS), adapted(TOKENS).logits, atol=1e-4, rtol=0)
    al.check_model(model)
    assert "float32, with a LoRA adapter of rank 4 on quantised" in model_details(identity_of(model))


@needs_bitsandbytes
def test_dtype_acts_on_the_layers_that_are_not_quantised(four_bits):
    halved = adapt(al.load_model(four_bits(), dtype="bfloat16"))
    assert {weight.dtype for weight in halved.network.parameters()} == {torch.bfloat16, torch.uint8}
    assert (
        difference(identity_of(al.load_model(four_bits())), identity_of(halved.model), any_dtype=True) is None
    )


@needs_bitsandbytes
def test_a_fused_projection_in_4_bits_is_refused(four_bits):
    with pytest.raises(al.AnchorlensError, match=r"quantised, and .* fused projection .*query_key_value"):
        al.load_model(four_bits("pythia"))


@needs_bitsandbytes
@pytest.mark.parametrize("lost", ["absmax", "quant_state", "up_proj"])
def test_4_bit_weights_with_a_part_missing_are_refused(four_bits, tmp_path, lost):
    shutil.copytree(four_bits(), tmp_path, dirs_exist_ok=True)
    part = re.compile(rf"layers\.1\.mlp\.(?=up_proj).*{lost}")
    tiny.edit_weights(tmp_path, lambda weights: {k: v for k, v in weights.items() if not part.search(k)})
    with pytest.raises(al.AnchorlensError, match=r"quantised|Missing"):
        al.load_model(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU keeps the weights in FP8")
def test_fp8_is_unpacked_on_a_cpu_and_recorded(folder_of, tmp_path):
    shutil.copytree(folder_of(), tmp_path, dirs_exist_ok=True)
    expected = tiny.plain(folder_of())
    packed = {}
    for name, weight in expected.named_parameters():
        if "_proj" in name:
            packed[name] = (4 * weight.data).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 0.25)
            weight.data = packed[name].float() / 4
    tiny.edit_weights(tmp_path, lambda weights: weights | packed)
    stated = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    tiny.edit_json(tmp_path / "config.json", quantization_config=stated)
    model = al.load_model(tmp_path)
    torch.testing.assert_close(model(TOKENS), expected(TOKENS).logits, atol=1e-4, rtol=0)
    assert model_details(identity_of(model)).endswith("quantised with fp8 and unpacked for the run")


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        (
            {"quant_method": "bitsandbytes", "load_in_8bit": True},
            "quantised to 8 bits .* every token in the batch",
        ),
        ({"quant_method": "gptq", "bits": 4}, "quantised with gptq, and cannot be loaded here"),
        ({"quant_method": "awq", "bits": 4}, "quantised with awq, and cannot be loaded here"),
        ({"quant_method": "homemade"}, "quantised with homemade"),
    ],
)
def test_other_quantisation_is_refused_by_name(folder_of, tmp_path, stated, message):
    shutil.copytree(folder_of(), tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "config.json", quantization_config=stated)
    with pytest.raises(al.AnchorlensError, match=message):
        al.load_model(tmp_path)

"""Loading from the hub or a folder: no side effects, the same model again, and refusals that name their cause."""

import importlib.util
import json
import logging
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from huggingface_hub import constants
from transformer_lens.model_bridge import TransformerBridge

import anchorlens as al
from anchorlens.core.model_options import ModelOptions
from anchorlens.data import load_sets
from anchorlens.engine.rows import PrefixRows
from anchorlens.models.loading import choose_device, choose_dtype
from anchorlens.pipeline.estimate import estimate

pytestmark = pytest.mark.usefixtures("quick_pictures")
QUICK = {"data": tiny.answered(30), "folds": 3, "sources": False, "progress": False}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub cache of our own, offline. `hub(branch, folder)` makes the folder that branch's newest commit."""
    repository = tmp_path / "hub" / "models--lab--tiny"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def push(branch, folder):
        commit = str(len(list(repository.glob("snapshots/*")))) * 40
        for part in ("snapshots", "refs"):
            (repository / part).mkdir(parents=True, exist_ok=True)
        (repository / "snapshots" / commit).symlink_to(folder)
        (repository / "refs" / branch).write_text(commit)
        return commit

    return push


def test_the_commit_is_recorded_and_used_after_its_branch_has_moved(hub, folder_of, tmp_path):
    hub("main", folder_of(seed=1))
    commit = hub("early", folder_of())
    options = QUICK | {"out": tmp_path / "run", "revision": "early"}
    study = al.run("lab/tiny", **options)
    assert study.record["model"]["revision"] == commit
    expected = study.answer_only().table
    hub("early", folder_of(seed=1))
    assert al.run("lab/tiny", **options).examples.equals(study.examples)
    for model in (None, "lab/tiny"):
        again = al.load(tmp_path / "run", model=model, progress=False)
        assert (
            again.trace(expected["id"][0])
            .head_map()
            .table.equals(study.trace(expected["id"][0]).head_map().table)
        )
    with pytest.raises(al.AnchorlensError, match="weights differ"):
        al.run("lab/tiny", **options | {"revision": None})


def test_a_folder_in_the_hubs_cache_is_found_again(hub, folder_of, tmp_path):
    commit = hub("main", folder_of())
    snapshot = tmp_path / "hub" / "models--lab--tiny" / "snapshots" / commit
    options = QUICK | {"data": tiny.answered(2), "out": tmp_path / "run"}
    record = al.run(snapshot, **options).record["model"]
    assert al.run(snapshot, **options).record["model"] == record
    al.load(tmp_path / "run", progress=False)._state.runner.model.engine()


def test_a_multimodal_model_installs_nothing_and_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    commands = []

    def refuse(self, command, *_, **__):
        commands.append(command)
        raise OSError("no process may start in this test")

    text = {
        key: value
        for key, value in tiny.config("gemma2").to_dict().items()
        if key.startswith(("num_", "hidden_s"))
    }
    text |= {"vocab_size": tiny.VOCABULARY, "intermediate_size": 64, "head_dim": 8, "initializer_range": 0.2}
    config = hf.Gemma3Config(
        text_config=text, vision_config=VISION | {"patch_size": 14}, mm_tokens_per_image=4
    )
    hf.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    monkeypatch.setitem(sys.modules, "torchvision", None)

    def state():
        loggers = (logging.getLogger().handlers[:], logging.getLogger("transformers").level)
        return loggers, warnings.filters[:], torch.get_rng_state().tolist(), subprocess.check_call

    before = state()
    al.check_model(al.load_model(tmp_path))
    assert (commands, state()) == ([], before)
    TransformerBridge.boot_transformers(str(tmp_path))
    assert "torchvision" in commands[0], "TransformerLens no longer installs, so the guard can go"

    tiny.edit_weights(tmp_path, lambda weights: {k: v for k, v in weights.items() if "0.mlp.up_" not in k})
    with pytest.raises(al.AnchorlensError, match=r"Missing: model\.language_model\.layers\.0\.mlp\.up_proj"):
        al.load_model(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (hf.Qwen3_5TextConfig, "linear_attention layers"),
        (hf.Qwen3_5Config, "linear_attention layers"),
        (hf.JambaConfig, "(mamba|linear_attention) layers"),
        (hf.RwkvConfig, "no attention heads"),
        (hf.T5Config, "Only decoder-only"),
        (lambda: hf.BertConfig(architectures=["BertForMaskedLM"]), "Only decoder-only"),
    ],
)
def test_a_model_that_cannot_work_is_refused_from_its_config_alone(tmp_path, config, cause):
    config().save_pretrained(tmp_path)
    with pytest.raises(al.AnchorlensError, match=cause):
        al.load_model(tmp_path)


def test_the_estimate_counts_a_multimodal_model(tmp_path):
    config = hf.Mistral3Config(
        text_config=tiny.config("mistral").to_dict(), vision_config=VISION | {"model_type": "pixtral"}
    )
    config.save_pretrained(tmp_path)
    sizes = estimate(str(tmp_path), load_sets("Places"), al.Settings(), device="cpu")
    assert sizes["Device memory: weights"] == 4 * hf.Mistral3ForConditionalGeneration(config).num_parameters()


def test_a_folder_under_the_home_folder(folder_of, monkeypatch):
    folder = Path(folder_of())
    monkeypatch.setenv("HOME", str(folder.parent))
    assert al.run(f"~/{folder.name}", tiny.answered(2), progress=False).record["model"]["source"] == str(
        folder
    )
    assert estimate(f"~/{folder.name}", load_sets("Places"), al.Settings())


def test_mps_is_used_only_on_request(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_device(None).type == "cpu"


@pytest.mark.parametrize(("native", "half"), [(True, torch.bfloat16), (False, torch.float16)])
def test_the_default_dtype_follows_the_model_and_not_the_cards_memory(monkeypatch, native, half):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation
    )
    eight_billion = tiny.config("qwen3", hidden_size=4096, intermediate_size=12288, num_hidden_layers=50)
    configs = (tiny.config("qwen3"), eight_billion)
    dtypes = [choose_dtype(ModelOptions(), torch.device("cuda"), config) for config in configs]
    assert dtypes == [torch.float32, half]


def test_a_run_carries_on_in_the_dtype_that_it_got_by_default(folder_of, tmp_path, monkeypatch):
    options = QUICK | {"out": tmp_path}
    al.run(folder_of(), **options)
    monkeypatch.setattr(
        "anchorlens.models.loading.choose_dtype", lambda asked, *_: getattr(torch, asked.dtype or "bfloat16")
    )
    assert al.run(folder_of(), **options).record["model"]["dtype"] == "float32"


def test_windows_running_out_of_memory_halves_the_batch(model_of, monkeypatch):
    real = PrefixRows.run

    def limited(self, passes, readout):
        if len(passes) > 20:
            raise RuntimeError("[enforce fail at alloc_cpu.cpp:114] DefaultCPUAllocator: not enough memory")
        return real(self, passes, readout)

    options = QUICK | {"mode": "zero"}
    expected = al.run(model_of(), **options).effects["p_after"].tolist()
    monkeypatch.setattr(PrefixRows, "run", limited)
    assert al.run(model_of(), **options).effects["p_after"].tolist() == pytest.approx(expected, abs=1e-4)


def test_longrope_rows_are_right_up_to_the_switch_and_skipped_past_it(folder_of, tmp_path):
    from pipeline.test_protocol import check_against_the_literal_protocol

    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 14}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    folder = tiny.save(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=14)
    study = al.run(
        folder, tiny.questions(120), prompt="raw", grader=tiny.coin, max_new_tokens=3, progress=False
    )
    examples = study.examples
    assert examples["token_ids"].map(len).max() == 14
    assert examples["skipped"].str.contains("14 tokens, where the model's LongRoPE").any()
    check_against_the_literal_protocol(study, tiny.plain(folder), count=20)


def test_the_published_figures_go_on_without_a_model_that_does_not_fit(
    folder_of, tmp_path, monkeypatch, capsys
):
    spec = importlib.util.spec_from_file_location(
        "figures", Path(__file__).parents[2] / "scripts" / "figures.py"
    )
    spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
    (tmp_path / "rows.json").write_text(json.dumps(tiny.answered()))
    large, small, boot = folder_of(seed=1), folder_of(), TransformerBridge.boot_transformers

    def limited(name, **options):
        if name == large:
            raise torch.OutOfMemoryError
        return boot(name, **options)

    monkeypatch.setattr(TransformerBridge, "boot_transformers", limited)
    models = {
        "PUBLISHED": {large: {}, small: {}},
        "PUBLISHED_DELTA_P": [large, small],
        "PUBLISHED_ACCURACY": [large],
    }
    vars(script).update(models, FILES={"Tiny": "rows.json"})
    monkeypatch.setattr(sys, "argv", ["figures.py", "published", "--data", "."])
    monkeypatch.chdir(tmp_path)
    script.main()
    assert "does not fit in memory" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("runs/published/*.png")] == ["delta_p.png"]

"""Tiny random models built from configs, as each TransformerLens class that is installed."""

import itertools
import json
import warnings
import zlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import anchorlens as al
from anchorlens.data.builtin import builtin_rows

HAS_HOOKED = version("transformer-lens").startswith("3.")
# With a GPU the models run on it, while the references in plain transformers stay on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KINDS = ["bridge", "hooked"] if HAS_HOOKED else ["bridge"]
FAMILIES = ["llama3", "llama3.2", "mistral", "qwen3", "gpt2", "pythia", "gemma2"]
FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
N_LAYERS, N_HEADS, D_MODEL, VOCABULARY = 3, 4, 32, 900
CHAT = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content | trim }}<|end|>\n{% endfor %}"
    "<|assistant|>\n{% if not enable_thinking %}<think>\n</think>\n{% endif %}"
)


@cache
def _trained_vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [f"Q: {row['question']}\nA: {row['answers'][0]}" for row in builtin_rows("Countries")]
    texts += [
        "Answer each question in a few words. How many legs does a spider have? Eight bees make Honey"
    ] * 20
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "<|end|>", "<|user|>", "<|system|>", "<|assistant|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return core.to_str()


def tokenizer(chat_template="{{ bos_token }}" + CHAT):
    """Byte-level, with pad = EOS = BOS."""
    core = Tokenizer.from_str(_trained_vocabulary())
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<s>")
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **special)


def config(family, **changes):
    common = {
        "vocab_size": VOCABULARY,
        "hidden_size": D_MODEL,
        "num_hidden_layers": N_LAYERS,
        "num_attention_heads": N_HEADS,
        "max_position_embeddings": 128,
        "initializer_range": 0.2,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0),
    }
    gated = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    scaled = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
    scaled |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    kind, own = {
        "llama3": (hf.LlamaConfig, gated),
        "llama3.2": (hf.LlamaConfig, gated | {"rope_parameters": scaled, "tie_word_embeddings": True}),
        "mistral": (hf.MistralConfig, gated | {"sliding_window": 4}),
        "qwen3": (hf.Qwen3Config, gated),
        "gemma2": (hf.Gemma2Config, gated | {"sliding_window": 100, "query_pre_attn_scalar": 8}),
        "phi3": (hf.Phi3Config, gated),
        "gpt2": (hf.GPT2Config, {}),
        "pythia": (hf.GPTNeoXConfig, {"intermediate_size": 64}),
        "opt": (hf.OPTConfig, {"ffn_dim": 64, "init_std": 0.2}),
        "gptj": (hf.GPTJConfig, {"rotary_dim": 4}),
        "bloom": (hf.BloomConfig, {}),
    }[family]
    return kind(**common | own | changes)


def save(folder, family="llama3", *, seed=0, stop_ids=None, chat_template=None, words=None, **changes):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_config(config(family, **changes))
    model.generation_config.eos_token_id = stop_ids or [0, 1]
    model.save_pretrained(folder)
    (words or (tokenizer(chat_template) if chat_template else tokenizer())).save_pretrained(folder)
    return str(folder)


def edit_weights(folder, edit):
    """`edit` takes a saved model's weights by name, and returns those to save in their place."""
    file = Path(folder) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(edit(weights), file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def plain(folder, **options):
    return hf.AutoModelForCausalLM.from_pretrained(
        folder, **{"attn_implementation": "eager"} | options
    ).eval()


def load(folder, kind="bridge", dtype=torch.float32, device=DEVICE):
    if kind == "bridge":
        return al.load_model(folder, device=device, dtype=dtype)
    return _hooked(folder, dtype).to(device, print_details=False)


def _hooked(folder, dtype):
    """`HookedTransformer.from_pretrained` knows no local folders, so convert the weights ourselves."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions as convert

    source = plain(folder)
    c = source.config
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": 8}
    gated = rotary | {"normalization_type": "RMS", "final_rms": True, "gated_mlp": True, "act_fn": "silu"}
    if c.model_type not in ("gpt2", "gpt_neox"):
        gated |= {"n_key_value_heads": c.num_key_value_heads, "eps": c.rms_norm_eps}
        gated |= {"rotary_base": int(c.rope_parameters["rope_theta"])}
        if c.rope_parameters["rope_type"] == "llama3":
            gated |= {"use_NTK_by_parts_rope": True, "NTK_by_parts_factor": 32.0, "NTK_original_ctx_len": 64}
    local = {"use_local_attn": True, "window_size": getattr(c, "sliding_window", None)}
    gemma = {"act_fn": "gelu_pytorch_tanh", "use_normalization_before_and_after": True}
    gemma |= {"attn_scores_soft_cap": 50.0, "output_logits_soft_cap": 30.0}
    weights, own = {
        "llama": (convert.convert_llama_weights, gated),
        "mistral": (convert.convert_mistral_weights, gated | local | {"attn_types": ["local"] * N_LAYERS}),
        "qwen3": (convert.convert_qwen3_weights, gated | {"use_qk_norm": True}),
        "gemma2": (
            convert.convert_gemma_weights,
            gated | local | gemma | {"attn_types": ["local", "global", "local"]},
        ),
        "gpt2": (convert.convert_gpt2_weights, {"act_fn": "gelu_new", "d_mlp": 4 * D_MODEL}),
        "gpt_neox": (
            convert.convert_neox_weights,
            rotary | {"rotary_dim": 2, "act_fn": "gelu", "parallel_attn_mlp": True},
        ),
    }[c.model_type]
    sizes = {
        "n_layers": N_LAYERS,
        "d_model": D_MODEL,
        "n_heads": N_HEADS,
        "d_head": 8,
        "d_mlp": 64,
        "d_vocab": VOCABULARY,
    }
    cfg = HookedTransformerConfig(
        **sizes | own,
        n_ctx=c.max_position_embeddings,
        original_architecture=type(source).__name__,
        tokenizer_name=folder,
        init_weights=False,
        device="cpu",
    )
    model = HookedTransformer(cfg, tokenizer=hf.AutoTokenizer.from_pretrained(folder))
    model.load_state_dict(model.fill_missing_keys(weights(source, cfg)), strict=False)
    return model if dtype == torch.float32 else model.to(dtype, print_details=False)


def coin(question, response=None, answers=None):
    """A grader whose labels mean nothing, for models that are never right."""
    return zlib.crc32(question.encode()) // 7 % 2 == 0


def questions(count=60):
    """Rows for the model to answer."""
    return builtin_rows("Countries")[::2][:count]


def answered(count=60):
    """Rows that bring their own response and label."""
    return [
        row | {"response": row["answers"][0], "correct": coin(row["question"])} for row in questions(count)
    ]


def save_reader(folder, seed=0, head=hf.AutoModelForQuestionAnswering):
    """A random reader, with one token for each letter."""
    letters = [chr(code) for code in range(33, 127)]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    hf.BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        head.from_config(
            hf.BertConfig(vocab_size=len(pieces), initializer_range=0.5, **sizes)
        ).save_pretrained(folder)
    return str(folder)


def sentences(count=60):
    """Rows whose responses are sentences, half of them right."""
    rows = questions(count + 1)
    return [
        row
        | {"response": f"Old maps give {(row if coin(row['question']) else other)['answers'][0]} for that."}
        for row, other in itertools.pairwise(rows)
    ]


def save_adapter(folder, base, *, config_class="LoraConfig", **settings):
    """A random adapter on the model in `base`, which is a folder or a loaded model. Returns it in plain peft."""
    import peft

    if config_class == "LoraConfig":
        settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(1)
        network = plain(base) if isinstance(base, str) else base
        adapted = peft.get_peft_model(network, getattr(peft, config_class)(**settings)).eval()
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.05 * torch.randn_like(weight)
        adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def long_answers(n_passages=12, n_responses=2, n_sentences=3):
    """Rows with a passage, and responses in which some capitals are marked wrong. The marks mean nothing."""
    facts = iter(itertools.cycle(builtin_rows("Countries")))
    rows = []
    for passage in range(n_passages):
        asked = next(facts)
        for number in range(n_responses):
            response = ""
            wrong_spans = []
            for fact in itertools.islice(facts, n_sentences):
                response += f"{fact['subject']} has "
                if coin(fact["question"]):
                    wrong_spans.append([len(response), len(response) + len(fact["answers"][0])])
                response += f"{fact['answers'][0]} there. "
            row = {"id": f"p{passage}r{number}", "question": asked["question"], "writer": "ab"[number % 2]}
            row["context"] = f"{asked['subject']} has {asked['answers'][0]}."
            rows.append(row | {"response": response.strip(), "wrong_spans": wrong_spans})
    return rows


def statements(count=40, *, negated=False):
    """Each country with its own capital and with the next one's."""
    facts = questions(count // 2 + 1)
    verb = "does not have" if negated else "has"
    return [
        {
            "statement": f"{fact['subject']} {verb} {other['answers'][0]}.",
            "label": int((other is fact) != negated),
        }
        for fact, following in itertools.pairwise(facts)
        for other in (fact, following)
    ]

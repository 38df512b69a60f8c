import os
import random

import pytest
import tiny
import vocabularies
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
from anchorlens.text.phrases import overlap_mask, overlaps
from anchorlens.text.positions import decode, encode, to_text
from anchorlens.text.prompts import Prompter, PromptFormat, continue_prompt

TOKENIZER = tiny.tokenizer()
TEXT = st.text(alphabet="ab Qé東京ř🙂.?\n{}", min_size=1, max_size=30)
quick = settings(max_examples=60, derandomize=True, deadline=None)


@quick
@given(TEXT)
def test_decoded_offsets_equal_the_tokenizers(text):
    encoded = encode(TOKENIZER, text)
    assert decode(TOKENIZER, encoded.ids) == encoded


def offsets_by_prefixes(tokenizer, ids):
    """From the text of every prefix, which takes quadratic time."""
    text = to_text(tokenizer, ids)
    offsets = []
    start = 0
    for count in range(1, len(ids) + 1):
        so_far = to_text(tokenizer, ids[:count])
        settled = max(len(os.path.commonprefix([so_far, text])), start)  # noqa: RUF071 - no paths
        offsets.append((start, settled + (len(so_far) > settled)))
        start = settled
    return offsets


@pytest.mark.parametrize(
    "family", ["tiny", *(pytest.param(name, marks=pytest.mark.full) for name in vocabularies.FAMILIES)]
)
def test_offsets_equal_those_from_every_prefix(family):
    tokenizer = TOKENIZER if family == "tiny" else vocabularies.tokenizer(family)
    pieces = [
        "The",
        " capital",
        " ",
        "  ",
        "\n",
        "é",
        "東京",
        "🙂",
        "𒀀",
        "ภาษา",
        "\ufffd",
        tokenizer.eos_token,
    ]
    draw = random.Random(0)
    for _ in range(60):
        text = "".join(draw.choice(pieces) * draw.choice([1, 1, 1, 12]) for _ in range(12))
        ids = encode(tokenizer, text).ids
        # Any token may stand anywhere, and again and again, in what a model writes.
        for _ in range(draw.randrange(4)):
            token = draw.choice([draw.choice(ids), draw.randrange(len(tokenizer)), len(tokenizer)])
            position = draw.randrange(len(ids))
            ids[position:position] = [token] * draw.choice([1, 30])
        assert decode(tokenizer, ids).offsets == offsets_by_prefixes(tokenizer, ids)


@pytest.mark.full
def test_the_bytes_of_a_character_cover_that_character_and_no_earlier_one():
    tokenizer = vocabularies.tokenizer("mistral")
    encoded = encode(tokenizer, "Say\n𒀀𒀁 now")
    assert decode(tokenizer, encoded.ids) == encoded


@pytest.mark.parametrize("unit", ["The capital of Peru. ", "東京🙂", "\ufffd", " "])
def test_decoding_grows_with_the_tokens(monkeypatch, unit):
    lengths = []
    monkeypatch.setattr(
        "anchorlens.text.positions.to_text",
        lambda tokenizer, ids: lengths.append(len(ids)) or to_text(tokenizer, ids),
    )
    ids = encode(TOKENIZER, unit * 1000).ids[:1000]
    decode(TOKENIZER, ids)
    assert sum(lengths) < 20 * len(ids)


@quick
@given(*[st.lists(st.tuples(st.integers(-3, 9), st.integers(-3, 9)).map(sorted).map(tuple))] * 2)
def test_the_mask_is_that_of_trying_every_pair(spans, others):
    assert overlap_mask(spans, others) == [overlaps(span, others) for span in spans]


@quick
@given(TEXT.filter(str.strip), st.sampled_from(["short", "raw", "chat", "{x} {question} {{y}}"]))
def test_the_question_is_found_in_every_prompt(question, style):
    prompt = Prompter(TOKENIZER, al.Settings(prompt=style), PromptFormat(0)).build(question.strip())
    assert prompt.tokens.text[slice(*prompt.question)] == question.strip()
    covering = [prompt.tokens.ids[position] for position in prompt.tokens.overlapping([prompt.question])]
    assert question.strip() in to_text(TOKENIZER, covering)


@quick
@given(TEXT, st.sampled_from(["Q: x\nA:", "The cap", "<|assistant|>\n"]))
def test_a_text_response_keeps_its_characters(response, prompt):
    tokens = continue_prompt(TOKENIZER, encode(TOKENIZER, prompt), response)
    assert to_text(TOKENIZER, tokens.ids) in (response, " " + response)
    assert tokens.offsets[-1][1] == len(response)


@pytest.mark.parametrize("template", [tiny.CHAT, "{{ bos_token }}" + tiny.CHAT])
@pytest.mark.parametrize("thinking", [False, True])
def test_chat_prompts_equal_apply_chat_template(template, thinking):
    tokenizer = tiny.tokenizer(template)
    prompter = Prompter(
        tokenizer, al.Settings(prompt="chat", system="Be brief.", thinking=thinking), PromptFormat(0)
    )
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Who?"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)
    assert prompter.build("Who?").tokens.ids == expected["input_ids"]


def test_find_positions_counts_bos_and_padding(model):
    texts = ["The capital of Dvořák is", "Peru"]
    tokens = model.to_tokens(texts, padding_side="left")
    for row, positions, phrase in zip(
        tokens, al.find_positions(model, tokens, ["Dvořák", "Peru"]), ["Dvořák", "Peru"], strict=True
    ):
        assert model.tokenizer.decode(row[positions]).strip() == phrase
    assert al.find_positions(model, texts[0], "Dvořák") == al.find_positions(model, tokens[0], "Dvořák")


def test_find_positions_does_not_guess(model):
    with pytest.raises(al.AnchorlensError, match="occurs 2 times"):
        al.find_positions(model, "Peru or Peru", "Peru")
    with pytest.raises(al.AnchorlensError, match="not in the prompt"):
        al.find_positions(model, "Peru", "Chile")
    assert (
        al.find_positions(model, "Peru or Peru", "Peru", occurrence=-1)[-1]
        == model.to_tokens("Peru or Peru").shape[1] - 1
    )

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorlens as al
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

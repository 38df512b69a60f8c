"""Where a response is cut, and how two halves join."""

import itertools

import pytest
import tiny
import vocabularies

from anchorlens.analysis.mixed_inputs import Mixer, cut_at_answer
from anchorlens.core.example import Example
from anchorlens.text.positions import encode, to_text

QUESTION = "What is the capital of Peru?"
PROMPTS = [f"{QUESTION}\n", f"Q: {QUESTION}\nA:"]
LEAD_INS = ["", "The capital of Peru is ", 'It is "', "Peru:\n\n", "首都是", "It is **"]
ANSWERS = ["Lima", "1969", "São Tomé", "東京"]


def example_of(tokenizer, prompt, lead_in, answer, after="", position="answer"):
    lead_in = " " + lead_in if prompt.endswith(":") else lead_in
    tokens = encode(tokenizer, prompt + lead_in + answer + after)
    start = len(prompt + lead_in)
    positions = tokens.overlapping([(start, start + len(answer))])
    probed = {"answer": positions[-1], "before_answer": positions[0] - 1, "last": len(tokens.ids) - 1}
    example = Example(
        id=tokens.text,
        question=QUESTION,
        answer=answer,
        token_ids=tuple(tokens.ids),
        prompt_length=len(encode(tokenizer, prompt).ids),
        answer_positions=tuple(positions),
        probe_position=probed[position],
    )
    return example, prompt + lead_in


@pytest.mark.parametrize(
    "family", ["tiny", *(pytest.param(name, marks=pytest.mark.full) for name in ("llama3", "mistral"))]
)
def test_a_mixed_input_reads_as_if_the_other_answer_had_been_written_there(family):
    tokenizer = tiny.tokenizer() if family == "tiny" else vocabularies.tokenizer(family)
    for prompt in PROMPTS:
        mixer = Mixer(lambda: tokenizer)
        cases = [example_of(tokenizer, prompt, *parts) for parts in itertools.product(LEAD_INS, ANSWERS)]
        for (asks, before), (answers, _) in itertools.product(cases, repeat=2):
            tokens = mixer.mixed_pass(asks, answers).tokens
            assert to_text(tokenizer, tokens) == before + answers.answer
            assert tokens[: asks.prompt_length] == asks.token_ids[: asks.prompt_length]
            if asks is answers:
                assert tokens == asks.probed_tokens()


def test_bare_answers_keep_their_tokens_and_need_no_tokenizer():
    asks, answers = (example_of(tiny.tokenizer(), PROMPTS[0], "", answer)[0] for answer in ANSWERS[:2])
    mixed = Mixer(lambda: pytest.fail("the model was loaded")).mixed_pass(asks, answers)
    assert mixed.tokens == asks.token_ids[: asks.prompt_length] + answers.token_ids[answers.prompt_length :]


def test_a_probe_before_the_answer_reads_nothing_of_the_other_example():
    tokenizer = tiny.tokenizer()
    cases = [
        example_of(tokenizer, PROMPTS[1], *parts, position="before_answer")[0]
        for parts in itertools.product(LEAD_INS[:3], ANSWERS[:2])
    ]
    for asks, answers in itertools.product(cases, repeat=2):
        assert Mixer(lambda: tokenizer).mixed_pass(asks, answers).tokens == asks.probed_tokens()


@pytest.mark.parametrize(
    ("lead_in", "answer", "after", "position", "crosses"),
    [
        ("The capital of Peru is ", "Lima", ".", "last", False),
        ("The capital of Peru is ", "Peru", "", "answer", False),
        ("<think>Surely Lima.</think> ", "Lima", "", "answer", True),
        ("", "Lima", " is the capital of Peru", "answer", False),
        ("", "Lima", " is the capital of Peru", "last", True),
    ],
)
def test_a_half_that_says_what_the_other_should_is_noticed(lead_in, answer, after, position, crosses):
    example, _ = example_of(tiny.tokenizer(), PROMPTS[0], lead_in, answer, after, position)
    assert cut_at_answer(example, tiny.tokenizer()).crosses_cut == crosses

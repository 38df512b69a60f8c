"""Spans, controls and edited prompts under the vocabularies of the paper's models."""

import os
import random
import re
import unicodedata
from pathlib import Path

import pytest
import tiny
import vocabularies

import anchorlens as al
from anchorlens.core.example import from_table
from anchorlens.data import load_sets
from anchorlens.pipeline.interventions import Swap

DATA = Path(__file__).parents[3] / "shared" / "data"
FILES = ["popqa.tsv", "triviaqa.jsonl", "hotpotqa_dev.jsonl", "nq_open_dev.jsonl"]
ROWS_A_SET = int(os.environ.get("VOCABULARY_ROWS", 40))
HARD = [
    ("Who directed Alien, and who scored Alien?", "Alien"),
    ("Who wrote Dune (novel)?", "Dune (novel)"),
    ('"Help!" was sung by whom?', "Help!"),
    ("Paris is the capital of", "Paris"),
    (unicodedata.normalize("NFD", "Where was Dvořák born?"), "Dvořák"),
    ("東京はどこの国の首都ですか?", "東京"),
]
ENDINGS = ["", ".", ".\n\n", ")\n", "{eos}", ".{eos}\n", "</s>"]


def rows_of(eos):
    """Our own hard rows and, if they are at hand, a sample of the published sets."""
    asked = [(question, subject, "Lima") for question, subject in HARD]
    for name in FILES if DATA.exists() else []:
        [sample] = load_sets(DATA / name, limit=ROWS_A_SET).values()
        asked += [(row.question, row.subject, row.answers[0]) for row in sample.questions if not row.skipped]
    draw = random.Random(0)
    return [
        {"question": question, "subject": subject, "correct": False}
        | {"response": answer + draw.choice(ENDINGS).format(eos=eos)}
        for question, subject, answer in asked
    ]


def check(example, donor, tokenizer, template):
    """By decoding alone, with none of the offsets that made the spans."""

    def text(ids):
        return unicodedata.normalize("NFC", tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    ids, question = example.token_ids, unicodedata.normalize("NFC", example.question)
    before, after = template
    whole = example.span("whole_question")
    assert text(ids[: example.prompt_length]) == before + question + after
    assert text(ids[: whole[0]]).startswith(before.rstrip(" "))
    assert text(ids[whole[-1] + 1 : example.prompt_length]).endswith(after)
    assert whole[0] > 0
    assert {*example.blocked_positions, *example.random_positions} <= set(whole)
    assert not set(example.blocked_positions) & set(example.random_positions)

    seen = text(
        token
        for position, token in enumerate(ids[: example.prompt_length])
        if position not in example.blocked_positions
    )
    if example.subject and not example.subject_visible:
        subject = re.escape(unicodedata.normalize("NFC", example.subject))
        assert not re.search(
            rf"(?<![\w'’]){subject}(?![\w'’])", seen.removeprefix(before.rstrip(" ")).removesuffix(after)
        )

    probed = text([ids[example.probe_position]])
    assert (
        probed.strip() and "\n" not in probed and ids[example.probe_position] not in tokenizer.all_special_ids
    )
    assert "</s" not in text(example.probed_tokens())[len(before + question + after) :]

    response = ids[example.prompt_length : example.probe_position + 1]
    for swap in (Swap("question"), Swap("subject"), Swap("random"), Swap("whole_question", source="nothing")):
        tokens = swap.swapped(example, donor if swap.source == "donor" else None)
        assert tokens[-len(response) :] == response
        prompt = text(tokens[: -len(response)])
        assert prompt.startswith(before.rstrip(" ")) and prompt.endswith(after)
    # With no BOS the first token stays.
    assert prompt in (before + after, before.rstrip(" ") + after) or not before


@pytest.mark.full
@pytest.mark.parametrize("family", vocabularies.FAMILIES)
def test_invariants(family, tmp_path):
    model = tiny.load(vocabularies.save(tmp_path, family))
    tokenizer = model.tokenizer
    rows = rows_of(tokenizer.eos_token)
    for prompt, position in [
        ("short", "answer"),
        ("chat", "last"),
        ("raw", "answer"),
        ('Say "{question}"\n\n', "last"),
    ]:
        study = al.run(model, rows, prompt=prompt, position=position, progress=False)
        used = [example for example in from_table(study.examples) if not example.skipped]
        assert len(used) > 0.9 * len(rows)
        template = tokenizer.decode(used[0].token_ids[: used[0].prompt_length]).split(used[0].question)
        for example, donor in zip(used, [used[-1], *used], strict=False):
            check(example, donor, tokenizer, template)
            assert position == "last" or example.probe_position == example.answer_positions[-1]
        assert (used[0].token_ids[0] == tokenizer.bos_token_id) == (family != "qwen3")
        if (family, prompt) in [("llama3", "short"), ("qwen3", "short"), ("qwen3", "raw")]:
            # ")?\n" is one token, and Qwen has no BOS.
            assert used[1 if prompt == "short" else 3].subject_visible
            assert any("subject visible" in warning for warning in study.warnings)

    composed = "Where was Dvořák born?"
    for written in (composed, unicodedata.normalize("NFD", composed)):
        tokens = model.to_tokens(written)[0].tolist()
        for form in ("NFC", "NFD"):
            positions = al.find_positions(model, tokens, unicodedata.normalize(form, "Dvořák"))
            assert (
                unicodedata.normalize("NFC", tokenizer.decode([tokens[index] for index in positions])).strip()
                == "Dvořák"
            )

"""Passes that open each other are read as one, with the result of reading each alone."""

import random

import pytest
import torch

from anchorlens.engine.engine import Engine
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.readouts import Activations
from anchorlens.engine.rows import WholeRows
from anchorlens.engine.spans import ReadAhead, merge_prefixes
from anchorlens.models.loading import adapt


def random_passes(seed):
    rng = random.Random(seed)
    opening = [rng.randrange(5, 50) for _ in range(6)]
    passes = []
    for _ in range(4):
        tokens = (*opening, *(rng.randrange(5, 8) for _ in range(rng.randint(3, 20))))
        for edit in (None, Block((2, 3), "mask"), Block((2, 7), "mask"), Block((2,), "zero", layers=(1,))):
            for end in rng.sample(range(9, len(tokens) + 1), min(3, len(tokens) - 8)):
                read = sorted({end - 1, *rng.sample(range(5, end), 3)})
                passes.append(Pass(tokens[:end], edit, tuple(read)))
    rng.shuffle(passes)
    return passes


def alone(engine, passes, site):
    readings = WholeRows(engine.adapter, 0, engine.meter).run(passes, Activations(site))
    return torch.cat([reading.mean(1, keepdim=True) for reading in readings], dim=1)


@pytest.mark.parametrize("seed", range(3))
def test_merged_means_equal_those_of_whole_rows(model, seed, monkeypatch):
    monkeypatch.setattr("anchorlens.engine.spans._POSITIONS_AT_ONCE", 20)
    engine = Engine(adapt(model), batch_tokens=16)
    passes = random_passes(seed)
    assert len(merge_prefixes(passes)) <= 16 < len(passes)
    assert engine.means(passes, "resid_post") == pytest.approx(alone(engine, passes, "resid_post"), abs=1e-4)


@pytest.mark.parametrize("site", ["resid_post", "attn_out"])
def test_scoring_reads_the_clean_means_on_its_way(model, site):
    engine = Engine(adapt(model), batch_tokens=16)
    passes = [pass_ for pass_ in random_passes(0) if pass_.edit is None]
    by_response = {
        item.pass_.tokens: [passes[index] for index in item.members] for item in merge_prefixes(passes)
    }
    prompts, responses = zip(*((tokens[:5], tokens[5:]) for tokens in by_response), strict=True)
    plain_scores = Engine(adapt(model)).score(prompts, responses)
    engine.ahead = ReadAhead(site, by_response)
    for scored, expected in zip(engine.score(prompts, responses), plain_scores, strict=True):
        assert scored.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    engine.choices.clear()
    assert engine.means(passes, site) == pytest.approx(alone(engine, passes, site), abs=1e-4)
    assert not engine.choices


def test_tokens_that_are_added_only_to_be_hidden_take_no_room(model):
    engine = Engine(adapt(model))
    row = tuple(range(5, 25))
    engine.means([Pass(row)], "resid_post")
    engine.means([Pass(row[:10] + (7,) * 30 + row[10:], Block(tuple(range(10, 40)), "mask"))], "resid_post")
    assert [len(route) for route in engine._routes.values()] == [len(row)]

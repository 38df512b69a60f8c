"""Long prompts: the same numbers as plain transformers, computed once and in pieces."""

import functools
import json
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens.core.settings import Settings
from anchorlens.data import load_sets
from anchorlens.engine import engine as engines
from anchorlens.engine.decoding import Request, StopRule
from anchorlens.engine.engine import Engine
from anchorlens.engine.memory import Sizes, sizes_for
from anchorlens.engine.packing import costs_of, lay_out, plan
from anchorlens.engine.passes import Block, Pass
from anchorlens.engine.pool import Visibility
from anchorlens.engine.readouts import Activations
from anchorlens.engine.tree import Tree
from anchorlens.models.adapter import Adapter
from anchorlens.models.loading import adapt
from anchorlens.pipeline.shards import largest_shard_size


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """`long_model(kind, family)` is that model, and the same in plain transformers."""

    @functools.cache
    def save(family):
        folder = tiny.save(tmp_path_factory.mktemp("long"), family, max_position_embeddings=4096)
        return folder, tiny.plain(folder)

    @functools.cache
    def load(kind, family="llama3"):
        folder, source = save(family)
        return tiny.load(folder, kind), source

    return load


@functools.cache
def plain_reading(source, row, keys=(), mode="mask"):
    """Every layer at the last position, in plain transformers."""
    edit = reference.knocking_out(keys, range(3), mode) if keys else None
    return reference.forward(source, row, edit=edit)[1][:, -1]


@functools.cache
def hiding(source, row, keys):
    """The same with many keys masked, for which the reference's loop is too slow."""
    positions = torch.arange(len(row))
    hidden = torch.isin(positions, torch.tensor(keys)) & (positions[:, None] > positions)

    def edit(layer, scores, softmax):
        return softmax(scores.masked_fill(hidden, -torch.inf))

    return reference.forward(source, row, edit=edit)[1][:, -1]


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each pass."""
    counts, run = [], Adapter.run

    def counted(self, tokens, **options):
        counts.append(torch.as_tensor(tokens).numel())
        return run(self, tokens, **options)

    monkeypatch.setattr(Adapter, "run", counted)
    return counts


def prompts(*lengths):
    rng = random.Random(0)
    return [(0, 301, *rng.choices(range(300, 900), k=length - 2)) for length in lengths]


def with_passages(count, words):
    rng = random.Random(0)
    return [
        row | {"context": " ".join(rng.choices(["bees", "make", "legs", "of"], k=words))}
        for row in tiny.answered(count)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_every_node_is_computed_once_after_its_ancestors_and_sees_only_them(seed):
    rng, lineages = random.Random(seed), [[0]]
    for _ in range(rng.randint(1, 30)):
        stem, first = rng.choice(lineages), max(map(max, lineages)) + 1
        lineages.append(
            stem[: rng.randint(0, len(stem))] + list(range(first, first + rng.choice([1, 5, 90, 300])))
        )
    ancestors = {node: own[: at + 1] for own in lineages for at, node in enumerate(own)}
    computed = {node for own in rng.sample(lineages, 1) for node in own[: rng.randint(0, len(own))]}
    leaves, budget = rng.sample(sorted(ancestors), min(12, len(ancestors))), rng.choice([1, 7, 1024])
    expected, ran = {node for leaf in leaves for node in ancestors[leaf]} - computed | set(leaves), []
    lineages = [ancestors[leaf] for leaf in leaves]
    for rows in plan(lineages, computed, budget, costs_of(seed % 3 > 0, "cuda" if seed % 2 else "cpu")):
        visibility = Visibility.of(lay_out(rows), torch.device("cpu"), torch.float32)
        nodes, keys, allowed = visibility.nodes, visibility.keys.numpy(), visibility.mask[:, 0].numpy() == 0
        ran += nodes[nodes >= 0].tolist()
        assert nodes.size <= budget
        assert set(keys.flat) <= computed | set(ran)
        for row, at in zip(*np.nonzero(nodes >= 0), strict=True):
            assert keys[row, allowed[row, at]].tolist() == ancestors[nodes[row, at]]
    assert sorted(ran) == sorted(expected)


@pytest.mark.parametrize("family", ["llama3.2", "gpt2"])
def test_long_and_short_rows_together_equal_plain_transformers(long_model, kind, family):
    model, source = long_model(kind, family)
    engine, rows = Engine(adapt(model), batch_tokens=200), prompts(5, 300, 12, 700, 130)
    responses = engine.generate(
        [Request(tuple(row)) for row in rows], StopRule(engine.adapter, 3, one_line=False)
    )
    assert [one.ids for one in responses] == [reference.greedy(source, list(row), 3) for row in rows]
    for mode, route in (("mask", "prefix tree"), ("zero", "shared prefix")):
        engine.choices.clear()
        blocked = [(len(row) // 2, len(row) - 2) for row in rows]
        passes = [Pass(row, Block(keys, mode)) for row, keys in zip(rows, blocked, strict=True)]
        for found, row, keys in zip(
            engine.run(passes, Activations("resid_post")), rows, blocked, strict=True
        ):
            expected = plain_reading(source, row, keys, mode)
            torch.testing.assert_close(found[:, 0], expected, atol=5e-4, rtol=1e-4)
        assert [name for name, _ in engine.choices] == [route]


@pytest.mark.parametrize("without", ["", "prefix tree"])
def test_attention_grows_with_the_length_and_not_its_square(long_model, kind, without):
    model, source = long_model(kind)
    engine, sizes, (row,) = Engine(adapt(model), batch_tokens=128), [], prompts(1100)
    passage = tuple(range(5, 1090))

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if "softmax" in function.__name__:
                sizes.append(args[0].numel() // tiny.N_HEADS)
            if function.__name__ == "scaled_dot_product_attention":
                sizes.append(args[0][..., 0].numel() * args[1].shape[2] // tiny.N_HEADS)
            return function(*args, **(kwargs or {}))

    with Watch():
        (clean,) = engine.run([Pass(row)], Activations("resid_post"), without=without)
        (hidden,) = engine.run(
            [Pass(row, Block(passage, "mask"))], Activations("resid_post"), without=without
        )
    assert 0 < max(sizes) <= 128 * len(row)
    torch.testing.assert_close(clean[:, 0], plain_reading(source, row), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(hidden[:, 0], hiding(source, row, passage), atol=1e-3, rtol=1e-3)


def test_one_long_row_does_not_widen_its_neighbours():
    short = [[0, 1, *range(10 * row, 10 * row + 8)] for row in range(1, 40)]
    long = [0, 1, *range(1000, 3000)]
    computed = {node for own in (*short, long) for node in own}
    passes = [lay_out(rows) for rows in plan([*short, long], computed, 1024, costs_of(True, "cpu"))]
    assert [(int((one.nodes >= 0).sum()), one.keys.shape[1] > 200) for one in passes] == [
        (39, False),
        (1, True),
    ]


def test_a_long_response_is_not_computed_again(long_model, kind, fed):
    engine, (row,) = Engine(adapt(long_model(kind)[0])), prompts(250)
    rule = StopRule(engine.adapter, 30, one_line=False)
    rule.stop_ids = set()
    (response,) = engine.generate([Request(tuple(row))], rule)
    fed.clear()
    engine.run([Pass((*row, *response.ids))], Activations("resid_post"))
    assert fed == [1]


def test_a_full_tree_starts_afresh(long_model):
    engine, rows = Engine(adapt(long_model("bridge")[0])), prompts(100, 400, 100, 100, 100)
    passes = [Pass(row, Block((len(row) - 3,), "mask")) for row in rows]
    expected = engine.run(passes, Activations("resid_post"))
    engine.release()
    engine.sizes = engine.sizes._replace(capacity=150)
    torch.testing.assert_close(engine.run(passes, Activations("resid_post")), expected, atol=2e-4, rtol=1e-4)
    assert len(engine._route_for(Tree, is_fused=True)) <= 225


def test_a_study_computes_each_passage_once_in_shards_that_fit(long_model, kind, fed, monkeypatch, tmp_path):
    model, rows = long_model(kind)[0], with_passages(40, 150)
    options = {"progress": False, "sources": False, "folds": 3}
    whole = al.run(model, rows, **options)
    monkeypatch.setattr(engines, "capacity", lambda *_: 3000)
    monkeypatch.setattr("anchorlens.patching.anchored_knockout._attention_views", lambda *_: [])
    fed.clear()
    study = al.run(model, rows, out=tmp_path / "run", **options)
    tokens = study.examples["token_ids"].map(len).sum()
    assert tokens > 3000 * 1.5
    assert 0.7 * tokens < sum(fed) < 1.3 * tokens
    pd.testing.assert_frame_equal(study.effects, whole.effects, atol=0.05, rtol=0)
    # The folder remembers how it was cut, so its activations open with no model.
    (about,) = json.loads((tmp_path / "run" / "run.json").read_text())["datasets"].values()
    assert about["shard_size"] < 40
    fed.clear()
    torch.testing.assert_close(al.load(tmp_path / "run").activations(1), study.activations(1))
    assert not fed


def test_sizes_follow_a_gpus_free_memory():
    llama = SimpleNamespace(d_model=4096, n_layers=32, dtype=torch.bfloat16, token_bytes=131_072)
    roomy, tight = (sizes_for(llama, free, free) for free in (62 * 10**9, 4 * 10**9))
    assert (roomy.batch_tokens, roomy.rows, tight.batch_tokens) == (16_384, 4096, 1525)
    # A full tree, its pool's room to grow, and one pass.
    assert 0.7 < (2.25 * roomy.capacity * 131_072 + 16_384 * 64 * 8192) / 62e9 < 1
    questions = load_sets(tiny.questions(100)).popitem()[1].questions * 40
    settings = Settings()
    assert largest_shard_size(questions, settings, roomy, n_copies=1) > 2000
    assert largest_shard_size(questions, settings, roomy, n_copies=8) == 500
    assert largest_shard_size(questions, settings, tight, n_copies=1) < 384


def test_a_stopped_run_carries_on_whatever_memory_is_free(
    model_of, plain, monkeypatch, tmp_path, quick_pictures
):
    def run(rows_that_fit):
        sizes = Sizes(64, 10_000, rows_that_fit, follow_free_memory=True)
        monkeypatch.setattr(engines, "choose_sizes", lambda _: sizes)
        return al.run(model_of(), tiny.answered(), out=tmp_path / "run", sources=False, progress=False)

    score, scored = Engine.score, []

    def stopping(engine, prompts, responses):
        scored.append(len(prompts))
        if len(scored) == 2:
            raise KeyboardInterrupt
        return score(engine, prompts, responses)

    monkeypatch.setattr(Engine, "score", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(rows_that_fit=30)
    study = run(rows_that_fit=17)
    assert scored == [30, 30, 30]
    assert list(study.record["shard_sizes"].values()) == [30]
    example = study.examples.iloc[0]
    expected = reference.forward(plain, example.token_ids)[1]
    torch.testing.assert_close(
        study.activations(2)[0], expected[2, example.probe_position], atol=2e-4, rtol=0
    )


def test_scoring_a_long_response_walks_its_tokens_once(long_model, monkeypatch):
    model, source = long_model(tiny.KINDS[0])
    walked = []
    lineage = Tree._lineage
    monkeypatch.setattr(Tree, "_lineage", lambda tree, node: walked.append(node) or lineage(tree, node))
    prompt = [5, 6, 7]
    # The second is the start of the first.
    responses = [random.Random(0).choices(range(2, 90), k=length) for length in (600, 300)]
    engine = Engine(adapt(model))
    engine.score([prompt], [[8, 9]])  # the route's own check
    walked.clear()
    for response, scored in zip(responses, engine.score([prompt, prompt], responses), strict=True):
        logprobs = reference.forward(source, prompt + response)[0][len(prompt) - 1 : -1].log_softmax(-1)
        assert scored.logprobs == pytest.approx(logprobs[range(len(response)), response].tolist(), abs=1e-3)
    assert 0 < len(walked) < 20

from itertools import product

import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch
from drawing import drawn

import anchorlens as al
from anchorlens.pipeline.donors import stretch
from anchorlens.pipeline.example_set import ExampleSet


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out"])
@pytest.mark.parametrize(
    ("span", "readout"), [("question", "probe"), ("answer", "probe"), ("question", "answer")]
)
def test_donor_patching_equals_plain_transformers(study, plain, by_id, site, span, readout):
    table, examples = study.patch(span=span, site=site, readout=readout, limit=6).table, by_id(study)
    verdicts = study.effects.query("layer == 2 and condition == 'knockout'").set_index("id")["p_clean"]
    assert set(table["patched_layer"]) == set(range(2 if readout == "probe" else 3))
    assert table["skipped"].isna().all()
    for row in table.itertuples():
        example, donor = examples[row.id], examples[row.donor]
        assert donor.fold == example.fold
        assert (verdicts[donor.id] > 0.5) != (verdicts[example.id] > 0.5)
        own, lent = (getattr(one, f"{span}_positions") for one in (example, donor))
        assert row.stretched == (len(own) != len(lent))
        states = reference.forward(plain, donor.token_ids, site=site)[1]
        values = states[row.patched_layer, list(stretch(lent, len(own)))]
        for patch, found in (
            (None, row.before),
            ((row.patched_layer, site, own, values), row.after),
        ):
            logits, states = reference.forward(plain, example.token_ids, patch=patch)
            if readout == "probe":
                assert found == pytest.approx(
                    reference.probe(study, example, 2, states[2, example.probe_position]), abs=1e-4
                )
            else:
                assert found == pytest.approx(
                    reference.probability(logits, example.token_ids, example.answer_positions),
                    rel=1e-3,
                    abs=0,
                )


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "source"), [("mistral", "zero"), ("gpt2", "mean"), ("pythia", "zero"), ("gemma2", "mean")]
)
def test_mean_and_zero_patching_on_other_families(study_of, folder_of, by_id, kind, family, source):
    study = study_of(family, kind)
    plain = tiny.plain(folder_of(family))
    table, examples = (
        study.patch(span="last_prompt_token", site="mlp_out", source=source, limit=4).table,
        by_id(study),
    )
    chosen = [examples[id] for id in table["id"].unique()]
    mean = torch.stack(
        [
            reference.forward(plain, one.token_ids, site="mlp_out")[1][:, one.prompt_length - 1]
            for one in chosen
        ]
    ).mean(0)
    for row in table.itertuples():
        example = examples[row.id]
        patch = (
            row.patched_layer,
            "mlp_out",
            [example.prompt_length - 1],
            mean[row.patched_layer] * (source == "mean"),
        )
        states = reference.forward(plain, example.token_ids, patch=patch)[1]
        assert row.after == pytest.approx(
            reference.probe(study, example, 2, states[2, example.probe_position]), abs=1e-4
        )


@pytest.mark.parametrize("readout", ["probe", "answer"])
def test_patching_an_example_with_itself_gives_exactly_zero(study, monkeypatch, readout):
    monkeypatch.setattr(ExampleSet, "patch_donors", lambda *_: lambda example: example)
    table = study.patch(readout=readout, limit=10).table
    assert (table["delta"] == 0).all()


@pytest.mark.full
def test_sweeps_are_saved_and_replace_their_own_rows(folder_of, tmp_path, quick_pictures):
    al.run(folder_of(), tiny.answered(), out=tmp_path, sources=False, progress=False)
    first, second = al.load(tmp_path, progress=False), al.load(tmp_path, progress=False)
    first.patch(source="zero", limit=5)
    second.patch(span="answer", source="zero", limit=5)
    result = first.patch(source="zero", limit=20)
    saved = al.load(tmp_path).tables["patches"]
    assert saved.groupby("span")["id"].nunique().to_dict() == {"answer": 5, "question": 20}
    pd.testing.assert_frame_equal(saved.query("span == 'question'").reset_index(drop=True), result.table)
    means = al.load(tmp_path).tables["patch_curves"].query("span == 'question' and pathway == 'all'")
    np.testing.assert_allclose(means["delta"], result.table.groupby("patched_layer")["delta"].mean())
    assert result.plot().axes[0].get_ylabel() == "ΔP (points)"


def test_the_answer_readout_needs_no_probe(model):
    study = al.run(model, tiny.answered(15), progress=False)
    result = study.patch(span="last_prompt_token", readout="answer")
    assert result.table["after"].notna().all()
    assert "ΔP" not in result.plot().axes[0].get_ylabel()
    with pytest.raises(al.AnchorlensError, match="has no probe"):
        study.patch()


def test_a_donor_is_stretched_with_its_ends_in_place():
    assert stretch([3, 4, 9], 5)[::2] == (3, 4, 9)
    for have, want in product(range(1, 30), repeat=2):
        found = stretch(range(10, 10 + have), want)
        assert (len(found), found[-1], sorted(found)) == (want, 9 + have, list(found))
        assert (found[0] == 10 or want == 1) and len(set(found)) == min(have, want)


def test_the_context_is_patched_and_blocked_like_any_span(model, plain, by_id):
    rows = [
        row | {"context": f"{row['subject']} is far" + " away" * (at % 7)}
        for at, row in enumerate(tiny.answered())
    ]
    study = al.run(model, rows, sources=False, progress=False)
    examples, patched = by_id(study), study.patch(span="context", limit=8).table
    assert patched["stretched"].any()
    for row in pd.concat([patched, study.knockout(span="context", limit=4).table]).itertuples():
        example = examples[row.id]
        own, change = example.context_positions, {}
        if pd.isna(row.donor):
            change["edit"] = reference.knocking_out(own, [row.layer])
        else:
            donor, layer = examples[row.donor], row.patched_layer
            lent = list(stretch(donor.context_positions, len(own)))
            change["patch"] = (
                layer,
                "resid_post",
                own,
                reference.forward(plain, donor.token_ids)[1][layer, lent],
            )
        state = reference.forward(plain, example.token_ids, **change)[1][2, example.probe_position]
        assert row.after == pytest.approx(reference.probe(study, example, 2, state), abs=1e-4)


@pytest.mark.parametrize(("readout", "window"), [("probe", 1), ("answer", 2)])
def test_knockout_by_layer_equals_plain_transformers(study, plain, by_id, readout, window):
    spans, queries = ["subject", ["subject", "property"]], [None, "last_prompt_token"]
    result = study.knockout(span=spans, queries=queries, window=window, readout=readout, limit=3)
    assert len(result.table) == 4 * 3 * 3
    for row in result.table.itertuples():
        example = by_id(study)[row.id]
        keys = [at for name in row.span.split("+") for at in getattr(example, f"{name}_positions")]
        looking = None if row.queries == "all" else [example.prompt_length - 1]
        edit = reference.knocking_out(keys, range(row.layer, row.layer + window), queries=looking)
        logits, states = reference.forward(plain, example.token_ids, edit=edit)
        if readout == "probe":
            expected = reference.probe(study, example, 2, states[2, example.probe_position])
        else:
            expected = reference.probability(logits, example.token_ids, example.answer_positions)
        assert row.after == pytest.approx(expected, rel=1e-3, abs=0)


def test_spans_and_models_are_drawn_side_by_side(study_of):
    study = study_of()
    with pytest.raises(al.AnchorlensError, match="Run patch"):
        al.plot_patch(study)
    blocked = study.knockout(span=["subject", "property"], queries="answer")
    expected = blocked.table.query("span == 'subject'").groupby("layer")["delta"].mean()
    np.testing.assert_allclose(
        drawn(blocked.plot().axes[0], "Subject hidden from the answer (Tiny)"), expected
    )
    patched = study.patch(span=["question", "answer"], site="attn_out")
    expected = patched.table.query("span == 'answer'").groupby("patched_layer")["delta"].mean()
    for title, axes in zip("ab", al.plot_patch({"a": patched, "b": study}).axes, strict=True):
        assert axes.get_title().startswith(title) and axes.get_title().endswith("n = 60")
        np.testing.assert_allclose(drawn(axes, "Answer patch (Tiny)"), expected)
    assert len(patched.plot(by="pathway").axes) == 2


def test_mistakes_name_the_valid_values(study):
    for options, message in [
        ({"span": "answer", "readout": "answer"}, "before the answer appears"),
        ({"span": "subjects"}, "'subject'"),
        ({"span": "context"}, "applies to no example: no token of the context"),
        ({"span": []}, "at least one"),
        ({"site": "resid"}, "'resid_post'"),
        ({"read_layer": 3}, "from 0 to 2"),
        ({"read_layer": 0}, "at least 1"),
        ({"datasets": "Other"}, "'Tiny'"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            study.patch(**options)

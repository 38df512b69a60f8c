import numpy as np
import pandas as pd
import pytest
import reference
import tiny
import torch

import anchorlens as al
from anchorlens.pipeline.example_set import ExampleSet


def by_id(study):
    return {example.id: example for example in study.examples.dropna(subset="fold").itertuples()}


@pytest.mark.parametrize("site", ["resid_post", "attn_out", "mlp_out"])
@pytest.mark.parametrize(
    ("span", "readout"), [("question", "probe"), ("answer", "probe"), ("question", "answer")]
)
def test_donor_patching_equals_plain_transformers(study, plain, site, span, readout):
    table, examples = study.patch(span=span, site=site, readout=readout, limit=12).table, by_id(study)
    verdicts = study.effects.query("layer == 2 and condition == 'knockout'").set_index("id")["p_clean"]
    done = table[table["skipped"].isna()]
    assert set(done["patched_layer"]) == set(range(2 if readout == "probe" else 3))
    assert table.loc[table["skipped"].notna(), "skipped"].str.startswith("no donor").all()
    for row in done.itertuples():
        example, donor = examples[row.id], examples[row.donor]
        assert donor.fold == example.fold
        assert (verdicts[donor.id] > 0.5) != (verdicts[example.id] > 0.5)
        values = reference.forward(plain, donor.token_ids, site=site)[1][
            row.patched_layer, getattr(donor, f"{span}_positions")
        ]
        for patch, found in (
            (None, row.before),
            ((row.patched_layer, site, getattr(example, f"{span}_positions"), values), row.after),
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


@pytest.mark.parametrize("family", ["mistral", "gpt2", "pythia", "gemma2"])
@pytest.mark.parametrize("source", ["mean", "zero"])
def test_mean_and_zero_patching_on_other_families(model_of, folder_of, kind, family, source):
    study, plain = (
        al.run(model_of(family, kind), tiny.answered(), progress=False),
        tiny.plain(folder_of(family)),
    )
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
    if tiny.DEVICE == "cpu":
        assert (table["delta"] == 0).all()
    else:  # CUDA rounds by the batch's shape, and donors are read in a batch of their own
        assert table["after"].tolist() == pytest.approx(table["before"].tolist(), rel=1e-4, abs=0)


def test_sweeps_are_saved_and_replace_their_own_rows(folder_of, tmp_path, quick_pictures):
    al.run(folder_of(), tiny.answered(), out=tmp_path, progress=False)
    first, second = al.load(tmp_path, progress=False), al.load(tmp_path, progress=False)
    first.patch(source="zero", limit=5)
    second.patch(span="answer", source="zero", limit=5)
    result = first.patch(source="zero", limit=20)
    saved = al.load(tmp_path).tables["patches"]
    assert saved.groupby("span")["id"].nunique().to_dict() == {"answer": 5, "question": 20}
    pd.testing.assert_frame_equal(saved.query("span == 'question'").reset_index(drop=True), result.table)
    means = al.load(tmp_path).tables["patch_curves"].query("span == 'question' and pathway == 'all'")
    np.testing.assert_allclose(means["delta"], result.table.groupby("patched_layer")["delta"].mean())
    assert result.plot().axes[0].get_ylabel() == "ΔP"


def test_the_answer_readout_needs_no_probe(model):
    study = al.run(model, tiny.answered(15), progress=False)
    result = study.patch(span="last_prompt_token", readout="answer")
    assert result.table["after"].notna().all()
    assert result.plot().axes[0].get_ylabel() != "ΔP"
    with pytest.raises(al.AnchorlensError, match="has no probe"):
        study.patch()


def test_mistakes_name_the_valid_values(study):
    for options, message in [
        ({"span": "answer", "readout": "answer"}, "before the answer appears"),
        ({"span": "subject"}, "'question', 'answer', 'last_prompt_token'"),
        ({"site": "resid"}, "'resid_post'"),
        ({"read_layer": 3}, "from 0 to 2"),
        ({"read_layer": 0}, "at least 1"),
        ({"datasets": "Other"}, "'Tiny'"),
    ]:
        with pytest.raises(al.AnchorlensError, match=message):
            study.patch(**options)

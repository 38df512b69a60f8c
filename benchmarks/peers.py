"""One prompt's patch maps on gpt2, by anchorlens, TransformerLens and nnsight. For docs/scale.md.

It needs TransformerLens 3.9 and benchmarks/peers.txt. A cell is the logit difference when one clean activation is
written into the corrupted run. The exact maps must agree. Attribution only estimates its map, so it gets a correlation.
"""

import numpy as np
import torch
from measure import timed
from nnsight import TransformersModel
from transformer_lens import HookedTransformer, patching
from transformer_lens.tools.analysis.attribution_patching import attribution_patch

import anchorlens as al

CLEAN = "When John and Mary went to the shops, John gave the bag to"
CORRUPTED = "When John and Mary went to the shops, Mary gave the bag to"
EARLY = "When Paul and Anna went to the shops, Anna gave the bag to"  # leaves no prefix to share


def ours(model, corrupted: str, site: str) -> np.ndarray:
    trace = al.trace(model, CLEAN, subject="Mary", answer=" Mary", add_bos=True)
    table = trace.patch(corrupted, site=site, restore=True, against=" John", progress=False).table
    columns = "head" if site == "z" else "position"
    return table.pivot(index="layer", columns=columns, values="after").to_numpy()


def by_lens(model, clean, corrupted, metric, site: str) -> np.ndarray:
    sweep = patching.get_act_patch_attn_head_out_all_pos if site == "z" else patching.get_act_patch_resid_pre
    return sweep(model, corrupted, model.run_with_cache(clean)[1], metric).numpy()


def by_nnsight(model, clean, corrupted, metric, site: str) -> np.ndarray:
    """One batch for each layer, and logits at the last position only."""
    blocks = model.transformer.h
    places = [block.attn.c_proj if site == "z" else block for block in blocks]
    kept = []
    with model.trace(clean):
        for place in places:
            kept.append(place.input[0].clone())
    d_head = model.config.n_embd // model.config.n_head
    columns = model.config.n_head if site == "z" else clean.shape[1]
    scores = []
    for place, source in zip(places, kept, strict=True):
        with model.trace(corrupted.repeat(columns, 1), logits_to_keep=1):
            for column in range(columns):
                cell = np.s_[:, column * d_head : (column + 1) * d_head] if site == "z" else column
                place.input[column][cell] = source[cell]
            logits = model.output.logits.save()
        scores.append([float(metric(row[None])) for row in logits])
    return np.array(scores)


def by_attribution(model, clean, corrupted, metric) -> np.ndarray:
    with torch.enable_grad():
        scores = attribution_patch(model, clean, corrupted, metric).node_scores
    by_head = np.zeros((model.cfg.n_layers, model.cfg.n_heads))
    for node, score in scores.items():
        if node.kind == "attn_head_out":
            by_head[node.layer, node.head] += score
    return by_head


def main() -> None:
    hooked = HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu")
    bridge = al.load_model("gpt2", device="cpu")
    wrapped = TransformersModel("gpt2", dispatch=True)
    right, wrong = map(hooked.to_single_token, (" Mary", " John"))

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return logits[0, -1, right] - logits[0, -1, wrong]

    ours(bridge, CORRUPTED, "resid_pre")  # a first call also imports
    for prompt, site in ((CORRUPTED, "resid_pre"), (EARLY, "resid_pre"), (CORRUPTED, "z"), (EARLY, "z")):
        pair = hooked.to_tokens(CLEAN), hooked.to_tokens(prompt)
        our_map, seconds = timed(ours, bridge, prompt, site)
        print(f"{site}, “{prompt}”: anchorlens {seconds:.1f} s")
        for name, peer, model in (("TransformerLens", by_lens, hooked), ("nnsight", by_nnsight, wrapped)):
            expected, theirs = timed(peer, model, *pair, metric, site)
            error = np.abs(our_map - expected[:, -our_map.shape[1] :]).max()
            assert error < 1e-3, error
            print(
                f"    {name} {theirs:.1f} s, {theirs / seconds:.1f} times as long. Largest difference {error:.0e}"
            )
        if site == "z":
            bridge.set_use_attn_result(True)
            estimate, theirs = timed(by_attribution, bridge, *pair, metric)
            bridge.set_use_attn_result(False)
            print(
                f"    Attribution {theirs:.1f} s, r = {np.corrcoef(estimate.ravel(), our_map.ravel())[0, 1]:.2f}"
            )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main()

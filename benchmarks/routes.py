"""The default run and the work beyond it, each piece against an opponent in the same process. For docs/scale.md.

python benchmarks/routes.py [default] [patch] [intervene] [hooked]

`hooked` needs TransformerLens 3.9. Loading a model is not timed.
"""

import sys
import time

import numpy as np
import pandas as pd
import torch
from floor import PASSES, Floor
from measure import stages_timed_by, timed

import anchorlens as al
from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows

ROWS = [row for name in BUILTIN_SETS for row in builtin_rows(name)]


def passes(study: al.Study) -> float:
    return sum(study.record["seconds"][stage] for stage in PASSES)


def default() -> None:
    """The default run's passes on one thread, in CPU seconds. The cores' speed varies, so it is sampled throughout."""
    torch.set_num_threads(1)
    model = al.load_model(device="cpu")
    floor = Floor(clock=time.process_time)
    rates = []
    seconds = 0.0
    examples = []
    for name in BUILTIN_SETS:
        rates += [floor.measure_rate(512) for _ in range(2)]
        with stages_timed_by(time.process_time):
            study = al.run(model, name, sources=False, progress=False)
        rates += [floor.measure_rate(512) for _ in range(2)]
        seconds += passes(study)
        examples.append(study.examples)
    flops = floor.rate * floor.seconds(pd.concat(examples))
    print(f"The default run's passes: {seconds:.1f} s")
    for which, rate in {"mean": np.mean(rates), "best": max(floor.rate, *rates)}.items():
        print(f"{seconds * rate / flops:.2f} times their floor at the {which} rate, {rate / 1e9:.0f} GFLOP/s")


def patch() -> None:
    model = al.load_model(device="cpu")
    limit = 128
    for name in ("Places", "Culture"):
        study = al.run(model, name, sources=False)
        per_example = passes(study) / len(study.examples)
        _, seconds = timed(study.patch, span="question", site="attn_out", limit=limit)
        print(
            f"patch on {name}: {seconds / limit / per_example:.2f} times the study's "
            f"{1000 * per_example:.0f} ms an example"
        )


def by_hooks(model, examples: list, where: dict) -> torch.Tensor:
    """A user's loop: padded batches of 32 whole rows, with no unembedding. It gives the last layer."""
    activations = []
    for first in range(0, len(examples), 32):
        batch = examples[first : first + 32]
        store = {}
        rows = [torch.tensor(example.token_ids[: example.probe_position + 1]) for example in batch]
        edits = al.hooks.knockout([list(example.blocked_positions) for example in batch], **where)
        edits += al.hooks.capture(store, positions=[[example.probe_position] for example in batch])
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        model.run_with_hooks(tokens, fwd_hooks=edits, stop_at_layer=model.cfg.n_layers)
        activations.append(store[model.cfg.n_layers - 1][:, 0])
    return torch.cat(activations)


def intervene() -> None:
    model = al.load_model(device="cpu")
    study = al.run(model, "Places", sources=False)
    examples = list(study.examples.dropna(subset="fold").itertuples())
    for name, where in {"layers": {"layers": range(6, 12)}, "heads": {"heads": [2, 4]}}.items():
        _, ours = timed(study.intervene, al.Knockout("question", **where), name=name)
        expected, theirs = timed(by_hooks, model, examples, where)
        actual = torch.as_tensor(study.activations(model.cfg.n_layers - 1, condition=name))
        assert ((actual - expected).norm(dim=1) < 1e-4 * expected.norm(dim=1)).all()
        print(f"intervene in some {name}: {theirs / ours:.2f} times as fast as padded rows ({theirs:.1f} s)")


def hooked() -> None:
    from transformer_lens import HookedTransformer

    models = [
        al.load_model("gpt2", device="cpu"),
        HookedTransformer.from_pretrained_no_processing("gpt2", device="cpu"),
    ]
    bridge, other = (al.run(model, ROWS, limit=320, sources=False) for model in models)
    assert np.allclose(bridge.effects["p_after"], other.effects["p_after"], atol=1e-3)
    print(
        f"gpt2 as a HookedTransformer: {passes(other) / passes(bridge):.2f} times the bridge's {passes(bridge):.1f} s"
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    pieces = {work.__name__: work for work in (default, patch, intervene, hooked)}
    for chosen in sys.argv[1:] or pieces:
        pieces[chosen]()

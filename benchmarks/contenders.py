"""The ways to run a study that compare.py times. Each prints one line of JSON.

`anchorlens` runs first. The others take its prompts, spans, labels and folds for free, and are compared with it.
"""

import json
import os
import sys
import time
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import anchorlens as al
from anchorlens.core.progress import Progress
from anchorlens.core.settings import DEFAULT_MODEL, Settings

BATCH = 32


def anchorlens(run: Path, count: int, prompt: str) -> dict:
    from anchorlens.data.builtin import BUILTIN_SETS, builtin_rows

    model = al.load_model(DEFAULT_MODEL, device="cpu")
    run_study = al.run  # imported before the clock starts
    rows = [row for name in BUILTIN_SETS for row in builtin_rows(name)]
    start = time.perf_counter()
    study = run_study(
        model, rows, limit=count, out=run, prompt=prompt, reader="rules", sources=False, progress=False
    )
    return {"seconds": time.perf_counter() - start, "stages": study.record["seconds"]}


def literal(run: Path, count: int, prompt: str) -> dict:
    model = al.load_model(DEFAULT_MODEL, device="cpu")
    study = al.load(run)
    effects = study.effects.query("condition == 'knockout'").set_index(["id", "layer"])["p_after"]
    examples = study.examples.dropna(subset="fold").sample(count, random_state=0)
    seconds = 0.0
    difference = 0.0
    for example in examples.itertuples():

        def block(scores, hook, keys=example.blocked_positions):
            for key in keys:
                scores[:, :, key + 1 :, key] = -torch.inf

        for k in range(model.cfg.n_layers):
            seen = []
            direction, bias = study.probe(k, fold=example.fold)
            edits = [(f"blocks.{layer}.attn.hook_attn_scores", block) for layer in range(k + 1)]
            edits.append((f"blocks.{k}.hook_resid_post", lambda resid, hook, seen=seen: seen.append(resid)))
            start = time.perf_counter()
            model.run_with_hooks(torch.tensor([example.token_ids]), fwd_hooks=edits, stop_at_layer=k + 1)
            p = float(torch.sigmoid(seen[0][0, example.probe_position] @ direction + bias))
            seconds += time.perf_counter() - start
            difference = max(difference, abs(p - effects[example.id, k]))
    return {"seconds": seconds, "stages": {}, "difference": difference}


def script(run: Path, count: int, prompt: str, cached: bool = False) -> dict:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    examples = pd.read_parquet(run / "examples.parquet")
    clock = Progress()
    if cached:
        examples = examples.sort_values("token_ids", key=lambda column: column.map(len))
    used = examples.dropna(subset="fold")
    rows = [ids.tolist() for ids in examples["token_ids"]]
    prefix = Prefix(model, os.path.commonprefix(rows) if cached else [])  # noqa: RUF071 - no paths
    longest = Settings(prompt=prompt).max_new_tokens
    stops = [tokenizer.eos_token_id]
    if prompt == "short":
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        stops += [token for token, text in enumerate(texts) if "\n" in text]
    with clock.timed("answers"):
        other = sum(
            count_other_responses(model, prefix, batch, stops, longest) for batch in batches(examples)
        )
    states = {}
    for condition, column in (
        ("clean", None),
        ("knockout", "blocked_positions"),
        ("random", "random_positions"),
    ):
        with clock.timed(condition):
            states[condition] = np.concatenate(
                [read(model, prefix, batch, column) for batch in batches(used)]
            )
    labels = used["correct"].to_numpy(bool)
    folds = used["fold"].to_numpy(int)
    p = {condition: np.empty(state.shape[:2]) for condition, state in states.items()}
    with clock.timed("probes"):
        for fold, layer in np.ndindex(folds.max() + 1, p["clean"].shape[1]):
            probe = make_pipeline(
                StandardScaler(), LogisticRegression(C=0.01, class_weight="balanced", tol=1e-6)
            )
            probe.fit(states["clean"][folds != fold, layer], labels[folds != fold])
            for condition, state in states.items():
                p[condition][folds == fold, layer] = probe.predict_proba(state[folds == fold, layer])[:, 1]
    ours = (
        pd.read_parquet(run / "effects.parquet")
        .pivot(index="id", columns=["condition", "layer"])
        .loc[used["id"]]
    )
    expected = {
        "clean": ours["p_clean"]["knockout"],
        "knockout": ours["p_after"]["knockout"],
        "random": ours["p_after"]["random"],
    }
    difference = max(np.nanmax(np.abs(p[name] - table.to_numpy(float))) for name, table in expected.items())
    return {
        "seconds": sum(clock.seconds.values()),
        "stages": clock.seconds,
        "difference": difference,
        "other_responses": other,
    }


class Prefix:
    """The keys and values of some first tokens, computed once."""

    def __init__(self, model, tokens: list[int]) -> None:
        self.tokens = torch.tensor(tokens, dtype=torch.long, device=model.device)
        self.layers = model.model(self.tokens[None]).past_key_values.layers if tokens else []

    def __len__(self) -> int:
        return len(self.tokens)

    def cache(self, rows: int):
        from transformers import DynamicCache

        cache = DynamicCache()
        for index, layer in enumerate(self.layers):
            cache.update(*(part.expand(rows, -1, -1, -1) for part in (layer.keys, layer.values)), index)
        return cache if self.layers else None


def batches(table: pd.DataFrame) -> list[list]:
    rows = list(table.itertuples())
    return [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]


def padded(rows: list, side: str) -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)


def count_other_responses(model, prefix: Prefix, batch: list, stops: list[int], longest: int) -> int:
    rest = padded([row.token_ids[len(prefix) : row.prompt_length] for row in batch], "left")
    prompts = torch.cat([prefix.tokens.expand(len(batch), -1), rest], dim=1)
    tokens = model.generate(
        prompts.clamp(min=0),
        attention_mask=prompts >= 0,
        past_key_values=prefix.cache(len(batch)),
        max_new_tokens=longest,
        do_sample=False,
        eos_token_id=stops,
    )
    other = 0
    for row, response in zip(batch, tokens[:, prompts.shape[1] :].tolist(), strict=True):
        ours = row.token_ids[row.prompt_length :].tolist()
        if before_stop(response, stops) != before_stop(ours, stops):
            other += 1
    return other


def before_stop(tokens: list[int], stops: list[int]) -> list[int]:
    return list(takewhile(lambda token: token not in stops, tokens))


def read(model, prefix: Prefix, batch: list, column: str | None) -> np.ndarray:
    """Every layer's residual stream at the probed token, with no unembedding."""
    tokens = padded([row.token_ids[: row.probe_position + 1] for row in batch], "right").clamp(min=0)
    mask = torch.full((len(batch), 1, tokens.shape[1], tokens.shape[1]), -torch.inf).triu(1)
    if column:
        for index, row in enumerate(batch):
            for key in getattr(row, column):
                mask[index, 0, key + 1 :, key] = -torch.inf
    seen = []
    probed = (range(len(batch)), [row.probe_position - len(prefix) for row in batch])
    handles = [
        layer.register_forward_hook(lambda _, __, output: seen.append(output[probed]))
        for layer in model.model.layers
    ]
    cut = len(prefix)
    cache = prefix.cache(len(batch))
    model.model(tokens[:, cut:], attention_mask=mask[:, :, cut:], past_key_values=cache, use_cache=bool(cut))
    for handle in handles:
        handle.remove()
    return torch.stack(seen, dim=1).double().numpy()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    contenders = {
        "anchorlens": anchorlens,
        "script": script,
        "cached_script": partial(script, cached=True),
        "literal": literal,
    }
    print(json.dumps(contenders[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4])))

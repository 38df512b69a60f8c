"""Made-up tables in the shapes that a run produces."""

import itertools

import numpy as np
import pandas as pd

from anchorlens.core.results import AttentionSample, Results

SETS = ("PopQA", "TriviaQA", "HotpotQA", "NQ")
HOSTILE = ["</script>", "<!--", "<s>", "a<b", "&amp;", "$x^$", '"><img/src=x>', "{{7*7}}"]
EXTRA_CONDITIONS = (
    "token_patch",
    "token_patch_subject",
    "token_patch_property",
    "token_patch_random",
    "answer_only",
)


def product(**columns):
    return pd.DataFrame(itertools.product(*columns.values()), columns=list(columns))


def with_estimate(table, name, centre, spread, *, prefix=None):
    """Add a noisy estimate around `centre`, and its interval."""
    offset = table["dataset"].factorize()[0] * spread
    value = centre - offset + np.random.default_rng(0).normal(0, spread / 3, len(table))
    prefix = f"{name}_" if prefix is None else prefix
    return table.assign(**{name: value, f"{prefix}low": value - spread, f"{prefix}high": value + spread})


def make_curves(sets=SETS, layers=12, conditions=()):
    groups = {"verdict": ["all", "right", "wrong"], "pathway": ["Q", "A", "all"], "layer": range(layers)}
    table = pd.concat(
        [
            product(
                dataset=sets, condition=["knockout", "random", *conditions], grouped_by=["knockout"], **groups
            ),
            product(dataset=sets, condition=["random"], grouped_by=["random"], **groups),
        ],
        ignore_index=True,
    )
    depth = (1 - np.exp(-4 * table["layer"] / layers)) * np.where(table["condition"] == "random", 0.4, 1)
    share = table["pathway"].map({"Q": 1, "A": 0.03, "all": 0.3})
    table = with_estimate(table, "delta_p", -70 * share * depth, 3)
    table = with_estimate(table, "accuracy", 35 + 45 * share, 4)
    return table.assign(n=100, flip_rate=share * depth * (90 - 9 * table["dataset"].factorize()[0]))


def make_controls(sets=SETS, layers=12):
    base = {"dataset": sets, "layer": range(layers)}
    baselines = ["probe_best_layer", "probe_best_layer_within_relation", "relation_only", "question_only"]
    baselines += ["answer_only", "length", "min_token_probability", "mean_token_probability"]
    auc = pd.concat(
        [
            product(**base, predictor=["probe", "probe_within_relation", "shuffled"]),
            product(dataset=sets, layer=[np.nan], predictor=baselines),
        ],
        ignore_index=True,
    ).astype({"layer": "Int64"})
    level = auc["predictor"].map({"probe": 0.9, "shuffled": 0.52, "length": 0.6}).fillna(0.78)
    agreement = with_estimate(product(**base, compared_with=["next_layer", "probe_seed"]), "agreement", 90, 4)
    knowledge = product(**base, pathway=["Q", "A"], measure=["accuracy", "log10_popularity", "idk_rate"])
    knowledge = with_estimate(knowledge, "value", np.where(knowledge["pathway"] == "Q", 70, 40), 4, prefix="")
    aware = product(**base, predictor=["pathway_probe", "probe_score"])
    return {
        "auc": with_estimate(auc, "auc", level, 0.02).assign(n=100),
        "agreement": agreement[["dataset", "layer", "compared_with", "agreement"]].assign(
            kappa=agreement["agreement"] / 50 - 1
        ),
        "knowledge": knowledge.assign(n=100),
        "self_awareness": with_estimate(aware, "auc", np.where(aware.index % 2, 0.7, 0.9), 0.02).assign(
            n=100
        ),
    }


def make_patches(sets=SETS, layers=12):
    """Question and answer patches under the probe, and question patches under the answer. Two have no answer donor."""
    sweep = {"dataset": sets, "id": list(map(str, range(42))), "patched_layer": range(layers - 1)}
    table = pd.concat(
        [
            product(**sweep, span=["question", "answer"], readout=["probe"]),
            product(**sweep, span=["question"], readout=["answer"]),
        ],
        ignore_index=True,
    )
    number = table["id"].astype(int)
    return table.assign(
        site="resid_post",
        source="donor",
        read_layer=layers - 1,
        group=table["id"],
        pathway=np.where(number % 2, "Q", "A"),
        delta=np.random.default_rng(0).normal(4 * table["patched_layer"] - 60, 9),
        skipped=np.where((table["span"] == "answer") & (number < 2), "no donor", None),
    )


def make_extras(sets=SETS, layers=12):
    rng = np.random.default_rng(0)
    saliency = product(dataset=sets, id=[str(index) for index in range(200)], layer=[0, layers - 1])
    saliency["pathway"] = rng.choice(["Q", "A"], len(saliency))
    saliency["saliency"] = 10 ** rng.normal(np.where(saliency["pathway"] == "Q", -3, -4.5), 0.4)
    names = ["min_token_probability", "probe", "mixture", "combined"]
    detectors = with_estimate(
        with_estimate(product(dataset=sets, detector=names), "auc", 0.85, 0.02), "gain", 2, 1
    )
    transfer = product(detector=["probe", "mixture"], trained_on=sets, tested_on=sets)
    return {
        "saliency": saliency,
        "idk": product(dataset=sets, id=["0"], response=["I don't know"], refused=[True]),
        "patches": make_patches(sets, layers),
        "detectors": detectors.assign(n=100, auc_within_relation=0.7, ece=0.05, passes=1),
        "transfer": transfer.assign(auc=rng.uniform(0.45, 0.95, len(transfer))),
    }


def make_attention(tokens=("Who", " wrote", *HOSTILE, "?\n", " Ann"), heads=(0, 3, 5), pathway="Q"):
    size = len(tokens)
    clean = np.tril(np.random.default_rng(0).uniform(0.2, 1, (len(heads), size, size)))
    blocked = clean.copy()
    for key in (1, 2):
        blocked[:, key + 1 :, key] = 0
    return AttentionSample(
        dataset="PopQA",
        id="<b>7",
        pathway=pathway,
        layer=2,
        tokens=list(tokens),
        question_positions=[1, 2],
        answer_positions=[size - 1],
        heads=list(heads),
        clean=(clean / clean.sum(-1, keepdims=True)).tolist(),
        knocked_out=(blocked / blocked.sum(-1, keepdims=True)).tolist(),
    )


def make_results(sets=SETS[:2], rows=40, layers=6, *, extras=False):
    """A whole run. In each set, row 0 is skipped, row 1 is cut off and row 2 is hostile."""
    rng = np.random.default_rng(0)
    examples = product(dataset=sets, id=[str(index) for index in range(rows)])
    position = examples["id"].astype(int)
    examples = examples.assign(
        question=("Who wrote book " + examples["id"] + "?").mask(position == 2, " ".join(HOSTILE)),
        answers=[["Ann", "Anne"]] * len(examples),
        response="Ann.",
        answer=pd.Series("Ann", index=examples.index).mask(position == 0),
        correct=(position % 2 == 0).astype("boolean").mask(position == 0),
        truncated=position == 1,
        skipped=pd.Series("no answer <i>", index=examples.index).where(position == 0),
    )
    scores = examples.loc[position > 0, ["dataset", "id"]].merge(product(layer=range(layers)), how="cross")
    scores = scores.assign(p_clean=rng.random(len(scores)), chosen=scores["layer"] == layers - 2)
    effects = scores.drop(columns="chosen").assign(condition="knockout", p_after=rng.random(len(scores)))
    effects["pathway"] = np.where((effects["p_clean"] > 0.5) != (effects["p_after"] > 0.5), "Q", "A")
    random = effects.assign(condition="random", p_after=effects["p_clean"])
    findings = product(dataset=sets, status=["supported", "not supported", "too few examples"])
    findings = with_estimate(findings, "effect", np.tile([12, 0.5, np.nan], len(sets)), 2, prefix="")
    counts = {"rows": rows, "used": rows - 1, "skipped": 1, "truncated": 1, "retokenized": 0}
    shares = {
        "accuracy": 48.7,
        "blocked_share": 40,
        "random_short": 3,
        "flip_rate": 21,
        "random_flip_rate": 4,
    }
    floor = {"n": 32, "flip_rate": 0.25, "max_abs_delta_p": 1.5}
    return Results(
        record={
            "format_version": 1,
            "settings": {"prompt": "Q: {question}\n<s>A:", "limit": None, "seed": 0},
            "model": {"name": "org/tiny-$1$<b>", "n_layers": layers},
            "packages": {"torch": "2.0"},
            "datasets": {
                name: {"source": "a.csv", "hash": "ab", "rows": rows, "no_probe": None, "noise_floor": floor}
                for name in sets
            },
        },
        examples=examples,
        effects=pd.concat([effects, random]).sample(frac=1, random_state=0),
        scores=scores,
        curves=make_curves(sets, layers, EXTRA_CONDITIONS if extras else ()),
        overview=product(dataset=sets).assign(
            **counts,
            **shares,
            top_answer="<s>",
            top_answer_share=9.0,
            probe_auc=0.8,
            right=19,
            accuracy_of_all=47.5,
            later_auc=np.nan,
            later_auc_low=np.nan,
            later_auc_high=np.nan,
        ),
        findings=findings.assign(
            claim=findings["status"],
            status_with_control=findings["status"],
            statement="A claim that is " + findings["status"] + ".",
            unit="points",
            n=39,
        ),
        controls=make_controls(sets, layers),
        attention=[make_attention(pathway=pathway) for pathway in "QAQ"],
        extras=make_extras(sets, layers) if extras else {},
    )

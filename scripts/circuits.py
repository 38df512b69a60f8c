"""Find the heads of a small model, patch its questions and answers, and trace gpt2-medium, for docs/results.md.

Finished steps are kept in runs/circuits, so the command can be stopped and started again.
"""

import argparse
import json
from pathlib import Path

import anchorlens as al

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = Path("runs/circuits")
PICTURES = Path("docs/assets")


def steepest_step(study: al.Study) -> int:
    """The layer at which the mean ΔP falls most. It is chosen before any head is looked at."""
    knocked_out = study.effects[study.effects["condition"] == "knockout"]
    return int(knocked_out.groupby("layer")["delta_p"].mean().diff().idxmin())


def print_rows(circuit: al.Circuit) -> None:
    curves = circuit.curves.set_index(["dataset", "verdict", "heads", "k"]).sort_index()
    for row in circuit.checks[circuit.checks["verdict"] == "right"].itertuples():
        top = curves.loc[row.dataset, "right", "top", 3]
        by_chance = curves.loc[row.dataset, "right", "random", 10]
        heads = ", ".join(f"{layer}.{head}" for layer, head in circuit.top(3, dataset=row.dataset))
        shares = [f"{point.share:z.2f} ({point.low:z.2f} to {point.high:z.2f})" for point in (top, by_chance)]
        cells = [
            circuit.table["read_layer"].iloc[0],
            row.dataset,
            row.n,
            f"{row.full:.2f}",
            f"{row.agreement:.2f}",
            heads,
        ]
        print("|", " | ".join(map(str, [*cells, *shares])), "|")


def find_heads_and_patch() -> None:
    study = al.run(MODEL, ["Countries", "Places"], dtype="float32", sources=False, out=RUNS / "heads")
    circuit = study.heads(read_layer=steepest_step(study))
    circuit.plot().savefig(PICTURES / "heads.png", dpi=110)
    print_rows(circuit)
    patched = study.patch(span=["question", "answer"], site="attn_out", datasets="Places", limit=150)
    patched.plot().savefig(PICTURES / "patch.png", dpi=110)
    print(patched.curves.query("pathway == 'all'").to_string())


def trace_facts(file: Path) -> None:
    options = {"prompt": "raw", "add_bos": True, "max_new_tokens": 1, "dtype": "float32", "sources": False}
    asked = al.run("gpt2-medium", file, limit=400, out=RUNS / "asked", **options).examples
    known = set(asked.loc[asked["correct"].fillna(False), "id"])
    rows = [row for row in json.loads(file.read_text()) if str(row["known_id"]) in known]
    print(f"gpt2-medium gives the answer to {len(rows)} of {len(asked)} facts as its first token.")
    study = al.run("gpt2-medium", {"Known facts": rows}, out=RUNS / "known", reuse=RUNS / "asked", **options)
    traced = study.causal_trace(site=["resid_post", "mlp_out", "attn_out"], draws=1, limit=50)
    traced.plot().savefig(PICTURES / "causal-trace.png", dpi=110)
    peaks = traced.table.groupby(["site", "role"])["effect"].idxmax()
    print(traced.table.loc[peaks].to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--facts", type=Path, help="known_1000.json; without it nothing is traced")
    facts = parser.parse_args().facts
    find_heads_and_patch()
    if facts:
        trace_facts(facts)


if __name__ == "__main__":
    main()

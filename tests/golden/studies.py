"""The runs whose tables are kept here. They use public names alone, so any release can make them.

`python tests/golden/studies.py NAME...` records them again. Do that only in the commit of a correction.
"""

import sys
import zlib
from pathlib import Path

import anchorlens as al
from anchorlens.data.builtin import builtin_rows

HERE = Path(__file__).parent
MODEL = str(HERE.parent / "stored/format-1/model")


def coin(question, response, answers):
    return zlib.crc32(question.encode()) // 7 % 2 == 0


def tables_of(study):
    core = {name: getattr(study, name) for name in ("examples", "effects", "curves", "overview", "findings")}
    return core | study.tables


def tiny(model=MODEL):
    """One set that the model answers and one with given answers, through every experiment and detector."""
    rows = builtin_rows("Countries")
    data = {"Asked": rows[::5], "Given": [row | {"response": row["answers"][0]} for row in rows[1::5]]}
    study = al.run(model, data, grader=coin, max_new_tokens=3, folds=3, prompt="raw", progress=False)
    study.patch(span=["question", "answer"], site="attn_out", limit=20)
    study.patch(span="last_prompt_token", site="mlp_out", source="mean", limit=20)
    study.patch(source="zero", readout="answer", limit=20)
    for experiment in (study.token_patch, study.answer_only, study.saliency, study.idk, study.detect):
        experiment()
    return tables_of(study)


def variants(model=MODEL):
    """The settings that the other two leave at their defaults."""
    rows = [
        row | {"response": row["answers"][0] + ". Yes.", "context": "Lima is in Peru."}
        for row in builtin_rows("Countries")[::5]
    ]
    settings = {"mode": "zero", "site": "attn_out", "position": "last", "block": "both", "prompt": "chat"}
    study = al.run(model, rows, grader=coin, penalty=1, seed=1, probe_seed=2, progress=False, **settings)
    for experiment in (study.token_patch, study.answer_only, study.saliency):
        experiment()
    study.detect(["mixture", "reweighting"])
    return tables_of(study)


def default(data=None):
    """The summaries of `anchorlens run`. Its per-example tables would take megabytes."""
    study = al.run(data=data, device="cpu", progress=False)
    curves = study.curves.query("verdict == 'all'")
    return {
        "overview": study.overview,
        "findings": study.findings,
        "curves": curves,
        "auc": study.tables["auc"],
    }


if __name__ == "__main__":
    for run in sys.argv[1:]:
        (HERE / run).mkdir(exist_ok=True)
        for name, table in globals()[run]().items():
            table.to_parquet(HERE / run / f"{name}.parquet", index=False, compression="zstd")

"""Writes what a release can store, on the tiny model. It uses public names alone, so any release can run it.

`python tests/stored/release.py FOLDER` freezes a release. The tests repeat `add_everything` on the frozen run.
"""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import tiny

import anchorlens as al

MODEL = str(tiny.FORMAT_1 / "model")
DETECTORS = ("combined", "mixture", "reweighting", "p_true")
RUN = {"grader": tiny.coin, "max_new_tokens": 3, "folds": 3, "prompt": "raw", "reader": "rules"}
NEW_ROWS = tiny.answered(66)[60:]


def questions():
    """One set that the model answers, and one with given answers and a column of the user's."""
    given = [row | {"half": index % 2} for index, row in enumerate(tiny.answered(76)[36:])]
    return {"Asked": tiny.questions(40), "Given": given}


def hide_subject(batch):
    return al.hooks.knockout(batch.positions("subject"), layers=[0, 1])


def add_everything(study):
    """Every call that fills the cache, but for a user's function, which always starts afresh."""
    study.intervene(al.Knockout("subject", layers=[0, 1], heads=[1, 2]), name="heads")
    study.intervene(al.Patch("question", site="attn_out", source="mean"), name="mean", limit=12)
    study.intervene(al.Patch("answer", site="mlp_out", layers=1), name="donor", limit=12)
    study.intervene(al.Swap("subject"), name="swap", limit=12)
    study.patch(span=["question", "answer"], site="attn_out", limit=12)
    study.patch(source="mean", readout="answer", limit=12)
    study.knockout(span="subject", window=2, limit=12)
    study.heads(top=3, limit=12)
    study.causal_trace(site="mlp_out", draws=2, limit=6)
    for experiment in (study.token_patch, study.answer_only, study.saliency, study.idk, study.detect):
        experiment()


def run_with_reader(**options):
    """In the release's folder, where the reader lies."""
    return al.run(MODEL, tiny.sentences(12), reader="reader", progress=False, **options)


def write():
    study = al.run(MODEL, questions(), out="run", **RUN)
    study.intervene(hide_subject, name="function", limit=12)
    add_everything(study)
    p_right = {}
    for name in DETECTORS:
        detector = study.detector(name)
        detector.save(f"detector-{name}")
        p_right[name] = detector.score(NEW_ROWS)["p_right"].tolist()
    said = {"p_right": p_right, "summary": study.summary(), "warnings": study.warnings}
    Path("said.json").write_text(json.dumps(said, indent=1))
    tiny.save_reader("reader")
    run_with_reader(out="run-with-reader")


def tidy():
    """Drop the pictures, which are large and drawn again, and the paths of the machine that ran this."""
    for pattern in ("*/*.png", "*/report.html", "*/.lock"):
        for path in Path().glob(pattern):
            path.unlink()
    for path in Path().glob("*/*.json"):
        text = path.read_text().replace(MODEL, "tests/stored/format-1/model")
        path.write_text(text.replace(str(Path("reader").absolute()), "reader"))


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write()
    tidy()

import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from drawing import has_data

import anchorlens as al
from anchorlens.cli import main
from anchorlens.cli.options import default_folder


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """`cli(*arguments)` gives the exit status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(tiny.answered(40)).drop(columns="answers").to_csv("rows.csv", index=False)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["anchorlens", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.mark.full
def test_help_and_inspect_import_no_torch(tmp_path):
    (tmp_path / "q.csv").write_text("Query;Gold\nWho?;1984\n")
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import anchorlens.__main__"
    for arguments in (
        ["--help"],
        ["inspect", tmp_path / "q.csv", "--column", "question=Query", "--column", "answers=Gold"],
    ):
        lines = subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
        ).stdout.splitlines()
        assert lines[-1] == "False"
    assert json.loads(lines[0]) == {"id": "0", "question": "Who?", "answers": ["1984"]}


@pytest.mark.full
def test_output_survives_an_ascii_terminal(tmp_path):
    (tmp_path / "q.csv").write_text("question,answers\nWho?,Zoë\n", encoding="utf-8")
    command, env = [sys.executable, "-m", "anchorlens"], os.environ | {"PYTHONIOENCODING": "ascii"}
    line = subprocess.check_output([*command, "inspect", tmp_path / "q.csv"], env=env)
    assert json.loads(line)["answers"] == ["Zoë"]
    assert b"inspect" in subprocess.check_output([*command, "--help"], env=env)


@pytest.mark.full
def test_layers_and_heads_are_saved_drawn_and_reported(cli, model_of, tmp_path, monkeypatch):
    with monkeypatch.context() as quick:
        quick.setattr("anchorlens.report.publishing.render_report", lambda *_, **__: "report")
        al.run(model_of(), "rows.csv", out="run", sources=False, progress=False)
        spans = "--span", "subject+property", "--queries", "answer"
        assert cli("knockout", "run", *spans, "--limit", 4)[0] == 0
        assert cli("causal-trace", "run", "--site", "mlp_out", "--draws", 1, "--limit", 4)[0] == 0
    status, output, _ = cli("heads", "run", "--top", 3, "--limit", 12)
    study, page = al.load("run"), (tmp_path / "run/report.html").read_text()
    first = study.tables["heads"].query("verdict == 'right'")
    assert status == 0 and f"{first['full'].iloc[0]:.2f}" in output
    assert (tmp_path / "run/heads.png").stat().st_size > 10_000
    assert set(study.tables["knockouts"]["span"]) == {"subject+property"}
    assert set(study.tables["causal_trace"]["site"]) == {"mlp_out"}
    for title in (
        "Knockout by layer",
        "Heads that carry the question",
        "Checks on the heads",
        "Causal trace",
    ):
        assert title in page


@pytest.mark.full
def test_a_run_and_everything_added_to_it(cli, folder_of, tmp_path):
    status, output, errors = cli(
        "run", "--model", folder_of(max_position_embeddings=256), "--data", "[b]Mine=rows.csv"
    )
    assert (status, "[b]Mine" in output, "probes: 100%" in errors) == (0, True, True)
    (folder,) = (tmp_path / "runs").iterdir()
    assert all(
        (folder / name).stat().st_size > 10_000 for name in ("delta_p.png", "accuracy.png", "report.html")
    )
    assert (
        cli(
            "patch",
            folder,
            "--span",
            "question",
            "--span",
            "answer",
            "--source",
            "mean",
            "--limit",
            12,
            "-o",
            "p.svg",
        )[0]
        == 0
    )
    assert cli("experiment", folder, "token-patch", "answer-only", "saliency", "idk", "--limit", 30)[0] == 0
    status, output, _ = cli("detect", folder, "--detector", "mixture", "--save", "detector")
    assert (status, "mixture" in output, al.load_detector("detector").name) == (0, True, "mixture")
    for name in ("a.png", "a.pdf", "a.svg"):
        assert cli("plot", folder, folder, "-o", name, "--figure", "accuracy")[0] == 0
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")
    (folder / "report.html").unlink()
    assert cli("report", folder)[0] == 0
    page = (folder / "report.html").read_text()
    assert all(
        title in page
        for title in (
            "Token patching",
            "Answer only",
            "Saliency",
            "Activation patching",
            "Hallucination detectors",
        )
    )
    study = al.load(folder)
    assert {"patches", "saliency", "idk"} <= study.tables.keys()
    assert all(
        has_data(study.plot_control(name))
        for name in ("flip_rates", "by_verdict", "auc", "agreement", "knowledge", "self_awareness")
    )


@pytest.mark.usefixtures("quick_pictures")
def test_a_run_is_corrected_into_a_new_folder(cli, folder_of, tmp_path):
    assert cli("run", "--model", folder_of(), "--data", "rows.csv", "--out", "first")[0] == 0
    old = al.load("first").examples
    (tmp_path / "fixes.csv").write_text(f"id,correct\n{old.at[0, 'id']},{not old.at[0, 'correct']}\n")
    status, output, _ = cli("relabel", "first", "fixes.csv", "--out", "second")
    assert (status, "report.html" in output) == (0, True)
    assert list(old.index[al.load("second").examples["correct"] != old["correct"]]) == [0]


def test_a_dry_run_needs_no_weights_and_writes_nothing(cli, tmp_path):
    import transformers

    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained("large")
    status, output, _ = cli(
        "run", "--model", "large", "--dtype", "bfloat16", "--data", "rows.csv", "--dry-run"
    )
    assert status == 0
    assert "141.1 GB" in output
    assert f"{5 * 40 * 80 * 8192 * 2 / 1e6:.0f} MB" in output
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--data", "absent.csv"], "absent.csv"),
        (["run", "--data", "empty.csv"], "empty.csv"),
        (["run", "--model", "./absent"], "no model folder"),
        (["run", "--limit", "0"], "limit must be"),
        (["run", "--column", "question"], "FIELD=COLUMN"),
        (["run", "--column", "answers=a", "--column", "answers=b"], "maps answers twice"),
        (["run", "--out", "rows.csv"], "Cannot write"),
        (["report", "."], "no run folder"),
        (["plot", ".", "-o", "figure.txt"], ".png, .pdf or .svg"),
    ],
)
def test_a_mistake_gets_one_message_and_status_2(cli, tmp_path, arguments, message):
    (tmp_path / "empty.csv").write_text("question,answers\n")
    status, _, errors = cli(*arguments)
    assert (status, errors.count("Error:")) == (2, 1)
    assert message in errors
    assert not list(tmp_path.glob("runs/*"))


def test_too_few_right_answers_are_explained_and_kept(cli, folder_of):
    status, _, errors = cli(
        "run", "--model", folder_of(), "--data", "rows.csv", "--limit", 12, "--out", "few"
    )
    assert status == 2
    assert "a probe needs at least 10 of each" in errors
    assert len(al.load("few").examples) == 12


@pytest.mark.full
def test_intervene_covers_the_three_values(cli, folder_of, quick_pictures):
    assert (
        cli("run", "--model", folder_of(), "--data", "rows.csv", "--out", "run", "--probe", "LinearSVC(C=1)")[
            0
        ]
        == 0
    )
    for flags, value in [
        (
            "--knockout subject --layers 0-1 --heads 0,3 --queries answer --mode zero",
            al.Knockout("subject", layers=range(2), heads=[0, 3], queries="answer", mode="zero"),
        ),
        (
            "--knockout subject --knockout property --heads 0.1 --heads 2.3",
            al.Knockout(heads=[(0, 1), (2, 3)]),
        ),
        (
            "--patch answer --site mlp_out --layers 0 --source mean",
            al.Patch("answer", site="mlp_out", layers=0, source="mean"),
        ),
        ("--swap subject --examples right", al.Swap("subject", examples="right")),
    ]:
        status, output, _ = cli("intervene", "run", *flags.split(), "--name", "../x", "--limit", 20)
        assert (status, "Wrote run/intervene--x.png" in output) == (0, True)
        study = al.load("run", progress=False)
        found = study.effects.query("condition == '../x'").reset_index(drop=True)
        pd.testing.assert_frame_equal(found, study.intervene(value, name="../x", limit=20).table)
    assert cli("plot", "run", "-o", "x.png", "--condition", "../x", "--grouped-by", "random")[0] == 0
    for flags, message in [
        ("", "one of --knockout, --patch and --swap"),
        ("--knockout subject --swap subject", "one of --knockout"),
        ("--knockout topic", "'question', 'subject'"),
        ("--swap subject --layers 1", "not --layers"),
        ("--knockout subject --layers x", "as in 0-5,9"),
        ("--knockout subject --layers 2-1", "empty range"),
        ("--knockout subject --layers 1-7", "from 0 to 2"),
    ]:
        status, _, errors = cli("intervene", "run", *flags.split())
        assert (status, message in errors) == (2, True), errors


def test_a_new_setting_at_its_default_keeps_the_default_folders_name():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert default_folder(name, al.Settings(), None, None).name == "SmolLM2-135M-Instruct-a13eca"
    assert (
        default_folder(name, al.Settings(probe="mass_mean"), None, None).name
        != "SmolLM2-135M-Instruct-a13eca"
    )


@pytest.mark.usefixtures("quick_pictures")
def test_the_verdict_opens_the_output_and_sources_can_be_added_and_compared(cli, folder_of, tmp_path):
    command = ["run", "--model", folder_of(), "--data", "[b]Mine=rows.csv", "--out", "run"]
    status, output, _ = cli(*command, "--no-sources")
    assert status == 0 and output.startswith(al.load("run").summary()) and "sources.png" not in output
    assert cli("sources", "run", "-o", "own.svg")[0] == 0
    assert len(pd.read_csv("run/sources.csv")) == 3 * tiny.N_LAYERS
    assert "sources.png" in cli(*command)[1]
    assert cli("plot", "run", "run", "--figure", "sources", "-o", "both.png")[0] == 0
    assert (tmp_path / "own.svg").exists() and (tmp_path / "both.png").exists()
    assert cli("plot", "run", "--figure", "sources", "--verdict", "right", "-o", "x.png")[0] == 2
    status, _, errors = cli("calibrate", "--model", "no/such/model", "--out", "run")
    assert status == 2 and "holds another run" in errors


@pytest.mark.usefixtures("quick_pictures")
def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, folder_of, tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    (tmp_path / "rows.csv").rename(home / "rows.csv")
    monkeypatch.setenv("HOME", str(home))
    _, output, _ = cli(
        "run", f"--model={folder_of()}", "--data=Mine=~/rows.csv", "--out=~/run", "--no-sources"
    )
    assert f"Wrote {home / 'run/delta_p.png'}" in output
    assert cli("plot", "~/run", "--output=~/plot.png")[0] == 0
    assert cli("experiment", "~/run", "answer-only")[0] == 0
    assert cli("label", "~/rows.csv", "--reader=rules", "--output=~/labels.csv")[0] == 0
    assert "is the input file" in cli("label", "~/rows.csv", "--output=~/rows.csv")[2]
    assert "--layer is for saliency" in cli("experiment", "~/run", "answer-only", "--layer=1")[2]
    assert {path.name for path in home.iterdir()} == {"rows.csv", "run", "plot.png", "labels.csv"}
    assert (home / "run/answer_only.png").exists() and list(tmp_path.iterdir()) == [home]


def test_a_repeated_flag_that_takes_one_value_is_named(cli):
    _, _, errors = cli(
        "heads", "absent", "--span", "subject", "--span", "property", "--dataset=a", "--dataset=b"
    )
    assert errors.count("Note:") == 1 and "--span takes one value" in errors


@pytest.mark.usefixtures("quick_pictures")
def test_generate_steer_and_a_certified_detector_have_commands(cli, model_of, tmp_path):
    al.run(model_of(), tiny.answered(), out="run", sources=False, max_new_tokens=2, progress=False)
    for strength in (2, -2):
        status, out, _ = cli("generate", "run", "--steer", "probe", "--strength", strength, "--limit", 6)
        assert status == 0 and "changed" in out
    assert len(list((tmp_path / "run").glob("generate-*.png"))) == 2
    status, out, _ = cli("steer", "run", "--strengths", -1, "--strengths", 0.5, "--controls", 1, "--limit", 6)
    assert status == 0 and "steering_beats_random" in out
    assert set(al.load("run").tables["steered"].query("direction == 'probe'")["strength"]) == {-1, 0.5}
    status, _, errors = cli("detect", "run", "--detector", "probe", "--save", "kept", "--risk", 0.05)
    assert status == 0 and "Note: No threshold can be certified" in errors
    for mistake, message in [
        (("generate", "run", "--temperature", -1), "temperature must be"),
        (("generate", "run", "--strength", 2), "Give one of"),
        (("generate", "run", "--knockout", "subject", "--strength", 2), "and not --strength"),
        (("detect", "run", "--risk", 0.2), "needs --save"),
    ]:
        status, _, errors = cli(*mistake)
        assert status == 2 and message in errors


def test_long_answers_from_a_file_to_highlights(cli, folder_of, quick_pictures, tmp_path):
    rows = pd.DataFrame(tiny.long_answers())
    rows.to_csv("long.csv", index=False)
    rows[:2].drop(columns="wrong_spans").to_csv("new.csv", index=False)
    options = "--model", folder_of(), "--prompt", "raw", "--block", "context", "--out", "run"
    status, output, _ = cli("run", "--data", "long.csv", *options)
    assert status == 0 and "How many sentences are right?" in output and "--part context" in output
    assert al.load("run").settings.position == "mean"
    status, output, _ = cli("sources", "run", "--part", "context")
    assert status == 0 and "context_sources.csv" in output and (tmp_path / "run/context_sources.csv").exists()
    assert cli("auc", "run", "--within", "writer")[0] == 0 and "auc_within" in al.load("run").tables

    assert cli("detect", "run", "--detector", "probe", "--save", "detector")[0] == 0
    for folder in ("run", "detector"):
        status, output, _ = cli("highlight", folder, "new.csv", "-o", f"{folder}.html")
        assert status == 0 and "Sentences scored: 6." in output
    assert (tmp_path / "run.html").read_text() == (tmp_path / "detector.html").read_text()
    for mistake, message in (
        (("-o", "new.csv"), "must end in .html"),
        (("--detector", "probe"), "for a run folder"),
    ):
        status, _, errors = cli("highlight", "detector", "new.csv", *mistake)
        assert status == 2 and message in errors


def test_statements_run_with_no_flags(cli, folder_of, quick_pictures):
    pd.DataFrame(tiny.statements()).to_csv("stated.csv", index=False)
    status, output, errors = cli("run", "--model", folder_of(), "--data", "stated.csv", "--out", "run")
    assert status == 0 and "1 is read as true" in errors and "How many statements are right? 20 of" in output
    assert "subject knockout flips" in " ".join(al.load("run").findings["statement"]).lower()

"""Damage to any result file is noticed. What follows from other files is rebuilt, and the rest still opens."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from golden.studies import tables_of

import anchorlens as al
from anchorlens.engine.engine import Engine
from anchorlens.engine.readouts import Attention

DATA = {"Tiny": tiny.answered(40)}
ESSENTIAL = ["examples.parquet", "effects.parquet", "scores.parquet", "probes.safetensors"]
ADDED = {
    "saliency.parquet",
    "idk.parquet",
    "source_scores.parquet",
    "patches.parquet",
    "knockouts.parquet",
    "head_scores.parquet",
    "causal_scores.parquet",
    "tables/heads.parquet",
    "detections.parquet",
    "tables/transfer.parquet",
}
# Every file is deleted in turn. These are also damaged within, which one checksum for all files notices.
ONE_OF_EACH_SORT = {
    *ESSENTIAL,
    "run.json",
    "attention.json",
    "curves.csv",
    "idk.parquet",
    "tables/auc.parquet",
}
pytestmark = pytest.mark.usefixtures("quick_pictures")


def zero_some(path):
    data = path.read_bytes()
    middle = len(data) // 2
    path.write_bytes(data[:middle] + bytes(16) + data[middle + 16 :])


@pytest.fixture
def run(model_of):
    return lambda out, **options: al.run(model_of(), DATA, out=out, folds=3, progress=False, **options)


@pytest.fixture(scope="module")
def finished(saved_run):
    return saved_run(DATA, folds=3)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def assert_tables(found, expected, but=()):
    found, expected = tables_of(found), tables_of(expected)
    assert found.keys() == expected.keys() - set(but)
    for name in found:
        if not found[name].equals(expected[name]):  # much quicker, where it is true
            pd.testing.assert_frame_equal(found[name], expected[name], check_dtype=False, obj=name)


@pytest.mark.full
def test_damage_to_each_file_in_turn(folder, model_of):
    study = al.load(folder, model=model_of(), progress=False)
    for add in (study.saliency, study.idk, study.patch, lambda: study.detect("mixture")):
        add()
    for add in (study.knockout, study.heads, study.causal_trace):
        add(limit=4)
    expected = al.load(folder)
    names = {
        path.relative_to(folder).as_posix() for path in [*folder.glob("[!.]*.*"), *folder.glob("tables/*")]
    }
    for name in sorted(
        names - {"report.html", "delta_p.png", "sources.png", "accuracy.png", "run.backup.json"}
    ):
        path = folder / name
        whole = path.read_bytes()
        damages = [Path.unlink, zero_some] if name in ONE_OF_EACH_SORT else [Path.unlink]
        for damage in damages:
            damage(path)
            if name in ESSENTIAL:
                with pytest.raises(al.AnchorlensError, match=f"{name} is missing or damaged"):
                    al.load(folder)
            else:
                found = al.load(folder, progress=False)
                assert found.warnings[0].startswith(f"{name} is missing or damaged")
                assert_tables(found, expected, but=[path.stem] * (name in ADDED))
            path.write_bytes(whole)


@pytest.mark.parametrize(
    "name",
    [*ESSENTIAL, "source_scores.parquet", "attention.json", "run.json", "curves.csv", "tables/auc.parquet"],
)
def test_the_same_command_mends_the_folder_from_its_cache(run, folder, monkeypatch, name):
    expected = al.load(folder)
    whole = (folder / name).read_bytes()
    zero_some(folder / name)
    readouts, real = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda *given: readouts.append(type(given[2])) or real(*given))
    run(folder)
    assert set(readouts) <= {Attention}
    mended = al.load(folder)
    assert mended.warnings == expected.warnings
    assert_tables(mended, expected)
    assert name.endswith((".parquet", "run.json")) or (folder / name).read_bytes() == whole


def test_a_lost_experiment_is_reported_until_it_is_run_again(model_of, folder):
    expected = al.load(folder, model=model_of(), progress=False).saliency().table
    zero_some(folder / "saliency.parquet")
    al.load(folder, model=model_of(), progress=False).answer_only()
    study = al.load(folder, model=object(), progress=False)
    assert "saliency.parquet is missing or damaged" in study.warnings[0]
    assert study.saliency().table.equals(expected)
    assert not any("damaged" in warning for warning in al.load(folder).warnings)


def test_the_record_has_a_backup_and_an_edit_is_noticed(run, folder):
    expected = al.load(folder)
    path = folder / "run.json"
    record = json.loads(path.read_text())
    path.write_text(path.read_text()[:500])
    assert_tables(run(None, reuse=folder), expected)
    path.write_text(json.dumps(record | {"settings": record["settings"] | {"seed": 1}}))
    assert "one was edited or damaged" in al.load(folder, progress=False).warnings[0]
    path.write_text("{")
    (folder / "run.backup.json").unlink()
    with pytest.raises(al.AnchorlensError, match="no whole backup"):
        run(None, reuse=folder)


def test_a_folder_of_format_1_opens_without_its_derived_files(tmp_path):
    stored = tiny.FORMAT_1 / "run"
    folder = shutil.copytree(stored, tmp_path / "run")
    (folder / "attention.json").unlink()
    (folder / "tables" / "curves.parquet").write_bytes(b"PAR1")
    written = al.load(stored).curves
    computed_again = al.load(folder, progress=False).curves
    pd.testing.assert_frame_equal(computed_again[written.columns], written)

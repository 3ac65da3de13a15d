"""Running again does only what is missing, and never mixes two studies."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import ROOT, SMALL, TABLES, assert_same_tables, run, small

import simstudy
from simstudy.engines import sem
from simstudy.store.snapshot import Snapshot


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_raw_rows_once(results):
    for table in TABLES:
        assert len(pd.read_parquet(results.folder / table)) == len(getattr(results, table))


@pytest.fixture
def stored(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken.folder, tmp_path / "stored"))


@pytest.mark.parametrize(
    "less",
    [
        {"replications": 7},
        {"grid__clusters": [60]},
        {"grid__clusters": 60},  # a constant becomes a factor
        {"comparisons": None},
        {"comparisons": None, "models__zero": None, "replications": 13},
        {"exclude": [{"clusters": 30, "model": "free"}]},
    ],
)
def test_growing_gives_the_whole_study_and_repeats_nothing(less, unbroken, tmp_path):
    run(small(**less), tmp_path)
    before = {
        path: data for path, data in contents(tmp_path).items() if path.name.startswith("part")
    }
    assert_same_tables(run(SMALL, tmp_path), unbroken)
    assert before.items() <= contents(tmp_path).items()
    assert not any(part.skip or part.generation for part in Snapshot(tmp_path).parts)


def test_nothing_to_do_touches_nothing(stored):
    run(SMALL, stored)
    before = contents(stored)
    run(small(populations__main__loading=0.7), stored)
    assert {p: d for p, d in contents(stored).items() if p.suffix != ".json"} == {
        p: d for p, d in before.items() if p.suffix != ".json"
    }


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (
            {"populations__main__loading": 0.8},
            r"populations.main.loading was 0.7 \(the default\) and is now 0.8",
        ),
        ({"seed": 12}, "seed was 11 and is now 12"),
        ({"grid__cluster_size": 7}, "cluster_size was 6 and is now 7"),
        ({"grid__clusters": [30, 70]}, "grid.clusters was 60"),
        (
            {"models__zero__between_residuals": ["y1"]},
            r'between_residuals was "zero" and is now \["y1"\]',
        ),
        ({"comparisons": None}, "comparisons.residuals was"),
        ({"comparisons": None, "models__zero": None}, "models.zero is stored"),
        ({"populations": {"other": SMALL["populations"]["main"]}}, "populations.main is stored"),
    ],
)
def test_a_change_is_refused_and_named(changes, said, stored):
    before = contents(stored)
    with pytest.raises(ValueError, match=said):
        run(small(**changes), stored)
    assert contents(stored) == before


def test_a_new_engine_revision_is_refused(stored, monkeypatch):
    monkeypatch.setattr(sem, "REVISION", sem.REVISION + 1)
    with pytest.raises(ValueError, match="cannot be resumed.*revision.*still open") as refusal:
        run(SMALL, stored)
    assert "Undo" not in str(refusal.value)
    with pytest.raises(ValueError, match="revision"):
        simstudy.load(stored).data(1, clusters=30)


def test_overwrite_deletes_only_results_and_only_for_a_valid_design(stored):
    (stored / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="df is negative"):
        run(small(populations__main__items=2), stored, overwrite=True)
    assert simstudy.load(stored).complete
    results = run(small(seed=12, replications=2), stored, overwrite=True)
    assert len(results.fits) == 8
    assert_raw_rows_once(results)
    assert (stored / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["manifest.json", "tests/test_mine.py"])
def test_a_folder_of_other_files_is_left_alone(name, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match="another folder"):
        run(SMALL, tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


@pytest.mark.parametrize("table", ["fits", "estimates"])
def test_a_truncated_part_is_named_and_redone(table, stored, unbroken, capsys):
    path = max((stored / table).iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.warns(UserWarning, match=f"incomplete.*{path.name}"):
        assert len(simstudy.load(stored).estimates) < len(unbroken.estimates)
    results = run(SMALL, stored, progress=True)
    assert path.name in capsys.readouterr().err
    assert_same_tables(results, unbroken)
    assert_raw_rows_once(results)


def test_changed_bytes_are_never_read_as_numbers(stored):
    path = max((stored / "estimates").iterdir(), key=lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=path.name):
        assert simstudy.load(stored).estimates is None


def test_duplicates_and_orphans_are_ignored_and_then_removed(stored, unbroken, tmp_path):
    run(small(replications=9), tmp_path / "again")
    for table in TABLES:
        shutil.copytree(tmp_path / "again" / table, stored / table, dirs_exist_ok=True)
    shutil.copy(next((stored / "tests").iterdir()), stored / "tests" / f"part-{20 * '0'}.parquet")
    unfinished = stored / "fits" / f".part-{20 * '1'}.parquet.0.tmp"
    unfinished.touch()
    opened = simstudy.load(stored)
    assert_same_tables(simstudy.load(stored), unbroken)
    assert_raw_rows_once(run(SMALL, stored))
    assert_same_tables(opened, unbroken)
    assert not unfinished.exists()


def test_parts_of_another_study_are_never_counted(stored, unbroken, tmp_path):
    run(small(models__free__max_iterations=1, replications=30), tmp_path / "other")
    for table in TABLES:
        shutil.copytree(tmp_path / "other" / table, stored / table, dirs_exist_ok=True)
    fits = simstudy.load(stored).fits.query("model == 'free'").reset_index(drop=True)
    pd.testing.assert_frame_equal(
        fits, unbroken.fits.query("model == 'free'").reset_index(drop=True)
    )


def test_a_newer_format_is_refused(stored):
    manifest = json.loads((stored / "manifest.json").read_text())
    (stored / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        simstudy.load(stored)


def test_the_folder_stored_in_format_1_opens_whole():
    """tests/data/format_1 is never regenerated: every later release must read it."""
    folder = ROOT / "tests" / "data" / "format_1"
    results = simstudy.load(folder)
    assert results.complete
    for table in TABLES:
        stored = pd.read_csv(folder / f"{table}.csv", keep_default_na=False, na_values=[""])
        found = getattr(results, table)[stored.columns]
        for name in stored:
            assert (
                found[name].replace("", None).dropna().tolist() == stored[name].dropna().tolist()
            ), name
    assert results.convergence()["replications"].tolist() == [2] * 4


def test_an_earlier_folder_gives_no_power_to_variances_without_a_test(tmp_path):
    model = {"engine": "mixed", "syntax": "y ~ 1 + (1 | g)"}
    values = {"(Intercept)": 0.3, "var((Intercept)|g)": 0.5}
    population = model | {"units": {"g": 12, "row": 4}, "values": values}
    design = {
        "seed": 1,
        "replications": 5,
        "populations": {"p": population},
        "models": {"m": model},
    }
    new = run(design, tmp_path).performance()
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest.pop("withholding_pvalues")
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert simstudy.load(tmp_path).performance().equals(new)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"withholding_pvalues": []}))
    assert not simstudy.load(tmp_path).performance().equals(new)


def test_asking_for_fewer_replications_hides_nothing(stored, unbroken, tmp_path):
    results = run(small(replications=5), stored)
    assert (results.progress.done, results.complete) == (40, True)
    assert results.data(20, clusters=30).equals(unbroken.data(20, clusters=30))
    run(SMALL, tmp_path / "half", shard="0/2")
    assert not run(small(replications=1), tmp_path / "half", shard="0/2").complete


def test_a_grown_folder_merges_with_a_fresh_one(unbroken, tmp_path):
    run(small(grid__clusters=60, replications=3), tmp_path / "a")
    for index, name in enumerate("ab"):
        run(SMALL, tmp_path / name, shard=(index, 2))
    assert_same_tables(simstudy.merge(tmp_path / "a", tmp_path / "b"), unbroken)

"""Nothing of a user's is deleted, and no run's fits are orphaned."""

import errno
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from conftest import SMALL, TABLES, assert_same_tables, needs, run, small

import simstudy
from simstudy.runner import execution


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stored(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken.folder, tmp_path / "stored"))


def test_a_users_files_survive_a_rerun_a_merge_and_an_overwrite(stored, unbroken):
    names = ["part-0.parquet", "part-00000-c000.snappy.parquet", ".part-mine.tmp"]
    mine = {stored / table / name: name.encode() for table in TABLES for name in names}
    for path, content in mine.items():
        path.write_bytes(content)
    assert_same_tables(run(SMALL, stored), unbroken)
    assert_same_tables(simstudy.merge(stored), unbroken)
    assert run(small(seed=12, replications=1), stored, overwrite=True).complete
    assert mine.items() <= contents(stored).items()


@needs("Slurm")
def test_a_users_script_is_not_replaced(design_file, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # no Slurm
    (tmp_path / "job.sh").write_text("mine")
    for _ in range(2):
        with pytest.raises(ValueError, match="The script is .*job-2.sh"):
            simstudy.submit(design_file, 2, tmp_path)
    assert "--array=0-1" in (tmp_path / "job-2.sh").read_text()
    assert (tmp_path / "job.sh").read_text() == "mine"


def test_a_users_page_is_not_replaced(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(ValueError, match="not a report"):
        run(SMALL, tmp_path).report()
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_folder_that_denies_access_is_refused_at_the_first_try(tmp_path, monkeypatch):
    """On Windows tempfile takes a denial for a clash of names, and tries 2 billion others."""
    opened, denials = os.open, []

    def deny(path, *arguments, **options):
        if Path(path).parent != tmp_path:
            return opened(path, *arguments, **options)
        denials.append(path)
        assert len(denials) == 1
        raise PermissionError(errno.EACCES, "Access is denied")

    monkeypatch.setattr(os, "open", deny)
    with pytest.raises(ValueError, match="cannot write to .*Permission denied"):
        run(SMALL, tmp_path / "out")


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("call", [(pq, "read_metadata"), (pq, "ParquetFile"), (Path, "iterdir")])
def test_a_read_error_in_a_merge_deletes_nothing(number, call, stored, monkeypatch):
    def fail(*_, **__):
        raise OSError(number, "a passing fault")

    before = contents(stored)
    with monkeypatch.context() as patch:
        patch.setattr(*call, fail)
        with pytest.raises(ValueError, match="cannot read.*Try again"):
            simstudy.merge(stored)
    assert contents(stored) == before


def test_a_part_that_is_half_copied_is_kept_aside(stored):
    path = next((stored / "estimates").iterdir())
    rows = (stored / "tests" / path.name).read_bytes()
    path.unlink()
    with pytest.warns(UserWarning, match=f"damaged.fits.{path.name}"):
        simstudy.merge(stored)
    assert (stored / "damaged" / "tests" / path.name).read_bytes() == rows


@pytest.mark.parametrize("saves", [0, 1])
@pytest.mark.parametrize("other", [{"seed": 12}, {"models__free__max_iterations": 1}])
def test_a_run_stops_when_another_design_takes_its_folder(saves, other, tmp_path, monkeypatch):
    write, done = execution.write_outcomes, []

    def interrupted(*arguments):
        if len(done) == saves:
            monkeypatch.undo()
            run(small(replications=3, **other), tmp_path, overwrite=True)
        done.append(write(*arguments))
        return done[-1]

    monkeypatch.setattr(execution, "write_outcomes", interrupted)
    with pytest.raises(ValueError, match="another run has overwritten"):
        run(SMALL, tmp_path)
    second = simstudy.load(tmp_path)
    assert second.complete
    assert len(pq.read_table(tmp_path / "fits")) == len(second.fits) == 12

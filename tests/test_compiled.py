"""Where compiled kernels are kept."""

import os
import tempfile
from pathlib import Path

import numba
import pytest

from simstudy.numerics import compiled


@pytest.fixture
def folder_for(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(compiled, "_temporary_folder", compiled._temporary_folder.__wrapped__)
    (tmp_path / "file").touch()

    def choose(root):
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / root))
        return Path(compiled.cache_folder.__wrapped__(tmp_path)).parent

    return choose


def test_a_cache_that_cannot_be_written_gives_way_to_a_private_one(folder_for, tmp_path):
    assert folder_for("cache") == tmp_path / "cache"
    private = folder_for("file/cache")
    assert private == folder_for("file/cache") == tmp_path / f"simstudy-{os.getuid()}"
    assert not private.stat().st_mode & 0o77


def test_a_folder_that_others_can_write_to_is_not_used(folder_for, tmp_path):
    folder_for("file/cache").chmod(0o777)
    assert not folder_for("file/cache").stat().st_mode & 0o77

"""Where compiled kernels are kept, and when they are compiled again."""

import os
import subprocess
import sys
import tempfile

import numba
import pytest
from conftest import needs

from simstudy.numerics import kernel_cache

SOURCES = {
    "constants.py": """
from enum import IntEnum
from typing import NamedTuple
import numpy as np
PATH = 1
WEIGHTS = np.array([10, 20])
class End(IntEnum):
    ridge = 100
class Pair(NamedTuple):
    first: int
    second: int
""",
    "inner/helpers.py": """
import constants
from simstudy.numerics.compiled import helper
@helper
def weight():
    return constants.WEIGHTS[0] + 1000
""",
    "main.py": """
from constants import PATH, End, Pair
from inner.helpers import weight
from simstudy.numerics.compiled import kernel
@kernel
def total(pair):
    "Add them up."
    return PATH + End.ridge.value + weight() + pair.first
print(total(Pair(10000, 20000)), len(total.stats.cache_hits))
""",
}


def test_a_kernel_is_compiled_again_when_what_it_holds_changes_and_only_then(tmp_path):
    def edit_and_run(name, old, new):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-B", tmp_path / "main.py"]
        return subprocess.check_output(command, env=environment, text=True).strip()

    (tmp_path / "inner").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / name).write_text(source)
    assert edit_and_run("main.py", "", "") == "11111 0"
    assert edit_and_run("main.py", '"Add them up."', '# moved\n    "Sum."') == "11111 1"
    assert edit_and_run("constants.py", "PATH = 1", "PATH = 2") == "11112 0"
    assert edit_and_run("constants.py", "[10,", "[20,") == "11122 0"
    assert edit_and_run("constants.py", "ridge = 100", "ridge = 200") == "11222 0"
    assert edit_and_run("inner/helpers.py", "1000", "2000") == "12222 0"
    fields = "first: int\n    second: int", "second: int\n    first: int"
    assert edit_and_run("constants.py", *fields) == "22222 0"


CALLS = """
import sys
import numpy as np
from simstudy.numerics.compiled import kernel
@kernel
def squares(n):
    return np.arange(n) ** 2
@kernel
def total(n):
    return squares(n).sum()
print(squares(4)[-1], len(squares.stats.cache_hits), "numba.np.polynomial" in sys.modules)
if sys.argv[1:]:
    print(total(4))
"""


def test_a_cached_kernel_loads_without_the_compiler_and_can_be_called_by_a_new_one(tmp_path):
    (tmp_path / "main.py").write_text(CALLS)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-B", tmp_path / "main.py"]
    assert subprocess.check_output(command, env=environment).split() == [b"9", b"0", b"True"]
    printed = subprocess.check_output([*command, "more"], env=environment)
    assert printed.split() == [b"9", b"1", b"False", b"14"]


@pytest.fixture
def folder_for(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "file").touch()

    def choose(root):
        monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / root))
        return kernel_cache.cache_folder.__wrapped__()

    return choose


def test_a_cache_that_cannot_be_written_gives_way_to_a_temporary_one(folder_for, tmp_path):
    assert folder_for("cache") == tmp_path / "cache"
    assert folder_for("file/cache").parent == tmp_path


@needs("modes of files")
def test_the_temporary_cache_is_private_and_is_found_again(folder_for, tmp_path):
    private = folder_for("file/cache")
    assert private == folder_for("file/cache") == tmp_path / f"simstudy-{os.getuid()}"
    assert not private.stat().st_mode & 0o77


@needs("modes of files")
def test_a_folder_that_others_can_write_to_is_not_used(folder_for):
    folder_for("file/cache").chmod(0o777)
    assert not folder_for("file/cache").stat().st_mode & 0o77

"""Results are stored without pandas, in the arrays that pyarrow would make."""

import subprocess
import sys

import pyarrow as pa
import pytest

from simstudy.store.arrays import array_of

STUDY = """
import sys, simstudy
model = {"engine": "mixed", "syntax": "y ~ x + (1 | g)"}
values = {"x": 0.2, "var((Intercept)|g)": 0.3}
population = model | {"units": {"g": 8, "row": 4}, "predictors": {"x": "row"}, "values": values}
design = {"seed": 1, "populations": {"p": population}, "models": {"m": model}}
results = simstudy.run(design, sys.argv[1], 1, 3, progress=False)
print("pandas" in sys.modules, len(results.fits))
"""


@pytest.mark.parametrize(
    "values",
    [[1, None, -(2**63)], [2**63 - 1], [1, 2.5, None], ["", None, "größe"], [True, None], [None]],
)
def test_an_array_has_the_type_and_values_that_pyarrow_gives_it(values):
    made = array_of(values)
    made.validate(full=True)
    assert made.equals(pa.array(values))


def test_a_run_imports_no_pandas_until_a_table_is_read(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", STUDY, tmp_path], text=True)
    assert printed.split() == ["False", "3"]

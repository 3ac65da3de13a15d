"""The shipped designs are valid, and each page of findings has its design."""

from pathlib import Path

import pytest

from simstudy.design.build import validated
from simstudy.design.resolve import resolve

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("designs/*.toml")), ids=lambda path: path.stem)
def test_a_shipped_design_validates(path):
    study = validated(resolve(path))
    assert study.cells
    assert all(cell.models for cell in study.cells)


def test_each_page_of_findings_names_its_design():
    pages = sorted(ROOT.glob("results/*/README.md"))
    assert pages
    for page in pages:
        design = f"designs/{page.parent.name}.toml"
        assert design in page.read_text(encoding="utf-8")
        assert (ROOT / design).is_file()

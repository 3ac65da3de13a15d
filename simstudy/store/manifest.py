"""manifest.json, which says what study a folder holds, and cells.parquet, its factor values."""

import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from simstudy import engines
from simstudy.core import InputError, rare_collections
from simstudy.design.study import Cell, Spec, Study
from simstudy.store.arrays import array_of
from simstudy.store.files import atomic

FORMAT = 1
MANIFEST, CELLS = "manifest.json", "cells.parquet"
LIBRARIES = ("numpy", "scipy", "numba", "pyarrow", "pandas")


def _document(study: Study) -> dict[str, Any]:
    specs = {s.stamp: s for cell in study.cells for s in (cell.spec, *cell.models.values())}
    return {
        "format": FORMAT,
        "name": Path(study.name).name,
        "seed": study.seed,
        "shards": study.shards,
        "factors": study.factors,
        "sources": study.sources,
        "specs": {
            stamp: {
                "engine": s.engine,
                "revision": s.revision,
                "settings": s.settings,
                "code": s.code,
            }
            for stamp, s in specs.items()
        },
        "withholding_pvalues": [stamp for stamp, s in specs.items() if s.withholds_pvalues],
        "cells": [
            {
                "cell": cell.key,
                "population": cell.population,
                "factors": cell.factors,
                "spec": cell.spec.stamp,
                "models": {name: spec.stamp for name, spec in cell.models.items()},
                "comparisons": cell.comparisons,
                "replications": cell.replications,
                "facts": cell.facts,
                "rows": cell.rows,
            }
            for cell in study.cells
        ],
    }


def _load(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        version = int(document["format"])
    except OSError as error:
        raise InputError(
            f"{folder} is not a results folder ({MANIFEST}: {error.strerror}). "
            "Name the folder that `simstudy run` wrote."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged, or is not simstudy's. Restore it, or use another folder."
        ) from None
    if version > FORMAT:
        raise InputError(
            f"{folder} has format {version}, and this simstudy reads up to {FORMAT}. Upgrade "
            "simstudy."
        )
    return document


def _withholding_pvalues(document: dict[str, Any]) -> set[str]:
    """Return those models' stamps. Folders from before 0.3.0 do not list them."""
    if "withholding_pvalues" in document:
        return set(document["withholding_pvalues"])
    return {
        stamp
        for stamp, own in document["specs"].items()
        if engines.get(own["engine"]).CAPABILITIES.withholds_pvalues(own["settings"])
    }


@rare_collections()
def read_manifest(folder: Path) -> Study:
    document = _load(folder)
    try:
        withholding = _withholding_pvalues(document)
        specs = {
            stamp: Spec(**fields, withholds_pvalues=stamp in withholding)
            for stamp, fields in document["specs"].items()
        }
        cells = [
            Cell(
                cell["cell"],
                cell["population"],
                cell["factors"],
                specs[cell["spec"]],
                {name: specs[stamp] for name, stamp in cell["models"].items()},
                {name: (a, b) for name, (a, b) in cell["comparisons"].items()},
                cell["replications"],
                cell["facts"],
                cell["rows"],
            )
            for cell in document["cells"]
        ]
        name, seed, factors, sources, shards = (
            document[key] for key in ("name", "seed", "factors", "sources", "shards")
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(
            f"{folder / MANIFEST} is damaged, or is not simstudy's. Restore it, or use another "
            "folder."
        ) from None
    return Study(name, seed, factors, cells, sources, shards)


def read_versions(folder: Path) -> list[dict[str, str]]:
    """Return each set of package versions that has run in the folder."""
    return _load(folder)["versions"] if (folder / MANIFEST).exists() else []


def _version(name: str) -> str:
    """That of the imported module, if there is one: a package's metadata are slow to read."""
    return str(getattr(sys.modules.get(name), "__version__", "") or metadata.version(name))


def current_versions() -> dict[str, str]:
    own = {"simstudy": _version("simstudy"), "python": platform.python_version()}
    return own | {name: _version(name) for name in LIBRARIES}


@rare_collections()
def write_manifest(folder: Path, study: Study, more_versions: list[dict[str, str]]) -> None:
    """Record the study, unless the folder already says just that."""
    versions = read_versions(folder)
    for entry in more_versions:
        versions += [entry] * (entry not in versions)
    text = json.dumps(_document(study) | {"versions": versions}).encode()
    path = folder / MANIFEST
    if not path.exists() or path.read_bytes() != text or not (folder / CELLS).exists():
        with atomic(path) as file:
            file.write(text)
        with atomic(folder / CELLS) as file:
            pq.write_table(cell_table(study), file)


def cell_table(study: Study) -> pa.Table:
    """Return one row per cell: its key, population, factor levels and facts."""
    columns: dict[str, Any] = {
        "cell": [cell.key for cell in study.cells],
        "population": [cell.population for cell in study.cells],
    }
    for name, levels in study.factors.items():
        kinds = {float if type(level) is int else type(level) for level in levels}
        huge = any(type(level) is int and abs(level) > 2**53 for level in levels)
        values = [cell.factors.get(name) for cell in study.cells]
        as_text = len(kinds) > 1 or huge
        columns[name] = [None if v is None else str(v) for v in values] if as_text else values
    for name in dict.fromkeys(name for cell in study.cells for name in cell.facts):
        values = [cell.facts.get(name) for cell in study.cells]
        columns[name] = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return pa.table({name: array_of(values) for name, values in columns.items()})

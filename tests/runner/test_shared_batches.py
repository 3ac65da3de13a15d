"""Small cells are fitted together, which must change no number."""

import pytest
from conftest import assert_same_tables, run, small

from simstudy.design.resolve import resolve
from simstudy.engines.sem.truth import true_values
from simstudy.runner import work
from simstudy.runner.block import Block
from simstudy.runner.workshop import Workshop

GRID = {"clusters": [12, 30], "cluster_size": [4, {"mean": 5, "cv": 0.5}], "loading": [0.7, -0.7]}


@pytest.mark.parametrize("recorded", [{}, {"missing": 0.05}])
def test_cells_that_share_a_batch_get_their_own_results(tmp_path, monkeypatch, recorded):
    design = small(replications=4, grid=GRID)
    design["populations"]["main"] |= recorded
    joined, join = [], work.Batch.joined
    monkeypatch.setattr(work.Batch, "joined", lambda parts: joined.append(parts) or join(parts))
    together = run(design, tmp_path / "together")
    assert max(map(len, joined)) > 4  # so also cells whose loadings differ in sign
    monkeypatch.setattr(Workshop, "batch_key", lambda *_: None)
    monkeypatch.setattr(Workshop, "find_truths", lambda *_: None)
    assert_same_tables(run(design, tmp_path / "apart"), together)


def test_a_task_that_is_out_of_time_finds_no_more_true_values(monkeypatch):
    study = resolve(small(grid={"clusters": 12, "cluster_size": 4, "loading": [0.51, 0.52, 0.53]}))
    blocks = [Block(1, cell, range(1, 2), tuple(cell.models)) for cell in study.cells]
    solved, solve = [], true_values._of_one_form
    monkeypatch.setattr(true_values, "_of_one_form", lambda *a: solved.extend(a[1]) or solve(*a))
    monkeypatch.setattr(true_values, "MEMORY", 0)  # as for a large model
    monkeypatch.setattr(work, "AHEAD_SECONDS", float("inf"))
    monkeypatch.setattr(work, "TASK_SECONDS", -1.0)
    assert work.perform(blocks).left == blocks[1:]
    assert len({population.text for population in solved}) == 1

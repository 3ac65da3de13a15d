"""Small cells are fitted together, which must change no number."""

import pytest
from conftest import assert_same_tables, run, small

from simstudy.runner import work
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

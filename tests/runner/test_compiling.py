"""Rehearsals must compile the very kernels that a study calls, or they save no time."""

from conftest import run, small

from simstudy import engines
from simstudy.engines.sem.objectives.normal_scores import score_fits
from simstudy.numerics.linalg.sandwiches import _fill_sandwiches, _fill_traces
from simstudy.numerics.optimise.newton import advance
from simstudy.runner import compiling


def test_rehearsals_use_the_signatures_of_a_study(tmp_path, capsys):
    run(small(replications=1), tmp_path)
    kernels = advance, score_fits, _fill_sandwiches, _fill_traces
    names, before = [own.__name__ for own in kernels], [list(own.signatures) for own in kernels]
    assert names == list(engines.get("sem").CAPABILITIES.rehearsals)
    compiling.rehearse(" ".join(names), *engines.ENGINES)
    assert all(before) and [own.signatures for own in kernels] == before
    assert capsys.readouterr().out.split() == names


def test_a_study_does_not_wait_for_a_rehearsal_that_failed():
    helper = compiling._Helper(["unknown", "advance"], ["sem"])
    helper.wait_for("advance")
    helper.process.communicate()
    assert helper.process.returncode == 1 and not helper.done

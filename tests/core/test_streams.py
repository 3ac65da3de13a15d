import numpy as np

from simstudy.core import Streams

NAMES = ["first", "second", "third"]


def test_states_are_those_that_the_generators_begin_with():
    wanted = [own.bit_generator.state["state"]["state"] for own in Streams.seeded(NAMES)]
    np.testing.assert_array_equal(Streams.seeded(NAMES).states, wanted)


def test_generators_go_on_from_advanced_states():
    plain, advanced = Streams.seeded(NAMES), Streams.seeded(NAMES)
    for stream, words in zip(plain, advanced.states, strict=True):
        stream.random(7)
        words[:] = stream.bit_generator.state["state"]["state"]
    assert [own.random() for own in advanced] == [own.random() for own in plain]
    assert advanced.states is None

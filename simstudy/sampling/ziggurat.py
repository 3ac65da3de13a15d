"""Standard normal numbers from a study's stream: numpy's own, to the bit, in a quarter of its time.

They are most of the cost of a quick fit. numpy calls its generator through a pointer for each, and
mispredicts every other sign. Here SFC64 and the ziggurat (Marsaglia and Tsang 2000) are one loop.
"""

import math

import numpy as np

from simstudy.core import Floats, Ints, Streams
from simstudy.numerics.compiled import helper_in_place, helper_inlined, kernel

FEW = 500  # numbers, below which numpy is as fast
LAYERS = 256
Word = np.uint64
State = tuple[Word, Word, Word, Word]


def _width(layer: int) -> float:
    """Read a layer's width over 2^52 off numpy: it is the normal number of the word (1, layer)."""
    source = np.random.SFC64(0)
    state = source.state
    state["state"]["state"][:] = 1 << 9 | layer, 0, 0, 0  # the next word is their sum
    source.state = state
    return np.random.Generator(source).standard_normal()


_widths = np.array([_width(layer) for layer in range(LAYERS)])
_edges = _widths * 2.0**52  # layer 0 holds the tail, and the others widen downwards from the peak
WIDTHS = np.r_[_widths, -_widths]  # by layer, and then by sign
TAIL = float(_edges[-1])
PER_TAIL = 1 / TAIL
INNER = (np.r_[TAIL, 0, _edges[1:-1]] / _widths).astype(np.int64)  # the sizes that need no test
HEIGHTS = np.r_[1, np.exp(-0.5 * _edges[1:] ** 2)]
DEPTHS = -np.log(HEIGHTS)


def add_normal(
    streams: Streams, counts: Ints, out: Floats, sd: float = 1.0, centre: float | None = None
) -> None:
    """Add `sd` times each stream's next `counts` normal numbers to `out`, or to a `centre`.

    The numbers are those of `standard_normal`, and each stream is left as that would leave it.
    """
    around = math.nan if centre is None else float(centre)
    if streams.states is not None:
        _add_all(streams.states, counts, out, float(sd), around)
        return
    sources = [stream.bit_generator for stream in streams]
    if len(out) < FEW * len(sources) or {*map(type, sources)} != {np.random.SFC64}:
        drawn = [s.standard_normal(n) for s, n in zip(streams, counts.tolist(), strict=True)]
        np.add(out if centre is None else centre, sd * np.concatenate(drawn), out=out)
        return
    states = [source.state for source in sources]
    words = np.array([state["state"]["state"] for state in states])
    _add_all(words, counts, out, float(sd), around)
    for source, state, own in zip(sources, states, words, strict=True):
        state["state"]["state"] = own
        source.state = state


def uniform(streams: Streams, counts: Ints) -> Floats:
    """Return each stream's next `counts` numbers, as its `random` gives them."""
    if streams.states is None:
        return np.concatenate([s.random(n) for s, n in zip(streams, counts, strict=True)])
    out = np.empty(counts.sum())
    _fill_uniform(streams.states, counts, out)
    return out


def standard_normal(stream: np.random.Generator | np.ndarray, shape: tuple[int, ...]) -> Floats:
    """Return what `stream.standard_normal` would, and leave the stream as it would.

    One row of `Streams.states` can stand for its generator.
    """
    if isinstance(stream, np.ndarray):
        out = np.empty(shape)
        _add_all(stream[None], np.array([out.size]), out.reshape(-1), 1.0, 0.0)
        return out
    source = stream.bit_generator
    if math.prod(shape) < FEW or type(source) is not np.random.SFC64:
        return stream.standard_normal(shape)
    state = source.state
    out = standard_normal(state["state"]["state"], shape)
    source.state = state
    return out


@helper_in_place
def _next(state: State) -> tuple[Word, State]:
    a, b, c, counter = state
    word, turned = a + b + counter, c << Word(24) | c >> Word(40)
    return word, (b ^ b >> Word(11), c + (c << Word(3)), turned + word, counter + Word(1))


@helper_in_place
def _uniform(state: State) -> tuple[float, State]:
    word, state = _next(state)
    return np.int64(word >> Word(11)) / 2.0**53, state


@helper_in_place
def _tail(size: np.int64, state: State) -> tuple[float, State]:
    """Return a point beyond the lowest layer."""
    while True:
        u, state = _uniform(state)
        beyond = -PER_TAIL * math.log1p(-u)
        u, state = _uniform(state)
        if -2 * math.log1p(-u) > beyond * beyond:
            return -(TAIL + beyond) if size >> 8 & 1 else TAIL + beyond, state


@helper_inlined
def _is_under_curve(height: float, x: float, layer: Word) -> bool:
    """Say whether `height` < exp(-x^2 / 2), which is HEIGHTS[layer] exp(rise).

    As 0 <= rise < 0.73, the cubic series errs by less than rise^4 / 8, and mostly settles it.
    """
    rise = DEPTHS[layer] - 0.5 * x * x
    series = HEIGHTS[layer] * (1 + rise + rise * rise * (0.5 + rise * (1 / 6)))
    if abs(height - series) > HEIGHTS[layer] * (0.125 * rise**4 + 1e-12):  # with rounding
        return bool(height < series)
    return bool(height < math.exp(-0.5 * x * x))


@helper_inlined
def _add(words: np.ndarray, out: Floats, sd: float, centre: float, adds: np.bool_) -> None:
    state, done = (words[0], words[1], words[2], words[3]), Word(0)
    while done < Word(len(out)):
        word, state = _next(state)
        layer, size = word & Word(0xFF), np.int64(word >> Word(9) & Word(2**52 - 1))
        x = size * WIDTHS[word & Word(0x1FF)]
        before = out[done] if adds else centre
        if size < INNER[layer]:
            out[done] = before + sd * x
            done += Word(1)
        elif layer:  # a branch on this even chance would hold up the next words
            u, state = _uniform(state)
            height = (HEIGHTS[layer - Word(1)] - HEIGHTS[layer]) * u + HEIGHTS[layer]
            accepted = Word(_is_under_curve(height, x, layer))
            out[done] = before + sd * x * (accepted if adds else Word(1))
            done += accepted
        else:
            x, state = _tail(size, state)
            out[done] = before + sd * x
            done += Word(1)
    words[0], words[1], words[2], words[3] = state


@kernel
def _add_all(words: np.ndarray, counts: Ints, out: Floats, sd: float, centre: float) -> None:
    """`words` (R, 4) are the streams' states. A `centre` of NaN stands for what `out` holds."""
    start = 0
    for r in range(len(counts)):
        own = out[start : start + counts[r]]
        if math.isnan(centre):
            _add(words[r], own, sd, centre, np.bool_(True))
        else:
            _add(words[r], own, sd, centre, np.bool_(False))
        start += counts[r]


@kernel
def _fill_uniform(words: np.ndarray, counts: Ints, out: Floats) -> None:
    done = Word(0)
    for r in range(len(counts)):
        state = words[r, 0], words[r, 1], words[r, 2], words[r, 3]
        for _ in range(counts[r]):
            out[done], state = _uniform(state)
            done += Word(1)
        words[r, 0], words[r, 1], words[r, 2], words[r, 3] = state

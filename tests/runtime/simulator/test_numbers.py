"""The vectorized float16 conversions against numpy's."""

import numpy as np
import pytest

from irc.npu.decode import Element
from irc.runtime.simulator.numbers import narrow, widen

EVERY = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = EVERY[np.isfinite(EVERY)]


@pytest.mark.parametrize("halves", [FINITE, EVERY], ids=["finite", "every"])
def test_widening(halves):
    got = widen(halves.view(np.uint8), Element.FLOAT16)
    np.testing.assert_array_equal(got, halves.astype(np.float32))  # The CPU quiets a NaN.
    np.testing.assert_array_equal(np.signbit(got), np.signbit(halves))


def test_narrowing_at_and_beside_every_tie():
    exact = np.sort(FINITE.astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    edges = np.float32([65519.996, -65519.996, 1e-45, -1e-30])
    values = np.concatenate([exact, ties, edges, *(np.nextafter(ties, to) for to in (-1e9, 1e9))])
    got = narrow(values, Element.FLOAT16, trap_overflow=True)
    assert got.tobytes() == values.astype(np.float16).tobytes()

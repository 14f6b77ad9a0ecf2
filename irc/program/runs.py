"""Compresses the constants of a program with several shapes, by storing each 64-byte row once.

A large feature map may make a layer sum its channels in two halves. Its weights are then packed in
a different order than for a small map, but they consist of the same rows. So the rows
`a b c d a c b d` are stored as `a b c d` and the (start, length) runs (0, 4), (0, 1), (2, 1), (1,
1), (3, 1).
"""

import numpy as np

from irc.program.container import damaged
from irc.tensor import Array

ROW = 64
# The constants may expand by at most this factor for each shape, so that a small file cannot ask
# for much memory.
_MOST_GROWTH = 4


def as_runs(constants: Array, shapes: int) -> tuple[Array, Array]:
    """Return the distinct rows of `constants`, and the runs of those rows that rebuild it."""
    rows = constants.reshape(-1, ROW)
    own = np.arange(len(rows))
    factors = np.random.RandomState(0).randint(1 << 62, size=ROW // 4, dtype=np.uint64) | 1
    hashes = np.einsum("ij,j->i", rows.view(np.uint32), factors)
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    sources = firsts[inverse]
    # Compare the rows themselves, because two different rows may have the same hash.
    sources = np.where((rows[sources] == rows).all(1), sources, own)
    if len(rows) > _MOST_GROWTH * shapes * np.count_nonzero(sources == own):
        sources = own
    places = (np.cumsum(sources == own) - 1)[sources]
    starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
    runs = np.stack([places[starts], np.diff(starts, append=len(rows))], 1)
    return rows[sources == own].ravel(), runs.astype(np.uint32)


def from_runs(stored: Array, runs: Array, shapes: int) -> Array:
    """The inverse of `as_runs`."""
    rows, rest = divmod(len(stored), ROW)
    if rest or runs.dtype != np.uint32 or runs.shape[1:] != (2,):
        raise damaged("its runs of constants are not pairs of whole rows")
    starts, lengths = runs.T.astype(np.int64)
    if (starts + lengths > rows).any() or lengths.sum() > _MOST_GROWTH * shapes * rows:
        raise damaged("its runs take more constants than it has")
    places = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
    return np.ravel(stored.reshape(rows, ROW)[places])

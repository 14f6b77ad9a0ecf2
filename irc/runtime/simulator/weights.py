"""Unpacks weights into arrays, and caches them for as long as their bytes are unchanged."""

import threading
from dataclasses import dataclass

import numpy as np

from irc.npu.decode.conv import Filter
from irc.runtime.simulator.core import product_type
from irc.runtime.simulator.numbers import widen
from irc.tensor import Array

CACHE_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Weights:
    shape: Filter
    packed: Array  # the packed bytes, which are never modified
    values: Array  # the unpacked weights, as (row, column, channel, kernel)

    @staticmethod
    def unpack(shape: Filter, packed: Array) -> "Weights":
        """Unpack weights that are stored in the chip's order.

        From the outermost, that order is kernel group, channel group, row, column, kernel, channel.
        """
        flat = widen(packed, shape.element)
        taps = shape.height * shape.width
        depth = taps * shape.channels
        values = np.empty((taps, shape.channels, shape.kernels), product_type(shape))
        for kernels, group in _groups(shape.kernels, shape.output_group):
            part = flat[kernels.start * depth : kernels.stop * depth].reshape(-1, group * depth)
            for channels, lanes in _groups(shape.channels, shape.channel_group):
                stored = part[:, channels.start * taps * group : channels.stop * taps * group]
                stored = stored.reshape(len(part), -1, taps, group, lanes)
                target = values[:, channels, kernels].reshape(taps, -1, lanes, len(part), group)
                target[...] = stored.transpose(2, 1, 4, 0, 3)
        return Weights(shape, packed, values.reshape(shape.height, shape.width, shape.channels, -1))

    @property
    def size(self) -> int:
        """The bytes that caching these weights costs. A view of constant device memory is free."""
        return self.values.nbytes + (self.packed.nbytes if self.packed.flags.owndata else 0)


def _groups(count: int, group: int) -> list[tuple[slice, int]]:
    """Split `count` into the full groups and a last short group, each as (slice, group size)."""
    whole = count - count % group
    parts = [(slice(0, whole), group), (slice(whole, count), count - whole)]
    return [(part, size) for part, size in parts if part.stop > part.start]


class WeightCache:
    def __init__(self) -> None:
        self._entries: dict[tuple[int | None, Filter], Weights] = {}
        self._size = 0
        self._lock = threading.Lock()  # feeds in several threads share one cache

    def clear(self) -> None:
        self._entries, self._size = {}, 0

    def fetch(self, address: int, shape: Filter, packed: Array) -> Weights:
        """Return the unpacked weights of `packed`, from the cache if its bytes have not changed."""
        with self._lock:
            return self._fetch(address, shape, packed)

    def _fetch(self, address: int, shape: Filter, packed: Array) -> Weights:
        constant = not packed.flags.writeable
        # Weights that change may move through a ring, so only the last of each shape is kept.
        key = (address if constant else None, shape)
        known = self._entries.get(key)
        if known and (constant or _same_bytes(known.packed, packed)):
            return known
        if known:
            self._size -= self._entries.pop(key).size
        weights = Weights.unpack(shape, packed if constant else packed.copy())
        # Evict the newest entry. A program cycles through its weights, so the newest is needed
        # again last.
        while self._entries and self._size + weights.size > CACHE_BYTES:
            self._size -= self._entries.popitem()[1].size
        self._entries[key] = weights
        self._size += weights.size
        return weights


def _same_bytes(first: Array, second: Array) -> bool:
    return bool((first.view(np.uint64) == second.view(np.uint64)).all())

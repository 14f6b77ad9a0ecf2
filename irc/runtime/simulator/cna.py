"""Simulates the CNA, which fetches features and weights into the CBUF and pads the features."""

import numpy as np

from irc.npu.decode import Conv, Cube, Element
from irc.npu.decode.conv import Pixels
from irc.runtime.simulator.cubes import gather, resized
from irc.runtime.simulator.memory import Views
from irc.runtime.simulator.numbers import convert, from_bits, saturate, widen
from irc.runtime.simulator.weights import WeightCache, Weights
from irc.runtime.simulator.windows import padded
from irc.tensor import Array


class Cna:
    """The contents of the CBUF during one job.

    A task that sets a reuse bit gets the bytes that are already there, whatever its address says.
    """

    def __init__(self, cache: WeightCache) -> None:
        self._cache = cache
        self._features: Array = np.zeros(0, np.uint8)
        self._weights: Weights | None = None

    def features(self, conv: Conv, views: Views) -> Array:
        """Fetch or reuse a task's input, and return it padded, as (rows, columns, channels)."""
        source = conv.features
        if conv.reuses_data:
            size = sum(walk.size for walk in conv.feature_walks)
            self._features = resized(self._features.reshape(-1), size)
        elif isinstance(source, Cube):
            self._features = gather(source, views)
        else:
            self._features = views[source.walk].copy()
        data = self._features.reshape(conv.y.size, conv.x.size, -1)
        if isinstance(source, Pixels) and source.converters:
            values = _converted(data, source)
        else:
            values = widen(data, conv.element)
        return padded(values, conv.y, conv.x, _pad_value(conv))

    def weights(self, conv: Conv, views: Views, address: int) -> Weights:
        if not conv.reuses_weights:
            self._weights = self._cache.fetch(address, conv.filter, views[conv.weights][0, 0])
        elif self._weights is None or self._weights.shape != conv.filter:
            left = self._weights.packed if self._weights else np.zeros(0, np.uint8)
            self._weights = Weights.unpack(conv.filter, resized(left, conv.filter.size))
        return self._weights


def _converted(data: Array, pixels: Pixels) -> Array:
    values = (data.view(np.int8) if pixels.signed else data).astype(np.float64)
    channels = [convert(values[..., i], each) for i, each in enumerate(pixels.converters)]
    return saturate(np.stack(channels, axis=-1), 8).astype(np.float32)


def _pad_value(conv: Conv) -> Array:
    low = from_bits(conv.pad_value, conv.element)
    if not (conv.filter.depthwise and conv.element is Element.INT8):
        return low
    # In each group of 64 channels, the odd ones among the first 32 pad with the register's second
    # byte.
    lane = np.arange(conv.filter.channels) % conv.filter.channel_group
    return np.where(
        (lane < 32) & (lane % 2 == 1), from_bits(conv.pad_value >> 8, conv.element), low
    )

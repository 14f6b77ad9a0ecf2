"""test_geir_conv3d, the Conv3D sample of Huawei's Graph Engine, with its values checked."""

import math

import numpy as np

import irc


def build() -> irc.Graph:
    b = irc.Builder("test_geir_conv3d")
    x = b.input("placeholder0", "float32", [1, 4, 8, 8, 16], "NDHWC")
    filter = b.input("placeholder1", "float32", [3, 3, 3, 16, 32], "DHWCN")
    conv = irc.ops.Conv3D(strides=[1, 2, 2, 2, 1], pads=[1, 1, 1, 1, 1, 1], data_format="NDHWC")
    return b.build(b.add(conv, x, filter, name="conv3d_1"))


def sample_data(shape: tuple[int, ...]) -> np.ndarray:
    """The sample fills each input from the same linear congruential sequence."""
    state, values = 12345, []
    for _ in range(math.prod(shape)):
        state = (1103515245 * state + 12345) % 2**32
        values.append((state >> 16) % 32768 / 32768 - 0.5)
    return np.array(values, np.float32).reshape(shape)


if __name__ == "__main__":
    graph = build()
    inputs = {name: sample_data(type.shape) for name, type in graph.inputs.items()}
    y = irc.testing.assert_matches_reference(graph, inputs)["conv3d_1"]
    print(f"conv3d_1 has {y.size} {y.dtype} elements, which match the reference")

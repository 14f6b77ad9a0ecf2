"""A graph's constants, and checking a graph that was put together on trust."""

import tracemalloc

import numpy as np

from irc import ops
from irc.ir.graph import Graph


def test_a_chain_of_constants_holds_few_at_once():
    graph, ones = Graph("g"), np.ones(1 << 18, np.float32)
    graph.add("c0", ops.Const.of(ones))
    for step in range(40):
        graph.add(f"c{step + 1}", ops.Add(), [f"c{step}", "c0"])
    tracemalloc.start()
    try:
        result = graph.constant("c40")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.array == 41).all()
    assert peak < 8 * ones.nbytes

"""A graph's constants, and checking a graph that was put together on trust."""

import tracemalloc

import numpy as np

import irc
from irc import ops
from irc.ir.graph import Graph
from irc.ir.verify import verify
from irc.tensor import Format
from tests.refusals import rules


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


def test_verify_refuses_a_format_that_the_parser_would():
    graph = Graph("g")
    graph.add("c", ops.Const.of(np.ones((2, 3), np.float32), Format.NCHW))
    graph.set_outputs(["c"])
    assert rules(verify, graph) == rules(irc.parse, str(graph)) == ["format-rank"]

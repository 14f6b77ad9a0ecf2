import tracemalloc
from dataclasses import replace

import numpy as np

import irc
from irc.ir.evaluate import trace
from irc.ir.shapes import bind_shapes, require_static
from irc.ir.verify import verify
from tests.refusals import refusal, rules

DYNAMIC = irc.parse("""graph g(x: float16[1, 1, -1, 1, 1] NCDHW) {
  w = Const(value=1) : float16[1, 1, 3, 1, 1] NCDHW
  y = Conv3D(x, w, strides=[1, 1, 2, 1, 1], padding="SAME", data_format="NCDHW")
  z = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
  return y, z
}""")


def frames(*values):
    return {"x": np.reshape(values, (1, 1, -1, 1, 1))}


def test_unknown_dims_follow_the_inputs():
    assert irc.evaluate(DYNAMIC, frames(1, 2, 3, 4))["y"].ravel().tolist() == [6, 7]
    assert irc.evaluate(DYNAMIC, frames(1, 2, 3, 4, 5))["y"].ravel().tolist() == [3, 9, 9]


def test_all_rules_run_again_once_shapes_are_known():
    [diagnostic] = refusal(irc.evaluate, DYNAMIC, frames(1, 2))
    assert (diagnostic.rule, diagnostic.line) == ("input-covers-kernel", 4)


def test_sums_are_wide_and_overflow_to_infinity():
    got = irc.evaluate(DYNAMIC, frames(60000, 60000, -60000, 60000, 60000, 60000))
    assert got["z"].ravel().tolist() == [60000, 60000, 60000, np.inf]


def test_binding_shapes():
    bound = bind_shapes(DYNAMIC, {"x": [-1, -1, 7, 1, 1]})
    assert bound.outputs["y"].shape == (1, 1, 4, 1, 1)
    require_static(bound)
    assert rules(bind_shapes, DYNAMIC, {"X": [1], "x": [2, 1, 7, 1, 1]}) == [
        "input-name",
        "shape-conflict",
    ]
    assert rules(bind_shapes, DYNAMIC, {"x": "1,1,7,1,1"}) == ["shape-value"]
    assert rules(bind_shapes, DYNAMIC, {"x": [1, 1, -7, 1, 1]}) == ["dim-value"] * 2


def test_an_unbound_input_names_its_flag():
    [diagnostic] = refusal(require_static, DYNAMIC)
    assert "--shape x=1,1,D,1,1" in diagnostic.message


def test_outputs_are_the_callers_own():
    graph = irc.parse("graph g(x: int8[2]) { c = Const(value=1) : int8[2] return x, c }")
    x = np.int8([1, 2])
    for array in irc.evaluate(graph, {"x": x}).values():
        array[0] = 9
    assert (x.tolist(), irc.evaluate(graph, {"x": x})["c"].tolist()) == ([1, 2], [1, 1])


def test_memory_follows_the_live_values():
    count, size = 40, 1 << 18
    constants = "".join(f"c{n} = Const(seed={n}) : float32[{size}]\n" for n in range(count))
    sums = "".join(f"v{n + 1} = Add(v{n}, c{n})\n" for n in range(count))
    tracemalloc.start()
    graph = irc.parse(f"graph g(v0: float32[{size}]) {{ {constants} {sums} return v{count} }}")
    irc.evaluate(graph, {"v0": np.zeros(size, np.float32)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 4 * size


def test_a_tensor_too_large_checks_but_does_not_evaluate():
    text = """graph g(x: int8[1, 1, 1, 1, 1] NDHWC) {
      y = Conv3D(x, x, strides=[1, 1, 1, 1, 1], pads=[100000]) return y }"""
    [diagnostic] = refusal(irc.evaluate, irc.parse(text), frames(1))
    assert (diagnostic.rule, diagnostic.line) == ("tensor-too-large", 2)


def test_trace_gives_every_node():
    types = {node.name: tensor.type.shape[2] for node, tensor in trace(DYNAMIC, frames(1, 2, 3))}
    assert types == {"x": 3, "w": 3, "y": 2, "z": 1}


def test_verify_catches_what_was_appended_on_trust():
    verify(DYNAMIC)
    graph = DYNAMIC.pruned(["w"])
    y = DYNAMIC["y"]
    graph.append(replace(y, type=DYNAMIC["w"].type))
    graph.append(replace(y, name="a", op=replace(y.op, groups=0)))
    graph.append(replace(y, name="b", inputs=("x", "later")))
    assert rules(verify, graph) == ["type-mismatch", "groups-positive", "undefined-name"]

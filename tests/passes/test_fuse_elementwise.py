"""Chains of element-wise operators that are longer than one fused node may be."""

import numpy as np

import irc


def test_a_long_chain_is_fused_in_pieces():
    steps = (f"v{i + 1} = {'Add(v%d, k)' if i % 2 else 'Neg(v%d)'}" % i for i in range(100))
    graph = irc.parse(
        "graph g(v0: float16[1, 32, 16, 16] NCHW) {\n  k = Const(value=0.5) : float16[]\n"
        + "\n".join(steps)
        + "\n  return v100\n}"
    )
    x = np.random.default_rng(0).integers(-8, 8, (1, 32, 16, 16)).astype(np.float16)
    program = irc.compile(graph)
    assert len(program.tasks) == 4
    with irc.Session(program) as session:
        np.testing.assert_array_equal(session.run({"v0": x})["v100"], x)

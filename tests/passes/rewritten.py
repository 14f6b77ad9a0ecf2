"""Running passes on a graph's text, and checking that they keep its values."""

import numpy as np

import irc
from irc.compiler import pass_context
from irc.data.arrays import random_inputs
from irc.ir.record import Accuracy
from irc.ir.verify import verify
from irc.options import Options


def rewritten(source, *passes, tolerance=1e-5):
    before = after = irc.parse(source) if isinstance(source, str) else source
    for step in passes:
        after = step.run(after, pass_context(Options()))
        verify(after)
    assert (after.inputs, after.outputs) == (before.inputs, before.outputs)
    inputs = random_inputs(before.inputs)
    expected, got = irc.evaluate(before, inputs), irc.evaluate(after, inputs)
    exact = all(step.accuracy is Accuracy.EXACT for step in passes)
    for name in expected:
        error = 1e-6 if exact else tolerance  # even an exact pass may reorder a sum
        np.testing.assert_allclose(got[name], expected[name], error, error, err_msg=str(before))
    return after


def work(graph):
    """The names of the operators that are left to run."""
    return [n.op.name for n in graph if n.inputs and not graph.is_constant(n.name)]

"""Faults put into the compiler, for the tools that are to find them."""

from irc.ops import Neg
from irc.passes.manager import passes_of
from irc.passes.pipeline import PIPELINE
from irc.passes.rewrite import rewriting, rule

CHAIN = """graph chain(x: float16[1, 8, 3, 5] NCHW) {
  a = Add(x, x)
  side = Tanh(x)
  b = Mul(a, side)
  c = Sigmoid(b)
  d = Add(c, a)
  y = Sub(d, side)
  return y
}"""


def negating(name):
    """The `run` of a pass that gives the node `name` the wrong sign."""

    @rule()
    def negate(rw, node):
        return rw.add(Neg(), rw.add(node.op, *rw.inputs(node))) if node.name == name else None

    return rewriting(negate)


def break_pass(monkeypatch, name, run):
    """Every holder of the pipeline sees `run` in place of that pass."""
    step = next(step for step in passes_of(PIPELINE) if step.name == name)
    monkeypatch.setitem(vars(step), "run", run)

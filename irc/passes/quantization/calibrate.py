"""Calibration: runs the samples, and collects statistics of the values that may become int8."""

import math
from functools import cache

from irc.diagnostics import error
from irc.ir.graph import Graph
from irc.ir.steps import Stepper
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.options import Options
from irc.passes.analysis.flow import downstream
from irc.passes.precision.samples import Samples
from irc.passes.quantization.forms import Form, Linear, form_of
from irc.passes.quantization.partition import Partition
from irc.passes.quantization.statistics import Statistics
from irc.passes.quantization.weights import RoundedLayer, rounded_layer
from irc.passes.rewrite import PassContext
from irc.tensor import DType


class Calibrated:
    """A graph with all that is needed to choose its int8 nodes, and to round them."""

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self.graph, forms = graph, integer_forms(graph)
        self.statistics = _statistics(graph, forms, context.options)
        self.forms = {
            name: form
            for name, form in forms.items()
            if all(math.isfinite(self.statistics[x].span) for x in (name, *form.activations))
        }
        self.partition = Partition(graph, self.forms, context.target)
        self.fastest = self.partition.fastest({})
        self.layer = cache(self._layer)

    def _layer(self, name: str) -> RoundedLayer | None:
        """Return the node's int8 weights, if it has a filter of its own."""
        if not isinstance(form := self.forms[name], Linear) or form.factors:
            return None
        means = self.statistics[form.activations[0]].channel_means
        return rounded_layer(self.graph, self.graph[name], form, means)


def integer_forms(graph: Graph) -> dict[str, Form]:
    """The forms of the nodes that calibration may quantize.

    Arithmetic on a state is left out, as the errors of int8 would add up from step to step.
    """
    states = (node.name for node in graph if isinstance(node.op, npu.Recall))
    on_state = downstream(graph, states, lambda node: not isinstance(node.op, npu.Conv))
    return {
        node.name: form
        for node in graph
        if node.type.dtype in (DType.FLOAT16, DType.FLOAT32) and not node.facts.float32
        if not (node.name in on_state and isinstance(node.op, Elementwise))
        if (form := form_of(graph, node))
    }


def _statistics(graph: Graph, forms: dict[str, Form], options: Options) -> dict[str, Statistics]:
    """The statistics of each value that a node in `forms` reads or writes."""
    if options.calibration is None:
        message = "the precision int8 needs calibration data: some typical inputs of the graph"
        raise error("calibration-missing", f"{message} (--calibration PATH, or calibration=)")
    watched = {*forms, *(name for form in forms.values() for name in form.activations)}
    statistics = {name: Statistics(options.ranges) for name in watched}
    stepper = Stepper(graph)
    samples = Samples(options.calibration, stepper.inputs, stepper.stepping.states, options)
    masked: set[str] = set()  # Infinities in these come from a constant, not from the samples.
    for done, sample in enumerate(samples, 1):
        for node, tensor in stepper.trace(sample.inputs):
            is_finite = node.name not in watched or statistics[node.name].add(tensor.values)
            is_mask = graph.is_constant(node.name) and not is_finite
            is_mask |= isinstance(node.op, npu.Ring) and math.isinf(node.op.value)
            if is_mask or not masked.isdisjoint(node.operands):
                masked.add(node.name)
            elif not is_finite:
                message = f"with {sample.source}, {node.origin} holds a NaN or an infinity"
                raise error("calibration-value", message, node.location)
        options.progress(done, samples.total)
    return statistics

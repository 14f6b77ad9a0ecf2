"""Calibration: runs the samples, and collects statistics of the values that may become int8."""

import math
from collections.abc import Mapping

import numpy as np

from irc.diagnostics import error
from irc.ir.graph import Graph
from irc.ir.steps import Stepper
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.options import Options
from irc.passes.precision.samples import Samples
from irc.passes.quantization.forms import Form, form_of
from irc.passes.quantization.statistics import Statistics
from irc.tensor import DType


def integer_forms(graph: Graph) -> dict[str, Form]:
    """The forms of the nodes that calibration may quantize.

    Arithmetic on a state is left out, as the errors of int8 would add up from step to step.
    """
    on_state = {node.name for node in graph if isinstance(node.op, npu.Recall)}
    forms = {}
    for node in graph:
        if not (isinstance(node.op, npu.Conv) or on_state.isdisjoint(node.operands)):
            on_state.add(node.name)
        stays_float = node.name in on_state and isinstance(node.op, Elementwise)
        fits = node.type.dtype in (DType.FLOAT16, DType.FLOAT32) and not node.facts.float32
        if fits and not stays_float and (form := form_of(graph, node)):
            forms[node.name] = form
    return forms


def calibrate(graph: Graph, forms: Mapping[str, Form], options: Options) -> dict[str, Statistics]:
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
            pads_with_infinity = isinstance(node.op, npu.Ring) and math.isinf(node.op.value)
            if pads_with_infinity or not masked.isdisjoint(node.operands):
                masked.add(node.name)
            if seen := statistics.get(node.name):
                with np.errstate(all="ignore"):
                    seen.add(tensor.values)
                if math.isfinite(seen.span) or node.name in masked:
                    continue
                if graph.is_constant(node.name):
                    masked.add(node.name)
                else:
                    message = f"with {sample.source}, {node.origin} holds a NaN or an infinity"
                    raise error("calibration-value", message, node.location)
        options.progress(done, samples.total)
    return statistics

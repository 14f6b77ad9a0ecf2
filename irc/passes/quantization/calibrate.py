"""quantize: ranges from calibration data, written into the graph as Quantize and Dequantize.

A value `y` that is computed in int8 becomes `y_real`, `y_int8` and, dequantized, `y` again.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from networkx.utils import UnionFind

from irc import ops
from irc.diagnostics import error, listing, warn
from irc.ir.copier import Copier
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ir.steps import Stepper
from irc.ir.target import Target
from irc.ops import npu
from irc.ops.elementwise import Elementwise
from irc.options import Options, Precision
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.magnitudes import out_of_range
from irc.passes.precision.measured import Observations
from irc.passes.precision.sizes import Sizes
from irc.passes.quantization import weights
from irc.passes.quantization.disparity import OutputChannels, unfit_values
from irc.passes.quantization.encoding import Encoding, has_quantized_values
from irc.passes.quantization.forms import Form, Linear, Selection, form_of, keeps_sums
from irc.passes.quantization.fuse import fuse_integer_epilogues
from irc.passes.quantization.partition import integer_nodes
from irc.passes.quantization.samples import Samples
from irc.passes.quantization.statistics import Statistics
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import DType, Format, Tensor

NAME = "quantize"


def _run(graph: Graph, context: PassContext) -> Graph:
    is_quantized = has_quantized_values(graph)
    if is_quantized and context.options.calibration is not None:
        warn("the calibration data is not used, since the graph is quantized")
    if is_quantized or context.options.precision is not Precision.INT8:
        return graph
    floats = [node for node in graph if context.options.computes_in_float16(node.type.dtype)]
    carried = _arithmetic_on_state(graph)
    narrow = [node for node in floats if not (node.facts.float32 or node.name in carried)]
    forms = {node.name: form for node in narrow if (form := form_of(graph, node))}
    if all(isinstance(form, Selection) for form in forms.values()):
        return graph
    if context.options.calibration is None:
        message = "the precision int8 needs calibration data: some typical inputs of the graph"
        raise error("calibration-missing", f"{message} (--calibration PATH, or calibration=)")
    seen, channels = Observations(), OutputChannels(graph)
    statistics = _calibrated(graph, forms, context.options, (seen.add, channels.add))
    spans = {name: kept.span for name, kept in statistics.items()}
    unfit = unfit_values(graph, forms, spans, channels)
    usable = {n: form for n, form in forms.items() if unfit.isdisjoint((n, *form.activations))}
    chosen = integer_nodes(graph, usable, context)
    _warn_of_floats(graph, usable.keys() - chosen)
    forms = {name: form for name, form in forms.items() if name in chosen}
    encodings = _encodings(graph, forms, statistics, context.target)
    marked = _marked(graph, forms, encodings, statistics) if forms else graph
    unheld = out_of_range(Sizes(Ranges(graph), seen.sizes()))
    wide = {name: Facts(float32=Float32(why)) for name, why in unheld if name not in forms}
    return marked.with_facts({name: facts for name, facts in wide.items() if name in marked})


def _arithmetic_on_state(graph: Graph) -> set[str]:
    """It stays in float16, as the errors of int8 would add up from step to step."""
    reached = {node.name for node in graph if isinstance(node.op, npu.Recall)}
    for node in graph if reached else ():
        if not (isinstance(node.op, npu.Conv) or reached.isdisjoint(node.operands)):
            reached.add(node.name)
    return {name for name in reached if isinstance(graph[name].op, Elementwise)}


def _calibrated(
    graph: Graph,
    forms: Mapping[str, Form],
    options: Options,
    observers: Sequence[Callable[[Graph, AnyNode, Tensor], None]],
) -> dict[str, Statistics]:
    assert options.calibration is not None
    watched = {*forms, *(name for form in forms.values() for name in form.activations)}
    statistics = {name: Statistics(options.ranges) for name in watched}
    stepper = Stepper(graph)
    samples = Samples(options.calibration, stepper.inputs, stepper.stepping.states)
    masked: set[str] = set()  # by a constant's infinities, which are no fault of the data
    for done, sample in enumerate(samples, 1):
        for node, tensor in stepper.trace(sample.inputs):
            for observe in observers:
                observe(graph, node, tensor)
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


def _warn_of_floats(graph: Graph, left: Collection[str]) -> None:
    convolutions = [node for node in graph if isinstance(node.op, npu.Conv)]
    names = [n.origin for n in convolutions if n.name in left and not n.facts.kept_in]
    if names:
        warn(
            f"float16 is estimated faster for {len(names)} of {len(convolutions)} layers with "
            f"weights, conversions counted, so they stay in it: {listing(names, 'and', most=5)}"
        )


def _encodings(
    graph: Graph, forms: Mapping[str, Form], statistics: Mapping[str, Statistics], target: Target
) -> dict[str, Encoding]:
    """One for each value that is rounded. A move shares that of its operands, and so is exact.

    But a Concat requantizes an operand of under half its range, if that has other readers.
    """
    shared: UnionFind[str] = UnionFind()
    rounded: set[str] = set()
    inherited, symmetric = set(), set()
    for name, form in forms.items():
        rounded.update(form.activations, [] if keeps_sums(graph, graph[name], target) else [name])
        if isinstance(form, Selection):
            half = statistics[name].span / 2
            alike = [
                x for x in form.activations if graph.use_count(x) < 2 or statistics[x].span >= half
            ]
            shared.union(name, *alike)
            if len(alike) == len(form.activations):
                inherited.add(name)
        elif isinstance(form, Linear) and form.op.upsampling:
            symmetric.add(form.activations[0])  # the chip's deconvolution is known to insert only 0
    groups = defaultdict(list)
    for name in rounded - inherited:
        groups[shared[name]].append(name)
    symmetric = {shared[name] for name in symmetric}
    encodings = {}
    for group, names in groups.items():
        lows, highs = zip(*(statistics[name].range() for name in names), strict=True)
        encoding = Encoding.covering(min(lows), max(highs), group in symmetric)
        encodings.update(dict.fromkeys(names, encoding))
    return encodings


def _marked(
    source: Graph,
    forms: Mapping[str, Form],
    encodings: Mapping[str, Encoding],
    statistics: Mapping[str, Statistics],
) -> Graph:
    """A copy of the graph that rounds what the integer nodes read and write."""
    copier = Copier(source)
    rounded: dict[str | None, str] = {}  # copies of float values, for integer nodes

    def round_to(name: str, real: str, node: AnyNode) -> str:
        encoding = encodings[node.name]
        integers = copier.add_named(f"{node.name}_int8", encoding.quantize(), real)
        return copier.define(name, encoding.dequantize(node.type.dtype), integers.name).name

    for node in copier:
        if (form := forms.get(node.name)) is None:
            copier.keep(node)
            if node.name in encodings:
                name = copier.names.take(f"{node.name}_rounded")
                rounded[node.name] = round_to(name, node.name, node)
            continue
        inputs = [rounded.get(n, n) if n in form.activations else n for n in node.inputs]
        if isinstance(form, Linear) and not form.factors:
            inputs[1:3] = _rounded_weights(copier, node, form, statistics[form.activations[0]])
        if node.name in encodings:
            round_to(node.name, copier.add_named(f"{node.name}_real", node.op, *inputs).name, node)
        else:
            copier.define(node.name, node.op, *inputs)
    return copier.finish()


def _rounded_weights(copier: Copier, node: AnyNode, form: Linear, x: Statistics) -> list[str]:
    """The filter, and a bias that makes up for the mean of its rounding errors."""
    filter, bias = (
        copier.source.constant(name).values if name else np.zeros(())
        for name in map(node.input_name, (1, 2))
    )
    if not (np.isfinite(filter).all() and np.isfinite(bias).all()):
        message = f"the weights of {node.origin} hold a NaN or an infinity"
        raise error("calibration-value", message, node.location)
    rounded = weights.symmetric(filter)
    bias = DType.FLOAT32.narrow(bias - weights.mean_error(form, filter, rounded, x.channel_means))
    stored = ops.Const.of(rounded.values, Format.channels_first(filter.ndim))
    integers = copier.add_named(f"{node.name}_weights_int8", stored)
    op = ops.Dequantize(scale=tuple(rounded.scales.tolist()), axis=0, dtype=form.x.dtype)
    return [
        copier.add_named(f"{node.name}_weights", op, integers.name).name,
        copier.add_named(f"{node.name}_bias", ops.Const.of(bias)).name,
    ]


quantize = Pass(
    NAME,
    "Under the precision int8, round weights and values to ranges found by calibration.",
    _run,
    Accuracy.LOSSY,
    requires=(fuse_integer_epilogues,),
)

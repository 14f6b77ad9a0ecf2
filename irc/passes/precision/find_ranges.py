"""find-ranges: each value's range, and from it the nodes that must stay in float32.

It runs before anything is lowered, while a softmax or a norm is still one node. It changes no
node but to clamp masks: later passes treat those that it marks as float32 work.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from irc import ops
from irc.diagnostics import warn
from irc.ir.facts import Facts, Float32
from irc.ir.graph import AnyNode, Graph
from irc.ir.record import Accuracy
from irc.ir.steps import Stepper
from irc.ops.interval import Interval
from irc.ops.traits import Product
from irc.options import Options, Precision
from irc.passes.analysis.ranges import Ranges
from irc.passes.precision.magnitudes import large_integers, out_of_range
from irc.passes.precision.masks import Masks
from irc.passes.precision.measured import Observations
from irc.passes.precision.needs import Kind, Needs
from irc.passes.precision.producers import computes_in_float32
from irc.passes.precision.refine import refined
from irc.passes.precision.sizes import Sizes
from irc.passes.quantization.encoding import has_quantized_values
from irc.passes.quantization.samples import Samples
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import Array, DType

_Inputs = Mapping[str, Array]


def _run(graph: Graph, context: PassContext) -> Graph:
    seen, samples = _observed(graph, context.options)
    ranges = Ranges(graph)
    masks = Masks(ranges, Sizes(ranges, seen.sizes()))
    if (clamped := masks.clamped(context)) is not graph:
        seen.forget(masks.changed())
        graph, ranges = clamped, Ranges(clamped)
    wide = _wide_nodes(ranges, Sizes(ranges, seen.sizes()), samples, context.options)
    return graph.with_facts(dict(_range_facts(ranges, seen))).with_facts(
        {name: Facts(float32=why) for name, why in wide.items()}
    )


def _wide_nodes(
    ranges: Ranges, sizes: Sizes, samples: Sequence[_Inputs], options: Options
) -> dict[str, Float32]:
    graph, needs = ranges.graph, Needs(ranges, sizes)
    wide = {node.name: node.facts.float32 for node in graph if node.facts.float32}
    narrows_all = options.computes_in_float16(DType.FLOAT32)
    for name, why, is_exact in _reasons(ranges, sizes, needs):
        node = graph[name]
        exact = is_exact and isinstance(node.op, Product)
        matters = narrows_all or exact or node.facts.kept_in is DType.FLOAT32
        if matters and computes_in_float32(graph, node) and not _is_quantized(graph, node):
            known = wide.get(name, Float32(why))
            wide[name] = known._replace(exact=known.exact or exact)
    if samples:
        return refined(graph, wide, samples, options.precision)
    _warn_of(graph, needs.unmet)
    return wide


def _reasons(ranges: Ranges, sizes: Sizes, needs: Needs) -> Iterator[tuple[str, str, bool]]:
    """Each wide node, why, and whether it needs float32's digits as well as its range."""
    for node in ranges.graph:
        if node.facts.kept_in is DType.FLOAT32:
            yield node.name, "it was asked for by name", False
    yield from ((name, why, False) for name, why in out_of_range(sizes))
    for name in large_integers(ranges):
        yield name, "it works on integers, which float16 holds only up to 2048", True
    yield from ((name, need.why, need.kind is Kind.EXACT) for name, need in needs.wide.items())


def _is_quantized(graph: Graph, node: AnyNode) -> bool:
    """Whether it lies between integers, whose scales give it any range."""
    reads = any(isinstance(graph[name].op, ops.Dequantize) for name in node.operands[:1])
    users = graph.users(node.name)
    return reads and bool(users) and all(isinstance(user.op, ops.Quantize) for user in users)


def _observed(graph: Graph, options: Options) -> tuple[Observations, Sequence[_Inputs]]:
    """The ranges over all samples; and the first, the quietest and the loudest of them.

    Samples may be read only once, so under int8 they are left for `quantize`.
    """
    seen = Observations()
    is_quantized = options.precision is Precision.INT8 or has_quantized_values(graph)
    if options.calibration is None or is_quantized:
        return seen, []
    stepper = Stepper(graph)
    samples = Samples(options.calibration, stepper.inputs, stepper.stepping.states)
    kept: list[tuple[float, int, _Inputs]] = []
    for index, sample in enumerate(samples):
        for node, tensor in stepper.trace(sample.inputs):
            seen.add(graph, node, tensor)
        copies = {name: np.array(array) for name, array in sample.inputs.items()}
        loudness = sum(Interval.of(graph[n].type.dtype.widen(x)).peak for n, x in copies.items())
        kept.append((loudness, index, copies))
        extremes = {0, min(kept)[1], max(kept)[1]}
        kept = [entry for entry in kept if entry[1] in extremes]
        options.progress(index + 1, samples.total)
    return seen, [inputs for _, _, inputs in kept]


def _warn_of(graph: Graph, unmet: Mapping[str, str]) -> None:
    for name, why in unmet.items():
        warn(
            f"{graph[name].origin} may be inaccurate: {why}, and a layer before it keeps only "
            "11 bits; give typical inputs (--calibration PATH, or calibration=) to settle it"
        )


def _range_facts(ranges: Ranges, seen: Observations) -> Iterator[tuple[str, Facts]]:
    for node in ranges.graph:
        if node.operands and not ranges.graph.is_constant(node.name):
            proven, dtype = ranges[node.name], node.type.dtype
            if dtype.is_float or proven != Interval.of_dtype(dtype):
                yield node.name, Facts(range=proven, seen=seen.ranges.get(node.name))


find_ranges = Pass(
    "find-ranges",
    "Find each value's range, clamp masks, and mark the nodes that must stay in float32.",
    _run,
    Accuracy.ROUNDING,
)

"""quantize: under the precision int8, choose the nodes that compute in it, and their ranges."""

from irc.diagnostics import warn
from irc.ir.graph import Graph
from irc.ir.record import Accuracy
from irc.options import Precision
from irc.passes.precision.samples import sample_trials
from irc.passes.quantization.calibrate import integer_forms
from irc.passes.quantization.encoding import has_quantized_values
from irc.passes.quantization.forms import Selection
from irc.passes.quantization.fuse import fuse_integer_epilogues
from irc.passes.quantization.search import IntegerSearch
from irc.passes.rewrite import Pass, PassContext
from irc.passes.simplify.fold_scales import fold_scales


def _run(graph: Graph, context: PassContext) -> Graph:
    options, is_quantized = context.options, has_quantized_values(graph)
    if is_quantized and options.calibration is not None:
        warn("the calibration data is not used, since the graph is quantized")
    if is_quantized or options.precision is not Precision.INT8:
        return graph
    only_moves = all(isinstance(form, Selection) for form in integer_forms(graph).values())
    if only_moves and options.calibration is None:
        return graph
    search = IntegerSearch(graph, context)
    errors = search.run(lambda: sample_trials(graph, options))
    context.measurement.record(errors)
    context.measurement.samples = len(errors)
    marked = search.finish()
    # Equalization may have put a Mul after a layer that then stayed in float16. Fold it back.
    return graph if marked == graph else fold_scales.run(marked, context)


quantize = Pass(
    "quantize",
    "Under the precision int8, round weights and values as far as the error budget allows.",
    _run,
    Accuracy.LOSSY,
    requires=(fuse_integer_epilogues,),
)

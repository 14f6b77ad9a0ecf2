"""A choice of int8 nodes, as a model of its rounding and as a graph with marks.

A value `y` that is computed in int8 becomes `y_real`, `y_int8` and, dequantized, `y` again.
"""

from functools import partial

from networkx.utils import UnionFind

from irc import ops
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ops.traits import Move
from irc.options import Precision
from irc.passes.analysis.edges import sources
from irc.passes.precision.rounding import Loss, Model, Operands
from irc.passes.quantization.calibrate import Calibrated
from irc.passes.quantization.encoding import Encoding
from irc.passes.quantization.forms import Linear, Selection
from irc.tensor import DType, Format, Tensor, TensorType


class Choice:
    """The `chosen` nodes in int8, with an encoding for each value that they read or write.

    A move shares the encoding of its operands, and so rounds nothing. But a Concat requantizes an
    operand that has other readers and less than half its range.
    """

    def __init__(self, calibrated: Calibrated, chosen: set[str]) -> None:
        self._graph, statistics = calibrated.graph, calibrated.statistics
        self.forms = {name: form for name, form in calibrated.forms.items() if name in chosen}
        self._layers = {name: layer for name in self.forms if (layer := calibrated.layer(name))}
        read = (name for form in self.forms.values() for name in form.activations)
        groups = UnionFind([*read, *chosen - calibrated.partition.scores])
        self._exact, symmetric = set(), set()
        for name, form in self.forms.items():
            if isinstance(form, Selection):
                half, uses = statistics[name].span / 2, self._graph.use_count
                alike = [x for x in form.activations if uses(x) < 2 or statistics[x].span >= half]
                groups.union(name, *alike)
                self._exact.update([name] if len(alike) == len(form.activations) else [])
            elif isinstance(form, Linear) and form.op.upsampling:
                symmetric.add(form.activations[0])  # The chip's deconvolution inserts only zeros.
        self._encodings: dict[str, Encoding] = {}
        for group in groups.to_sets():
            lows, highs = zip(*(statistics[x].range() for x in group - self._exact), strict=True)
            # Pixels keep their own bytes, whatever part of that range the samples cover.
            if min(lows) == 0 and max(highs) <= 255 and all(map(self._is_cast_uint8, group)):
                highs = (255,)
            encoding = Encoding.covering(min(lows), max(highs), bool(group & symmetric))
            self._encodings |= dict.fromkeys(group, encoding)

    def _is_cast_uint8(self, name: str) -> bool:
        *steps, source = sources(self._graph, self._graph[name])
        only_moves = all(isinstance(step.op, ops.Cast | Move) for step in steps)
        return only_moves and source.type.dtype is DType.UINT8

    def losses(self) -> Model:
        """Model the chosen nodes' rounding, on floats."""
        grids = {name: encoding.round for name, encoding in self._encodings.items()}
        return {
            name: Loss(
                Precision.INT8,
                {x: grids[x] for x in form.activations},
                partial(self._computed, name),
                grids.get(name),
            )
            for name, form in self.forms.items()
        }

    def _computed(self, name: str, operands: Operands) -> Tensor:
        if (layer := self._layers.get(name)) and (filter := operands[1]):
            weights = Tensor(filter.type, filter.type.dtype.narrow(layer.weights.real))
            operands[1:3] = weights, Tensor(TensorType(DType.FLOAT32, layer.bias.shape), layer.bias)
        result: Tensor = self._graph[name].op.evaluate(operands)
        return self._encodings[name].round(result) if name in self._encodings else result

    def marked(self, graph: Graph) -> Graph:
        """Return the graph with Quantize and Dequantize on what the chosen nodes read and write."""
        copier, rounds = Copier(graph), self._encodings.keys() - self._exact
        copies: dict[str | None, str] = {}  # Integer nodes read these in place of float values.

        def round_to(name: str, real: str, node: AnyNode) -> str:
            encoding = self._encodings[node.name]
            integers = copier.add_named(f"{node.name}_int8", encoding.quantize(), real)
            return copier.define(name, encoding.dequantize(node.type.dtype), integers.name).name

        for node in copier:
            if (form := self.forms.get(node.name)) is None:
                copier.keep(node)
                if node.name in rounds:
                    name = copier.names.take(f"{node.name}_rounded")
                    copies[node.name] = round_to(name, node.name, node)
                continue
            inputs = [copies.get(n, n) if n in form.activations else n for n in node.inputs]
            if node.name in self._layers:
                inputs[1:3] = self._add_constants(copier, node)
            if node.name in rounds:
                real = copier.add_named(f"{node.name}_real", node.op, *inputs)
                round_to(node.name, real.name, node)
            else:
                copier.define(node.name, node.op, *inputs)
        return copier.finish()

    def _add_constants(self, copier: Copier, node: AnyNode) -> list[str]:
        """Add a layer's dequantized filter and its bias, and return their names."""
        (values, scales, _), bias = self._layers[node.name]
        stored = ops.Const.of(values, Format.channels_first(values.ndim))
        integers = copier.add_named(f"{node.name}_weights_int8", stored)
        dtype = self._graph[node.operands[1]].type.dtype
        op = ops.Dequantize(scale=tuple(scales.tolist()), axis=0, dtype=dtype)
        return [
            copier.add_named(f"{node.name}_weights", op, integers.name).name,
            copier.add_named(f"{node.name}_bias", ops.Const.of(bias)).name,
        ]

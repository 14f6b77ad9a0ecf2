"""Finds the ONNX values that become the feature map or filter of a convolution or pool.

ONNX tensors have no format. Giving these values a channels-first format where they are created
avoids extra nodes that only change the format. The channels-last values of a TensorFlow export stay
without one.
"""

from collections.abc import Sequence

from onnx import GraphProto, NodeProto

_WINDOWED = {
    *("Conv", "ConvInteger", "ConvTranspose", "FusedConv", "QLinearConv"),
    *("AveragePool", "LpPool", "MaxPool", "QLinearAveragePool"),
}
_REARRANGING = {
    *("Flatten", "Reshape", "Shape", "Squeeze", "Transpose", "Unsqueeze"),
    *("Gemm", "MatMul"),
}


def channels_first_ranks(graph: GraphProto, nodes: Sequence[NodeProto]) -> dict[str, int]:
    """Return the values that reach a convolution or pool, with a guess at its input's rank.

    A value may reach it directly, or through operators that do not rearrange axes.
    """
    declared = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.input}
    declared.update((tensor.name, len(tensor.dims)) for tensor in graph.initializer)
    # The ranks are only guessed. A wrong guess just costs one node to change the format.
    for node in nodes:
        if node.op_type not in _REARRANGING and (
            known := [declared[n] for n in node.input if n in declared]
        ):
            declared.update(dict.fromkeys(node.output, max(known)))
    wanted: dict[str, int] = {}
    for node in reversed(nodes):
        if node.op_type in _WINDOWED:
            ranks = [len(a.ints) + 2 for a in node.attribute if a.name == "kernel_shape"]
            ranks += [declared[n] for n in node.input[1::-1] if declared.get(n, 0) > 2]
        elif node.op_type in _REARRANGING:
            continue
        else:
            ranks = [wanted[name] for name in node.output if name in wanted]
        if ranks:
            wanted.update(dict.fromkeys(node.input, ranks[0]))
    return wanted

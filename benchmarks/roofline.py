"""Computes the roofline: an ideal time for a float16 network's convolutions on one core.

Each convolution takes the longer of two times: its MACs at the array's peak rate, or moving its
input, weights and output once. For example, a 3x3 layer of 64 channels on 32 x 32 pixels has 37.7 M
MACs, which take 74 us at 512 a cycle. Its 336 kB take 31 us, so it counts as 74 us.
"""

import irc
from benchmarks.reference_model import MHZ, SWEEP_BYTES_PER_US
from irc.ir.node import AnyNode
from irc.ops.conv import Convolution
from irc.ops.transposed_conv import TransposedConvolution
from irc.tensor import DType

_MACS_A_CYCLE, _DEPTHWISE_MACS_A_CYCLE = 512, 32

# The mean ratio is taken over these whole networks, which are large enough that task start-up does
# not dominate.
NETWORKS = (
    *("mobilenet_v2", "r2plus1d_18", "r3d_18", "resnet18"),
    *("unet3d_bn", "unet3d_in", "x3d_s", "yolox_csp"),
)


def roofline_us(graph: irc.Graph) -> float:
    """Return the roofline of the graph as the user wrote it, so that no pass can change the
    bound.
    """
    convolutions = (n for n in graph if isinstance(n.op, Convolution | TransposedConvolution))
    return sum(_convolution_us(graph, node) for node in convolutions)


def _convolution_us(graph: irc.Graph, node: AnyNode) -> float:
    op, y = node.op, node.type
    x, filter = (graph[name].type for name in node.operands[:2])
    axis = op.data_format.index("C")
    # Each weight is used once for each output pixel, or for each input pixel in a transposed
    # convolution.
    is_direct = isinstance(op, Convolution)
    met, groups = (y, op.effective_groups(x, filter)) if is_direct else (x, op.groups)
    macs = filter.size * met.size // met.shape[axis]
    rate = _DEPTHWISE_MACS_A_CYCLE if groups == x.shape[axis] > 1 else _MACS_A_CYCLE
    nbytes = (x.size + filter.size + y.size) * DType.FLOAT16.itemsize
    return max(macs / rate / MHZ, nbytes / SWEEP_BYTES_PER_US)

"""Limits on the size of inputs. Each is far above real use, and is checked before any work."""

from irc.diagnostics import NOWHERE, Location, error
from irc.tensor import TensorType

MAX_SOURCE_BYTES = 256 << 20
MAX_SYNTAX_ERRORS = 1_000  # The most syntax errors that one run reports.
MAX_NESTING = 32  # The deepest nesting of lists, which is also the highest rank of a tensor.
MAX_NODES = 200_000  # The most nodes in a graph, after user-defined operators are inlined.
MAX_TRIPS = 4096  # The most iterations of an ONNX loop, since loops are unrolled.
# The largest tensor. The limit applies when memory would be allocated, not to type checking.
MAX_TENSOR_BYTES = 16 << 30
# The largest kernel size, stride or dilation of a pool or a transposed convolution.
MAX_WINDOW = (1 << 31) - 1
# The most taps of a pool along one axis, not counting outer taps that only read padding.
MAX_POOL_TAPS = 1 << 20
MAX_TASKS = 1_000_000


def check_node_count(count: int, location: Location = NOWHERE) -> None:
    if count > MAX_NODES:
        message = f"a graph may have {MAX_NODES:,} nodes, counting those in users' operators"
        raise error("too-many-nodes", f"{message}; this one has more", location)


def check_tensor_size(type: TensorType, what: str) -> None:
    """Raise `tensor-too-large` if a tensor of this static type would exceed the limit."""
    # Empty axes count as size 1, because numpy also refuses an empty array with huge other dims.
    size = type.with_shape(tuple(max(dim, 1) for dim in type.shape)).nbytes
    if size > MAX_TENSOR_BYTES:
        message = f"{what} is {type}, which is more than the {MAX_TENSOR_BYTES >> 30} GiB"
        raise error("tensor-too-large", f"{message} that one tensor may take")

"""How much irc takes on. Each limit is far above real use, and is checked before the work."""

from irc.diagnostics import NOWHERE, Location, error
from irc.tensor import TensorType

MAX_SOURCE_BYTES = 256 << 20
MAX_SYNTAX_ERRORS = 1_000  # that one run reports
MAX_NESTING = 32  # of lists, and so the rank of a tensor
MAX_NODES = 200_000  # with users' operators inlined
MAX_TRIPS = 4096  # of an ONNX loop, which is unrolled
MAX_TENSOR_BYTES = 16 << 30  # binds only where memory would be taken, not in checking types
MAX_WINDOW = (1 << 31) - 1  # the taps, stride or dilation of a pool or a transposed convolution
MAX_POOL_TAPS = 1 << 20  # on one axis, without the outer ones that meet only padding
MAX_TASKS = 1_000_000


def check_node_count(count: int, location: Location = NOWHERE) -> None:
    if count > MAX_NODES:
        message = f"a graph may have {MAX_NODES:,} nodes, counting those in users' operators"
        raise error("too-many-nodes", f"{message}; this one has more", location)


def check_tensor_size(type: TensorType, what: str) -> None:
    """Refuse a static type that is too large to hold in memory."""
    # An empty tensor counts as if it had one element on its empty axes, as it does for numpy.
    size = type.with_shape(tuple(max(dim, 1) for dim in type.shape)).nbytes
    if size > MAX_TENSOR_BYTES:
        message = f"{what} is {type}, which is more than the {MAX_TENSOR_BYTES >> 30} GiB"
        raise error("tensor-too-large", f"{message} that one tensor may take")

"""accept-images: inputs that were declared as camera frames become uint8, with channels last."""

from irc.diagnostics import error, listing, suggestion
from irc.ir.copier import Copier
from irc.ir.graph import AnyNode, Graph
from irc.ops import Slice, Transpose, npu
from irc.ops.sources import Data
from irc.ops.window import channels_last
from irc.options import ImageInput
from irc.passes.resolve.image_channels import image_channel_axis
from irc.passes.rewrite import Pass, PassContext
from irc.tensor import DType, Format, TensorType


def _check(name: str, inputs: dict[str, TensorType]) -> None:
    if name not in inputs:
        hint = suggestion(name, inputs) or f"; its inputs are {listing(inputs, 'and')}"
        raise error("image-input", f"the graph has no input {name}{hint}")
    if not inputs[name].dtype.is_float or inputs[name].rank < 3:
        message = f"{name} is {inputs[name]}, but an image needs floats on N, C and spatial axes"
        raise error("image-input", message)


def _run(source: Graph, context: PassContext) -> Graph:
    if not context.options.images:
        return source
    for name in context.options.images:
        _check(name, source.inputs)
    copier = Copier(source)
    for node in copier:
        if image := context.options.images.get(node.name):
            copier.aliases[node.name] = _add_image(copier, node, image).name
        else:
            copier.keep(node)
    return copier.finish(pruned=False)


def _add_image(copier: Copier, node: AnyNode, image: ImageInput) -> AnyNode:
    """Add a uint8 input in place of `node`, and return the normalized value that replaces it."""
    declared, channel = node.type, image_channel_axis(copier.source, node.name, image)
    order = [*(axis for axis in range(declared.rank) if axis != channel), channel]
    format = channels_last(declared.rank) if declared.rank in (4, 5) else Format.ND
    pixels = TensorType(DType.UINT8, tuple(declared.shape[axis] for axis in order), format)
    copier.define(node.name, Data(type=pixels))
    step = -1 if image.order == "BGR" else 1
    if step < 0 and pixels.shape[-1] != 3:
        message = f"BGR is an order of 3 colours, and {node.name} has {pixels.shape[-1]} channels"
        raise error("image-input", message)
    normalize = npu.Normalize(mean=image.mean[::step], std=image.std[::step], dtype=declared.dtype)
    normalized = copier.add_named(f"{node.name}_normalize", normalize, node.name)
    perm = tuple(order.index(axis) for axis in range(declared.rank))
    restore = Transpose(perm=perm, format=declared.format)
    restored = copier.add_named(f"{node.name}_transpose", restore, normalized.name)
    if step > 0:
        return restored
    # Like the transpose, the reversal becomes a stride of the copy that packs the input.
    reverse = Slice(starts=(-1,), ends=(-4,), axes=(channel,), steps=(-1,))
    return copier.add_named(f"{node.name}_rgb", reverse, restored.name)


accept_images = Pass(
    "accept-images", "Take the inputs that are declared as images as uint8, channels last.", _run
)

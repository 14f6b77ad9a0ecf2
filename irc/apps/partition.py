"""Splits an ONNX model into parts that irc compiles, and parts that onnxruntime runs.

A shape may depend on data, so the parts are found one at a time during the first run, each from
the values that the earlier ones gave. "Heavy" nodes are convolutions, products and the like.

1. Translate all the nodes that are left, and note those that irc refuses.
2. If a refused node depends on no heavy node, the next part is onnxruntime's. It takes every node
   that depends on no heavy node, as a light node is not worth a trip to the NPU.
3. Otherwise the next part is the NPU's, and takes every node that does not follow a refused one.

So `Conv Relu NonZero Gather Sub MatMul Relu` has the parts `Conv Relu`, `NonZero Gather Sub` and
`MatMul Relu`, of which the second is onnxruntime's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from irc.diagnostics import listing
from irc.frontend.onnx.importer import UNSIZED
from irc.frontend.onnx.model import names_read, needed_nodes, node_label, subgraphs
from irc.frontend.onnx.tensors import type_of_array
from irc.frontend.onnx.translation import Model, Translation

# matched as substrings
_HEAVY = ("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN")
_READS_ONLY_DIMS = ("Shape", "Size")
# The operands that set the size of a result, by operator.
_SIZE_OPERANDS = {
    **dict.fromkeys(["ConstantOfShape", "Range"], slice(None)),
    **dict.fromkeys(
        ["Expand", "OneHot", "Pad", "Reshape", "Split", "SplitToSequence"], slice(1, 2)
    ),
    **dict.fromkeys(["Resize", "Slice", "Squeeze", "Tile", "TopK", "Unsqueeze"], slice(1, None)),
    "Loop": slice(0, 1),
}
_LONGEST_SETTING = 16  # the most elements in a setting: the pads of a tensor of rank 8
_MOST_EXACT_WEIGHTS = 2 / 3


class Part(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    nodes: int
    reasons: list[str]  # why onnxruntime runs the part; empty if the NPU does
    settings: list[str]  # the inputs that are compiled in as constants
    varies: bool  # whether the shapes of its inputs depend on data
    # The results of earlier parts that were all ones. While they stay so, they are compiled in as
    # constants. That removes products with them, and keeps probes from treating them as features.
    masks: tuple[str, ...] = ()


def next_part(model: Model, given: Collection[str], values: Mapping[str, Any]) -> Part:
    """Return the part to run next. `values` holds the `given` inputs and earlier parts' results."""
    wanted = [name for name in model.outputs if name not in values]
    types = {name: type for name in values if (type := type_of_array(values[name]))}
    nodes = needed_nodes(model.nodes, wanted, values)
    constants = {name: values[name] for name in _settings(nodes, values)}
    trial = Translation(model, types, wanted, None, constants, values.keys() - types.keys())
    refused = _refused(model, trial, values.keys() - types.keys())
    variable = _descendants(nodes, [*values, *refused])
    heavy = [n for n in nodes if _is_heavy(n) and _outputs([n]) <= variable]
    waiting = _descendants(nodes, _outputs(n for n in heavy if _first(n) not in refused))
    results = {*wanted, *variable}.intersection(trial.edge() if refused else wanted)
    if not results and waiting.issuperset(refused):
        waiting = set()  # The heavy nodes end in a sequence, which a program cannot output.
    if due := [n for n in nodes if _first(n) in refused and _first(n) not in waiting]:
        read = {name for node in nodes if _first(node) in waiting for name in names_read(node)}
        results = {*wanted, *(read & variable)} - waiting - values.keys()
    outputs = sorted(results)
    nodes = needed_nodes(model.nodes, outputs, values)
    inputs = sorted({name for node in nodes for name in names_read(node) if name in values})
    varies = not _varying(model, given).isdisjoint(inputs)
    settings = _settings(nodes, values)
    inner = (name for name in inputs if name not in (*given, *settings))
    masks = tuple(name for name in inner if name in types and is_all_ones(values[name]))
    return Part(inputs, outputs, len(nodes), _reasons(due, refused), settings, varies, masks)


def _refused(model: Model, trial: Translation, foreign: Collection[str]) -> dict[str, str]:
    """Return why each refused node cannot run on the NPU, keyed by its results' names."""
    refused = {n: fault.message for node, fault in trial.faults for n in _outputs([node])}
    exact = _layers_that_set_sizes(model)
    for node in trial.nodes:
        results = _outputs([node])
        ends = [n for n in results if n in trial.outputs and not trial.scope.is_tensor(n)]
        if odd := [*(name for name in names_read(node) if name in foreign), *ends]:
            refused |= dict.fromkeys(results, f"irc has no type for {listing(odd)}")
        elif results & exact:
            refused |= dict.fromkeys(results, "a size is rounded from it, so it must be exact")
    return refused


def _layers_that_set_sizes(model: Model) -> set[str]:
    """Return the results of the heavy nodes that must be exact, as a size is rounded from them.

    A speech model rounds up each phoneme's duration, and a float16 error would change the
    length of the sentence. But a detector's box count depends on all of its layers, which would
    leave nothing for the NPU. So the set is empty if those nodes hold most of the weights.
    """
    nodes = needed_nodes(model.nodes, model.outputs)
    sizes = (name for node in nodes for name in _sizes(node))
    sources = _ancestors(nodes, sizes, lambda node: node.op_type not in _READS_ONLY_DIMS)
    heavy = [node for node in nodes if _is_heavy(node)]
    before = _ancestors(nodes, sources & _outputs(heavy))
    stored = [(tensor.name, tensor) for tensor in model.proto.graph.initializer]
    stored += [(n.output[0], a.t) for n in nodes if n.op_type == "Constant" for a in n.attribute]
    weights = {name: math.prod(tensor.dims) for name, tensor in stored}
    exact = sum(weights.get(name, 0) for name in before)
    is_minor = exact <= _MOST_EXACT_WEIGHTS * sum(weights.values())
    return before & _outputs(heavy) if is_minor else set()


def _varying(model: Model, inputs: Collection[str]) -> set[str]:
    """Return the values whose shapes depend on the data of `inputs`."""
    nodes = needed_nodes(model.nodes, model.outputs)
    data = _descendants((n for n in nodes if n.op_type not in _READS_ONLY_DIMS), inputs)
    unsized = [n for n in nodes if n.op_type in UNSIZED or data.intersection(_sizes(n))]
    return _descendants(nodes, _outputs(unsized))


def _reasons(nodes: Sequence[NodeProto], refused: Mapping[str, str]) -> list[str]:
    """Return one line for each distinct reason, naming the first nodes to which it applies."""
    labels: dict[str, list[str]] = defaultdict(list)
    for node in nodes:
        labels[refused[_first(node)]].append(f"{node.op_type} {node_label(node)!r}")
    return [f"{listing(names, 'and', most=2)}: {reason}" for reason, names in labels.items()]


def could_be_setting(value: Any) -> bool:
    """Whether the value is a few integers or booleans, which can be compiled in as a constant."""
    is_short = isinstance(value, np.ndarray) and value.ndim < 2 and value.size <= _LONGEST_SETTING
    return is_short and value.dtype.kind in "bi"


def is_all_ones(array: Any) -> bool:
    return bool(array.dtype.kind == "f" and (array == 1).all())


def _settings(nodes: Sequence[NodeProto], values: Mapping[str, Any]) -> list[str]:
    """Return the names of the small integer `values` that select a branch or a size in `nodes`."""
    operands = [n for node in nodes for n in (node.input if node.op_type == "If" else _sizes(node))]
    sources = _ancestors(
        nodes, operands, lambda n: not (n.op_type in _READS_ONLY_DIMS or _is_heavy(n))
    )
    return sorted(name for name in sources if could_be_setting(values.get(name)))


def _is_heavy(node: NodeProto) -> bool:
    within = any(_is_heavy(inner) for body in subgraphs(node) for inner in body.node)
    return within or any(word in node.op_type for word in _HEAVY)


def _sizes(node: NodeProto) -> Sequence[str]:
    return [name for name in node.input[_SIZE_OPERANDS.get(node.op_type, slice(0))] if name]


def _first(node: NodeProto) -> str:
    return str(next(filter(None, node.output)))


def _outputs(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for node in nodes for name in node.output if name}


def _descendants(nodes: Iterable[NodeProto], names: Iterable[str]) -> set[str]:
    """Return `names` and all values computed from them. `nodes` must be in execution order."""
    found = set(names)
    for node in nodes:
        if not found.isdisjoint(names_read(node)):
            found.update(filter(None, node.output))
    return found


def _ancestors(
    nodes: Sequence[NodeProto],
    names: Iterable[str],
    passes: Callable[[NodeProto], bool] = lambda node: True,
) -> set[str]:
    """Return `names` and all values that they depend on, through nodes that `passes` accepts."""
    found = set(names)
    for node in reversed(nodes):
        if not found.isdisjoint(node.output) and passes(node):
            found.update(names_read(node))
    return found

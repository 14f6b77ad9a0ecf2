"""merge-duplicates: common subexpression elimination, which also merges equal constants."""

from collections import Counter, defaultdict
from collections.abc import Hashable

import numpy as np

from irc.ir.graph import AnyNode, Graph
from irc.ops import Add, Const, Mul
from irc.ops.sources import Data
from irc.passes.rewrite import Pass, PassContext, Rewriter, rewriting, rule

_SAMPLES = 64


def _run(graph: Graph, context: PassContext) -> Graph:
    contents = _content_keys(graph)
    first: dict[Hashable, str] = {}

    @rule()
    def reuse(rw: Rewriter, node: AnyNode) -> AnyNode | None:
        if isinstance(node.op, Data):
            return None
        inputs = frozenset(node.inputs) if isinstance(node.op, Add | Mul) else node.inputs
        key = contents.get(node.name) or (node.op, inputs)
        name = first.setdefault(key, node.name)
        return None if name == node.name else rw.graph[name]

    return rewriting(reuse)(graph, context)


def _content_keys(graph: Graph) -> dict[str, Hashable]:
    """Return a key for each constant, such that equal constants have equal keys.

    Hashing weights is slow, so a constant is hashed only if another has the same type and sampled
    elements.
    """
    constants = [node for node in graph if isinstance(node.op, Const)]
    types = Counter(node.type for node in constants)
    alike: dict[Hashable, list[AnyNode]] = defaultdict(list)
    for node in constants:
        alike[node.type, _sample(node.op) if types[node.type] > 1 else b""].append(node)
    return {
        node.name: (node.type, node.op.digest) if len(group) > 1 else node.name
        for group in alike.values()
        for node in group
    }


def _sample(constant: Const) -> bytes:
    array = constant.stored
    return array.flat[np.arange(0, array.size, array.size // _SAMPLES + 1)].tobytes()


merge_duplicates = Pass("merge-duplicates", "Compute each distinct value once.", _run)

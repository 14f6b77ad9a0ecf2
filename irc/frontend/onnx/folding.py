"""Constant-folds nodes that irc cannot translate, using onnx's reference evaluator."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

# These operators give different values on each run, so they must never be folded.
RANDOM = {
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


def is_evaluable(node: NodeProto) -> bool:
    """Whether onnx's evaluator may run `node`.

    Nodes with subgraphs are excluded, because the evaluator does not limit a loop's iterations.
    """
    has_body = any(attribute.HasField("g") for attribute in node.attribute)
    return onnx.defs.has(node.op_type, node.domain) and not has_body and node.op_type not in RANDOM


def folded(node: NodeProto, operands: Mapping[str, Any], opset: int) -> list[Any] | None:
    """Evaluate `node` on constant `operands`. Returns its outputs, or None if that fails."""
    from onnx.reference import ReferenceEvaluator  # The import is slow, and seldom needed.

    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(names) if name]
        for names in (node.input, node.output)
    )
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            graph = helper.make_graph([node], "constant", inputs, outputs)
            evaluator = ReferenceEvaluator(graph, opsets={"": opset, "ai.onnx.ml": 3})
            return list(evaluator.run(None, dict(operands)))
    except Exception:  # The evaluator lets any of numpy's exceptions through.
        return None

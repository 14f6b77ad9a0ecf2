"""Translates Attention to MatMul, Softmax and MatMul, with all masks in one additive bias."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps
from irc.frontend.onnx.sizes import Border, Sizes
from irc.tensor import DType


@maps("Attention", ignoring=["softmax_precision", "q_num_heads", "kv_num_heads"])
def attention(call: Call) -> Iterator[Value]:
    q = _heads(call, call[0], "q_num_heads")
    k, v = (_heads(call, call[position], "kv_num_heads") for position in (1, 2))
    if call.optional(4):
        k, v = call.concat([call[4], k], 2), call.concat([call[5], v], 2)
    scale = call.attribute("scale") or max(call.dim(q, 3), 1) ** -0.5
    keys = call.transpose(_for_each_query_head(call, k, q), (0, 1, 3, 2))
    # Scaling before the product keeps it within float16's range.
    scores = call.add(ops.MatMul(), call.broadcasting(ops.Mul(), q, scale), keys)
    capped = scores
    if cap := call.attribute("softcap"):
        squashed = call.add(ops.Tanh(), call.broadcasting(ops.Div(), scores, cap))
        capped = call.broadcasting(ops.Mul(), squashed, cap)
    bias = _bias(call, q, k)
    biased = call.broadcasting(ops.Add(), capped, bias) if bias else capped
    # A row that is entirely masked has a softmax of NaN, but the operator must give 0.
    if bias and (blind := _fully_masked_rows(call, bias)):
        seeing = call.cast(call.add(ops.LogicalNot(), blind), bias.type.dtype)
        bias = call.add(ops.Select(), blind, call.const(0, bias.type.dtype), bias)
        weights = call.add(ops.Softmax(), call.broadcasting(ops.Add(), capped, bias))
        weights = call.broadcasting(ops.Mul(), weights, seeing)
    else:
        weights = call.add(ops.Softmax(), biased)
    values = call.cast(_for_each_query_head(call, v, q), q.type.dtype)
    y = call.add(ops.MatMul(), weights, values)
    if call[0].type.rank == 3:
        y = call.add(ops.DynamicReshape(), call.transpose(y, (0, 2, 1, 3)), call.const([0, 0, -1]))
    stages = dict(enumerate([scores, capped, biased, weights]))
    if (mode := call.attribute("qk_matmul_output_mode")) not in stages:
        raise error("onnx-invalid", f"qk_matmul_output_mode is {mode}")
    yield from (y, k, v, stages[mode])


def _heads(call: Call, x: Value, attribute: str) -> Value:
    """Return x as [batch, heads, tokens, channels]. A 3-D x is split into `attribute` heads."""
    if call.rank(x) == 4:
        return x
    if x.type.rank != 3 or (heads := call.attribute(attribute, 0)) < 1:
        raise error("onnx-invalid", f"{x.name} is {x.type}: it needs 4 dims, or 3 and {attribute}")
    split = call.add(ops.DynamicReshape(), x, call.const([0, 0, heads, call.dim(x, 2) // heads]))
    # This broadcast changes no value, but records the dims that are known in the type.
    if not split.type.is_static:
        split = call.add(ops.BroadcastTo(shape=(heads, call.dim(x, 2) // heads)), split)
    return call.transpose(split, (0, 2, 1, 3))


def _for_each_query_head(call: Call, x: Value, q: Value) -> Value:
    """Repeat each head of the keys or values `x` for the query heads that share it (GQA)."""
    heads, wanted = call.dim(x, 1), call.dim(q, 1)
    if heads in (1, wanted):
        return x
    if not heads or wanted % heads:
        raise error("onnx-invalid", f"{wanted} heads of queries cannot share {heads} of keys")
    return call.add(ops.Gather(axis=1), x, call.const(np.arange(wanted) // (wanted // heads)))


def _bias(call: Call, q: Value, k: Value) -> Value | None:
    """Return the bias to add to the scores: the float mask, and -inf where a key is hidden."""
    dtype, keys = q.type.dtype, Sizes.of(call, k, [2])
    tests, bias = _visibility(call, q, keys), None
    if mask := call.optional(3):
        is_bool = mask.type.dtype is DType.BOOL
        if not (missing := keys - Sizes.of(call, mask, [-1])).is_zero:
            border = Border((-1,), missing * 0, missing)
            mask = border.extend(mask, value=0 if is_bool else -math.inf)
        tests, bias = ([*tests, mask], None) if is_bool else (tests, call.cast(mask, dtype))
    if not tests:
        return bias
    seen = functools.reduce(functools.partial(call.broadcasting, ops.LogicalAnd()), tests)
    hidden = call.const(-math.inf, dtype)
    return call.broadcasting(ops.Select(), seen, bias or call.const(0, dtype), hidden)


def _visibility(call: Call, q: Value, keys: Sizes) -> list[Value]:
    """Return Boolean masks over (query, key), for causality, sliding windows and key lengths."""
    queries, tests = Sizes.of(call, q, [2]), []
    key = keys.positions()
    query = call.add(ops.Unsqueeze(axes=(1,)), queries.positions())
    if past := call.optional(4):
        query = call.add(ops.Add(), query, Sizes.of(call, past, [2]).value)
    elif lengths := call.optional(6):
        lengths = call.add(ops.Unsqueeze(axes=(1, 2, 3)), lengths)
        query = call.add(ops.Add(), query, call.add(ops.Sub(), lengths, queries.value))
        tests.append(call.add(ops.Less(), key, lengths))
    behind, ahead = (call.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    if call.attribute("is_causal"):
        ahead = 0
    if ahead >= 0:
        tests.append(call.add(ops.LessEqual(), key, call.broadcasting(ops.Add(), query, ahead)))
    if behind >= 0:
        tests.append(call.add(ops.GreaterEqual(), key, call.broadcasting(ops.Sub(), query, behind)))
    return tests


def _fully_masked_rows(call: Call, bias: Value) -> Value | None:
    """Return a mask of the queries for which every key is hidden, or None if provably none is."""
    best = call.add(ops.ReduceMax(axes=(-1,), keep_dims=True), bias)
    blind = call.broadcasting(ops.Equal(), best, -math.inf)
    return None if call.is_constant(blind) and not call.scope.elements(blind).any() else blind

"""The cost of a node in int8 and in float16, and of converting a value between the two.

The times are the target's estimates. But the user asked for int8, so a node with an ordinary int8
route is never given a higher cost than in float16. The whole program's time is checked later.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from irc import ops
from irc.ir.graph import AnyNode
from irc.ir.target import Target, question
from irc.ops import Const, npu
from irc.ops.base import Op
from irc.ops.traits import View
from irc.passes.lower.estimates import convolution_us
from irc.passes.quantization.forms import Form, Leaky, Linear, Pointwise, Tabled
from irc.tensor import DType, TensorType


class IntegerRoutes(NamedTuple):
    """The cost of a convolution in int8, in microseconds, by where it is requantized."""

    on_npu: float  # For a plain route, this is at most the time in float16.
    through_host: float  # The NPU writes int32 sums, and the host requantizes them.


def _convolution(node: AnyNode, form: Linear, op: npu.Conv, target: Target) -> float:
    """Estimate the form's time when run as `op`. With int32 results, the host adds any residual."""
    x = form.x.with_dtype(DType.FLOAT16 if op.dtype.is_float else DType.INT8)
    filter = x.with_shape((node.type.shape[1], x.shape[1] // op.groups, *form.taps))
    bias = TensorType(DType.FLOAT32 if op.dtype.is_float else DType.INT32, filter.shape[:1])
    added = op.infer(x, filter) if form.activations[1:] and op.dtype is not DType.INT32 else None
    return convolution_us(target, op, x, Const.filled(filter, 1), Const.filled(bias, 0), added)


def _one_sweep(type: TensorType, target: Target, operands: int = 1) -> float:
    halves = type.with_dtype(DType.FLOAT16)
    return target.estimate(ops.Add() if operands > 1 else ops.Relu(), *[halves] * min(operands, 2))


def _multiplies_zeros(form: Linear) -> bool:
    """Whether computing each sum in one int8 task would multiply many zero weights."""
    groups_in_depth = form.op.groups > 1 and math.prod(form.taps[:-2]) > 1 and not form.factors
    return groups_in_depth or form.depth_spacing > 1


def integer_routes(
    node: AnyNode, form: Linear, target: Target, zero_point: int = 0
) -> IntegerRoutes:
    whole = form.with_adjacent_frames()
    op = replace(whole.op, dtype=DType.INT8, x_zero_point=zero_point)
    # Any clamp takes as long as a Relu, whose ceiling need not be an integer.
    op = op.with_clamp(ops.Relu())
    if (on_npu := _convolution(node, whole, op, target)) < math.inf:
        most = math.inf if _multiplies_zeros(form) else _in_float16(node, form, target)
        return IntegerRoutes(min(on_npu, most), math.inf)
    op = replace(form.op.with_links(()), dtype=DType.INT32)
    sums = _convolution(node, form, op, target)
    return IntegerRoutes(
        on_npu, sums + _on_host(npu.Requantize(), node.type.with_dtype(DType.INT32), target)
    )


def both_ways(node: AnyNode, form: Form, target: Target) -> tuple[float, float]:
    """The node's cost in int8, and its estimated time in float16."""
    as_floats, as_bytes = _in_float16(node, form, target), node.type.with_dtype(DType.INT8)
    if isinstance(form, Linear):
        return min(integer_routes(node, form, target)), as_floats
    if not isinstance(form, Pointwise | Leaky | Tabled):
        return as_floats / 2, as_floats  # A move copies half as many bytes.
    operands = 2 if isinstance(form, Leaky) else len(form.activations)
    op = npu.Requantize(multipliers=(3,), shift=1, residual_multiplier=3, residual_shift=1)
    op = replace(op, then=form.then) if isinstance(form, Tabled) else op
    in_int8 = target.estimate(op, *[as_bytes] * operands)
    return min(in_int8, as_floats) if in_int8 < math.inf else in_int8, as_floats


def _in_float16(node: AnyNode, form: Form, target: Target) -> float:
    if isinstance(form, Linear) and form.factors:
        curve = Tabled(form.activations, form.op.then)
        return (
            _in_float16(node, curve, target) if form.op.needs_table else _one_sweep(form.x, target)
        )
    if isinstance(form, Linear):
        return _convolution(node, form, replace(form.op, dtype=DType.FLOAT16), target)
    if isinstance(form, Tabled):
        op, halves = npu.Fused(then=form.then), node.type.with_dtype(DType.FLOAT16)
        return min(target.estimate(op, halves), _on_host(op, halves, target))
    is_free = isinstance(node.op, View | ops.Concat)
    return 0 if is_free else _one_sweep(node.type, target, len(form.activations))


def as_float_island(node: AnyNode, form: Linear, target: Target) -> float:
    """Estimate a convolution in float16 between int8 neighbours, including both conversions."""
    conversions = conversion(form.x, target) + conversion(node.type, target)
    return _in_float16(node, form, target) + conversions


def conversion(type: TensorType, target: Target) -> float:
    """Estimate the time to quantize or dequantize a value, on the NPU if possible."""
    op, halves = ops.Quantize(scale=(1.0,)), type.with_dtype(DType.FLOAT16)
    on_npu = target.estimate(op, halves)
    return on_npu if on_npu < math.inf else _on_host(op, halves, target)


def _on_host(op: Op, x: TensorType, target: Target) -> float:
    """Estimate an operator on the host, with the transfers from the NPU and back."""
    graph = question(op, x)
    return target.host_us(graph, graph["result"]) + sum(target.transfer_us(n.type) for n in graph)

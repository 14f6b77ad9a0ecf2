"""Translates MatMul and Gemm."""

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps


@maps("MatMul")
def matmul(call: Call) -> Value:
    return call.add(ops.MatMul(), *call.inputs)


@maps("Gemm")
def gemm(call: Call) -> Value:
    a, b, c = call[0], call[1], call.optional(2)
    if call.rank(b) != 2:
        raise error("matmul-rank", f"its second operand must be a matrix, not {b.type}")
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    transposed = bool(call.attribute("transA")) and call.rank(a) > 1, bool(call.attribute("transB"))
    op = ops.MatMul(transpose_x1=transposed[0], transpose_x2=transposed[1])
    if c and beta != 1:
        c = call.broadcasting(ops.Mul(), c, beta) if beta else None
    columns = op.result_type([a.type, b.type]).shape[-1]
    if c and alpha == 1 and c.type.shape in ((columns,), (1, columns)) and columns >= 0:
        bias = c if c.type.rank == 1 else call.add(ops.Reshape(shape=(columns,)), c)
        return call.add(op, a, b, bias)
    y = call.add(op, a, b)
    y = y if alpha == 1 else call.broadcasting(ops.Mul(), y, alpha)
    return call.add(ops.Add(), y, c) if c else y

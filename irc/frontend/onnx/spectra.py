"""Translates DFT and STFT as products with a constant matrix of the transform's coefficients."""

from collections.abc import Callable

import numpy as np

from irc import ops
from irc.diagnostics import error
from irc.frontend.onnx.call import Call, Value, maps, unsupported
from irc.tensor import Array

_LONGEST = 4096  # The longest transform. Its matrix grows with the square of the length.
# The key is the pair of attributes (`inverse`, `onesided`).
_TRANSFORMS: dict[tuple[bool, bool], Callable[[Array, int], Array]] = {
    (False, False): np.fft.fft,
    (False, True): lambda x, length: np.fft.fft(x, length)[..., : length // 2 + 1],
    (True, False): np.fft.ifft,
    (True, True): np.fft.irfft,
}


@maps("DFT")
def fourier(call: Call) -> Value:
    x = call[0]
    axis = call.axis(x, call.integer(2, call.attribute("axis", -2)))
    if axis == x.type.rank - 1:
        raise error("onnx-invalid", "its axis is that of the real and imaginary parts")
    size = call.dim(x, axis)
    kind = bool(call.attribute("inverse")), bool(call.attribute("onesided"))
    length = call.integer(1, 2 * (size - 1) if all(kind) else size)
    responses = _coefficients(call, x, kind, size, length)
    order = [*(i for i in range(x.type.rank - 1) if i != axis), axis, x.type.rank - 1]
    kept = [0] * (x.type.rank - 2)
    rows = call.add(ops.DynamicReshape(), call.transpose(x, order), call.const([*kept, -1]))
    matrix = call.const(responses.reshape(size * responses.shape[1], -1), x.type.dtype)
    y = call.add(ops.MatMul(), rows, matrix)
    y = call.add(ops.DynamicReshape(), y, call.const([*kept, *responses.shape[2:]]))
    return call.transpose(y, np.argsort(order).tolist())


@maps("STFT")
def short_time_fourier(call: Call) -> Value:
    x, window = call[0], call.optional(2)
    length = call.integer(3, 0) or (call.dim(window, 0) if window else call.dim(x, 1))
    # PyTorch exports a real signal without the last axis of real and imaginary parts.
    if call.rank(x) == 2:
        x = call.add(ops.Unsqueeze(axes=(2,)), x)
    responses = _coefficients(call, x, (False, bool(call.attribute("onesided"))), length, length)
    filter = call.const(responses.reshape(*responses.shape[:2], -1).T, x.type.dtype)
    filter = call.add(ops.Mul(), filter, window) if window else filter
    y = call.onnx("Conv", call.transpose(x, (0, 2, 1)), filter, strides=[call.integer(1, 0)])
    frames = call.transpose(y, (0, 2, 1))
    return call.add(ops.DynamicReshape(), frames, call.const([0, 0, *responses.shape[2:]]))


def _coefficients(call: Call, x: Value, kind: tuple[bool, bool], size: int, length: int) -> Array:
    """Return the transform's coefficients, as [input samples, parts, output samples, parts].

    The parts are the real one and, for a complex signal, the imaginary one.
    """
    if (parts := call.dim(x, -1)) not in (1, 2) or min(size, length) < 1:
        raise error("onnx-invalid", f"it takes a transform of length {length} of {x.type}")
    if max(size, length) > _LONGEST:
        raise unsupported(f"a transform of more than {_LONGEST} samples")
    y = _TRANSFORMS[kind](np.eye(size)[:, None] * np.array([[1], [1j]])[:parts], length)
    return np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None]

"""Runs a program's host steps, and reports any finite value that overflows float16 as an error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from irc.diagnostics import error
from irc.program.steps import Compute, Pack, Unpack
from irc.runtime import kernels, transfers
from irc.runtime.casts import Float16Overflow
from irc.tensor import FLOAT16_MAX, Array, Tensor


def operands(step: Compute, values: Mapping[str, Array]) -> list[Tensor | None]:
    return [
        None if name is None or type is None else Tensor(type, values[name].reshape(type.shape))
        for name, type in zip(step.inputs, step.input_types, strict=True)
    ]


def compute(step: Compute, values: Mapping[str, Array], origin: str) -> Array:
    with _reporting_overflow(origin):
        return kernels.run(step.op, operands(step, values), step.result)


def pack(step: Pack, array: Array, memory: Array, origin: str) -> None:
    with _reporting_overflow(origin):
        transfers.pack(step, array, memory)


def unpack(step: Unpack, memory: Array, origin: str) -> Array:
    with _reporting_overflow(origin):
        return transfers.unpack(step, memory)


@contextmanager
def _reporting_overflow(origin: str) -> Iterator[None]:
    try:
        yield
    except Float16Overflow as overflow:
        message = (
            f"{origin} has the value {overflow.args[0]:g}, and float16 ends at {FLOAT16_MAX}; "
            "scale the values down, or compile a float32 graph with such inputs as --calibration, "
            "or with precision tf32 or bfloat16"
        )
        raise error("float16-overflow", message) from None

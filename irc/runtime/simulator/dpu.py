"""Simulates the DPU: the three arithmetic stages BS, BN and EW, and the output converter.

Floats are computed in float32. Integers are int32 values held in float64, and saturate after each
step. To save copies, each step overwrites the array that it is given.
"""

from collections.abc import Callable

import numpy as np

from irc.npu.decode import Alu, Dpu, Element, Operand, Table
from irc.npu.decode.dpu import TABLE_COLUMNS, TABLE_GROUP, AluStep, MulStep, Relu
from irc.runtime.simulator.cubes import load, resized
from irc.runtime.simulator.lut import LookupTable
from irc.runtime.simulator.memory import Views
from irc.runtime.simulator.numbers import (
    convert,
    from_bits,
    narrow,
    saturate,
    shift_right,
    storage,
    widen,
)
from irc.tensor import Array

_BINARY: dict[Alu, np.ufunc] = {
    Alu.MAX: np.maximum,
    Alu.MIN: np.minimum,
    Alu.ADD: np.add,
    Alu.DIV: np.divide,
    Alu.SUB: np.subtract,
}
_UNARY: dict[Alu, np.ufunc] = {
    Alu.ABS: np.absolute,
    Alu.NEG: np.negative,
    Alu.FLOOR: np.floor,
    Alu.CEIL: np.ceil,
}


class Pipeline:
    """Applies one task's DPU settings to its values."""

    def __init__(self, dpu: Dpu, views: Views, lut: LookupTable) -> None:
        self._dpu, self._views, self._lut = dpu, views, lut
        self._is_float = dpu.element.is_float
        self._alu_element = Element.FLOAT32 if self._is_float else Element.INT32
        self._mul_element = Element.FLOAT16 if self._is_float else Element.INT16

    def correct_zero_point(self, sums: Array, window_sums: Callable[[], Array]) -> Array:
        """Add the term that the weights' zero point contributes to an int8 convolution's sums."""
        dpu = self._dpu
        if dpu.window_gain == 0:
            return sums
        gain = dpu.window_gain or self._column(dpu.bs.table, "zero_point", self._mul_element)
        if not np.any(gain):  # All the zero points in the table are 0.
            return sums
        totals = window_sums()
        if totals.shape[2] > 1:  # Only a depthwise convolution has a total for each channel.
            totals = resized(totals, dpu.real_channels)
        return saturate(resized(sums, dpu.real_channels) + totals * gain, 32)

    def run(self, values: Array, trap_overflow: bool) -> Array:
        """Pass `values` through the DPU, and return the output as (rows, columns, channels)."""
        dpu, output = self._dpu, self._dpu.output
        values = resized(values, dpu.real_channels).reshape(output.height, output.width, -1)
        values = np.ascontiguousarray(values, np.float32 if self._is_float else np.float64)
        # BS adds and then multiplies, whereas BN multiplies and then adds.
        for stage, steps in ((dpu.bs, dpu.bs.steps), (dpu.bn, dpu.bn.steps[::-1])):
            for step in steps:
                values = self._apply(step, values, self._stage_operand(step, stage.table))
            values = self._relu(stage.relu, values)
        if dpu.ew.lut:
            values = self._lut.look_up(dpu.ew.lut, values)
        if dpu.ew.step:
            values = self._apply(dpu.ew.step, values, self._ew_operand(dpu.ew.step))
        elements = self._convert_output(self._relu(dpu.ew.relu, values), trap_overflow)
        if dpu.real_channels < output.channels:
            elements = resized(elements, output.channels)
            filler = np.array([dpu.filler], "<u4").view(storage(output.element))
            elements[..., dpu.real_channels :] = filler[0]
        return elements

    def _column(self, table: Table | None, column: str, element: Element) -> Array:
        assert table is not None  # The decoder refuses a stage whose table is not fetched.
        data = self._views[table.walk][0, 0]
        if len(table.columns) > 1:
            widths = [TABLE_GROUP * TABLE_COLUMNS[name] for name in table.columns]
            index = table.columns.index(column)
            data = data.reshape(-1, sum(widths))[:, sum(widths[:index]) : sum(widths[: index + 1])]
        return widen(data, element).reshape(-1)[: self._dpu.real_channels]

    def _stage_operand(self, step: AluStep | MulStep, table: Table | None) -> Array:
        is_alu = isinstance(step, AluStep)
        element = self._alu_element if is_alu else self._mul_element
        if step.source is Operand.CHANNEL:
            return self._column(table, "alu" if is_alu else "mul", element)
        if len(set(step.bits)) == 1:
            return from_bits(step.bits[0], element)
        return np.resize(from_bits(step.bits, element), self._dpu.real_channels)

    def _ew_operand(self, step: AluStep | MulStep) -> Array:
        ew = self._dpu.ew
        if ew.operand is None:
            return self._stage_operand(step, None)
        operand = load(ew.operand, self._views)[..., : self._dpu.real_channels]
        if self._is_float:
            return operand
        operand = operand.astype(np.float64, copy=False)
        if ew.converter:
            operand = convert(operand, ew.converter)
        return saturate(operand, 16 if isinstance(step, MulStep) else 32)

    def _apply(self, step: AluStep | MulStep, values: Array, operand: Array) -> Array:
        if isinstance(step, MulStep):
            values = self._multiply(step, values, operand)
        elif step.op in _UNARY:
            _UNARY[step.op](values, out=values)
        else:
            _BINARY[step.op](values, operand, out=values)
        return values if self._is_float else saturate(values, 32)

    def _multiply(self, step: MulStep, values: Array, operand: Array) -> Array:
        products: Array = np.multiply(values, operand, out=None if step.prelu else values)
        if not self._is_float:
            shift: int | Array = step.shift
            if step.shift != step.negative_shift:
                shift = np.where(products < 0, step.negative_shift, step.shift)
            products = shift_right(products, shift)
        return np.where(values < 0, products, values) if step.prelu else products

    def _relu(self, relu: Relu | None, values: Array) -> Array:
        if relu:
            limit = np.inf if relu.limit is None else from_bits(relu.limit, self._alu_element)[0]
            values.clip(0, limit, out=values)
        return values

    def _convert_output(self, values: Array, trap_overflow: bool) -> Array:
        dpu = self._dpu
        if not self._is_float:
            values = convert(values, dpu.converter)
        elif dpu.converter.offset:
            values += dpu.converter.offset
        elements = narrow(values, dpu.output.element, trap_overflow)
        return _lower_exponents(elements, dpu.minus_exp) if dpu.minus_exp else elements


def _lower_exponents(halves: Array, by: int) -> Array:
    """Subtract `by` from each float16's exponent field, as the chip's MINUS_EXP does.

    The field wraps around, and zero is not treated specially. This causes the glitches reported for
    the LUT.
    """
    bits = halves.view(np.uint16)
    lowered = (bits - np.uint16((by % 32) << 10)) & 0x7FFF
    wrapped: Array = (lowered | (bits & 0x8000)).view(np.float16)
    return wrapped

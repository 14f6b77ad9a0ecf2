"""Compiling and running graphs in tests, always with the loader's checks and a strict simulator."""

import functools
import runpy

import numpy as np

import irc
from irc.compiler import bound, compile_once, options_of
from irc.data.arrays import random_inputs
from irc.program.checks import check
from irc.program.outdated import outdated_tasks
from irc.program.templates import families
from tests.reference_data import SHARED


def relative_error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / max(np.linalg.norm(expected), 1e-30)


def run(graph, inputs, **options):
    """The program and its outputs. int8 is kept even where irc.compile would take float16."""
    if options.get("precision") == "int8":
        checked = options_of(options)
        program = compile_once(bound(graph, checked), checked)
    else:
        program = irc.compile(graph, **options)
    check(program)
    assert not outdated_tasks(program)  # which a session would let the simulator run
    with irc.Session(program) as session:
        return program, session.run(inputs)


def matching_program(source, tolerance=3e-3, inputs=None, **options):
    """Compile text or a graph, and require the results of `irc.evaluate`."""
    graph = irc.parse(source) if isinstance(source, str) else source
    inputs = random_inputs(graph.inputs, 1) if inputs is None else inputs
    program, outputs = run(graph, inputs, **options)
    for name, expected in irc.evaluate(graph, inputs).items():
        dtype = graph.outputs[name].dtype
        assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
        if dtype.is_float:
            assert relative_error(dtype.widen(outputs[name]), dtype.widen(expected)) <= tolerance
        else:
            np.testing.assert_array_equal(outputs[name], expected)
    return program


def routes(program):
    return " | ".join(layer.route for layer in program.layers)


def uses_ppu(program):
    return any(int(task.words[-1]) >> 16 & 0xFF == 0x60 for task in program.tasks)


@functools.cache
def _board_limits():
    return runpy.run_path(str(SHARED / "rk3588/board_limits.py"))


def assert_within_board_limits(program):
    """By our own rules and, where the reference data is there, by its reading of the words."""
    assert not outdated_tasks(program)
    for family in families(program.tasks) if SHARED.is_dir() else ():
        words = family.template.words
        assert _board_limits()["violations"](words) == []
        assert set(_board_limits()["suspects"](words)) <= {"depthwise-tensor-operand"}


def compiled_in(precision, graph, target):
    """int8 is calibrated on one random sample."""
    samples = {"calibration": [random_inputs(graph.inputs)]} if precision == "int8" else {}
    return irc.compile(graph, precision=precision, target=target, **samples)

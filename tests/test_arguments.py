"""A public call refuses an argument of the wrong kind, like any other mistake."""

import numpy as np
import pytest

import irc
from irc.options import checked_options
from tests.refusals import rules

TEXT = "graph g(x: float16[1, 8]) { y = Relu(x) return y }"
GRAPH = irc.parse(TEXT)
matches = irc.testing.assert_matches_reference


@pytest.mark.parametrize("wrong", [-1, "a\0b", ["x"], b"x"])
@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (irc.load, "file-read"),
        (irc.Program.load, "file-read"),
        (lambda path: irc.parse(TEXT, path), "file-read"),
        (lambda path: irc.compile(GRAPH, board=path), "file-read"),
        (lambda path: irc.compile(GRAPH, dump_dir=path), "file-write"),
        (lambda graph: irc.evaluate(graph, {}), "not-a-graph"),
        (irc.compile, "not-a-graph"),
        (irc.jit, "not-a-graph"),
        (matches, "not-a-graph"),
        (irc.composite, "unknown-operator"),
        (lambda value: irc.compile(GRAPH, proven_only=value), "option-value"),
        (lambda value: matches(GRAPH, tolerance=value), "option-value"),
        (lambda value: matches(GRAPH, seed=value), "option-value"),
    ],
)
def test_an_argument_of_the_wrong_kind(call, rule, wrong):
    assert rules(call, wrong) == [rule]


def test_a_truth_is_no_number_of_cores():
    assert rules(irc.compile, GRAPH, cores=True) == ["option-value"]


def test_jit_checks_its_device_before_it_compiles():
    assert rules(irc.jit, GRAPH, device="simulater") == ["unknown-device"]


def test_choices_may_be_in_any_case():
    options = checked_options(precision="TF32", target="Rocket", ranges="MSE")
    assert (options.precision, options.target, options.ranges) == ("tf32", "rocket", "mse")


def test_an_empty_path_is_not_the_current_folder():
    assert rules(irc.compile, GRAPH, dump_dir="") == ["file-write"]


def test_a_collection_is_no_device_and_no_address():
    assert rules(irc.Session, irc.compile(GRAPH), np.zeros(2)) == ["unknown-device"]
    assert rules(irc.runtime.Simulator, np.zeros(16, np.uint8), base=[1]) == ["bad-memory"]

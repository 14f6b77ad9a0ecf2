"""The Conv3D specification's cases, for the tests of the operator and of the text."""

import json

import pytest

from tests.reference_data import SHARED, needs_shared

_FILE = SHARED / "conv3d" / "cases.jsonl"
_CASES = [json.loads(line) for line in _FILE.read_text().splitlines()] if _FILE.exists() else []
INPUTS = ("x", "filter", "bias", "offset_w")


def each_case(test):
    return needs_shared(pytest.mark.parametrize("case", _CASES, ids=lambda c: c["name"])(test))

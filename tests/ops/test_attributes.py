import json
import subprocess
import sys

import numpy as np
import pytest

from irc.ops import Cast, Conv3D, LeakyRelu
from irc.ops.registry import decode_op, encode_op
from irc.tensor import DType, Format
from tests.reference_data import ROOT
from tests.refusals import rules


def test_numpy_values_become_plain_ones():
    op = Conv3D(strides=np.arange(5), groups=np.int8(2), data_format=Format.NCDHW)
    assert (
        repr(op.attributes()) == "{'strides': (0, 1, 2, 3, 4), 'groups': 2, 'data_format': 'NCDHW'}"
    )
    assert Cast(dtype=np.float16).dtype is Cast(dtype="half").dtype is DType.FLOAT16


@pytest.mark.parametrize(
    "attributes",
    [
        {"groups": 1.0},
        {"groups": True},
        {"groups": None},
        {"pads": "1"},
        {"pads": [[1]]},
        {"padding": 1},
    ],
)
def test_wrong_types(attributes):
    assert rules(Conv3D, **attributes) == ["attribute-type"]


def test_all_errors_of_a_call_come_together():
    assert rules(Conv3D, group=2, pads=[0.5]) == ["unknown-attribute", "attribute-type"]
    assert rules(Conv3D, [1, 1, 1, 1, 1]) == ["unknown-attribute"]


@pytest.mark.parametrize(
    "op",
    [
        Conv3D(strides=[1, 2, 3, 4, 1], padding="SAME"),
        Cast(dtype="bf16"),
        LeakyRelu(negative_slope=float("-inf")),
        LeakyRelu(negative_slope=float("nan")),
    ],
)
def test_operators_survive_strict_json(op):
    _, attributes = encode_op(op)
    assert type(op)(**json.loads(json.dumps(attributes, allow_nan=False))) == op


def test_decoding_refuses_what_it_does_not_know():
    assert rules(decode_op, "npu.Absent", {}) == ["unknown-operator"]
    assert rules(decode_op, "Const", {"source": [1]}) == ["attribute-type", "missing-attribute"]


def test_decoding_loads_none_of_the_compiler():
    program = """if True:
        import sys
        from irc.ops.registry import decode_op
        decode_op("Cast", {"dtype": "int8"})
        assert not {"lark", "networkx", "onnx"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)

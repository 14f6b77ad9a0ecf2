import json

import numpy as np

from irc import hifloat8
from tests.reference_data import SHARED, needs_shared

CODES = np.arange(256, dtype=np.uint8)


def test_every_code_survives_a_round_trip():
    np.testing.assert_array_equal(hifloat8.encode(hifloat8.decode(CODES)), CODES)


@needs_shared
def test_agrees_with_the_published_tables():
    tables = json.loads((SHARED / "conv3d" / "hifloat8.json").read_text())
    np.testing.assert_array_equal(hifloat8.decode(CODES), [float(v) for v in tables["decode"]])
    bits = np.array([int(case["bits"], 16) for case in tables["encode"]], np.uint32)
    with np.errstate(invalid="ignore"):
        codes = hifloat8.encode(bits.view(np.float32))
    assert codes.tolist() == [case["code"] for case in tables["encode"]]

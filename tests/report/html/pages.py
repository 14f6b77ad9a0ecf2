"""Small compilations to report on."""

import irc
from irc.compiler import compile_with
from irc.options import checked_options

RESIDUAL = """graph residual(x: float32[1, 64, 4, 28, 28] NCDHW) {
  w = Const(seed=1) : float32[64, 64, 3, 3, 3] NCDHW
  v = Const(seed=2) : float32[64, 64, 1, 1, 1] NCDHW
  wide = Conv3D(x, w, strides=[1, 1, 1, 1, 1], pads=[1], data_format="NCDHW")
  point = Conv3D(wide, v, strides=[1, 1, 1, 1, 1], pads=[0], data_format="NCDHW")
  sum = Add(point, wide)
  y = Softmax(sum)
  return y
}"""

ACCURACY = [
    {
        "name": "wide",
        "operator": "Conv3D",
        "effect": 0.03,
        "alone": 0.0123,
        "accumulated": 0.5,
        "clipped": 0.0,
    },
    {
        "name": "sum",
        "operator": "Add",
        "effect": 0.004,
        "alone": 0.2,
        "accumulated": float("inf"),
        "clipped": 1e-3,
    },
]


def compiled(source, **options):
    """The program and the records of its passes."""
    graph = irc.parse(source) if isinstance(source, str) else source
    records = []
    return compile_with(graph, checked_options(**options), observe=records.append), records

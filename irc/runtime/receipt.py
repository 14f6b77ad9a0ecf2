"""Detects whether a job under the `rocket` driver ran to its end.

That driver reports neither a dropped job nor a hang: the wait succeeds, and the output is
untouched. So irc ends each job with a tiny task, the *receipt*, which overwrites a marker with the
sum of two vectors. The marker has a page of its own, because earlier tasks may also write to the
job's real output.
"""

import numpy as np

from irc.npu.cubes import Grid
from irc.npu.encoder import encode
from irc.npu.pipeline import Combine, Operation, Pipeline
from irc.npu.tasks import ElementwiseSpec, Port
from irc.program.steps import Task
from irc.tensor import Array, DType

_GRID = Grid.dense(DType.FLOAT16, surfaces=1, height=1, width=4)
_CONTENTS = {Port.INPUT: 1, Port.OPERAND: 2, Port.OUTPUT: -1}
_SUM = 3
SIZE = len(_CONTENTS) * _GRID.nbytes


def task(address: int) -> Task:
    spec = ElementwiseSpec(_GRID, _GRID, Pipeline(ew=Combine(Operation.ADD, _GRID)))
    places = {port: address + row * _GRID.nbytes for row, port in enumerate(_CONTENTS)}
    return Task(0, "receipt", encode(spec).filled(places), (), 0)


def blank(page: Array) -> None:
    _vectors(page).T[:] = list(_CONTENTS.values())


def is_signed(page: Array) -> bool:
    return bool((_vectors(page)[-1] == _SUM).all())


def _vectors(page: Array) -> Array:
    return page[:SIZE].view(np.float16).reshape(len(_CONTENTS), -1)

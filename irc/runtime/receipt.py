"""Proof that a `rocket` job ran to its end.

That driver reports neither a dropped job nor a hang: the wait succeeds, with the output untouched.
A marker in the job's own output would not do, since earlier tasks may use those bytes too. So each
job ends in one more task, which adds two vectors over a marker in a page of its own.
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

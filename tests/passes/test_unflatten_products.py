import pytest

import irc
from irc import ops
from tests.compiling import matching_program
from tests.passes.sketches import Sketch


def dense(sketch, x, columns):
    rows = sketch.reshape(x, -1, x.type.shape[-1])
    product = sketch.add(ops.MatMul(), rows, sketch.weights(x.type.shape[-1], columns))
    y = sketch.reshape(product, *x.type.shape[:-1], columns)
    return sketch.add(ops.Add(), y, sketch.weights(columns))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("dims", [(5,), (4, 5), (1, 5), (3, 4, 5)])
def test_dense_layers_on_a_map_are_a_task_each(batch, dims):
    sketch = Sketch((batch, *(1, *dims)[-max(2, len(dims)) :], 3))
    y = sketch.reshape(sketch.conv(sketch.x, 16), batch, *dims, 16)
    y = dense(sketch, sketch.add(ops.Relu(), dense(sketch, y, 32)), 8)
    graph = sketch.returning(sketch.conv(sketch.reshape(y, *sketch.x.type.shape[:-1], 8), 4))
    summary = irc.compile(graph).summary()
    assert (summary["host_steps"], summary["tasks"]) == ([], 4)
    irc.testing.assert_matches_reference(graph)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_flattened_map_is_read_in_place(batch, channels_last):
    sketch = Sketch((batch, 4, 5, 3))
    y = sketch.add(ops.Relu(), sketch.conv(sketch.x, 12))
    rows = sketch.reshape(y if channels_last else sketch.transpose(y, 0, 3, 1, 2), batch, 240)
    graph = sketch.returning(sketch.add(ops.MatMul(), rows, sketch.weights(240, 10)))
    program = matching_program(graph)
    assert {program.layers[task.layer].operator for task in program.tasks} == {"npu.Conv2D"}

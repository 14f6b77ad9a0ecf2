from hypothesis import given, settings
from hypothesis import strategies as st

from irc.report.html.lanes import lay_out


@st.composite
def graphs(draw):
    return [
        sorted(draw(st.sets(st.integers(0, node - 1), max_size=3))) if node else []
        for node in range(draw(st.integers(0, 25)))
    ]


@settings(max_examples=150)
@given(graphs())
def test_following_the_lines_gives_the_graph_back(operands):
    found, carried = {}, {}
    for column in lay_out(operands):
        lanes = [*column.nodes.values(), *column.wires.values()]
        assert len(lanes) == len(set(lanes))
        arriving = {lane: [] for lane in lanes}
        for source, target in column.edges:
            arriving[target].append(carried[source])
        carried = {}
        for lane in column.wires.values():
            [carried[lane]] = arriving[lane]
        for node, lane in column.nodes.items():
            found[node], carried[lane] = sorted(arriving[lane]), node
    assert found == dict(enumerate(operands))


def test_a_skip_passes_under_the_main_line():
    columns = lay_out([[], [0], [1], [0, 2]])
    assert [column.nodes for column in columns] == [{0: 0}, {1: 0}, {2: 0}, {3: 0}]
    assert [column.wires for column in columns] == [{}, {0: 1}, {0: 1}, {}]


def test_an_input_stands_just_before_its_first_use():
    assert [list(column.nodes) for column in lay_out([[], [], [0], [2], [1, 3]])] == [
        [0],
        [2],
        [3, 1],
        [4],
    ]

import ml_dtypes
import numpy as np
import pytest

import irc
from irc.ir.save import WeightStore, save
from tests.refusals import rules

WEIGHTS = np.arange(600, dtype=np.float32).reshape(20, 30)


@pytest.fixture
def graph():
    b = irc.Builder("g")
    arrays = {
        "w": WEIGHTS,
        "same": np.asfortranarray(WEIGHTS),
        "brain": WEIGHTS.astype(ml_dtypes.bfloat16),
        "zeros": np.zeros(1000, np.float32),
        "small": WEIGHTS[0],
    }
    return b.build(*(b.const(name, array) for name, array in arrays.items()))


def test_weights_go_beside_the_text_and_move_with_it(graph, tmp_path):
    (tmp_path / "a").mkdir()
    save(graph, tmp_path / "a" / "g.ir")
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert (moved / "g.ir").stat().st_size < 1000
    assert irc.load(moved / "g.ir") == graph


def test_a_store_holds_each_constant_once(graph, tmp_path):
    store = WeightStore(tmp_path / "weights")
    save(graph, tmp_path / "first.ir", store)
    save(irc.load(tmp_path / "first.ir"), tmp_path / "second.ir", store)
    assert len(list(store.folder.iterdir())) == 2
    assert irc.load(tmp_path / "second.ir") == graph


def test_a_saved_graph_needs_none_of_its_sources_files(tmp_path):
    np.savez(tmp_path / "w.npz", large=WEIGHTS, small=WEIGHTS[0])
    text = """graph g() {
      a = Const(file="w.npz", key="large") b = Const(file="w.npz", key="small") return a, b }"""
    graph = irc.parse(text, tmp_path / "source.ir")
    save(graph, tmp_path / "g.ir")
    (tmp_path / "w.npz").unlink()
    assert irc.load(tmp_path / "g.ir") == graph


def test_a_failed_save_leaves_nothing(graph, tmp_path):
    assert rules(save, graph, tmp_path / "absent" / "g.ir") == ["file-write"]
    assert not list(tmp_path.iterdir())

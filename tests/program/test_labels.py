import numpy as np
import pytest

from irc.program.labels import Labels


@pytest.mark.parametrize("seed", range(3))
def test_labels_match_an_array_of_bytes(seed, monkeypatch):
    monkeypatch.setattr("irc.program.labels._LONGEST_BLOCK", 4)
    rng, labels, expected = np.random.default_rng(seed), Labels(), [None] * 400
    for _ in range(400):
        low, label = int(rng.integers(300)), [None, "a", "b", "c"][rng.integers(4)]
        high = low + int(rng.choice([1, 2, 3, 5, 90], p=[0.4, 0.3, 0.2, 0.08, 0.02]))
        labels.paint(low, high, label)
        expected[low:high] = [label] * (high - low)
        start, stop = sorted(rng.integers(400, size=2).tolist())
        found = [each for a, b, each in labels.stretches(start, stop) for _ in range(a, b)]
        assert found == expected[start:stop]


def test_no_insertion_moves_more_than_one_short_block():
    """One list of all the edges made the dataflow proof quadratic in a strided write's runs."""
    labels = Labels()
    for start in range(20000, 0, -2):
        labels.paint(start, start + 1, "a")
    assert max(len(edges) for edges, _ in labels._blocks) <= 512

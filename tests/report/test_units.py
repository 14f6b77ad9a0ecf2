import pytest

from irc.report.text import count, duration, plural, share, size


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        (duration(0), "0 µs"),
        (duration(20.14), "20.1 µs"),
        (duration(999.6), "1 ms"),
        (duration(43_708.9), "43.7 ms"),
        (duration(5e9), "5,000 s"),
        (size(1000), "1,000 B"),
        (size(1024), "1 KiB"),
        (size(70_458_112), "67.2 MiB"),
        (count(40_696_348_672), "40.7 G"),
        (share(0), "0%"),
        (share(1e-5), "<0.1%"),
        (share(0.048), "4.8%"),
        (share(0.0999), "10%"),
        (plural(1, "batch"), "1 batch"),
        (plural(1200, "batch"), "1,200 batches"),
        (plural(0, "op"), "0 ops"),
    ],
)
def test_spelling(got, expected):
    assert got == expected

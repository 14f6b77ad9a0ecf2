"""The capacity of the CBUF, the 384 KiB convolution buffer that features and weights share."""

from irc.npu.weights import kernel_group
from irc.tensor import DType, ceil_div

BANKS = 12
BANK_BYTES = 32768
ENTRY_ATOMS = 4
BANK_ENTRIES = 512
MAX_KERNEL_BYTES = 32768  # No source has tested a larger kernel.
MAX_ROWS = 976  # The 10-bit field FEATURE_GRAINS must hold rows + kernel height + padding.
_LAST_ROW_ENTRY = 2047  # the largest offset in a row, in entries, at which channels can start


def row_entries(width: int, surfaces: int) -> int:
    """Return the number of CBUF entries that one row of features takes.

    The formula does not hold if the surfaces leave a remainder of 3, which irc never produces.
    """
    assert surfaces % ENTRY_ATOMS != 3
    return ceil_div(width * surfaces, ENTRY_ATOMS)


def widest_row(surfaces: int) -> int:
    """Return the widest row, in pixels, that the CBUF can address for this many surfaces.

    A row holds the first entry of every pixel, then the second entry of every pixel, and so on.

    The offset at which the last entries start has 11 bits, and wraps. 256 float16 channels are 32
    surfaces, or 8 entries, so the offset is 7 x width, and the width at most 292.
    """
    return _LAST_ROW_ENTRY // max(1, ceil_div(surfaces, ENTRY_ATOMS) - 1)


def rows_that_fit(width: int, surfaces: int, weight_banks: int) -> int:
    """Return how many feature rows fit in the CBUF banks that the weights leave free."""
    if width > widest_row(surfaces):
        return 0
    return min(MAX_ROWS, (BANKS - weight_banks) * BANK_ENTRIES // row_entries(width, surfaces))


def resident_banks(weight_bytes: int) -> int:
    """Return the number of banks that hold all of a task's weights, so that they can be reused."""
    return ceil_div(weight_bytes, BANK_BYTES)


def streaming_banks(dtype: DType, kernel_bytes: int) -> int:
    """Return the fewest banks through which kernels of this size can stream without a hang."""
    return ceil_div(kernel_group(dtype) * kernel_bytes, BANK_BYTES) + 1

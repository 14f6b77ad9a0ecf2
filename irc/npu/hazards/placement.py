"""Checks the addresses of a task's operands for bounds, alignment and overlap."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace

from irc.diagnostics import Diagnostic
from irc.npu.decode import ATOM, DecodedTask
from irc.npu.decode.conv import Pixels
from irc.npu.decode.refusals import Rule
from irc.npu.footprint import Access, accesses_of

OUTSIDE = Rule("outside-buffer", "Each operand, and the output, must lie inside one buffer.")
PACKED_END = Rule(
    "packed-row-end",
    "Packed pixels are fetched to the end of the last padded row, which hangs the core on a page "
    "that is not mapped: their buffer must hold DATA_ENTRIES pixels.",
)
UNALIGNED = Rule("address-alignment", "Addresses are multiples of 16.")
OVERLAP = Rule(
    "output-overlap",
    "The output shares no byte with an operand, or with itself: the chip writes while it reads.",
)


class Extents:
    """The buffers of an address space. `sizes` maps each buffer's address to its size."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self._sizes = dict(sizes)
        self._addresses = sorted(sizes)

    def holding(self, access: Access) -> int | None:
        """Return the address of the buffer that contains the whole access, or None if none does."""
        below = bisect_right(self._addresses, access.low)
        address = self._addresses[below - 1] if below else None
        if address is None or access.high > address + self._sizes[address]:
            return None
        return address


def describe(access: Access) -> str:
    verb = "writes" if access.writes else "reads"
    return f"{access.register} {verb} from {access.low:#x} up to {access.high:#x}"


def misplacements(task: DecodedTask, extents: Extents) -> Iterator[Diagnostic]:
    accesses, conv = accesses_of(task), task.body.conv
    pixels = conv.features if conv and isinstance(conv.features, Pixels) else None
    outside = [access for access in accesses if extents.holding(access) is None]
    for access in outside:
        yield OUTSIDE.broken(describe(access))
    for index, access in enumerate(() if outside else accesses):
        if access.start % ATOM:
            yield UNALIGNED.broken(f"{access.register} is {task.addresses[access.register]:#x}")
        if pixels and access.register is pixels.walk.register:
            fetch = replace(access, run=pixels.fetched, repeats=())
            if extents.holding(fetch) is None:
                yield PACKED_END.broken(describe(fetch))
        if access.writes:
            if access.overlaps_itself():
                yield OVERLAP.broken(f"{describe(access)}, some bytes twice")
            for other in filter(access.overlaps, accesses[:index]):
                yield OVERLAP.broken(f"{describe(access)} and {describe(other)}")

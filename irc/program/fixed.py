"""Finds the host steps that need to run only once when some inputs never change."""

from collections.abc import Collection

from irc.diagnostics import error, listing, suggestion
from irc.program.contents import Contents
from irc.program.steps import Compute, Pack, PackWeights, RegionKind, operands


def fixed_steps(program: Contents, fixed: Collection[str]) -> set[int]:
    """Return the indices of the steps that depend only on the `fixed` inputs and on constants.

    A packing step counts only if it writes to the region of inputs. The buffers there are all live
    before the first task, so none shares its bytes with another, and they keep their contents.
    """
    timed = program.stepping.tracks if program.stepping else {}
    allowed = [name for name in program.inputs if name not in timed]
    for name in fixed:
        if name not in allowed:
            hint = suggestion(str(name), allowed) or f"; those are: {listing(allowed, 'and')}"
            raise error(
                "input-name",
                f"{name} cannot be fixed, as only inputs without a time axis can{hint}",
            )
    known, positions = {*fixed, *program.host_constants}, set()
    for position, step in enumerate(program.steps):
        if isinstance(step, Compute | Pack | PackWeights) and known.issuperset(operands(step)):
            known.add(step.value)
            region = step.address and program.regions[step.address.region]
            positions.update([position] if not region or region.kind is RegionKind.INPUTS else [])
    return positions

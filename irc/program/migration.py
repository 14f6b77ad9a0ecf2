"""Upgrades the manifest of an older `.npu` file to the current format.

Version 1 did not record the chip, or the kernel and result type of a `compute` step. Its packs and
unpacks had no `copy`, so moves and casts were separate steps. The reader fuses those steps after it
has checked them.
"""

from typing import Any

import msgspec

from irc.ops.registry import operator_named
from irc.program import schema
from irc.program.kernels import kernel_of


class _Step(msgspec.Struct):
    type: str
    operator: str = ""
    layer: schema.Count = 0


class _Layer(msgspec.Struct):
    result: Any


class _Manifest(msgspec.Struct):
    """The parts of version 1 that the migration reads."""

    steps: list[_Step]
    layers: list[_Layer]


def from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    old = msgspec.convert(manifest, _Manifest)

    def added(step: _Step) -> dict[str, Any]:
        if step.type != "compute" or step.layer >= len(old.layers):
            return {}
        kernel = kernel_of(operator_named(step.operator))
        return {"kernel": kernel.value, "result": old.layers[step.layer].result}

    steps = [step | added(known) for step, known in zip(manifest["steps"], old.steps, strict=True)]
    return manifest | {"chip": schema.CHIP, "steps": steps}

"""What a user asks of a compilation, as the passes and the code generator see it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from irc.tensor import Array, Shape, Spelled

ADDRESS_WINDOW = 1 << 32


class Precision(Spelled):
    """How the float32 parts of a graph compute."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "tf32"
    INT8 = "int8"


class Target(Spelled):
    """The kernel driver that a program is made for."""

    RKNPU = "rknpu"
    ROCKET = "rocket"


@dataclass(frozen=True)
class ImageInput:
    """An input fed as uint8 pixels, channels last; the graph sees `(pixel - mean) / std`."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Options:
    precision: Precision = Precision.FLOAT16
    target: Target = Target.RKNPU
    cores: int = 1
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    images: Mapping[str, ImageInput] = field(default_factory=dict)
    calibration: Iterable[Mapping[str, Array]] | None = None
    proven_only: bool = False
    board_modes: Mapping[str, bool] = field(default_factory=dict)  # mode -> passed its self-test
    address_window: int = ADDRESS_WINDOW

    @property
    def cores_per_layer(self) -> int:
        """Under rocket cores share no buffers, so each takes whole inputs of a stream instead."""
        return self.cores if self.target is Target.RKNPU else 1

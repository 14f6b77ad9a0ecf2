"""The options of a compilation, validated into the form that passes and code generation use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral, Real
from typing import Any, TypeAlias

import numpy as np

from irc.data.files import PathLike
from irc.diagnostics import error, listing, suggestion
from irc.tensor import Array, DType, NamedEnum, Shape

CORES = 3
# The NPU's addresses have 32 bits. 256 MiB of that space is reserved for the commands.
ADDRESS_WINDOW = (1 << 32) - (256 << 20)
# Each region is one driver buffer, and the drivers cannot allocate one of 2 GiB.
MAX_REGION_BYTES = 3 << 29
_LEAST_WINDOW = 1 << 16
_LONGEST_STEP = 1 << 20

Calibration: TypeAlias = Iterable[Mapping[str, Any]] | PathLike


class Place(NamedEnum):
    NPU = "npu"
    HOST = "host"
    EDGE = "edge"  # The node runs on the host as part of packing an input or unpacking an output.


class Precision(NamedEnum):
    """The number format in which the NPU computes a graph's float32 operators."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "tf32"
    INT8 = "int8"


class RangeMethod(NamedEnum):
    """How calibration derives a tensor's quantization range from the values that it observed."""

    MINMAX = "minmax"
    PERCENTILE = "percentile"
    MSE = "mse"


class Driver(NamedEnum):
    """The kernel driver that a program is compiled for."""

    RKNPU = "rknpu"
    ROCKET = "rocket"


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class ImageInput:
    """Declares that an input is fed as channels-last uint8 pixels, normalized by the program.

    The graph receives `(pixel - mean) / std`. `channel_axis` is the channel axis of the graph's own
    input; by default it is the axis that the first layer treats as channels. With `order="BGR"` the
    pixels come with their colours reversed, as OpenCV gives them; `mean` and `std` keep the model's
    order.
    """

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channel_axis: int | None = None
    order: str = "RGB"

    def __post_init__(self) -> None:
        if not (isinstance(self.order, str) and self.order in ("RGB", "BGR")):
            raise error("option-value", f"an image's order must be RGB or BGR, not {self.order!r}")
        if self.channel_axis is not None:
            if not _is_whole(self.channel_axis):
                message = f"an image's channel_axis must be an integer, not {self.channel_axis!r}"
                raise error("option-value", message)
            object.__setattr__(self, "channel_axis", int(self.channel_axis))
        for name, given in (("mean", self.mean), ("std", self.std)):
            try:
                values: Array = np.array(given, float).reshape(-1)
            except (TypeError, ValueError):
                values = np.array([np.nan])
            if not np.isfinite(values).all() or (name == "std" and not values.all()):
                message = f"an image's {name} must be finite numbers, and no std 0, not {given!r}"
                raise error("option-value", message)
            object.__setattr__(self, name, tuple(values.tolist()))


@dataclass(frozen=True)
class Options:
    precision: Precision = Precision.FLOAT16
    target: Driver = Driver.RKNPU
    cores: int = 1
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    images: Mapping[str, ImageInput] = field(default_factory=dict)
    calibration: Calibration | None = None
    has_other_shapes: bool = False  # If so, calibration skips the samples of the other shapes.
    max_error: float | None = None  # None selects the precision's default; see `error_budget`.
    ranges: RangeMethod | None = None  # None lets each value's measured effect decide.
    # The user gives name patterns. Before the passes run, they are replaced by the matching nodes'
    # names.
    keep_float: frozenset[str] = frozenset()
    keep_float32: frozenset[str] = frozenset()  # These are patterns too, as in `keep_float`.
    # Calibration reports its progress by calling this.
    progress: Callable[[int, int | None], None] = lambda done, total: None
    proven_only: bool = False
    # For each hardware mode in the board's profile, whether it passed the self-test.
    board_modes: Mapping[str, bool] = field(default_factory=dict)
    address_window: int = ADDRESS_WINDOW
    dump_changed: bool = False
    step: int | None = None
    time_axis: Mapping[str, int] | int = field(default_factory=dict)
    sliding: bool = False
    # For each input that carries state, the output that gives its next value.
    states: Mapping[str, str] = field(default_factory=dict)

    @property
    def error_budget(self) -> float:
        """The relative L2 error that each output may have."""
        is_coarse = self.precision in (Precision.INT8, Precision.BFLOAT16)
        return self.max_error or (0.05 if is_coarse else 0.01)

    @property
    def bgr_inputs(self) -> tuple[str, ...]:
        return tuple(name for name, image in self.images.items() if image.order == "BGR")

    @property
    def cores_per_layer(self) -> int:
        """The number of cores that share one layer.

        It is 1 with rocket, whose cores share no buffers.
        """
        return self.cores if self.target is Driver.RKNPU else 1

    @cached_property
    def widened(self) -> "Options":
        """These options with the precision set to tf32, for a node that must stay in float32."""
        return replace(self, precision=Precision.TF32)

    def computes_in_float16(self, dtype: DType) -> bool:
        """Whether the NPU computes values that are declared as `dtype` in float16."""
        narrows = self.precision in (Precision.FLOAT16, Precision.INT8)
        return dtype is DType.FLOAT16 or (dtype is DType.FLOAT32 and narrows)


def checked_options(**given: Any) -> Options:
    """Validate a user's option values and return them as `Options`. None selects the default."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, kind in (("precision", Precision), ("target", Driver), ("ranges", RangeMethod)):
        if name not in given:
            continue
        choices: list[NamedEnum] = list(kind)
        spelling = str(given[name])
        given[name] = kind.named(spelling)
        if given[name] is None:
            message = f"{name} must be {listing(choices)}, not {spelling!r}"
            raise error("option-value", message + suggestion(spelling, choices))
    for name, low, high in (("cores", 1, CORES), ("address_window", _LEAST_WINDOW, 1 << 32)):
        value = given.get(name, getattr(Options, name))
        if not (_is_whole(value) and low <= int(value) <= high):
            raise error("option-value", f"{name} must be from {low} to {high}, not {value!r}")
        given[name] = int(value)
    for name in ("proven_only", "sliding", "dump_changed"):
        if not isinstance(value := given.get(name, False), bool | np.bool_):
            raise error("option-value", f"{name} must be True or False, not {value!r}")
    budget = given.get("max_error", 1)
    if isinstance(budget, bool) or not (isinstance(budget, Real) and float(budget) > 0):
        raise error("option-value", f"max_error must be a ratio above 0, or inf, not {budget!r}")
    images = given.get("images", {})
    if not (
        isinstance(images, Mapping) and all(isinstance(i, ImageInput) for i in images.values())
    ):
        raise error("option-value", "images must map names to irc.ImageInput(mean, std)")
    for name in ("keep_float", "keep_float32"):
        kept = given.get(name, ())
        kept = list(kept) if isinstance(kept, Iterable) and not isinstance(kept, str) else [kept]
        if not all(isinstance(layer, str) for layer in kept):
            raise error("option-value", f"{name} must be names of layers, not {kept!r}")
        given[name] = frozenset(kept)
    return Options(**given | _checked_stepping(given))


def _checked_stepping(given: Mapping[str, Any]) -> dict[str, Any]:
    step, axes, states = given.get("step"), given.get("time_axis", {}), given.get("states", {})
    if step is not None and not (_is_whole(step) and 1 <= step <= _LONGEST_STEP):
        raise error(
            "option-value", f"step must be from 1 to {_LONGEST_STEP:,} frames, not {step!r}"
        )
    if not (_is_whole(axes) or _maps_names(axes, _is_whole)):
        raise error("option-value", f"time_axis must map input names to axes, not {axes!r}")
    if not _maps_names(states, lambda name: isinstance(name, str)):
        raise error("option-value", f"states must map input names to output names, not {states!r}")
    if step is None and (axes != {} or given.get("sliding")):
        raise error("option-value", "time_axis and sliding need a step (--step N, or step=)")
    if states and given.get("sliding"):
        raise error(
            "option-value", "sliding cannot be used with states, as such a graph is one step"
        )
    axes = int(axes) if _is_whole(axes) else {name: int(axis) for name, axis in axes.items()}
    return {"step": step and int(step), "time_axis": axes, "states": dict(states)}


def _maps_names(given: object, fits: Callable[[object], bool]) -> bool:
    return isinstance(given, Mapping) and all(isinstance(k, str) and fits(given[k]) for k in given)

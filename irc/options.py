"""What a user asks of a compilation, as the passes and the code generator see it."""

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
# Of the 32-bit address space, some is left for the commands themselves.
ADDRESS_WINDOW = (1 << 32) - (256 << 20)
# Each region is one buffer, and the drivers cannot make one of 2 GiB.
MAX_REGION_BYTES = 3 << 29
_LEAST_WINDOW = 1 << 16
_LONGEST_STEP = 1 << 20

Calibration: TypeAlias = Iterable[Mapping[str, Any]] | PathLike


class Place(NamedEnum):
    NPU = "npu"
    HOST = "host"
    EDGE = "edge"  # on the host, but only converting the layout of an input or an output


class Precision(NamedEnum):
    """How the float32 parts of a graph compute."""

    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "tf32"
    INT8 = "int8"


class RangeMethod(NamedEnum):
    """How calibration turns the values that it has seen into a range."""

    MINMAX = "minmax"
    PERCENTILE = "percentile"
    MSE = "mse"


class Driver(NamedEnum):
    """The kernel driver that a program is made for."""

    RKNPU = "rknpu"
    ROCKET = "rocket"


Target = Driver  # its name in the first release; the passes' target is `irc.ir.target.Target`


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


@dataclass(frozen=True)
class ImageInput:
    """An input fed as uint8 pixels, channels last; the graph sees `(pixel - mean) / std`.

    `channel_axis` is where the graph's own input has the channels. By default it is the axis that
    the first layer takes for them. With `order="BGR"` the pixels come with their colours reversed,
    as OpenCV gives them; `mean` and `std` keep the model's order.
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
    max_error: float | None = None  # None leaves it to the precision; see `error_budget`
    ranges: RangeMethod = RangeMethod.MINMAX
    keep_float: frozenset[str] = frozenset()  # patterns; for the passes, the origins that match
    keep_float32: frozenset[str] = frozenset()  # likewise
    progress: Callable[[int, int | None], None] = lambda done, total: None  # of calibration
    proven_only: bool = False
    board_modes: Mapping[str, bool] = field(default_factory=dict)  # mode -> passed its self-test
    address_window: int = ADDRESS_WINDOW
    dump_changed: bool = False
    step: int | None = None
    time_axis: Mapping[str, int] | int = field(default_factory=dict)
    sliding: bool = False
    states: Mapping[str, str] = field(default_factory=dict)  # input -> the output that it takes

    @property
    def error_budget(self) -> float:
        """The relative L2 error that each output may have."""
        is_coarse = self.precision in (Precision.INT8, Precision.BFLOAT16)
        return self.max_error or (0.05 if is_coarse else 0.01)

    @property
    def cores_per_layer(self) -> int:
        """Under rocket cores share no buffers, so each takes whole inputs of a stream instead."""
        return self.cores if self.target is Driver.RKNPU else 1

    @cached_property
    def widened(self) -> "Options":
        """The options for a node that must stay in float32."""
        return replace(self, precision=Precision.TF32)

    def computes_in_float16(self, dtype: DType) -> bool:
        """Whether values declared as `dtype` are float16 on the NPU, where all its units work."""
        narrows = self.precision in (Precision.FLOAT16, Precision.INT8)
        return dtype is DType.FLOAT16 or (dtype is DType.FLOAT32 and narrows)


def checked_options(**given: Any) -> Options:
    """The options that a user gave, where None asks for the default."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, kind in (("precision", Precision), ("target", Driver), ("ranges", RangeMethod)):
        choices: list[NamedEnum] = list(kind)
        spelling = str(given.get(name, choices[0]))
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
        raise error("option-value", "a graph with states is its own step, so nothing in it slides")
    axes = int(axes) if _is_whole(axes) else {name: int(axis) for name, axis in axes.items()}
    return {"step": step and int(step), "time_axis": axes, "states": dict(states)}


def _maps_names(given: object, fits: Callable[[object], bool]) -> bool:
    return isinstance(given, Mapping) and all(isinstance(k, str) and fits(given[k]) for k in given)

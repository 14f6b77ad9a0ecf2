"""Declares and parses the command-line flags that several commands share."""

import inspect
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from irc.diagnostics import IrcError, error
from irc.options import ImageInput
from irc.tensor import Shape

Model = Annotated[Path, Argument(metavar="FILE", help="A .ir, .onnx or .pt2 file.", readable=False)]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="The seed of random inputs.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write an HTML report.")]
# These flags take effect while the model is loaded.
READING_FLAGS = ("--shape", "--start", "--cut", "--const")
IMAGE_FLAGS = ("--image", "--channel-axis", "--bgr")
STEP_FLAGS = ("--step", "--time-axis", "--sliding", "--state")
DEVICE = "simulator, rocket, rknpu, or auto for the driver that the board has."


def usage(message: str) -> IrcError:
    return error("usage", message)


def _option(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel="Compiling", show_default=False)


Shapes = Annotated[
    list[str] | None, _option("NAME=1,3,8", "The dims of an input. Repeat it for several.")
]
Starts = Annotated[list[str] | None, _option("NAME", "Begin at this value, and make it an input.")]
Cuts = Annotated[list[str] | None, _option("NAME", "Stop at this value, and make it an output.")]
Consts = Annotated[
    list[str] | None, _option("NAME=VALUE", "Fix an input: a number, a JSON list or a .npy file.")
]


def shapes_from(items: Shapes) -> dict[str, Shape]:
    return _by_name("--shape", "NAME=1,3,8", items or (), _dims)


def constants_from(items: Consts) -> dict[str, Any]:
    return _by_name("--const", "NAME=16000, NAME=[1,2] or NAME=FILE.npy", items or (), _constant)


@dataclass(frozen=True)
class CompileFlags:
    precision: Annotated[
        str | None, _option("NAME", "For float32: float16 (default), bfloat16, tf32 or int8.")
    ] = None
    target: Annotated[str | None, _option("DRIVER", "rknpu (default) or rocket.")] = None
    cores: Annotated[int | None, _option("N", "1 (default), 2 or 3.")] = None
    shape: Shapes = None
    start: Starts = None
    cut: Cuts = None
    const: Consts = None
    image: Annotated[
        list[str] | None,
        _option("NAME=MEAN/STD", "Feed an input as uint8 pixels, channels last."),
    ] = None
    channel_axis: Annotated[
        list[str] | None,
        _option("NAME=AXIS", "For --image: where the model's input has its channels."),
    ] = None
    bgr: Annotated[
        list[str] | None, _option("NAME", "For --image: the pixels are BGR, as OpenCV gives them.")
    ] = None
    calibration: Annotated[
        Path | None, _option("PATH", "Typical inputs: a folder, or a stacked array.")
    ] = None
    max_error: Annotated[
        float | None, _option("E", "Each output's relative error: 0.01, or 0.05 in int8. Or inf.")
    ] = None
    keep_float: Annotated[
        list[str] | None, _option("LAYER", "For int8: a layer, or a pattern, to keep in float16.")
    ] = None
    keep_float32: Annotated[
        list[str] | None, _option("LAYER", "A layer, or a pattern, to keep in float32.")
    ] = None
    ranges: Annotated[str | None, _option("METHOD", "For int8: minmax, percentile or mse.")] = None
    step: Annotated[int | None, _option("N", "Run frame by frame, N frames at a time.")] = None
    time_axis: Annotated[
        list[str] | None, _option("NAME=AXIS", "For --step: where an input has its frames.")
    ] = None
    sliding: Annotated[
        bool,
        Option(
            "--sliding",
            help="For --step: replace means and maxima over all of time by sliding ones.",
            rich_help_panel="Compiling",
        ),
    ] = False
    state: Annotated[
        list[str] | None, _option("IN=OUT", "An input that takes an output's value after each run.")
    ] = None
    proven_only: Annotated[
        bool,
        Option(
            "--proven-only",
            help="Use only hardware modes that are reported to work on a board.",
            rich_help_panel="Compiling",
        ),
    ] = False
    board: Annotated[Path | None, _option("FILE", "A profile from irc selftest.")] = None
    address_window: Annotated[
        str | None, _option("BYTES", "The memory that the NPU may address, such as 512M or 2G.")
    ] = None
    dump_dir: Annotated[Path | None, _option("DIR", "Write the graph after each pass.")] = None
    dump_changed: Annotated[
        bool,
        Option(
            "--dump-changed",
            help="With --dump-dir: skip the passes that change nothing.",
            rich_help_panel="Compiling",
        ),
    ] = False

    def given(self) -> dict[str, Any]:
        """Return the flags that the user gave, by their command-line names, such as "--cores"."""
        values = {f"--{name.replace('_', '-')}": value for name, value in vars(self).items()}
        return {flag: value for flag, value in values.items() if value or str(value) == "0"}

    def arguments(self, *left_out: str) -> list[str | Path]:
        """Return command-line arguments that repeat these flags."""
        arguments: list[str | Path] = []
        for flag, value in self.given().items():
            for item in [] if flag in left_out else value if isinstance(value, list) else [value]:
                spelled = item if isinstance(item, Path) else str(item)
                arguments += [flag] if item is True else [flag, spelled]
        return arguments

    def for_each_shape(self) -> list["CompileFlags"]:
        """Split repeated `--shape` flags: the n-th of each input go together.

        An input with only one `--shape` keeps it throughout. Each dumps into a folder of its own.
        """
        by_input: dict[str, list[str]] = {}
        for item in self.shape or ():
            by_input.setdefault(item.rpartition("=")[0], []).append(item)
        count = max(map(len, by_input.values()), default=1)
        if count == 1:
            return [self]
        for name, items in by_input.items():
            if len(items) not in (1, count):
                raise usage(f"--shape is given {len(items)} times for {name}; give it 1 or {count}")
        if self.step or self.state:
            raise usage("a program with --step or --state takes only one --shape for each input")
        return [
            replace(
                self,
                shape=[items[n % len(items)] for items in by_input.values()],
                dump_dir=self.dump_dir and self.dump_dir / f"shape{n + 1}",
            )
            for n in range(count)
        ]

    def keywords(self) -> dict[str, Any]:
        """Return the flags as keyword arguments for `irc.compile`."""
        return {
            "precision": self.precision,
            "target": self.target,
            "cores": self.cores,
            "shapes": shapes_from(self.shape),
            "images": self._images(),
            "calibration": self.calibration,
            "max_error": self.max_error,
            "keep_float": self.keep_float,
            "keep_float32": self.keep_float32,
            "ranges": self.ranges,
            "step": self.step,
            "time_axis": _by_name("--time-axis", "NAME=AXIS", self.time_axis or (), int),
            "sliding": self.sliding,
            "states": _by_name("--state", "IN=OUT", self.state or (), str),
            "proven_only": self.proven_only,
            "board": self.board,
            "address_window": None if self.address_window is None else _bytes(self.address_window),
            "dump_changed": self.dump_changed,
        }

    def _images(self) -> dict[str, ImageInput]:
        images = _by_name("--image", "NAME=MEAN/STD", self.image or (), _image)
        axes = _by_name("--channel-axis", "NAME=AXIS", self.channel_axis or (), int)
        orders = dict.fromkeys(self.bgr or (), "BGR")
        for name in (name for name in (*axes, *orders) if name not in images):
            flag = "--channel-axis" if name in axes else "--bgr"
            raise usage(f"{flag} is for images; give --image {name}=MEAN/STD too")
        return {
            name: replace(image, channel_axis=axes.get(name), order=orders.get(name, "RGB"))
            for name, image in images.items()
        }


def with_compile_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Expose each field of `CompileFlags` as an option, and pass them to `command` as `flags`."""
    own, shared = inspect.signature(command).parameters, inspect.signature(CompileFlags).parameters
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in {**own, **shared}.items()
        if name != "flags"
    ]

    @wraps(command)
    def gathering(**given: Any) -> None:
        flags = CompileFlags(
            **{field.name: given.pop(field.name) for field in fields(CompileFlags)}
        )
        command(flags=flags, **given)

    vars(gathering)["__signature__"] = inspect.Signature(parameters)
    gathering.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathering


def _by_name(
    flag: str, form: str, items: Iterable[str], read: Callable[[str], Any]
) -> dict[str, Any]:
    values = {}
    for item in items:
        name, _, text = item.rpartition("=")
        if name in values:
            raise usage(f"{flag} is given twice for {name}")
        try:
            if not name:
                raise ValueError
            values[name] = read(text)
        except (ValueError, RecursionError):
            raise usage(f"{flag} takes {form}, not {item!r}") from None
    return values


def _numbers(text: str) -> list[str]:
    """Split a list of numbers that is written as `1,3,8`, `[1, 3, 8]` or `1x3x8`."""
    inner = text.strip().strip("[]()").lower().replace("x", ",").strip().removesuffix(",")
    return inner.split(",") if inner else []


def _dims(text: str) -> Shape:
    return tuple(map(int, _numbers(text)))


def _constant(text: str) -> Any:
    """Parse a --const value: the path of a .npy file, or else a JSON number or list."""
    if text.lower().endswith(".npy"):
        return Path(text)
    value = json.loads(text.lower())
    if not isinstance(value, int | float | list):
        raise ValueError
    return value


def _image(text: str) -> ImageInput:
    mean, std = (tuple(map(float, _numbers(part))) for part in text.split("/"))
    if not (mean and std):
        raise ValueError
    return ImageInput(mean, std)


def _bytes(text: str) -> int:
    if match := re.fullmatch(r"(\d{1,20}) ?([KMG]?)(?:I?B)?", text.strip().upper()):
        return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2]]
    raise usage(f"--address-window takes bytes, as 1048576, 512M or 2G, not {text!r}")

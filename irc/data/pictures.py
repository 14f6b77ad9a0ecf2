"""Pictures and videos as the uint8 pixels of an image input. Pillow and PyAV decode them.

A frame is turned upright, scaled without distortion until it covers the input, and cropped to the
centre. For a 224x224 input, a 640x480 photo is scaled to 299x224 and loses 37 columns on each side.
"""

import itertools
import math
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irc.data.files import open_regular, reading
from irc.diagnostics import IrcError, Location, error
from irc.tensor import Array, DType, TensorType, ceil_div

_PICTURES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg"),
    *(".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
)
_VIDEOS = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv", ".y4m")
# Both libraries detect the format from a file's content, so the formats must be limited. Some
# others start a program, as PostScript does, or refer to other files and addresses.
_PICTURE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_VIDEO_FORMATS = "asf,avi,matroska,mov,mpeg,mpegts,mpegvideo,yuv4mpegpipe"
_CLIPS_OF_A_VIDEO = 32  # the most that calibration takes
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # Pillow's image mode for each number of channels.


class Pixels(NamedTuple):
    array: Array
    fitting: str  # A description of how the frames were scaled and cropped.


def is_media(path: Path) -> bool:
    return path.suffix.lower() in (*_PICTURES, *_VIDEOS)


def media_files(path: Path) -> list[Path]:
    """The picture or video at `path`, or those in that folder and its subfolders, in name order.

    A folder that holds arrays is a folder of arrays, so it gives none.
    """
    with reading(path):
        if not path.is_dir():
            return [path] if is_media(path) else []
        if any(file.suffix.lower() in (".npy", ".npz") for file in path.iterdir()):
            return []
        files = (file.relative_to(path) for file in path.rglob("*") if is_media(file))
        return sorted(path / f for f in files if not any(part[0] == "." for part in f.parts))


def pixel_samples(
    files: Sequence[Path], name: str, type: TensorType, is_bgr: bool
) -> Iterator[tuple[str, Array]]:
    """Inputs for calibration, each with the file that it comes from.

    A long video gives a few evenly spaced clips, unless the input takes a sequence of any length.
    A batch is filled with consecutive pictures, and the last one by repeating them.
    """
    batch = type.shape[0] if type.rank > 3 and type.is_static else 0
    one = type.shape[1:] if batch else type.shape
    waiting: list[Array] = []
    for file in files:
        if not type.is_static:
            yield str(file), read_pixels(file, name, type, is_bgr).array
            continue
        if type.dtype is not DType.UINT8:
            raise _not_an_image(file, name, type)
        clips = read_pixels(file, name, type.with_shape((-1, *one)), is_bgr).array
        for clip in clips[:: ceil_div(len(clips), _CLIPS_OF_A_VIDEO)]:
            if len(waiting := [*waiting, np.array(clip)]) >= batch:
                yield str(file), np.reshape(waiting, type.shape)
                waiting = []
    if waiting:
        yield str(files[-1]), np.resize(waiting, type.shape)


def _not_an_image(path: Path, name: str, type: TensorType) -> IrcError:
    message = f"the input {name} is {type}, and pixels need --image {name}=MEAN/STD"
    return error("image-input", f"{message} when compiling (in Python, images=)", _at(path))


def read_pixels(path: Path, name: str, type: TensorType, is_bgr: bool = False) -> Pixels:
    """Read a picture or a video as the input `name`, whose last axes are height, width and colour.

    The axes before those are filled with the first frames. If one is unknown it takes all of them,
    and an unknown height or width is the file's own.
    """
    if type.dtype is not DType.UINT8 or type.rank < 3 or type.shape[-1] not in _MODES:
        raise _not_an_image(path, name, type)
    *outer, height, width, channels = type.shape
    open_axis = max((axis for axis, dim in enumerate(outer) if dim < 0), default=None)
    outer = [max(dim, 1) for dim in outer]
    group, count, fitting = math.prod(outer), 0, ""
    # A long video is stored in a temporary file, so that it need not fit in memory.
    with reading(path), tempfile.TemporaryFile() as store, closing(_frames(path)) as frames:
        for frame in itertools.islice(frames, group if open_axis is None else None):
            width = frame.width if width < 0 else width
            height = frame.height if height < 0 else height
            fitting = fitting or _fitting(frame.size, (width, height))
            pixels = _fitted(frame, (width, height), _MODES[channels])
            store.write((pixels[..., ::-1] if is_bgr else pixels).tobytes())
            count += 1
        if count < group:
            message = f"the input {name} takes {group} frames, and this file has {count}"
            raise error("input-shape", message, _at(path))
        if open_axis is not None:
            outer[open_axis] = count // group
        array = np.memmap(store, np.uint8, "r", shape=(*outer, height, width, channels))
    taken = f"{'the first ' * (open_axis is None)}{math.prod(outer)} frames of " * (count > 1)
    first = "the first frame, " * (count == 1 and path.suffix.lower() in _VIDEOS)
    colours = "BGR" if is_bgr else _MODES[channels].replace("L", "grey")
    return Pixels(np.asarray(array), f"{first}{taken}{fitting}, as {colours}")


def _fitting(size: tuple[int, int], wanted: tuple[int, int]) -> str:
    scale = max(wanted[0] / size[0], wanted[1] / size[1])
    scaled = round(size[0] * scale), round(size[1] * scale)
    text = "{}x{}".format(*size) + ", scaled to {}x{}".format(*scaled) * (scaled != size)
    return text + ", cropped to the central {}x{}".format(*wanted) * (scaled != wanted)


def _fitted(frame: Any, size: tuple[int, int], mode: str) -> Array:
    image = _library("PIL.Image", "pillow")
    if frame.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white
        frame = image.fromarray((np.asarray(frame) >> 8).clip(0, 255).astype(np.uint8))
    # Blend transparent pixels as a viewer would.
    if frame.has_transparency_data and mode != "RGBA":
        frame = image.alpha_composite(image.new("RGBA", frame.size, "white"), frame.convert("RGBA"))
    fit = import_module("PIL.ImageOps").fit
    return np.asarray(fit(frame.convert(mode), size, image.Resampling.BILINEAR))


def _frames(path: Path) -> Generator[Any, None, None]:
    """Each frame as an upright Pillow image."""
    image = _library("PIL.Image", "pillow")
    av = _library("av", "av") if path.suffix.lower() in _VIDEOS else None
    try:
        with open_regular(path) as stream:
            if av:
                with av.open(stream, "r", options={"format_whitelist": _VIDEO_FORMATS}) as video:
                    if not video.streams.video:
                        raise ValueError("it holds no video")
                    for frame in video.decode(video=0):
                        yield frame.to_image().rotate(frame.rotation, expand=True)
            else:
                picture = image.open(stream, formats=_PICTURE_FORMATS)
                for frame in import_module("PIL.ImageSequence").Iterator(picture):
                    yield import_module("PIL.ImageOps").exif_transpose(frame)
    except image.UnidentifiedImageError:
        raise error("file-read", "this is not a picture that Pillow reads", _at(path)) from None
    except Exception as failure:  # decoders raise many unrelated types for a damaged file
        reason = getattr(failure, "strerror", None) or failure
        raise error("file-read", f"cannot read this file: {reason}", _at(path)) from None


def _library(module: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        message = f"reading this kind of file needs {package}: pip install {package}"
        raise error("missing-package", message) from None


def _at(path: Path) -> Location:
    return Location(str(path))

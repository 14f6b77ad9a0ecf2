"""Pictures and videos as inputs. The model passes its pixels through, so the tests can see them."""

import json
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

import irc
from irc.options import checked_options
from irc.passes.precision.samples import Samples
from irc.tensor import DType
from tests.commands import ROOT, command, model

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)
IMAGE = ["--image", "x=0/1"]


def passing(tmp_path, dims):
    return model(tmp_path, f"graph g(x: float32{list(dims)}) {{ y = Relu(x) return y }}")


def stripes(width=48, height=16):
    """Three upright stripes: red, green and blue."""
    return Image.fromarray(np.uint8([[RED, GREEN, BLUE]]).repeat(width // 3, 1).repeat(height, 0))


def seen(tmp_path, *arguments):
    """What the model was given, with its channels last, and what irc says of the fitting."""
    out = command("run", *arguments, "-o", tmp_path / "y.npy", "--json").out
    return np.moveaxis(np.load(tmp_path / "y.npy"), 1, -1)[0], json.loads(out)["fitted"]["x"]


def save_video(path, levels, rotation=0):
    """Each frame is of one grey level, but for a black left half."""
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=25, width=32, height=16)
        if rotation:
            stream.set_display_rotation(rotation)
        for level in levels:
            pixels = np.uint8([0, level]).repeat(16)[None, :, None].repeat(16, 0).repeat(3, 2)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        video.mux(stream.encode())
    return path


def test_a_picture_is_scaled_and_cropped_and_the_output_says_so(tmp_path):
    stripes().save(photo := tmp_path / "photo.PNG")
    source = passing(tmp_path, (1, 3, 8, 8))
    pixels, fitting = seen(tmp_path, source, *IMAGE, "-i", f"x={photo}")
    assert fitting == "48x16, scaled to 24x8, cropped to the central 8x8, as RGB"
    assert (pixels[:, 1:-1] == GREEN).all()
    assert fitting in command("run", source, *IMAGE, "-i", photo, "--verify").out


def test_a_compiled_program_remembers_that_it_takes_bgr(tmp_path):
    stripes().save(photo := tmp_path / "photo.png")
    program = tmp_path / "a.npu"
    command("compile", passing(tmp_path, (1, 3, 16, 48)), *IMAGE, "--bgr", "x", "-o", program)
    pixels, fitting = seen(tmp_path, program, "-i", photo)
    assert fitting == "48x16, as BGR"
    np.testing.assert_array_equal(pixels, stripes())


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    stripes().rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100, subsampling=0)


KINDS = {
    "turned.jpg": (turned, stripes()),
    "cmyk.jpeg": (lambda path: stripes().convert("CMYK").save(path, quality=100), stripes()),
    "palette.gif": (lambda path: stripes().save(path), stripes()),
    "misnamed.jpg": (lambda path: stripes().save(path, "PNG"), stripes()),
    "deep.png": (lambda path: Image.new("I;16", (48, 16), 0x8000).save(path), 128),
    "clear.png": (lambda path: Image.new("RGBA", (48, 16), (9, 9, 9, 0)).save(path), 255),
}


@pytest.mark.parametrize("name", KINDS)
def test_pictures_as_people_have_them_give_unknown_dims_their_size(name, tmp_path):
    save, expected = KINDS[name]
    save(tmp_path / name)
    pixels, _ = seen(tmp_path, passing(tmp_path, (-1, 3, -1, -1)), *IMAGE, "-i", tmp_path / name)
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (16, 48, 3)), atol=3)


def test_a_video_fills_a_clip_or_goes_through_a_feed(tmp_path):
    levels = [40, 80, 120, 160, 200]
    video, source = save_video(tmp_path / "a.mp4", levels), passing(tmp_path, (1, 3, 2, 8, 16))
    flags = [*IMAGE, "--channel-axis", "x=1", "-i", video]
    pixels, fitting = seen(tmp_path, source, *flags)
    assert fitting == "the first 2 frames of 32x16, scaled to 16x8, as RGB"
    np.testing.assert_allclose(pixels[:, 4, -1, 0], levels[:2], atol=5)
    pixels, fitting = seen(tmp_path, source, *flags, "--step", 2, "--time-axis", "x=2")
    assert fitting.startswith("5 frames of")
    np.testing.assert_allclose(pixels[:, 4, -1, 0], levels, atol=5)


def test_a_phone_s_video_is_turned_upright(tmp_path):
    video = save_video(tmp_path / "a.mov", [200], rotation=-90)  # clockwise
    pixels, _ = seen(tmp_path, passing(tmp_path, (1, 3, -1, -1)), *IMAGE, "-i", video)
    np.testing.assert_allclose(pixels[[2, -2], 8, 0], [0, 200], atol=5)


def test_refusals_take_one_line(tmp_path, monkeypatch):
    def refused(file, *flags, dims=(1, 3, 8, 8)):
        [line] = command(
            "run", passing(tmp_path, dims), "-i", file, *flags, status=1
        ).err.splitlines()
        assert file.name in line or "pip install" in line
        return line

    stripes().save(photo := tmp_path / "photo.jpg")
    video = save_video(tmp_path / "a.mp4", [1, 2])
    assert "--image x=MEAN/STD" in refused(photo)
    assert "takes 4 frames, and this file has 2" in refused(video, *IMAGE, dims=(4, 3, 8, 8))
    for whole in (photo, video):
        for content in (b"", b"text", whole.read_bytes()[:-200]):
            (damaged := whole.with_stem("damaged")).write_bytes(content)
            assert "file-read" in refused(damaged, *IMAGE)
        assert "No such file" in refused(whole.with_stem("absent"), *IMAGE)
    (listing := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    assert "file-read" in refused(listing, *IMAGE)
    monkeypatch.setitem(sys.modules, "av", None)
    assert refused(video, *IMAGE).endswith("pip install av")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert refused(photo, *IMAGE).endswith("pip install pillow")


@pytest.mark.slow
def test_running_a_program_loads_no_compiler_and_no_extra():
    script = """import sys
from irc.cli import main
main(["run", "tests/program/stored/version3_shapes.npu", "--seed", "1"])
heavy = "av PIL onnx onnxruntime torch irc.apps irc.compiler irc.passes irc.frontend irc.codegen"
print([name for name in heavy.split() if name in sys.modules])"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT).endswith(b"[]\n")


def calibration_pixels(path, shape, **options):
    types = {"x": irc.TensorType(DType.UINT8, shape)}
    return [sample.inputs["x"] for sample in Samples(path, types, (), checked_options(**options))]


def test_calibration_reads_folders_of_pictures_and_videos(tmp_path):
    for name, colour in {"cats/a.png": RED, "b.PNG": BLUE, "dogs/c.png": GREEN}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (9, 5), colour).save(tmp_path / name)
    (tmp_path / "._b.PNG").write_bytes(b"what macOS leaves")
    (tmp_path / "labels.txt").touch()
    batches = calibration_pixels(tmp_path, (2, 4, 4, 3))
    np.testing.assert_array_equal(np.array(batches)[:, :, 0, 0], [[BLUE, RED], [GREEN, GREEN]])
    bgr = calibration_pixels(
        tmp_path / "cats", (4, 4, 3), images={"x": irc.ImageInput(order="BGR")}
    )
    assert [tuple(pixels[0, 0]) for pixels in bgr] == [BLUE]
    video = save_video(tmp_path / "v.mp4", range(0, 192, 3))
    levels = [x[0, 4, -1, 0] for x in calibration_pixels(video, (1, 8, 16, 3))]
    np.testing.assert_allclose(levels, range(0, 192, 6), atol=6)
    assert [x.shape for x in calibration_pixels(video, (1, -1, 8, 16, 3))] == [(1, 64, 8, 16, 3)]


def test_int8_on_a_folder_of_pictures_for_two_shapes(tmp_path):
    text = """graph g(x: float32[1, 3, -1, 8] NCHW) { w = Const(seed=1) : float32[8, 3, 3, 3] NCHW
        y = Conv2D(x, w, strides=[1, 1, 1, 1], pads=[1], data_format="NCHW") return y }"""
    (folder := tmp_path / "photos").mkdir()
    stripes().save(folder / "a.jpg")
    line = ["compile", model(tmp_path, text), "-o", tmp_path / "a.npu", "--calibration", folder]
    line += ["--precision", "int8", "--shape", "x=1,3,4,8", "--shape", "x=1,3,6,8"]
    assert "calibration: 1 file of pixels, each scaled" in command(*line, *IMAGE).out
    assert "--image x=MEAN/STD" in command(*line, status=1).err

"""The example that detects objects in a video, with DETR's trained weights."""

import json
import runpy

import av
import pytest
from PIL import Image
from skimage import data

from tests.commands import ROOT


@pytest.mark.slow
def test_it_finds_the_cat_and_then_the_cup(tmp_path, capsys):
    for package in ("onnxscript", "transformers"):
        pytest.importorskip(package)
    with av.open(tmp_path / "clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=25, width=448, height=300, bit_rate=10**7)
        for picture in (data.chelsea, data.coffee):
            frame = av.VideoFrame.from_image(Image.fromarray(picture()).resize((448, 300)))
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    main = runpy.run_path(str(ROOT / "examples/detect_video.py"))["main"]
    main(tmp_path / "clip.mp4", "simulator", 224)
    lines = map(json.loads, capsys.readouterr().out.splitlines())
    first, second = ({found["label"]: found["box"] for found in line["objects"]} for line in lines)
    assert "cat" in first and "cat" not in second
    assert second["cup"] == pytest.approx([128, 13, 308, 228], abs=25)

"""Detect objects in each frame of a video with DETR, and print a line of JSON for the frame.

pip install ".[media,torch]" transformers  # in a clone of irc; the weights (167 MB) download
python examples/detect_video.py VIDEO [DEVICE]  # the simulator, or auto for a board
"""

import json
import sys
from itertools import chain

import av
import numpy as np
import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

import irc

IMAGE = irc.ImageInput(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


def detr(name="facebook/detr-resnet-50"):
    """Its backbone was saved under timm's names. With Transformers' own, it needs no timm."""
    stem, stages = r"model.embedder.embedder.", r"encoder.stages.{}.layers.\1.{}"
    names = {r"model\.conv1": f"{stem}convolution", r"model\.bn1": f"{stem}normalization"}
    for index, (old, new) in enumerate([("conv", "convolution"), ("bn", "normalization")]):
        parts = {f"{old}{n + 1}": f"layer.{n}.{new}" for n in range(3)}
        for part, own in (parts | {f"downsample.{index}": f"shortcut.{new}"}).items():
            names |= {rf"layer{n + 1}\.(\d)\.{part}": stages.format(n, own) for n in range(4)}
    config = DetrConfig.from_pretrained(name, backbone_config=ResNetConfig())
    return DetrForObjectDetection.from_pretrained(name, config=config, key_mapping=names)


def detections(outputs, labels, size):
    """DETR gives 100 boxes, as centres and sides from 0 to 1. Its last class means "nothing"."""
    scores = torch.from_numpy(outputs["logits"][0]).softmax(-1)[:, :-1].numpy()
    for row, (centre, sides) in zip(scores, outputs["pred_boxes"].reshape(-1, 2, 2), strict=True):
        if row.max() > 0.7:
            corners = np.array([centre - sides / 2, centre + sides / 2]) * size
            yield {"label": labels[row.argmax()], "box": corners.astype(int).ravel().tolist()}


def main(path, device="simulator", shorter_side=320):
    with av.open(path) as video:
        frames = (f.to_image().rotate(f.rotation, expand=True) for f in video.decode(video=0))
        model, first = detr(), next(frames)
        width, height = (dim * shorter_side // min(first.size) for dim in first.size)
        example = torch.zeros(1, 3, height, width)
        graph = irc.from_torch(model, (example,), outputs=["logits", "pred_boxes"])
        pictures = (frame.resize((width, height)) for frame in chain([first], frames))
        with irc.Session(irc.compile(graph, images={"pixel_values": IMAGE}), device) as session:
            # A stream decodes and packs the next frames while the NPU works on this one.
            results = session.stream({"pixel_values": np.asarray(p)[None]} for p in pictures)
            for number, outputs in enumerate(results):
                objects = list(detections(outputs, model.config.id2label, first.size))
                print(json.dumps({"frame": number, "objects": objects}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:3]) if sys.argv[1:] else sys.exit(__doc__)

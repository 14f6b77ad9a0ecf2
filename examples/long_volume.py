"""Segment a long CT volume with a U-Net of MONAI: by slices if its norms allow, else by patches.

    pip install monai onnxscript torch
    python examples/long_volume.py [simulator | auto | rocket | rknpu]

A batch norm treats each slice by itself, so that network runs in steps, and gives the result of the
whole volume in the memory of a few slices. An instance norm needs all the slices at once, so that
one runs on overlapping patches. The scan is a phantom and the weights are random: put in your own.
"""

import sys

import numpy as np

import irc

SLICES, SIZE = 72, 24
STEP, PATCH = 4, 24


def phantom() -> np.ndarray:
    """A tube that winds through noise, as [1, 1, slices, rows, columns]."""
    z, y, x = np.ogrid[:SLICES, :SIZE, :SIZE]
    tube = np.hypot(y - SIZE / 2 - 5 * np.sin(z / 9), x - SIZE / 2 - 5 * np.cos(z / 9)) < 4
    noise = np.random.default_rng(0).normal(0, 0.1, tube.shape)
    return (tube + noise).astype(np.float32)[np.newaxis, np.newaxis]


def by_slices(program: irc.Program, scan: np.ndarray, device: str) -> np.ndarray:
    (source,), (result,) = program.inputs, program.outputs
    with irc.Session(program, device) as session:
        feed = session.feed()
        parts = [feed.push({source: one})[result] for one in np.split(scan, SLICES, axis=2)]
        return np.concatenate([*parts, feed.finish()[result]], axis=2)


def by_patches(volume, predictor):
    from monai.inferers import sliding_window_inference

    return sliding_window_inference(volume, (PATCH, SIZE, SIZE), 1, predictor, overlap=0.25).numpy()


def segment(norm: str, device: str) -> None:
    import torch
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    network = UNet(3, 1, 2, channels=(8, 16, 16), strides=(2, 2), norm=norm).eval()
    network.requires_grad_(False)
    volume = torch.from_numpy(phantom())
    graph = irc.from_torch(network, (volume[:, :, :PATCH].clone(),))
    try:
        program = irc.compile(graph, target="rocket", step=STEP)  # either driver runs this
    except irc.IrcError as refusal:
        if refusal.diagnostics[0].rule != "needs-all-frames":
            raise
        print(f"{norm} norm: {refusal.diagnostics[0].message}")
        (source,), (result,) = graph.inputs, graph.outputs
        with irc.Session(irc.compile(graph, target="rocket"), device) as session:
            scores = by_patches(
                volume, lambda patch: torch.from_numpy(session.run({source: patch.numpy()})[result])
            )
        how, expected = f"by patches of {PATCH} slices", by_patches(volume, network)
    else:
        how = f"by slices, {program.summary()['delay_frames']} behind the scanner"
        scores, expected = by_slices(program, volume.numpy(), device), network(volume).numpy()
    error = np.linalg.norm(scores - expected) / np.linalg.norm(expected)
    print(f"{norm} norm: {scores.shape[2]} slices {how}; they differ from PyTorch's by {error:.2%}")


def main(device: str = "simulator") -> None:
    for norm in ("batch", "instance"):
        segment(norm, device)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except ModuleNotFoundError as missing:
        sys.exit(f"{missing}; this example needs: pip install monai onnxscript torch")
    except irc.IrcError as refusal:
        sys.exit(str(refusal))

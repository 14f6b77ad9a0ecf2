"""Recognizes model formats that irc cannot read, and says how to convert each to ONNX."""

from pathlib import Path

from irc.diagnostics import IrcError, Location, error

_TO_ONNX = "convert it to ONNX with `python -m tf2onnx.convert {} --output model.onnx`"
_ONE_WAY = "it cannot be turned back, so give irc the ONNX model that {} made it from"
_PYTORCH = (
    "a PyTorch checkpoint or TorchScript file; load the module in Python, then call "
    "irc.from_torch(module, args), or write ONNX with torch.onnx.export"
)
_KERAS = 'a Keras model; load it in Keras and write ONNX with model.export("model.onnx", "onnx")'
_DESCRIPTIONS = {
    ".h5": _KERAS,
    ".hdf5": _KERAS,
    ".keras": _KERAS,
    ".om": f"an offline model, compiled for Huawei's Ascend; {_ONE_WAY.format('ATC')}",
    ".pb": f"a TensorFlow model; {_TO_ONNX.format('--saved-model FOLDER')}",
    ".pt": _PYTORCH,
    ".pth": _PYTORCH,
    ".rknn": f"an RKNN model, compiled by Rockchip's tools; {_ONE_WAY.format('rknn-toolkit2')}",
    ".safetensors": "weights with no graph; export the model that they belong to as ONNX",
    ".tflite": f"a TensorFlow Lite model; {_TO_ONNX.format('--tflite model.tflite')}",
}


def foreign_format(path: Path) -> IrcError | None:
    """Return an error with advice if the suffix of `path` is a known foreign format, else None."""
    description = _DESCRIPTIONS.get(path.suffix.lower())
    return (
        error("model-format", f"this is {description}", Location(str(path)))
        if description
        else None
    )

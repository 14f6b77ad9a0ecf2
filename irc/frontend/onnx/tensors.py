"""Converts ONNX's dtypes, value types and tensors to irc's."""

from pathlib import Path

import numpy as np
from onnx import TensorProto, ValueInfoProto, numpy_helper

from irc.data.limits import MAX_NESTING, check_tensor_size
from irc.diagnostics import IrcError, error
from irc.tensor import UNKNOWN_DIM, UNKNOWN_RANK, Array, DType, TensorType

_DTYPES: dict[int, DType] = {
    TensorProto.FLOAT16: DType.FLOAT16,
    TensorProto.BFLOAT16: DType.BFLOAT16,
    TensorProto.FLOAT: DType.FLOAT32,
    TensorProto.DOUBLE: DType.FLOAT64,
    TensorProto.INT8: DType.INT8,
    TensorProto.UINT8: DType.UINT8,
    TensorProto.INT16: DType.INT16,
    TensorProto.INT32: DType.INT32,
    TensorProto.INT64: DType.INT64,
    TensorProto.BOOL: DType.BOOL,
}


def dtype_of(code: int, what: str) -> DType:
    if code not in _DTYPES:
        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise error("onnx-dtype", f"{what} is {names.get(code, code)}, which irc has no dtype for")
    return _DTYPES[code]


def type_of(value: ValueInfoProto) -> TensorType:
    if not value.type.HasField("tensor_type"):
        raise error("onnx-dtype", f"the input {value.name} is not a tensor")
    declared = value.type.tensor_type
    dtype = dtype_of(declared.elem_type, f"the input {value.name}")
    if not declared.HasField("shape"):
        return TensorType(dtype, UNKNOWN_RANK)
    if (rank := len(declared.shape.dim)) > MAX_NESTING:
        message = f"the input {value.name} has {rank} dims; a tensor may have {MAX_NESTING}"
        raise error("too-deep", message)
    dims = (d.dim_value if d.HasField("dim_value") else UNKNOWN_DIM for d in declared.shape.dim)
    return TensorType(dtype, tuple(max(dim, UNKNOWN_DIM) for dim in dims))


def type_of_array(value: object) -> TensorType | None:
    """Return the type of a numpy array, or None for a non-array or a dtype that irc lacks."""
    known = (dtype for dtype in _DTYPES.values() if dtype is not DType.BFLOAT16)
    if isinstance(value, np.ndarray) and value.dtype in [dtype.numpy for dtype in known]:
        return TensorType(DType.of(value), value.shape)
    return None


def array_of(tensor: TensorProto, model_file: Path | None, files: set[Path]) -> Array:
    """Return a tensor's elements.

    External data must be in the model's folder, and its file is added to `files`.
    """
    what = f"the tensor {tensor.name}".rstrip()
    is_uint16 = tensor.data_type == TensorProto.UINT16
    dtype = DType.INT16 if is_uint16 else dtype_of(tensor.data_type, what)
    type = TensorType(dtype, tuple(tensor.dims))
    if not type.is_static or type.rank > MAX_NESTING:
        raise error("onnx-invalid", f"{what} has the dims {list(type.shape)}")
    check_tensor_size(type, what)
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            data = external_data(tensor, model_file, files, type.nbytes)
            return data.view(np.uint16 if is_uint16 else dtype.numpy).reshape(type.shape)
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise error("onnx-invalid", f"{what} does not hold the data of a {type}") from None


def external_data(
    tensor: TensorProto, model_file: Path | None, files: set[Path], size: int | None = None
) -> Array:
    """Read a tensor's bytes from its external data file, checking their count against `size`."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    name = entries.get("location", "")

    def refusal(problem: str) -> IrcError:
        return error("onnx-external-data", f"the model keeps weights in {name!r}, which {problem}")

    if model_file is None:
        raise refusal("has not been loaded")
    try:
        # If the model is a symlink, both its own folder and its target's are allowed. A Hugging
        # Face cache has links to the model and its data in the first, and the files in the second.
        folders = model_file.parent.resolve(), model_file.resolve().parent
        places = [(folder / name).resolve() for folder in folders]
        path = next(filter(Path.exists, places), places[0])
        if not any(map(path.is_relative_to, folders)):
            raise refusal("is outside the model's folder; copy it there")
        if not path.is_file():
            raise refusal("is missing; it belongs beside the model")
        offset, end = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", end - offset if size is None else size))
        if size not in (None, length) or not 0 <= offset <= offset + length <= end:
            raise refusal("is cut short, or belongs to another model")
        files.add(path)
        return np.fromfile(path, np.uint8, length, offset=offset)
    except (OSError, RuntimeError, TypeError, ValueError) as failure:
        raise refusal(f"cannot be read: {failure}") from None

"""Editing `.npu` files as docs/reference/format.md describes them, with none of irc's own code."""

import hashlib
import json

import numpy as np
import safetensors.numpy


def opened(path):
    arrays = safetensors.numpy.load_file(path)
    del arrays["sha256"]
    return json.loads(arrays.pop("manifest").tobytes()), arrays


def rewrite(path, manifest, arrays, version="2"):
    """Write the file with a mended checksum."""
    arrays = {**arrays, "manifest": np.frombuffer(json.dumps(manifest).encode(), np.uint8)}
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {list(array.shape)}\n".encode() + array.tobytes())
    arrays["sha256"] = np.frombuffer(digest.digest(), np.uint8)
    safetensors.numpy.save_file(arrays, path, {"irc_format_version": version})

"""Tensor files as their own libraries write them."""

import importlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.conftest import need
from tests.server import npy


def npz(save=np.savez, /, **tensors):
    buffer = io.BytesIO()
    save(buffer, **tensors)
    return buffer.getvalue()


def gguf_package():
    need(importlib.util.find_spec("gguf"), "make backends installs gguf")
    return pytest.importorskip("gguf")


def gguf(quantise=None, **tensors):
    package = gguf_package()
    with tempfile.TemporaryDirectory() as folder:
        writer = package.GGUFWriter(Path(folder) / "file", "test")
        writer.add_array("sizes", [1, 2, 3])
        for name, tensor in tensors.items():
            if quantise:
                kind = package.GGMLQuantizationType[quantise]
                writer.add_tensor(name, package.quantize(tensor, kind), raw_dtype=kind)
            elif tensor.dtype.name == "bfloat16":
                writer.add_tensor(name, tensor.view(np.uint8), raw_dtype=package.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, tensor)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return (Path(folder) / "file").read_bytes()


def text(tensor, style="%.9g", separator=","):
    buffer = io.BytesIO()
    np.savetxt(buffer, tensor.astype(np.float64), style, separator)
    return buffer.getvalue()


# By the file's name.
WRITERS = {
    "plain.npy": npy,
    "fortran.npy": lambda x: npy(np.asfortranarray(x)),
    "plain.npz": lambda x: npz(x=x),
    "packed.npz": lambda x: npz(np.savez_compressed, x=np.asfortranarray(x)),
    "x.safetensors": lambda x: safetensors.numpy.save({"x": x}),
    "x.gguf": lambda x: gguf(x=x),
    "x.bin": lambda x: x.tobytes(),
    "X.CSV": text,
    "x.txt": lambda x: text(x, "%.18e", " "),
}

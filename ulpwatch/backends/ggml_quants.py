"""What ggml's mul_mat does to its operands before it multiplies them."""

import platform
from collections.abc import Mapping

import numpy as np

from ulpwatch.backends.probing import require
from ulpwatch.errors import UnsupportedError
from ulpwatch.tensors.dtypes import Array

_BLOCK = 32


def split_operands(op: str, inputs: Mapping[str, Array], quantize: str | None) -> tuple[Array, Array]:
    """The weights and the activations, each with K as its last axis."""
    a, b = inputs["a"], inputs["b"]
    if not all(x.dtype.name in ("float32", "float16") and 2 <= x.ndim <= 4 and x.size for x in (a, b)):
        raise UnsupportedError("ggml multiplies non-empty float32 and float16 tensors of 2 to 4 dimensions")
    if quantize and a.shape[-1] % _BLOCK:
        raise UnsupportedError(f"{quantize} needs K to be a multiple of {_BLOCK}, and it is {a.shape[-1]}")
    return (b.mT, a) if op == "matmul" else (a, b)


def quantized(weights: Array, quantize: str) -> Array:
    """The bytes of each row, as a model file holds them."""
    gguf = require("gguf", "ulpwatch[ggml]")
    rows = np.ascontiguousarray(weights, np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[quantize]))


def as_multiplied(
    weights: Array, activations: Array, quantize: str | None, on_cpu: bool
) -> tuple[Array, Array]:
    """Only the CPU's treatment of the activations is known: a GPU's depends on the shape."""
    with np.errstate(all="ignore"):
        if quantize:
            gguf = require("gguf", "ulpwatch[ggml]")
            restored = gguf.dequantize(quantized(weights, quantize), gguf.GGMLQuantizationType[quantize])
            return restored, _through_q8_0(activations) if on_cpu else activations
        if on_cpu and weights.dtype == np.float16:
            return weights, activations.astype(np.float16).astype(activations.dtype)
    return weights, activations


def _through_q8_0(a: Array) -> Array:
    """As the CPU's vector code does it. gguf's plain version rounds ties away from zero, and this to even."""
    blocks = a.astype(np.float32).reshape(-1, _BLOCK)
    largest = np.abs(blocks).max(-1, keepdims=True)
    scale = largest / np.float32(127)
    # These can differ in the last bit, which is enough to move a value to the next integer.
    inverse = np.float32(127) / largest if platform.machine() in ("x86_64", "AMD64") else 1 / scale
    integers = np.rint(blocks * np.where(np.isinf(inverse), np.float32(0), inverse))
    return np.asarray(integers * scale.astype(np.float16).astype(np.float32)).reshape(a.shape)

"""How ggml's mul_mat quantises its operands. The reference needs this too, so it does not import ggml."""

import platform
from collections.abc import Mapping

import numpy as np

from ulpwatch.backends.probing import require
from ulpwatch.errors import UnsupportedError
from ulpwatch.tensors.dtypes import Array

_BLOCK_SIZE = 32


def split_operands(op: str, inputs: Mapping[str, Array], quantize: str | None) -> tuple[Array, Array]:
    """The weights and the activations, each with K as its last axis."""
    a, b = inputs["a"], inputs["b"]
    if not all(x.dtype.name in ("float32", "float16") and 2 <= x.ndim <= 4 and x.size for x in (a, b)):
        raise UnsupportedError("ggml multiplies non-empty float32 and float16 tensors of 2 to 4 dimensions")
    if quantize and a.shape[-1] % _BLOCK_SIZE:
        raise UnsupportedError(
            f"{quantize} needs K to be a multiple of {_BLOCK_SIZE}, and it is {a.shape[-1]}"
        )
    return (b.mT, a) if op == "matmul" else (a, b)


def quantized(weights: Array, quantize: str) -> Array:
    """The quantised bytes of each row of weights, as a model file holds them."""
    gguf = require("gguf", "gguf")
    rows = np.ascontiguousarray(weights, np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(gguf.quantize(rows, gguf.GGMLQuantizationType[quantize]))


def as_multiplied(
    weights: Array, activations: Array, quantize: str | None, on_cpu: bool
) -> tuple[Array, Array]:
    """The weights and activations after the rounding that ggml applies before it multiplies.

    Activations are rounded only for the CPU, since what a GPU does to them depends on the shape.
    """
    with np.errstate(all="ignore"):
        if quantize:
            gguf = require("gguf", "gguf")
            restored = gguf.dequantize(quantized(weights, quantize), gguf.GGMLQuantizationType[quantize])
            return restored, _through_q8_0(activations) if on_cpu else activations
        if on_cpu and weights.dtype == np.float16:
            return weights, activations.astype(np.float16).astype(activations.dtype)
    return weights, activations


def _through_q8_0(a: Array) -> Array:
    """Rounds to Q8_0 and back as ggml's SIMD code does, with ties to even, unlike gguf's own code."""
    blocks = a.astype(np.float32).reshape(-1, _BLOCK_SIZE)
    largest = np.abs(blocks).max(-1, keepdims=True)
    scale = largest / np.float32(127)
    # These can differ in the last bit, which is enough to move a value to the next integer.
    inverse = np.float32(127) / largest if platform.machine() in ("x86_64", "AMD64") else 1 / scale
    integers = np.rint(blocks * np.where(np.isinf(inverse), np.float32(0), inverse))
    return np.asarray(integers * scale.astype(np.float16).astype(np.float32)).reshape(a.shape)

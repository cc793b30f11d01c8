"""How ggml's mul_mat quantises its operands. The reference needs this too, so it does not import ggml."""

import platform
from collections.abc import Mapping
from typing import Any

import numpy as np

from ulpwatch.backends.ggml_k_quants import K_QUANTS, quantize_k
from ulpwatch.backends.probing import require
from ulpwatch.errors import UnsupportedError
from ulpwatch.tensors.dtypes import Array

# For each type of weights, the type to which ggml's CPU backend rounds the activations.
ACTIVATION_TYPES = {
    **dict.fromkeys(("q4_0", "q5_0", "q8_0", "mxfp4"), "q8_0"),
    **dict.fromkeys(("q4_1", "q5_1"), "q8_1"),
    **dict.fromkeys(K_QUANTS, "q8_k"),
}
# The types that the CPU multiplies as unsigned levels, with their offset apart: how many values share an
# offset, and the bytes of a block that hold the levels.
_OFFSET_TYPES = {
    **dict.fromkeys(("q4_1", "q5_1"), (32, slice(4, None))),
    **dict.fromkeys(("q4_k", "q5_k"), (32, slice(16, None))),
    "q2_k": (16, slice(16, 80)),
    "q6_k": (16, slice(192)),
}
# In steps of the 8-bit grid. Scaling a value onto that grid errs by under a quarter of this.
_NEAR_A_TIE = 2.0**-13


def block_layout(kind: str) -> tuple[int, int]:
    """The values and the bytes in one block."""
    values, size = require("gguf", "gguf").GGML_QUANT_SIZES[_gguf_type(kind)]
    return values, size


def split_operands(op: str, inputs: Mapping[str, Array], kind: str | None) -> tuple[Array, Array]:
    """The weights and the activations that ggml is given, each with K last. Quantised weights are bytes."""
    a, b = inputs["a"], inputs["b"]
    if not all(x.dtype.name in ("float32", "float16") and 2 <= x.ndim <= 4 and x.size for x in (a, b)):
        raise UnsupportedError("ggml multiplies non-empty float32 and float16 tensors of 2 to 4 dimensions")
    weights, activations = (b.mT, a) if op == "matmul" else (a, b)
    if not kind:
        return weights, activations
    if a.shape[-1] % (size := block_layout(kind)[0]):
        raise UnsupportedError(f"{kind} needs K to be a multiple of {size}, and it is {a.shape[-1]}")
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise UnsupportedError(f"ggml does not define a product in {kind} of NaN or infinity")
    with np.errstate(all="ignore"):
        return _quantized(weights, kind), off_ties(activations, kind)


def as_multiplied(weights: Array, activations: Array, kind: str | None, on_cpu: bool) -> tuple[Array, Array]:
    """The numbers that ggml multiplies, from operands in the form that `split_operands` gives.

    Activations are rounded only for the CPU, since what a GPU does to them depends on the shape.
    """
    with np.errstate(all="ignore"):
        if not kind:
            rounds = on_cpu and weights.dtype == np.float16
            return weights, activations.astype(np.float16).astype(
                activations.dtype
            ) if rounds else activations
        restored = _dequantized(weights, kind)
        if not on_cpu:
            return restored, activations
        scaled, scale = _scaled_blocks(activations, kind)
        # ggml's vector code rounds ties to even, unlike its scalar code and gguf's.
        integers = np.rint(scaled)
        stored = scale if ACTIVATION_TYPES[kind] == "q8_k" else _through_float16(scale)
        rounded = (integers * stored).reshape(activations.shape)
        if kind not in _OFFSET_TYPES:
            return restored, rounded
        # Each offset is multiplied by a stored sum of activations. Two more terms for each group put that
        # product in and take the exact one out, which also shows the error model how much may cancel.
        group, level_bytes = _OFFSET_TYPES[kind]
        lowest = weights.reshape(-1, block_layout(kind)[1]).copy()
        lowest[:, level_bytes] = 0
        offsets = _dequantized(lowest.reshape(weights.shape), kind)[..., ::group]
        counts = integers.reshape(len(integers), -1, group).sum(-1)
        exact = (counts * stored).reshape(*activations.shape[:-1], -1)
        sums = (
            _through_float16(counts * scale).reshape(exact.shape)
            if ACTIVATION_TYPES[kind] == "q8_1"
            else exact
        )
        return np.concatenate([restored, offsets, -offsets], -1), np.concatenate([rounded, sums, exact], -1)


def _dequantized(weights: Array, kind: str) -> Array:
    return np.asarray(require("gguf", "gguf").dequantize(weights, _gguf_type(kind)))


def _gguf_type(kind: str) -> Any:
    types = require("gguf", "gguf").GGMLQuantizationType
    if kind.upper() not in types.__members__:
        raise UnsupportedError(f"this gguf package has no {kind}: pip install --upgrade gguf")
    return types[kind.upper()]


def _quantized(weights: Array, kind: str) -> Array:
    rows = np.ascontiguousarray(weights, np.float32)
    if kind in K_QUANTS:
        return quantize_k(rows, kind)
    return np.asarray(require("gguf", "gguf").quantize(rows, _gguf_type(kind)))


def _scaled_blocks(activations: Array, kind: str) -> tuple[Array, Array]:
    """Each block of activations scaled to reach 127, and the scale that undoes that."""
    blocks = activations.astype(np.float32).reshape(-1, block_layout(kind)[0])
    largest = np.abs(blocks).max(-1, keepdims=True)
    # These forms can differ in the last bit, which is enough to move a value to the next integer.
    scale, inverse = largest / np.float32(127), np.float32(127) / largest
    if ACTIVATION_TYPES[kind] == "q8_k":
        scale = 1 / inverse
    elif platform.machine() not in ("x86_64", "AMD64"):
        inverse = 1 / scale
    return blocks * np.where(np.isinf(inverse), np.float32(0), inverse), scale


def off_ties(activations: Array, kind: str) -> Array:
    """Moves values slightly toward zero where they are near a tie, which builds of ggml round either way."""
    with np.errstate(all="ignore"):
        size = np.abs(_scaled_blocks(activations, kind)[0]).reshape(activations.shape)
        moved = activations * (1 - 2 * _NEAR_A_TIE / size)
    return np.where(np.abs(size % 1 - 0.5) < _NEAR_A_TIE, moved, activations)


def _through_float16(values: Array) -> Array:
    return values.astype(np.float16).astype(np.float32)

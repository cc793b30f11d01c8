"""ggml's quantised products. Most faults are ggml's own kernel, given the bytes that the bug would see."""

from collections.abc import Callable
from functools import partial

import gguf
import numpy as np

import ulpwatch
from benchmarks.corpus import pick
from benchmarks.problems import Array, Random
from benchmarks.quantised.trial import Kernel, Trial, draw
from benchmarks.real_ggml import Quantized, quantize, run_ggml

# Where a block keeps its scale, its minimum, its nibbles and its further bits.
_FIELDS = {
    "q4_0": {"scale": slice(2), "nibbles": slice(2, 18)},
    "q4_1": {"scale": slice(2), "minimum": slice(2, 4), "nibbles": slice(4, 20)},
    "q5_0": {"scale": slice(2), "high": slice(2, 6), "nibbles": slice(6, 22)},
    "q5_1": {"scale": slice(2), "minimum": slice(2, 4), "high": slice(4, 8), "nibbles": slice(8, 24)},
    "q8_0": {"scale": slice(2)},
    "mxfp4": {"scale": slice(1), "nibbles": slice(1, 17)},
    "q2_k": {"scale": slice(80, 82), "minimum": slice(82, 84)},
    "q3_k": {"high": slice(32), "scale": slice(108, 110)},
    "q4_k": {"scale": slice(2), "minimum": slice(2, 4), "nibbles": slice(16, 144)},
    "q5_k": {"scale": slice(2), "minimum": slice(2, 4), "high": slice(16, 48), "nibbles": slice(48, 176)},
    "q6_k": {"nibbles": slice(128), "high": slice(128, 192), "scale": slice(208, 210)},
}
# Each fault's cause, the field that it misreads, and how.
_MISREADINGS: dict[str, tuple[str, str, Callable[[Array], Array]]] = {
    "swapped_nibbles": ("packing", "nibbles", lambda x: x << 4 | x >> 4),
    "high_bits_left_out": ("packing", "high", np.zeros_like),
    "next_blocks_scale": ("scale", "scale", lambda x: np.roll(x, -1, 0)),
    "minimum_left_out": ("zero_point", "minimum", np.zeros_like),
}


def _trial(kind: str, rng: Random, data: str) -> Trial:
    code = gguf.GGMLQuantizationType[kind.upper()]
    values, size = gguf.GGML_QUANT_SIZES[code]
    length = pick(rng, (512, 1024, 2816, 4096))
    blocks = quantize(kind, draw(rng, data, (pick(rng, (16, 33, 64)), length), 0.05)).blocks
    x = ulpwatch.ggml.without_ties(draw(rng, data, (pick(rng, (1, 4, 13)), length)), kind)

    def multiply(weights: Array, activations: Array) -> Array:
        return np.asarray(run_ggml("mul_mat", Quantized(kind, weights), activations)[0, 0])

    def misread(field: str, change: Callable[[Array], Array]) -> Array:
        seen = blocks.reshape(-1, size).copy()
        seen[:, _FIELDS[kind][field]] = change(seen[:, _FIELDS[kind][field]])
        return multiply(seen.reshape(blocks.shape), x)

    def with_truncated_activations() -> Array:
        groups = x.reshape(-1, values)
        step = np.abs(groups).max(1, keepdims=True) / 127
        return multiply(blocks, (np.trunc(groups / step * np.float32(1 + 2**-20)) * step).reshape(x.shape))

    def by_gguf() -> Array:
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        return np.asarray(gguf.dequantize(gguf.quantize(x, q8_0), q8_0) @ gguf.dequantize(blocks, code).T)

    kernels = {
        "ggml": Kernel(partial(multiply, blocks, x)),
        "last_block_dropped": Kernel(partial(multiply, blocks[:, :-size], x[:, :-values]), "missing_term"),
        "truncated_activations": Kernel(with_truncated_activations, "rounding"),
    }
    if values == 32 and "minimum" not in _FIELDS[kind]:
        kernels["gguf"] = Kernel(by_gguf)
    for name, (cause, field, change) in _MISREADINGS.items():
        if field in _FIELDS[kind]:
            kernels[name] = Kernel(partial(misread, field, change), cause)
    inputs = ulpwatch.ggml.mul_mat_inputs(blocks, x, kind)
    return Trial("mul_mat", inputs, {}, kernels, inputs["b"].astype(np.float64) @ inputs["a"].T)


TRIALS: dict[str, Callable[[Random, str], Trial]] = {kind: partial(_trial, kind) for kind in _FIELDS}

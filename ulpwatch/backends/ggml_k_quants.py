"""Writes weights as ggml's K-quants, which the `gguf` package reads but cannot write.

A block holds 256 values in groups of 16 or 32. Each group has an integer scale, and the block has a float16
scale for those. The scales here just span each group. ggml searches for better ones, which matters to a
model, but not to a test of the kernel that multiplies them.
"""

from collections.abc import Callable

import numpy as np

from ulpwatch.tensors.dtypes import Array

_BLOCK_SIZE = 256


def quantize_k(rows: Array, kind: str) -> Array:
    """The bytes of each row of float32 weights. `kind` is one of `K_QUANTS`."""
    fields = K_QUANTS[kind](rows.reshape(-1, _BLOCK_SIZE))
    return np.hstack([field.view(np.uint8) for field in fields]).reshape(*rows.shape[:-1], -1)


def _q2_k(blocks: Array) -> list[Array]:
    step, scales, minimum_step, minima, levels = _with_minima(blocks, 16, 3, 15)
    return [scales | minima << 4, _packed(levels, 2, 32), step, minimum_step]


def _q3_k(blocks: Array) -> list[Array]:
    step, scales, levels = _symmetric(blocks, 4, 32)
    scales = (scales + 32).view(np.uint8)
    return [
        _packed(levels >> 2, 1, 32),
        _packed(levels, 2, 32),
        _packed(scales, 4, 8),
        _packed(scales >> 4, 2, 4),
        step,
    ]


def _q4_k(blocks: Array) -> list[Array]:
    step, scales, minimum_step, minima, levels = _with_minima(blocks, 32, 15, 63)
    return [step, minimum_step, *_six_bit_pairs(scales, minima), _packed(levels, 4, 32)]


def _q5_k(blocks: Array) -> list[Array]:
    step, scales, minimum_step, minima, levels = _with_minima(blocks, 32, 31, 63)
    return [
        step,
        minimum_step,
        *_six_bit_pairs(scales, minima),
        _packed(levels >> 4, 1, 32),
        _packed(levels, 4, 32),
    ]


def _q6_k(blocks: Array) -> list[Array]:
    step, scales, levels = _symmetric(blocks, 32, 128)
    return [_packed(levels, 4, 64), _packed(levels >> 4, 2, 32), scales, step]


def _with_minima(blocks: Array, group: int, top_level: int, top_scale: int) -> tuple[Array, ...]:
    """The fields of step * scale * level - minimum_step * minimum."""
    groups = blocks.reshape(len(blocks), -1, group)
    depths = np.maximum(-groups.min(-1), 0)
    minimum_step = (depths.max(-1, keepdims=True) / top_scale).astype(np.float16)
    minima = _counted(depths, minimum_step, 0, top_scale)
    raised = groups + (minimum_step * minima)[..., None]
    spans = np.maximum(raised.max(-1), 0) / top_level
    step = (spans.max(-1, keepdims=True) / top_scale).astype(np.float16)
    scales = _counted(spans, step, 0, top_scale)
    levels = _counted(raised, (step * scales)[..., None], 0, top_level).reshape(blocks.shape)
    return step, scales.astype(np.uint8), minimum_step, minima.astype(np.uint8), levels.astype(np.uint8)


def _symmetric(blocks: Array, middle_level: int, scale_limit: int) -> tuple[Array, ...]:
    """The fields of step * scale * (level - middle_level). The value farthest from 0 gets level 0."""
    groups = blocks.reshape(len(blocks), -1, 16)
    spans = _farthest(groups)[..., 0] / -middle_level
    step = (_farthest(spans) / -scale_limit).astype(np.float16)
    scales = _counted(spans, step, -scale_limit, scale_limit - 1)
    levels = _counted(groups, (step * scales)[..., None], -middle_level, middle_level - 1) + middle_level
    return step, scales.astype(np.int8), levels.astype(np.uint8).reshape(blocks.shape)


def _farthest(values: Array) -> Array:
    return np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)


def _counted(values: Array, step: Array, low: int, high: int) -> Array:
    """The nearest number of steps from `low` to `high`, as floats."""
    return np.asarray(np.clip(np.rint(np.nan_to_num(values / step)), low, high))


def _packed(values: Array, bits: int, run: int) -> Array:
    """The low `bits` of each value. A run of values fills the lowest free bits of a run of bytes."""
    fields = (values & 2**bits - 1).reshape(len(values), -1, 8 // bits, run)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.asarray(np.bitwise_or.reduce(fields << shifts, axis=2)).reshape(len(values), -1)


def _six_bit_pairs(scales: Array, minima: Array) -> list[Array]:
    """Eight of each in 12 bytes. The last four of each keep their top two bits above the first four."""
    first = [field[:, :4] | field[:, 4:] >> 4 << 6 for field in (scales, minima)]
    return [*first, scales[:, 4:] & 15 | minima[:, 4:] << 4]


K_QUANTS: dict[str, Callable[[Array], list[Array]]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
}

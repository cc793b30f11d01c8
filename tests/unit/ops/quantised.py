"""Quantised operands and kernels, written apart from the ops that judge them."""

import ml_dtypes
import numpy as np

f32, f16, bf16 = np.float32, np.float16, ml_dtypes.bfloat16
e4m3, e8m0, e2m1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.float4_e2m1fn
int4, uint4 = ml_dtypes.int4, ml_dtypes.uint4


def spread(by_block, block, shape):
    return by_block.astype(f32).repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def packed(values, axis, word=np.uint8, order=None):
    """Nibble i of each word holds element order[i] of its run."""
    count = 2 * np.dtype(word).itemsize
    codes = np.moveaxis(values.view(np.uint8) & 15, axis, -1).astype(np.uint32)
    codes = np.pad(codes, ((0, 0), (0, -codes.shape[-1] % count))).reshape(len(codes), -1, count)
    words = sum(codes[..., source] << 4 * place for place, source in enumerate(order or range(count)))
    return np.ascontiguousarray(np.moveaxis(words.astype(word), -1, axis))


def swizzled(scale):
    codes = np.pad(scale.view(np.uint8), ((0, -len(scale) % 128), (0, -scale.shape[1] % 4)))
    return codes.reshape(len(codes) // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).ravel().view(scale.dtype)


def mx_inputs(rng, m=24, k=256, n=40, a=e2m1, b=e2m1):
    blocks = -(-k // 32)
    return {
        "a": (2 * rng.standard_normal((m, k))).astype(a),
        "b": (2 * rng.standard_normal((k, n))).astype(b),
        "a_scale": (2.0 ** rng.integers(-2, 2, (m, blocks))).astype(e8m0),
        "b_scale": (2.0 ** rng.integers(-2, 2, (blocks, n))).astype(e8m0),
    }


MX = {"a_block": [1, 32], "b_block": [32, 1]}


def mx_kernel(a, b, a_scale, b_scale):
    return (a.astype(f32) * spread(a_scale, (1, 32), a.shape)) @ (
        b.astype(f32) * spread(b_scale, (32, 1), b.shape)
    )


def w4_inputs(rng, m=8, k=512, n=64, half=f16, mean=0.0):
    groups = -(-k // 128)
    return {
        "a": (mean + rng.standard_normal((m, k))).astype(half),
        "b": rng.integers(0, 16, (k, n)).astype(uint4),
        "b_scale": (0.005 + rng.random((groups, n)) / 100).astype(half),
        "b_zero": rng.integers(5, 11, (groups, n)).astype(uint4),
    }


W4 = {"b_block": [128, 1]}


def w4_kernel(a, b, b_scale, b_zero, way="marlin"):
    def half(x):
        return x.astype(a.dtype).astype(f32)

    x, q, (s, z) = a.astype(f32), b.astype(f32), (spread(v, (128, 1), b.shape) for v in (b_scale, b_zero))
    if way == "afterwards":
        runs = [slice(k, k + 128) for k in range(0, len(b), 128)]
        sums = [(x[:, r] @ q[r] - x[:, r].sum(1, keepdims=True) * z[r.start]) * s[r.start] for r in runs]
        return sum(sums).astype(a.dtype)
    weights = {
        "marlin": half((q - z) * s),
        "fma": half(q * s - half(z * s)),
        "stepwise": half(half(q * s) - half(z * s)),
    }[way]
    return (x @ weights).astype(a.dtype)


def limits(dtype):
    is_float = np.dtype(dtype).name.startswith("float")
    info = ml_dtypes.finfo(dtype) if is_float else ml_dtypes.iinfo(dtype)
    return f32(info.min), f32(info.max), is_float


def quantise(x, dtype, block=32, recipe="absmax", scale_dtype=f32, scales=None, used=None, rounding=np.rint):
    """Along the last axis. `scales` changes the scales, and `used` only those that x is divided by."""
    low, high, is_float = limits(dtype)
    x = x.astype(f32)
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % block))).reshape(len(x), -1, block)
    least, most = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    size = np.maximum(np.maximum(most, -least), f32(1e-30))
    scale = {
        "absmax": size / high,
        "minmax": np.maximum(most - least, f32(1e-30)) / (high - low),
        "floor": np.exp2(np.floor(np.log2(size)) - np.floor(np.log2(high))),
    }[recipe]
    scale = (scales(scale) if scales else scale).astype(scale_dtype)
    zero = np.clip(low - np.rint(least / scale.astype(f32)), low, high) if recipe == "minmax" else 0 * least
    ratio = x * (1 / spread(used(scale.astype(f32)) if used else scale, (1, block), x.shape))
    step = np.ones(x.shape, f32)
    if is_float:
        info = ml_dtypes.finfo(dtype)
        step = np.exp2(np.floor(np.log2(np.maximum(np.abs(ratio), f32(info.tiny)))) - info.nmant)
    out = np.clip(rounding(ratio / step) * step + spread(zero, (1, block), x.shape), low, high).astype(dtype)
    return {"out": out, "scale": scale} | ({"zero": zero.astype(dtype)} if recipe == "minmax" else {})

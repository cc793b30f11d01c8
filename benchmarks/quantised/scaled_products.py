"""Trials of `scaled_matmul`, with the operands as kernels get them, and their correct kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from mmasim.nv_ptx.sim import TCGen05MMABlockScale
from torchao.prototype.mx_formats.utils import to_blocked

from benchmarks.corpus import pick
from benchmarks.problems import Array, Random
from benchmarks.pytorch import to_tensor
from benchmarks.quantised import formats
from benchmarks.quantised.formats import E2M1, Matrix
from benchmarks.quantised.matrix_units import UNITS, unit_sums
from benchmarks.quantised.scaled_faults import AWQ_ORDER, Product, faults, in_words
from benchmarks.quantised.trial import Kernel, Trial, draw, padded, spread, stored

_OUTPUTS = ("float32", "bfloat16", "float16")


def _operands(rng: Random, data: str, length: int, widths: tuple[int, ...] = (16, 40, 136)) -> list[Array]:
    rows, columns = pick(rng, (1, 7, 16, 33)), pick(rng, widths)
    return [draw(rng, data, (rows, length)), draw(rng, data, (columns, length), 0.05)]


def _bias(rng: Random, w: Array, out: str) -> Array | None:
    return stored(rng.normal(size=len(w)), out) if rng.random() < 0.3 else None


def _trial(p: Product, rng: Random, correct: dict[str, Kernel]) -> Trial:
    inputs: dict[str, Any] = {"a": p.a} if p.bias is None else {"a": p.a, "bias": p.bias}
    params: dict[str, Any] = {"alpha": p.alpha}
    for name, x in (("a", p.a), ("b", p.w)):
        if not isinstance(x, Matrix):
            continue
        parts = {name: x.words, f"{name}_scale": x.scale, f"{name}_zero": x.zero}
        inputs |= {key: part if name == "a" else part.T for key, part in parts.items() if part is not None}
        params |= x.storage(f"{name}_dtype", f"{name}_packing")
        params[f"{name}_block"] = x.block if name == "a" else x.block[::-1]
        if p.swizzled:
            inputs[f"{name}_scale"], params[f"{name}_scale_layout"] = to_blocked(x.scale), "swizzled"
    if p.packing != "bytes":
        assert p.w.zero is not None
        params["b_packing"], plain = p.packing, list(range(8))
        if p.packing == "awq":
            inputs |= {"b": in_words(p.w.codes.T, AWQ_ORDER), "b_zero": in_words(p.w.zero.T, AWQ_ORDER)}
        else:
            inputs |= {"b": in_words(p.w.codes, plain).T, "b_zero": in_words(p.w.zero.T - 1, plain)}

    def dequantised_first() -> Array:
        return p.finish((to_tensor(p.left, "float32") @ to_tensor(p.w.dequantised, "float32").T).numpy())

    kernels = {"tiled": Kernel(p.tiled), "torch_float32": Kernel(dequantised_first), **correct}
    return Trial("scaled_matmul", inputs, params, kernels | faults(p, rng), p.exact)


def _on_blackwell(p: Product, a: Matrix) -> Array:
    """The block-scaled instructions, as mmasim simulates them."""
    element = a.element.split("_")[1].removesuffix("fn")
    kind = "k64.kind::mxf4nvf4" if a.element == E2M1 else "k32.kind::mxf8f6f4"
    scale = "ue8m0" if a.block[1] == 32 else "ue4m3"
    unit = TCGen05MMABlockScale(
        "Blackwell", f"m128n8{kind}.block{a.block[1]}.f32.{element}.{element}.{scale}"
    )
    words, scales = [], []
    for x in (a, p.w):
        whole = replace(x, codes=padded(x.codes, (1, unit.k)))
        words.append(torch.as_tensor(whole.words).chunk(whole.codes.shape[1] // unit.k, 1))
        last = torch.arange(whole.codes.shape[1] // x.block[1]).clamp(max=x.scale.shape[1] - 1)
        scales.append(x.scale[:, last].chunk(len(words[0]), 1))
    total = torch.zeros(len(a.codes), len(p.w.codes))
    for left, right, left_scale, right_scale in zip(*words, *scales, strict=True):
        total = unit(left, right.T, total, left_scale, right_scale.T)
    return p.finish(total.numpy())


def _microscaled(element: str | None, rng: Random, data: str) -> Trial:
    """In an MX format, or with no `element` in NVFP4."""
    x, w = _operands(rng, data, pick(rng, (128, 200, 512, 1050, 2048)))
    out = pick(rng, _OUTPUTS)
    a, b = (formats.mx(each, element) if element else formats.nvfp4(each) for each in (x, w))
    alpha = 1.0 if element else float(formats.tensor_scale(x) * formats.tensor_scale(w))
    p = Product(a, b, out, alpha, _bias(rng, w, out), swizzled=rng.random() < 0.5)
    return _trial(p, rng, {"b200": Kernel(partial(_on_blackwell, p, a), precision={"hardware": "b200"})})


def _blockwise_float8(rng: Random, data: str) -> Trial:
    x, w = _operands(rng, data, pick(rng, (384, 576, 1024, 2048)), (136, 256, 320))
    a, out = formats.float8(x[:16], (1, 128)), pick(rng, _OUTPUTS)
    p = Product(a, formats.float8(w, (128, 128)), out)

    def on_hopper() -> Array:
        left, right = (replace(each, codes=padded(each.codes, (1, 128))).words for each in (a, p.w))
        sums = unit_sums(UNITS["h100", a.element], left, right, a.scale.shape[1])
        scales = a.scale.numpy().T[:, :, None] * p.w.scales[:, ::128].T[:, None].astype(np.float32)
        return p.finish((sums * scales).sum(0))

    return _trial(p, rng, {"h100": Kernel(on_hopper, precision={"hardware": "h100", "promote_every": 128})})


def _rowwise_float8(rng: Random, data: str) -> Trial:
    length, out = pick(rng, (128, 528, 2048)), pick(rng, _OUTPUTS)
    x, w = _operands(rng, data, length, (16, 48, 128))
    a, b = (formats.float8(each, (1, length)) for each in (x, w))
    p = Product(a, b, out, bias=_bias(rng, w, out))

    def by_torch() -> Array:
        bias = None if p.bias is None else to_tensor(p.bias, out)
        return stored(
            torch._scaled_mm(a.words, b.words.T, a.scale, b.scale.T, bias, None, getattr(torch, out)), out
        )

    return _trial(p, rng, {"torch_scaled_mm": Kernel(by_torch)})


def _int4(packing: str, rng: Random, data: str) -> Trial:
    """16-bit activations, and 4-bit weights with zero points."""
    half, group = pick(rng, _OUTPUTS[1:]), pick(rng, (32, 64, 128))
    x, w = _operands(rng, data, pick(rng, (256, 328, 1024, 1096, 4096)))
    b = formats.uint4(w, group)
    assert b.zero is not None
    # GPTQ stores a zero point less one, and so cannot hold 0.
    zero = np.maximum(b.zero, packing == "gptq")
    b = replace(b, scale=b.scale.to(getattr(torch, half)), zero=zero)
    p = Product(stored(x, half), b, half, bias=_bias(rng, w, half), packing=packing)

    def weights_in_16_bits() -> Array:
        bias = None if p.bias is None else to_tensor(p.bias, half)
        weights = to_tensor(b.centred, half) * to_tensor(b.scales, half)
        return stored(torch.nn.functional.linear(to_tensor(p.left, half), weights, bias), half)

    def zero_apart() -> Array:
        offsets = spread(zero, b.block, w.shape) * b.scales
        left, right, offsets = (each.astype(np.float32) for each in (p.left, b.values * b.scales, offsets))
        return p.finish(left @ right.T - left @ offsets.T)

    return _trial(
        p, rng, {"weights_in_16_bits": Kernel(weights_in_16_bits), "zero_apart": Kernel(zero_apart)}
    )


def _torch_int4(rng: Random, data: str) -> Trial:
    """PyTorch's weights are (value - 8) * scale + offset, so their zero points are not whole."""
    half, group = pick(rng, _OUTPUTS[1:]), pick(rng, (32, 64, 128))
    x, w = _operands(rng, data, pick(rng, (256, 1024, 4096)), (16, 64, 128))
    b = formats.uint4(w, group)
    assert b.zero is not None
    scale, offset = b.scale.to(getattr(torch, half)), to_tensor((8 - b.zero) * b.scale.numpy(), half)
    zero = (8 - offset.double() / scale.double()).numpy()
    p = Product(stored(x, half), replace(b, scale=scale, zero=zero), half)

    def by_torch() -> Array:
        packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(b.codes).int(), 1)
        both = torch.stack([scale.T, offset.T], -1).contiguous()
        return stored(torch._weight_int4pack_mm_for_cpu(to_tensor(p.left, half), packed, group, both), half)

    return _trial(p, rng, {"torch_int4pack_mm": Kernel(by_torch)})


TRIALS: dict[str, Callable[[Random, str], Trial]] = {
    **{name: partial(_microscaled, element) for name, element in formats.MX.items()},
    "nvfp4": partial(_microscaled, None),
    "float8_blockwise": _blockwise_float8,
    "float8_rowwise": _rowwise_float8,
    **{f"int4_{packing}": partial(_int4, packing) for packing in ("bytes", "gptq", "awq")},
    "int4_torch": _torch_int4,
}

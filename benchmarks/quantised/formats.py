"""Matrices as torchao quantises them, in blocks along their rows."""

from dataclasses import dataclass
from typing import Any

import gfloat
import numpy as np
import torch
from gfloat import formats
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from torchao.quantization import quant_primitives

from benchmarks.problems import Array, Shape
from benchmarks.quantised.trial import padded, spread

E2M1, E4M3 = "float4_e2m1fn", "float8_e4m3fn"
FLOATS = {
    E4M3: formats.format_info_ocp_e4m3,
    "float8_e5m2": formats.format_info_ocp_e5m2,
    "float6_e2m3fn": formats.format_info_ocp_e2m3,
    "float6_e3m2fn": formats.format_info_ocp_e3m2,
    E2M1: formats.format_info_ocp_e2m1,
}
MX = {
    "mxfp8_e4m3": E4M3,
    "mxfp8_e5m2": "float8_e5m2",
    "mxfp6_e2m3": "float6_e2m3fn",
    "mxfp6_e3m2": "float6_e3m2fn",
    "mxfp4": E2M1,
}
_TORCHAO_NAMES = {"float6_e2m3fn": "fp6_e2m3", "float6_e3m2fn": "fp6_e3m2", E2M1: torch.float4_e2m1fn_x2}


@dataclass(frozen=True)
class Matrix:
    """Stands for (value - zero) * scale. `codes` has each element's bits in a byte of its own."""

    codes: Array
    element: str
    block: Shape
    scale: torch.Tensor
    zero: Array | None = None

    @property
    def values(self) -> Array:
        if self.element not in FLOATS:
            return self.codes.view(np.int8 if self.element == "int8" else np.uint8).astype(np.float64)
        form = FLOATS[self.element]
        return np.asarray(gfloat.decode_ndarray(form, np.arange(2**form.k))[self.codes])

    @property
    def centred(self) -> Array:
        return self.values - (0 if self.zero is None else spread(self.zero, self.block, self.codes.shape))

    @property
    def scales(self) -> Array:
        """Each element's."""
        return spread(self.scale.double().numpy(), self.block, self.codes.shape)

    @property
    def dequantised(self) -> Array:
        return np.asarray(self.centred * self.scales)

    @property
    def words(self) -> Any:
        """As a kernel gets the elements: two nibbles to a byte, float6 in bytes, or in their own dtype."""
        if self.element in (E2M1, "uint4"):
            return self.codes[:, ::2] | self.codes[:, 1::2] << 4
        if self.element.startswith("float6"):
            return self.codes
        return torch.from_numpy(self.codes.copy()).view(getattr(torch, self.element))

    def storage(self, dtype_key: str, packing_key: str) -> dict[str, str]:
        """The params that say how `words` holds the elements."""
        if self.element.startswith("float6"):
            return {dtype_key: self.element, packing_key: "none"}
        return {dtype_key: self.element} if self.element in (E2M1, "uint4") else {}


def codes_of(words: torch.Tensor, element: str, shape: Shape) -> Array:
    """The reverse of `Matrix.words`, without any padding."""
    codes = words.view(torch.uint8).numpy()
    if element in (E2M1, "uint4"):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)
    return np.ascontiguousarray(codes[: shape[0], : shape[1]])


def mx(x: Array, element: str, recipe: str = "floor") -> Matrix:
    name, mode = _TORCHAO_NAMES.get(element) or getattr(torch, element), ScaleCalculationMode[recipe.upper()]
    scale, words = to_mx(torch.from_numpy(padded(x, (1, 32))), name, 32, mode)
    return Matrix(codes_of(words, element, x.shape), element, (1, 32), scale.reshape(len(x), -1))


def tensor_scale(x: Array) -> np.float32:
    """NVFP4's, with which the largest block's scale is the largest e4m3."""
    return np.float32(np.abs(x).max() / np.float32(448 * 6))


def nvfp4(x: Array) -> Matrix:
    scale, words = nvfp4_quantize(torch.from_numpy(padded(x, (1, 16))), 16, torch.tensor(tensor_scale(x)))
    return Matrix(codes_of(words, E2M1, x.shape), E2M1, (1, 16), scale.reshape(len(x), -1))


def float8(x: Array, block: Shape) -> Matrix:
    whole = torch.from_numpy(padded(x, block))
    scale = quant_primitives._choose_scale_float8(whole, list(block))
    return Matrix(
        codes_of(quant_primitives._quantize_affine_float8(whole, scale), E4M3, x.shape), E4M3, block, scale
    )


def uint4(x: Array, group: int) -> Matrix:
    whole, block = torch.from_numpy(padded(x, (1, group))), (1, group)
    mapping = quant_primitives.MappingType.ASYMMETRIC
    scale, zero = quant_primitives.choose_qparams_affine(whole, mapping, block, torch.uint8, 0, 15)
    codes = codes_of(
        quant_primitives.quantize_affine(whole, block, scale, zero, torch.uint8, 0, 15), "uint8", x.shape
    )
    return Matrix(codes, "uint4", block, scale.reshape(len(x), -1), zero.reshape(len(x), -1).numpy())

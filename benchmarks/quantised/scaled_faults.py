"""A tiled kernel for a product of quantised matrices, and the bugs that such kernels have."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torchao.prototype.mx_formats.utils import to_blocked

from benchmarks.problems import Array, Random
from benchmarks.quantised.formats import E2M1, Matrix
from benchmarks.quantised.trial import Kernel, padded, stored, truncated

# The neighbour that AWQ keeps in each nibble of an int32, from the lowest.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
_TILE = 32


@dataclass(frozen=True)
class Product:
    """alpha a w^T + bias, in the dtype `out`. `packing` is how the kernel gets 4-bit weights."""

    a: Matrix | Array
    w: Matrix
    out: str
    alpha: float = 1.0
    bias: Array | None = None
    swizzled: bool = False
    packing: str = "bytes"

    @property
    def left(self) -> Array:
        return self.a.dequantised if isinstance(self.a, Matrix) else self.a.astype(np.float64)

    @property
    def exact(self) -> Array:
        return self.alpha * (self.left @ self.w.dequantised.T) + self._added.astype(np.float64)

    @property
    def _added(self) -> Array:
        return np.zeros((), np.float32) if self.bias is None else self.bias.astype(np.float32)

    def tile_sums(self) -> Array:
        """Each tile of K is summed in float32 as it is stored, and then scaled."""
        length, step = self.w.codes.shape[1], min(_TILE, self.w.block[1])
        a = (self.a.centred, self.a.scales) if isinstance(self.a, Matrix) else (self.a, np.ones((1, length)))
        left, left_scales, right, right_scales = (
            x.astype(np.float32) for x in (*a, self.w.centred, self.w.scales)
        )
        return np.stack(
            [
                (left[:, k : k + step] @ right[:, k : k + step].T)
                * (left_scales[:, k, None] * right_scales[:, k])
                for k in range(0, length, step)
            ]
        )

    def finish(self, sums: Array, store: Callable[[Array, str], Array] = stored) -> Array:
        return store(sums * np.float32(self.alpha) + self._added, self.out)

    def tiled(self) -> Array:
        return self.finish(self.tile_sums().sum(0))


def faults(p: Product, rng: Random) -> dict[str, Kernel]:
    kernels = {
        name: Kernel(replace(p, w=seen).tiled, cause)
        for misread in (_elements, _scales, _zeros)
        for name, cause, seen in misread(p)
    }
    length, group = p.w.codes.shape[1], p.w.block[1]
    step = min(_TILE, group)

    def without(tiles: int | slice) -> Array:
        return p.finish(np.delete(p.tile_sums(), tiles, 0).sum(0))

    def in_bfloat16() -> Array:
        total = np.zeros((), np.float32)
        for sums in p.tile_sums():
            total = stored(total + sums, "bfloat16").astype(np.float32)
        return p.finish(total)

    kernels["tile_dropped"] = Kernel(partial(without, int(rng.integers(length // step))), "missing_term")
    kernels["bfloat16_accumulator"] = Kernel(in_bfloat16, "low_precision")
    if length % group:
        partial_block = slice(length // group * group // step, None)
        kernels["partial_block_dropped"] = Kernel(partial(without, partial_block), "missing_term")
    if p.out != "float32":
        kernels["truncating_store"] = Kernel(lambda: p.finish(p.tile_sums().sum(0), truncated), "rounding")
    if p.bias is not None:
        kernels["bias_left_out"] = Kernel(replace(p, bias=None).tiled, "missing_term")
    if p.alpha != 1:
        kernels["tensor_scale_left_out"] = Kernel(replace(p, alpha=1.0).tiled, "scale")
    if isinstance(p.a, Matrix):
        first_row = replace(p.a, scale=p.a.scale.float()[:1].expand_as(p.a.scale))
        kernels["first_rows_scales"] = Kernel(replace(p, a=first_row).tiled, "scale")
    return kernels


def _elements(p: Product) -> Iterator[tuple[str, str, Matrix]]:
    codes, (rows, length) = p.w.codes, p.w.codes.shape
    if p.w.element == E2M1:
        yield "subnormal_flushed", "flush_to_zero", replace(p.w, codes=np.where(codes & 7 == 1, 0, codes))
    if p.w.element == "float6_e2m3fn":
        yield "read_as_e3m2", "packing", replace(p.w, element="float6_e3m2fn")
    if p.w.element not in (E2M1, "uint4"):
        return
    if p.packing == "awq":
        in_memory = codes[np.arange(rows).reshape(-1, 8)[:, AWQ_ORDER].ravel()]
        yield "awq_nibbles_in_plain_order", "packing", replace(p.w, codes=in_memory)
        return
    yield "swapped_nibbles", "packing", replace(p.w, codes=codes[:, np.arange(length) ^ 1])
    # Words [K / count, N] are read as [K, N / count].
    count = 8 if p.packing == "gptq" else 2
    across = codes.T.reshape(-1, count, rows).mT.reshape(length, rows).T
    yield "packed_along_n", "packing", replace(p.w, codes=across)
    if p.packing == "bytes" and not length % 32:
        # As ggml packs them: the low nibbles are a block's first half.
        halves = codes.reshape(rows, -1, 16, 2).mT.reshape(rows, length)
        yield "nibbles_read_as_halves", "packing", replace(p.w, codes=halves)


def _scales(p: Product) -> Iterator[tuple[str, str, Matrix]]:
    scale = p.w.scale.float()
    seen = {
        "scales_left_out": torch.ones_like(scale),
        "next_blocks_scale": scale.flatten().roll(-1).reshape(scale.shape),
        "scale_pointer_not_advanced": scale[:, :1].expand_as(scale),
        "blocks_twice_as_long": scale[:, torch.arange(scale.shape[1]) // 2],
    }
    if p.swizzled:
        seen["swizzle_not_undone"] = to_blocked(scale)[: scale.numel()].reshape(scale.shape)
    else:
        seen["scales_transposed"] = scale.T.reshape(scale.shape)
    for name, misread in seen.items():
        yield name, "scale", replace(p.w, scale=misread)
    if p.w.scale.dtype == torch.float8_e8m0fnu and p.bias is None:
        yield "exponent_bias_of_128", "scaled", replace(p.w, scale=scale / 2)


def _zeros(p: Product) -> Iterator[tuple[str, str, Matrix]]:
    if (zero := p.w.zero) is None:
        return
    seen = {
        "zero_off_by_one": zero - 1,
        "zero_left_out": zero * 0,
        "zero_always_8": zero * 0 + 8,
        "next_blocks_zero": np.roll(zero, -1),
    }
    for name, misread in seen.items():
        yield name, "zero_point", replace(p.w, zero=misread)


def in_words(codes: Array, order: list[int]) -> Array:
    """Each row's nibbles in int32s, eight neighbours to a word, in this order from the lowest."""
    nibbles = padded(codes, (1, 8)).reshape(len(codes), -1, 8)[..., order].astype(np.uint32)
    return np.asarray(
        np.bitwise_or.reduce(nibbles << np.arange(0, 32, 4, dtype=np.uint32), -1).view(np.int32)
    )

"""Products on GPU matrix units, whose every instruction is simulated by mmasim."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from mmasim.amd.sim import MFMA
from mmasim.nv_ptx.sim import MMA, WGMMA, TCGen05MMA

from benchmarks.corpus import pick
from benchmarks.problems import Array, Random
from benchmarks.quantised.trial import Kernel, Trial, draw, stored, truncated

# By hardware and the operands' dtype. The float32 ones multiply in tf32.
UNITS: dict[tuple[str, str], Any] = {
    ("v100", "float16"): MMA("Volta", "m8n8k4.f32.f16.f16.f32"),
    ("a100", "float16"): MMA("Ampere", "m16n8k16.f32.f16.f16.f32"),
    ("a100", "bfloat16"): MMA("Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("a100", "float32"): MMA("Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("ada", "float16"): MMA("Ada Lovelace", "m16n8k16.f32.f16.f16.f32"),
    ("ada", "float8_e4m3fn"): MMA("Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    ("h100", "bfloat16"): WGMMA("Hopper", "m64n8k16.f32.bf16.bf16"),
    ("h100", "float32"): WGMMA("Hopper", "m64n8k8.f32.tf32.tf32"),
    ("h100", "float8_e4m3fn"): WGMMA("Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("h100", "float8_e5m2"): WGMMA("Hopper", "m64n8k32.f32.e5m2.e5m2"),
    ("b200", "float16"): TCGen05MMA("Blackwell", "m64n8k16.kind::f16.f32.f16.f16"),
    ("b200", "float8_e4m3fn"): TCGen05MMA("Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e4m3"),
    ("mi200", "float16"): MFMA("CDNA2", "f32_16x16x16f16"),
    ("mi200", "bfloat16"): MFMA("CDNA2", "f32_16x16x16bf16_1k"),
    ("mi300", "float16"): MFMA("CDNA3", "f32_16x16x16_f16"),
    ("mi300", "float8_e4m3fnuz"): MFMA("CDNA3", "f32_16x16x32_fp8_fp8"),
}
_HALF_ACCUMULATORS = {
    "v100": MMA("Volta", "m8n8k4.f16.f16.f16.f16"),
    "a100": MMA("Ampere", "m16n8k16.f16.f16.f16.f16"),
    "ada": MMA("Ada Lovelace", "m16n8k16.f16.f16.f16.f16"),
    "b200": TCGen05MMA("Blackwell", "m64n8k16.kind::f16.f16.f16.f16"),
}
_TILE = 32


def unit_sums(unit: Any, a: torch.Tensor, w: torch.Tensor, parts: int = 1) -> Array:
    """a [M, K] times w [N, K], with K split evenly among accumulators, as float32 [parts, M, N]."""
    left, right = (x.reshape(len(x), parts, -1).transpose(0, 1) for x in (a, w))
    left, right = torch.broadcast_tensors(left[:, :, None], right[:, None])
    return np.asarray(unit.dpa(left, right, torch.zeros(left.shape[:-1], dtype=unit.d_type)).float().numpy())


def _trial(hardware: str, dtype: str, rng: Random, data: str) -> Trial:
    unit, is_float8 = UNITS[hardware, dtype], dtype.startswith("float8")
    length = pick(rng, (512, 1024, 4096, 8192) if is_float8 else (256, 768, 2048, 4096))
    a, w = (
        torch.from_numpy(draw(rng, data, (rows, length), scale).clip(-240, 240)).to(getattr(torch, dtype))
        for rows, scale in ((pick(rng, (4, 9, 16)), 1), (pick(rng, (8, 16, 24)), 1 if is_float8 else 0.05))
    )
    half = "bfloat16" if is_float8 else dtype
    out = pick(rng, ("float32", half))
    splits, interval = pick(rng, (2, 4, 8)), pick(rng, (64, 128, 256))
    tile = torch.arange(length) // _TILE == int(rng.integers(length // _TILE))
    declared: dict[str, Any] = {"hardware": hardware} | ({"inputs": "tf32"} if dtype == "float32" else {})

    @cache
    def sums(parts: int) -> Array:
        return unit_sums(unit, a, w, parts)

    def added(parts: int, held_in: str = "float32") -> Array:
        return stored(stored(sums(parts), held_in).astype(np.float32).sum(0), out)

    def over(terms: torch.Tensor) -> Array:
        return stored(unit_sums(unit, a[:, terms], w[:, terms])[0], out)

    def kernel(run: Callable[[], Array], cause: str | None = None, **more: object) -> Kernel:
        return Kernel(run, cause, declared | more)

    every = torch.arange(length)
    kernels = {
        "in_order": kernel(partial(added, 1)),
        "split_k": kernel(partial(added, splits)),
        "tile_dropped": kernel(partial(over, every[~tile]), "missing_term"),
        "last_instruction_dropped": kernel(partial(over, every[: -unit.k]), "missing_term"),
        "last_tile_twice": kernel(partial(over, torch.cat([every, every[-_TILE:]])), "extra_term"),
    }
    if out != "float32":
        kernels["truncating_store"] = kernel(lambda: truncated(sums(1)[0], out), "rounding")
    if dtype == "float32":
        kernels["undeclared_tf32"] = Kernel(
            partial(added, 2 * splits), "low_precision", {"hardware": hardware}
        )
    elif is_float8:
        kernels["promoted"] = kernel(partial(added, length // interval), promote_every=interval)
        # Only these units keep fewer bits than float32 has.
        if hardware in ("ada", "h100"):
            kernels["promotion_left_out"] = kernel(partial(added, 1), "low_precision", promote_every=interval)
    else:
        kernels["narrow_partials"] = kernel(partial(added, splits, half), partials=half)
        kernels["undeclared_partials"] = kernel(partial(added, splits, half), "low_precision")
    if dtype == "float16" and (narrow := _HALF_ACCUMULATORS.get(hardware)):
        kernels["float16_accumulator"] = kernel(
            lambda: stored(unit_sums(narrow, a, w)[0], out), "low_precision"
        )
    return Trial("matmul", {"a": a, "b": w.T}, {}, kernels, (a.double() @ w.double().T).numpy())


TRIALS: dict[str, Callable[[Random, str], Trial]] = {"-".join(key): partial(_trial, *key) for key in UNITS}

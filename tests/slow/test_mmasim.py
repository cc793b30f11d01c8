"""The matrix units against mmasim, an independent simulator."""

import numpy as np
import pytest

import ulpwatch
from tests.conftest import oracle

BITS = [{"rule": "matrix_unit"}]
UNITS = [
    ("v100", "MMA", "Volta", "m8n8k4.f32.f16.f16.f32"),
    ("v100", "MMA", "Volta", "m8n8k4.f16.f16.f16.f16"),
    ("a100", "MMA", "Ampere", "m16n8k16.f32.f16.f16.f32"),
    ("a100", "MMA", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("a100", "MMA", "Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("ada", "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e5m2.f32"),
    ("h100", "WGMMA", "Hopper", "m64n8k16.f32.bf16.bf16"),
    ("h100", "WGMMA", "Hopper", "m64n8k16.f16.f16.f16"),
    ("h100", "WGMMA", "Hopper", "m64n8k8.f32.tf32.tf32"),
    ("h100", "WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("h100", "WGMMA", "Hopper", "m64n8k32.f16.e4m3.e4m3"),
    ("b200", "TCGen05MMA", "Blackwell", "m64n8k16.kind::f16.f32.f16.f16"),
    ("b200", "TCGen05MMA", "Blackwell", "m64n8k32.kind::f8f6f4.f32.e5m2.e5m2"),
    ("mi200", "MFMA", "CDNA2", "f32_16x16x16f16"),
    ("mi200", "MFMA", "CDNA2", "f32_16x16x16bf16_1k"),
    ("mi300", "MFMA", "CDNA3", "f32_16x16x16_f16"),
    ("mi300", "MFMA", "CDNA3", "f32_16x16x8_xf32"),
    ("mi300", "MFMA", "CDNA3", "f32_16x16x32_fp8_bf8"),
]


def simulator(kind, *instruction):
    return getattr(oracle("mmasim.amd" if kind == "MFMA" else "mmasim.nv_ptx"), kind)(*instruction)


def declared(torch, hardware, unit):
    tf32 = {"inputs": "tf32"} if unit.a_type == torch.float32 else {}
    return {"hardware": hardware, **tf32} | (
        {"accumulate": "float16"} if unit.d_type == torch.float16 else {}
    )


@pytest.mark.parametrize(
    ("hardware", "instruction"), [(x[0], x[1:]) for x in UNITS], ids=[f"{x[0]}-{x[3]}" for x in UNITS]
)
def test_matrix_unit_has_the_simulators_bits(torch, hardware, instruction):
    unit, rng = simulator(*instruction), np.random.default_rng(0)
    precision = declared(torch, hardware, unit)

    def values(shape, dtype, spread):
        """With zeros, and exponents that reach the subnormal numbers."""
        drawn = (
            rng.standard_normal(shape) * 2.0 ** rng.integers(-spread, 2, shape) * (rng.random(shape) > 0.1)
        )
        return torch.from_numpy(drawn).to(dtype)

    for spread in (0, 18):
        a, b = values((24, 96), unit.a_type, spread), values((96, 24), unit.b_type, spread)
        c = values((24, 24), unit.d_type, spread) * 8
        inputs, out = {"a": a, "b": b, "c": c}, unit(a, b, c)
        assert ulpwatch.verify("gemm", inputs, out, precision=precision, checks=BITS)
        assert ulpwatch.verify("gemm", inputs, out, precision=precision)


@pytest.mark.parametrize(
    ("number", "length"), [(0, 512), (3, 2048), (6, 4096), (9, 1024), (9, 8192), (13, 512), (15, 512)]
)
def test_long_sums_of_one_sign_pass_within_four_times_their_error(torch, number, length):
    hardware, *instruction = UNITS[number]
    unit, generator = simulator(*instruction), torch.Generator().manual_seed(0)
    a, b = (torch.rand(shape, generator=generator).to(unit.a_type) for shape in ((6, length), (length, 6)))
    report = ulpwatch.verify(
        "matmul", {"a": a, "b": b}, unit(a, b, torch.zeros(6, 6)), precision={"hardware": hardware}
    )
    assert report
    # AMD's units err less than ordinary float32 additions, which a kernel there may use too.
    assert hardware.startswith("mi") or report.to_dict()["checks"][0]["value"] > 1 / 4


def test_mi200_flushes_subnormal_operands(torch):
    unit, generator = simulator(*UNITS[13][1:]), torch.Generator().manual_seed(0)
    a, b = (torch.randn(32, 32, generator=generator).mul(scale).half() for scale in (1e-3, 1))
    out = unit(a, b, torch.zeros(32, 32))
    assert ulpwatch.verify("matmul", {"a": a, "b": b}, out, precision={"hardware": "mi200"})
    assert not ulpwatch.verify("matmul", {"a": a, "b": b}, out, precision={"hardware": "mi300"})

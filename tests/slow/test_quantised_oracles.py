"""scaled_matmul and quantize against kernels that others wrote: torchao's, gfloat's and PyTorch's."""

import ml_dtypes
import numpy as np
import pytest

import ulpwatch
from tests.conftest import oracle
from ulpwatch.execution.check import without_diagnosis

MX = {"a_block": [1, 32], "b_block": [32, 1]}
ELEMENTS = {
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
    "float6_e2m3fn": "fp6_e2m3",
    "float6_e3m2fn": "fp6_e3m2",
    "float4_e2m1fn": "float4_e2m1fn_x2",
}


@pytest.fixture(scope="module")
def mx(torch):
    return oracle("torchao.prototype.mx_formats.mx_tensor")


@pytest.fixture(scope="module")
def nv(torch):
    return oracle("torchao.prototype.mx_formats.nvfp4_tensor")


@pytest.fixture
def normal(torch):
    """Rows of very different sizes, with a block of zeros."""
    generator = torch.Generator().manual_seed(0)

    def draw(rows, columns, dtype="float32"):
        x = torch.randn(rows, columns, generator=generator) * torch.randn(rows, 1, generator=generator).exp()
        x[0, :32] = 0
        return x.to(getattr(torch, dtype))

    return draw


def passes(*arguments):
    with without_diagnosis():
        return ulpwatch.verify(*arguments).passed


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("layout", ["plain", "swizzled"])
def test_torchao_mx_products(torch, mx, normal, element, layout):
    dtype = getattr(torch, ELEMENTS[element], ELEMENTS[element])
    a, b = (
        mx.MXTensor.to_mx(normal(rows, 160, "bfloat16"), dtype, 32, is_swizzled_scales=layout == "swizzled")
        for rows in (130, 48)
    )
    out = a.dequantize(torch.bfloat16) @ b.dequantize(torch.bfloat16).T
    inputs = {"a": a.qdata, "b": b.qdata.T, "a_scale": a.scale.view(torch.uint8)}
    inputs["b_scale"] = b.scale.view(torch.uint8).T
    params = MX | {"a_dtype": element, "b_dtype": element, "scale_dtype": "float8_e8m0fnu"}
    ulpwatch.assert_op("scaled_matmul", inputs, out, params | {f"{x}_scale_layout": layout for x in "ab"})


def test_torchao_nvfp4_products(torch, nv, normal):
    sources = normal(130, 80), normal(48, 80)
    factors = [nv.per_tensor_amax_to_scale(x.abs().max()) for x in sources]
    a, b = (
        nv.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=factor, is_swizzled_scales=True)
        for x, factor in zip(sources, factors, strict=True)
    )
    params = {"a_block": [1, 16], "b_block": [16, 1], "alpha": float(factors[0] * factors[1])}
    params |= {f"{x}_dtype": "float4_e2m1fn" for x in "ab"} | {f"{x}_scale_layout": "swizzled" for x in "ab"}
    inputs = {"a": a.qdata, "b": b.qdata.T, "a_scale": a.scale, "b_scale": b.scale}
    ulpwatch.assert_op("scaled_matmul", inputs, a.dequantize() @ b.dequantize().T, params)
    halves = a.dequantize(torch.bfloat16) @ b.dequantize(torch.bfloat16).T
    assert not passes("scaled_matmul", inputs, halves, params)
    ulpwatch.assert_op("scaled_matmul", inputs, halves, params, {"intermediates": "bfloat16"})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_pytorch_int4_and_int8_weights(torch, normal, dtype):
    a, generator = normal(8, 1024, dtype), torch.Generator().manual_seed(1)
    q = torch.randint(0, 16, (64, 1024), dtype=torch.int32, generator=generator)
    scale, offset = ((0.01 + torch.rand(8, 64, generator=generator) / 50).to(a.dtype) for _ in range(2))
    weights = torch.ops.aten._convert_weight_to_int4pack_for_cpu(q, 1)
    out = torch.ops.aten._weight_int4pack_mm_for_cpu(a, weights, 128, torch.stack([scale, offset], -1))
    inputs = {"a": a, "b": q.T.numpy().astype(ml_dtypes.uint4), "b_scale": scale}
    ulpwatch.assert_op("scaled_matmul", inputs | {"b_zero": 8 - offset.double() / scale.double()}, out)
    assert not passes("scaled_matmul", inputs | {"b_zero": 8}, out)

    q = torch.randint(-128, 128, (64, 1024), dtype=torch.int8, generator=generator)
    inputs = {"a": a, "b": q.T, "b_scale": scale[0]}
    ulpwatch.assert_op("scaled_matmul", inputs, torch._weight_int8pack_mm(a, q, scale[0]))
    # Without the division, the unscaled sums would overflow float16.
    ulpwatch.assert_op("scaled_matmul", inputs | {"a": a / 16}, (a / 16 @ q.T.to(a.dtype)) * scale[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("by_row", [False, True])
def test_pytorch_scaled_mm(torch, normal, dtype, by_row):
    a, b = normal(32, 512, "float8_e4m3fn"), normal(48, 512, "float8_e4m3fn").T
    scales = (normal(32, 33)[:, 32:].abs(), normal(48, 33)[:, 32:].abs().T)
    a_scale, b_scale = (x.contiguous() if by_row else x[0, 0] for x in scales)
    bias = normal(2, 48, dtype)[1]
    out = torch._scaled_mm(a, b, a_scale, b_scale, bias, out_dtype=bias.dtype)
    ulpwatch.assert_op(
        "scaled_matmul", {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "bias": bias}, out
    )


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchao_to_mx_passes_under_its_own_recipe_only(torch, mx, normal, element, dtype):
    x, recipes = normal(130, 160, dtype), ["floor", "ceil", "even", "rceil"]
    params = {
        "block": [1, 32],
        "out_dtype": element,
        "scale_dtype": "float8_e8m0fnu",
        "scale_layout": "swizzled",
    }
    for used in recipes:
        torch_dtype = getattr(torch, ELEMENTS[element], ELEMENTS[element])
        scale, out = mx.to_mx(x, torch_dtype, 32, mx.ScaleCalculationMode[used.upper()], True)
        actual = out, scale.view(torch.uint8)
        assert [
            each for each in recipes if passes("quantize", {"x": x}, actual, params | {"recipe": each})
        ] == [used]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torchao_nvfp4_quantize(nv, normal, dtype):
    x, params = normal(64, 256, dtype), {"block": [1, 16], "out_dtype": "float4_e2m1fn"}
    x[1] *= 1e-4
    ulpwatch.assert_op("quantize", {"x": x}, nv.nvfp4_quantize(x)[::-1], params)
    factor = nv.per_tensor_amax_to_scale(x.abs().max())
    scale, out = nv.nvfp4_quantize(x, 16, factor)
    ulpwatch.assert_op("quantize", {"x": x}, {"out": out, "scale": scale, "tensor_scale": factor}, params)
    # A calibrated factor may be too small, and then the scales and the values saturate.
    saturated = nv.nvfp4_quantize(x, 16, factor / 3)[::-1]
    ulpwatch.assert_op("quantize", {"x": x, "tensor_scale": factor / 3}, saturated, params)
    assert not passes("quantize", {"x": x, "tensor_scale": factor}, saturated, params)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("mapping", "params"), [("ASYMMETRIC", {}), ("SYMMETRIC", {"qmax": 127.5})])
def test_torchao_affine(torch, normal, dtype, mapping, params):
    affine = oracle("torchao.quantization.quant_primitives")
    x = normal(64, 256, dtype)
    x[2] = x[2].abs()
    scale, zero = affine.choose_qparams_affine(x, affine.MappingType[mapping], (1, 32), torch.int8)
    out = affine.quantize_affine(x, (1, 32), scale, zero, torch.int8)
    actual = (out, scale) if params else (out, scale, zero)
    ulpwatch.assert_op("quantize", {"x": x}, actual, params | {"block": [1, 32]})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("wide", [False, True])
def test_plain_per_token_float8(torch, normal, dtype, wide):
    def divides(x):
        x = x.float() if wide else x
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale.float()

    def multiplies(x):
        x = x.float() if wide else x
        factor = 448 / x.abs().amax(-1, keepdim=True)
        return (x * factor).clamp(-448, 448).to(torch.float8_e4m3fn), factor.reciprocal().squeeze(-1)

    for kernel in (divides, multiplies):
        ulpwatch.assert_kernel(kernel, "quantize", {"x": normal(128, 512, dtype)})


@pytest.mark.parametrize(
    ("name", "element"),
    [("mxfp8_e4m3", "float8_e4m3fn"), ("mxfp6_e3m2", "float6_e3m2fn"), ("mxfp4_e2m1", "float4_e2m1fn")],
)
def test_gfloat_blocks(name, element):
    gfloat, form = oracle("gfloat"), getattr(oracle("gfloat.formats"), f"format_info_{name}")
    x = np.random.default_rng(0).standard_normal((8, 96)).astype(np.float32)
    x[0, :32] = 0
    codes = []
    for block in x.reshape(-1, 32).astype(float):
        scale = gfloat.compute_scale_amax(form.etype.emax, block)
        codes.append(list(gfloat.encode_block(form, scale, block / scale)))
    decoded = np.array([list(gfloat.decode_block(form, block)) for block in codes]).reshape(x.shape)
    stored = np.array(codes, np.uint8)
    values = stored[:, 1:].reshape(x.shape).view(getattr(ml_dtypes, element))
    scales = stored[:, 0].reshape(8, 3).view(ml_dtypes.float8_e8m0fnu)
    ulpwatch.assert_op("quantize", {"x": x}, (values, scales), {"block": [1, 32]})
    inputs = {"a": values, "b": values.T, "a_scale": scales, "b_scale": scales.T}
    ulpwatch.assert_op("scaled_matmul", inputs, (decoded @ decoded.T).astype(np.float32))

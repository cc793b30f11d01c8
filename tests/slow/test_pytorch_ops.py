"""Each op's reference, and `auto`'s allowance for it, against PyTorch."""

import numpy as np
import pytest

import ulpwatch
from tests.unit.ops.test_gemm import FLOATS, normal
from ulpwatch.tensile import reference_gemm

TIGHT = [{"rule": "allclose", "rtol": 1e-11, "atol": 1e-13}]


def attend(torch, q, k, v, causal=False, align="top_left", scale=None):
    reach = k.shape[-2] - q.shape[-2] if align == "bottom_right" else 0
    mask = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril(reach) if causal else None
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.ndim > 2)


def convolve(torch, x, weight, bias=None, pad=(0, 0, 0, 0), **rest):
    image = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (*pad[2:], *pad[:2]))
    bias = None if bias is None else bias.expand(len(weight))
    return torch.nn.functional.conv2d(image, weight.permute(0, 3, 1, 2), bias, **rest).permute(0, 2, 3, 1)


def in_float32(function):
    """For what PyTorch would round to 16 bits at every step."""

    def widened(torch, **arguments):
        dtype = next(iter(arguments.values())).dtype
        wide = torch.promote_types(dtype, torch.float32)
        arguments = {name: x.to(wide) if torch.is_tensor(x) else x for name, x in arguments.items()}
        return function(torch, **arguments).to(dtype)

    return widened


def rotate(torch, x, positions):
    pairs = torch.arange(0, x.shape[-1], 2, dtype=x.dtype)
    angles = positions[:, None, None] * 10000 ** (-pairs / x.shape[-1])
    turned = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2)


def gate(torch, a, b, variant):
    functional = torch.nn.functional
    if variant == "geglu":
        return functional.gelu(a, approximate="tanh") * b
    return {"reglu": functional.relu, "geglu_erf": functional.gelu, "swiglu": functional.silu}[variant](a) * b


METHODS = ["abs", "neg", "sgn", "floor", "ceil", "trunc", "relu", "expm1", "tanh", "erf", "sin", "cos"]
METHODS += ["sigmoid", "reciprocal", "sqrt", "rsqrt", "log"]
FUNCTIONALS = ["silu", "elu", "hardswish", "hardsigmoid"]
PYTORCH = {
    **{name: lambda torch, x, name=name: getattr(x, name)() for name in METHODS},
    **{name: lambda torch, x, name=name: getattr(torch.nn.functional, name)(x) for name in FUNCTIONALS},
    "softplus": lambda torch, x: torch.nn.functional.softplus(x, threshold=40),
    "gelu_quick": in_float32(lambda torch, x: x * (1.702 * x).sigmoid()),
    "sqr": lambda torch, x: x.square(),
    "clamp": lambda torch, x, **limits: x.clamp(**limits),
    "prod": in_float32(lambda torch, x, axis=-1: x.prod(axis)),
    "sum_rows": lambda torch, x: x.sum(-1, keepdim=True),
    "mean": lambda torch, x: x.mean(-1, keepdim=True),
    "conv2d": convolve,
    "gemm": lambda torch, a, b, c, **rest: torch.baddbmm(c, a, b, **rest),
    "mul_mat": lambda torch, a, b: b @ a.repeat_interleave(len(b) // len(a), 0).mT,
    "soft_max": in_float32(lambda torch, x, mask, scale: (x * scale + mask).softmax(-1)),
    "rope": in_float32(rotate),
    "glu": gate,
    "cont": lambda torch, x: x.clone(),
    "matmul": lambda torch, a, b: a @ b,
    "sum": lambda torch, x, axis=-1: x.sum(axis),
    "softmax": lambda torch, x, axis=-1: x.softmax(axis),
    "rms_norm": lambda torch, x, weight=None, eps=1e-6: torch.nn.functional.rms_norm(
        x, x.shape[-1:], weight, eps
    ),
    "layer_norm": lambda torch, x, **rest: torch.nn.functional.layer_norm(x, x.shape[-1:], **rest),
    "exp": lambda torch, x: x.exp(),
    "gelu": lambda torch, x, **rest: torch.nn.functional.gelu(x, **rest),
    "add": lambda torch, a, b: a + b,
    "mul": lambda torch, a, b: a * b,
    "attention": attend,
}
PROBLEMS = [
    *[(op, {"x": (5000,)}, {}) for op in [*METHODS, *FUNCTIONALS, "softplus", "gelu_quick", "sqr", "cont"]],
    ("clamp", {"x": (500,)}, {"min": -0.1, "max": 0.7}),
    ("prod", {"x": (3000, 12)}, {}),
    ("prod", {"x": (3, 50, 7)}, {"axis": 0}),
    ("sum_rows", {"x": (2, 20, 300)}, {}),
    ("mean", {"x": (2, 20, 300)}, {}),
    ("conv2d", {"x": (2, 9, 8, 16), "weight": (5, 3, 3, 16), "bias": (5,)}, {"pad": [1, 1, 1, 1]}),
    (
        "conv2d",
        {"x": (1, 11, 13, 3), "weight": (4, 2, 3, 3), "bias": (1,)},
        {"pad": [5, 0, 1, 2], "stride": [2, 3], "dilation": [3, 2]},
    ),
    ("gemm", {"a": (2, 33, 500), "b": (2, 500, 17), "c": (2, 33, 17)}, {"alpha": 0.75, "beta": -1.5}),
    ("mul_mat", {"a": (2, 9, 300), "b": (6, 5, 300)}, {}),
    ("soft_max", {"x": (3, 20, 100), "mask": (20, 100)}, {"scale": 0.7}),
    ("rope", {"x": (40, 3, 64), "positions": (40,)}, {}),
    *[
        ("glu", {"a": (50, 60), "b": (50, 60)}, {"variant": variant})
        for variant in ("reglu", "geglu", "geglu_erf", "swiglu")
    ],
    ("matmul", {"a": (33, 4096), "b": (4096, 17)}, {}),
    ("matmul", {"a": (2, 1, 5, 7), "b": (3, 7, 4)}, {}),
    ("matmul", {"a": (7,), "b": (2, 7, 4)}, {}),
    ("matmul", {"a": (70,), "b": (70,)}, {}),
    ("sum", {"x": (40, 3000)}, {}),
    ("sum", {"x": (300, 5, 7)}, {"axis": 0}),
    ("softmax", {"x": (20, 1000)}, {}),
    ("softmax", {"x": (50, 6)}, {"axis": 0}),
    ("rms_norm", {"x": (20, 1024), "weight": (1024,)}, {}),
    ("rms_norm", {"x": (2, 3, 9)}, {"eps": 0.1}),
    ("layer_norm", {"x": (20, 768), "weight": (768,), "bias": (768,)}, {}),
    ("layer_norm", {"x": (50, 9)}, {"eps": 0.1}),
    ("exp", {"x": (20_000,)}, {}),
    ("gelu", {"x": (200, 100)}, {}),
    ("gelu", {"x": (200, 100)}, {"approximate": "tanh"}),
    ("add", {"a": (50, 60), "b": (60,)}, {}),
    ("mul", {"a": (50, 1), "b": (50, 60)}, {}),
    ("attention", {"q": (2, 2, 40, 32), "k": (2, 2, 90, 32), "v": (2, 2, 90, 32)}, {}),
    (
        "attention",
        {"q": (1, 4, 9, 8), "k": (1, 2, 13, 8), "v": (1, 2, 13, 5)},
        {"causal": True, "scale": 0.3},
    ),
    ("attention", {"q": (9, 8), "k": (13, 8), "v": (13, 8)}, {"causal": True, "align": "bottom_right"}),
    ("attention", {"q": (13, 8), "k": (9, 8), "v": (9, 8)}, {"causal": True, "align": "bottom_right"}),
]
each_problem = pytest.mark.parametrize(("op", "shapes", "params"), PROBLEMS)


def solved_by_pytorch(torch, op, shapes, params, dtype, scale=1):
    generator = torch.Generator().manual_seed(7)
    inputs = {
        name: (torch.randn(shape, generator=generator) * scale).to(dtype) for name, shape in shapes.items()
    }
    if op in ("sqrt", "rsqrt", "log"):
        inputs["x"] = inputs["x"].abs()
    if op == "rope":
        inputs["positions"] = torch.arange(*shapes["positions"]) * 3
    return inputs, PYTORCH[op](torch, **inputs, **params)


@each_problem
def test_references_agree_with_pytorch_in_float64(torch, op, shapes, params):
    inputs, output = solved_by_pytorch(torch, op, shapes, params, torch.float64)
    assert ulpwatch.assert_op(op, inputs, output, params, checks=TIGHT).status == "passed"


@each_problem
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("scale", [0.01, 1, 6])
def test_auto_passes_pytorchs_kernels(torch, op, shapes, params, dtype, scale):
    inputs, output = solved_by_pytorch(torch, op, shapes, params, getattr(torch, dtype), scale)
    assert ulpwatch.assert_op(op, inputs, output, params).status == "passed"


@each_problem
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-3), ("float16", 0.02), ("bfloat16", 0.1)])
@pytest.mark.usefixtures("seldom_diagnosed")
def test_auto_finds_one_slightly_wrong_element(torch, op, shapes, params, dtype, error):
    inputs, output = solved_by_pytorch(torch, op, shapes, params, getattr(torch, dtype))
    index = np.unravel_index(int(output.abs().argmax()), output.shape)
    output[index] *= 1 + error
    assert [
        entry["index"] for entry in ulpwatch.verify(op, inputs, output, params).to_dict()["mismatches"]
    ] == [list(index)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", ["m", "n"])
def test_every_output_of_a_full_epilogue_is_pytorchs(torch, dtype, axis):
    length, spread = (33, -1) if axis == "m" else (17, -2)
    shapes = {"a": (3, 200, 33), "b": (1, 200, 17), "c": (3, 33, 17), "bias": (3, length)}
    shapes |= {"alpha_vec": (length,), "scale_a": (33,), "scale_b": (17,), "scale_c": (1,), "scale_d": ()}
    inputs = {name: normal(*shape, dtype=dtype, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    x = {name: torch.tensor(values.astype(np.float32)) for name, values in inputs.items()}
    e = 0.3 * x["scale_a"][:, None] * x["scale_b"] * (x["a"].mT @ x["b"]) * x["alpha_vec"].unsqueeze(spread)
    e = e - 1.7 * x["c"] * x["scale_c"] + x["bias"].unsqueeze(spread)
    active = torch.nn.functional.gelu(e, approximate="tanh")
    outputs = {"out": active * x["scale_d"], "e": e, "amax": active.abs().max().reshape(1)}
    params = {"trans_a": True, "alpha": 0.3, "beta": -1.7, "activation": "gelu", "vector_axis": axis}
    for name, output in outputs.items():
        ours = reference_gemm(inputs, params, dtype="float32", output=name)
        ulpwatch.assert_close(ours, output, rtol=1e-4, atol=1e-4)
    ulpwatch.assert_op("gemm", inputs, outputs, params)
    for name in outputs:
        assert not ulpwatch.verify("gemm", inputs, {**outputs, name: outputs[name] * 1.001}, params).passed

"""ggml's ops against ggml itself."""

import ctypes
import importlib.util

import numpy as np
import pytest

import ulpwatch
from benchmarks.real_ggml import run_ggml
from tests.conftest import need
from ulpwatch.ops import parse_op


@pytest.fixture
def ggml():
    need(importlib.util.find_spec("ggml"), "ggml is the peer in this test: .venv/bin/pip install ggml-python")
    return run_ggml


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) * 2, dtype)


def assert_tells_apart(op, inputs, output, params=None, error=1e-3, **keywords):
    """The output passes, and fails once its largest element is slightly off."""
    ulpwatch.assert_op(op, inputs, output, params, **keywords)
    wrong = output.copy()
    wrong.flat[np.abs(output).argmax()] *= 1 + (0.02 if output.dtype == np.float16 else error)
    assert not ulpwatch.verify(op, inputs, wrong, params, **keywords).passed


ROPE = {"n_dims": 64, "mode": 0, "n_ctx_orig": 0, "freq_base": 10000.0, "freq_scale": 1.0}
ROPE |= {"ext_factor": 0.0, "attn_factor": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mode", [0, 2])
@pytest.mark.parametrize("with_factors", [False, True])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"n_dims": 20, "freq_base": 5e5},
        {"freq_scale": 0.3, "attn_factor": 1.4},
        {"ext_factor": 0.75, "freq_scale": 0.25, "n_ctx_orig": 4096},
        {"ext_factor": 1.0, "freq_scale": 0.1, "n_ctx_orig": 128, "beta_fast": 8.0, "beta_slow": 2.0},
    ],
)
@pytest.mark.usefixtures("seldom_diagnosed")
def test_rope(ggml, dtype, mode, with_factors, changes):
    params = {**ROPE, "mode": mode, **changes}
    inputs = {"x": normal(2, 7, 3, 64, dtype=dtype), "positions": np.int32([0, 1, -9, 50, 511, 300, 2047])}
    factors = {"freq_factors": 1 + np.abs(normal(32))} if with_factors else {}
    output = ggml("rope_ext", *inputs.values(), factors.get("freq_factors"), *params.values())
    assert_tells_apart("rope", inputs | factors, output, params, error=5e-3)
    late = {**inputs, **factors, "positions": inputs["positions"] + 1}
    assert not ulpwatch.verify("rope", late, output, params).passed


def test_rope_stays_passed_at_long_contexts_and_copies_the_rest_exactly(ggml):
    inputs = {"x": normal(1, 300, 1, 130), "positions": np.arange(300, dtype=np.int32) * 437}
    output = ggml("rope", *inputs.values(), 128, 2).copy()
    ulpwatch.assert_op("rope", inputs, output, {"mode": "NeoX", "n_dims": 128})
    output[0, 5, 0, 129] = np.nextafter(output[0, 5, 0, 129], 0)
    assert not ulpwatch.verify("rope", inputs, output, {"mode": "neox", "n_dims": 128}).passed


SECTIONED = [
    {"mode": 8, "sections": [8, 12, 12, 0]},
    {"mode": 8, "sections": [3, 0, 2, 2], "n_dims": 40},
    {"mode": 40, "sections": [12, 10, 10, 0]},
    {"mode": 40, "sections": [4, 7, 2, 1], "n_dims": 48},
    {"mode": 24, "sections": [16, 16, 16, 16], "n_dims": 32},
    {"mode": 24, "sections": [5, 3, 4, 2], "n_dims": 32},
    {"mode": 24, "sections": [9, 6, 0, 0], "n_dims": 32},
]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("changes", SECTIONED)
@pytest.mark.parametrize("scaling", [{}, {"ext_factor": 0.75, "freq_scale": 0.25, "n_ctx_orig": 512}])
@pytest.mark.usefixtures("seldom_diagnosed")
def test_rope_in_sections_and_its_inverse(ggml, dtype, changes, scaling):
    params = {"n_dims": 64, "sections": None, **ROPE, **changes, **scaling}
    positions = np.random.default_rng(0).integers(0, 4000, 28, np.int32)
    inputs = {
        "x": normal(2, 7, 3, 64, dtype=dtype),
        "positions": positions,
        "freq_factors": 1 + normal(32) ** 2,
    }
    arguments = (params | {"sections": (ctypes.c_int * 4)(*params["sections"])}).values()
    output = ggml("rope_multi", *inputs.values(), *arguments)
    assert_tells_apart("rope", inputs, output, params, error=5e-3)
    swapped = inputs | {"positions": positions.reshape(4, 7)[[2, 1, 0, 3]]}
    assert not ulpwatch.verify("rope", swapped, output, params).passed
    back = ggml("rope_multi_back", *inputs.values(), *arguments)
    ulpwatch.assert_op("rope", inputs, back, params | {"inverse": True})
    assert not ulpwatch.verify("rope", inputs, back, params).passed


# ggml's CPU backend looks these up in a float16 table.
TABLED = {"precision": {"accumulate": "float16"}, "error": 0.02}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("variant", ["reglu", "geglu", "geglu_erf", "geglu_quick", "swiglu"])
def test_glu(ggml, dtype, variant):
    inputs = {"a": normal(1, 2, 9, 67, dtype=dtype), "b": normal(1, 2, 9, 67, dtype=dtype, seed=1)}
    output = ggml(f"{variant}_split", *inputs.values())
    keywords = TABLED if variant in ("geglu", "geglu_quick") and dtype == np.float32 else {}
    assert_tells_apart("glu", inputs, output, {"variant": variant}, **keywords)


def test_swiglu_oai(ggml):
    inputs = {"a": normal(1, 2, 9, 67), "b": normal(1, 2, 9, 67, seed=1)}
    output = ggml("swiglu_oai", *inputs.values(), 1.3, 2.5)
    assert_tells_apart("glu", inputs, output, {"variant": "swiglu_oai", "alpha": 1.3, "limit": 2.5})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (4, 6)])
def test_mul_mat(ggml, dtype, batch):
    inputs = {"a": normal(*batch, 5, 70, dtype=dtype), "b": normal(4, 6, 3, 70, dtype=dtype)}
    output = ggml("mul_mat", *inputs.values())
    assert_tells_apart("mul_mat", inputs, output)
    index = np.unravel_index(np.arange(0, output.size, 7), output.shape)
    smaller, operands = parse_op("mul_mat", {}).at(inputs, index)
    ulpwatch.assert_op(smaller.name, operands, output[index][:, None, None])


@pytest.mark.parametrize("slots", [1, 2, 4])
def test_mul_mat_id(ggml, slots):
    ids = np.int32([[0, 5, 2, 3], [4, 1, 0, 5], [3, 2, 1, 0]])
    inputs = {"a": normal(6, 9, 70), "b": normal(3, slots, 70), "ids": ids}
    assert_tells_apart("mul_mat_id", inputs, ggml("mul_mat_id", *inputs.values())[0])


@pytest.mark.parametrize("mask_dtype", [np.float32, np.float16])
@pytest.mark.parametrize("mask_shape", [(7, 50), (9, 50), (1, 3, 7, 50), (2, 6, 8, 50)])
@pytest.mark.parametrize("max_bias", [0.0, 8.0])
def test_soft_max(ggml, mask_dtype, mask_shape, max_bias):
    mask = np.where(np.tri(*mask_shape[-2:], 30), normal(*mask_shape) * 5, -np.inf).astype(mask_dtype)
    inputs, params = {"x": normal(2, 6, 7, 50) * 9, "mask": mask}, {"scale": 0.3, "max_bias": max_bias}
    output = ggml("soft_max_ext", *inputs.values(), *params.values())
    assert_tells_apart("soft_max", inputs, output, params, error=3e-5)


@pytest.mark.parametrize("size", [0.1, 3, 200])
def test_soft_max_with_sinks(ggml, size):
    # The first row is masked whole, which a sink makes well defined.
    mask = np.where(np.tri(7, 50, -1), normal(7, 50), -np.inf).astype(np.float16)
    inputs, params = {"x": normal(2, 6, 7, 50) * 9, "mask": mask}, {"scale": 0.3, "max_bias": 8.0}
    sinks = normal(6) * np.float32(size)
    output = ggml("soft_max_ext", *inputs.values(), *params.values(), sinks=sinks)
    assert_tells_apart("soft_max", inputs | {"sinks": sinks}, output, params, error=3e-5)
    for wrong in (sinks * 0.3, np.roll(sinks, 1)):
        assert not ulpwatch.verify("soft_max", inputs | {"sinks": wrong}, output, params).passed


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_get_rows_is_exact(ggml, dtype):
    indices = np.random.default_rng(0).integers(0, 5, (2, 3, 8), np.int32)
    inputs = {"x": normal(2, 3, 5, 4, dtype=dtype), "indices": indices}
    assert_tells_apart("get_rows", inputs, ggml("get_rows", *inputs.values()), error=1.2e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("batch", [(), (2,), (2, 4)])
def test_set_rows_is_exact(ggml, dtype, batch):
    indices = np.random.default_rng(0).permuted(np.broadcast_to(np.arange(7), (*batch, 7)), axis=-1)[..., :3]
    inputs = {"x": normal(2, 4, 7, 5, dtype=dtype), "rows": normal(2, 4, 3, 5), "indices": indices}
    assert_tells_apart("set_rows", inputs, ggml("set_rows", *inputs.values()), error=1.2e-7)


UNARY = ["abs", "sgn", "neg", "step", "tanh", "elu", "relu", "sigmoid", "silu", "hardswish", "hardsigmoid"]
UNARY += [
    "exp",
    "softplus",
    "floor",
    "ceil",
    "round",
    "trunc",
    "sqr",
    "sin",
    "cos",
    "cont",
    "sum_rows",
    "mean",
]


@pytest.mark.parametrize("op", [*UNARY, "soft_max"])
def test_ops_of_one_tensor(ggml, op):
    x = normal(2, 3, 5, 400)
    x[0, 0, 0, :6] = [0, 0.5, -0.5, 2.5, 3, -3]
    assert_tells_apart(op, {"x": x}, ggml(op, x))


def test_ops_that_ggml_names_or_computes_differently(ggml):
    x = normal(1, 1, 5, 400)
    assert_tells_apart("gelu", {"x": x}, ggml("gelu_erf", x))
    assert_tells_apart("gelu_quick", {"x": x}, ggml("gelu_quick", x), **TABLED)
    assert_tells_apart("expm1", {"x": x}, ggml("expm1", x), precision={"fast_math": True})
    assert_tells_apart("clamp", {"x": x}, ggml("clamp", x, -0.1, 0.7), {"min": -0.1, "max": 0.7}, 1.2e-7)
    params = {
        "alpha_n": 0.4 + np.logaddexp(0, 0.25),
        "alpha_p": np.logaddexp(0, 1),
        "beta": 0.4,
        "eps": -0.01,
    }
    assert_tells_apart("xielu", {"x": x}, ggml("xielu", x, 0.25, 1.0, 0.4, -0.01), params)


@pytest.mark.parametrize("op", ["relu", "step", "sgn"])
def test_nan_gives_what_ggml_gives(ggml, op):
    x = np.float32([[[[np.nan, np.inf, -np.inf]]]])
    ulpwatch.assert_op(op, {"x": x}, ggml(op, x))

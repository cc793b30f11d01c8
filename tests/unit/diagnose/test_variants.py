"""Kernels that compute the op under other parameters, in another form, or on other inputs."""

import numpy as np
import pytest

from tests.unit.diagnose.samples import BFLOAT16, causes, normal, reference, verified

DTYPES = [np.float32, np.float16, BFLOAT16]
GATED = {"a": 3 * normal(32, 96), "b": 3 * normal(32, 96, seed=1)}
SQUARE = {"a": normal(24, 24), "b": normal(24, 24, seed=1)}
GEMM = {**SQUARE, "c": normal(24, 24, seed=2), "bias": normal(24)}
SCORES = {"x": normal(2, 6, 5, 40), "mask": normal(8, 40)}
IMAGE = {"x": normal(1, 9, 9, 3), "weight": normal(4, 3, 3, 3)}
ROPE = {"x": normal(2, 12, 3, 64), "positions": np.arange(12, dtype=np.int32) * 37 + 5}
YARN = {"ext_factor": 1, "n_ctx_orig": 512, "freq_scale": 0.25}


def cast(inputs, dtype):
    return {name: x if x.dtype.kind == "i" else x.astype(dtype) for name, x in inputs.items()}


OTHER_PARAMETERS = [
    ("glu", GATED, {}, {"variant": "geglu"}, 'variant = "geglu" (the tanh form of GELU), not "swiglu"'),
    ("glu", GATED, {"variant": "geglu_erf"}, {"variant": "geglu_quick"}, '"geglu_quick"'),
    ("glu", GATED, {"variant": "swiglu_oai"}, {"limit": 5}, "limit = 5, not 7"),
    ("glu", GATED, {"variant": "swiglu_oai"}, {"alpha": 1}, "alpha = 1, not 1.702"),
    ("xielu", {"x": GATED["a"]}, {}, {"alpha_p": 1.3}, "alpha_p = 1.3, not 0.8"),
    ("clamp", {"x": GATED["a"]}, {"min": -1, "max": 2}, {"max": np.inf}, "max = no limit, not 2"),
    ("gemm", SQUARE, {}, {"trans_b": True}, "trans_b = true, not false"),
    ("gemm", GEMM, {"beta": 2}, {"beta": 1}, "beta = 1, not 2"),
    ("gemm", GEMM, {"alpha": 2}, {"alpha": 0.75}, "alpha = 0.75, not 2"),
    ("gemm", GEMM, {}, {"vector_axis": "n"}, 'vector_axis = "n", not "m"'),
    ("gemm", GEMM, {"activation": "gelu"}, {"activation": "silu"}, "SiLU"),
    ("gemm", GEMM, {"activation": "relu"}, {"activation": "none"}, 'activation = "none", not "relu"'),
    ("sum", {"x": SQUARE["a"]}, {}, {"axis": 0}, "axis = 0, not -1"),
    ("softmax", {"x": normal(6, 20, 30)}, {}, {"axis": 1}, "axis = 1, not -1"),
    ("soft_max", SCORES, {"scale": 0.125}, {"scale": 1}, "scale = 1, not 0.125"),
    ("soft_max", SCORES, {"max_bias": 8}, {"max_bias": 0}, "max_bias = 0, not 8"),
    ("soft_max", SCORES, {"max_bias": 8}, {"max_bias": 6}, "max_bias = 6, not 8"),
    (
        "conv2d",
        IMAGE,
        {"pad": [0, 2, 0, 2]},
        {"pad": [2, 0, 2, 0]},
        "pad = [2, 0, 2, 0], not [0, 2, 0, 2]",
    ),
    ("rope", ROPE, {}, {"mode": "neox"}, 'mode = "neox"'),
    ("rope", ROPE, {"mode": "neox", "n_dims": 32}, {"mode": "normal"}, 'mode = "normal"'),
    ("rope", ROPE, {"n_dims": 32}, {"n_dims": 64}, "n_dims = 64, not 32"),
    ("rope", ROPE, {"mode": "neox"}, {"n_dims": 20}, "n_dims = 20, not 64"),
    ("rope", ROPE, {"freq_base": 5e5}, {"freq_base": 1e4}, "freq_base = 10000, not 500000"),
    ("rope", ROPE, {"mode": "neox"}, {"freq_base": 75000}, "freq_base = 75000, not 10000"),
    ("rope", ROPE, {"freq_base": 1e6}, {"freq_base": 1500}, "freq_base = 1500, not 1000000"),
    ("rope", ROPE, {}, {"freq_scale": 0.3}, "freq_scale = 0.3, not 1"),
    ("rope", ROPE, YARN, {"ext_factor": 0}, "ext_factor = 0, not 1"),
    ("rope", ROPE, {"n_dims": 32}, {"freq_base": 100}, "spaced over all 64 dims, not n_dims = 32"),
]


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize(("op", "inputs", "declared", "used", "words"), OTHER_PARAMETERS)
def test_another_parameter_is_named(dtype, op, inputs, declared, used, words):
    inputs = cast(inputs, dtype)
    [(cause, message)] = verified(
        op, inputs, reference(op, inputs, **declared | used), dtype, params=declared
    )
    assert (cause, words in message) == ("formula", True), message


OTHER_POSITIONS = [
    (ROPE["positions"] + 1, "positions that are 1 too high"),
    (ROPE["positions"] + 2048, "positions that are 2,048 too high"),
    (np.arange(12), "each token's index in place of its position"),
    (-ROPE["positions"], "negated positions"),
    (ROPE["positions"] % 256, "other positions: token 7 is turned as at 8, not 264"),
    (ROPE["positions"][::-1], "other positions: token 0 is turned as at 412, not 5"),
    (0 * ROPE["positions"], "the input x, unchanged"),
]


@pytest.mark.parametrize("dtype", [np.float32])
@pytest.mark.parametrize("mode", ["neox"])
@pytest.mark.parametrize(("positions", "words"), OTHER_POSITIONS)
def test_rope_at_other_positions(dtype, mode, positions, words):
    inputs = cast(ROPE, dtype)
    actual = reference("rope", {**inputs, "positions": positions}, mode=mode)
    [(cause, message)] = verified("rope", inputs, actual, dtype, params={"mode": mode})
    assert (cause, words in message) == ("formula", True), message


def test_a_float32_rope_is_recognised_through_its_own_rounding():
    x, positions = normal(64, 8, 128), np.arange(64, dtype=np.int32)
    for offset, base, words in ((4000, 5e5, "4,000 too high"), (0, 2e4, "freq_base = 20000,")):
        frequencies = (base ** (-np.arange(64) / 64)).astype(np.float32)
        angles = (positions + offset).astype(np.float32)[:, None, None] * frequencies
        actual = (x.view(np.complex64) * np.exp(1j * angles)).view(np.float32)
        [(_, message)] = verified("rope", {"x": x, "positions": positions}, actual, params={"freq_base": 5e5})
        assert words in message


def test_other_forms_and_inputs():
    x, weight, heads = (
        2 * normal(20, 64),
        normal(64),
        {name: normal(2, 9, 16, seed=ord(name)) for name in "kv"},
    )
    a, b, q = normal(20, 30), normal(30, 12), normal(6, 9, 16)
    tiled = {name: np.tile(values, (3, 1, 1)) for name, values in heads.items()}
    for op, inputs, actual, params, cause, words in [
        (
            "glu",
            GATED,
            reference("glu", {"a": GATED["b"], "b": GATED["a"]}),
            {},
            "formula",
            "a and b swapped",
        ),
        ("floor", {"x": x}, np.trunc(x), {}, "formula", "trunc, not floor"),
        ("round", {"x": np.rint(4 * x) / 2}, np.rint(np.rint(4 * x) / 2), {}, "formula", "rounded to even"),
        ("silu", {"x": x}, reference("hardswish", {"x": x}), {}, "formula", "hardswish, not silu"),
        ("add", GATED, GATED["a"] - GATED["b"], {}, "formula", "a - b"),
        ("matmul", {"a": a, "b": b}, a @ b.reshape(12, 30).T, {}, "transposed", "b transposed"),
        (
            "rms_norm",
            {"x": x, "weight": weight},
            reference("rms_norm", {"x": x}) * (1 + weight),
            {},
            "formula",
            "1 + weight",
        ),
        (
            "attention",
            {"q": q, **heads},
            reference("attention", {"q": q, **tiled}),
            {},
            "formula",
            "h % 2, not h // 3",
        ),
        (
            "gemm",
            SQUARE,
            reference("gelu", {"x": reference("matmul", SQUARE)}),
            {"activation": "gelu"},
            "formula",
            "erf",
        ),
    ]:
        [found] = verified(op, inputs, actual, params=params)
        assert (found[0], words in found[1]) == (cause, True), found


@pytest.mark.parametrize(
    ("op", "inputs", "params"), [("gemm", SQUARE, {}), ("gemm", SQUARE, {"alpha": 3}), ("rope", ROPE, {})]
)
def test_a_plain_factor_is_not_put_down_to_a_parameter(op, inputs, params):
    inputs = cast(inputs, BFLOAT16)
    assert causes(verified(op, inputs, 1.25 * reference(op, inputs, **params), BFLOAT16, params=params)) == [
        "scaled"
    ]


def test_faults_that_only_resemble_another_rope():
    inputs = {**ROPE, "positions": np.arange(12, dtype=np.int32)}
    right, x = reference("rope", inputs), ROPE["x"]
    turns = np.exp(0.1j * normal(2, 12, 3, 32) * np.arange(12)[:, None, None])
    assert causes(verified("rope", inputs, (right.view(complex) * turns).view(float))) == ["unknown"]
    both = reference("rope", inputs, mode="neox", freq_base=300)
    assert causes(verified("rope", inputs, both)) == ["unknown"]
    right[:, 8:] = x[:, 8:]
    assert causes(verified("rope", inputs, right)) == ["tail"]


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
def test_a_constant_output_matches_no_other_function(value):
    x = -100 * np.abs(normal(300)) if np.isnan(value) else 1000 + np.abs(normal(300))
    assert "formula" not in causes(verified("sin", {"x": x}, np.full(300, value)))


def test_a_large_problem_is_sliced():
    rope = {"x": normal(512, 8, 128), "positions": np.arange(512, dtype=np.int32)}
    gated = {"a": normal(600, 700), "b": normal(600, 700, seed=1)}
    experts = {"a": normal(4, 200, 64), "b": normal(90, 1, 64), "ids": np.arange(180).reshape(90, 2) % 4}
    for op, inputs, actual, words in [
        ("rope", rope, reference("rope", rope, freq_base=4e4), "freq_base = 40000"),
        ("glu", gated, reference("glu", gated, variant="reglu"), "reglu"),
        ("softmax", {"x": gated["a"]}, reference("softmax", {"x": gated["a"]}, axis=0), "axis = 0"),
        (
            "mul_mat_id",
            experts,
            reference("mul_mat_id", experts | {n: experts[n][..., :-1] for n in "ab"}),
            "the last of 64",
        ),
    ]:
        [(_, message)] = verified(op, inputs, actual)
        assert (message.startswith("In a sample of"), words in message) == (True, True), message

"""Kernels that keep one intermediate value in a narrow format."""

import numpy as np
import pytest

from tests.unit.diagnose.samples import BFLOAT16, causes, normal, reference, verified

HALF = np.float16


def truncated(x, dtype=BFLOAT16):
    return (x.astype(np.float32).view("u4") & (0xFFFF0000 if dtype == BFLOAT16 else 0xFFFFE000)).view("f4")


def through(x, dtype):
    with np.errstate(over="ignore"):
        return x.astype(dtype).astype(np.float32)


@pytest.mark.parametrize(("dtype", "narrow", "seed"), [(HALF, HALF, 1)])
@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "softmax"])
def test_a_truncated_scale(op, dtype, narrow, seed):
    inputs = {"x": normal(48, 512, seed=seed, dtype=dtype)}
    x = inputs["x"].astype(np.float32)
    if op == "softmax":
        x = np.exp(x - x.max(1, keepdims=True))
        actual = x * truncated(1 / x.sum(1, keepdims=True), narrow)
    else:
        x -= x.mean(1, keepdims=True) * (op == "layer_norm")
        inputs["weight"] = (1 + normal(512) / 4).astype(dtype)
        scale = truncated(
            1 / np.sqrt((x * x).mean(1, keepdims=True) + (1e-6 if op == "rms_norm" else 1e-5)), narrow
        )
        actual = (through(x * scale, dtype) if seed else x * scale) * inputs["weight"].astype(np.float32)
    [(cause, message)] = verified(op, inputs, actual, dtype)
    assert (cause, "scale" in message, message.endswith(f"truncated to {np.dtype(narrow)}.")) == (
        "rounding",
        True,
        True,
    ), message


def test_other_narrowed_values():
    heads = {name: normal(2, 20, 24, seed=ord(name)) for name in "qkv"}
    rope = {"x": normal(40, 2, 32), "positions": np.arange(1000, 1040, dtype=np.int32)}
    scaled = {"a": normal(20, 30), "b": normal(30, 20), "scale_a": normal(20)}
    angles = rope["positions"][:, None, None] * 10000 ** (-np.arange(16) / 16)
    turns = through(np.cos(angles), HALF) + 1j * through(np.sin(angles), HALF)
    for op, inputs, actual, words in [
        (
            "attention",
            heads,
            reference("attention", heads, scale=float(truncated(np.array([24**-0.5]))[0])),
            "scale ",
        ),
        (
            "gemm",
            scaled,
            reference("gemm", scaled | {"scale_a": truncated(scaled["scale_a"])}),
            "scale_a truncated",
        ),
        (
            "rope",
            rope,
            reference("rope", rope | {"positions": through(rope["positions"], BFLOAT16)}),
            "positions rounded",
        ),
        ("rope", rope, (rope["x"].view(np.complex64) * turns).view(np.float32), "cosines rounded to float16"),
    ]:
        [(cause, message)] = verified(op, inputs, actual)
        assert (cause in ("rounding", "low_precision"), words in message) == (True, True), message


def test_a_scale_that_is_off_at_random_is_not_truncated():
    x = normal(48, 512)
    actual = reference("rms_norm", {"x": x}) * (1 - np.abs(normal(48, 1)) / 300)
    assert "scale" not in verified("rms_norm", {"x": x}, actual)[0][1]


def test_a_sum_that_overflows_float16():
    a, b = (8 + 8 * np.abs(normal(32, 1)) + normal(32, 512)).astype(HALF), (8 + normal(512, 24)).astype(HALF)
    sums = through(a.astype(np.float32) @ b.astype(np.float32), HALF)
    with np.errstate(over="ignore"):
        running = (a[:, :, None] * b).cumsum(1)[:, -1]
    x = (60 + 9 * normal(32, 1) + normal(32, 1024)).astype(HALF)
    for op, inputs, actual, dtype, params in [
        ("gemm", {"a": a, "b": b}, sums / 64, HALF, {"alpha": 1 / 64}),
        ("matmul", {"a": a, "b": b}, running, np.float32, {}),
        ("mean", {"x": x}, through(x.sum(1, np.float32, keepdims=True), HALF) / 1024, HALF, {}),
    ]:
        found = verified(op, inputs, actual, dtype, params=params)
        assert "float16" in found[0][1]
        assert dict(found)["nonfinite"].endswith("just those in which the sum overflows float16.")


@pytest.mark.parametrize(("size", "cause"), [(8, "low_precision"), (80, "zeros")])
def test_a_sum_of_squares_that_overflows_float16(size, cause):
    x = (size * normal(32, 1024)).astype(HALF)
    squares = through((x.astype(np.float32) ** 2).sum(1, keepdims=True), HALF)
    [found] = verified("rms_norm", {"x": x}, x / np.sqrt(squares / 1024), HALF)
    assert (found[0], "sum of squares" in found[1], "float16" in found[1]) == (cause, True, True)


def test_scores_that_overflow_float16():
    q, k, v = ((size * normal(2, 40, 64, seed=seed)).astype(HALF) for seed, size in enumerate((60, 60, 1)))
    scores = through(q.astype(np.float32) @ k.astype(np.float32).mT, HALF) / 8
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
    found = verified(
        "attention", {"q": q, "k": k, "v": v}, weights / weights.sum(-1, keepdims=True) @ v, HALF
    )
    assert dict(found)["nonfinite"].endswith("product of q and k overflows float16.")


def test_infinities_that_do_not_follow_the_sums_are_no_overflow():
    a, b = 100 * normal(32, 64, dtype=HALF), 100 * normal(64, 24, dtype=HALF)
    right = reference("matmul", {"a": a, "b": b})
    for where in (np.s_[:, 16:], np.s_[:], np.s_[3, 4]):
        actual = right.copy()
        actual[where] = np.inf
        assert "float16" not in str(verified("matmul", {"a": a, "b": b}, actual))


@pytest.mark.parametrize(
    ("dtype", "means", "mean", "length"),
    [
        ("f4", "f4", 100, 64),
        ("f4", "f4", 3000, 1024),
        ("f4", "f4", 1e4, 256),
        ("f2", "f4", 900, 512),
        ("f2", "f2", 20, 256),
    ],
)
@pytest.mark.parametrize("clamped", [False, True])
def test_a_variance_in_one_pass(dtype, means, mean, length, clamped):
    inputs = {
        "x": mean + normal(24, length),
        "weight": 1 + normal(length) / 4,
        "bias": normal(length, seed=1),
    }
    inputs = {name: values.astype(dtype) for name, values in inputs.items()}
    x = inputs["x"].astype(np.float32)
    first, second = ((y.cumsum(1)[:, -1:] / length).astype(means) for y in (x, x * x))
    variance = (second - first * first).astype(np.float32)
    with np.errstate(invalid="ignore"):
        actual = (x - first) / np.sqrt((np.maximum(variance, 0) if clamped else variance) + np.float32(1e-5))
    cause, message = verified("layer_norm", inputs, actual * inputs["weight"] + inputs["bias"], dtype)[0]
    assert (cause, "in one pass" in message) == ("formula", True), message


def test_a_variance_in_one_pass_is_no_factor_though_there_is_one_row():
    x = 3000 + normal(768)
    actual = (x - x.mean()) / np.sqrt(np.maximum((x * x).mean() - x.mean() ** 2, 0) + np.float32(1e-5))
    assert "in one pass" in verified("layer_norm", {"x": x}, actual)[0][1]


def test_a_large_mean_does_not_make_every_fault_a_variance_in_one_pass():
    x = 2000 + normal(24, 64)
    right = reference("layer_norm", {"x": x})
    assert causes(verified("layer_norm", {"x": x}, 1.1 * right)) == ["scaled"]
    assert "n - 1" in verified("layer_norm", {"x": x}, right * np.sqrt(63 / 64))[0][1]
    assert causes(verified("layer_norm", {"x": x}, right + normal(24, 64) / 4)) == ["unknown"]
    assert causes(verified("layer_norm", {"x": x}, right + normal(24, 1))) == ["unknown"]
    assert "formula" not in causes(verified("layer_norm", {"x": x}, right * (np.arange(24) < 16)[:, None]))

"""NumPy functions as references."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import ulpwatch
from ulpwatch import InputError

F32 = np.float32


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def codes(report):
    return [warning["code"] for warning in report.to_dict()["warnings"]]


def rms_norm(x, eps=1e-6):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def filled_row_by_row(x):
    out = np.zeros(x.shape, x.dtype)
    for number, row in enumerate(np.asarray(x)):
        out[number] = row / np.linalg.norm(row)
    return out


def rope(x):
    angles = np.arange(len(x), dtype=x.dtype)[:, None] * 10000 ** -np.linspace(0, 1, 32, dtype=x.dtype)
    a, b = np.split(x, 2, -1)
    return np.concatenate(
        [a * np.cos(angles) - b * np.sin(angles), a * np.sin(angles) + b * np.cos(angles)], -1
    )


def scattered(x):
    out = np.zeros((5, x.shape[1]), x.dtype)
    np.add.at(out, np.arange(len(x)) % 5, x)
    return out


def in_place(x):
    y = x.copy()
    y[::2] *= 3
    np.exp(y, out=y, where=y < 0)
    y -= y.mean()
    return y


FUNCTIONS = {
    "rms_norm": rms_norm,
    "softmax": softmax,
    "rows": filled_row_by_row,
    "rope": rope,
    "scatter": scattered,
    "in_place": in_place,
    "layer_norm": lambda x: (x - np.mean(x, -1, keepdims=True)) / np.sqrt(x.var(-1)[:, None] + 1e-5),
    "attention": lambda x: softmax(np.where(np.tri(len(x), dtype=bool), x @ x.T / 8, -np.inf)) @ x,
    "einsum": lambda x: np.einsum("ik,jk->ij", x, x),
    "dot": lambda x: x.dot(x[0]),
    "cumsum": lambda x: x.cumsum(-1),
    "relu": lambda x: np.maximum(x @ x.T - 3, 0),
    "top": lambda x: np.take_along_axis(np.tanh(x), np.argsort(-x)[:, :4], -1),
    "stacked": lambda x: np.array([row.sum() for row in x[:3]]),
    "list": lambda x: x[:, :2].sum(0) * [True, True],
    "scalar": lambda x: np.log(np.exp(x).sum()),
    "item": lambda x: x / float(np.square(x).sum()),
    "complex": lambda x: np.abs((x + 1j * x[::-1]) ** 2),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [F32, np.float64])
def test_a_function_passes_against_itself_and_a_slightly_larger_output_fails(name, dtype):
    function, x = FUNCTIONS[name], normal(40, 64, dtype=dtype)
    report = ulpwatch.verify_kernel(function, function, {"x": x})
    assert (report.status, codes(report)) == ("passed", [])
    assert 0 < report.to_dict()["sensitivity"] < 100 * np.finfo(dtype).eps
    wrong = function(x) * dtype(1 + 300 * np.finfo(dtype).eps)
    assert ulpwatch.verify(function, {"x": x}, wrong).status == "failed"


def test_a_wrong_eps_is_caught_and_named_with_its_line():
    x = normal(32, 512)
    (finding,) = ulpwatch.verify(rms_norm, {"x": x}, rms_norm(x, 1e-5)).to_dict()["findings"]
    line = rms_norm.__code__.co_firstlineno + 1
    assert finding["cause"] == "formula"
    assert (
        f"1e-5 in place of 1e-6, on line {line} of test_numpy.py, `return x / np.sqrt(" in finding["message"]
    )
    assert ulpwatch.verify(rms_norm, {"x": x}, rms_norm(x, 1e-5), params={"eps": 1e-5})


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    normalised = centred / np.sqrt(variance + 1e-5)
    return normalised * weight + bias


def faulty_layer_norm(x, weight, bias, bug):
    centred = x if bug == "mean" else x - x.mean(-1, keepdims=True)
    squares = (centred * centred)[:, : 96 if bug == "tail" else None]
    variance = squares.sum(-1, keepdims=True) / (99 if bug == "count" else 100)
    normalised = centred / np.sqrt(variance + 1e-5)
    normalised = normalised.astype(bfloat16).astype(F32) if bug == "narrow" else normalised
    return normalised * weight + (0 if bug == "bias" else bias)


@pytest.mark.parametrize(
    ("bug", "cause", "words", "line"),
    [
        ("mean", "missing_term", "the second term of the subtraction left out", 1),
        ("count", "formula", "n - 1 in place of n", 2),
        ("tail", "missing_term", "the last 4 terms of 100 left out of the sum", 2),
        ("narrow", "low_precision", "the division rounded to bfloat16", 3),
        ("bias", "missing_term", "the second term of the addition left out", 4),
    ],
)
def test_a_mutation_of_the_reference_names_the_bug(bug, cause, words, line):
    inputs = {"x": normal(30, 100), "weight": normal(100, seed=1), "bias": normal(100, seed=2)}
    (finding,) = ulpwatch.verify(layer_norm, inputs, faulty_layer_norm(**inputs, bug=bug)).to_dict()[
        "findings"
    ]
    assert finding["cause"] == cause
    assert f"{words}, on line {layer_norm.__code__.co_firstlineno + line} of" in finding["message"]


def test_causes_that_need_no_op_still_apply():
    x = normal(40, 70)
    out = rms_norm(x)
    out[:, 64:] = 0
    assert ulpwatch.verify(rms_norm, {"x": x}, out).to_dict()["findings"][0]["cause"] == "tail"


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_a_cast_says_where_the_author_rounds(dtype):
    def rounds(x, bias):
        return rms_norm(x.astype(F32)).astype(x.dtype) + bias

    def does_not(x, bias):
        return rms_norm(x.astype(F32)) + bias.astype(F32)

    inputs = {"x": normal(50, 128, dtype=dtype), "bias": normal(128, dtype=dtype, seed=1)}
    assert ulpwatch.verify_kernel(rounds, rounds, inputs)
    assert ulpwatch.verify(rounds, inputs, does_not(**inputs).astype(dtype))
    assert not ulpwatch.verify(does_not, inputs, rounds(**inputs))
    assert ulpwatch.verify(does_not, inputs, rounds(**inputs), precision={"intermediates": dtype.__name__})


def test_truncation_fits_every_allowance_and_fails_the_bias_test():
    x = normal(40, 64, dtype=bfloat16)
    truncated = (softmax(x.astype(F32)).view(np.uint32) >> 16).astype(np.uint16).view(bfloat16)
    report = ulpwatch.verify(lambda x: softmax(x.astype(F32)), {"x": x}, truncated).to_dict()
    assert (report["checks"][0]["reason"], report["findings"][0]["cause"]) == ("bias", "rounding")


def test_one_noisy_row_fails_though_each_element_and_the_whole_pass():
    x = normal(200, 300, dtype=np.float16)
    exact = np.exp(x.astype(np.float64))
    exact[7] *= 1 + 2.0**-10 * 0.7 * np.random.default_rng(0).choice([-1, 1], 300)
    check = ulpwatch.verify(lambda x: np.exp(x), {"x": x}, exact.astype(np.float16)).to_dict()["checks"][0]
    assert (check["passed"], check["reason"]) == (False, "row")


@pytest.mark.parametrize("x", [np.full((300, 1000), 0.1, F32), np.tile(normal(1000), (3000, 1)) + 3])
def test_equal_values_may_err_alike(x):
    assert ulpwatch.verify(lambda x: x.sum(-1), {"x": x}, x.cumsum(-1)[:, -1])
    assert not ulpwatch.verify(lambda x: x.sum(-1), {"x": x}, x.cumsum(-1)[:, -2])


def test_a_kernel_must_saturate_where_the_reference_does():
    def saturated(x):
        return np.clip(x.astype(F32) * 30000, -65504, 65504).astype(x.dtype)

    x = np.float16([0.3, 1.7, 3])
    assert ulpwatch.verify_kernel(saturated, saturated, {"x": x})
    assert not ulpwatch.verify(saturated, {"x": x}, np.float16([*saturated(x)[:2], np.inf]))


def test_a_kernel_gets_the_params_of_an_op_that_it_names():
    x = normal(9, 20)
    assert ulpwatch.verify_kernel(rms_norm, "rms_norm", {"x": x}, {"eps": 0.1})
    assert ulpwatch.verify_kernel(lambda x: rms_norm(x, 0.1), "rms_norm", {"x": x}, {"eps": 0.1})


def test_a_copy_must_be_exact():
    x = normal(100)
    assert ulpwatch.verify(lambda x: np.roll(x, 3), {"x": x}, np.roll(x, 3))
    assert not ulpwatch.verify(lambda x: np.roll(x, 3), {"x": x}, np.nextafter(np.roll(x, 3), 9))


def test_either_side_of_a_tie_passes_and_a_third_outcome_does_not():
    x = np.array([[1, 3, 3, 0], [1, 2, 4, 3]], F32)
    statuses = [
        ulpwatch.verify(lambda x: x.argmax(-1), {"x": x}, out).status
        for out in ([1, 2], [2, 2], [0, 2], [1, 3])
    ]
    assert statuses == ["passed", "passed", "failed", "failed"]


def test_any_winner_of_a_wide_tie_passes_but_none_twice():
    x = np.zeros((2, 256), F32)
    assert ulpwatch.verify(lambda x: x.argmax(-1), {"x": x}, [255, 77])
    found = [
        ulpwatch.verify(lambda x: np.argsort(x)[:, :2], {"x": x}, [[9, n], [5, 3]]).passed
        for n in (8, 9, 256)
    ]
    assert found == [True, False, False]


def test_the_reference_sees_its_own_dtype():
    def norm(x):
        assert x.dtype == F32
        return rms_norm(x, np.finfo(x.dtype).eps)

    x = normal(8, 32) / 1000
    assert ulpwatch.verify_kernel(norm, norm, {"x": x})
    assert not ulpwatch.verify(norm, {"x": x}, rms_norm(x, 0))
    assert ulpwatch.verify_kernel(np.nan_to_num, np.nan_to_num, {"x": np.float16([1, np.inf])})


def test_writes_through_aliases_are_followed():
    def reference(x):
        y = x.copy()
        z = y.astype(F32, copy=False)
        z *= 2
        y.view(dtype=np.int32)[3:] &= -8192
        return y

    x = normal(50)
    assert ulpwatch.verify_kernel(reference, reference, {"x": x})
    assert not ulpwatch.verify(reference, {"x": x}, 2 * x)


def test_a_threshold_within_noise_may_go_either_way():
    def gated(x, w, value):
        return np.where(x @ w > 0, value, 0)

    x, w, value = normal(50, 256), normal(256, 40, seed=1), normal(50, 40, seed=2) + 5
    x[0, -1] -= (x[0].astype(float) @ w[:, 0].astype(float)) / w[-1, 0]
    inputs, statuses = {"x": x, "w": w, "value": value}, []
    for place, factor in [((0, 0), 0), ((0, 0), 1), ((0, 0), 0.5)]:
        out = gated(**inputs)
        out[place] = value[place] * factor
        statuses.append(ulpwatch.verify(gated, inputs, out).status)
    assert statuses == ["passed", "passed", "failed"]


def test_a_cast_to_float8_is_part_of_the_result():
    def quantised(x):
        scale = np.abs(x).max() / 448
        return (x / scale).astype(float8_e4m3fn).astype(F32) * scale

    x = normal(64, 64)
    assert ulpwatch.verify_kernel(quantised, quantised, {"x": x})
    assert not ulpwatch.verify(quantised, {"x": x}, x)


def test_an_unseeded_random_op_gets_no_verdict_and_is_named():
    def dropout(x):
        return x * (np.random.default_rng().random(x.shape) > 0.5)

    x = normal(100)
    for checks in (None, [{"rule": "allclose", "atol": 100}]):
        report = ulpwatch.verify(dropout, {"x": x}, x, checks=checks)
        assert (report.status, report.passed) == ("unchecked", False)
        assert "np.random.default_rng().random" in report.summary()


def test_a_result_that_noise_swamps_gets_no_verdict():
    x = normal(64, 4096, dtype=bfloat16)
    report = ulpwatch.verify(
        lambda x: x.sum(-1), {"x": x}, np.zeros(64, bfloat16), precision={"accumulate": "bfloat16"}
    )
    assert report.status != "passed"


def test_a_result_that_cancels_to_zero_passes_with_a_warning():
    x = normal(20, 50)
    report = ulpwatch.verify_kernel(*[lambda x: softmax(x).sum(-1) - 1] * 2, {"x": x})
    assert (report.status, codes(report)) == ("passed", ["vacuous"])


def by_element(x):
    return np.array([[math.exp(value) for value in row] for row in x]).astype(x.dtype).sum(-1)


def by_buffer(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape).cumsum(-1)[:, -1] + x[:, 0]


@pytest.mark.parametrize("function", [by_element, by_buffer, lambda x: np.fft.rfft(x).real])
def test_what_cannot_be_followed_is_one_opaque_step(function):
    x = normal(8, 500) + 1
    report = ulpwatch.verify_kernel(function, function, {"x": x})
    assert (report.status, codes(report)) == ("passed", ["opaque"])
    assert not ulpwatch.verify(function, {"x": x}, function(x) * F32(1.001))


def test_the_members_of_a_tuple_or_a_dict_are_parts():
    def both(x):
        return {"y": rms_norm(x), "stats": (x.max(-1), None, x.argmax(-1))}

    x = normal(10, 20)
    wrong = both(x) | {"stats": (x.min(-1), None, x.argmax(-1))}
    parts = ulpwatch.verify(both, {"x": x}, wrong).to_dict()["parts"]
    assert {name: part["passed"] for name, part in parts.items()} == {
        "y": True,
        "stats.0": False,
        "stats.2": True,
    }
    with pytest.raises(
        AssertionError, match=r"the kernel gives out, but the reference gives y, stats.0, stats.2"
    ):
        ulpwatch.verify(both, {"x": x}, x)
    with pytest.raises(InputError, match=r"actual is \[20\], the reference is \[10, 20\]"):
        ulpwatch.verify(rms_norm, {"x": x}, x[0])


def test_a_kernel_that_changes_an_input_fails_and_the_callers_tensor_is_safe():
    def kernel(x):
        x *= 2
        return x

    x = normal(100)
    for reference, inputs in [(lambda x: x + x, {"x": x}), ("sqr", {"x": np.full(9, 2, F32)})]:
        report = ulpwatch.verify_kernel(kernel, reference, inputs).to_dict()
        assert (report["status"], report["modified_inputs"]) == ("failed", ["x"])
        assert report["findings"][0]["cause"] == "input_modified"
    assert np.array_equal(x, normal(100))


def test_inputs_that_both_update_in_place_are_judged():
    def step(weight, momentum, gradient):
        momentum *= 0.9
        momentum += gradient
        weight -= 0.1 * momentum

    def forgets_momentum(weight, momentum, gradient):
        weight -= 0.1 * (0.9 * momentum + gradient)

    inputs = {name: normal(100, seed=seed) for seed, name in enumerate(["weight", "momentum", "gradient"])}
    assert ulpwatch.verify_kernel(step, step, inputs)
    parts = ulpwatch.verify_kernel(forgets_momentum, step, inputs).to_dict()["parts"]
    assert {name: part["passed"] for name, part in parts.items()} == {"weight": True, "momentum": False}


def test_a_kernel_gets_its_inputs_strides():
    seen, x = [], normal(12, 10)[::-2, 1:].T
    ulpwatch.assert_kernel(lambda x: seen.append(x.strides) or -x, "neg", {"x": x})
    assert seen == [x.strides]


def test_the_references_own_error_is_passed_on_and_numpy_is_left_as_it_was():
    before = np.zeros, np.asarray
    with pytest.raises(ZeroDivisionError):
        ulpwatch.verify(lambda x: 1 // 0, {"x": normal(3)}, normal(3))
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda x: ulpwatch.verify_kernel(rope, rope, {"x": x}), normal(3, 9, 64)))
    assert (np.zeros, np.asarray) == before


def test_a_numpy_reference_does_not_import_pytorch():
    code = (
        "import sys, ulpwatch; ulpwatch.assert_op(lambda x: x / 3, {'x': [3.0]}, [1.0]); print(*sys.modules)"
    )
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_declared_intermediates_apply_to_built_in_ops(dtype):
    def rounded(values):
        return values.astype(dtype).astype(F32)

    x, weight, bias = normal(40, 96) + 2, normal(96, seed=1), normal(96, seed=2)
    centred = rounded(x - rounded(x.mean(-1, keepdims=True)))
    scale = rounded(1 / np.sqrt(rounded(rounded(centred * centred).mean(-1, keepdims=True)) + 1e-5))
    out, inputs = rounded(rounded(centred * scale) * weight) + bias, {"x": x, "weight": weight, "bias": bias}
    declared = {"intermediates": dtype.__name__}
    assert not ulpwatch.verify("layer_norm", inputs, out)
    assert ulpwatch.verify("layer_norm", inputs, out, precision=declared)
    assert not ulpwatch.verify("layer_norm", inputs, out * F32(1.1), precision=declared)


@pytest.mark.parametrize("op", ["gelu", "elu"])
def test_declared_intermediates_cover_the_steps_that_cancel(op):
    def rounded(values):
        return np.asarray(values).astype(bfloat16).astype(F32)

    x = normal(2000)
    erf = rounded([math.erf(value) for value in rounded(x * 0.7071068)])
    out = 0.5 * x * rounded(1 + erf) if op == "gelu" else np.where(x > 0, x, rounded(np.exp(x)) - 1)
    assert not ulpwatch.verify(op, {"x": x}, out)
    assert ulpwatch.verify(op, {"x": x}, out, precision={"intermediates": "bfloat16"})


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e2m3fn", "float8_e4m3fn"])
def test_a_cast_to_a_quantised_dtype_is_part_of_the_formula(dtype):
    def reference(x):
        return x.astype(dtype).astype(F32)

    x = np.abs(normal(999)) + F32(0.3)
    assert ulpwatch.verify(reference, {"x": x}, reference(x))
    assert not ulpwatch.verify(reference, {"x": x}, x)

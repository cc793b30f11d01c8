import math

import numpy as np
import pytest

import ulpwatch
from tests.unit.diagnose.samples import BFLOAT16, causes, normal, reference, verified
from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.local_op import check_op
from ulpwatch.execution.placement import Options
from ulpwatch.ops.elementwise import Unary
from ulpwatch.scan.sampling import Selection

A, B = normal(24, 200), normal(200, 20)
PRODUCT = {"a": A, "b": B}
HEADS = {"q": normal(2, 12, 16), "k": normal(2, 20, 16), "v": normal(2, 20, 16, seed=1)}


def attend(reach):
    q, k, v = (x.astype(np.float64) for x in HEADS.values())
    weights = np.exp(q @ k.mT / 4) * (np.arange(20) <= np.arange(12)[:, None] + reach)
    return weights @ v / weights.sum(-1, keepdims=True)


def tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (np.s_[199:], "the last of 200 terms"),
        (np.s_[192:], "the last 8 of 200 terms"),
        (np.s_[:1], "the first of 200 terms"),
        (np.s_[50:100], "terms 50 to 99 of 200"),
        (np.s_[3::8], "one term in every 8 of 200, from term 3"),
    ],
)
def test_the_missing_terms_are_named(lost, words):
    [(cause, message)] = verified("matmul", PRODUCT, A @ B - A[:, lost] @ B[lost])
    assert (cause, message) == ("missing_term", f"The output matches a sum without {words}.")


def test_a_term_is_missed_in_any_op_that_sums():
    x, image, weight = normal(30, 40), normal(1, 6, 6, 4), normal(5, 3, 3, 4)
    short, weights = weight.copy(), np.exp(x.astype(np.float64))
    short[:, -1, -1, -1] = 0
    params = {"pad": [1, 1, 1, 1]}
    found = [
        verified("sum", {"x": x}, x[:-1].sum(0), params={"axis": 0}),
        verified("sum", {"x": x[0]}, x[0, :-1].sum()),
        verified("matmul", {"a": A, "b": B[:, 0]}, A[:, :-1] @ B[:-1, 0]),
        verified("gemm", PRODUCT, 2 * A[:, :-1] @ B[:-1], params={"alpha": 2}),
        verified("softmax", {"x": x}, weights / weights[:, :-1].sum(1, keepdims=True)),
        verified("rms_norm", {"x": x}, x / np.sqrt((x[:, :-1] ** 2).sum(1, keepdims=True) / 40 + 1e-6)),
        verified("attention", HEADS, reference("attention", HEADS | {n: HEADS[n][:, :-1] for n in "kv"})),
        verified(
            "conv2d",
            {"x": image, "weight": weight},
            reference("conv2d", {"x": image, "weight": short}, **params),
            params=params,
        ),
    ]
    assert [causes(each) for each in found] == [["missing_term"]] * len(found)
    assert all("without the last of" in each[0][1] for each in found)


@pytest.mark.parametrize(
    ("actual", "words", "precision"),
    [
        (tf32(A) @ tf32(B), "It passes if tf32 inputs are declared", {"inputs": "tf32"}),
        (
            A.astype(BFLOAT16).astype(np.float32) @ B.astype(BFLOAT16).astype(np.float32),
            "It passes if bfloat16 inputs are declared",
            {"inputs": "bfloat16"},
        ),
        (
            (A[:, :, None] * B).astype(np.float16).cumsum(1)[:, -1].astype(np.float32),
            "It passes if a float16 accumulator is declared",
            {"accumulate": "float16"},
        ),
    ],
)
def test_the_declaration_that_is_named_passes(actual, words, precision):
    [(cause, message)] = verified("matmul", PRODUCT, actual)
    assert (cause, message[: len(words)]) == ("low_precision", words)
    assert ulpwatch.verify("matmul", PRODUCT, actual, precision=precision).passed


def test_a_rule_that_ignores_the_declaration_is_not_promised_to_pass():
    [(cause, message)] = verified("matmul", PRODUCT, tf32(A) @ tf32(B), checks=[{"rule": "allclose"}])
    assert (cause, message.startswith("It passes auto if tf32")) == ("low_precision", True)


@pytest.mark.parametrize(
    ("op", "inputs", "declared", "used", "words"),
    [
        ("rms_norm", {"x": normal(20, 64) / 50}, {}, {"eps": 1e-5}, "The output matches eps = 1e-5."),
        ("layer_norm", {"x": normal(20, 64) / 50}, {}, {"eps": 2.5e-4}, "eps = 0.00025."),
        ("gelu", {"x": normal(500)}, {}, {"approximate": "tanh"}, "the tanh form"),
        ("gelu", {"x": normal(500)}, {"approximate": "tanh"}, {}, "the erf form"),
        ("attention", HEADS, {"causal": True}, {}, "no causal mask"),
        ("attention", HEADS, {"causal": True}, {"causal": True, "align": "bottom_right"}, "bottom right"),
        ("attention", HEADS, {}, {"scale": 1 / 16}, "scale = 0.0625, not 0.25"),
        ("attention", HEADS, {}, {"scale": 0.3}, "scale = 0.3, not 0.25"),
    ],
)
def test_another_parameter_is_recovered(op, inputs, declared, used, words):
    [(cause, message)] = verified(op, inputs, reference(op, inputs, **used), params=declared)
    assert (cause, words in message) == ("formula", True)


def test_a_mask_that_is_off_by_one():
    [(cause, message)] = verified("attention", HEADS, attend(1), params={"causal": True})
    assert (cause, "1 key too many" in message) == ("formula", True)


def test_another_variance():
    x = normal(20, 64)
    unbiased = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, ddof=1, keepdims=True) + 1e-5)
    assert verified("layer_norm", {"x": x}, unbiased) == [
        ("formula", "The output matches a variance over n - 1 = 63, not n = 64.")
    ]
    x += 300
    mean = x.mean(1, keepdims=True)
    one_pass = (x - mean) / np.sqrt((x * x).mean(1, keepdims=True) - mean * mean + 1e-5)
    [(cause, message)] = verified("layer_norm", {"x": x}, one_pass)
    assert (cause, "in one pass" in message) == ("formula", True)


def test_a_factor_is_not_taken_for_another_eps():
    inputs = {"x": normal(20, 512)}
    assert causes(verified("rms_norm", inputs, reference("rms_norm", inputs) * 0.999)) == ["scaled"]


def test_a_wrong_constant_is_not_taken_for_low_precision():
    x = normal(2000)
    [(cause, message)] = verified(
        "exp", {"x": x}, np.exp2(x.astype(np.float64) * round(math.log2(math.e), 3))
    )
    assert (cause, "a smooth function of x" in message) == ("formula", True)


def test_subnormal_inputs_that_were_flushed():
    a, b = normal(300) * np.float32(2e-38), normal(300, seed=1) * np.float32(1e20)
    assert verified("mul", {"a": a, "b": b}, np.where(np.abs(a) < 2.0**-126, 0, a) * b) == [
        ("flush_to_zero", "The output matches the subnormal values of a flushed to zero.")
    ]


def test_a_reflection_that_repeats_the_edge():
    x = normal(3, 10)
    actual = np.pad(x, ((0, 0), (0, 2)), "symmetric")
    [(cause, message)] = verified("pad_reflect_1d", {"x": x}, actual, params={"left": 0, "right": 2})
    assert (cause, "repeats the edge element" in message) == ("shifted", True)


def test_a_sampled_check_is_recomputed_at_its_sample():
    assert causes(verified("matmul", PRODUCT, A[:, :-1] @ B[:-1], elements_to_validate=60)) == [
        "missing_term"
    ]


@pytest.mark.parametrize(
    ("op", "inputs"),
    [("matmul", PRODUCT), ("attention", HEADS), ("sum", {"x": B}), ("prod", {"x": B[:, :3]})]
    + [(op, {"x": A}) for op in ("softmax", "layer_norm", "rms_norm", "gelu", "cont")],
)
def test_errors_that_nothing_explains_are_unknown(op, inputs):
    right = reference(op, inputs)
    assert causes(verified(op, inputs, right + 0.3 * right.std() * normal(*right.shape, seed=5))) == [
        "unknown"
    ]


@pytest.mark.parametrize("op", ["matmul", "softmax"])
def test_a_truncating_store_is_rounding(op):
    inputs = (
        {"a": A.astype(BFLOAT16), "b": B.astype(BFLOAT16)} if op == "matmul" else {"x": A.astype(BFLOAT16)}
    )
    bits = reference(op, inputs).astype(np.float32).view(np.uint32) >> 16
    [(cause, message)] = verified(op, inputs, bits.astype(np.uint16).view(BFLOAT16), BFLOAT16)
    assert (cause, "toward zero" in message) == ("rounding", True)


def test_a_plugins_op_gets_only_the_causes_that_need_no_op():
    class RunningSum(Unary):
        name = "running_sum"

        def function(self, x):
            return x.cumsum(-1)

    def diagnosed(actual):
        checked = check_op(RunningSum(), {"x": A}, actual, Options(None, Selection(), None, Precision()))
        report = checked.outputs["out"].report
        return [finding.cause for finding in report.findings]

    right = A.astype(np.float64).cumsum(-1)
    assert diagnosed((2 * right).astype(np.float32)) == ["scaled"]
    assert diagnosed(A) == ["unknown"]

"""The GEMM against Tensile's recorded answers, and the choice between its two paths."""

import itertools

import numpy as np
import pytest

import ulpwatch
from tests.vectors import each_case, load
from ulpwatch.error_model.precision import Precision
from ulpwatch.ops import bind_op, parse_op
from ulpwatch.ops.base import ReferenceRequest
from ulpwatch.tensile import is_fast_path_eligible, reference_gemm
from ulpwatch.tensors.dtypes import DTYPES, is_integer, part_dtype, widen
from ulpwatch.tensors.layout import Layout, TensorType

EXACT = [{"rule": "exact"}]
TENSILE = [{"rule": "almost_equal"}]
FLOATS = ["float32", "float16", "bfloat16"]


def unpacked(case):
    """A recorded case as inputs, params and D, each matrix a strided view of its flat buffer."""
    params, inputs = dict(case["params"]), {**case["inputs"], **case["expected"]}
    batch, m, n, k = (params.pop(key) for key in ("batch", "m", "n", "k"))
    a, b = (k, m) if params["trans_a"] else (m, k), (n, k) if params["trans_b"] else (k, n)
    for name, shape in {"a": a, "b": b, "c": (m, n), "d": (m, n)}.items():
        strides = (params.pop(f"stride_{name}"), 1, params.pop(f"ld{name}"))
        inputs[name] = Layout((batch, *shape), strides, 0).view(inputs[name])
    params |= {name: inputs.pop(name).item() for name in ("alpha", "beta")}
    return inputs, params, inputs.pop("d")


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(DTYPES[dtype])


def column_major(x):
    return np.ascontiguousarray(x.mT).mT


def scalar(value, dtype="float32"):
    return np.full((1, 1, 1), value, DTYPES[dtype])


@each_case("gemm")
@pytest.mark.parametrize("fast_path", [False, True])
def test_both_paths_give_tensiles_answers(case, fast_path):
    inputs, params, d = unpacked(case)
    ours = reference_gemm(inputs, {**params, "fast_path": fast_path}, dtype=d.dtype.name)
    assert ours.dtype == d.dtype
    if is_integer(d.dtype) or part_dtype(d.dtype).itemsize < 4:
        ulpwatch.assert_close(ours, d, EXACT if is_integer(d.dtype) else [{"rule": "ulp", "max": 1}])
    else:
        tolerance = 1e-12 if part_dtype(d.dtype) == np.float64 else 1e-5
        np.testing.assert_allclose(ours, d, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", load("gemm")[::8], ids=lambda case: case["name"])
@pytest.mark.parametrize("checks", [None, TENSILE], ids=["auto", "almost_equal"])
def test_tensiles_answers_pass_and_a_wrong_element_fails(case, checks):
    inputs, params, d = unpacked(case)
    ulpwatch.assert_op("gemm", inputs, d, params, checks=checks)
    wrong = d.copy()
    wrong[0, 0, 0] = 24 if widen(d)[0, 0, 0].real <= 0 else -24
    report = ulpwatch.verify("gemm", inputs, wrong, params, checks=checks).to_dict()
    assert [mismatch["index"] for mismatch in report["mismatches"]] == [[0, 0, 0]]


@each_case("gemm")
@pytest.mark.parametrize("output", ["out", "e"])
def test_sampled_elements_equal_those_of_the_whole(case, output):
    inputs, params, d = unpacked(case)
    op = parse_op("gemm", {**params, "fast_path": False})
    op = op.further_outputs().get(output, op)
    index = np.unravel_index(np.arange(d.size)[::-3], d.shape)
    smaller, operands = op.at(inputs, index)
    types = {name: TensorType.of(x) for name, x in operands.items()}
    assert bind_op(smaller, types, Precision()).output_shape == (len(index[0]), 1, 1)
    with np.errstate(all="ignore"):
        whole = op.working_reference(inputs, ReferenceRequest(d.dtype, {}, Precision()))
        sampled = op.working_reference(inputs, ReferenceRequest(d.dtype, {}, Precision(), 3, index))
        wide = op.reference({name: widen(x) for name, x in inputs.items()})
        gathered = smaller.reference({name: widen(x) for name, x in operands.items()})
    np.testing.assert_allclose(widen(sampled), widen(whole[index]), rtol=1e-6 * (d.dtype.kind == "c") + 1e-14)
    np.testing.assert_allclose(gathered.ravel(), wide[index], rtol=1e-12, atol=1e-12)


A, B, D = (column_major(normal(*shape)) for shape in [(2, 5, 7), (2, 7, 4), (2, 5, 4)])


@pytest.mark.parametrize(
    ("changes", "eligible"),
    [
        ({}, True),
        ({"a": np.ascontiguousarray(A), "b": B.astype(np.float16)}, True),
        ({"a": A * np.nan, "bias": normal(5), "alpha_vec": normal(5), "scale_a": normal(1)}, True),
        ({"a": A[:1], "b": B[:1], "out": D[:1]}, True),
        ({"a": A[0], "b": B[0], "out": D[0]}, False),
        ({"a": A.astype(np.float64)}, False),
        ({"b": B.astype(DTYPES["float8_e5m2"])}, False),
        ({"c": D.astype(np.int8)}, False),
        ({"out": D.astype(np.float64)}, False),
        ({"scale_c": normal(1)}, False),
        ({"scale_d": normal(1)}, False),
        ({"a": normal(2, 5, 14)[..., ::2]}, False),
        ({"b": normal(2, 7, 8)[..., ::2]}, False),
        ({"out": np.ascontiguousarray(D)}, False),
        ({"precision": {"inputs": "tf32"}}, False),
        ({"further_outputs": ["e"]}, False),
        ({"further_outputs": ["amax"]}, False),
    ],
)
def test_eligibility(changes, eligible):
    inputs = {"a": A, "b": B, "out": D, **changes}
    keywords = {key: inputs.pop(key) for key in ("out", "precision", "further_outputs") if key in inputs}
    assert is_fast_path_eligible(inputs, **keywords) is eligible


@pytest.mark.parametrize(
    ("count", "params", "others", "fast"),
    [
        (-1, {}, {}, True),
        (2, {}, {}, True),
        (1, {}, {}, False),
        (-1, {"fast_path": False}, {}, False),
        (-1, {}, {"e": (10, 1, 2)}, False),
        (-1, {}, {"amax": (1,)}, False),
    ],
)
def test_the_fast_path_is_taken_from_a_fifth_of_the_elements(count, params, others, fast):
    # The fast path sums in float32 whatever the compute type, and a float16 sum of ones sticks at 2048.
    inputs = {"a": np.ones((1, 2, 2100), np.float16), "b": np.ones((1, 2100, 5), np.float16)}
    strides = {"a": (4200, 2100, 1), "b": (10500, 5, 1), "out": (10, 1, 2), **others}
    request = ReferenceRequest(
        DTYPES["float32"], strides, Precision(), count, np.unravel_index([0, 7], (1, 2, 5))
    )
    op = parse_op("gemm", {"compute_dtype": "float16", **params})
    assert op.working_reference(inputs, request).tolist() == [2100 if fast else 2048] * 2


def test_the_general_path_adds_in_ascending_order():
    terms, ones = np.float32([[[1, 2**24, -(2**24)], [-(2**24), 2**24, 1]]]), np.ones((1, 3, 1), np.float32)
    assert reference_gemm({"a": terms, "b": ones}, {"fast_path": False}).ravel().tolist() == [0, 1]


def test_only_tensiles_rules_get_the_compute_type():
    inputs = {"a": np.float32([[[1, 2**24, -(2**24)]]]), "b": np.ones((1, 3, 1), np.float32)}
    assert ulpwatch.verify("gemm", inputs, scalar(0), {"fast_path": False}, checks=TENSILE).passed
    assert ulpwatch.verify("gemm", inputs, scalar(1), {"fast_path": False}, checks=TENSILE + EXACT).passed


def test_tf32_clears_thirteen_bits_and_must_be_declared():
    tf32 = {"inputs": "tf32"}
    inputs = {"a": scalar(1 + 2**-9 - 2**-23), "b": scalar(-3 - 2**-10)}
    assert reference_gemm(inputs, precision=tf32).item() == -3 * (1 + 2**-10)
    inputs = {"a": normal(2, 30, 64), "b": normal(2, 64, 20)}
    output = reference_gemm(inputs, precision=tf32)
    assert ulpwatch.verify("gemm", inputs, output, precision=tf32).passed
    assert not ulpwatch.verify("gemm", inputs, output).passed


def test_a_half_precision_sum_must_be_declared():
    inputs = {"a": normal(1, 30, 200, dtype="float16"), "b": normal(1, 200, 20, dtype="float16")}
    half = {"compute_dtype": "float16", "fast_path": False}
    output = reference_gemm(inputs, half)
    assert ulpwatch.verify("gemm", inputs, output, half).passed
    assert not ulpwatch.verify("gemm", inputs, output).passed


def test_integers_are_exact():
    inputs = {"a": np.full((1, 1, 4096), 127, np.int8), "b": np.full((1, 4096, 1), -127, np.int8)}
    for checks, off in itertools.product([None, TENSILE], [0, 1]):
        output = scalar(-3 * 4096 * 127**2 + off, "int32")
        assert ulpwatch.verify("gemm", inputs, output, {"alpha": 3}, checks=checks).passed == (not off)


def test_clamp_gives_its_lower_limit_for_nan():
    inputs = {"a": np.float32([[[-5], [0.5], [5], [np.nan]]]), "b": scalar(1)}
    output = reference_gemm(inputs, {"activation": "clamp", "activation_args": [-1, 2]})
    assert output.ravel().tolist() == [-1, 0.5, 2, -1]


@pytest.mark.parametrize("alpha", [1 + 2j, "1 + 2j", {"real": 1, "imag": 2}, np.complex64([1 + 2j])])
def test_a_complex_alpha_has_several_spellings_and_reaches_a_kernel_in_parts(alpha):
    inputs = {"a": scalar(1j, "complex64"), "b": scalar(3, "complex64")}
    assert reference_gemm(inputs, {"alpha": alpha, "conj_a": True}).item() == 6 - 3j
    scalars = parse_op("gemm", {"alpha": alpha}).scalars({k: TensorType.of(x) for k, x in inputs.items()})
    assert (scalars["alpha_real"], scalars["alpha_imag"], "alpha" in scalars) == (1, 2, False)


@pytest.mark.parametrize(
    ("changes", "params", "message"),
    [
        ({}, {"trans_a": True}, r"needs a \[batch, K, M\]"),
        ({"b": normal(3, 7, 4)}, {}, "batch shapes"),
        ({"c": normal(2, 4, 5)}, {}, "inputs.c: the shape must be"),
        ({}, {"beta": 2}, "needs the input 'c'"),
        ({"bias": normal(4)}, {}, r"inputs.bias: the shape must be \[5\]"),
        ({"bias": normal(1)}, {"vector_axis": "n"}, r"inputs.bias: the shape must be \[4\]"),
        ({"scale_d": normal(5)}, {}, "inputs.scale_d"),
        ({}, {"activation": "rellu"}, "Did you mean 'relu'"),
        ({}, {"activation": "clamp", "activation_args": [1]}, r"params.activation_args: clamp needs \[p, q"),
        ({}, {"alpha": "1+2j"}, "needs complex inputs"),
        ({}, {"alpha": "two"}, "params.alpha: expected a number"),
        ({}, {"alpha": None}, "params.alpha: expected a number"),
        ({}, {"beta": float("nan")}, "params.beta: expected a finite"),
        ({}, {"compute_dtype": "int32"}, "needs integer inputs"),
        ({"a": A.astype(np.int64)}, {}, "integers that fit int32"),
        ({"a": A.astype(np.complex64)}, {"activation": "relu"}, "takes real numbers"),
        ({"a": A.astype(np.complex64)}, {"compute_dtype": "float16"}, "cannot compute in float16"),
    ],
)
def test_bad_problems_name_their_cause(changes, params, message):
    with pytest.raises(ulpwatch.InputError, match=message):
        ulpwatch.verify("gemm", {"a": A, "b": B, **changes}, D, params)


def test_two_different_compute_types_are_refused():
    with pytest.raises(ulpwatch.InputError, match=r"but precision\.accumulate is float16"):
        reference_gemm({"a": A, "b": B}, {"compute_dtype": "float32"}, {"accumulate": "float16"})

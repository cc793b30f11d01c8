"""An op that is computed in tiles gives the report that it gives whole."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import ulpwatch
from ulpwatch import tiled_auto
from ulpwatch.error_model.precision import Precision
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.ops import OPS, bind_op, parse_op, tiles
from ulpwatch.ops.base import Op, ReferenceRequest
from ulpwatch.reference import OpCall, compute_reference
from ulpwatch.rules.auto import Auto
from ulpwatch.tensors.layout import TensorType
from ulpwatch.tensors.rounding import round_to

RANDOM = np.random.default_rng(0)


def float8(*shape):
    return RANDOM.standard_normal(shape).astype(float8_e4m3fn)


# A tuple is the shape of a normal tensor in the dtype under test.
PROBLEMS = [
    ("matmul", {}, {"a": (3, 1, 30, 40), "b": (2, 40, 33)}),
    ("matmul", {}, {"a": (60,), "b": (3, 60, 200)}),
    ("matmul", {}, {"a": (2, 300, 64), "b": (64,)}),
    (
        "gemm",
        {"trans_a": True, "alpha": 1.5, "activation": "relu"},
        {"a": (2, 60, 50), "b": (1, 60, 45), "c": (1, 50, 45), "bias": (2, 50), "scale_b": (45,)},
    ),
    ("gemm", {"trans_b": True, "vector_axis": "n"}, {"a": (30, 100), "b": (65, 100), "bias": (65,)}),
    ("mul_mat", {}, {"a": (2, 40, 64), "b": (4, 10, 64)}),
    ("mul_mat_id", {}, {"a": (4, 50, 64), "b": (20, 1, 64), "ids": RANDOM.integers(4, size=(20, 2))}),
    (
        "scaled_matmul",
        {"a_block": [16, 32], "b_block": [32, 16]},
        {"a": float8(42, 64), "b": float8(64, 45), "a_scale": (3, 2), "b_scale": (2, 3), "bias": (45,)},
    ),
    ("conv2d", {"pad": [1, 1, 1, 1]}, {"x": (2, 20, 6, 8), "weight": (10, 3, 3, 8), "bias": (10,)}),
    (
        "conv2d",
        {"pad": [19, 21, 0, 2], "stride": [2, 1], "dilation": [2, 1]},
        {"x": (1, 13, 9, 8), "weight": (12, 3, 2, 8)},
    ),
    ("attention", {}, {"q": (4, 40, 16), "k": (2, 50, 16), "v": (2, 50, 12)}),
    ("attention", {"causal": True}, {"q": (150, 16), "k": (90, 16), "v": (90, 16)}),
    ("attention", {"causal": True, "align": "bottom_right"}, {"q": (150, 16), "k": (90, 16), "v": (90, 16)}),
    ("softmax", {"axis": 0}, {"x": (50, 90)}),
    ("softmax", {}, {"x": (5, 10, 30)}),
    ("soft_max", {"max_bias": 8.0}, {"x": (6, 12, 33), "mask": (3, 16, 33), "sinks": (6,)}),
    ("layer_norm", {}, {"x": (40, 64), "weight": (64,), "bias": (64,)}),
    ("sum", {"axis": 1}, {"x": (20, 100, 30)}),
    ("prod", {"axis": 0}, {"x": (9, 700)}),
    ("mean", {}, {"x": (5, 100, 20)}),
    ("add", {}, {"a": (30, 1), "b": (3, 1, 30)}),
    ("glu", {}, {"a": (50, 50), "b": (50, 50)}),
    ("rope", {"mode": "mrope", "sections": [4, 6, 6]}, {"x": (20, 4, 32), "positions": np.arange(80)}),
    ("pad_reflect_1d", {"left": 3, "right": 5}, {"x": (3, 20, 40)}),
    ("get_rows", {}, {"x": (2, 30, 40), "indices": RANDOM.integers(30, size=(2, 20))}),
    ("set_rows", {}, {"x": (2, 20, 70), "rows": (2, 2, 70), "indices": np.array([7, 3])}),
    (
        "scaled_matmul",
        {"b_block": [32, 1]},
        {
            "a": (2, 90, 64),
            "b": RANDOM.integers(-8, 8, (64, 45), np.int8),
            "b_scale": (2, 45),
            "b_zero": (2, 45),
        },
    ),
    ("scaled_matmul", {"alpha": 0.3}, {"a": float8(70, 32), "b": (32, 80), "a_scale": (70,)}),
]


@pytest.fixture
def in_tiles(monkeypatch):
    """Calls a function with each op cut into a few tiles, of which not all are held."""
    extents = tiles._extents

    def small(bound_op, axes, limit):
        sizes = 4 * math.prod(bound_op.output_shape) + sum(x.size for x in bound_op.types.values())
        found = extents(bound_op, axes, sizes // 4)
        assert found != bound_op.output_shape
        return found

    def call(function, *arguments, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(tiles, "_extents", small)
            patch.setattr(tiled_auto, "HELD_ELEMENTS", 1000)
            return function(*arguments, **keywords)

    return call


def call_of(name, params, given, dtype, precision):
    random = np.random.default_rng(1)
    inputs = {
        key: random.standard_normal(x).astype(dtype) if isinstance(x, tuple) else x
        for key, x in given.items()
    }
    types = {key: TensorType.of(x) for key, x in inputs.items()}
    bound_op = bind_op(parse_op(name, params), types, Precision.parse(precision))
    return inputs, OpCall(
        bound_op, inputs, [Auto()], ReferenceRequest(np.dtype(dtype), {}, bound_op.precision)
    )


def assert_same_verdict(found, wanted):
    assert (found.status, [x.cause for x in found.findings]) == (
        wanted.status,
        [x.cause for x in wanted.findings],
    )
    ours, theirs = (report.checks[0].details for report in (found, wanted))
    assert (ours["worst_index"], ours["certainty"]) == (theirs["worst_index"], theirs["certainty"])
    assert ours["terms"] == pytest.approx(theirs["terms"], 1e-4, 0)
    for key in ("value", "limit"):
        figures = [[test[key] or 0 for test in x["tests"]] for x in (ours, theirs)]
        np.testing.assert_allclose(*figures, 1e-4, 1e-7)


def test_only_quantize_has_no_tiles():
    assert {name for name, op in OPS.items() if op.input_axes is Op.input_axes} == {"quantize"}


@pytest.mark.parametrize(("name", "params", "given"), PROBLEMS)
@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, {"flush_to_zero": True}), (bfloat16, {})])
def test_tiles_change_no_report(in_tiles, name, params, given, dtype, precision):
    inputs, call = call_of(name, params, given, dtype, precision)
    whole = compute_reference(*call.decoded()[:4])
    tiled = in_tiles(compute_reference, *call.decoded()[:4])
    np.testing.assert_allclose(tiled.expected, whole.expected, 1e-9, 1e-12)
    np.testing.assert_allclose(np.asarray(tiled.aux_tensors["noise"]), whole.aux_tensors["noise"], 1e-4)

    actual = round_to(whole.expected * (1 + 2.0**-23), np.dtype(dtype))
    # In tiles, only the sampled rows of attention tell how often its 16-bit weights repeat.
    for count in (-1,) if (name, dtype) == ("attention", bfloat16) else (-1, actual.size // 7):
        arguments = name, inputs, actual, params, precision
        with without_diagnosis():
            wanted = ulpwatch.verify(*arguments, elements_to_validate=count)
            assert_same_verdict(in_tiles(ulpwatch.verify, *arguments, elements_to_validate=count), wanted)


@pytest.mark.parametrize("problem", [0, 5])
@pytest.mark.parametrize("step", [1, 3])
def test_a_matrix_unit_gets_the_limits_of_all_judged_elements(in_tiles, problem, step):
    _, call = call_of(*PROBLEMS[problem], np.float16, {"hardware": "a100"})
    # Terms of one sign lose the most.
    call = call._replace(inputs={name: np.abs(x) for name, x in call.inputs.items()})
    if step > 1:
        shape = call.bound_op.output_shape
        index = np.unravel_index(np.arange(0, math.prod(shape), step), shape)
        call = call._replace(request=replace(call.request, index=index))
    whole, tiled = compute_reference(*call[:4]), in_tiles(compute_reference, *call[:4])
    assert whole.aux_tensors["noise.matrix_unit"].any()
    np.testing.assert_allclose(np.asarray(tiled.aux_tensors["noise"]), whole.aux_tensors["noise"], 1e-4)


@pytest.mark.parametrize("problem", [8, 11])
def test_skipping_rows_changes_no_sampled_allowance(monkeypatch, problem):
    monkeypatch.setattr("ulpwatch.reference._SKIP_ROWS_FROM", 1)
    _, (bound_op, inputs, rules, request, _) = call_of(*PROBLEMS[problem], np.float16, {"hardware": "h100"})
    whole = compute_reference(bound_op, inputs, rules, request)
    index = np.unravel_index(np.arange(0, whole.expected.size, 101), whole.expected.shape)
    sampled = compute_reference(bound_op, inputs, rules, replace(request, index=index))
    np.testing.assert_allclose(sampled.expected, whole.expected[index], 1e-9)
    np.testing.assert_allclose(sampled.aux_tensors["noise"], whole.aux_tensors["noise"][index], 1e-4)


def test_a_failure_in_tiles_is_diagnosed_and_listed(in_tiles):
    a, b = RANDOM.standard_normal((2, 70, 70), np.float32)
    arguments = "matmul", {"a": a, "b": b}, np.asfortranarray(a[:, :-1] @ b[:-1])
    found, wanted = (
        in_tiles(ulpwatch.verify, *arguments, print_max=3),
        ulpwatch.verify(*arguments, print_max=3),
    )
    assert_same_verdict(found, wanted)
    assert found.findings[0].cause == "missing_term"
    assert [x["index"] for x in found.listing["entries"]] == [[0, 0], [1, 0], [2, 0]]


def test_a_listing_by_columns_derives_the_budget_no_more_often_for_more_blocks(in_tiles, monkeypatch):
    derive, derived, counts = tiled_auto.TiledBudget._derived_band, [], []
    monkeypatch.setattr(tiled_auto.TiledBudget, "_derived_band", lambda *x: derived.append(x) or derive(*x))
    x = RANDOM.standard_normal((70, 70), np.float32)
    for block in (5000, 500):
        monkeypatch.setattr("ulpwatch.scan.listing.BLOCK_ELEMENTS", block)
        assert in_tiles(ulpwatch.verify, "exp", {"x": x}, np.asfortranarray(np.exp(x)), print_valids=True)
        counts.append(len(derived))
        derived.clear()
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("problem", "key"), [(6, "ids"), (24, "indices")])
def test_a_sample_refuses_an_index_that_none_of_its_tiles_reads(in_tiles, problem, key):
    inputs, call = call_of(*PROBLEMS[problem], np.float32, {})
    actual = compute_reference(*call[:4]).expected.astype(np.float32)
    inputs[key] = inputs[key].copy()
    inputs[key][-1, -1] = 99
    with pytest.raises(ulpwatch.InputError, match="the index 99 is out of range"):
        in_tiles(ulpwatch.verify, PROBLEMS[problem][0], inputs, actual, elements_to_validate=2)


def test_a_sampled_failure_of_a_large_quantiser_is_certain():
    x = RANDOM.standard_normal((512, 512), np.float32)
    scale = np.abs(x).max(-1, keepdims=True) / 127
    halved = np.rint(x / scale / 2).astype(np.int8)
    with without_diagnosis():
        report = ulpwatch.verify("quantize", {"x": x}, (halved, scale), elements_to_validate=100)
    assert report.checks[0].details["certainty"] == "certain"


def test_an_emulation_explains_a_bias_in_tiles(in_tiles, monkeypatch):
    # Every row has the same scale, whose rounding to bfloat16 then moves all outputs one way.
    x = np.tile(RANDOM.standard_normal(4096), (8, 1)).astype(bfloat16)
    rounded_scale, step = 0.875, 2.0**-8
    eps = (rounded_scale + 0.45 * step) ** -2 - np.square(x[0].astype(float)).mean()
    actual = (x.astype(float) * rounded_scale).astype(bfloat16)
    arguments = "rms_norm", {"x": x}, actual, {"eps": float(eps)}
    found = in_tiles(ulpwatch.verify, *arguments)
    assert found.passed
    assert_same_verdict(found, ulpwatch.verify(*arguments))
    monkeypatch.setattr(tiled_auto.TiledBudget, "emulations", lambda *_: ())
    assert in_tiles(ulpwatch.verify, *arguments).checks[0].reason == "bias"


def test_the_other_gelu_is_found_in_tiles(in_tiles):
    x = RANDOM.standard_normal((80, 80), np.float32)
    actual = parse_op("gelu", {}).reference({"x": x.astype(float)}).astype(np.float32)
    report = in_tiles(ulpwatch.verify, "gelu", {"x": x}, actual, {"approximate": "tanh"}, {"fast_math": True})
    assert report.checks[0].reason == "formula"


def test_a_product_that_leaves_the_range_has_no_verdict_in_tiles(in_tiles):
    x = np.ones((100, 4), np.float32)
    x[90] = 1e30, 1e30, 1e-30, 1e-30
    actual = np.where(np.arange(100) == 90, np.inf, 1).astype(np.float32)
    assert in_tiles(ulpwatch.verify, "prod", {"x": x}, actual).status == "unchecked"


def test_only_the_reference_is_held_whole(monkeypatch):
    monkeypatch.setattr(tiled_auto, "HELD_ELEMENTS", 2**19)

    x = RANDOM.standard_normal((2**14, 1024), np.float32)
    actual = np.exp(x)
    # The reference takes 128 MiB, and so would the widened input or the noise.
    assert peak_mib("exp", {"x": x}, actual) < 250


def peak_mib(*arguments):
    tracemalloc.start()
    try:
        assert ulpwatch.verify(*arguments)
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_quantising_and_dequantising_hold_no_further_wide_copy():
    x = RANDOM.standard_normal((2**11, 2**12), np.float32)
    scale = np.abs(x).max(1, keepdims=True) / np.float32(127)
    weights = np.rint(x / scale).astype(np.int8)
    # A float64 copy of x takes 64 MiB.
    assert peak_mib("quantize", {"x": x}, (weights, scale)) < 3 * 64
    b = x[:8].T.astype(np.float16)
    actual = ((weights * scale) @ b).astype(np.float16)
    assert peak_mib("scaled_matmul", {"a": weights, "b": b, "a_scale": scale}, actual) < 256


def test_rows_that_are_exact_keep_the_allowance_of_declared_intermediates(in_tiles):
    a, b = np.random.default_rng(1).standard_normal((2, 64, 64), np.float32)
    a[:32], b[:32] = 1, 2
    arguments = "glu", {"a": a, "b": b}, a / (1 + np.exp(-a)) * b, {}, {"intermediates": "bfloat16"}
    assert in_tiles(ulpwatch.verify, *arguments).to_dict() == ulpwatch.verify(*arguments).to_dict()

"""A check on the device that holds its tensors gives the CPU's report, and brings little else back."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu

import ulpwatch
from tests.unit.ops.test_tiles import PROBLEMS, call_of, in_tiles  # noqa: F401
from ulpwatch import api
from ulpwatch.execution import placement
from ulpwatch.ops import OPS
from ulpwatch.ops.gemm_params import GEMM_ACTIVATIONS
from ulpwatch.reference import compute_reference
from ulpwatch.scan import scanner
from ulpwatch.tensors.rounding import round_to

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return round_to(RANDOM.standard_normal(shape), np.dtype(dtype))


def words(*shape):
    return RANDOM.integers(-(2**31), 2**31, shape, np.int32)


def powers(*shape):
    return np.exp2(RANDOM.integers(-2, 3, shape)).astype(float8_e8m0fnu)


ELEMENTWISE = [
    (name, {}, dict.fromkeys(op.inputs, (9, 40)))
    for name, op in OPS.items()
    if name not in {"quantize", *(problem[0] for problem in PROBLEMS)}
]
QUANTISED = [
    (
        {"a_block": [1, 32], "b_block": [32, 1], "a_scale_layout": "swizzled"},
        {
            "a": normal(20, 64, dtype=float4_e2m1fn),
            "b": normal(64, 24, dtype=float8_e5m2),
            "a_scale": powers(512),
            "b_scale": powers(2, 24),
        },
    ),
    (
        {"b_packing": "gptq", "b_block": [32, 1]},
        {"a": (12, 64), "b": words(8, 16), "b_scale": (2, 16), "b_zero": words(2, 2)},
    ),
    (
        {"b_packing": "awq", "b_block": [32, 1]},
        {"a": (12, 64), "b": words(64, 2), "b_scale": (2, 16), "b_zero": words(2, 2), "bias": (16,)},
    ),
    ({}, {"a": words(20, 16).view(np.int8), "b": words(64, 4).view(np.int8), "b_scale": (16,)}),
]


def problem(name, params, given, dtype, precision, change=lambda x: x):
    """The inputs, and the rounded reference."""
    inputs, call = call_of(name, params, given, dtype, precision)
    inputs |= {key: change(inputs[key]) for key in given if isinstance(given[key], tuple)}
    exact = compute_reference(*call.decoded()[:4]).expected
    return inputs, round_to(exact, np.dtype(dtype))


def agreed(gpu, name, params, inputs, actual, precision=None):
    return gpu.assert_agrees(ulpwatch.verify, name, gpu(inputs), gpu(actual), params, precision)


@pytest.mark.parametrize(("name", "params", "given"), PROBLEMS + ELEMENTWISE)
def test_every_op_passes_and_fails_as_on_the_cpu(gpu, name, params, given):
    inputs, actual = problem(name, params, given, bfloat16, {})
    assert agreed(gpu, name, params, inputs, actual, {"hardware": "h100"}).passed
    inputs, actual = problem(name, params, given, np.float32, {})
    actual.flat[np.flatnonzero(np.isfinite(actual))[-1]] += 10
    assert agreed(gpu, name, params, inputs, actual, {"flush_to_zero": True}).failed


@pytest.mark.parametrize(("params", "given"), QUANTISED)
def test_quantised_products(gpu, params, given):
    inputs, actual = problem("scaled_matmul", params, given, np.float16, {})
    assert agreed(gpu, "scaled_matmul", params, inputs, actual, {"hardware": "b200"}).passed


@pytest.mark.parametrize("activation", ["gelu", "dgelu", "clamp", "tanh"])
def test_an_epilogue(gpu, activation):
    params = {
        "activation": activation,
        "activation_args": [0.5, 2.0][: GEMM_ACTIVATIONS[activation].arguments],
    }
    inputs, actual = problem("gemm", params, {"a": (20, 30), "b": (30, 9), "bias": (20,)}, np.float16, {})
    assert agreed(gpu, "gemm", params, inputs, actual, {"fast_math": True}).passed


def with_specials(x):
    x.flat[[0, -1]] = np.nan, np.inf
    return x


@pytest.mark.parametrize("change", [with_specials, np.ones_like, np.abs, np.zeros_like, lambda x: x / 4096])
@pytest.mark.parametrize("number", [0, 11, 16, 17])
def test_unusual_inputs(gpu, number, change):
    name, params, given = PROBLEMS[number]
    inputs, actual = problem(name, params, given, np.float16, {}, change)
    assert agreed(gpu, name, params, inputs, actual, {"hardware": "a100"}).passed


@pytest.mark.parametrize("number", [0, 8, 11, 16])
def test_tiles(gpu, in_tiles, number):  # noqa: F811
    name, params, given = PROBLEMS[number]
    inputs, actual = problem(name, params, given, bfloat16, {})
    assert in_tiles(agreed, gpu, name, params, inputs, actual).passed


def test_a_bias_that_no_element_shows_is_found_and_emulations_excuse_one(gpu, torch):
    a, b = normal(64, 256), normal(256, 64)
    exact = a.astype(np.float64) @ b
    truncated = (exact.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32).astype(bfloat16)
    assert agreed(gpu, "matmul", {}, {"a": a, "b": b}, truncated).failed
    x, weight = torch.randn(2, 4096).bfloat16(), torch.randn(4096).bfloat16()
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6).bfloat16()
    assert agreed(gpu, "rms_norm", {}, {"x": x, "weight": weight}, x * scale * weight).passed


@pytest.mark.parametrize("rule", [x for x in placement._RULES if x != "auto"])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, float8_e4m3fn])
def test_rules_on_several_pieces(gpu, monkeypatch, rule, dtype):
    monkeypatch.setattr(scanner, "BLOCK_ELEMENTS", 2**7)
    check = {"rule": rule} | {"ulp": {"max": 1}, "cosine": {"min": 0.9}, "pcc": {"min": 0.9}}.get(rule, {})
    expected = normal(20, 700, dtype=np.float64) / 64
    actual = round_to(expected, np.dtype(dtype))
    gpu.assert_agrees(ulpwatch.compare, gpu(actual).T, gpu(expected).T, [check])
    actual[3, 5:50], actual[19, -1], expected[0, 0] = -actual[3, 5:50], np.nan, np.inf
    gpu.assert_agrees(ulpwatch.compare, gpu(actual), expected, [check])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "float64"])
def test_other_dtypes(gpu, dtype):
    expected = (np.abs(normal(3000)) * 2 ** (8 * np.dtype(dtype).itemsize - 4)).astype(dtype)
    actual = expected.copy()
    assert gpu.assert_agrees(ulpwatch.compare, gpu(actual), gpu(expected)).passed
    actual[1234] = -actual[1234] if dtype == "float64" else actual[1234] ^ True
    assert gpu.assert_agrees(ulpwatch.compare, gpu(actual), gpu(expected)).failed


@pytest.mark.parametrize(
    "check",
    [
        lambda x: ulpwatch.assert_close(x, x.clone(), check_dtype=True),
        lambda x: ulpwatch.verify("matmul", {"a": x[:, :8], "b": x[:8]}, x[:, :8] @ x[:8]),
        lambda x: ulpwatch.verify_kernel(lambda x: x.tanh(), "tanh", {"x": x}),
    ],
)
def test_what_comes_back_from_a_pass_does_not_grow_with_the_tensors(gpu, simulated, torch, caplog, check):
    downloaded = []
    for rows in (256, 1024):
        simulated.downloaded = 0
        assert check(gpu(torch.randn(rows, 512))).passed
        downloaded.append(simulated.downloaded)
    assert caplog.text.count("was computed on") == 2
    assert downloaded[1] < downloaded[0] + 2**16


def test_a_failure_is_diagnosed_on_the_cpu_and_its_kernel_runs_once(gpu, torch):
    calls = []

    def kernel(a, b):
        calls.append(a.device)
        return a[:, :-1] @ b[:-1]

    inputs = {"a": torch.randn(40, 65), "b": torch.randn(65, 30)}
    report = ulpwatch.verify_kernel(kernel, "matmul", gpu(inputs))
    assert [device.type for device in calls] == [gpu.device.type]
    wanted = ulpwatch.verify_kernel(kernel, "matmul", gpu(inputs), reference_device="cpu")
    assert report.failed
    assert report.findings == wanted.findings


def test_a_changed_input_fails(gpu, torch):
    report = ulpwatch.verify_kernel(lambda x: x.neg_(), "neg", {"x": gpu(torch.randn(9, 9).bfloat16())})
    assert (report.status, report.modified_inputs) == ("failed", ["x"])


def test_a_full_device_costs_no_verdict(gpu, simulated, torch, caplog):
    x = gpu(torch.randn(100, 100))
    actual, simulated.room = x.exp(), x.nbytes
    assert ulpwatch.verify("exp", {"x": x}, actual).passed
    assert "OutOfMemoryError" in caplog.text


def test_a_device_that_the_kernel_fills_costs_no_verdict(gpu, simulated, torch):
    def kernel(x):
        output, simulated.room = -x, 0
        return output

    codes = gpu(torch.randint(256, (8, 8), dtype=torch.uint8)).view(torch.float4_e2m1fn_x2)
    assert ulpwatch.verify_kernel(kernel, "neg", {"x": gpu(torch.randn(9, 9))}).passed
    assert ulpwatch.compare(codes, codes).passed


def test_a_replaced_kernel_of_pytorchs_does_not_compute_its_own_reference(gpu, torch, caplog):
    x = gpu(torch.randn(8, 8))
    actual = x.cosh()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cosh", torch.exp, "CUDA")
        assert ulpwatch.verify(lambda x: x.cosh(), {"x": x}, actual)
    assert "cosh is replaced" in caplog.text
    assert "was computed on" not in caplog.text
    assert ulpwatch.verify(lambda x: x.cosh(), {"x": x}, actual)
    assert "was computed on" in caplog.text


def test_small_members_and_small_heads_stay_on_the_cpu(gpu, torch, monkeypatch, caplog):
    monkeypatch.setattr(placement, "FEWEST_ELEMENTS", 256)
    x = gpu(torch.ones(4, 8, 8))
    assert ulpwatch.compare(list(x), list(x))
    assert ulpwatch.verify("attention", dict.fromkeys("qkv", x), x)
    assert ulpwatch.verify_kernel(lambda q, k, v: v + 0, "attention", dict.fromkeys("qkv", x))
    assert not caplog.text
    assert ulpwatch.compare([x, x[0]], [x, x[0]])
    assert ulpwatch.verify("attention", dict.fromkeys("qkv", x.view(2, 16, 8)), x.view(2, 16, 8))
    assert caplog.text.count("was computed on") == 2


def test_bad_input_gets_its_usual_error(gpu, torch):
    inputs = gpu({"x": torch.randn(4, 5), "indices": torch.tensor([1, 9])})
    with pytest.raises(ulpwatch.InputError, match="the index 9 is out of range"):
        ulpwatch.verify("get_rows", inputs, gpu(torch.zeros(2, 5)))
    with pytest.raises(ulpwatch.InputError, match='reference_device: expected "auto" or "cpu"'):
        ulpwatch.compare([1.0], [1.0], reference_device="cuda:1")


def test_what_stays_on_the_cpu(gpu, torch, monkeypatch, caplog):
    x = gpu(torch.randn(64, 64))
    assert ulpwatch.assert_close(x, x, reference_device="cpu")
    assert ulpwatch.assert_op("cont", {"x": x}, x, reference_device="cpu")
    assert ulpwatch.assert_kernel(lambda x: x + 0, "cont", {"x": x}, reference_device="cpu")
    assert ulpwatch.compare(x, x, elements_to_validate=100)
    assert ulpwatch.compare(x, x, [{"rule": "almost_equal"}])
    for setting in (("FEWEST_ELEMENTS", 2**18), ("has_float64", lambda device: False)):
        with monkeypatch.context() as patch:
            patch.setattr(placement, *setting)
            assert ulpwatch.compare(x, x)
    monkeypatch.setenv("ULPWATCH_REFERENCE_DEVICE", "CPU")
    assert ulpwatch.compare(x, x)
    assert not caplog.text
    assert ulpwatch.compare(x, x, reference_device="auto")
    assert "was computed on" in caplog.text


def test_only_devices_that_are_known_to_have_float64_are_used(torch):
    kinds = ("cuda", "mps", "xla", "cpu", "meta")
    assert [placement.has_float64(torch.device(kind)) for kind in kinds] == [True] + [False] * 4


def test_an_observer_gets_numpy_arrays(gpu, torch, monkeypatch):
    seen, x = [], gpu(torch.randn(8, 8))
    monkeypatch.setattr(api, "OBSERVERS", [seen.append])
    assert ulpwatch.verify("neg", {"x": x}, -x)
    assert {type(x) for x in (*seen[0].outputs[""][1:3], *seen[0].inputs.values())} == {np.ndarray}

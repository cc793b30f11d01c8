"""`auto` and `matrix_unit` on GPUs' matrix units. tests/slow/test_mmasim.py checks the simulation itself."""

from types import SimpleNamespace

import numpy as np
import pytest

import ulpwatch
from ulpwatch.error_model.hardware import hardware_named, hardware_of
from ulpwatch.error_model.precision import Arithmetic, Precision
from ulpwatch.execution.check import without_diagnosis
from ulpwatch.tensors.dtypes import DTYPES, widen
from ulpwatch.tensors.rounding import round_to

BITS = [{"rule": "matrix_unit"}]
E4M3 = "float8_e4m3fn"


def operands(dtype, length, data="uniform", size=8):
    rng = np.random.default_rng(0)
    draw = rng.random if data == "uniform" else rng.standard_normal
    a, b = draw((size, length)), draw((length, size))
    if data == "gram":
        b = a.T
    elif data == "constant":
        a, b = (1 + np.arange(size)[:, None] / 9) * np.full_like(a, 0.9), np.full_like(b, 0.7)
    elif data == "small values negative":
        a, b = a / (1 + np.exp(-1.7 * a)), np.abs(b)
    return {"a": round_to(a, DTYPES[dtype]), "b": round_to(b, DTYPES[dtype])}


def on_unit(x, hardware, promote_every=None, order=slice(None)):
    a, b = widen(x["a"])[:, order], widen(x["b"])[order]
    arithmetic = Arithmetic.derive(Precision(hardware=hardware), [x["a"].dtype] * 2, DTYPES["float32"])
    rows, columns = np.repeat(a, b.shape[1], 0), np.tile(b.T, (len(a), 1))
    total, span = np.zeros(len(rows), np.float32), promote_every or len(b)
    for run in (np.s_[:, k : k + span] for k in range(0, len(b), span)):
        total += arithmetic.unit.dot(rows[run], columns[run], arithmetic.operands, np.zeros(len(rows)))
    return total.reshape(len(a), -1)


def message(report):
    return report.to_dict()["findings"][0]["message"]


class OnGpu:
    """What CuPy shows of an array."""

    def __init__(self, values, capability):
        self.values, self.device = values, SimpleNamespace(compute_capability=capability)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


@pytest.mark.parametrize("data", ["uniform", "normal", "gram", "constant", "small values negative"])
@pytest.mark.parametrize(("hardware", "dtype"), [("v100", "float16"), ("a100", "bfloat16"), ("ada", E4M3)])
def test_a_unit_passes_in_any_order_and_a_dropped_tile_fails(hardware, dtype, data):
    length = 256 if dtype == E4M3 else 1024
    x, declared = operands(dtype, length, data), {"hardware": hardware}
    for order in (slice(None), np.random.default_rng(1).permutation(length)):
        assert ulpwatch.verify("matmul", x, on_unit(x, hardware, order=order), precision=declared)
    with without_diagnosis():
        assert not ulpwatch.verify(
            "matmul", x, on_unit(x, hardware, order=slice(32, None)), precision=declared
        )


@pytest.mark.parametrize("data", ["uniform", "normal"])
def test_a_float8_kernel_must_promote_if_it_says_so(data):
    x, declared = operands(E4M3, 1024, data), {"hardware": "h100", "promote_every": 128}
    assert ulpwatch.verify("matmul", x, on_unit(x, "h100", 128), precision=declared)
    report = ulpwatch.verify("matmul", x, on_unit(x, "h100"), precision=declared)
    assert report.status == "failed"
    assert "with no promotion to float32" in message(report)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("sampled", [-1, 500])
def test_a_short_sum_shows_its_missing_promotion_by_its_bits(dtype, sampled):
    x, scale = operands(E4M3, 256, "normal", 32), np.float32(0.3)
    given = {"precision": {"hardware": "h100", "promote_every": 128}, "elements_to_validate": sampled}

    def judged(out):
        return ulpwatch.verify("scaled_matmul", {**x, "a_scale": scale}, (out * scale).astype(dtype), **given)

    for span, order in ((128, np.s_[:]), (64, np.s_[:]), (128, np.s_[::-1])):
        assert judged(on_unit(x, "h100", span, order))
    assert "no promotion to float32" in message(judged(on_unit(x, "h100")))


def test_scales_for_each_block_imply_promotion():
    x, scale = operands(E4M3, 1024), np.full((8, 8), 0.3, np.float32)
    given = {
        "inputs": {**x, "a_scale": scale},
        "params": {"a_block": [1, 128]},
        "precision": {"hardware": "h100"},
    }
    assert ulpwatch.verify("scaled_matmul", actual=on_unit(x, "h100", 128) * scale[0, 0], **given)
    assert not ulpwatch.verify("scaled_matmul", actual=on_unit(x, "h100") * scale[0, 0], **given)


@pytest.mark.parametrize(
    ("hardware", "dtype", "promote_every", "offer"),
    [
        ("v100", "float16", None, '(hardware = "v100")'),
        ("h100", E4M3, None, '(hardware = "h100")'),
        ("h100", E4M3, 128, '(hardware = "h100", promote_every = 128)'),
    ],
)
def test_an_output_in_host_memory_is_offered_its_hardware(hardware, dtype, promote_every, offer):
    x = operands(dtype, 1024)
    said = message(ulpwatch.verify("matmul", x, on_unit(x, hardware, promote_every)))
    assert offer in said
    assert "sensitivity" in said


def test_a_split_sum_is_offered_its_hardware_and_a_wrong_factor_is_not():
    x = operands(E4M3, 2048)
    assert '(hardware = "h100")' in message(ulpwatch.verify("matmul", x, on_unit(x, "h100", 1024)))
    exact = (widen(x["a"]) @ widen(x["b"])).astype(np.float32)
    assert "declared" not in ulpwatch.verify("matmul", x, exact * np.float32(0.98)).summary()


@pytest.mark.parametrize("run", [16, 32, 64])
@pytest.mark.parametrize("promote_every", [None, 128])
def test_signs_may_alternate_in_runs(run, promote_every):
    x = operands(E4M3, 1024)
    x["a"] = round_to(widen(x["a"]) * (-1) ** (np.arange(1024) // run), DTYPES[E4M3])
    declared = {"hardware": "h100", "promote_every": promote_every}
    assert ulpwatch.verify("matmul", x, on_unit(x, "h100", promote_every), precision=declared)


def test_a_function_with_one_float8_operand_gets_no_coarse_unit():
    def reference(x, first, second):
        return x.astype(np.float32) @ first.astype(np.float32) + x.astype(np.float32) @ second.astype(
            np.float32
        )

    weights, x = operands(E4M3, 2048)["b"], operands("bfloat16", 2048)["a"]
    inputs = {"x": x, "first": weights, "second": weights}
    with without_diagnosis():
        assert not ulpwatch.verify(
            reference, inputs, reference(**inputs) * 0.995, precision={"hardware": "h100"}
        )


def test_the_hardware_comes_from_the_device_of_the_output_or_of_an_input():
    x = operands("float16", 2048)
    out = on_unit(x, "v100")
    report = ulpwatch.verify("matmul", x, OnGpu(out, "70"))
    assert report
    assert report.to_dict()["checks"][0]["details"]["hardware"] == "v100"
    assert ulpwatch.verify("matmul", {**x, "a": OnGpu(x["a"], "70")}, out, checks=BITS)
    assert not ulpwatch.verify("matmul", x, OnGpu(out, "70"), precision={"hardware": "cpu"})

    def reference(a, b):
        return a.astype(np.float32) @ b.astype(np.float32)

    for trusted in ("matmul", reference):
        assert ulpwatch.verify_kernel(lambda a, b: OnGpu(out, "70"), trusted, x)
    assert hardware_of([[1.0, 2.0]], {"x": out}) is None


def test_a_function_of_float8_inputs_gets_the_coarse_unit():
    def reference(a, b):
        return np.tanh((a.astype(np.float32) @ b.astype(np.float32)) / 32)

    x = operands(E4M3, 512, "normal", 16)
    out = np.tanh(on_unit(x, "h100") / 32)
    assert ulpwatch.verify(reference, x, out, precision={"hardware": "h100"})
    assert '"h100"' in message(ulpwatch.verify(reference, x, out))


@pytest.mark.parametrize(
    ("description", "hardware"),
    [
        ("Tesla V100-SXM2-16GB", "v100"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA GeForce RTX 3090", "a100"),
        ("NVIDIA RTX 6000 Ada Generation", "ada"),
        ("NVIDIA L40S", "ada"),
        ("NVIDIA H200", "h100"),
        ("NVIDIA GH200 480GB (sm_90)", "h100"),
        ("NVIDIA Graphics Device (sm_100)", "b200"),
        ("AMD Instinct MI250X/MI250", "mi200"),
        ("gfx942:sramecc+:xnack-", "mi300"),
        ("NVIDIA GeForce GTX 1080 (sm_61)", "other"),
        ("Apple A16 GPU", "other"),
        ("", "other"),
    ],
)
def test_a_device_is_known_by_its_description(description, hardware):
    assert hardware_named(description) == hardware


def test_matrix_unit_demands_the_very_bits():
    x, declared = operands("float16", 200), {"hardware": "a100"}
    out = on_unit(x, "a100")
    assert ulpwatch.verify("matmul", x, out, precision=declared, checks=BITS)
    assert ulpwatch.verify("matmul", x, out.astype(np.float16), precision=declared, checks=BITS)
    assert ulpwatch.verify("matmul", x, out, precision=declared, checks=BITS, elements_to_validate=9)
    assert ulpwatch.verify("matmul", {"a": x["a"][0], "b": x["b"]}, out[0], precision=declared, checks=BITS)
    assert ulpwatch.verify("mul_mat", {"a": x["b"].T, "b": x["a"]}, out, precision=declared, checks=BITS)
    right, out[2, 3] = out[2, 3], np.nextafter(out[2, 3], 0)
    report = ulpwatch.verify("matmul", x, out, precision=declared, checks=BITS).to_dict()
    assert report["mismatches"][0]["expected"] == right
    [check] = report["checks"]
    assert (check["failures"], check["value"]) == (1, 1)
    assert (check["details"]["worst_index"], check["details"]["hardware_value"]) == ([2, 3], right)


def test_matrix_unit_names_the_gpu_whose_bits_an_output_has():
    x = operands("float16", 200)
    report = ulpwatch.verify("matmul", x, on_unit(x, "v100"), precision={"hardware": "h100"}, checks=BITS)
    assert '(hardware = "v100")' in message(report)
    report = ulpwatch.verify(
        "matmul", x, on_unit(x, "h100", order=np.s_[::-1]), precision={"hardware": "h100"}, checks=BITS
    )
    assert "another order" in message(report)


def test_matrix_unit_wants_one_way_for_the_whole_output():
    x, declared = operands("float16", 64), {"precision": {"hardware": "h100"}, "checks": BITS}
    c = np.random.default_rng(2).random((8, 8), np.float32) * 100
    last = on_unit(x, "h100") + c
    arithmetic = Arithmetic.derive(Precision(hardware="h100"), [x["a"].dtype] * 2, c.dtype)
    rows, columns = np.repeat(widen(x["a"]), 8, 0), np.tile(widen(x["b"]).T, (8, 1))
    first = (
        arithmetic.unit.dot(rows, columns, arithmetic.operands, widen(c).ravel()).reshape(8, 8).astype("f4")
    )
    assert ulpwatch.verify("gemm", {**x, "c": c}, first, **declared)
    assert ulpwatch.verify("gemm", {**x, "c": c}, last, **declared)
    assert not ulpwatch.verify("gemm", {**x, "c": c}, np.vstack([first[:4], last[4:]]), **declared)


@pytest.mark.parametrize(
    ("op", "dtype", "precision", "words"),
    [
        ("matmul", "float16", {}, "precision.hardware"),
        ("matmul", "float16", {"hardware": "cpu"}, "precision.hardware"),
        ("matmul", "float32", {"hardware": "h100"}, "declare `inputs`"),
        ("matmul", "bfloat16", {"hardware": "v100"}, "no modelled unit"),
        ("matmul", "float16", {"hardware": "h100", "partials": "float16"}, "no one order"),
        ("add", "float16", {"hardware": "h100"}, "needs the op"),
    ],
)
def test_matrix_unit_refuses_what_has_no_one_answer(op, dtype, precision, words):
    with pytest.raises(ulpwatch.InputError, match=words):
        ulpwatch.verify(
            op, operands(dtype, 8), np.zeros((8, 8), np.float32), precision=precision, checks=BITS
        )

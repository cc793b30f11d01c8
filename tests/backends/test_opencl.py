import importlib.util

import pytest

from tests.backends.examples import check_examples
from tests.conftest import need
from tests.kernels import add_case, run_all, run_one
from ulpwatch.execution.kernels.devices import probe_devices

ADD = "int i = get_global_id(0); out[i] = a[i] + b[i];"


@pytest.fixture(scope="module", autouse=True)
def opencl():
    need(importlib.util.find_spec("pyopencl"), "these tests need pyopencl: pip install '.[opencl]'")
    default = probe_devices(["opencl"])[0]
    need(default.works, default.detail)


def case(body=ADD, element="float", keys=(), **changes):
    tensors = ", ".join(f"global {element} *{name}" for name in ("a", "b", "out"))
    source = f"kernel void add({tensors}, int n) {{ {body} }}"
    kernel = {"backend": "opencl", "source": source, "entry": "add", "args": ["a", "b", "out", "M * N"]}
    return add_case(kernel={**kernel, "global": "M * N", **dict(keys)}, **changes)


def test_the_examples_are_told_apart():
    faulty = check_examples("opencl")["bug-gemm-no-row-check"]
    assert faulty["report"]["checks"][0]["passed"]
    assert faulty["report"]["guards"]["after"]["errors"] == 7 * 47
    assert all(faulty["environment"][key] for key in ("device", "driver", "compiler"))
    assert "-DBUG_NO_ROW_CHECK" in faulty["environment"]["flags"]


def test_a_write_before_the_output_and_a_changed_input_are_seen():
    report = run_one(case(ADD + "if (i == 0) { out[-2] = 1; b[0] = 9; }"))["report"]
    assert (report["guards"]["before"]["errors"], report["modified_inputs"]) == (1, ["b"])


def test_a_read_past_an_input_finds_poison():
    report = run_one(case(ADD + "out[i] += 0 * a[i + 1];"))["report"]
    assert report["stats"]["nonfinite_mismatches"] == 1


def test_an_aliased_output_is_its_inputs_memory_and_an_empty_range_is_no_error():
    in_place = case(
        "int i = get_global_id(0); a[i] += b[i];", output={"alias": "a"}, dims={"M": [5, 0], "N": 7}
    )
    full, empty = run_all(in_place)
    assert (full["status"], empty["error"]) == ("passed", None)


def test_half_is_loaded_and_stored():
    body = "int i = get_global_id(0); vstore_half_rte(vload_half(i, a) + vload_half(i, b), i, out);"
    assert run_one(case(body, "half", dtype="float16"))["status"] == "passed"


@pytest.mark.parametrize(
    ("keys", "kind", "message"),
    [
        ({"source": "kernel void add() { oops; }"}, "compile", "undeclared identifier 'oops'"),
        ({"entry": "other"}, "compile", "no kernel 'other'"),
        ({"args": ["a", "b", "out"]}, "input", "takes 4 arguments, but `args` has 3"),
        ({"args": ["a", "b", "out", 35.0]}, "input", "args[3] is float32, but the kernel declares int"),
        ({"args": ["a", "b", "N:int64", "N"]}, "input", "args[2] is int64"),
        ({"local": 2**20}, "input", "INVALID_WORK"),
        ({"device": "no such thing"}, "infrastructure", "no OpenCL device matches"),
    ],
)
def test_a_broken_kernel_gets_no_verdict(keys, kind, message):
    error = run_one(case(keys=keys))["error"]
    assert error["kind"] == kind
    assert message in error["message"]


def test_array_arguments_are_refused():
    error = run_one(case(keys={"args": ["a[]", "b_0", "out_0", "N"]}, group=[{}, {}]))["error"]
    assert error["kind"] == "input"
    assert "args[0] is an array" in error["message"]

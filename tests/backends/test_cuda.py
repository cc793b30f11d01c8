import importlib.util

import pytest

from tests.backends.examples import check_examples, example_cases
from tests.conftest import need
from tests.kernels import add_case, run_one
from ulpwatch.errors import NoVerdictError
from ulpwatch.execution.kernels.devices import probe_devices

ADD = "int i = blockIdx.x * blockDim.x + threadIdx.x; out[i] = a[i] + b[i];"


@pytest.fixture(scope="module")
def compile_kernel():
    present = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    need(present, "these tests need NVRTC: pip install '.[cuda]'")
    return importlib.import_module("ulpwatch.backends.cuda_launch").compile_kernel


@pytest.fixture(scope="module")
def probed():
    return probe_devices(["cuda"])[0]


@pytest.fixture
def gpu(probed):
    if not probed.works:
        pytest.skip(f"launching needs an NVIDIA GPU: {probed.detail}")


def case(body=ADD, args=("a", "b", "out"), **changes):
    source = f'extern "C" __global__ void add(float *a, float *b, float *out) {{ {body} }}'
    kernel = {
        "backend": "cuda",
        "source": source,
        "entry": "add",
        "args": list(args),
        "grid": "M",
        "block": "N",
    }
    return add_case(kernel=kernel, **changes)


def test_the_examples_compile_to_different_machine_code(compile_kernel):
    kernels = [example["kernel"] for example in example_cases("cuda")]
    images = {
        compile_kernel(kernel, dtype, 90).image for kernel in kernels for dtype in ("float32", "float16")
    }
    assert [image[:4] for image in images] == [b"\x7fELF"] * 4


@pytest.mark.parametrize(
    ("source", "entry", "symbol"),
    [
        ('extern "C" __global__ void f(float *x) {}', "f", b"f"),
        ("__global__ void f(float *x) {}", "f", b"_Z1fPf"),
        ("namespace n { template <int W> __global__ void f() {} }", "n::f<4>", b"_ZN1n1fILi4EEEvv"),
    ],
)
def test_an_entry_is_found_however_it_is_mangled(compile_kernel, source, entry, symbol):
    built = compile_kernel({"source": source, "entry": entry}, "float32", 80)
    assert built.symbol == symbol
    assert symbol in built.image


def test_a_gpu_newer_than_the_compiler_gets_ptx(compile_kernel):
    image = compile_kernel(case()["kernel"], "float32", 990).image
    assert b".entry add" in image
    assert image.endswith(b"\0")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": "__global__ void add() { oops; }"}, 'kernel.cu(1): error: identifier "oops"'),
        ({"entry": "other"}, '"other" is undefined'),
        ({"flags": ["--no-such-flag"]}, "--no-such-flag"),
    ],
)
def test_a_compile_error_has_the_log(compile_kernel, changes, message):
    with pytest.raises(NoVerdictError) as raised:
        compile_kernel({**case()["kernel"], **changes}, "float32", 90)
    assert raised.value.kind == "compile"
    assert message in raised.value.message


def test_a_case_runs_only_where_the_probe_found_a_gpu(probed):
    result = run_one(case())
    found = result["error"]["kind"] if result["error"] else result["status"]
    assert found == ("passed" if probed.works else "infrastructure")


def test_the_examples_are_told_apart(gpu):
    environment = next(iter(check_examples("cuda").values()))["environment"]
    assert all(environment[key] for key in ("device", "driver", "compiler", "flags"))


def test_stray_writes_and_changed_inputs_are_seen_in_device_memory(gpu):
    report = run_one(case(ADD + "if (i == 0) { out[-1] = out[35] = 1; b[0] = 9; }"))["report"]
    assert [report["guards"][zone]["errors"] for zone in ("before", "after")] == [1, 1]
    assert report["modified_inputs"] == ["b"]


def test_an_aliased_output_is_its_inputs_memory(gpu):
    assert run_one(case(ADD.replace("out[i]", "a[i]"), output={"alias": "a"}))["status"] == "passed"


def test_wrong_arguments_and_a_trap_get_no_verdict(gpu):
    assert run_one(case(args=["a", "b"]))["error"]["kind"] == "input"
    assert run_one(case("__trap();"))["error"]["kind"] == "crash"

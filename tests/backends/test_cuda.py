import importlib

import pytest

from tests.backends.examples import check_examples, example_cases
from tests.kernels import add_case, run_all, run_one
from ulpwatch.backends.base import as_list
from ulpwatch.errors import NoVerdictError
from ulpwatch.execution.kernels.devices import probe_devices

ADD = "int i = blockIdx.x * blockDim.x + threadIdx.x; out[i] = a[i] + b[i];"


@pytest.fixture(scope="module")
def compile_kernel(cuda_packages):
    return importlib.import_module("ulpwatch.backends.cuda_launch").compile_kernel


@pytest.fixture(scope="module")
def probed():
    return probe_devices(["cuda"])[0]


@pytest.fixture
def gpu(probed):
    if not probed.works:
        pytest.skip(f"launching needs an NVIDIA GPU: {probed.detail}")


def case(body=ADD, args=("a", "b", "out"), launch=(), **changes):
    source = f'extern "C" __global__ void add(float *a, float *b, float *out) {{ {body} }}'
    kernel = {
        "backend": "cuda",
        "source": source,
        "entry": "add",
        "args": list(args),
        "grid": "M",
        "block": "N",
        **dict(launch),
    }
    return add_case(kernel=kernel, **changes)


def test_the_examples_compile_to_different_machine_code(compile_kernel):
    builds = [(each["kernel"], dtype) for each in example_cases("cuda") for dtype in as_list(each["dtype"])]
    images = {compile_kernel(kernel, dtype, 90).image for kernel, dtype in builds}
    assert [image[:4] for image in images] == [b"\x7fELF"] * len(builds)


WGMMA = """float d[4] = {};
asm volatile("wgmma.fence.sync.aligned;");
asm volatile("wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0, %1, %2, %3}, %4, %4, 1, 1, 1;"
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(x));
asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
*x = d[0];"""
TCGEN05 = (
    """asm volatile("tcgen05.mma.cta_group::1.kind::f16 [%0], %1, %1, %0, 1;" :: "r"(int(*x)), "l"(x));"""
)
BLOCK_SCALED_MMA = """int r = *x;
asm volatile("mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0 "
    "{%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3}, %4, {0, 0}, %4, {0, 0};"
    : "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]) : "r"(r));"""


@pytest.mark.parametrize(("architecture", "body"), [(90, WGMMA), (100, TCGEN05), (120, BLOCK_SCALED_MMA)])
def test_a_gpus_own_instructions_compile(compile_kernel, architecture, body):
    kernel = {"source": f"__global__ void f(float *x) {{ {body} }}", "entry": "f"}
    assert compile_kernel(kernel, "float32", architecture).image.startswith(b"\x7fELF")
    with pytest.raises(NoVerdictError, match=f"not supported on .target 'sm_{architecture}'"):
        compile_kernel({**kernel, "flags": [f"-arch=sm_{architecture}"]}, "float32", architecture)


def test_every_architecture_that_nvrtc_lists_gets_machine_code(compile_kernel):
    _, architectures = importlib.import_module("cuda.bindings.nvrtc").nvrtcGetSupportedArchs()
    assert {compile_kernel(case()["kernel"], "float32", each).image[:4] for each in architectures} == {
        b"\x7fELF"
    }


def test_the_narrow_floats_and_cccl_have_their_headers(compile_kernel):
    headers = ["cuda_fp8.h", "cuda_fp6.h", "cuda_fp4.h", "cuda/std/cstdint", "cub/version.cuh"]
    body = "*x = float(__nv_fp8_e4m3(*x)) + float(__nv_fp4_e2m1(*x)) + cuda::std::uint8_t(CUB_VERSION);"
    source = "".join(f"#include <{name}>\n" for name in headers) + f"__global__ void f(float *x) {{ {body} }}"
    assert compile_kernel({"source": source, "entry": "f"}, "float32", 100).image.startswith(b"\x7fELF")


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


def test_a_launch_goes_through_the_drivers_interface(fake_driver):
    assert probe_devices(["cuda"])[0].works
    right, overrun, short, wide = run_all(
        case(),
        # The fake driver runs a thread for each element, whatever the source says.
        case(name="overrun", launch={"block": "N + 1"}),
        case(name="short", args=["a", "b"]),
        case(name="wide", launch={"block": [64, 32]}),
    )
    assert right["status"] == "passed"
    assert right["environment"]["device"] == "Fake H100 (sm_90)"
    assert right["report"]["checks"][0]["details"]["hardware"] == "h100"
    assert "--gpu-architecture=sm_90a" in right["environment"]["flags"]
    assert overrun["report"]["guards"]["after"]["errors"] == 5
    assert [result["error"]["kind"] for result in (short, wide)] == ["input", "input"]
    assert "block [64, 32, 1]" in wide["error"]["message"]


@pytest.mark.parametrize(
    ("variable", "value", "kind", "words"),
    [
        ("FAKE_CUDA_VERSION", "12020", "infrastructure", "580 or later, but this one is for CUDA 12.2"),
        ("FAKE_CUDA_FAIL", "cuInit:100", "infrastructure", "CUDA_ERROR_NO_DEVICE (the driver's words)"),
        ("FAKE_CUDA_FAIL", "cuModuleLoadData:209", "compile", "CUDA_ERROR_NO_BINARY_FOR_GPU"),
        ("FAKE_CUDA_FAIL", "cuCtxSynchronize:700", "crash", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    ],
)
def test_a_drivers_failure_is_a_message(fake_driver, monkeypatch, variable, value, kind, words):
    monkeypatch.setenv(variable, value)
    result = run_one(case())
    assert (result["error"]["kind"], result["log"]) == (kind, "")
    assert words in result["error"]["message"]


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

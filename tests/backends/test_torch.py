import pytest

from tests.backends.examples import check_examples
from tests.kernels import add_case, run_all, run_one

pytestmark = pytest.mark.usefixtures("torch")


def case(source, device="cpu", **changes):
    kernel = {
        "backend": "python",
        "framework": "torch",
        "device": device,
        "source": f"import torch\n{source}",
    }
    return add_case(kernel=kernel, **changes)


def test_the_examples_are_told_apart():
    faulty = check_examples("python")["bug-rms-norm-overwrites-input"]
    assert faulty["report"]["modified_inputs"] == ["x"]
    assert faulty["environment"]["torch"]


def test_narrow_strided_tensors_arrive_as_they_are():
    source = """def kernel(a, b):
    assert a.stride() == (1, 6) and a.dtype.itemsize < 4
    return (a.float() + b.float()).to(a.dtype)"""
    inputs = {"a": {"shape": ["M", "N"], "strides": [1, 6]}, "b": {"shape": ["M", "N"]}}
    results = run_all(case(source, dtype=["bfloat16", "float8_e4m3fn"], inputs=inputs))
    assert [result["error"] or result["status"] for result in results] == ["passed"] * 2


def test_stray_writes_and_changed_inputs_come_back_from_a_device(torch):
    # PyTorch copies to `cpu:0` as it does to a GPU.
    host = torch.zeros(1)
    assert host.to("cpu:0").data_ptr() != host.data_ptr()
    source = """def kernel(a, b, out):
    torch.add(a, b, out=out)
    out.as_strided([37], [1], out.storage_offset() - 1)[::36] = 0
    b[0, 0] += 1"""
    report = run_one(case(source, "cpu:0"))["report"]
    assert report["checks"][0]["passed"]
    assert [report["guards"][zone]["errors"] for zone in ("before", "after")] == [1, 1]
    assert report["modified_inputs"] == ["b"]


def test_guard_pages_are_refused_where_the_kernel_works_on_a_copy():
    sides = ("guard_page_front", "guard_page_back")
    cases = [case("def kernel(a, b): return a + b", "cpu:0", name=side, bounds_check=side) for side in sides]
    assert [result["error"]["kind"] for result in run_all(*cases)] == ["input"] * 2


def test_a_missing_device_is_not_replaced_by_the_cpu():
    assert run_one(case("def kernel(a, b): return a + b", "cuda:99"))["error"]["kind"] == "infrastructure"

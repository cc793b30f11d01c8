"""Kernels of several files, built libraries, packages, and `env`."""

import ctypes.util
import importlib.util
import platform
import shutil
import subprocess
import sys

import pytest

from tests.conftest import need, oracle
from tests.kernels import add_case, python_case, run_all
from tests.projects import DECLARED, LOOP, PLUS, SIGNATURE, cc, outcome, run_suite, write_project
from tests.server import ROOT

ASSEMBLY = {
    "x86_64": ".globl plus\nplus: addss %xmm1, %xmm0\nret\n",
    "aarch64": ".globl plus\nplus: fadd s0, s0, s1\nret\n",
}
CUDA = {"backend": "cuda", "entry": "add", "args": ["a", "b", "out"], "grid": "M", "block": "N"}


def verdicts(results):
    assert len(results) > 1
    return {name: result["error"] or result["status"] for name, result in results.items()}


def as_named(results):
    return {name: "failed" if name.startswith("bug-") else "passed" for name in results}


def test_the_cmake_example(tmp_path):
    need(shutil.which("cmake"), "this example needs CMake: install the package cmake")
    folder = shutil.copytree(
        ROOT / "examples/cmake", tmp_path / "rows", ignore=shutil.ignore_patterns("build")
    )
    subprocess.run("cmake -B build && cmake --build build", shell=True, cwd=folder, check=True)
    results = run_suite(folder / "suite.toml")
    assert verdicts(results) == as_named(results)


def test_the_openblas_example():
    need(ctypes.util.find_library("openblas"), "this example needs the package libopenblas-serial-dev")
    results = run_suite(ROOT / "examples/openblas.toml")
    assert verdicts(results) == as_named(results)
    assert "libopenblas" in results["sgemm[K=5,M=1]"]["environment"]["library"]


def test_the_triton_example(monkeypatch):
    oracle("triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    results = run_suite(ROOT / "examples/triton.toml")
    assert verdicts(results) == as_named(results)


@pytest.mark.skipif(sys.platform != "linux", reason="the assembly is for ELF")
def test_c_cpp_and_assembly_link_and_each_gets_its_own_standard(tmp_path):
    files = {
        "my src/loop.cpp": '#include <cstddef>\n#include "plus.h"\nstatic_assert(__cplusplus > 202000L);\n'
        + f'extern "C" {SIGNATURE} {{ for (int i = 0; i < n; i++) out[i] = via(a[i], b[i]); }}',
        "my src/via.c": DECLARED + "float via(float new, float class) { return plus(new, class); }",
        "my src/plus.s": ASSEMBLY[platform.machine()],
        "my inc/plus.h": 'extern "C" float via(float, float);',
    }
    flags = ["-std=c++20", "-std=c99", "-Werror"]
    assert (
        outcome(write_project(tmp_path, files, sources=["my src/*"], include=["my inc"], flags=flags))
        == "passed"
    )


@pytest.mark.parametrize("file", ["k/add.c", "k/add.cpp", "k/add.txt"])
def test_a_file_finds_the_header_beside_it_first(tmp_path, file):
    source = '#include "plus.h"\n' + 'extern "C" ' * file.endswith("pp") + LOOP
    files = {file: source, "k/plus.h": PLUS, "inc/plus.h": PLUS.replace("+", "-")}
    assert outcome(write_project(tmp_path, files, file=file, include=["inc"])) == "passed"


@pytest.mark.parametrize("kernel", [{"sources": ["*.c"]}, {"library": "libk.so"}])
def test_the_projects_own_function_is_called_and_not_the_c_librarys(tmp_path, kernel):
    files = {"loop.c": (DECLARED + LOOP).replace("plus", "fmaxf"), "own.c": PLUS.replace("plus", "fmaxf")}
    suite = write_project(
        tmp_path, files, **kernel, **{"flags": ["-fno-builtin"]} if "sources" in kernel else {}
    )
    cc(tmp_path, "-shared -fno-builtin loop.c own.c -o libk.so")
    assert outcome(suite) == "passed"


def test_an_entry_that_only_the_hosts_library_has_is_not_taken_for_the_kernel(tmp_path):
    suite = write_project(
        tmp_path, {"k.c": "static void cbrt(void) {}"}, sources=["k.c"], libraries=["m"], entry="cbrt"
    )
    assert "no function 'cbrt'" in outcome(suite)


@pytest.mark.parametrize("soname", ["", "-Wl,-soname,libplus.so.1"])
def test_built_libraries_find_each_other(tmp_path, soname):
    files = {"lib/plus.c": PLUS, "loop.c": DECLARED + LOOP}
    suite = write_project(tmp_path, files, library="libk.so")
    cc(tmp_path, f"-shared lib/plus.c {soname} -o lib/libplus.so")
    cc(tmp_path, "-shared loop.c -Llib -lplus -o libk.so")
    assert "list it in `libraries`" in outcome(suite)
    for kernel in ({"library": "libk.so"}, {"sources": ["loop.c"]}):
        assert outcome(write_project(tmp_path, files, libraries=["lib/libplus.so"], **kernel)) == "passed"


def test_an_archive_may_hold_the_entry(tmp_path):
    suite = write_project(
        tmp_path, {"plus.c": PLUS, "loop.c": DECLARED + LOOP}, libraries=["plus.a", "loop.a"]
    )
    cc(tmp_path, "-c plus.c loop.c")
    subprocess.run("ar rc plus.a plus.o && ar rc loop.a loop.o", shell=True, cwd=tmp_path, check=True)
    assert outcome(suite) == "passed"


@pytest.mark.parametrize("keys", [{"include": ["src"]}, {"env": {"PYTHONPATH": "src"}}])
def test_the_projects_package_comes_before_an_installed_copy(tmp_path, monkeypatch, keys):
    files = {
        "src/team/__init__.py": "from .ops import kernel",
        "src/team/ops.py": "def kernel(a, b): return a - b",
        "installed/team.py": "def kernel(a, b): return a + b",
    }
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=":")
    suite = write_project(tmp_path, files, backend="python", source="from team import kernel", **keys)
    assert outcome(suite) == "failed"


def test_a_module_that_cannot_come_first_is_an_error(tmp_path):
    suite = write_project(
        tmp_path, {"src/numpy.py": ""}, backend="python", source="import numpy", include=["src"]
    )
    assert "not the project's own module" in outcome(suite)


def test_a_python_file_may_share_its_name_with_a_package(tmp_path):
    files = {
        "tomli_w.py": "from tomli_w import dumps\nfrom kernel import kernel",
        "kernel.py": "kernel = lambda a, b: a + b",
    }
    assert outcome(write_project(tmp_path, files, backend="python", file="tomli_w.py")) == "passed"


def test_opencl_takes_headers(tmp_path):
    need(importlib.util.find_spec("pyopencl"), "this test needs pyopencl: pip install '.[opencl]'")
    source = """#include "near.h"
    kernel void add(global float *a, global float *b, global float *out) { out[I] = plus(a[I], b[I]); }"""
    files = {
        "k/add.cl": source,
        "k/near.h": "#include <plus.h>\n#define I get_global_id(0)",
        "my inc/plus.h": PLUS,
    }
    kernel = {"backend": "opencl", "entry": "add", "args": ["a", "b", "out"], "global": "M * N"}
    assert outcome(write_project(tmp_path, files, file="k/add.cl", include=["my inc"], **kernel)) == "passed"


def test_cuda_takes_headers_cubins_and_ptx(tmp_path, fake_driver):
    from ulpwatch.backends.cuda_launch import compile_kernel

    source = 'extern "C" __global__ void add(float *a, float *b, float *out) { *out = *a + *b; }'
    files = {"k/add.cu": '#include "near.cuh"', "k/near.cuh": "#include <far.cuh>", "my inc/far.cuh": source}
    for name, target in {"add.cubin": "sm_90", "add.ptx": "compute_90"}.items():
        kernel = {"source": source, "entry": "add", "flags": [f"-arch={target}"]}
        files[name] = compile_kernel(kernel, "float32", 90).image.removesuffix(b"\0" * name.endswith("ptx"))
    for keys in ({"file": "k/add.cu", "include": ["my inc"]}, {"library": "add.cubin"}, {"file": "add.ptx"}):
        assert outcome(write_project(tmp_path, files, **CUDA, **keys)) == "passed"
    assert "INVALID_IMAGE" in outcome(write_project(tmp_path, files, **CUDA, library="k/add.cu"))


def test_env_is_there_from_the_start_of_a_kernels_process_and_of_no_other():
    in_c = add_case("c", after='puts(getenv("TILE"));')
    in_python = python_case("def kernel(a, b):\n  print(hash('x'))\n  return a + b")
    command = add_case(
        "command", kernel={"backend": "command", "command": ["sh", "-c", "echo $TILE; exit 1"]}
    )
    cases = in_c, in_python, command
    for case in cases:
        case["kernel"]["env"] = {"TILE": "a=b $c", "PYTHONHASHSEED": 7}
    *results, other = run_all(*cases, add_case(after='if (getenv("TILE")) out[0] = 9;'))
    seeded = subprocess.check_output(
        [sys.executable, "-c", "print(hash('x'))"], env={"PYTHONHASHSEED": "7"}, text=True
    )
    assert [result["log"] for result in results] == ["a=b $c\n", seeded, "a=b $c\n"]
    assert results[0]["environment"]["env"] == "'TILE=a=b $c' PYTHONHASHSEED=7"
    assert other["status"] == "passed"

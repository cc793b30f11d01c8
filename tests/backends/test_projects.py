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
from tests.projects import DECLARED, LOOP, MINUS, PLUS, SIGNATURE, cc, outcome, run_suite, sent, write_project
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


@pytest.mark.parametrize("file", ["k/add.c", "k/add.cpp", "k/add.hpp", "k/add.txt"])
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


@pytest.mark.parametrize(
    ("link", "keys"),
    [
        ("-Llib -lplus -Wl,--disable-new-dtags,-rpath,{}/host", {"libraries": ["lib/libplus.so"]}),
        ("{}/host/libplus.so", {"libraries": ["lib/libplus.so"]}),
        ("lib/libplus.so", {}),
    ],
)
def test_the_projects_library_is_loaded_whatever_path_its_build_recorded(tmp_path, link, keys):
    files = {"lib/plus.c": MINUS, "host/plus.c": PLUS, "loop.c": DECLARED + LOOP}
    suite = write_project(tmp_path, files, library="libk.so", **keys)
    for folder in ("lib", "host"):
        cc(tmp_path, f"-shared {folder}/plus.c -o {folder}/libplus.so")
    cc(tmp_path, f"-shared loop.c {link.format(tmp_path)} -o libk.so")
    assert outcome(suite) == "failed"


@pytest.mark.parametrize("backend", ["c", "python"])
def test_the_libraries_that_a_library_needs_are_sent_with_it(tmp_path, monkeypatch, backend):
    call = """import ctypes, pathlib
def kernel(a, b, out):
    pointers = (ctypes.c_void_p(x.ctypes.data) for x in (a, b, out))
    ctypes.CDLL(str(pathlib.Path(__file__).with_name("libk.so"))).add(*pointers, a.size)"""
    files = {
        "team/__init__.py": call,
        "loop.c": DECLARED + LOOP,
        "build/plus.c": "float base(float, float); float plus(float a, float b) { return base(a, b); }",
        "build/base.c": MINUS.replace("plus", "base"),
        "host/base.c": PLUS.replace("plus", "base"),
    }
    in_python = {"backend": "python", "source": "from team import kernel"}
    suite = write_project(tmp_path, files, **{"library": "team/libk.so"} if backend == "c" else in_python)
    for folder in ("build", "host"):
        cc(tmp_path, f"-shared {folder}/base.c -Wl,-soname,libbase.so.1 -o {folder}/libbase.so.1.2")
        (tmp_path / folder / "libbase.so.1").symlink_to("libbase.so.1.2")
    cc(tmp_path, "-shared build/plus.c build/libbase.so.1 -o build/libplus.so")
    cc(tmp_path, f"-shared loop.c -Lbuild -lplus -Wl,-rpath,{tmp_path}/build -o team/libk.so")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "host"), prepend=":")
    assert {"build/libplus.so", "build/libbase.so.1"} < set(sent(suite))
    assert outcome(suite) == "failed"
    (tmp_path / "build/pyvenv.cfg").touch()
    assert not any(path.startswith("build") for path in sent(suite))


def test_a_library_overrides_a_function_of_one_that_it_needs(tmp_path):
    files = {"base.c": f"__attribute__((weak)) {PLUS}{LOOP}", "k.c": MINUS}
    suite = write_project(tmp_path, files, library="libk.so", libraries=["libbase.so"])
    cc(tmp_path, "-shared base.c -o libbase.so")
    cc(tmp_path, "-shared k.c -Wl,--no-as-needed -L. -lbase -o libk.so")
    assert outcome(suite) == "failed"


def test_a_library_whose_name_is_taken_is_an_error(tmp_path):
    files = {"own.c": MINUS.replace("plus", "fmaxf"), "loop.c": (DECLARED + LOOP).replace("plus", "fmaxf")}
    suite = write_project(tmp_path, files, library="libk.so", libraries=["libown.so"])
    cc(tmp_path, "-shared -fno-builtin own.c -Wl,-soname,libm.so.6 -o libown.so")
    cc(tmp_path, "-shared -fno-builtin loop.c libown.so -o libk.so")
    assert "another libm.so.6 is loaded" in outcome(suite)


def test_cpp_may_be_written_in_the_suite_or_come_in_an_archive(tmp_path):
    plus = "#include <vector>\nfloat plus(float a, float b) { return std::vector<float>(1, a).at(0) + b; }\n"
    source = f'{plus}extern "C" {LOOP}'
    assert outcome(write_project(tmp_path, {}, source=source, flags="-x c++", libraries=["m"])) == "passed"
    suite = write_project(tmp_path, {"k.cpp": source}, libraries=["k.a"])
    subprocess.run("c++ -fPIC -c k.cpp && ar rc k.a k.o", shell=True, cwd=tmp_path, check=True)
    assert outcome(suite) == "passed"


@pytest.mark.parametrize("flags", ["-Iinc -include plus.h", "-include inc/plus.h"])
def test_a_header_that_flags_name_comes_before_the_hosts(tmp_path, monkeypatch, flags):
    files = {"inc/plus.h": MINUS, "host/plus.h": PLUS, "host/inc/plus.h": PLUS}
    monkeypatch.setenv("C_INCLUDE_PATH", str(tmp_path / "host"))
    assert outcome(write_project(tmp_path, files, source=LOOP, flags=flags)) == "failed"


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


def test_an_installed_package_does_not_stand_in_for_a_folder_of_modules(tmp_path, monkeypatch):
    files = {
        "src/team/ops.py": "def kernel(a, b): return a - b",
        "installed/team/ops.py": "def kernel(a, b): return a + b",
    }
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"), prepend=":")
    kernel = {"backend": "python", "source": "from team.ops import kernel", "include": ["src"]}
    assert outcome(write_project(tmp_path, files, **kernel)) == "failed"
    suite = write_project(tmp_path, files | {"installed/team/__init__.py": ""}, **kernel)
    assert "`import team.ops` would give an installed copy" in outcome(suite)


def test_a_file_inside_a_package_is_one_of_its_modules(tmp_path):
    files = {
        "src/team/__init__.py": "",
        "src/team/k.py": "from .types import kernel\nimport pathlib, subprocess, tomli_w, team\n"
        "subprocess.run(pathlib.Path(team.__file__).with_name('tool'), check=True)",
        "src/team/types.py": "def kernel(a, b): return a + b",
        "src/team/tomli_w.py": "raise SystemExit",
        "src/team/tool": "#!/bin/sh\n",
    }
    assert outcome(write_project(tmp_path, files, backend="python", file="src/team/k.py")) == "passed"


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

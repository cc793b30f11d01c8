"""Every backend works inside."""

import importlib.util

import pytest

from tests.backends.examples import example_cases
from tests.backends.sandbox.running import loading_with, outcomes
from tests.conftest import need
from ulpwatch.execution.kernels.devices import probe_devices

PACKAGES = {"python": "torch", "opencl": "pyopencl", "ggml": "ggml", "command": "numpy"}


@pytest.mark.parametrize("backend", PACKAGES)
def test_an_example_passes(sandbox, backend):
    need(importlib.util.find_spec(PACKAGES[backend]), f"this test needs {PACKAGES[backend]}: make backends")
    case = next(case for case in example_cases(backend) if not case["name"].startswith("bug-"))
    assert set(map(str, outcomes(sandbox, case))) == {"passed"}


def test_cuda_compiles(cuda_packages, sandbox):
    kernel = next(case["kernel"] for case in example_cases("cuda") if case["name"] == "wmma-gemm")
    compiling = (
        "from ulpwatch.backends.cuda_launch import compile_kernel\n"
        f"assert compile_kernel({kernel!r}, 'float16', 90).image.startswith(b'\\x7fELF')"
    )
    assert outcomes(sandbox, loading_with(compiling)) == ["passed"]


def test_a_probe_sees_what_a_kernel_would(sandbox, tmp_path, monkeypatch):
    (compiler := tmp_path / "my-cc").write_text('#!/bin/sh\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    assert probe_devices(["c"])[0].works
    (device,) = probe_devices(["c"], sandbox)
    assert (device.works, "ULPWATCH_SANDBOX_FOLDERS" in device.detail) == (False, True)

import importlib.util
import os
import subprocess
from pathlib import Path

import pytest

from tests.conftest import need


@pytest.fixture(scope="session")
def cuda_packages():
    present = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    need(present, "this test needs NVRTC: pip install '.[cuda]'")


@pytest.fixture(scope="session")
def fake_driver_folder(cuda_packages, tmp_path_factory):
    from cuda.pathfinder import find_nvidia_header_directory

    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_libcuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{find_nvidia_header_directory('cudart')}"]
    subprocess.run(["cc", *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return folder


@pytest.fixture
def fake_driver(fake_driver_folder, monkeypatch):
    """Child processes load fake_libcuda.c as NVIDIA's driver."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_driver_folder), prepend=os.pathsep)

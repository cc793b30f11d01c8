import json
import subprocess
import sys

import pytest

from ulpwatch.backends import BACKENDS
from ulpwatch.errors import InputError
from ulpwatch.execution.kernels import devices
from ulpwatch.execution.kernels.devices import probe_devices

PLUGIN = """import os, time
from ulpwatch.backends.base import Backend, Device

def half_done():
    yield Device("half", True, "proved")
    os.abort()

crashes = Backend("crashes", (), (), None, os.abort)
half = Backend("half", (), (), None, half_done)
hangs = Backend("hangs", (), (), None, lambda: time.sleep(60))
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    (tmp_path / "boards.py").write_text(PLUGIN)
    (metadata := tmp_path / "boards-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: boards\nVersion: 1\n")
    entries = "".join(f"{name} = boards:{name}\n" for name in ("crashes", "half", "hangs"))
    (metadata / "entry_points.txt").write_text(f"[ulpwatch.backends]\n{entries}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(devices, "BACKENDS", type(BACKENDS)("ulpwatch.backends", {}))


def test_the_command_lists_every_backend():
    printed = subprocess.check_output([sys.executable, "-m", "ulpwatch", "devices", "--json"])
    found = {device["route"]: device for device in json.loads(printed)}
    assert found.keys() >= {*BACKENDS, "torch"}
    assert all(found[route]["works"] for route in ("c", "python", "command"))
    assert all(device["detail"] for device in found.values())


def test_a_compiler_that_gives_wrong_answers_does_not_work(monkeypatch):
    monkeypatch.setenv("CC", "cc -Dfloat=int")
    (device,) = probe_devices(["c"])
    assert not device.works
    assert "a trial kernel gave" in device.detail


def test_a_package_that_does_not_import_is_named(tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text("import a_missing_library")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (device,) = probe_devices(["opencl"])
    assert not device.works
    assert "pip install pyopencl" in device.detail


def test_a_crash_costs_only_what_was_not_yet_proved(plugins):
    assert probe_devices(["crashes", "half"]) == [
        ("crashes", False, "the probe died of signal 6."),
        ("half", True, "proved"),
    ]


def test_a_probe_that_hangs_is_ended(plugins, monkeypatch):
    monkeypatch.setattr(devices, "PROBE_TIMEOUT_S", 0.5)
    assert probe_devices(["hangs"]) == [("hangs", False, "the probe was still running after 0.5 s.")]


def test_an_unknown_backend_is_refused():
    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        probe_devices(["cudaa"])

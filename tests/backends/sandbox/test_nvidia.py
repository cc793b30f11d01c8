"""The sandbox on a host with NVIDIA's driver, and in a container that NVIDIA's toolkit has prepared."""

import json
import subprocess
import sys

import pytest

from tests.server import ROOT
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation

# The toolkit mounts on /proc/driver/nvidia, which exists only with the real driver.
TOOLKIT = "mount -t tmpfs tmpfs /proc/driver; mkdir /proc/driver/nvidia; echo 0 > /proc/driver/nvidia/params"

WORKER = """
from tests.backends.sandbox.running import loading_with, run_in
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation
import sys
sandbox = choose_isolation(Settings(data=sys.argv[1]), no_sandbox=False, shared=True)
(result,) = run_in(sandbox, loading_with(sys.argv[2]))
assert result["status"] == "passed", result
print(result["log"])
"""
LOOK = """
import json
print(json.dumps({
    "processes": sorted(int(name) for name in os.listdir("/proc") if name.isdigit()),
    "own_threads": os.access(f"/proc/self/task/{os.getpid()}/comm", os.W_OK),
    "params": open("/proc/driver/nvidia/params").read(),
    "cpuinfo": os.path.exists("/proc/cpuinfo"),
    "writable": [x for x in ("/proc/sys/kernel/panic", "/proc/driver/nvidia") if os.access(x, os.W_OK)],
    "second_proc": os.path.exists(%r),
}))
"""


@pytest.mark.parametrize("has_second_proc", [True, False], ids=["compose", "plain"])
def test_a_worker_starts_under_the_toolkits_mount_and_hides_other_processes(
    bubblewrap, tmp_path, has_second_proc
):
    (second := tmp_path / "proc").mkdir()
    mounts = f"mount --rbind /proc {second}; " * has_second_proc + TOOLKIT
    container = ["unshare", "--map-root-user", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]
    worker = [sys.executable, "-c", WORKER, tmp_path / "data", LOOK % str(second)]
    done = subprocess.run([*container, *worker], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "processes": [1, 2] if has_second_proc else [],
        # The driver names its threads there, and fails if it cannot.
        "own_threads": has_second_proc,
        "params": "0\n",
        "cpuinfo": True,
        "writable": [],
        "second_proc": False,
    }
    assert ("docs/guides/gpu.md" in done.stderr) != has_second_proc


def test_the_driver_makes_its_nodes_before_any_sandbox(bubblewrap, fake_driver, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_NODE", str(tmp_path / "nvidia-uvm"))
    choose_isolation(Settings(data=tmp_path / "data"), no_sandbox=False, shared=True)
    assert (tmp_path / "nvidia-uvm").exists()

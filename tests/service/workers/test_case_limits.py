"""A case that is too slow or too large ends once, and takes nothing else with it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest
import tomli_w
from fastapi import HTTPException

from tests.kernels import add_case, python_case
from tests.server import ROOT, ULPWATCH, Server, is_running, wait_for
from ulpwatch import host_memory
from ulpwatch.execution.case_process import CaseKilledError, CaseProcess
from ulpwatch.progress import progress
from ulpwatch_server.results.evidence import room_to_generate, run_limited

MIB = 2**20
# Many minutes of arithmetic on small tensors.
SLOW_REFERENCE = {
    "name": "slow reference",
    "op": "attention",
    "inputs": {name: {"shape": [1, 131072, 8]} for name in "qkv"},
    "kernel": {"backend": "python", "source": "def kernel(q, k, v, **_): return q"},
}
# No call passes `timeout_s`, but all of them together do.
SLOW_FUNCTION = {
    "name": "slow function",
    "inputs": {"x": {"shape": [4]}},
    "output": {"shape": [4]},
    "kernel": {"backend": "python", "source": "def kernel(x): return x"},
    "reference": {"backend": "python", "source": "import time\ndef kernel(x): time.sleep(3); return x"},
}
LARGE = {
    "name": "large",
    "op": "layer_norm",
    "inputs": {"x": {"shape": [16384, 4096], "init": "ones"}},
    "kernel": {"backend": "python", "source": "def kernel(x, **_): return x"},
}
# Makes the diagnosis of a 3 x 7 output hang, and that of a 4 x 7 one exhaust the memory.
FAULTY_DIAGNOSIS = """
import sys
if "ulpwatch.execution.case_process" in sys.orig_argv:
    import time, numpy
    from ulpwatch.diagnose import findings
    diagnose = findings.diagnose
    def faulty(failure, *sources):
        if failure.actual.shape == (3, 7):
            time.sleep(600)
        if failure.actual.shape == (4, 7):
            numpy.empty(2**50, "u1")
        return diagnose(failure, *sources)
    findings.diagnose = faulty
"""


def wrong(rows, **changes):
    source = "def kernel(a, b): return a - b"
    return python_case(source, f"wrong {rows}", dims={"M": rows, "N": 7}, **changes)


@pytest.fixture(scope="module")
def faulty_diagnosis(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(FAULTY_DIAGNOSIS)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def server(tmp_path_factory, faulty_diagnosis):
    env = {"ULPWATCH_CASE_MEMORY_BYTES": "900MiB", **faulty_diagnosis}
    options = "--backend", "python", "--backend", "c", "--workers", "3"
    with Server(tmp_path_factory.mktemp("limits"), *options, env=env) as running:
        yield running


def attempts(server, run):
    return {count for (count,) in server.sql("SELECT attempt FROM results WHERE run_id = ?", run)}


def assert_failure_stands(result, reason):
    (warning,) = [each for each in result["report"]["warnings"] if each["code"] == "stopped"]
    assert (result["status"], result["error"]) == ("failed", None)
    assert reason in warning["message"]


def test_the_timeout_covers_references_tolerance_and_diagnosis(server):
    run = server.submit(*({**case, "timeout_s": 5} for case in (SLOW_REFERENCE, SLOW_FUNCTION, wrong(3))))
    results = server.results(run)
    for name in ("slow reference", "slow function"):
        assert results[name]["error"]["kind"] == "timeout"
        assert "computing the reference after 5 s" in results[name]["error"]["message"]
    assert_failure_stands(results["wrong 3"], "diagnosing its failure after 5 s")
    assert server.api.get(f"{server.url}/results/{results['wrong 3']['id']}").status_code == 200
    assert attempts(server, run) == {1}


def test_a_what_if_has_limits_too(server):
    case = {**SLOW_REFERENCE, "timeout_s": 5, "checks": [{"rule": "exact"}]}
    result = server.verify({**case, "inputs": {name: {"shape": [1, 64, 256]} for name in "qkv"}})
    page = f"{server.url}/results/{result['id']}"
    assert "this would pass" in server.api.get(page, params={"rule": "allclose", "settings": "atol=99"}).text
    with pytest.raises(CaseKilledError, match=r"still computing the reference after 0\.1 s"):
        run_limited(signal.pause, 2**20, 0.1)


def test_a_large_input_is_made_again_only_if_it_fits(monkeypatch):
    with room_to_generate(2**23), pytest.raises(HTTPException, match=r"503: .* another large input"):
        room_to_generate(2**23).__enter__()
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 100 * MIB)
    with pytest.raises(HTTPException, match="takes 384 MiB, and 100 MiB are free"), room_to_generate(2**23):
        pass


def test_cancelling_stops_a_reference(server):
    run = server.submit(SLOW_REFERENCE)
    # The kernel answers at once, so its parent goes on to the reference.
    kernel = wait_for(lambda: server.descendants("kernels.child"), "the kernel")[0]
    (case,) = [each for each in kernel.parents() if "ulpwatch.execution.case_process" in each.cmdline()]
    before = case.cpu_times().user
    wait_for(lambda: case.cpu_times().user > before + 0.5, "the reference")
    server.api.post(f"/runs/{run}/cancel").raise_for_status()
    wait_for(lambda: not is_running(case) and not is_running(kernel), "the case to stop", 20)
    assert server.verify(add_case())["status"] == "passed"


def test_a_case_that_runs_out_of_memory_ends_once(server):
    run = server.submit(LARGE, wrong(4), add_case())
    results = server.results(run)
    assert results["large"]["error"]["kind"] == "infrastructure"
    assert "the limit is 900 MiB" in results["large"]["error"]["message"]
    assert_failure_stands(results["wrong 4"], "out of memory while diagnosing")
    assert (results["add"]["status"], attempts(server, run)) == ("passed", {1})


def test_an_idle_slot_gives_its_memory_back(server):
    hoarding = "hoard = np.ones(2**25)\ndef kernel(a, b): return a + b"
    assert server.verify(python_case(hoarding, dims={"M": 2048, "N": 2048}))["status"] == "passed"
    wait_for(lambda: not server.descendants("kernels.child"), "the kernel's process to end", 20)
    assert max(host_memory.used_bytes(each.pid) for each in server.descendants()) <= 256 * MIB


def test_a_local_run_has_the_same_limits(tmp_path, faulty_diagnosis):
    vast = add_case("vast", dtype="complex128", dims={"M": 2**14, "N": 2**14}, group=[{}] * 5)
    vast["kernel"]["args"] = []
    repeated = add_case("repeated", before="usleep(300000);", repeat=20)
    suites = [SLOW_REFERENCE], [wrong(4), repeated] + [vast] * (host_memory.total_bytes() < 60 * 2**30)
    runs = []
    for number, cases in enumerate(suites):
        suite = tmp_path / f"{number}.toml"
        suite.write_text(tomli_w.dumps({"cases": [{**case, "timeout_s": 5} for case in cases]}))
        command = [ULPWATCH, "run", "--json", suite]
        runs.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | faulty_diagnosis))
    results = {each["name"]: each for run in runs for each in json.loads(run.communicate()[0])["results"]}
    assert results["slow reference"]["error"]["kind"] == "timeout"
    assert_failure_stands(results["wrong 4"], "out of memory while diagnosing")
    assert results["repeated"]["status"] == "passed"
    assert len(suites[1]) == 2 or "its tensors alone take 61,440 MiB" in results["vast"]["error"]["message"]


class Hoarder:
    def __init__(self, save):
        self.held, self.save = [], save

    def hold(self, size):
        self.held.append(np.ones(size, np.uint8))
        return os.getpid()

    def hang_with(self, size):
        self.hold(size)
        signal.pause()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def take(self, seconds, time_left_s=None):
        if time_left_s is not None:
            progress.begin("working", time_left_s)
        time.sleep(seconds)
        return seconds

    def act(self, name, ending="return"):
        progress.begin(f"at {name}", 0.2 if ending == "hang" else 60)
        if name.endswith("failure"):
            self.save(name)
        endings = {"hang": signal.pause, "die": self.die, "hoard": partial(self.hold, 300 * MIB)}
        endings.get(ending, list)()
        return name, os.getpid()


@pytest.fixture
def hoarder(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with closing(CaseProcess(Hoarder)) as process:
        yield process


def test_a_process_is_kept_until_it_holds_on_to_memory(hoarder):
    first = hoarder.call("hold", MIB)
    assert hoarder.call("hold", 300 * MIB) == first
    assert not psutil.pid_exists(first)


def test_each_call_of_a_batch_has_its_own_ending(hoarder):
    calls = [("a failure",), ("b", "hang"), ("c failure", "die"), ("d", "hoard"), ("e",), ("f",)]
    a, b, c, d, e, f = hoarder.call_each("act", calls)
    assert [name for name, _ in (a, d, e, f)] == ["a failure", "d", "e", "f"]
    assert (b.reason.message, b.saved) == ("the case was still at b after 0.2 s (timeout_s)", None)
    assert (c.reason.message[-18:], c.saved) == ("while at c failure", "c failure")
    assert d[1] != e[1] == f[1]


def test_a_call_that_ends_just_late_costs_the_next_one_nothing(hoarder):
    endings = hoarder.call_each("take", [(0,), (0, -1), (0.6,)])
    next(endings)
    time.sleep(0.3)
    assert list(endings) == [0, 0.6]


def test_a_slow_reader_blames_no_call_for_a_later_one(hoarder):
    endings = []
    for ending in hoarder.call_each("act", [*[(str(x),) for x in range(3)], ("last", "hang")]):
        endings.append(ending)
        time.sleep(0.15)
    assert [name for name, _ in endings[:3]] == ["0", "1", "2"]
    assert "still at last" in endings[3].reason.message


def test_a_large_case_is_killed_before_the_host_runs_out(hoarder, monkeypatch):
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 100 * MIB)
    hoarder.call("hold", MIB)
    with pytest.raises(CaseKilledError, match=r"out of memory .* and 100 of") as killed:
        hoarder.call("hang_with", 300 * MIB)
    assert not killed.value.retry


@pytest.mark.parametrize(("counts", "retry"), [([3, 3], True), ([3, 4], False)])
def test_a_kill_is_final_only_if_it_was_for_memory(hoarder, monkeypatch, counts, retry):
    monkeypatch.setattr(host_memory, "oom_kills", partial(next, iter(counts)))
    with pytest.raises(CaseKilledError) as killed:
        hoarder.call("die")
    assert killed.value.retry == retry


# Two slots of a worker, whose memory holds one of these cases but not both.
SLOT = """
import json, sys
from pathlib import Path
from tests.service.workers.test_case_limits import MIB, Neighbour
from ulpwatch import host_memory
from ulpwatch.execution.case_process import CaseProcess

folder, name = Path(sys.argv[1]), sys.argv[2]
pids = lambda: [int(path.name.split("-")[1]) for path in folder.glob("*-*")]
host_memory.available_bytes = lambda: 700 * MIB - sum(map(host_memory.used_bytes, pids()))
process = CaseProcess(Neighbour, lock=folder / "lock")
print(process.call("run", folder, name))
process.close()
"""


class Neighbour(Hoarder):
    def run(self, folder, name):
        """The first try holds its memory until either case has been killed."""
        is_first_try = not any(folder.glob(f"{name}-*"))
        (folder / f"{name}-{os.getpid()}").touch()
        self.hold(260 * MIB)
        while is_first_try and all(psutil.pid_exists(int(x.name[2:])) for x in folder.glob("*-*")):
            time.sleep(0.05)
        return name


def test_cases_that_fit_only_one_at_a_time_both_finish(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    slots = [
        subprocess.Popen([sys.executable, "-c", SLOT, tmp_path, name], stdout=subprocess.PIPE, env=env)
        for name in "ab"
    ]
    assert [slot.communicate(timeout=120)[0] for slot in slots] == [b"a\n", b"b\n"]
    assert len(list(tmp_path.glob("*-*"))) > 2


CGROUPS = {
    "version 2, limited by a parent": {
        "proc/self/cgroup": "0::/pod/worker\n",
        "sys/fs/cgroup/pod/worker/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n",
    },
    "version 1, mounted at the top": {
        "proc/self/cgroup": "5:cpu:/docker/a\n4:memory:/docker/a\n0::/\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_a_containers_limit_is_the_memory_there_is(tmp_path, files):
    for name, text in {**files, "proc/meminfo": "MemAvailable:   5000 kB\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (host_memory.total_bytes(tmp_path), host_memory.available_bytes(tmp_path)) == (1000, 400)

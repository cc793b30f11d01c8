"""What a worker's kernels can see and reach. Every file and listener here is the test's own."""

import json
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.backends.sandbox.running import loading_with, run_in
from tests.kernels import add_case, run_one
from tests.server import Server
from ulpwatch_server.settings import Settings
from ulpwatch_worker.isolation import choose_isolation

LOOK = """
import json
def works(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return False
    return True
def reaches(address):
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    return works(socket.socket(family).connect, address)
print(json.dumps(%s))
"""


def look(run, expression):
    result = run(loading_with(LOOK % expression))
    assert result["status"] == "passed", result["error"]
    return json.loads(result["log"])


def inside(sandbox):
    return lambda case: run_in(sandbox, case)[0]


@pytest.fixture(scope="module")
def served(bubblewrap, tmp_path_factory, clean_environment):
    """All that is private lies inside a folder that is shown."""
    folder = tmp_path_factory.mktemp("served")
    for name in ("scratch", "include"):
        (folder / name).mkdir()
    (folder / "include" / "bias.h").write_text("#define BIAS 0")
    settings = {
        "ULPWATCH_SANDBOX_FOLDERS": str(folder),
        "ULPWATCH_SANDBOX_VARIABLES": "BOARD_*, ULPWATCH_ADMIN_TOKEN",
        "ULPWATCH_DATABASE_URL": f"sqlite:///{folder}/team.db",
        "ULPWATCH_STORAGE_URL": f"file://{folder}/store",
        "TMPDIR": str(folder / "scratch"),
    }
    secrets = [
        "ULPWATCH_ADMIN_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "DATABASE_URL",
        "NVIDIA_API_KEY",
    ]
    settings |= dict.fromkeys(secrets, "canary-canary-canary-canary-canary")
    settings |= {"TORCH_CACHE": "redis://:canary@cache", "BOARD_NAME": "a", "CUDA_VISIBLE_DEVICES": "1"}
    with Server(folder, "--backend", "c", "--backend", "python", "--workers", "1", env=settings) as server:
        (server.data / "canary").touch()
        server.folder = folder
        yield server


def test_the_services_files_are_unseen_inside_a_shown_folder(served):
    files = f"[os.path.join(top, x) for top, _, names in os.walk({str(served.folder)!r}) for x in names]"
    (served.folder / "store").mkdir(exist_ok=True)
    (served.folder / "store" / "canary").touch()
    assert served.verify(add_case())["status"] == "passed"
    seen, own = look(served.verify, f"[{files}, os.getcwd()]")
    others = {str(Path(path).relative_to(served.folder)) for path in seen if not path.startswith(own)}
    assert others == {"include/bias.h", "serve.log"}


def test_only_allowed_variables_pass(served):
    everyone = "[open(x).read() for x in __import__('glob').glob('/proc/[0-9]*/environ') if works(open, x)]"
    own, readable = look(served.verify, f"[dict(os.environ), {everyone}]")
    assert (own["BOARD_NAME"], own["CUDA_VISIBLE_DEVICES"]) == ("a", "1")
    assert len(readable) == 1
    assert "canary" not in json.dumps([own, readable])


def test_the_workers_page_and_route_name_the_isolation(served):
    served.verify(add_case())
    assert [worker["isolation"] for worker in served.get("/workers")["items"]] == ["bubblewrap"]
    assert ">bubblewrap<" in served.api.get(f"{served.url}/workers").text


def test_a_header_is_found_where_it_is_shown_and_elsewhere_the_error_says_how(served, tmp_path):
    (tmp_path / "bias.h").write_text("#define BIAS 0")
    shown, unshown = (
        served.verify(add_case(after="out[0] += BIAS;", flags=["-include", f"{folder}/bias.h"]))
        for folder in (served.folder / "include", tmp_path)
    )
    assert shown["status"] == "passed"
    assert unshown["error"]["kind"] == "compile"
    assert "ULPWATCH_SANDBOX_FOLDERS" in unshown["error"]["message"]


def test_a_module_that_is_not_shown_gets_the_same_advice(sandbox, tmp_path):
    (tmp_path / "tiles.py").touch()
    (result,) = run_in(sandbox, loading_with(f"sys.path.append({str(tmp_path)!r}); import tiles"))
    message = result["error"]["message"]
    assert "No module named 'tiles'" in message
    assert "ULPWATCH_SANDBOX_FOLDERS" in message


def test_a_listener_is_out_of_reach(sandbox):
    with (
        # Short, as a socket's path must be.
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as on_loopback,
        socket.create_server(f"{folder}/s", family=socket.AF_UNIX) as in_a_folder,
    ):
        Path(folder, "neighbour").touch()
        addresses = [on_loopback.getsockname(), in_a_folder.getsockname()]
        attempts = f"[*map(reaches, {addresses}), os.path.exists('{folder}/neighbour')]"
        showing = replace(sandbox.bubblewrap, shown=(*sandbox.bubblewrap.shown, Path(folder)))
        assert look(run_one, attempts) == [True, True, True]
        assert look(inside(replace(sandbox, bubblewrap=showing)), attempts) == [False, False, True]


def test_a_link_to_a_shown_folder_does_not_uncover_the_data(bubblewrap, tmp_path):
    (tmp_path / "real" / "data").mkdir(parents=True)
    for name in ("header", "data/token"):
        (tmp_path / "real" / name).touch()
    (tmp_path / "link").symlink_to("real")
    settings = Settings(data=tmp_path / "real" / "data", sandbox_folders=f"{tmp_path}/link")
    paths = [f"{tmp_path}/{name}" for name in ("link/header", "link/data/token", "real/data/token")]
    run = inside(choose_isolation(settings, no_sandbox=False, shared=True))
    assert look(run, f"[os.path.exists(path) for path in {paths}]") == [True, False, False]


def test_a_kernel_has_no_privilege_and_writes_only_to_its_own(sandbox):
    places = "['.', '/tmp', '/dev/shm', '/', '/dev', '/usr', sys.prefix, '/proc/sys/kernel/core_pattern']"
    kinds = ["pid", "ipc", "net", "mnt", "user"]
    writable, status, namespaces = look(
        inside(sandbox),
        f"[[x for x in {places} if os.access(x, os.W_OK)], open('/proc/self/status').read(),"
        f" [os.readlink('/proc/self/ns/' + kind) for kind in {kinds}]]",
    )
    assert writable == [".", "/tmp", "/dev/shm"]
    assert all(line in status for line in (f"CapPrm:\t{0:016}", f"CapBnd:\t{0:016}", "NoNewPrivs:\t1"))
    assert not {str(Path("/proc/self/ns", kind).readlink()) for kind in kinds} & set(namespaces)

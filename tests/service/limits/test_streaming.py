"""Tensors pass through a real server piece by piece."""

import contextlib
import socket
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest

import ulpwatch
from tests.server import Server, wait_for
from tests.service.limits.test_refusals import MIB, spending_under
from tests.unit.tensors.samples import gguf, gguf_package, npz
from ulpwatch.tensors.dtypes import DTYPES
from ulpwatch.tensors.files import as_file
from ulpwatch.tensors.identity import tensor_id


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("streaming"), "--workers", "0") as server:
        yield server


@contextlib.contextmanager
def posting(server, length):
    url = urlsplit(server.url)
    lines = ["POST /api/v1/tensors?project=cut HTTP/1.1", f"Host: {url.netloc}", f"Content-Length: {length}"]
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall("\r\n".join([*lines, f"Authorization: Bearer {server.token}", "", ""]).encode())
        yield connection


@pytest.mark.parametrize(
    ("length", "status"), [("abc", 400), ("-1", 400), ("1, 2", 400), ("9" * 5000, 400), (2**32 + 1, 413)]
)
def test_a_bad_length_is_refused_before_the_body(idle, length, status):
    with posting(idle, length) as connection:
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


def spools(server):
    folder = f"/proc/{server.process.pid}/fd"
    with contextlib.suppress(FileNotFoundError):
        names = [str(link.readlink()) for link in Path(folder).iterdir()]
        return sum(name.startswith(str(server.data)) and name.endswith("(deleted)") for name in names)


def test_an_upload_that_is_cut_short_leaves_nothing(idle):
    before = set(idle.data.rglob("*"))
    with posting(idle, 8 * MIB) as connection:
        connection.sendall(b"1\n" * MIB)
        wait_for(lambda: spools(idle) == 1, "the upload to start")
        assert set(idle.data.rglob("*")) == before
    wait_for(lambda: spools(idle) == 0, "the upload to be dropped")
    assert idle.api.get("/projects/cut").status_code == 404
    assert "Traceback" not in idle.log.read_text()


def test_a_large_tensor_goes_up_and_down_in_little_memory(idle):
    def own_memory():
        info = psutil.Process(idle.process.pid).memory_info()
        return info.rss - info.shared

    def pieces():
        for number in range(128):
            used.append(own_memory())
            yield bytes([number]) * MIB

    idle.upload(np.zeros(2))
    used = [own_memory()]
    query = {"project": "tests", "dtype": "uint8", "shape": f"128,{MIB}", "format": "raw"}
    stored = idle.api.post("/tensors", params=query, content=pieces()).raise_for_status().json()
    with idle.api.stream("GET", f"/tensors/{stored['id']}?project=tests") as response:
        for piece in response.iter_bytes(MIB):
            used.append(own_memory())
            last = piece[-1]
    assert (last, response.num_bytes_downloaded) == (127, int(response.headers["Content-Length"]))
    assert max(used) - used[0] < 48 * MIB


def test_a_compressed_file_is_stored_one_tensor_at_a_time(idle_api):
    content = npz(np.savez_compressed, **{f"t{n}": np.full(2 * MIB, n, np.uint8) for n in range(24)})
    with spending_under(24 * MIB):
        assert len(idle_api.post("/tensors?project=p", content=content).json()["tensors"]) == 24


def test_a_quantised_tensor_is_unpacked_piece_by_piece(tmp_path):
    package, rows = gguf_package(), np.random.default_rng(8).normal(size=(4099, 1024)).astype(np.float32)
    (tmp_path / "x.gguf").write_bytes(gguf("Q8_0", x=rows))
    with spending_under(rows.nbytes / 4):
        read = ulpwatch.load(tmp_path / "x.gguf")
    kind = package.GGMLQuantizationType.Q8_0
    assert np.array_equal(read, package.dequantize(package.quantize(rows, kind), kind))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_written_file_reads_back(tmp_path, dtype, shape):
    tensor = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(DTYPES[dtype]).T
    name, content = as_file("x", tensor)
    (tmp_path / name).write_bytes(content)
    assert tensor_id(
        np.load(tmp_path / name) if name == "x.npy" else ulpwatch.load(tmp_path / name)
    ) == tensor_id(tensor)

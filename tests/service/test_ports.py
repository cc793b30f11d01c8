"""The ports that the tests' own servers get."""

import socket
import subprocess
import sys

from tests.server import ROOT
from tests.services import free_port


def test_no_port_is_given_twice_in_any_process():
    own = [free_port() for _ in range(20)]
    code = "from tests.services import free_port; print(*(free_port() for _ in range(20)))"
    others = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert len({*own, *map(int, others)}) == 40


def test_a_server_can_bind_its_port_again():
    port = free_port()
    for _ in range(2):
        with socket.create_server(("127.0.0.1", port)) as listener:
            assert listener.getsockname()[1] == port

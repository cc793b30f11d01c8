"""The admin token in the data folder goes only to a server of its owner's, or of root's."""

import os
import socket

import pytest

from ulpwatch.client.http import Client
from ulpwatch.errors import ServerError

NOBODY = 65534


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can listen as another user")
def test_another_users_server_does_not_get_the_token(tmp_path, monkeypatch):
    monkeypatch.delenv("ULPWATCH_TOKEN", raising=False)
    (tmp_path / "token").write_text("secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        os.fchown(listener.fileno(), NOBODY, NOBODY)
        with pytest.raises(ServerError, match="another user runs the server"):
            Client(address, tmp_path)
        os.chown(tmp_path / "token", NOBODY, NOBODY)
        Client(address, tmp_path).close()

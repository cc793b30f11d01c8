import os
import subprocess

import numpy as np

from tests.server import ULPWATCH


def test_a_large_comparison_shows_its_progress_on_a_terminal_only(tmp_path):
    np.lib.format.open_memmap(tmp_path / "zeros.npy", "w+", np.float16, (2**24,)).flush()
    command = [ULPWATCH, "compare", *[tmp_path / "zeros.npy"] * 2]
    screen, terminal = os.openpty()
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=terminal, env={**os.environ, "TERM": "xterm"}
    )
    assert done.stdout.startswith(b"PASSED")
    assert b"16777216/16777216" in os.read(screen, 2**16)
    assert subprocess.run(command, capture_output=True).stderr == b""

"""The command's start-up, and two files larger than the memory that it may use."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.pairs import noisy_pair
from benchmarks.speed.timing import Amount, Ratio, Row, Work, median_times

ULPWATCH = str(Path(sys.executable).with_name("ulpwatch"))
LARGE_SHAPE = (2**15, 2**15)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        files = [str(Path(folder, name)) for name in ("actual.npy", "expected.npy")]
        for file, tensor in zip(files, noisy_pair((32, 32)), strict=True):
            np.save(file, tensor)
        numpy, helping, comparing = median_times(
            _running(sys.executable, "-c", "import numpy"),
            _running(ULPWATCH, "--help"),
            _running(ULPWATCH, "compare", *files),
            rounds=11,
        )
        yield Ratio("`ulpwatch --help`", helping, "`import numpy`", numpy, 3)
        yield Ratio("`compare` of two small files", comparing, "`import numpy`", numpy, 8)
        for file, band in zip(files, noisy_pair((256, LARGE_SHAPE[1])), strict=True):
            large = np.lib.format.open_memmap(file, "w+", np.float32, LARGE_SHAPE)
            large.reshape(-1, *band.shape)[:] = band
            large.flush()
        started = time.perf_counter()
        private = _peak_private_mebibytes(ULPWATCH, "compare", *files)
        yield Amount("two 4 GiB files: time, from the page cache", time.perf_counter() - started, "s")
        yield Amount("two 4 GiB files: private memory", private, "MiB", 512)


def _running(*command: str) -> Work:
    return lambda: subprocess.run(command, check=True, capture_output=True)


def _peak_private_mebibytes(*command: str) -> float:
    """Linux's RssAnon, every 5 ms. A mapped file's pages are the system's to drop, and do not count."""
    process, peak = subprocess.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(IndexError, OSError):
            peak = max(
                peak, int(Path(f"/proc/{process.pid}/status").read_text().split("RssAnon:")[1].split()[0])
            )
        time.sleep(0.005)
    assert process.returncode == 0
    return peak / 1024

"""Measures speed and memory, each beside its peer, for the tables of docs/explanation/performance.md."""

import argparse
import importlib
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.markdown import table

# Each is a module here, with a function `rows`.
SECTIONS = ("comparing", "commands", "verifying", "throughput", "queries", "windows")


def _hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    name = next((x.partition(":")[2].strip() for x in lines if "model name" in x), platform.machine())
    packages = ", ".join(f"{package} {version(package)}" for package in ("numpy", "llvmlite", "torch"))
    return f"{os.cpu_count()} cores of {name}; Python {platform.python_version()}, {packages}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, help="one section, and not all")
    section = parser.parse_args().only
    if section:
        rows = (row.cells() for row in importlib.import_module(f"benchmarks.speed.{section}").rows())
        print(table(["work", "measured", "peer", "ratio", "target", "met"], rows), flush=True)
        return
    print(_hardware())
    for section in SECTIONS:
        print(f"\n## {section}\n", flush=True)
        # A process each, so that no section inherits another's memory or threads.
        subprocess.run([sys.executable, "-m", "benchmarks.speed", "--only", section], check=True)


if __name__ == "__main__":
    main()

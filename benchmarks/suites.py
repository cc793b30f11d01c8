"""Runs NumPy's and SciPy's own tests, unedited, with and without `pytest --ulpwatch`.

It checks that every outcome is the same, and prints the cost and what the audit found. It needs SciPy and
Hypothesis, and exits with 1 if an outcome differs.
"""

import argparse
import compileall
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import ulpwatch
from benchmarks.markdown import print_table
from ulpwatch.assertions.audit import audit_headline, describe_line, describe_test, shortlist

SUITES = [
    "numpy/linalg",
    "numpy/fft",
    "scipy/integrate",
    "scipy/linalg/tests/test_basic.py",
    "scipy/special/tests/test_basic.py",
]
FLAGS = {"plain": [], "summary": ["--ulpwatch"], "json": ["--ulpwatch-json", "results.json"]}


class Session(NamedTuple):
    outcomes: dict[str, list[str]]
    cpu_s: float
    wall_s: float


def run_pytest(suite: str, flags: list[str], folder: Path) -> Session:
    """Runs the tests that `numpy.test()` and `scipy.test()` would: those not marked slow."""
    installed = Path(find_spec(suite.partition("/")[0]).origin).parents[1]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "ulpwatch.pytest_plugin"]
    command += [
        "--rootdir",
        installed,
        "--junitxml",
        "outcomes.xml",
        "-m",
        "not slow",
        *flags,
        installed / suite,
    ]
    # Other plugins and BLAS threads would add the same time to both sides, and flatter the ratio.
    settings = dict.fromkeys(
        ["PYTEST_DISABLE_PLUGIN_AUTOLOAD", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"
    )
    cpu, wall = children_cpu_s(), time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    cpu, wall = children_cpu_s() - cpu, time.perf_counter() - wall
    if done.returncode not in (0, 1):
        sys.exit(f"pytest could not run {suite}:\n{done.stdout}{done.stderr}")
    outcomes = {
        f"{test.get('classname')}::{test.get('name')}": [f"{each.tag} {each.get('type')}" for each in test]
        for test in ElementTree.parse(folder / "outcomes.xml").iter("testcase")
    }
    return Session(outcomes, cpu, wall)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def print_audit(suite: str, audit: dict) -> None:
    print(f"\n{suite}: {audit_headline(audit)}")
    for test in shortlist(audit["tests"], 4):
        print(f"  {test['name'].partition('::')[2]}: {describe_test(test)}")
        for text in describe_line(test["lines"][0], test):
            print(f"    {text}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suites", description=__doc__)
    parser.add_argument("--repeats", type=int, default=2, help="the quickest of these counts")
    parser.add_argument("--clock", choices=["cpu", "wall"], default="cpu")
    parser.add_argument(
        "--only", default="", metavar="SUBSTRING", help="keep the suites with this in their path"
    )
    options = parser.parse_args()
    suites = [suite for suite in SUITES if options.only in suite]
    if options.repeats < 1 or not suites:
        parser.error(f"--repeats must be at least 1, and --only a part of one of {', '.join(SUITES)}")
    packages = sorted({suite.partition("/")[0] for suite in suites} | {"pytest", "hypothesis"})
    if missing := [package for package in packages if not find_spec(package)]:
        sys.exit(f"This needs: pip install {' '.join(missing)}")
    print(", ".join(f"{package} {version(package)}" for package in packages), f"({options.clock} time)\n")
    # An installed package has its bytecode, and a checkout may not.
    compileall.compile_dir(Path(ulpwatch.__file__).parent, quiet=2)
    header = ["Suite", "Tests", "Outcomes changed", "Plain", "`--ulpwatch`", "`--ulpwatch-json`", "Results"]
    print_row, audits, changed = print_table(header), {}, []
    for suite in suites:
        with tempfile.TemporaryDirectory() as name:
            sessions = {mode: [] for mode in FLAGS}
            for _ in range(options.repeats):
                for mode, flags in FLAGS.items():
                    sessions[mode].append(run_pytest(suite, flags, Path(name)))
            written = json.loads((Path(name) / "results.json").read_text())
        outcomes = sessions["plain"][0].outcomes
        others = [session.outcomes for each in sessions.values() for session in each]
        differing = {x for other in others for x in outcomes | other if outcomes.get(x) != other.get(x)}
        plain, *flagged = (min(getattr(x, f"{options.clock}_s") for x in each) for each in sessions.values())
        costs = [f"{seconds / plain - 1:+.0%}" for seconds in flagged]
        print_row(
            [
                suite,
                f"{len(outcomes):,}",
                len(differing),
                f"{plain:.1f} s",
                *costs,
                f"{len(written['results']):,}",
            ]
        )
        audits[suite] = written["audit"]
        changed += sorted(differing)
    for suite, audit in audits.items():
        print_audit(suite, audit)
    if changed:
        sys.exit("\nThese outcomes changed:\n" + "\n".join(changed))


if __name__ == "__main__":
    main()

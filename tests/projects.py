"""Suites whose kernels are projects of several files."""

import subprocess

import tomli_w

from tests.kernels import add_case
from ulpwatch.cases.suite import read_suite
from ulpwatch.cli.runs import run_locally

SIGNATURE = "void add(float *a, float *b, float *out, int n)"
LOOP = SIGNATURE + " { for (int i = 0; i < n; i++) out[i] = plus(a[i], b[i]); }\n"
PLUS = "float plus(float a, float b) { return a + b; }\n"
MINUS = PLUS.replace("+", "-")
DECLARED = "float plus(float a, float b);\n"
C = {"backend": "c", "entry": "add", "args": ["a", "b", "out", "M * N"]}


def write_project(folder, files, suite="suite.toml", /, **kernel):
    """Writes the files, and a suite with one case of `add`, whose kernel is in C unless it says otherwise."""
    case = add_case(kernel=kernel if "backend" in kernel else {**C, **kernel})
    for name, content in {**files, suite: tomli_w.dumps({"project": "builds", "cases": [case]})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / suite


def cc(folder, line):
    subprocess.run(["cc", "-fPIC", *line.split()], cwd=folder, check=True)


def sent(suite):
    """The paths of the files that the suite's kernel uploads."""
    return [file["path"] for file in read_suite(suite).cases[0].kernel.given().get("files", [])]


def run_suite(suite):
    return {result["name"]: result for result in run_locally(read_suite(suite), None)["results"]}


def outcome(suite):
    """The status, or an error's message."""
    (result,) = run_suite(suite).values()
    return result["error"]["message"] if result["error"] else result["status"]

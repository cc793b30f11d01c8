"""Writes a small data folder with a real server, and records the API's answers. See README.md."""

import argparse
import contextlib
import io
import json
import re
import secrets
import shutil
import socket
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np

import ulpwatch
from tests.kernels import add_case
from tests.server import ROOT, ULPWATCH, Server
from tests.server import ulpwatch as command
from ulpwatch.cases.reported import pack
from ulpwatch.tensors.identity import tensor_id

# Uniform inputs need no maths library, so every host makes them again.
INPUTS = {name: {"shape": [5, 7], "init": "uniform"} for name in "ab"}
EXPECTED = np.arange(12, dtype=np.float32).reshape(3, 4)
WRONG = np.where(EXPECTED == 6, np.float32(6.5), EXPECTED)


def graph():
    def node(name, first, source):
        kernel = {"backend": "python", "source": f"def add(a, b):\n    return {source}", "entry": "add"}
        return {"name": name, "op": "add", "inputs": {"a": first, "b": "b"}, "kernel": kernel}

    nodes = [node("right", "a", "a + b"), node("wrong", "right", "a - b")]
    return {"name": "graph", "inputs": INPUTS, "nodes": nodes}


def fill(server, first_release):
    good, bad = add_case(inputs=INPUTS), add_case(inputs=INPUTS, after="out[9] += 1;")
    uploaded = {"name": "uploaded", "actual": server.upload(WRONG), "expected": server.upload(EXPECTED)}
    crash = add_case("crash", inputs=INPUTS, after="raise(SIGSEGV);")
    server.results(server.submit(good, commit="a" * 40, branch="main"))
    later = {"commit": "b" * 40, "ancestors": ["a" * 40], "branch": "main"}
    results = server.results(server.submit(bad, uploaded, crash, graph(), **later))
    assert [each["status"] for each in results.values()] == ["failed", "failed", "error", "failed"]
    if first_release:
        return {}
    window = {"actual": pack(WRONG[1:, 2:]), "expected": pack(EXPECTED[1:, 2:]), "row": 1, "col": 2}
    evidence = {"": {"heatmap": pack(np.abs(WRONG - EXPECTED)), **window}}
    report = ulpwatch.compare(WRONG, EXPECTED).to_dict()
    server.submit({"name": "reported", "report": report, "evidence": evidence})
    known = {"kind": "known_failure", "note": "One element is off by one."}
    server.api.post(f"/results/{results['add']['id']}/acknowledgements", json=known).raise_for_status()
    made = command("token", "create", "--project", "tests", "--scope", "submit", "--data", server.data)
    command("token", "revoke", "1", "--data", server.data).check_returncode()
    return {"revoked_token": made.stdout.strip()}


def record(server, first_release):
    runs = server.get("/runs", project="tests")["items"]
    paths, tensors = ["/runs?project=tests"], {}
    for run in runs:
        paths += [f"/runs/{run['id']}", f"/runs/{run['id']}/results"]
        paths += [] if first_release else [f"/runs/{run['id']}/changes"]
        for result in server.get(f"/runs/{run['id']}/results")["items"]:
            own = f"/results/{result['id']}"
            paths += [own, f"{own}/case", f"{own}/elements"]
            for path in (f"{own}/tensors/{name}" for name in ("actual", "expected", "a", "b")):
                if (answer := server.api.get(path)).is_success:
                    tensors[path] = tensor_id(np.load(io.BytesIO(answer.content)))
    if not first_release:
        paths += ["/projects/tests/history?case=add", "/projects/tests/acknowledgements"]
    answers = {path: server.api.get(path) for path in paths}
    kept = {path: json.loads(x.text.replace(server.url, "")) for path, x in answers.items() if x.is_success}
    return {"answers": kept, "tensors": tensors}


def change(database, script):
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)


def refuse_traces(folder, token):
    traces = "|".join(map(re.escape, [str(ROOT), sys.prefix, token, "/tmp/", "/home/"]))
    traces += rf"|\b{re.escape(socket.gethostname())}\b"
    for path in folder.rglob("*"):
        found = path.is_file() and re.search(traces.encode(), path.read_bytes())
        assert not found, f"{path} holds {found[0]}"


def write(target, program, first_release, scratch):
    token = secrets.token_urlsafe()
    options = {"env": {"ULPWATCH_ADMIN_TOKEN": token}, "program": [program]}
    with Server(scratch, "--workers", "1", "--backend", "c", "--backend", "python", **options) as server:
        facts = fill(server, first_release)
    database = server.data / "ulpwatch.db"
    # Workers are named after their host.
    change(database, "DELETE FROM workers; UPDATE results SET worker = 'worker' WHERE worker IS NOT NULL")
    with Server(scratch, "--workers", "0", **options) as server:
        facts |= record(server, first_release)
        inputs = {"a": server.upload(WRONG, "waiting"), "b": server.upload(EXPECTED + 1, "waiting")}
        facts["queued_run"] = server.submit(add_case(inputs=inputs, dims={"M": 3, "N": 4}), project="waiting")
    # Small pages, and none that is free and still holds what was deleted.
    change(database, "PRAGMA journal_mode=DELETE; PRAGMA page_size=1024; VACUUM; PRAGMA journal_mode=WAL")
    shutil.copytree(server.data / "tensors", target / "data" / "tensors")
    shutil.copy(database, target / "data")
    (target / "recorded.json").write_text(json.dumps(facts, separators=(",", ":")) + "\n")
    refuse_traces(target, token)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="The new folder's name: the number of the last migration.")
    parser.add_argument("--program", default=ULPWATCH, help="The `ulpwatch` of another environment.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(__file__).with_name(given.name), given.program, given.name == "0001", Path(temporary))

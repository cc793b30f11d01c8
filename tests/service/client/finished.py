"""Finished runs, in the form that the server gives them."""

import numpy as np

import ulpwatch
from ulpwatch.client.run_summary import CHANGE_TITLES

REPORTS = {
    "passed": ulpwatch.compare(np.ones(2), np.ones(2)).to_dict(),
    "failed": ulpwatch.compare(np.float64([1, 2.5]), np.float64([1, 2])).to_dict(),
}


def result(name, status, **more):
    error = {"kind": "compile", "message": "no such type\nat line 3"} if status == "error" else None
    labels = {"name": name, "device": "gpu", "status": status, "url": "http://server/results/1"}
    return {**labels, "report": REPORTS.get(status), "error": error, "note": None, "log": "", **more}


def change(name, message=None):
    return {**result(name, "failed"), "message": message, "acknowledgement": None}


def finished(results, **changes):
    baseline = {"id": 1, "url": "http://server/runs/1", "commit": "a" * 40, "branch": "main"}
    lists = {kind: changes.get(kind, []) for kind in CHANGE_TITLES}
    gate = {"any": "failed", "new": "failed"}
    run = {"status": "failed", "url": "http://server/runs/2", "results": results}
    return {**run, "changes": {"baseline": baseline, "gate": gate, **lists}}

"""Cases that were judged elsewhere."""

import base64
import copy
import io
import json
import zlib

import numpy as np
import pytest

import ulpwatch
from tests.server import ulpwatch as command
from ulpwatch.cases.labels import reported_checks_digest
from ulpwatch.cases.reported import ReportedCase, pack
from ulpwatch.report.summary import summarise
from ulpwatch_server.runs.schemas import RunIn

EXPECTED = np.arange(12, dtype=np.float32).reshape(3, 4)
WRONG = np.where(EXPECTED == 6, np.float32(6.5), EXPECTED)
GOOD = ulpwatch.compare(EXPECTED, EXPECTED).to_dict()
BAD = ulpwatch.compare(WRONG, EXPECTED).to_dict()
GROUP = ulpwatch.verify("add", [{"a": EXPECTED, "b": 0 * EXPECTED}] * 2, [EXPECTED, WRONG]).to_dict()
CELLS = pack(np.abs(WRONG - EXPECTED))
WHOLE = {"heatmap": CELLS, "actual": pack(WRONG), "expected": pack(EXPECTED)}
WINDOW = {"actual": pack(WRONG[1:, 2:]), "expected": pack(EXPECTED[1:, 2:]), "row": 1, "col": 2}


def post(server, *cases):
    body = json.dumps({"project": "reported", "cases": cases})
    return server.api.post("/runs", content=body, headers={"Content-Type": "application/json"})


def test_a_report_alone_is_final_at_once(server):
    run = post(server, {"name": "good", "report": GOOD}, {"name": "bad", "report": BAD}).json()
    assert run["status"] == "failed"
    results = server.results(run["id"])
    assert [(x["report"], x["judged_by"], x["device"]) for x in results.values()] == [
        (GOOD, "client", "external"),
        (BAD, "client", "external"),
    ]
    assert "judged by the client" in server.api.get(results["bad"]["url"]).text
    assert server.sql("SELECT spec FROM cases WHERE run_id = ?", run["id"]) == [('{"format": 1}',)]


def test_it_fills_the_columns_as_a_worker_does_and_keeps_its_place(server):
    tensors = {"actual": server.upload(WRONG), "expected": server.upload(EXPECTED)}
    run = server.submit({"name": "a", **tensors}, {"name": "b", "report": BAD}, {"name": "c", **tensors})
    assert [x["judged_by"] for x in server.results(run).values()] == ["worker", "client", "worker"]
    columns = "status, dtype, failures, tolerance_used, max_abs, max_rel, max_ulp, rmse, element_count"
    (row,) = server.sql(f"SELECT DISTINCT {columns} FROM results WHERE run_id = ?", run)
    assert (row[0], row[2], row[4]) == ("failed", 1, 0.5)


@pytest.mark.filterwarnings("error")
def test_a_body_is_digested_as_it_was_posted():
    cases = [
        {"name": "a", "status": "passed"},
        {"name": "b", "actual": {"values": 1}, "expected": {"values": 1}},
    ]
    body = {"project": "p", "cases": cases}
    assert RunIn.parse(body).model_dump(mode="json", exclude_unset=True) == body


def test_a_bare_status_needs_no_figures(server):
    statuses = ["passed", "failed", "unsupported", "error"]
    run = post(server, *({"name": x, "status": x.upper(), "message": f"<b>{x}"} for x in statuses)).json()
    results = server.results(run["id"])
    assert [x["status"] for x in results.values()] == statuses
    assert results["error"]["error"] == {"kind": "crash", "message": "<b>error"}
    for url in (run["url"], results["failed"]["url"]):
        assert "&lt;b&gt;failed" in server.api.get(url).text


def test_whole_evidence_can_be_read_and_downloaded(server):
    result = server.verify({"name": "x", "report": GROUP, "evidence": {"1": WHOLE}})
    path = f"/results/{result['id']}"
    assert server.get(f"{path}/elements")["actual"] == WRONG.tolist()
    assert np.array_equal(np.load(io.BytesIO(server.api.get(f"{path}/tensors/actual?part=1").content)), WRONG)
    assert [server.api.get(f"{path}/heatmap.png?part={n}").status_code for n in "01"] == [404, 200]
    assert "size=64&part=0" not in server.api.get(result["url"]).text


def test_a_window_says_that_it_is_one(server):
    path = f"/results/{server.verify({'name': 'x', 'report': BAD, 'evidence': {'': WINDOW}})['id']}"
    window = server.get(f"{path}/elements")
    assert (window["shape"], window["row"], window["col"]) == ([3, 4], 1, 2)
    assert window["error"] == [[0.5, 0], [0, 0]]
    assert window["note"] == "Only rows 1 to 2 and columns 2 to 3 were kept."
    assert server.get(f"{path}/elements", row=2, col=3)["actual"] == [[11]]
    assert window["note"] in server.api.get(f"{path}/elements?row=0").json()["detail"]
    assert "Only a window" in server.api.get(f"{path}/tensors/actual").json()["detail"]


def test_it_cannot_be_run_again(server, tmp_path):
    repro = command("repro", server.verify({"name": "x", "report": BAD})["url"], cwd=tmp_path)
    (tmp_path / "suite.toml").write_text('[[cases]]\nname = "x"\nreport.passed = true')
    for done in (repro, command("run", tmp_path / "suite.toml")):
        assert (done.returncode, "judged elsewhere" in done.stderr) == (2, True)


def with_evidence(**evidence):
    return {"report": BAD, "evidence": {"": evidence}}


BOMB = {**CELLS, "data": base64.b64encode(zlib.compress(bytes(10**7))).decode()}
STRAY = {"after": {"checked": 8, "errors": 1}}


@pytest.mark.parametrize(
    ("case", "field"),
    [
        ({"report": {**BAD, "passed": True, "status": "passed"}}, "report.passed"),
        ({"report": {**GOOD, "guards": STRAY}}, "report.passed"),
        ({"report": {**GOOD, "modified_inputs": ["a"]}}, "report.passed"),
        ({"report": {**GOOD, "parts": {"p": BAD}}}, "report.passed"),
        ({"report": {**GOOD, "passed": False}}, "report.passed"),
        ({"report": {**GOOD, "checks": [{**GOOD["checks"][0], "failures": 3}]}}, "report.checks[0].passed"),
        ({"report": {**GOOD, "checks": []}}, "report.checks"),
        ({"report": {**GOOD, "stats": {"count": 0}}}, "report.status"),
        ({"report": {**BAD, "shape": [12]}}, "report.mismatches[0].index"),
        ({"report": BAD, "status": "passed"}, "status"),
        ({"report": None}, "report"),
        ({"report": GOOD, "checks": [{"rule": "exact"}]}, "checks"),
        ({"status": "queued"}, "status"),
        ({"status": "passed", "name": "first"}, "name"),
        (with_evidence(heatmap=BOMB), "evidence[''].heatmap.data"),
        (with_evidence(heatmap=pack(-WRONG)), "evidence[''].heatmap.data"),
        (with_evidence(heatmap=pack(WRONG.T)), "evidence[''].heatmap.shape"),
        (with_evidence(**{**WINDOW, "row": 2}), "evidence[''].actual.shape"),
    ],
)
def test_a_case_that_contradicts_itself_is_refused(server, case, field):
    response = post(server, {"name": "first", "report": GOOD}, {"name": "x", **case})
    assert (response.status_code, response.json()["field"]) == (422, f"cases[1].{field}")


def test_evidence_is_limited_by_what_it_unpacks_to(server):
    zeros = np.zeros(2**18, np.float32)
    case = {
        "report": {**GOOD, "shape": [2**18]},
        "evidence": {"": dict.fromkeys(WINDOW.keys() & WHOLE, pack(zeros))},
    }
    response = post(server, *({"name": str(n), **case} for n in range(129)))
    assert "the limit is 268,435,456" in response.json()["detail"]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 1)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def test_whatever_is_accepted_can_be_shown(server):
    """Each value of a case is spoilt in turn, and those that are still accepted go into one run."""
    report = ulpwatch.verify("add", {"a": EXPECTED, "b": 0 * EXPECTED}, WRONG, print_max=1).to_dict()
    case = {"name": "x", "report": report, "params": {"k": 1}, "evidence": {"": {**WINDOW, "heatmap": CELLS}}}
    accepted = []
    for *path, last in list(places(case))[1:]:
        for odd in (None, "NaN", -1, 10**400, "\ud800", [], {"a": [1]}):
            holder = spoilt = copy.deepcopy(case)
            for key in path:
                holder = holder[key]
            holder[last] = odd
            try:
                summarise(ReportedCase.parse(spoilt).report.to_dict())
            except ulpwatch.InputError:
                continue
            accepted += [] if last == "data" else [{**spoilt, "name": str(len(accepted))}]
    run = post(server, *accepted).json()
    assert run["counts"]["failed"] == len(accepted) > 50
    server.api.get(run["url"]).raise_for_status()
    for result in server.results(run["id"]).values():
        server.api.get(result["url"]).raise_for_status()
        assert server.api.get(f"/results/{result['id']}/heatmap.png?size=16").status_code in (200, 404)


def test_a_heatmap_is_drawn_even_if_the_largest_error_is_undefined(server):
    report = ulpwatch.compare(WRONG, EXPECTED, [{"rule": "cosine", "min": 0.9}]).to_dict()
    report["stats"]["max_abs"] = "NaN"
    result = server.verify({"name": "x", "report": report, "evidence": {"": {"heatmap": CELLS}}})
    assert server.api.get(f"/results/{result['id']}/heatmap.png").status_code == 200
    assert server.sql("SELECT max_abs FROM results WHERE id = ?", result["id"]) == [(None,)]


def test_the_checks_digest_follows_what_was_asked_and_not_what_was_found():
    def digest_of(report, **more):
        return reported_checks_digest(ReportedCase.parse({"name": "x", "report": report, **more}))

    looser = ulpwatch.compare(WRONG, EXPECTED, [{"rule": "allclose", "atol": 1}]).to_dict()
    assert digest_of(GOOD) == digest_of(BAD) != digest_of(looser)
    assert digest_of(GOOD) != digest_of(GOOD, digests={"checks": "float16 sums"})
    assert digest_of(GROUP) == digest_of({**GROUP, "shows": "0"})

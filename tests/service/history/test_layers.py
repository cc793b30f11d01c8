"""A model's result on the server: its size, its `first_failure`, and the history of each layer."""

import csv

import pytest
from sqlalchemy import update

from tests.layers import DRIFTED, WRONG, blocks, model_case
from ulpwatch.cases.reported import ReportedCase
from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_KEYS, MAX_REPORTED_PARTS
from ulpwatch_server.db.tables import Part, Result

NAMES = ["norm", 'a "b" #2', "fc", "(model)"]


def post(watched, case, number=1):
    labels = {
        "commit": f"c{number}",
        "ancestors": [f"c{n}" for n in range(number - 1, 0, -1)],
        "branch": "main",
    }
    return watched.api.post("/runs", json={"project": watched.name, "cases": [case], **labels})


def result_of(watched, case):
    (result_id,) = watched.result_ids(post(watched, case).raise_for_status().json()["id"])
    return watched.get(f"/results/{result_id}")


def test_each_layer_has_its_own_verdicts_drift_and_blame(watched):
    cases = [
        model_case(NAMES),
        model_case(NAMES, {"norm": DRIFTED}),
        {"name": "port", "status": "error"},
        model_case(NAMES, {"norm": DRIFTED, NAMES[1]: WRONG}),
    ]
    runs = [post(watched, case, number).json()["id"] for number, case in enumerate(cases, start=1)]
    (change,) = watched.changes(runs[1])["drifted"]
    assert change["message"] == "It still passes, but own_error of norm rose from 1e-06 to 4e-06."
    assert change["tolerance_used"] == pytest.approx(DRIFTED / 1e-5, rel=0.02)
    assert [x["drift"] and x["drift"]["statistic"] for x in watched.history("port")["items"]] == [
        *(None, None, "own_error of norm", None)
    ]
    drifting, broken, later = (watched.history("port", part=name) for name in NAMES[:3])
    assert [
        (x["commit"], x["status"], x["drift"] and x["drift"]["statistic"]) for x in drifting["items"]
    ] == [
        ("c4", "passed", None),
        ("c2", "passed", "own_error"),
        ("c1", "passed", None),
    ]
    assert drifting["items"][1]["drift"]["factor"] == pytest.approx(4, rel=0.01)
    assert [broken[key] for key in ("first_bad", "untested", "last_good")] == ["c4", ["c3"], "c2"]
    assert (later["first_bad"], [x["drift"] for x in later["items"]]) == (None, [None] * 3)
    address = f"http://testserver/projects/{watched.name}/history.csv"
    table = watched.api.get(address, params={"case": "port", "part": "fc"}).text
    newest = next(csv.DictReader(table.splitlines()))
    assert (newest["part"], newest["url"][-8:]) == ("fc", "?part=fc")
    errors = [float(newest[key]) for key in ("own_error", "accumulated_error")]
    assert errors == pytest.approx([1e-6, 0.08], rel=0.01)
    unknown = watched.api.get(f"/projects/{watched.name}/history", params={"case": "port", "part": "fc2"})
    assert (unknown.status_code, unknown.json()["detail"]) == (404, "No result of port has a part 'fc2'.")


def test_the_project_lists_a_layers_drift_also_across_a_break(watched):
    cases = [model_case(NAMES), model_case(NAMES, {"norm": DRIFTED}), model_case(NAMES, {"fc": WRONG})]
    cases.append(model_case(NAMES, {"norm": DRIFTED, "fc": DRIFTED}))
    for number, case in enumerate(cases, start=1):
        run = post(watched, case, number).json()["id"]
        lately = watched.words(f"/projects/{watched.name}")
        assert ("own_error of norm rose" in lately) == (number > 1)
    assert "own_error of fc rose" in lately
    assert watched.lists(run) == {"fixed": "port", "drifted": "port"}


def test_a_layer_with_one_output_does_not_drift_by_chance(watched):
    for number, errors in enumerate([{}, {"fc": DRIFTED}], start=1):
        case = model_case(NAMES, errors)
        run = post(watched, case, number).json()["id"]
    assert watched.lists(run) == {"drifted": "port"}
    with watched.service.database.writing() as session:
        results = watched.result_ids(run)
        session.execute(update(Part).where(Part.result_id.in_(results)).values(element_count=1))
    assert watched.lists(run) == {}


def test_a_fix_counts_though_the_layer_then_has_another_rule(watched):
    broken = model_case(NAMES, {"fc": WRONG})
    broken["report"]["parts"]["fc"]["checks"][0] |= {"rule": "exact", "params": {}}
    post(watched, broken).raise_for_status()
    assert watched.lists(post(watched, model_case(NAMES), 2).json()["id"]) == {"fixed": "port"}


@pytest.mark.parametrize(
    ("errors", "claim"), [({}, "fc"), ({"norm": WRONG, "fc": WRONG}, "fc"), ({"fc": WRONG}, None)]
)
def test_a_first_failure_that_contradicts_the_parts_is_refused(watched, errors, claim):
    case = model_case(NAMES, errors)
    case["report"]["first_failure"] = claim
    refused = post(watched, case)
    assert (refused.status_code, "first_failure" in refused.text) == (422, True)
    del case["report"]["first_failure"]
    assert result_of(watched, case)["report"]["first_failure"] == next(iter(errors), None)


def test_a_report_that_was_stored_without_the_keys_for_layers_still_opens(watched):
    result = result_of(watched, model_case(NAMES, {"fc": WRONG}))
    for report in (result["report"], *result["report"]["parts"].values()):
        del report["layer"], report["first_failure"]
    with watched.service.database.writing() as session:
        session.execute(update(Result).filter_by(id=result["id"]).values(report=result["report"]))
    assert "Parts PartVerdict" in watched.words(f"/results/{result['id']}")


def test_a_model_may_have_more_parts_than_other_objects_have_keys():
    case = model_case(blocks(MAX_KEYS // 4))
    assert len(case["report"]["parts"]) > MAX_KEYS
    case["report"]["parts"] = dict.fromkeys(map(str, range(MAX_REPORTED_PARTS + 1)), 0)
    with pytest.raises(InputError, match=r"report\.parts: an object has at most 10,000 keys"):
        ReportedCase.parse(case)

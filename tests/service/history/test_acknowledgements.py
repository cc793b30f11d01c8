import pytest

from tests.service.history.projects import erred, failed, passed


def marks(watched):
    return [item["commit"] for item in watched.history()["items"] if item["acknowledgement"]]


def test_a_known_failure_passes_the_gate_until_it_is_withdrawn(watched):
    _, run = watched.chain(passed(), failed())
    response = watched.acknowledge(run, link="https://example.com/7", author="the kernel team")
    record = response.json()
    assert (response.status_code, record["name"], record["token"]) == (201, "k", "admin")
    changes = watched.changes(run)
    assert changes["gate"] == {"any": "failed", "new": "passed"}
    assert changes["new_failures"][0]["acknowledgement"] == record
    assert watched.gate(watched.run("c2", erred("infrastructure"))) == "error"
    withdrawn = watched.api.delete(f"/acknowledgements/{record['id']}").json()
    assert withdrawn["withdrawn_at"]
    assert watched.gate(run) == "failed"
    assert watched.get(f"/projects/{watched.name}/acknowledgements")["items"] == [withdrawn]


def test_a_known_failure_covers_one_stretch_of_failures(watched):
    runs = watched.chain(failed(), passed(), failed(), failed(), failed(), passed(), failed())
    watched.acknowledge(runs[3])
    assert marks(watched) == ["c5", "c4", "c3"]
    assert watched.gate(runs[-1]) == "failed"
    assert watched.gate(watched.run("x c6", failed(), branch="side")) == "failed"


def test_a_pass_on_a_branch_does_not_end_a_known_failure(watched):
    (run,) = watched.chain(failed())
    watched.acknowledge(run)
    watched.run("x c1", branch="side")
    assert watched.gate(watched.run("y x", failed(), branch="side")) == "passed"


def test_a_failure_known_on_a_branch_follows_it_to_main_until_main_passes(watched):
    watched.chain(passed())
    watched.acknowledge(watched.run("x c1", failed(), branch="side"))
    assert watched.gate(watched.run("c2 c1", failed())) == "passed"
    watched.run("c3 c2")
    assert watched.gate(watched.run("c4 c3", failed())) == "failed"


def test_a_failure_known_on_a_branch_outlasts_what_main_does_meanwhile(watched):
    watched.chain(passed())
    watched.acknowledge(watched.run("x c1", failed(), branch="side"))
    runs = [
        watched.run(commits, result) for commits, result in [("c2 c1", failed(40.0)), ("c3 c2", passed())]
    ]
    runs.append(watched.run("m", failed(), labels={"parents": {"m": ["c3", "x"]}}))
    assert list(map(watched.gate, runs)) == ["failed", "passed", "passed"]


def test_a_failure_known_on_a_branch_ends_when_that_branch_passes(watched):
    watched.chain(passed())
    watched.acknowledge(watched.run("x c1", failed(), branch="side"))
    watched.run("y x", branch="side")
    assert watched.gate(watched.run("z y", failed(), branch="side")) == "failed"
    assert watched.gate(watched.run("c2 c1", failed())) == "failed"


def test_an_inherited_failure_that_was_marked_on_a_branch_ends_with_mains_fix(watched):
    watched.chain(failed())
    watched.acknowledge(watched.run("x c1", failed(), branch="side"))
    watched.run("c2 c1")
    assert watched.gate(watched.run("c3 c2", failed())) == "failed"


def test_a_known_failure_excuses_no_other_break(watched):
    watched.chain(passed())
    watched.acknowledge(watched.run("x c1", failed(0.5), branch="side"))
    assert watched.gate(watched.run("y c1", failed(40.0), branch="unrelated")) == "failed"
    assert watched.gate(watched.run("z x", erred("compile"), branch="side")) == "error"


def test_a_repeated_acknowledgement_is_recorded_once(watched):
    (run,) = watched.chain(failed())
    first = watched.acknowledge(run).json()
    assert watched.acknowledge(run).json() == first
    watched.api.delete(f"/acknowledgements/{first['id']}")
    again, other = watched.acknowledge(run).json(), watched.acknowledge(run, note="More.").json()
    assert first["id"] < again["id"] < other["id"]


def test_a_drift_between_two_pushes_can_be_accepted(watched):
    watched.chain(passed(4e-6))
    watched.run("x c1", passed(1e-6), branch="side", labels={"pull_request": 7})
    second = watched.run("y x", passed(4e-6), branch="side", labels={"pull_request": 7})
    assert watched.lists(second) == {}
    assert watched.acknowledge(second, "accepted_drift").status_code == 201


def test_an_accepted_drift_marks_that_rise_and_no_other(watched):
    watched.chain(passed())
    watched.acknowledge(watched.run("x c1", passed(4e-6), branch="side"), "accepted_drift")
    assert watched.changes(watched.run("x", passed(4e-6), branch="side"))["drifted"][0]["acknowledgement"]
    watched.run("c2 c1", passed(4e-6))
    further = watched.run("c3 c2", passed(9e-6))
    assert watched.changes(further)["drifted"][0]["acknowledgement"] is None
    assert watched.gate(watched.run("c4 c3", failed())) == "failed"
    assert marks(watched) == ["c2"]


@pytest.mark.parametrize(
    ("result", "body", "field"),
    [
        (passed(), {}, "kind"),
        (passed(), {"kind": "accepted_drift"}, "kind"),
        (erred("infrastructure"), {}, "kind"),
        (failed(), {"kind": "accepted_drift"}, "kind"),
        (failed(), {"note": " "}, "note"),
        (failed(), {"note": "a\0"}, "note"),
        (failed(), {"link": "javascript:alert(1)"}, "link"),
    ],
)
def test_a_senseless_acknowledgement_is_refused(watched, result, body, field):
    response = watched.acknowledge(watched.run("a", result), **body)
    assert (response.status_code, response.json()["field"]) == (422, field)
    assert watched.get(f"/projects/{watched.name}/acknowledgements")["items"] == []


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/results/999999/acknowledgements", {"kind": "known_failure", "note": "Why."}),
        ("DELETE", "/acknowledgements/999999", None),
        ("PATCH", "/projects/absent", {"default_branch": "main"}),
    ],
)
def test_writes_need_the_token_and_something_to_change(idle_api, method, path, body):
    assert idle_api.request(method, path, json=body, headers={"Authorization": ""}).status_code == 401
    assert idle_api.request(method, path, json=body).status_code == 404

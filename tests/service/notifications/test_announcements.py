"""Which runs speak, and what they say. The messages are read from the queue, and none is sent."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from sqlalchemy import delete, select

from tests.service.history.projects import Watched, erred, failed, only, passed
from tests.service.notifications.conftest import on_each_stack, subscribe
from ulpwatch_server.db.tables import Delivery
from ulpwatch_server.history import state
from ulpwatch_server.notifications import announcements
from ulpwatch_server.notifications.delivery import announce
from ulpwatch_server.notifications.messages import MAX_BODY_LENGTH, as_text

URL = "json://127.0.0.1/never-sent"


class Listener(Watched):
    def subscribe(self, *urls):
        subscribe(self.service, self.name, *urls)

    def messages(self):
        """Those since the last call."""
        announce(self.service.database)
        with self.service.database.writing() as session:
            found = session.scalars(select(Delivery).order_by(Delivery.id)).all()
            session.execute(delete(Delivery))
            return found

    def heard(self):
        """As in "broke c2"."""
        return [f"{x.title.split(' ', 2)[2]} {x.body.split()[1].strip(':')}" for x in self.messages()]


@pytest.fixture
def project(idle_api):
    listener = Listener(idle_api)
    listener.subscribe(URL)
    yield listener
    listener.subscribe()


@on_each_stack
def test_each_change_is_told_once_however_late_the_runs_are_looked_at(project):
    project.chain(passed(), failed(), failed(), passed(), passed(4e-6), passed(4e-6))
    with ThreadPoolExecutor(3) as servers:
        list(servers.map(announce, [project.service.database] * 3))
    assert project.heard() == ["broke c2", "recovered c4", "drifted c5"]
    assert project.heard() == []


def test_reruns_late_runs_and_bisection_repeat_nothing(project):
    *_, broken = project.chain(passed(), None, None, failed())
    assert project.heard() == ["broke c4"]
    project.rerun(broken, k=passed())
    project.rerun(broken, k=failed(50))
    project.rerun(broken, k=erred("crash"))
    project.run("c2 c1", passed(1e-3))
    project.run("c3 c2", failed())
    assert project.heard() == []
    drifted = project.run("c5 c4", passed(1e-2))
    project.rerun(drifted, k=passed(1.1e-2))
    (message,) = project.messages()
    assert "Fixed: 1" in message.body
    assert "max_abs rose from 0.001 to 0.01" in message.body
    project.rerun(drifted, k=failed())
    assert project.heard() == ["broke c5"]


def test_only_commits_of_the_default_branch_speak(project):
    project.run("c1")
    project.run("b1 c1", failed(), branch="feature")
    project.run("c1", failed(), branch="feature")
    project.run("p1 c1", failed(), labels={"pull_request": 7})
    project.run("", failed(), labels={"builds_on": "c1"})
    project.run("", failed())
    project.run("c1", erred("infrastructure"))
    project.run("c2 c1", only("cancelled"))
    project.run("c3 c2", only("unsupported"))
    assert project.heard() == []
    project.run("c4 c3", erred("compile"))
    (message,) = project.messages()
    assert "compile: It went wrong." in message.body


@on_each_stack
def test_a_run_speaks_when_it_has_finished_and_holds_up_no_other(project):
    project.run("c1", a=passed(), b=passed())
    project.run("c1", device="gpu", a=passed(), b=passed())
    slow = project.run("c2 c1", device="gpu", a=failed(), b=only("running"))
    project.run("c3 c2", a=failed(), b=passed())
    assert project.heard() == ["broke c3"]
    project._finish(slow, {"b": failed()})
    (message,) = project.messages()
    assert "a on gpu, b on gpu" in message.body
    assert message.body.endswith("Still failing: 1")
    project.run("c4 c3", a=passed(), b=passed())
    project.run("c4 c3", device="gpu", a=passed(), b=passed())
    assert project.heard() == ["partly recovered c4", "recovered c4"]


def test_commits_that_report_out_of_order_tell_of_a_change_once(project):
    project.run("c1", a=passed(), b=passed())
    project.run("c3 c2 c1", a=failed(), b=passed(4e-6))
    project.run("c2 c1", a=failed(), b=passed(4e-6))
    project.run("c4 c3", a=failed(), b=passed(4e-6))
    (message,) = project.messages()
    assert "New failures: 1" in message.body
    assert "Drifted: 1" in message.body


def test_a_force_push_tells_only_what_it_changed(project):
    project.run("c1", a=passed(), b=passed())
    project.run("c2 c1", a=failed(), b=passed(4e-6))
    assert project.heard() == ["broke c2"]
    project.run("d2 c1", a=failed(), b=passed(4e-6), labels={"replaces": ["c2"]})
    assert project.heard() == []
    project.run("c1", a=passed(0.9e-6), b=passed(), labels={"replaces": ["d2"]})
    assert project.heard() == ["recovered c1"]


def test_a_failure_speaks_again_only_if_it_is_another_or_far_worse(project):
    project.chain(failed(), failed(0.6), erred("compile"), failed(0.6), failed(60))
    assert project.heard() == ["broke c1", "broke c3", "broke c5"]


@on_each_stack
def test_a_removed_failure_is_told_once_and_so_is_its_return(project):
    def run(number, **results):
        return project.run(f"c{number} c{number - 1}", labels={"suite": "all"}, a=passed(), **results)

    run(1, b=failed(), c=failed(), d=passed())
    run(2, b=failed(), c=only("unsupported"))
    assert project.heard() == ["broke c1"]
    last = run(3, b=failed())
    run(4)
    run(5)
    partly, wholly = project.messages()
    assert (partly.title.endswith("main partly recovered"), wholly.kind) == (True, "success")
    assert "Removed: 1\n- b on" in wholly.body
    assert wholly.body.endswith(f"/results/{project.result_ids(last)[1]}")
    run(6, c=passed())
    run(7, b=failed())
    run(8, b=failed())
    run(9)
    assert project.heard() == ["broke c7", "recovered c9"]


def test_a_failure_that_its_own_job_has_yet_to_report_is_not_removed(project):
    project.run("c1", labels={"suite": "slow"}, a=failed())
    project.run("c2 c1", labels={"suite": "quick"}, b=passed())
    project.run("c2 c1", labels={"suite": "slow"}, a=only("cancelled"))
    assert project.heard() == ["broke c1"]


@pytest.mark.parametrize("labels", [{}, {"suite": "all"}])
def test_a_failure_is_not_removed_until_every_shard_has_run(project, labels):
    project.run("c1", labels=labels, a=passed(), b=passed(), c=failed())
    project.run("c1", labels=labels, d=passed(), e=passed())
    assert project.heard() == ["broke c1"]
    # A new case pushes the failing one into the other shard.
    project.run("c2 c1", labels=labels, a=passed(), ab=passed(), b=passed())
    project.run("c2 c1", labels=labels, c=failed(), d=passed(), e=passed())
    project.run("c3 c2", labels=labels, a=passed(), ab=passed(), b=passed())
    assert project.heard() == []
    project.run("c3 c2", labels=labels, d=passed(), e=passed(), f=passed())
    assert project.heard() == ["recovered c3"]


def test_a_failure_does_not_recover_between_the_runs_of_a_rare_job(project, monkeypatch):
    monkeypatch.setattr(state, "REVISIONS_READ", 2)
    project.run("c1", labels={"suite": "weekly"}, a=failed())
    for number in (2, 3, 4):
        project.run(f"c{number} c{number - 1}", labels={"suite": "quick"}, b=passed())
    project.run("c4 c3", labels={"suite": "weekly"}, a=failed())
    assert project.heard() == ["broke c1"]


def test_a_force_push_removes_the_failing_case_that_it_drops(project):
    project.run("c1", a=passed())
    project.run("c2 c1", a=passed(), b=failed())
    assert project.heard() == ["broke c2"]
    project.run("d2 c1", a=passed(), labels={"replaces": ["c2"]})
    assert project.heard() == ["recovered d2"]


def test_a_known_failure_is_silent(project):
    project.run("c1")
    assert project.acknowledge(project.run("b1 c1", failed(), branch="feature")).is_success
    project.run("b1 c1", failed())
    assert project.heard() == []


def test_what_came_before_the_addresses_or_the_default_branch_is_no_news(project):
    project.subscribe()
    project.chain(passed(), failed())
    project.run("r1 c1", failed(), branch="release")
    project.subscribe(URL)
    project.run("c3 c2", failed())
    assert project.heard() == []
    project.run("c4 c3")
    assert project.heard() == ["recovered c4"]
    project.api.patch(f"/projects/{project.name}", json={"default_branch": "release"}).raise_for_status()
    project.run("r2 r1", failed(), branch="release")
    assert project.heard() == []


@on_each_stack
def test_imported_history_is_silent(project, monkeypatch):
    monkeypatch.setattr(announcements, "IMPORT_PAUSE", timedelta(hours=1))
    for number, result in enumerate([passed(), failed(), passed(4e-6), failed(), passed(4e-6)], start=1):
        project.run(f"c{number} c{number - 1}", result, at=number)
        assert project.heard() == []
    monkeypatch.setattr(announcements, "IMPORT_PAUSE", timedelta())
    assert project.heard() == []
    project.run("c7 c6 c5", failed(), at=7)
    assert project.heard() == ["broke c7"]
    project.run("c2", failed(), device="retired")
    project.run("c8 c7", failed())
    project.run("c7", failed(), device="undated")
    assert project.heard() == []


def test_many_changes_are_one_short_message_with_each_cause(project):
    names = [f"matmul[M={size},dtype=float32]" for size in range(60)]
    project.run("c1", **dict.fromkeys(names, passed()))
    tail = failed() | {"cause": "tail", "headline": "The last column is wrong. " * 15}
    results = dict.fromkeys(names[:30], tail) | dict.fromkeys(names[30:], passed(1e-5))
    crash = erred("crash") | {"error_message": "Traceback (most recent call last):\n  File\nKeyError: 3\n"}
    run_id = project.run("c2 c1", **results | {names[29]: crash})
    (message,) = project.messages()
    assert (message.title, message.kind) == (f"{project.name}: main broke", "failure")
    assert len(message.body) <= MAX_BODY_LENGTH
    assert message.body.startswith(
        f"Commit c2: http://lab/runs/{run_id}\n\nNew failures: 30\n- {names[0]} on"
    )
    for part in ("and 26 more\n  tail: The last column", "crash: KeyError: 3", "Drifted: 30"):
        assert part in message.body
    assert f"http://lab/results/{project.result_ids(run_id)[0]}\n" in message.body


def test_users_text_mentions_nobody_and_holds_no_markup(project):
    text = "@everyone <!channel> <b>*x*</b> `y` [z](http://a.test) _i_ ~s~ ||h|| &lt;"
    labels = {"default_branch": text}
    result = failed() | {"cause": text, "headline": text}
    project.run("@here", branch=text, device=text, labels=labels, **{text: result})
    (message,) = project.messages()
    said = (message.title + message.body).replace("http://lab/", "")
    assert [mark for mark in (*"@<>*`_~|&", "](", "://") if mark in said] == []
    assert "everyone" in message.title
    usual = "tests/test_gemm.py::test_tail[M=3,K=4-float8_e4m3fn] #2"
    assert as_text(usual, 100) == usual

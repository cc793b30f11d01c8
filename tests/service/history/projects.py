"""A project whose runs are really submitted, and whose results the test fills in as a worker would."""

import html
import itertools
import re
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

from sqlalchemy import update

from ulpwatch_server.db.tables import Result
from ulpwatch_server.runs.schemas import RunIn
from ulpwatch_server.runs.submit import submit_run

_numbers = itertools.count()


def judged(status, error, **digests):
    columns = {"status": status, "max_abs": error, "rmse": error, "element_count": 4096}
    digests = {"inputs": "seeded", "output": f"{status} {error}", **digests}
    report = {"passed": status == "passed", "stats": {"max_abs": error}}
    return {**columns, "report": report, **{f"{name}_digest": value for name, value in digests.items()}}


def passed(error=1e-6, **digests):
    return judged("passed", error, **digests)


def failed(error=0.5, **digests):
    return judged("failed", error, **digests)


def erred(kind):
    return {"status": "error", "error_kind": kind, "error_message": "It went wrong."}


def only(status):
    return {"status": status}


def day(number):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number)


def words_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", response.raise_for_status().text)).split())


class Watched:
    def __init__(self, api):
        self.api, self.name = api, f"project-{next(_numbers)}"
        self.service = api.app.state.service

    def run(self, commits="", result=None, *, branch="main", at=None, device=None, labels=None, **results):
        """`commits` is the commit and then its ancestors. `result` is that of the case `k`."""
        results = results or {"k": result or passed()}
        commit, *ancestors = commits.split() or [None]
        tensors = {"actual": {"values": [1.0]}, "expected": {"values": [1.0]}}
        body = {
            "project": self.name,
            "commit": commit,
            "ancestors": ancestors,
            "branch": branch,
            "device": device,
            "committed_at": None if at is None else day(at),
            "cases": [{"name": name, **tensors} for name in results],
            **(labels or {}),
        }
        run, _ = submit_run(self.service, RunIn.parse(body))
        return self._finish(run.id, results)

    def rerun(self, run_id, **results):
        return self._finish(self.api.post(f"/runs/{run_id}/rerun").raise_for_status().json()["id"], results)

    def _finish(self, run_id, results):
        with self.service.database.writing() as session:
            for name, columns in results.items():
                session.execute(update(Result).filter_by(run_id=run_id, name=name).values(columns))
        return run_id

    def chain(self, *results):
        """One run each for the commits c1, c2 and so on of main. None leaves a commit untested."""
        return [
            result and self.run(" ".join(f"c{n}" for n in range(number, 0, -1)), result)
            for number, result in enumerate(results, start=1)
        ]

    def get(self, path, **query):
        response = self.api.get(path, params=query)
        assert response.status_code == 200, response.text
        return response.json()

    def history(self, case="k", **query):
        return self.get(f"/projects/{self.name}/history", case=case, **query)

    def commits(self, **query):
        return " ".join(item["commit"] for item in self.history(**query)["items"])

    def blame(self, **query):
        history = self.history(**query)
        return history["first_bad"], history["last_good"], history["untested"]

    def changes(self, run_id):
        return self.get(f"/runs/{run_id}/changes")

    def lists(self, run_id):
        """The names in each list that has any."""
        lists = {key: value for key, value in self.changes(run_id).items() if isinstance(value, list)}
        return {key: " ".join(item["name"] for item in items) for key, items in lists.items() if items}

    def baseline(self, run_id):
        baseline = self.changes(run_id)["baseline"]
        return baseline and baseline["commit"]

    def gate(self, run_id):
        return self.changes(run_id)["gate"]["new"]

    def words(self, path, **query):
        return words_of(self.api.get(f"http://testserver{path}", params=query))

    def badge(self, **query):
        given = {key: value for key, value in query.items() if value}
        picture = self.api.get(f"/projects/{self.name}/badge.svg", params=given).raise_for_status().text
        return ElementTree.fromstring(picture).findall(".//{*}text")[1].text

    def acknowledge(self, run_id, kind="known_failure", **body):
        (result_id,) = self.result_ids(run_id)
        body = {"kind": kind, "note": "See the tracker.", **body}
        return self.api.post(f"/results/{result_id}/acknowledgements", json=body)

    def result_ids(self, run_id):
        return [result["id"] for result in self.get(f"/runs/{run_id}/results")["items"]]

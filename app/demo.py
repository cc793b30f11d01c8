"""The run that `serve --demo` queues: the example suite, like any other run."""

from importlib.resources import files
from pathlib import Path

from app.runs.schemas import RunIn
from app.runs.submit import submit_run
from app.service import Service
from ulpwatch.cases.suite import read_suite


def queue_demo(service: Service) -> int:
    suite = read_suite(Path(str(files("app.examples"))) / "demo.toml")
    run, jobs = submit_run(service, RunIn.parse({"project": suite.project, "cases": suite.cases}))
    service.broker.wake(jobs)
    return run.id

"""The JSON of a posted run and of its status, and the examples that the OpenAPI document shows."""

from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from fastapi.openapi.models import Example
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from sqlalchemy.orm import Session

from ulpwatch.cases.reported import PostedCase
from ulpwatch.cases.run_plan import parse_within_limits
from ulpwatch.cases.schema import RunLabels
from ulpwatch.errors import InputError
from ulpwatch.limits import MAX_COMMITS_LISTED, MAX_RESULTS_PER_RUN, MAX_TESTS_PER_RUN
from ulpwatch.validation import Label
from ulpwatch_server.db.lookups import Tally
from ulpwatch_server.db.tables import Run
from ulpwatch_server.runs.audit import AuditIn
from ulpwatch_server.web.dependencies import WebLink
from ulpwatch_server.workers.queues import unserved_queues

_MAX_ANCESTORS = 5000
_MAX_PARENTS = 10_000

Commits = Annotated[list[Label], Field(max_length=MAX_COMMITS_LISTED)]


def _in_utc(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise InputError("expected a time from 1970 on")
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


class RunIn(RunLabels):
    # FastAPI warns about a body whose validator is built late.
    model_config = ConfigDict(defer_build=False)

    ancestors: Annotated[list[Label], Field(max_length=_MAX_ANCESTORS)] | None = Field(
        None, description="First parents, nearest first."
    )
    parents: Annotated[dict[Label, Commits], Field(max_length=_MAX_ANCESTORS)] | None = Field(
        None, description="For the commit and any of its ancestors, all the parents, in git's order."
    )
    builds_on: Label | None = Field(
        None, description="The target of a trial merge, or the commit beneath uncommitted changes."
    )
    replaces: Commits | None = Field(
        None, description="Tips that a reset or force push took from the branch."
    )
    suite: Label | None = Field(None, description="Names a suite that was run whole.")
    tests: Annotated[dict[Label, Literal["passed", "xfailed"]], Field(max_length=MAX_TESTS_PER_RUN)] = Field(
        default_factory=dict, description="Each gets a result if it has none in the run, but has a history."
    )
    audit: AuditIn | None = Field(None, description="The weakest tests, as `pytest --ulpwatch` ranks them.")
    committed_at: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    pull_request: Annotated[Label, BeforeValidator(_number_as_text)] | None = None
    build_url: WebLink | None = Field(None, description="The CI job that posted this run.")
    default_branch: Label | None = Field(None, description="Adopted by a project that has none yet.")
    cases: Annotated[
        list[PostedCase], Field(max_length=MAX_RESULTS_PER_RUN), BeforeValidator(parse_within_limits)
    ]

    @model_validator(mode="after")
    def _history_has_a_commit(self) -> Self:
        if self.commit is None and (self.ancestors or self.committed_at):
            raise InputError("`ancestors` and `committed_at` describe a commit, so give one", "commit")
        if self.commit is None and (self.replaces or (self.parents and not self.builds_on)):
            raise InputError("`parents` and `replaces` describe a commit, so give one", "commit")
        if sum(map(len, (self.parents or {}).values())) > _MAX_PARENTS:
            raise InputError(f"expected at most {_MAX_PARENTS:,} parents in all", "parents")
        return self


class RunOut(BaseModel):
    id: int
    url: str
    status: Literal["queued", "running", "cancelled", "failed", "error", "passed"]
    counts: dict[str, int] = Field(description="The number of results with each status.")
    waiting_for: list[str] = Field(description="The workers that queued cases need, and that are not online.")
    project: str
    commit: str | None
    branch: str | None
    device: str | None
    pull_request: str | None
    build_url: str | None
    created_at: datetime

    @classmethod
    def of(cls, run: Run, tally: Tally, base_url: str, session: Session) -> Self:
        return cls.model_validate(
            {
                "id": run.id,
                "url": f"{base_url}/runs/{run.id}",
                "status": tally.status,
                "counts": tally.counts,
                "waiting_for": list(unserved_queues(session, run.id).values())
                if tally.counts["queued"]
                else [],
                "project": run.project.name,
                "commit": run.commit and run.commit.sha,
                "branch": run.branch,
                "device": run.device,
                "pull_request": run.pull_request,
                "build_url": run.build_url,
                "created_at": run.created_at,
            }
        )


_ADD = """void add(const float *a, const float *b, float *out, int n) {
    for (int i = 0; i < n; i++) out[i] = a[i] + b[i];
}
"""

# A test posts each of these.
RUN_EXAMPLES = {
    "kernel": Example(
        summary="A C kernel, swept over two sizes",
        value={
            "project": "hello",
            "commit": "9fceb02",
            "branch": "main",
            "cases": [
                {
                    "name": "add",
                    "op": "add",
                    "dims": {"N": [7, 1000]},
                    "inputs": {"a": {"shape": ["N"]}, "b": {"shape": ["N"]}},
                    "kernel": {
                        "backend": "c",
                        "source": _ADD,
                        "entry": "add",
                        "args": ["a", "b", "out", "N"],
                    },
                }
            ],
        },
    ),
    "judged": Example(
        summary="Verdicts that were reached elsewhere",
        description="With figures, put a report's `to_dict()` as `report` in place of `status`.",
        value={
            "project": "hello",
            "cases": [
                {"name": "add_f16", "status": "passed"},
                {"name": "add_f8", "status": "passed", "message": "Checked on the simulator."},
            ],
        },
    ),
    "tensors": Example(
        summary="An output that was computed elsewhere",
        description='For an uploaded tensor, put `{"tensor": id}` in place of `{"values": ...}`.',
        value={
            "project": "hello",
            "cases": [
                {
                    "name": "simulator",
                    "actual": {"values": [[1.0, 2.0], [3.0, 4.0000005]]},
                    "expected": {"values": [[1.0, 2.0], [3.0, 4.0]]},
                    "checks": [{"rule": "ulp", "max": 2}],
                }
            ],
        },
    ),
}

"""The list of workers, as JSON and as a page."""

from datetime import datetime

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, ConfigDict

from ulpwatch.sandbox.policy import Isolation
from ulpwatch_server.web.dependencies import Page, SessionDep, render
from ulpwatch_server.workers.queues import all_workers, unserved_queues

reads = APIRouter()
router = APIRouter()


class DeviceOut(BaseModel):
    route: str
    works: bool
    detail: str


class WorkerOut(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    name: str
    host: str
    online: bool
    slots: int
    labels: list[str]
    devices: list[DeviceOut]
    isolation: Isolation
    started_at: datetime


@reads.get("/workers")
def read_workers(session: SessionDep) -> Page[WorkerOut]:
    """Every worker, with what its probes found and what its kernels run under."""
    return Page(items=[WorkerOut.model_validate(worker) for worker in all_workers(session)], next=None)


@router.get("/workers")
def workers_page(session: SessionDep) -> HTMLResponse:
    return render("workers.html", workers=all_workers(session), unserved=unserved_queues(session))

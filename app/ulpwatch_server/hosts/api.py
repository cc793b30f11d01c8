from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from ulpwatch.sandbox.policy import Isolation
from ulpwatch_server.hosts.queries import all_workers
from ulpwatch_server.web import Page, Reading

reads = APIRouter()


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
def read_workers(session: Reading) -> Page[WorkerOut]:
    """Every worker, with what its probes found and what its kernels run under."""
    return Page(items=[WorkerOut.model_validate(worker) for worker in all_workers(session)], next=None)

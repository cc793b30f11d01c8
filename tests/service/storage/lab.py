"""A service in this process, whose data a test can make old."""

import os
from datetime import timedelta

import numpy as np
import sqlalchemy as sa
from fastapi.testclient import TestClient

from tests.projects import LOOP, PLUS, C
from tests.server import npy
from tests.slots import local_slot
from ulpwatch.tensors.identity import tensor_id
from ulpwatch_server.db.engine import now
from ulpwatch_server.db.tables import Result, StoredTensor, TensorUse
from ulpwatch_server.main import create_app
from ulpwatch_server.retention.pruning import prune
from ulpwatch_server.service import Service
from ulpwatch_server.settings import Settings


def values(seed, shape=(8, 8)):
    return np.random.default_rng(seed).random(shape, np.float32)


class Lab:
    def __init__(self, service):
        self.service = service
        app = create_app(service)
        headers = {"Authorization": f"Bearer {app.state.admin_token}"}
        self.http = TestClient(app, base_url="http://localhost", headers=headers)

    def get(self, path):
        return self.http.get(f"/api/v1{path}")

    def head(self, tensor, project="p"):
        return self.http.head(f"/api/v1/tensors/{tensor_id(tensor)}?project={project}").status_code

    def upload(self, tensor, project="p"):
        answer = self.http.post(f"/api/v1/tensors?project={project}", content=npy(tensor))
        return {"tensor": answer.raise_for_status().json()["id"]}

    def pair(self, actual, expected, project="p"):
        tensors = {"actual": self.upload(actual, project), "expected": self.upload(expected, project)}
        return {"name": "pair", **tensors}

    def project_case(self):
        """A graph whose one node is a C file, with the id of that upload."""
        file = self.upload(np.frombuffer((PLUS + LOOP).encode(), np.uint8))
        kernel = {**C, "args": ["a", "b", "out", 4], "sources": ["k.c"], "files": [{"path": "k.c", **file}]}
        node = {"name": "n", "op": "add", "inputs": {"a": "x", "b": "x"}, "kernel": kernel}
        return {"name": "project", "inputs": {"x": {"shape": [4]}}, "nodes": [node]}, file["tensor"]

    def post(self, case, project="p"):
        return self.http.post("/api/v1/runs", json={"project": project, "cases": [case]})

    def work(self):
        with self.service.database.reading() as session:
            queued = session.execute(
                sa.select(Result.run_id, Result.id).where(Result.status == "queued")
            ).all()
        for run_id, result_id in queued:
            local_slot(self.service).verify_batch(run_id, [result_id])

    def verify(self, case, project="p"):
        run = self.post(case, project).raise_for_status().json()
        self.work()
        return self.get(f"/runs/{run['id']}/results").json()["items"][0]

    def age(self):
        """Two hours pass."""
        step = timedelta(hours=2)
        with self.service.database.writing() as session:
            for use in session.scalars(sa.select(TensorUse)):
                use.used_at -= step
            for claim in session.scalars(sa.select(StoredTensor)):
                claim.created_at -= step
        for path in self.service.settings.data.glob("tensors/*/*"):
            os.utime(path, ((now() - step).timestamp(),) * 2)

    def files(self):
        return dict(self.service.store.listing())

    def prune(self, budget=0, **options):
        self.service.settings.retention_bytes = budget
        return {file.id for file in prune(self.service, **options).files}


def lab_on(data, storage_url=None):
    service = Service(Settings(data=data, storage_url=storage_url))
    service.prepare()
    return Lab(service)

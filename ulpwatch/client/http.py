"""The calls that the commands make to a server."""

import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import httpx

from ulpwatch.client.local import TOKEN_FILE, is_loopback
from ulpwatch.errors import InputError, ServerError
from ulpwatch.jsonable import Json
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import read_tensor
from ulpwatch.tensors.identity import canonical_bytes
from ulpwatch.tensors.layout import TensorType

_RETRY_DELAYS_S = (0.2, 0.5, 1.0, 2.0)
_PASSING_FAULTS = (502, 503, 504)


class Client:
    def __init__(self, server: str, data_folder: Path | None = None) -> None:
        """A client that will write gives the data folder, in which a local server keeps its token."""
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
        except httpx.InvalidURL as error:
            raise InputError(f"{server!r} is not a URL: {error}", "--server") from None
        self.server = str(url).rstrip("/")
        local = is_loopback(url.host)
        token = os.environ.get("ULPWATCH_TOKEN", "").strip()
        # This host's token is never sent to another.
        if not token and local and data_folder and (data_folder / TOKEN_FILE).is_file():
            token = (data_folder / TOKEN_FILE).read_text().strip()
        if not token and data_folder:
            raise ServerError(
                "no token: set ULPWATCH_TOKEN, or give a local server's data folder with --data"
            )
        if not (token.isascii() and token.isprintable()):
            raise InputError("a token is one line of ASCII", "ULPWATCH_TOKEN")
        self._http = httpx.Client(
            base_url=f"{self.server}/api/v1",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(300, connect=5),
            trust_env=not local,
        )

    def close(self) -> None:
        self._http.close()

    def upload(self, project: str, identifier: str, tensor: Array) -> None:
        """Sends a tensor unless the project has it."""
        if self._send("HEAD", f"/tensors/{identifier}", params={"project": project}).is_success:
            return
        described = TensorType.of(tensor)
        query = {
            "project": project,
            "dtype": described.dtype.name,
            "shape": ",".join(map(str, described.shape)),
        }
        self._call("POST", "/tensors", params=query, content=_RawBytes(tensor))

    def submit(self, run: Json) -> Json:
        return self._call("POST", "/runs", json=run, headers={"Idempotency-Key": str(uuid.uuid4())})

    def run(self, run_id: int) -> Json:
        return self._call("GET", f"/runs/{run_id}")

    def result(self, result_id: int) -> Json:
        return self._call("GET", f"/results/{result_id}")

    def case(self, result_id: int) -> Json:
        return self._call("GET", f"/results/{result_id}/case")

    def download(self, project: str, identifier: str) -> Array:
        response = self._send("GET", f"/tensors/{identifier}", params={"project": project})
        if not response.is_success:
            raise ServerError(f"the server answered {response.status_code} for the tensor {identifier}")
        with tempfile.NamedTemporaryFile() as file:
            file.write(response.content)
            file.flush()
            return read_tensor(Path(file.name), None, None).copy()

    def results(self, run_id: int) -> Iterator[Json]:
        query: Json = {"limit": 500}
        while True:
            page = self._call("GET", f"/runs/{run_id}/results", params=query)
            yield from page["items"]
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def _call(self, method: str, path: str, **options: Any) -> Json:
        response = self._send(method, path, **options)
        try:
            body: Json = response.json()
            if response.is_success:
                return body
            raise ServerError(f"the server answered {response.status_code}: {body['detail']}")
        except (ValueError, KeyError, TypeError):
            raise ServerError(
                f"{self.server} answered {response.status_code}, and not as ulpwatch does"
            ) from None

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Every request is safe to repeat: tensors go by content, and a run carries an idempotency key."""
        for delay in (0, *_RETRY_DELAYS_S):
            time.sleep(delay)
            try:
                response = self._http.request(method, path, **options)
            except httpx.HTTPError as error:
                fault = str(error) or type(error).__name__
                continue
            if response.status_code not in _PASSING_FAULTS:
                return response
            fault = f"it answered {response.status_code}"
        raise ServerError(f"cannot reach the server at {self.server}: {fault}")


class _RawBytes:
    """A tensor's elements as a request body that can be sent again."""

    def __init__(self, tensor: Array) -> None:
        self._tensor = tensor

    def __iter__(self) -> Iterator[bytes]:
        return map(bytes, islice(canonical_bytes(self._tensor), 1, None))

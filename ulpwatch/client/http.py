"""The HTTP client of a ulpwatch server, with retries and the search for a token."""

import json
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import httpx

from ulpwatch.client.data_folder import TOKEN_FILE, is_loopback, local_listeners
from ulpwatch.errors import InputError, ServerError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_IDS_ASKED
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.files import read_tensor
from ulpwatch.tensors.identity import canonical_bytes
from ulpwatch.tensors.layout import TensorType

# The field in which a saved run carries its Idempotency-Key header.
IDEMPOTENCY_KEY = "idempotency_key"
_RETRY_DELAYS_S = (0.2, 0.5, 1.0, 2.0)
_LARGEST_PAGE = 500
_RETRIED_STATUSES = (429, 502, 503, 504)
# How long to retry. If the server has never answered the address is probably wrong, and otherwise it is
# probably restarting.
_FIRST_CONTACT_S = 4
_RETRY_FOR_S = 120


class RefusedError(ServerError):
    """The server answered with an error of its own."""

    def __init__(self, status: int, problem: Json) -> None:
        hint = " Set ULPWATCH_TOKEN." if status == 401 else ""
        super().__init__(f"the server answered {status}: {problem['detail']}{hint}")
        self.status = status


class Client:
    def __init__(self, server: str, data_folder: Path | None = None, writes: bool = True) -> None:
        """The token is ULPWATCH_TOKEN, or for a local server the one in `data_folder`.

        A client that only reads (`writes=False`) sends the data folder's token only after a 401.
        """
        try:
            url = httpx.URL(server if "://" in server else f"http://{server}")
        except httpx.InvalidURL as error:
            raise InputError(f"{server!r} is not a URL: {error}", "--server") from None
        self.server = str(url).rstrip("/")
        self._port = url.port or (443 if url.scheme == "https" else 80)
        local = is_loopback(url.host)
        token = os.environ.get("ULPWATCH_TOKEN", "").strip()
        # This host's token is never sent to another.
        self._token_file = data_folder / TOKEN_FILE if local and data_folder and not token else None
        if writes and not token:
            token = self._local_token()
        if writes and not token and data_folder:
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
        self._retry_for_s = _FIRST_CONTACT_S

    def _local_token(self) -> str:
        """Reads the data folder's token, at most once. It is never sent to another user's server."""
        path, self._token_file = self._token_file, None
        if not (path and path.is_file()):
            return ""
        if local_listeners(self._port) - {0, path.stat().st_uid}:
            raise ServerError(
                f"another user runs the server at {self.server}, so {path} is not sent. Set ULPWATCH_TOKEN."
            )
        return path.read_text().strip()

    def close(self) -> None:
        self._http.close()

    def upload(self, project: str, tensors: Mapping[str, Array]) -> None:
        """Uploads those of the tensors, given by id, that the project does not have."""
        rest = iter(tensors)
        while ids := list(islice(rest, MAX_IDS_ASKED)):
            missing = self._call("POST", "/tensors/missing", params={"project": project}, json={"ids": ids})
            for tensor in map(tensors.__getitem__, missing["ids"]):
                described = TensorType.of(tensor)
                query = {
                    "project": project,
                    "dtype": described.dtype.name,
                    "shape": ",".join(map(str, described.shape)),
                    "format": "raw",
                }
                self._call("POST", "/tensors", params=query, content=_RawBytes(tensor))

    def ping(self) -> None:
        """A quick request with a short timeout. It detects a hung server, which a slow `submit` could not."""
        self._call("GET", "/runs", params={"limit": 1}, timeout=_FIRST_CONTACT_S)

    def submit(self, run: Json) -> Json:
        """Posts a run, under its own IDEMPOTENCY_KEY if it has one."""
        headers = {
            "Idempotency-Key": run.get(IDEMPOTENCY_KEY) or str(uuid.uuid4()),
            "Content-Type": "application/json",
        }
        body = json.dumps({key: value for key, value in run.items() if key != IDEMPOTENCY_KEY})
        return self._call("POST", "/runs", content=body, headers=headers)

    def get(self, path: str, **query: object) -> Json:
        """A parameter that is None is left out."""
        return self._call("GET", path, params={key: x for key, x in query.items() if x is not None})

    def post(self, path: str, body: Json) -> Json:
        return self._call("POST", path, json=body)

    def delete(self, path: str) -> Json:
        return self._call("DELETE", path)

    def pages(self, path: str, **query: object) -> Iterator[Json]:
        page = self.get(path, **query, limit=_LARGEST_PAGE)
        yield page
        while page["next"] is not None:
            page = self.get(path, **query, limit=_LARGEST_PAGE, cursor=page["next"])
            yield page

    def joined_pages(self, path: str, limit: int | None, **given: object) -> Json:
        """Fetches up to `limit` items, or all of them, and returns them as one page."""
        # An unset variable in a script arrives as empty text.
        query = {key: value or None for key, value in given.items()}
        left = limit or sys.maxsize
        whole = page = self.get(path, **query, limit=min(left, _LARGEST_PAGE))
        while page["next"] is not None and (left := left - len(page["items"])) > 0:
            page = self.get(path, **query, limit=min(left, _LARGEST_PAGE), cursor=page["next"])
            whole = {**whole, "items": whole["items"] + page["items"], "next": page["next"]}
        return whole

    def run(self, run_id: int) -> Json:
        return self._call("GET", f"/runs/{run_id}")

    def result(self, result_id: int) -> Json:
        return self._call("GET", f"/results/{result_id}")

    def case(self, result_id: int) -> Json:
        return self._call("GET", f"/results/{result_id}/case")

    def download(self, project: str, identifier: str) -> Array:
        response = self._send("GET", f"/tensors/{identifier}", params={"project": project})
        if not response.is_success:
            is_problem = response.headers.get("Content-Type") == "application/problem+json"
            reason = f": {response.json()['detail']}" if is_problem else ""
            raise ServerError(
                f"the server answered {response.status_code} for the tensor {identifier}{reason}"
            )
        with tempfile.NamedTemporaryFile() as file:
            file.write(response.content)
            file.flush()
            return read_tensor(Path(file.name), None, None).copy()

    def results(self, run_id: int) -> Iterator[Json]:
        for page in self.pages(f"/runs/{run_id}/results"):
            yield from page["items"]

    def _call(self, method: str, path: str, **options: Any) -> Json:
        response = self._send(method, path, **options)
        try:
            body: Json = response.json()
            if response.is_success:
                return body
            raise RefusedError(response.status_code, body)
        except (ValueError, KeyError, TypeError):
            raise ServerError(
                f"{self.server} answered {response.status_code}, and not as ulpwatch does"
            ) from None

    def _send(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Sends a request, and retries through an outage.

        Every request is safe to repeat: a run has an idempotency key, and other writes are identified by
        their content.
        """
        delays = chain(_RETRY_DELAYS_S, repeat(_RETRY_DELAYS_S[-1]))
        failing_since = None
        while True:
            delay = next(delays)
            try:
                response = self._http.request(method, path, **options)
            except httpx.HTTPError as error:
                fault = str(error) or type(error).__name__
            else:
                if response.status_code == 401 and (token := self._local_token()):
                    self._http.headers["Authorization"] = f"Bearer {token}"
                    continue
                asked_s = retry_after_s(response)
                if asked_s or not response.is_server_error:
                    self._retry_for_s = _RETRY_FOR_S
                if response.status_code not in _RETRIED_STATUSES:
                    return response
                delay = max(delay, asked_s)
                fault = f"it answered {response.status_code}"
                fault += f", and asks for a wait of {asked_s:,.0f} s" if asked_s else ""
            failing_since = failing_since or time.monotonic()
            if time.monotonic() + delay - failing_since > self._retry_for_s:
                raise ServerError(f"cannot reach the server at {self.server}: {fault}")
            time.sleep(delay)


def retry_after_s(response: httpx.Response) -> float:
    """The wait that Retry-After asks for, in seconds or as a date. Zero if there is none."""
    text = response.headers.get("Retry-After", "")
    try:
        seconds = float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    except ValueError:
        return 0
    return max(seconds, 0)


class _RawBytes:
    """A tensor's elements as a request body that can be sent again."""

    def __init__(self, tensor: Array) -> None:
        self._tensor = tensor

    def __iter__(self) -> Iterator[bytes]:
        return map(bytes, islice(canonical_bytes(self._tensor), 1, None))

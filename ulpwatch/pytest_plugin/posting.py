"""Posts a session's results to a server, or saves them if it cannot."""

import json
import os
import re
import shlex
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from ulpwatch.cases.schema import RunLabels
from ulpwatch.client.ci import detect
from ulpwatch.client.data_folder import default_data_folder
from ulpwatch.client.http import IDEMPOTENCY_KEY, Client
from ulpwatch.client.reporting import split_into_runs
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_NAME_LENGTH
from ulpwatch.pytest_plugin import path_option

# With one of these options, tests may be absent though none was deselected.
_MAY_OMIT_TESTS = ("lf", "stepwise", "ignore", "ignore_glob", "maxfail")


class Poster:
    def __init__(self, config: pytest.Config) -> None:
        self._server: str = config.getoption("ulpwatch_server")
        # Read now, because a test may change the working folder, the environment or the checkout.
        self._run_labels = _run_labels(config)
        self._suite = _suite_name(config)
        self._data = path_option(config, "data")
        self._save_in = path_option(config, "save") or config.rootpath
        self._lines: list[str] = []
        self._client: Client | Exception
        try:
            self._client = Client(self._server, self._data or default_data_folder())
            config.add_cleanup(self._client.close)
        # Reported at the end, since the tests must run regardless.
        except Exception as error:
            self._client = error

    def post(self, cases: list[Json], tests: dict[str, str], audit: Json, is_whole: bool) -> list[str]:
        """Returns the lines for the terminal. `is_whole` says that every collected test ran."""
        labels = {**self._run_labels, "suite": self._suite} if is_whole and self._suite else self._run_labels
        runs = split_into_runs(labels, cases, uuid.uuid4().hex, tests, audit)
        if cases:
            self._post(runs)
        else:
            self._post_outcomes(runs[0])
        return self._lines

    def _post_outcomes(self, run: Json) -> None:
        """Posts a run with no cases, which the server accepts only if one of its tests has a history."""
        line = "No comparison was made, so no run was posted."
        with suppress(Exception, KeyboardInterrupt):
            if isinstance(self._client, Client):
                self._client.ping()
                line = _describe_run(self._client.submit(run))
        self._lines.append(line)

    def _post(self, runs: list[Json]) -> None:
        if len(runs) > 1:
            self._lines.append(f"The results are too many for one run, so they make {len(runs)}.")
        try:
            if isinstance(self._client, Exception):
                raise self._client
            self._client.ping()
            while runs:
                self._lines.append(_describe_run(self._client.submit(runs[0])))
                del runs[0]
        # Whatever goes wrong, pytest's exit status must not change and the run must not be lost.
        except (Exception, KeyboardInterrupt) as error:
            reason = str(error).replace(" --", " --ulpwatch-") or "interrupted"
            self._lines += [f"Not posted: {reason}", *self._save(runs)]

    def _save(self, runs: list[Json]) -> list[str]:
        for folder in (self._save_in, Path(tempfile.gettempdir())):
            try:
                paths = [str(_write_run(folder, run)) for run in runs]
            except OSError as error:
                self._lines.append(f"Cannot save it in {folder}: {error.strerror}")
                continue
            data = ["--data", str(self._data)] if self._data else []
            command = ["ulpwatch", "import", *paths, "--server", self._server, *data]
            return ["The run is saved. Post it with:", shlex.join(command)]
        return []


def _run_labels(config: pytest.Config) -> Json:
    given = {key: value for key in RunLabels.model_fields if (value := config.getoption(f"ulpwatch_{key}"))}
    folder_name = re.sub(r"[^A-Za-z0-9._-]+", "-", config.rootpath.name).strip("._-")[:100]
    try:
        labels = RunLabels.parse({"project": folder_name or "pytest", **given})
    except InputError as error:
        raise pytest.UsageError(f"--ulpwatch-{error}") from None
    return labels.model_dump(exclude_none=True) | detect(config.rootpath, labels.commit, labels.branch)


def _suite_name(config: pytest.Config) -> str | None:
    """Names a session that runs whole folders, so that the server can tell when a case was deleted."""
    folders = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    if any(config.getoption(name, None) for name in _MAY_OMIT_TESTS) or not all(map(Path.is_dir, folders)):
        return None
    name = " ".join(["pytest", *sorted(os.path.relpath(folder, config.rootpath) for folder in folders)])
    return name if name.isprintable() and len(name) <= MAX_NAME_LENGTH else None


def _describe_run(run: Json) -> str:
    counts = ", ".join(f"{count:,} {status}" for status, count in run["counts"].items() if count)
    return f"Run {run['id']}, {run['status']} ({counts}): {run['url']}"


def _write_run(folder: Path, run: Json) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"ulpwatch-run-{run[IDEMPOTENCY_KEY][-12:]}.json"
    path.write_text(json.dumps(run), encoding="utf-8")
    return path

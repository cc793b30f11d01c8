"""Reads a saved run, or ggml's output, into runs that are ready to post.

A run's idempotency key is a digest of its content, so importing a file twice gives one run.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from ulpwatch.cases.labels import digest
from ulpwatch.cases.reported import storable_text
from ulpwatch.client.ggml_output import GgmlResult, read_ggml_results
from ulpwatch.client.http import IDEMPOTENCY_KEY
from ulpwatch.client.reporting import case_without_report, split_into_runs
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json
from ulpwatch.limits import MAX_TEXT_BYTES

# Takes a commit and a branch, where they are given, and adds what else is known of them.
Detect = Callable[[str | None, str | None], Json]

_COMMIT_FIELDS = ("ancestors", "parents", "builds_on", "replaces", "committed_at", "pull_request")


def read_runs(path: Path, given: Json, detect: Detect) -> list[Json]:
    """The runs in a file. `given` may hold a project, commit, branch and device to replace the file's."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
        if len(text) > MAX_TEXT_BYTES:
            raise InputError(f"it is over the limit of {MAX_TEXT_BYTES:,} characters")
        if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
            return [_relabelled(_saved_run(text), given, detect)]
        return _ggml_runs(text, given, detect)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(str(error), str(path)) from None


def _saved_run(text: str) -> Json:
    try:
        run = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {error}") from None
    if not (isinstance(run, dict) and isinstance(run.get("cases"), list)):
        raise InputError("expected a saved run, which has a list of `cases`")
    key = run.setdefault(IDEMPOTENCY_KEY, digest(run))
    if not (isinstance(key, str) and key.isascii() and key.isprintable() and key and key == key.strip()):
        raise InputError("expected one line of ASCII", IDEMPOTENCY_KEY)
    return run


def _relabelled(run: Json, given: Json, detect: Detect) -> Json:
    changed = {key: value for key, value in given.items() if run.get(key) != value}
    if not changed:
        return run
    run = {**run, **changed}
    if "commit" in changed:
        kept = {key: value for key, value in run.items() if key not in _COMMIT_FIELDS}
        run = {**kept, **detect(run["commit"], given.get("branch"))}
    # With other labels it is a different run, and needs a different key.
    return {**run, IDEMPOTENCY_KEY: digest(run)}


def _ggml_runs(text: str, given: Json, detect: Detect) -> list[Json]:
    """A run for each commit and device, since devices share their cases' names."""
    results = read_ggml_results(text)
    if "device" in given and len(devices := {result.device for result in results}) > 1:
        raise InputError(f"one label cannot stand for {' and '.join(sorted(devices))}", "--device")
    groups: dict[tuple[str | None, str], list[Json]] = defaultdict(list)
    commit = next((result.commit for result in results if result.commit), None)
    for result in results:
        # A failure that was read from the log has no commit, and belongs with the rows around it.
        commit = result.commit or commit
        groups[commit, result.device].append(_ggml_case(result))
    # A rerun with the same verdicts still differs in its times.
    times = [result.tested_at and result.tested_at.isoformat() for result in results]
    runs = []
    for (commit, device), cases in groups.items():
        labels = {"project": "ggml", "device": device, **({"commit": commit} if commit else {}), **given}
        if commit and commit.endswith("-dirty") and "commit" not in given:
            # Built with uncommitted changes: an experiment, which stays out of the history.
            base = detect(labels.pop("commit").removesuffix("-dirty"), None)
            labels |= {key: base[key] for key in ("parents", "default_branch") if key in base}
            labels["builds_on"] = base.get("commit", commit.removesuffix("-dirty"))
        else:
            labels |= detect(labels.get("commit"), labels.get("branch"))
        runs += split_into_runs(labels, cases, digest([labels, cases, times]))
    return runs


def _ggml_case(result: GgmlResult) -> Json:
    params = {"op_params": storable_text(result.params)} if result.params else {}
    return {
        "name": result.name,
        "op": result.op,
        "params": params,
        **case_without_report(result.status, result.message),
    }

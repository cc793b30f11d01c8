"""Turns comparisons that were judged locally into the bodies of `POST /runs`.

Each case has its report, its digests and a little evidence: a heatmap, and for a failure some elements.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ulpwatch.api import Comparison
from ulpwatch.cases.labels import DERIVED_FROM_INPUTS, digest
from ulpwatch.cases.reported import (
    MAX_MESSAGE_LENGTH,
    MAX_UNPACKED_BYTES_PER_RUN,
    ReportedCase,
    pack,
    storable_text,
)
from ulpwatch.errors import InputError
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import MAX_RESULTS_PER_RUN, MAX_TESTS_PER_RUN
from ulpwatch.report.heatmap import Heatmap
from ulpwatch.report.model import Report
from ulpwatch.tensors.dtypes import DTYPES, Array
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import folded_shape

_MAX_WHOLE_TENSOR_BYTES = 2**18
_WINDOW_SIDE = 16
_COARSE_CELLS = 32
# Heatmap cells keep two bits of a float32's fraction, which is as much as a colour can show.
_DROPPED_BITS = np.uint32(2**21 - 1)
_LARGEST_CELL = np.float32(1.75 * 2.0**127)

# A server's default limit on a request's size, less room for the labels.
_MAX_RUN_BYTES = 2**25 - 2**20
# How many of an audit's tests a run holds.
MAX_WEAK_TESTS = 200
_URGENCY = {"passed": 1, "error": 2, "failed": 3}


class Reporter:
    """Builds cases from comparisons.

    Until `budget_bytes` is spent, a failure gets its full heatmap, and a small one its whole tensors. After
    that it gets a coarse heatmap and a window around the worst element. With no budget, the cases are not
    for a server, and have no evidence at all.
    """

    def __init__(self, budget_bytes: int | None) -> None:
        self._for_server = budget_bytes is not None
        self._budget_bytes = budget_bytes or 0

    def case_of(self, comparison: Comparison) -> Json:
        """The case for a comparison. The caller adds its name."""
        if not self._for_server:
            return {"report": comparison.report.to_dict(), "digests": _digests(comparison)}
        heatmaps, evidence = {}, {}
        for part, output in comparison.outputs.items():
            heatmaps[part], evidence[part] = self._evidence(output)
        case: Json = {"report": _with_heatmaps(comparison.report, heatmaps).to_dict(), "evidence": evidence}
        if comparison.op:
            case |= {
                "op": comparison.op.name,
                "params": jsonable(comparison.op.model_dump(exclude_unset=True)),
            }
        elif params := {name: x for name, x in comparison.params.items() if isinstance(x, int | float | str)}:
            case["params"] = jsonable(params)
        case["digests"] = _digests(comparison)
        try:
            ReportedCase.parse({"name": "unnamed", **case})
        except InputError as error:
            # The server would refuse the whole run for it.
            message = f"{comparison.report.summary()}\nThe report could not be sent: {error}"
            return {**case_without_report(comparison.report.status, message), "digests": case["digests"]}
        return case

    def _evidence(self, output: CheckedOutput) -> tuple[Heatmap, Json]:
        report, actual, expected = output[:3]
        if not report.stats.count:
            return report.heatmap, {}
        in_full = report.failed and self._budget_bytes > 0
        heatmap = report.heatmap if in_full else report.heatmap.coarsened(_COARSE_CELLS)
        packed = {"heatmap": pack(round_up_cells(heatmap.cells))}
        corner: Json = {}
        if report.failed and expected is not None:
            small = actual.nbytes + expected.nbytes <= _MAX_WHOLE_TENSOR_BYTES
            if actual.size > _WINDOW_SIDE**2 and not (in_full and small):
                corner, index = _window(report)
                actual, expected = actual[index], expected[index]
            packed |= {"actual": pack(actual), "expected": pack(expected)}
        self._budget_bytes -= sum(len(tensor["data"]) for tensor in packed.values()) if in_full else 0
        return heatmap, {**packed, **corner}


def case_without_report(status: str, message: str) -> Json:
    return {"status": status, "message": storable_text(message)[:MAX_MESSAGE_LENGTH]}


def status_of(case: Json) -> str:
    return str(case.get("report", case)["status"])


def split_into_runs(
    labels: Json,
    cases: Sequence[Json],
    key: str,
    tests: Mapping[str, str] | None = None,
    audit: Json | None = None,
) -> list[Json]:
    """Splits cases into as few runs as the server's limits allow. `tests` maps test names to outcomes.

    If there are several runs, the last has the failures and the audit, since the newest run is seen first.
    """
    # Imported here, so that a pytest session with no server does not load httpx.
    from ulpwatch.client.http import IDEMPOTENCY_KEY

    listed = dict(islice((tests or {}).items(), MAX_TESTS_PER_RUN))
    audited = (
        {"audit": {**audit, "tests": audit["tests"][:MAX_WEAK_TESTS]}} if audit and audit["audited"] else {}
    )
    room = _MAX_RUN_BYTES - len(json.dumps(listed)) - len(json.dumps(audited))
    batches = list(_batches(cases, room))
    if len(batches) > 1:
        urgent_first = sorted(cases, key=lambda case: -_URGENCY.get(status_of(case), 0))
        batches = list(_batches(urgent_first, room))[::-1]
    if listed and not batches:
        batches = [[]]
    runs = [
        {IDEMPOTENCY_KEY: f"{key}-{number}", **labels, "cases": batch}
        for number, batch in enumerate(batches, 1)
    ]
    if listed:
        # A test whose result is in another run must not get a second one in this.
        elsewhere = {case["name"] for batch in batches[:-1] for case in batch}
        runs[-1]["tests"] = {name: outcome for name, outcome in listed.items() if name not in elsewhere}
    if runs:
        runs[-1] |= audited
    return runs


def round_up_cells(cells: Array) -> Array:
    """Rounds cells up to few digits, to compress better. No cell crosses 1 and changes its verdict."""
    finite = np.abs(np.where(np.isfinite(cells), np.minimum(cells, _LARGEST_CELL), 0), dtype=np.float32)
    rounded = ((finite.view(np.uint32) + _DROPPED_BITS) & ~_DROPPED_BITS).view(np.float32)
    return np.where(np.isfinite(cells), rounded, cells).astype(DTYPES["bfloat16"])


def _with_heatmaps(report: Report, heatmaps: dict[str, Heatmap]) -> Report:
    parts = {name: replace(part, heatmap=heatmaps[name]) for name, part in report.parts.items()}
    return replace(report, heatmap=heatmaps[report.shows or ""], parts=parts)


def _window(report: Report) -> tuple[Json, tuple[Array, ...]]:
    """The corner and the index of the elements around the worst one. A thin tensor gets a longer window."""
    rows, columns = folded_shape(report.shape)
    worst = int(np.ravel_multi_index(report.mismatches[0].index, report.shape)) if report.mismatches else 0
    width = min(columns, _WINDOW_SIDE**2 // min(rows, _WINDOW_SIDE))
    height = min(rows, _WINDOW_SIDE**2 // width)
    row = max(0, min(worst // columns - height // 2, rows - height))
    col = max(0, min(worst % columns - width // 2, columns - width))
    numbers = np.arange(row, row + height)[:, None] * columns + np.arange(col, col + width)
    return {"row": row, "col": col}, np.unravel_index(numbers, report.shape)


def _digests(comparison: Comparison) -> Json:
    outputs = {part: tensor_id(output.actual) for part, output in comparison.outputs.items()}
    # The report does not say whether these limits were stated or derived, so the digest records it.
    stated = [
        {key: str(check[key]) for key in DERIVED_FROM_INPUTS & check.keys()}
        for check in comparison.checks or []
    ]
    return {
        "inputs": digest({name: tensor_id(tensor) for name, tensor in comparison.inputs.items()}),
        "output": digest(outputs) if comparison.report.parts else outputs[""],
        "checks": digest(
            [list(filter(None, stated)), comparison.precision.model_dump(exclude_defaults=True)]
        ),
    }


def _batches(cases: Sequence[Json], room: int) -> Iterator[list[Json]]:
    batch: list[Json] = []
    sent = unpacked = 0
    for case in cases:
        size, tensors = len(json.dumps(case)) + len(", "), _unpacked_bytes(case)
        too_large = sent + size > room or unpacked + tensors > MAX_UNPACKED_BYTES_PER_RUN
        if batch and (too_large or len(batch) == MAX_RESULTS_PER_RUN):
            yield batch
            batch, sent, unpacked = [], 0, 0
        batch.append(case)
        sent, unpacked = sent + size, unpacked + tensors
    yield from [batch] if batch else []


def _unpacked_bytes(case: Json) -> int:
    tensors = (x for evidence in case.get("evidence", {}).values() for x in evidence.values())
    return sum(math.prod(x["shape"]) * DTYPES[x["dtype"]].itemsize for x in tensors if isinstance(x, dict))

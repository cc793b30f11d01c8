"""Gets the tensors behind a result: kept, uploaded, or generated again from the case.

Work on large tensors is limited, so that one request cannot take the API's memory or hold a thread for good.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import numpy as np
from fastapi import HTTPException
from pydantic import BaseModel, Field
from sqlalchemy.orm import Session

from ulpwatch import host_memory
from ulpwatch.errors import InputError
from ulpwatch.execution.case_process import CaseProcess, Save
from ulpwatch.execution.inputs import make_tensor
from ulpwatch.html.heatmap import worst_position
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.progress import progress
from ulpwatch.report.summary import failed_further_output, main_output
from ulpwatch.tensors.blocks import make_block
from ulpwatch.tensors.dtypes import Array, python_values
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import folded_shape
from ulpwatch_server.db.lookups import NotFoundError
from ulpwatch_server.db.tables import Part, ReportColumns, Result
from ulpwatch_server.results.recording import plan_result
from ulpwatch_server.storage.catalog import dropped_among, tensor_describer, uploads_in
from ulpwatch_server.storage.store import TensorStore

_NOT_KEPT = (
    "Only a summary was kept: tensors are kept for failures, up to ULPWATCH_KEEP_TENSOR_BYTES, "
    "unless the case was sampled or was stopped early."
)
DROPPED = (
    "The tensors were dropped to keep storage within its budget. The statistics and the report are whole."
)
_NOT_KEPT_OF_FILES = (
    "Only a summary was kept: files are kept up to ULPWATCH_KEEP_TENSOR_BYTES, and of many tensors only "
    "those that fail."
)
_NOT_SENT = "This result was judged elsewhere, and its tensors were not sent."
# Even attention on fewer elements takes only seconds.
_SMALL_ELEMENTS = 2**15
_SMALL_INPUT_ELEMENTS = 2**22
# An input is drawn in float64, and rounding it to a narrow dtype takes several such arrays.
_BYTES_PER_DRAWN_ELEMENT = 48

T = TypeVar("T")
_generating = threading.Lock()


class ElementsOut(BaseModel):
    """A window of the output folded to a matrix: the last axis gives the columns, the others the rows."""

    shape: list[int]
    row: int
    col: int
    actual: list[list[object]]
    expected: list[list[object]]
    error: list[list[object]] = Field(description="The magnitude of actual minus expected.")
    ulps: list[list[object]]
    note: str | None = Field(description="Which rows and columns were kept, if not all.")


@dataclass(frozen=True)
class OutputView:
    """One output of a result, its own or a part's: the report, and the row that holds its statistics."""

    result: Result
    report: Json | None
    columns: ReportColumns
    # None if the result has no parts, and "" for the main output of one that has.
    part: str | None = None
    # The ids of its files that retention has deleted.
    dropped: frozenset[str] = frozenset()

    @property
    def uploaded(self) -> bool:
        """Whether it came from the Compare page."""
        return self.result.judged_by == "client" and self.result.run.is_file_comparison

    @property
    def heatmap_id(self) -> str | None:
        return None if self.columns.heatmap_id in self.dropped else self.columns.heatmap_id

    @property
    def window(self) -> Json | None:
        """The corner and the tensors' ids, if a client sent only the region around the worst element."""
        window = self.sent_window
        return window if window and self.dropped.isdisjoint(window["ids"].values()) else None

    @property
    def sent_window(self) -> Json | None:
        windows: dict[str, Json] = self.result.case.spec.get("windows", {})
        return windows.get(self.part or "")

    @property
    def why_not_kept(self) -> str:
        if self.output_dropped:
            return DROPPED
        if self.window:
            return "Only a window around the worst element was kept, which /elements gives."
        if self.uploaded:
            return _NOT_KEPT_OF_FILES
        return _NOT_SENT if self.result.judged_by == "client" else _NOT_KEPT

    @property
    def stored_ids(self) -> dict[str, str]:
        """The ids of `actual` and `expected`, as far as they are in the store."""
        return {role: key for role, key in self.recorded_ids.items() if key not in self.dropped}

    @property
    def output_dropped(self) -> bool:
        return self.stored_ids != self.recorded_ids or self.window != self.sent_window

    @property
    def recorded_ids(self) -> dict[str, str]:
        spec = self.result.case.spec
        uploads = {} if spec.get("group") else spec
        kept = {"actual": self.columns.actual_id, "expected": self.columns.expected_id}
        ids = {role: key or (uploads.get(role) or {}).get("tensor") for role, key in kept.items()}
        return {role: key for role, key in ids.items() if key}

    @property
    def tensor_names(self) -> list[str]:
        inputs = [name for name, key in (self.result.input_ids or {}).items() if key not in self.dropped]
        return list(dict.fromkeys([*self.stored_ids, *inputs]))


def view_of(session: Session, result: Result, part: str | None) -> OutputView:
    """A `part` of None gives the output that the headline is about, and an empty one the main output."""
    view = _as_recorded(session, result, part)
    window = view.sent_window["ids"].values() if view.sent_window else ()
    # A generated input is made again, even if a dropped tensor had the same content.
    inputs = uploads_in(result.case.spec)
    ids = {*filter(None, [view.columns.heatmap_id]), *view.recorded_ids.values(), *window, *inputs}
    return replace(view, dropped=frozenset(dropped_among(session, result.run.project_id, ids)))


def _as_recorded(session: Session, result: Result, part: str | None) -> OutputView:
    report = result.report
    if report and report["parts"] and not part:
        part = report["shows"] or (failed_further_output(report) if part is None else None)
        if part is None:
            return OutputView(result, main_output(report), result, "")
    if not part:
        return OutputView(result, report, result)
    if report is None or part not in report["parts"]:
        raise NotFoundError(f"This result has no part {part!r}.")
    return OutputView(result, report["parts"][part], session.get_one(Part, (result.id, part)), part)


def get_tensor(session: Session, store: TensorStore, view: OutputView, name: str) -> Array:
    """Returns a kept tensor, or generates an input again."""
    if name in view.stored_ids:
        return store.get(view.stored_ids[name])
    input_ids = view.result.input_ids or {}
    if (view.recorded_ids.get(name) or input_ids.get(name)) in view.dropped:
        raise NotFoundError(DROPPED)
    if name not in input_ids:
        raise NotFoundError(
            view.why_not_kept if name in ("actual", "expected") else f"This result has no tensor {name!r}."
        )
    problem = next(p for p in plan_result(session, view.result).problems if name.endswith(p.point.scope))
    role = name.removesuffix(problem.point.scope)
    # An upstream gradient is generated, though the case does not list it.
    given = problem.case.inputs.get(role)
    is_generated = role in problem.inputs and (given is None or given.generated)
    with room_to_generate(problem.inputs[role].type.size if is_generated else 0):
        tensor = make_tensor(problem, role, store.get)
    if tensor_id(tensor) != input_ids[name]:
        raise NotFoundError(
            "This host's maths library does not regenerate the very input that the worker made."
        )
    return tensor


def read_elements(
    session: Session,
    store: TensorStore,
    view: OutputView,
    corner: tuple[int | None, int | None],
    size: tuple[int, int],
) -> ElementsOut:
    """With no corner, the window is placed around the worst element."""
    ids = view.window["ids"] if view.window else view.stored_ids
    describe = tensor_describer(session, view.result.run.project_id)
    types = {role: found for role, key in ids.items() if (found := describe(key))}
    if view.report is None or len(types) < 2:
        raise NotFoundError(view.why_not_kept if view.report else "This result has no output.")
    origin = (view.window["row"], view.window["col"]) if view.window else (0, 0)
    kept = [
        range(x, x + length) for x, length in zip(origin, folded_shape(types["actual"].shape), strict=True)
    ]
    note = _describe_window(*kept) if view.window else None
    worst = worst_position(view.report) or (0, 0)
    rows, columns = map(partial(_span, note), ("row", "col"), corner, size, kept, worst)
    stored = [range(span.start - x, span.stop - x) for span, x in zip((rows, columns), origin, strict=True)]
    actual, expected = (store.mapped(ids[role]).window(*stored) for role in ("actual", "expected"))
    with np.errstate(all="ignore"):
        block = make_block(actual, expected, {})
        error, ulps = np.where(block.same & ~block.finite, 0.0, block.error), block.ulps
    grids = {"actual": actual, "expected": expected, "error": error, "ulps": ulps}
    values = {name: jsonable(python_values(grid)) for name, grid in grids.items()}
    return ElementsOut(shape=view.report["shape"], row=rows.start, col=columns.start, note=note, **values)


def _describe_window(rows: range, columns: range) -> str:
    return f"Only rows {rows[0]} to {rows[-1]} and columns {columns[0]} to {columns[-1]} were kept."


def _span(note: str | None, field: str, start: int | None, count: int, kept: range, centre: int) -> range:
    if start is None:
        start = max(kept.start, min(centre - count // 2, kept.stop - count))
    elif not kept.start <= start < max(kept.stop, 1):
        raise InputError(note or f"the last is {kept.stop - 1}", field)
    return range(start, min(start + count, kept.stop))


class _WorkRunner:
    def __init__(self, _: Save) -> None:
        pass

    def run(self, work: Callable[[], T], limit_s: float) -> T | Exception:
        progress.begin("computing the reference", limit_s)
        try:
            return work()
        except InputError as error:
            return error


def run_limited(work: Callable[[], T], elements: int, limit_s: float) -> T:
    """Runs `work`.

    If large, it is pickled to a case process, and CaseKilledError says that it hit a limit.
    """
    if elements <= _SMALL_ELEMENTS:
        return work()
    with closing(CaseProcess(_WorkRunner)) as process:
        result: T | Exception = process.call("run", work, limit_s)
    if isinstance(result, Exception):
        raise result
    return result


@contextmanager
def room_to_generate(elements: int) -> Iterator[None]:
    """Lets large inputs be generated one at a time, and only if they fit in memory."""
    if elements <= _SMALL_INPUT_ELEMENTS:
        yield
        return
    if not _generating.acquire(blocking=False):
        raise _unavailable("The server is making another large input.")
    try:
        needed, free = elements * _BYTES_PER_DRAWN_ELEMENT, host_memory.available_bytes()
        if needed > free:
            raise _unavailable(
                f"Making this input takes {needed >> 20:,} MiB, and {free >> 20:,} MiB are free."
            )
        yield
    finally:
        _generating.release()


def _unavailable(reason: str) -> HTTPException:
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, f"{reason} Try again later.", {"Retry-After": "5"})

"""The tensors behind a result: kept, uploaded, or made again from the case."""

from dataclasses import dataclass

import numpy as np
from sqlalchemy.orm import Session

from app.problems import NotFoundError
from app.results.heatmaps import worst_position
from app.results.models import Figures, Part, Result
from app.results.queries import plan_result
from app.results.schemas import ElementsOut
from app.tensors.queries import describer
from app.tensors.store import TensorStore
from ulpwatch.cases.tensors import make_tensor
from ulpwatch.cases.trip import problems_of
from ulpwatch.comparison.block import make_block
from ulpwatch.errors import InputError
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.tensors.dtypes import Array, python_values
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import folded_shape

_NOT_KEPT = (
    "Only a summary was kept: tensors are kept for failures, up to ULPWATCH_KEEP_TENSOR_BYTES, "
    "and a sample has no full reference."
)


@dataclass(frozen=True)
class View:
    """A result's own report or one of its parts, with the row that holds its figures."""

    result: Result
    report: Json | None
    figures: Figures

    @property
    def stored_ids(self) -> dict[str, str]:
        """Those of `actual` and `expected` that are in the store."""
        spec = self.result.case.spec
        uploads = {} if spec.get("group") else spec
        kept = {"actual": self.figures.actual_id, "expected": self.figures.expected_id}
        ids = {role: key or (uploads.get(role) or {}).get("tensor") for role, key in kept.items()}
        return {role: key for role, key in ids.items() if key}

    @property
    def tensor_names(self) -> list[str]:
        return list(dict.fromkeys([*self.stored_ids, *(self.result.input_ids or {})]))


def view_of(session: Session, result: Result, part: str | None) -> View:
    if part is None:
        return View(result, result.report, result)
    if result.report is None or part not in result.report["parts"]:
        raise NotFoundError(f"This result has no part {part!r}.")
    return View(result, result.report["parts"][part], session.get_one(Part, (result.id, part)))


def get_tensor(session: Session, store: TensorStore, view: View, name: str) -> Array:
    if name in view.stored_ids:
        return store.get(view.stored_ids[name])
    if name not in (input_ids := view.result.input_ids or {}):
        raise NotFoundError(
            _NOT_KEPT if name in ("actual", "expected") else f"This result has no tensor {name!r}."
        )
    problem = next(p for p in problems_of(plan_result(session, view.result)) if name.endswith(p.point.scope))
    tensor = make_tensor(problem, name.removesuffix(problem.point.scope), store.get)
    if tensor_id(tensor) != input_ids[name]:
        raise NotFoundError(
            "This host's maths library does not regenerate the very input that the worker made."
        )
    return tensor


def read_elements(
    session: Session,
    store: TensorStore,
    view: View,
    corner: tuple[int | None, int | None],
    size: tuple[int, int],
) -> ElementsOut:
    """With no corner, the window is placed around the worst element."""
    ids, describe = view.stored_ids, describer(session, view.result.run.project_id)
    types = {role: found for role, key in ids.items() if (found := describe(key))}
    if view.report is None or len(types) < 2:
        raise NotFoundError(_NOT_KEPT if view.report else "This result has no output.")
    shape = types["actual"].shape
    worst = worst_position(view.report) or (0, 0)
    rows, columns = map(_span, ("row", "col"), corner, size, folded_shape(shape), worst)
    actual, expected = (
        store.window(ids[role], types[role], rows, columns) for role in ("actual", "expected")
    )
    with np.errstate(all="ignore"):
        block = make_block(actual, expected, {})
        error, ulps = np.where(block.same & ~block.finite, 0.0, block.error), block.ulps
    grids = {"actual": actual, "expected": expected, "error": error, "ulps": ulps}
    values = {name: jsonable(python_values(grid)) for name, grid in grids.items()}
    return ElementsOut(shape=list(shape), row=rows.start, col=columns.start, **values)


def _span(field: str, start: int | None, count: int, length: int, centre: int) -> range:
    if start is None:
        start = max(0, min(centre - count // 2, length - count))
    elif start >= max(length, 1):
        raise InputError(f"the last is {length - 1}", field)
    return range(start, min(start + count, length))

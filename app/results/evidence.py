"""The tensors behind a result: kept, uploaded, or made again from the case."""

import io

import numpy as np
import safetensors.numpy
from sqlalchemy.orm import Session

from app.problems import NotFoundError
from app.results.heatmaps import worst_position
from app.results.models import Result
from app.results.queries import plan_result
from app.results.schemas import ElementsOut
from app.tensors.queries import describer
from app.tensors.store import TensorStore
from ulpwatch.cases.trip import make_tensor
from ulpwatch.comparison.block import make_block
from ulpwatch.errors import InputError
from ulpwatch.jsonable import jsonable
from ulpwatch.tensors.dtypes import FORMATS, Array, python_values
from ulpwatch.tensors.identity import tensor_id
from ulpwatch.tensors.layout import folded_shape

_NOT_KEPT = (
    "Only a summary was kept: tensors are kept for failures, up to the size in ULPWATCH_KEEP_TENSOR_BYTES."
)


def stored_ids(result: Result) -> dict[str, str]:
    """Those of `actual` and `expected` that are in the store."""
    kept = {"actual": result.actual_id, "expected": result.expected_id}
    ids = {role: key or (result.case.spec.get(role) or {}).get("tensor") for role, key in kept.items()}
    return {role: key for role, key in ids.items() if key}


def tensor_names(result: Result) -> list[str]:
    return list(dict.fromkeys([*stored_ids(result), *(result.input_ids or {})]))


def get_tensor(session: Session, store: TensorStore, result: Result, name: str) -> Array:
    if name in (stored := stored_ids(result)):
        return store.get(stored[name])
    if name not in (input_ids := result.input_ids or {}):
        raise NotFoundError(
            _NOT_KEPT if name in ("actual", "expected") else f"This result has no tensor {name!r}."
        )
    tensor = make_tensor(plan_result(session, result), name, store.get)
    if tensor_id(tensor) != input_ids[name]:
        raise NotFoundError(
            "This host's maths library does not regenerate the very input that the worker made."
        )
    return tensor


def as_file(name: str, tensor: Array) -> tuple[str, bytes]:
    """The file's name and content. A .npy cannot say that it holds bfloat16 or float8."""
    if tensor.dtype in FORMATS and not issubclass(tensor.dtype.type, np.floating):
        return f"{name}.safetensors", safetensors.numpy.save({name: tensor})
    buffer = io.BytesIO()
    np.save(buffer, tensor, allow_pickle=False)
    return f"{name}.npy", buffer.getvalue()


def read_elements(
    session: Session,
    store: TensorStore,
    result: Result,
    corner: tuple[int | None, int | None],
    size: tuple[int, int],
) -> ElementsOut:
    """With no corner, the window is placed around the worst element."""
    ids, describe = stored_ids(result), describer(session, result.run.project_id)
    types = {role: found for role, key in ids.items() if (found := describe(key))}
    if result.report is None or len(types) < 2:
        raise NotFoundError(_NOT_KEPT if result.report else "This result has no output.")
    shape = types["actual"].shape
    worst = worst_position(result.report) or (0, 0)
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

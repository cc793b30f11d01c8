"""Expands a case's lists into points. Each point becomes one result."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from ulpwatch.backends.base import as_list
from ulpwatch.cases.schema import Case, GroupEntry, Input
from ulpwatch.errors import InputError
from ulpwatch.inputs.generators import edge_sizes
from ulpwatch.jsonable import Json
from ulpwatch.ops import OPS


@dataclass(frozen=True)
class Point:
    """A case with one value chosen from each list that it sweeps."""

    name: str
    case: Case
    dims: dict[str, int]
    params: Json
    dtype: str | None
    hard_values: str | None = None
    # A suffix such as `_0`, which tells the tensors of one problem of a group from the others'.
    scope: str = ""


def sweep(case: Case) -> Iterator[Point]:
    swept = swept_values(case)
    # The dtype varies slowest, since each one is compiled separately.
    order = sorted(swept, key=lambda key: key != "dtype")
    for values in product(*(swept[key] for key in order)):
        chosen = dict(zip(order, values, strict=True))
        given = {**case.dims, **case.params, **chosen}
        label = ",".join(f"{key}={spelling(chosen[key])}" for key in swept)
        yield Point(
            name=f"{case.name}[{label}]" if swept else case.name,
            case=case,
            dims={key: given[key] for key in (*case.dims, *case.edge_shapes)},
            params={key: given[key] for key in case.params},
            dtype=chosen.get("dtype", case.dtype),
            hard_values=chosen.get("hard_values", case.hard_values),
        )


def swept_values(case: Case) -> dict[str, list[Any]]:
    """The keys that the case sweeps, in sorted order, each with its values."""
    dims = _dims(case)
    if clashes := dims.keys() & {
        "dtype",
        "hard_values",
        "out",
        *(case.outputs or ()),
        *case.params,
        *case.inputs,
    }:
        raise InputError("a param, a tensor or `dtype` has this name too", f"dims.{min(clashes)}")
    given = {**case.params, **dims, "dtype": case.dtype, "hard_values": case.hard_values}
    single = OPS[case.op].list_params if case.op in OPS and case.op else ()
    swept = {
        key: values
        for key, values in sorted(given.items())
        if isinstance(values, list) and (key not in single or (values and isinstance(values[0], list)))
    }
    for key, values in swept.items():
        if not values:
            raise InputError(f"the list for {key!r} is empty, so nothing would be verified")
    return swept


def _dims(case: Case) -> Json:
    """A dim with edge shapes sweeps over them, and over any sizes that it has itself."""
    dims = dict(case.dims)
    in_shapes = _dims_in_shapes(case) if case.edge_shapes else set()
    for name, tiles in case.edge_shapes.items():
        if name not in in_shapes:
            raise InputError(
                "no shape depends on this dim, so every point would be the same", f"edge_shapes.{name}"
            )
        dims[name] = sorted({*edge_sizes(as_list(tiles)), *as_list(dims.get(name, []))})
    return dims


def _dims_in_shapes(case: Case) -> set[str]:
    """The case's dims that some input's shape uses. A dim that a group entry overrides does not count."""

    def names(inputs: dict[str, Input]) -> dict[str, set[str]]:
        return {key: set(re.findall(r"\w+", str(given.shape or ""))) for key, given in inputs.items()}

    shared, found = names(case.inputs), set[str]()
    for entry in case.group or [GroupEntry()]:
        found |= set().union(*(shared | names(entry.inputs)).values()) - entry.dims.keys()
    return found


def spelling(value: object) -> str:
    """A swept value as it appears in a result's name."""
    if isinstance(value, list):
        return f"({','.join(map(spelling, value))})"
    return str(value).lower() if isinstance(value, bool) else str(value)

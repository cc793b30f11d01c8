"""Elements one by one: Tensile's pointwise listing, and ggml's log."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import Field, StrictInt

from ulpwatch.jsonable import Json, jsonable
from ulpwatch.limits import MAX_LISTED_ELEMENTS
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.report.summary import element_figure
from ulpwatch.rules.base import ElementRule
from ulpwatch.scan.numpy_scan import BLOCK_ELEMENTS, apply_rule
from ulpwatch.scan.sampling import Sample, Selection
from ulpwatch.tensors.blocks import make_block
from ulpwatch.tensors.dtypes import Array, python_values
from ulpwatch.tensors.layout import flat_piece, row_major_pieces

LogLength = Annotated[StrictInt, Field(ge=0, le=MAX_LISTED_ELEMENTS)]


def pointwise_listing(actual: Array, reference: Reference, sample: Sample, selection: Selection) -> Json:
    """The rejected elements, or all, in memory order. The tensors are flat if they are a sample."""
    rules = [rule for rule in reference.rules if isinstance(rule, ElementRule)]
    cap = MAX_LISTED_ELEMENTS if selection.print_max in (None, -1) else selection.print_max or 0
    order = sample.layout.axes_fastest_first[::-1] if sample.index is None else (0,)
    actual, expected = actual.transpose(order), reference.expected.transpose(order)
    # Only once, since transposing a tiled budget derives all of it.
    ordered = {name: aux.transpose(order) for name, aux in reference.aux_tensors.items()}
    entries: list[Json] = []
    eligible = 0
    for start, index in row_major_pieces(actual.shape, BLOCK_ELEMENTS) if rules else ():
        aux_tensors = {name: flat_piece(aux, index) for name, aux in ordered.items()}
        block = make_block(flat_piece(actual, index), flat_piece(expected, index), aux_tensors)
        severity = np.zeros(block.actual.size)
        with np.errstate(all="ignore"):
            for rule in rules:
                apply_rule(rule, block, severity)
        offsets = np.flatnonzero((severity > 1) | selection.print_valids)
        eligible += offsets.size
        for offset in offsets[: min(cap, MAX_LISTED_ELEMENTS) - len(entries)].tolist():
            found, wanted = (python_values(np.asarray(x[offset])) for x in (block.actual, block.expected))
            values = {"actual": found, "expected": wanted, "match": bool(severity[offset] <= 1)}
            entries.append(
                {"entry": len(entries), **_position(sample, (start + offset) * sample.step), **values}
            )
    return {"entries": entries, "omitted": eligible - len(entries)}


def _position(sample: Sample, number: int) -> Json:
    index = [int(axis[0]) for axis in sample.layout.coordinates(np.array([number]))]
    offset = sum(position * stride for position, stride in zip(index, sample.layout.strides, strict=True))
    return {"number": number, "offset": offset, "index": index}


def element_log(
    report: Report, actual: Array, expected: Array, inputs: Mapping[str, Array], first: int
) -> str:
    """The first elements, the middle one and the last, beside any input of the output's shape."""
    size = actual.size
    columns = {name: tensor for name, tensor in inputs.items() if tensor.shape == actual.shape}
    columns |= {"reference": expected, "device": actual}
    numbers = [*range(min(first, size)), *(sorted({size // 2, size - 1}) if size > first else ())]
    lines = []
    for number in dict.fromkeys(numbers):
        index = np.unravel_index(number, actual.shape)
        values = {name: python_values(np.asarray(tensor[index])) for name, tensor in columns.items()}
        values["difference"] = abs(values["device"] - values["reference"])
        cells = (f"{name} {element_figure(jsonable(value), report.dtype)}" for name, value in values.items())
        lines.append(f"[{number}] {', '.join(cells)}")
    rejected = [check.failures for check in report.checks if check.failures is not None]
    if rejected:
        lines.append(f"{size - max(rejected):,} of {size:,} elements match")
    return "\n".join(lines)

"""Encodes the explorer's data for the browser.

A sheet is a rectangle of cells with their layers. Readouts are the exact values of single elements, as text.
An embedding is what a page hands to the explorer: sheets, or the address to fetch them from.
"""

import base64
import json
import zlib
from collections.abc import Sequence

import numpy as np

from ulpwatch.execution.check import CheckedOutput
from ulpwatch.html.explorer.layers import (
    REJECTED,
    VIEWS,
    Elements,
    Layers,
    elements_of,
    layer_names,
    overview,
    worst_index,
)
from ulpwatch.html.explorer.planes import Plane, Region
from ulpwatch.html.heatmap import cells_merged, heatmap_frame, render_png
from ulpwatch.jsonable import Json, jsonable
from ulpwatch.reference import Reference
from ulpwatch.report.model import Report
from ulpwatch.report.summary import element_figures
from ulpwatch.tensors.blocks import Block
from ulpwatch.tensors.dtypes import (
    Array,
    DType,
    bits_of,
    format_of,
    is_integer,
    is_unsigned,
    parse_dtype,
    part_dtype,
    python_values,
)
from ulpwatch.tensors.layout import folded_shape

PICTURE_SIZE = 1024
# A page holds every element of a tensor up to this size. Of a larger one, it holds those around the worst.
_MAX_EXACT_ELEMENTS = 2**16
_ELEMENTS_AROUND_WORST = 2**14


def offline_embedding(
    report: Report, actual: Array, expected: Array, reference: Reference | None = None
) -> Json:
    """An embedding that holds its own data, for a page with no server. Empty for an empty tensor."""
    if not report.stats.count:
        return {}
    described = report.to_dict()
    elements = elements_of(CheckedOutput(report, actual, expected, reference), described)
    views, (sheets, notes) = elements.views, _offline_sheets(elements)
    if report.heatmap.metric not in views:
        sheets.insert(0, heatmap_sheet(described, report.heatmap.cells))
    picture = base64.b64encode(render_png(report.heatmap.cells, described, PICTURE_SIZE)).decode()
    return make_embedding(described, views, sheets, notes, f"data:image/png;base64,{picture}", None)


def make_embedding(
    report: Json,
    views: list[str],
    sheets: list[Json],
    notes: list[str],
    picture: str | None,
    remote: Json | None,
) -> Json:
    """Assembles an embedding. Its `data` is for the script, and the rest is for the template.

    `views` are those available for single elements. `picture` is the URL of the heatmap's PNG, and `remote`
    says where the script can fetch further sheets.
    """
    shape, dtype, metric = tuple(report["shape"]), parse_dtype(report["dtype"]), report["heatmap"]["metric"]
    if views and picture and metric not in views:
        reason = "only a sample was judged" if report["sampling"] else "the allowances were not kept"
        notes = [*notes, f"Error over allowance is the verdict's summary, since {reason}."]
    data = {
        "shape": shape,
        "dtype": dtype.name,
        "bit_fields": _bit_fields(part_dtype(dtype)),
        "whole": Plane.whole(shape),
        "largest": {name: report["stats"][name] for name in ("max_abs", "max_rel", "max_ulp")},
        "worst": [
            entry | dict(zip(("actual", "expected"), element_figures(entry, dtype.name), strict=True))
            for entry in report["mismatches"]
        ],
        "sampled": bool(report["sampling"]),
        "remote": remote,
        "sheets": sheets,
    }
    return {
        "data": data,
        "views": [view for view in VIEWS if view in views or (picture and view == metric)],
        "notes": notes,
        "report": report,
        "picture": picture,
        "figure": picture and heatmap_frame(report, PICTURE_SIZE),
    }


def element_query(index: Sequence[int]) -> str:
    """The query string, without its question mark, that opens the explorer on one element."""
    return "at=" + ",".join(map(str, index))


def describe_region(region: Region) -> str:
    rows, columns = region
    return f"rows {rows[0]} to {rows[-1]}, columns {columns[0]} to {columns[-1]}"


def make_sheet(plane: Plane, region: Region, cell: tuple[int, int], layers: Layers) -> Json:
    """Encodes the layers of a region. Each is float32, except the marks, which are bytes."""
    return {
        "plane": plane,
        "row": region[0].start,
        "col": region[1].start,
        "cell": cell,
        "shape": layers["marks"].shape,
        "layers": {name: _compress(layer.tobytes()) for name, layer in layers.items()},
    }


def heatmap_sheet(report: Json, cells: Array) -> Json:
    """The report's own heatmap as a sheet, for a view that cannot be computed from the tensors."""
    plane, metric = Plane.matrix(*folded_shape(tuple(report["shape"]))), report["heatmap"]["metric"]
    marks = ((cells > 1) & (metric == "allowance")) * REJECTED
    sides = zip(report["heatmap"]["cell_shape"], cells_merged(cells, report), strict=True)
    height, width = (extent * span for extent, span in sides)
    return make_sheet(plane, plane.full_region, (height, width), {metric: cells, "marks": marks})


def window_sheet(elements: Elements, window: Plane, top: int, left: int) -> tuple[Json, Region]:
    """A sheet around the worst element of a client's window, and its region in the folded tensor.

    `elements` holds only the window, whose corner is at row `top` and column `left`.
    """
    folded = Plane.matrix(*folded_shape(tuple(elements.report["shape"])))
    row, column = _worst_position(folded, elements.report)
    rows, columns = _region_around(window, row - top, column - left, _MAX_EXACT_ELEMENTS)
    region = range(top + rows.start, top + rows.stop), range(left + columns.start, left + columns.stop)
    return _exact_sheet(elements, window.flat_indices((rows, columns)), folded, region), region


def _offline_sheets(elements: Elements) -> tuple[list[Json], list[str]]:
    """The sheets that fit in a page, and notes on what they leave out."""
    plane = Plane.whole(tuple(elements.report["shape"]))
    if elements.actual.size <= _MAX_EXACT_ELEMENTS:
        return [_exact_sheet(elements, plane.flat_indices(plane.full_region), plane, plane.full_region)], []
    layers = overview(elements, plane, plane.top_level, elements.views)
    region = _region_around(plane, *_worst_position(plane, elements.report), _ELEMENTS_AROUND_WORST)
    sheets = [
        make_sheet(plane, plane.full_region, plane.cell(plane.top_level), layers),
        _exact_sheet(elements, plane.flat_indices(region), plane, region),
    ]
    return sheets, [f"This file holds an overview, and single elements only in {describe_region(region)}."]


def _exact_sheet(elements: Elements, indices: Array, plane: Plane, region: Region) -> Json:
    """A sheet with one element in each cell, and their readouts."""
    layers = elements.measure(indices, layer_names(elements.views))
    return {**make_sheet(plane, region, (1, 1), layers), "readouts": _compressed_readouts(elements, indices)}


def _worst_position(plane: Plane, report: Json) -> tuple[int, int]:
    number = int(np.ravel_multi_index(worst_index(report), report["shape"])) if report["shape"] else 0
    return divmod(number, plane.columns)


def _region_around(plane: Plane, row: int, column: int, count: int) -> Region:
    """A region of at most `count` elements around a position, as near a square as the plane allows."""
    width = min(plane.columns, max(int(count**0.5), count // plane.rows))
    height = min(plane.rows, count // width)
    top = max(0, min(row - height // 2, plane.rows - height))
    left = max(0, min(column - width // 2, plane.columns - width))
    return range(top, top + height), range(left, left + width)


def readouts(elements: Elements, indices: Array) -> Json:
    """The elements' values, errors and bits. All are text, as JavaScript's numbers lose 64-bit integers."""
    block = elements.block(indices)
    values = _value_texts(block)
    with np.errstate(all="ignore"):
        steps = zip(block.steps.tolist(), block.ulps.tolist(), strict=True)
        return {
            "actual": [actual for actual, _ in values],
            "expected": [expected for _, expected in values],
            "error": _error_texts(block),
            "ulps": [str(exact) if 0 < rough < np.inf else f"{rough:g}" for exact, rough in steps],
            "actual_bits": _bit_texts(block.actual),
            "expected_bits": _bit_texts(block.rounded),
        }


def _compressed_readouts(elements: Elements, indices: Array) -> str:
    return _compress(json.dumps(readouts(elements, indices), separators=(",", ":")).encode(), level=6)


def _compress(data: bytes, level: int = 1) -> str:
    return base64.b64encode(zlib.compress(data, level)).decode()


def _value_texts(block: Block) -> list[tuple[str, str]]:
    """Actual and expected, with the same digits as in the report's tables. Integers are written in full."""
    sides, dtype = [python_values(block.actual), python_values(block.expected)], block.actual.dtype
    if is_integer(dtype) or is_integer(block.expected.dtype):
        return [(str(a), str(b)) for a, b in zip(*sides, strict=True)]
    pairs = zip(*jsonable(sides), strict=True)
    return [element_figures({"actual": a, "expected": b}, dtype.name) for a, b in pairs]


def _error_texts(block: Block) -> list[str]:
    if is_integer(block.actual.dtype) and is_integer(block.expected.dtype):
        pairs = zip(block.actual.tolist(), block.expected.tolist(), strict=True)
        return [str(actual - expected) for actual, expected in pairs]
    return [f"{error:.6g}" for error in np.where(block.same & ~block.finite, 0, block.difference).tolist()]


def _bit_fields(dtype: DType) -> list[int]:
    """The widths of a float's sign, exponent and fraction, or of an integer's bytes."""
    bits = bits_of(dtype)
    if is_integer(dtype):
        return [min(bits, 8)] * dtype.itemsize
    sign, fraction = 0 if is_unsigned(dtype) else 1, format_of(dtype).fraction_bits
    return [width for width in (sign, bits - sign - fraction, fraction) if width]


def _bit_texts(values: Array) -> list[str]:
    """Bit patterns in hexadecimal. A complex number has two words."""
    part = part_dtype(values.dtype)
    digits = -(-bits_of(part) // 4)
    words = values.view(f"u{part.itemsize}").reshape(values.size, -1).tolist()
    return [" ".join(f"{word:0{digits}x}" for word in element) for element in words]

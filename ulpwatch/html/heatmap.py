"""Draws a report's heatmap as a PNG, with its colour scale and the marker of the worst element."""

import io
import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ulpwatch.jsonable import Json
from ulpwatch.report.heatmap import cell_extent, max_pool
from ulpwatch.tensors.dtypes import Array
from ulpwatch.tensors.layout import folded_shape

# Pale blues and strong reds differ in lightness as well as hue, so colour-blind readers can tell them apart.
_EXACT = (250, 251, 253)
_COOL = [(232, 239, 247), (198, 216, 236), (150, 184, 219)]
_WARM = [(240, 130, 20), (214, 48, 31), (128, 0, 38)]
_UNBOUNDED = (20, 12, 40)
_NOT_SAMPLED = (200, 200, 200)
_DECADES = 4
_MIN_CELL_PIXELS = 2


@dataclass(frozen=True)
class ColourScale:
    """A logarithmic scale with cool colours up to `pivot`, and warm ones above it."""

    pivot: float

    @classmethod
    def of(cls, report: Json) -> "ColourScale":
        if report["heatmap"]["metric"] == "allowance":
            return cls(1.0)
        # Without an allowance for each element, a failure's top two decades of error are drawn warm.
        largest = np.fmax(np.fmin(float(report["stats"]["max_abs"] or 1), 1e38), 1e-33)
        return cls(
            10.0 ** math.ceil(math.log10(largest) + 1e-6) / (100 if report["status"] == "failed" else 1)
        )

    def colours(self, cells: Array) -> Array:
        with np.errstate(divide="ignore"):
            position = np.log10(cells.astype(np.float64) / self.pivot) / _DECADES
        colours = np.where((position > 0)[..., None], _ramp(_WARM, position), _ramp(_COOL, position + 1))
        colours[cells == 0] = _EXACT
        colours[np.isinf(cells)] = _UNBOUNDED
        colours[np.isnan(cells)] = _NOT_SAMPLED
        return colours.round().astype(np.uint8)

    def legend(self) -> list[tuple[str, str]]:
        """Each swatch's colour, and the largest value that it stands for."""
        bounds = self.pivot * 10.0 ** np.arange(1 - _DECADES, _DECADES + 1)
        colours = self.colours(np.array([0, *bounds / math.sqrt(10), np.inf]))
        labels = ["0", *(f"{bound:.0e}".replace("e-0", "e-").replace("e+0", "e") for bound in bounds), "∞"]
        labels = [
            f"{float(label):g}" if label[-3:] in ("e-2", "e-1", "1e0", "1e1", "1e2") else label
            for label in labels
        ]
        return [
            ("#" + bytes(colour).hex(), label) for colour, label in zip(colours.tolist(), labels, strict=True)
        ]


def _ramp(stops: list[tuple[int, int, int]], position: Array) -> Array:
    places = np.linspace(0, 1, len(stops))
    return np.stack([np.interp(position, places, channel) for channel in zip(*stops, strict=True)], axis=-1)


def cells_merged(cells: Array, report: Json) -> list[int]:
    """How many of the report's cells each of these spans, down and across. A server merges a pass's."""
    return [*map(cell_extent, report["heatmap"]["shape"], cells.shape)]


def at_reported_shape(cells: Array, report: Json) -> Array:
    """Spreads merged cells again, so that the picture keeps its proportions."""
    for axis, span in enumerate(cells_merged(cells, report)):
        cells = cells.take(np.arange(report["heatmap"]["shape"][axis]) // span, axis)
    return cells


def render_png(cells: Array, report: Json, size: int) -> bytes:
    """A picture of at most `size` pixels a side. Cells are merged by their maximum, never by resampling."""
    rows, columns = (cell_extent(length, size // _MIN_CELL_PIXELS) for length in cells.shape)
    cells = max_pool(cells, (rows, columns), maximum=np.fmax)
    width, height = _picture_size(cells.shape, size)
    picture = Image.fromarray(ColourScale.of(report).colours(cells)).resize(
        (width, height), Image.Resampling.NEAREST
    )
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def _picture_size(cells: tuple[int, ...], size: int) -> tuple[int, int]:
    """The width and height in pixels. Cells are square, unless the picture would then be too thin."""
    height, width = (length * max(size // max(cells), size // 4 // length, 1) for length in cells)
    return width, height


def worst_position(report: Json) -> tuple[int, int] | None:
    """The row and column of the worst element, in the tensor folded to a matrix."""
    if not report["mismatches"]:
        return None
    shape = tuple(report["shape"])
    number = int(np.ravel_multi_index(report["mismatches"][0]["index"], shape)) if shape else 0
    return divmod(number, folded_shape(shape)[1])


def heatmap_frame(report: Json, size: int) -> Json:
    """What a page draws around the picture. `marker` is in percent of its height and width."""
    heatmap, position = report["heatmap"], worst_position(report)
    marker = position and [
        100 * (place // extent + 0.5) / cells
        for place, extent, cells in zip(position, heatmap["cell_shape"], heatmap["shape"], strict=True)
    ]
    return {
        "size": size,
        "pixels": _picture_size(tuple(heatmap["shape"]), size),
        "folded": folded_shape(tuple(report["shape"])),
        "marker": marker,
        "legend": ColourScale.of(report).legend(),
    }

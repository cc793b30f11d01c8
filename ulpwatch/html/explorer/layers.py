"""The values that the explorer draws: a layer for each measure of error, by element or pooled into cells.

An element's severity is its error over its allowance, computed by the same code as the verdict.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.execution.check import CheckedOutput
from ulpwatch.guards import bit_patterns, poison
from ulpwatch.html.explorer.planes import RAW_ELEMENTS, Plane, Region
from ulpwatch.jsonable import Json
from ulpwatch.reference import Reference
from ulpwatch.rules import RULES
from ulpwatch.rules.base import CheckContext, ElementRule, Rule
from ulpwatch.scan.numpy_scan import absolute_severity, apply_rule
from ulpwatch.tensors.blocks import Block, make_block
from ulpwatch.tensors.dtypes import Array, DType, Shape, is_complex, parse_dtype, without_spare_bits
from ulpwatch.tensors.layout import flat_piece, row_major_pieces

# With larger blocks, half the time goes to the page faults of their temporaries.
BLOCK_ELEMENTS = 2**14
_FLOAT32 = np.finfo(np.float32)

# Arrays by name. There is always a layer "marks", of the bit flags below.
Layers = dict[str, Array]

# The layers of each view. The first decides which element of a cell is the worst.
VIEWS = {
    "allowance": ("allowance",),
    "absolute": ("absolute",),
    "signed": ("signed",),
    "relative": ("relative",),
    "ulp": ("ulp",),
    "values": ("absolute", "actual", "expected"),
}
NAN, INFINITY, UNWRITTEN, REJECTED = (np.uint8(1 << bit) for bit in range(4))


def _signed(block: Block) -> Array:
    """A complex error keeps its modulus, and takes the sign of its real part."""
    return np.asarray(np.copysign(absolute_severity(block), block.difference.real))


def _relative(block: Block) -> Array:
    error = absolute_severity(block)
    return np.where((error == 0) | ~block.finite, error, error / np.abs(block.wide_expected))


def _real(values: Array) -> Array:
    return np.abs(values) if is_complex(values.dtype) else values


_MEASURES: dict[str, Callable[[Block], Array]] = {
    "absolute": absolute_severity,
    "signed": _signed,
    "relative": _relative,
    "ulp": lambda block: block.ulps,
    "actual": lambda block: _real(block.wide_actual),
    "expected": lambda block: _real(block.wide_expected),
}


@dataclass(frozen=True)
class Elements:
    """An output and its reference as flat arrays, which may be mapped files.

    The allowance view uses `severity` if that is given, and otherwise applies `rules`.
    """

    actual: Array
    expected: Array
    report: Json
    rules: Sequence[ElementRule]
    severity: Array | None = None
    # For a remote store: each downloads the given elements of one tensor, before they are read.
    fetchers: Sequence[Callable[[Array], None]] = ()

    @property
    def views(self) -> list[str]:
        return available_views(bool(self.rules) or self.severity is not None)

    def fetch(self, indices: Array) -> None:
        for fetch in self.fetchers:
            fetch(indices)

    def block(self, indices: Array) -> Block:
        self.fetch(indices)
        return make_block(_take(self.actual, indices), _take(self.expected, indices), {})

    def measure(self, indices: Array, names: Sequence[str]) -> Layers:
        """The named layers at these flat indices, in the shape of `indices`."""
        block = self.block(indices)
        with np.errstate(all="ignore"):
            layers = {name: _to_float32(_MEASURES[name](block)) for name in names if name != "allowance"}
            severity = self._severity(block, indices)
            layers["marks"] = self._marks(block, severity)
        if severity is not None and "allowance" in names:
            layers["allowance"] = severity
        # The last row of a wrapped vector may run past the tensor's end.
        if indices.flat[-1] >= self.actual.size:
            for layer in layers.values():
                layer[indices.ravel() >= self.actual.size] = 0
        return {name: layer.reshape(indices.shape) for name, layer in layers.items()}

    def pooled(self, plane: Plane, region: Region, cell: tuple[int, int], names: Sequence[str]) -> Layers:
        """A region's layers, pooled into cells. It works in pieces, to bound its memory."""
        rows, columns = region
        width = min(len(columns), max(cell[1], BLOCK_ELEMENTS // cell[0]))
        height = max(1, BLOCK_ELEMENTS // width // cell[0]) * cell[0]

        def piece(top: int, left: int) -> Layers:
            indices = plane.flat_indices((rows[top : top + height], columns[left : left + width]))
            return pool_layers(self.measure(indices, names), cell)

        # Many pieces are fetched together, since each fetch waits for the network.
        ahead, pieces = max(1, RAW_ELEMENTS // len(columns) // height) * height, []
        for top in range(0, len(rows), height):
            if self.fetchers and top % ahead == 0 and ahead > height:
                self.fetch(plane.flat_indices((rows[top : top + ahead], columns)))
            pieces.append([piece(top, left) for left in range(0, len(columns), width)])
        return {name: np.block([[each[name] for each in band] for band in pieces]) for name in pieces[0][0]}

    def _severity(self, block: Block, indices: Array) -> Array | None:
        if self.severity is not None:
            return _take(self.severity, indices)
        return _block_severity(block, self.rules) if self.rules else None

    def _marks(self, block: Block, severity: Array | None) -> Array:
        """Each element's flags. A NaN or infinity that the reference has too, as in a mask, gets none."""
        wrong = ~block.same if severity is None else severity > 1
        marks = np.zeros(wrong.size, np.uint8) if severity is None else wrong * REJECTED
        if (nonfinite := wrong & ~block.finite).any():
            culprit = np.where(np.isfinite(block.wide_actual), block.wide_expected, block.wide_actual)
            marks |= nonfinite * np.where(np.isnan(culprit), NAN, INFINITY)
        # A kernel can also overflow to the poison's very bits, and then the two cannot be told apart here.
        causes = {finding["cause"] for finding in self.report["findings"]}
        if "unwritten" in causes and "nonfinite" not in causes:
            start = without_spare_bits(poison(block.actual.dtype, True))
            unwritten = wrong & (bit_patterns(block.actual) == bit_patterns(start)[0])
            marks[unwritten] = marks[unwritten] & REJECTED | UNWRITTEN
        return marks


def elements_of(output: CheckedOutput, report: Json) -> Elements:
    assert output.expected is not None
    rules, severity = rebuild_element_rules(report), None
    if not rules and output.reference and _element_rules(output.reference.rules):
        severity = _reference_severity(output.actual, output.reference)
    return Elements(flat_piece(output.actual, ()), flat_piece(output.expected, ()), report, rules, severity)


def overview(elements: Elements, plane: Plane, level: int, views: list[str]) -> Layers:
    return elements.pooled(plane, plane.full_region, plane.cell(level), layer_names(views))


def worst_index(report: Json) -> Shape:
    return tuple(report["mismatches"][0]["index"]) if report["mismatches"] else (0,) * len(report["shape"])


def available_views(allowance: bool) -> list[str]:
    return [view for view in VIEWS if allowance or view != "allowance"]


def layer_names(views: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for view in views for name in VIEWS[view]))


def rebuild_element_rules(report: Json) -> list[ElementRule]:
    """Rebuilds a report's element rules. Empty if any of them needs more than actual and expected."""
    if report["sampling"] or any(check["rule"] not in RULES for check in report["checks"]):
        return []
    one = np.ones(1, parse_dtype(report["dtype"]))
    try:
        rules = _element_rules([_rebuild_rule(check, one.dtype) for check in report["checks"]])
        # A rule that needs an auxiliary tensor raises KeyError here.
        _block_severity(make_block(one, one, {}), rules)
    except (InputError, KeyError):
        return []
    return [] if any(type(rule).bind is not Rule.bind for rule in rules) else rules


def _rebuild_rule(check: Json, dtype: DType) -> Rule:
    rule = RULES[check["rule"]].parse(check["params"]).resolve(CheckContext(dtype))
    return rule.with_unrounded(bool(check["details"].get("unrounded")))


def _element_rules(rules: Sequence[Rule]) -> list[ElementRule]:
    return [rule for rule in rules if isinstance(rule, ElementRule)]


def _block_severity(block: Block, rules: Sequence[ElementRule]) -> Array:
    severity = np.zeros(block.actual.size)
    with np.errstate(all="ignore"):
        for rule in rules:
            apply_rule(rule, block, severity)
    return _to_float32(severity)


def _reference_severity(actual: Array, reference: Reference) -> Array:
    """Every element's severity, flat. It needs the auxiliary tensors, which exist only while judging."""
    found, rules = np.empty(actual.size, np.float32), _element_rules(reference.rules)
    for start, index in row_major_pieces(actual.shape, BLOCK_ELEMENTS):
        aux_tensors = {name: flat_piece(aux, index) for name, aux in reference.aux_tensors.items()}
        block = make_block(flat_piece(actual, index), flat_piece(reference.expected, index), aux_tensors)
        found[start : start + block.actual.size] = _block_severity(block, rules)
    return found


def _to_float32(values: Array) -> Array:
    """Converts to float32, clamping so that no error underflows to zero or overflows to infinity."""
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
        if (lost := ((single == 0) | np.isinf(single)) & (single != values)).any():
            single[lost] = np.sign(values[lost]) * np.clip(np.abs(values[lost]), _FLOAT32.tiny, _FLOAT32.max)
    return single


def _take(flat: Array, indices: Array) -> Array:
    # As bytes, because `take` would copy the whole of a file whose elements are not aligned.
    return np.asarray(flat.view(f"V{flat.itemsize}").take(indices.ravel(), mode="clip")).view(flat.dtype)


def pool_layers(layers: Layers, cell: tuple[int, int]) -> Layers:
    """Merges elements into cells of the shape `cell`, whose sides are powers of two. The worst one wins."""
    for axis, extent in enumerate(cell):
        for _ in range(extent.bit_length() - 1):
            layers = _halved(layers, axis)
    return layers


def _halved(layers: Layers, axis: int) -> Layers:
    """Merges neighbours along `axis`. Actual and expected come from the element with the larger error."""
    pairs = {name: _neighbours(layer, axis) for name, layer in layers.items()}
    halved = {}
    for name, (first, second) in pairs.items():
        if name == "marks":
            halved[name] = first | second
        elif name == "signed":
            halved[name] = np.where(np.abs(second) > np.abs(first), second, first)
        elif name in ("actual", "expected"):
            halved[name] = np.where(pairs["absolute"][1] > pairs["absolute"][0], second, first)
        else:
            halved[name] = np.maximum(first, second)
    return halved


def _neighbours(layer: Array, axis: int) -> tuple[Array, Array]:
    if layer.shape[axis] % 2:
        layer = np.concatenate([layer, layer.take([-1], axis)], axis)
    return (layer[:, ::2], layer[:, 1::2]) if axis else (layer[::2], layer[1::2])

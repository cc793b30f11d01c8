"""Each element's error over its allowance, by the verdict's own arithmetic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ulpwatch.errors import InputError
from ulpwatch.execution.assess import Assessed
from ulpwatch.guards import bit_patterns, poison
from ulpwatch.html.explorer.planes import RAW_ELEMENTS, Plane, Region
from ulpwatch.jsonable import Json
from ulpwatch.reference import Reference
from ulpwatch.rules import RULES
from ulpwatch.rules.base import CheckContext, ElementRule, Rule
from ulpwatch.scan.numpy_scan import absolute_severity, apply_rule
from ulpwatch.tensors.blocks import Block, make_block
from ulpwatch.tensors.dtypes import Array, DType, Shape, is_complex, parse_dtype
from ulpwatch.tensors.layout import flat_piece, row_major_pieces

# With larger blocks, half the time goes to the page faults of their temporaries.
BLOCK_ELEMENTS = 2**14
_SINGLE = np.finfo(np.float32)


def rebuild_element_rules(report: Json) -> list[ElementRule]:
    """The report's element rules, if actual and expected are all that they need. Otherwise none."""
    if report["sampling"] or any(check["rule"] not in RULES for check in report["checks"]):
        return []
    one = np.ones(1, parse_dtype(report["dtype"]))
    try:
        rules = element_rules([_rule_again(check, one.dtype) for check in report["checks"]])
        # A rule that wants an aid asks for it by name.
        severity_of(make_block(one, one, {}), rules)
    except (InputError, KeyError):
        return []
    return [] if any(type(rule).bind is not Rule.bind for rule in rules) else rules


def _rule_again(check: Json, dtype: DType) -> Rule:
    rule = RULES[check["rule"]].parse(check["params"]).resolve(CheckContext(dtype))
    return rule.unrounded(bool(check["details"].get("unrounded")))


def element_rules(rules: Sequence[Rule]) -> list[ElementRule]:
    return [rule for rule in rules if isinstance(rule, ElementRule)]


def severity_of(block: Block, rules: Sequence[ElementRule]) -> Array:
    severity = np.zeros(block.actual.size)
    with np.errstate(all="ignore"):
        for rule in rules:
            apply_rule(rule, block, severity)
    return narrowed(severity)


def severities(actual: Array, solution: Reference) -> Array:
    """Flat. Only whoever judged has the aids in `solution`."""
    found, rules = np.empty(actual.size, np.float32), element_rules(solution.rules)
    for start, index in row_major_pieces(actual.shape, BLOCK_ELEMENTS):
        aux_tensors = {name: flat_piece(aux, index) for name, aux in solution.aux_tensors.items()}
        block = make_block(flat_piece(actual, index), flat_piece(solution.expected, index), aux_tensors)
        found[start : start + block.actual.size] = severity_of(block, rules)
    return found


def narrowed(values: Array) -> Array:
    """As float32, in which no error becomes zero and no finite one infinite."""
    with np.errstate(all="ignore"):
        single = values.astype(np.float32)
        if (lost := ((single == 0) | np.isinf(single)) & (single != values)).any():
            single[lost] = np.sign(values[lost]) * np.clip(np.abs(values[lost]), _SINGLE.tiny, _SINGLE.max)
    return single


# MERGED: What each view draws of an element, and how a cell takes the worst of its elements.


# By name, and always with "marks".
Layers = dict[str, Array]

# The first layer of a view says which element is the worst.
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
    """Flat tensors, which may be mapped files. The allowance comes from `severity`, or else from `rules`."""

    actual: Array
    expected: Array
    report: Json
    rules: Sequence[ElementRule]
    severity: Array | None = None
    # From a remote store, each of these downloads one tensor's elements before they are read.
    fetchers: Sequence[Callable[[Array], None]] = ()

    @property
    def views(self) -> list[str]:
        return available_views(bool(self.rules) or self.severity is not None)

    def fetch(self, numbers: Array) -> None:
        for fetch in self.fetchers:
            fetch(numbers)

    def block(self, numbers: Array) -> Block:
        self.fetch(numbers)
        return make_block(_taken(self.actual, numbers), _taken(self.expected, numbers), {})

    def measure(self, numbers: Array, names: Sequence[str]) -> Layers:
        block = self.block(numbers)
        with np.errstate(all="ignore"):
            layers = {name: narrowed(_MEASURES[name](block)) for name in names if name != "allowance"}
            severity = self._severity(block, numbers)
            layers["marks"] = self._marks(block, severity)
        if severity is not None and "allowance" in names:
            layers["allowance"] = severity
        # The end of a wrapped line's last row.
        if numbers.flat[-1] >= self.actual.size:
            for layer in layers.values():
                layer[numbers.ravel() >= self.actual.size] = 0
        return {name: layer.reshape(numbers.shape) for name, layer in layers.items()}

    def pooled(self, plane: Plane, region: Region, cell: tuple[int, int], names: Sequence[str]) -> Layers:
        """A few cells at a time, so that memory holds little more than the answer."""
        rows, columns = region
        width = min(len(columns), max(cell[1], BLOCK_ELEMENTS // cell[0]))
        height = max(1, BLOCK_ELEMENTS // width // cell[0]) * cell[0]

        def piece(top: int, left: int) -> Layers:
            numbers = plane.flat_indices((rows[top : top + height], columns[left : left + width]))
            return pool_layers(self.measure(numbers, names), cell)

        # Many pieces are fetched together, since each fetch waits for the network.
        ahead, pieces = max(1, RAW_ELEMENTS // len(columns) // height) * height, []
        for top in range(0, len(rows), height):
            if self.fetchers and top % ahead == 0 and ahead > height:
                self.fetch(plane.flat_indices((rows[top : top + ahead], columns)))
            pieces.append([piece(top, left) for left in range(0, len(columns), width)])
        return {name: np.block([[each[name] for each in band] for band in pieces]) for name in pieces[0][0]}

    def _severity(self, block: Block, numbers: Array) -> Array | None:
        if self.severity is not None:
            return _taken(self.severity, numbers)
        return severity_of(block, self.rules) if self.rules else None

    def _marks(self, block: Block, severity: Array | None) -> Array:
        """A NaN or an infinity that should be there, as in a mask, has no mark."""
        wrong = ~block.same if severity is None else severity > 1
        marks = np.zeros(wrong.size, np.uint8) if severity is None else wrong * REJECTED
        if (odd := wrong & ~block.finite).any():
            shown = np.where(np.isfinite(block.wide_actual), block.wide_expected, block.wide_actual)
            marks |= odd * np.where(np.isnan(shown), NAN, INFINITY)
        # A kernel can also overflow to the poison's very bits, and then the two cannot be told apart here.
        causes = {finding["cause"] for finding in self.report["findings"]}
        if "unwritten" in causes and "nonfinite" not in causes:
            left = wrong & (bit_patterns(block.actual) == bit_patterns(poison(block.actual.dtype, True))[0])
            marks[left] = marks[left] & REJECTED | UNWRITTEN
        return marks


def available_views(allowance: bool) -> list[str]:
    return [view for view in VIEWS if allowance or view != "allowance"]


def layer_names(views: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(name for view in views for name in VIEWS[view]))


def _taken(flat: Array, numbers: Array) -> Array:
    # As bytes, because `take` would copy the whole of a file whose elements are not aligned.
    return np.asarray(flat.view(f"V{flat.itemsize}").take(numbers.ravel(), mode="clip")).view(flat.dtype)


def pool_layers(layers: Layers, cell: tuple[int, int]) -> Layers:
    for axis, extent in enumerate(cell):
        for _ in range(extent.bit_length() - 1):
            layers = _halved(layers, axis)
    return layers


def _halved(layers: Layers, axis: int) -> Layers:
    """A cell's actual and expected are those of one element: the one with the largest error."""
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


def overview(elements: Elements, plane: Plane, level: int, views: list[str]) -> Layers:
    return elements.pooled(plane, plane.full_region, plane.cell(level), layer_names(views))


def worst_index(report: Json) -> Shape:
    return tuple(report["mismatches"][0]["index"]) if report["mismatches"] else (0,) * len(report["shape"])


def elements_of(output: Assessed, report: Json) -> Elements:
    assert output.expected is not None
    rules, severity = rebuild_element_rules(report), None
    if not rules and output.solution and element_rules(output.solution.rules):
        severity = severities(output.actual, output.solution)
    return Elements(flat_piece(output.actual, ()), flat_piece(output.expected, ()), report, rules, severity)

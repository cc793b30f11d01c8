"""Whether a failure's errors have the size and the randomness that a declaration of precision would give.

A declaration allows far more than it typically causes, so passing under it proves little by itself.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.causes.values import factor_and_offset
from ulpwatch.diagnose.declarations import Declaration
from ulpwatch.diagnose.hypothesis import NARROW_FORMATS, resembles
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.families import Family, is_smooth
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.error_model.precision import OPERAND_FORMATS
from ulpwatch.ops.activations import Gelu, Glu
from ulpwatch.ops.base import BoundOp
from ulpwatch.ops.elementwise import Tanh, Unary
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import RowProducts
from ulpwatch.ops.normalisation import SoftMax, Softmax
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.report.model import Report
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, widen
from ulpwatch.tensors.rounding import round_to

# The formats to which a kernel may have narrowed its inputs or its sums, by name.
NARROWED_TO = {"tf32": OPERAND_FORMATS["tf32"]} | {name: FORMATS[DTYPES[name]] for name in NARROW_FORMATS}
# A kernel whose errors come from a declaration uses at least this share of its allowance somewhere.
_LEAST_SHARE = 0.03
# Winograd's 2 x 2 tiles use less than this share of an allowance that is meant for larger ones.
_SMALLEST_TILE_SHARE = 0.08
# The fast forms of functions, other than the approximate tanh, err by less than this.
_FAST_FORMS = 2.0**-20
# How far an op other than a dot product may plausibly magnify one rounding.
_AMPLIFIED = 32


@dataclass(frozen=True)
class Plausibility:
    op_slice: OpSlice
    family: Family | None
    bound_op: BoundOp

    @cached_property
    def has_trend(self) -> bool:
        """Rounding errors look random. A trend comes from no format, and neither do values that all grow."""
        elements = self.op_slice.elements
        grown = (np.abs(elements.actual) > np.abs(elements.reference))[elements.wrong]
        return bool(
            is_smooth(self.op_slice)
            or any(resembles(elements, x.prediction) for x in factor_and_offset(elements))
            or (len(grown) >= 16 and grown.mean() > 0.95 and np.ptp(elements.reference) > 0)
            or self._sign_follows_argument()
        )

    @cached_property
    def format_of_output(self) -> str | None:
        """The narrower format that every value of the output fits, as if copied from such an accumulator."""
        elements = self.op_slice.elements
        for name in NARROW_FORMATS:
            fits = np.array_equal(widen(round_to(elements.actual, DTYPES[name])), elements.actual)
            if fits and DTYPES[name].itemsize < elements.dtype.itemsize:
                return name
        return None

    def allows(self, declaration: Declaration, emulated: Sequence[Array]) -> bool:
        """`emulated` has the results of kernels that follow the declaration, if there are any."""
        elements, kind, name = self.op_slice.elements, declaration.kind, declaration.value
        if kind == "fast_math":
            # A fast function's error may have a trend too, but only the approximate tanh's can be large.
            is_tiny = np.all(elements.excess <= _FAST_FORMS * np.fmax(np.abs(elements.reference), 1))
            has_tanh = isinstance(self.op_slice.op, Tanh | Gelu | Glu | Gemm)
            return bool(is_tiny) or not (has_tanh and self.has_trend)
        if self.has_trend or not self._suits_dtypes(declaration):
            return False
        if isinstance(self.family, DotFamily) and kind not in ("inputs", "accumulate", "algorithm"):
            sizes = [self._rms(widen(round_to(x, elements.dtype)) - elements.reference) for x in emulated]
            return bool(sizes) and min(sizes) / 3 < self._rms(elements.block.error) < 3 * max(sizes)
        return name not in NARROWED_TO or self._has_size_of_roundings(declaration)

    def is_cut_off(self, in_order: Array) -> bool:
        """Whether the errors are what a matrix unit cuts off. `in_order` is its result, which loses most."""
        elements = self.op_slice.elements
        errors, own = elements.actual - elements.reference, in_order - elements.reference

        def scatter(values: Array) -> float:
            slope = np.nansum(values * elements.reference) / np.nansum(np.square(elements.reference))
            return self._rms(values - slope * elements.reference)

        # A true factor leaves no scatter.
        return bool(0.05 < np.nansum(errors) / np.nansum(own) < 1.5 and scatter(errors) > scatter(own) / 16)

    def is_typical(self, declaration: Declaration, report: Report) -> bool:
        """Whether the output uses the share of its allowance, in this report, that the declaration gives."""
        if declaration.kind in ("fast_math", "accumulate"):
            return True
        share = next((check.value or 0 for check in report.checks if check.rule == "auto"), 1)
        if declaration.kind == "algorithm":
            return share < _SMALLEST_TILE_SHARE or self._varies_within_tiles()
        return share > _LEAST_SHARE

    def _suits_dtypes(self, declaration: Declaration) -> bool:
        kind, name, held = declaration.kind, declaration.value, self.format_of_output
        output, operands = self.op_slice.elements.dtype, self.bound_op.operand_dtypes
        if name in NARROWED_TO and held and (name != held or kind == "inputs"):
            return False
        if kind in ("partials", "intermediates"):
            # Such a kernel stores what it gets or gives. Float8 allows so much that most faults would fit.
            return name in [x.name for x in (output, *operands) if x.itemsize > 1]
        if kind in ("inputs", "accumulate") and isinstance(self.bound_op.op, ScaledMatmul | RowProducts):
            # In a quantised product, a wrong scale or nibble gives errors that look as random, of any size.
            return name == held
        if kind == "inputs":
            # By size, float16 cannot be told from tf32. Few kernels narrow what already has 16 bits.
            return name != "float16" and any(x.itemsize > 2 for x in operands)
        # If more than a sum were narrow, the output would fit the format. A narrow sum is emulated.
        return kind != "accumulate" or isinstance(self.family, DotFamily) or name in (held, output.name)

    def _has_size_of_roundings(self, declaration: Declaration) -> bool:
        elements, u = self.op_slice.elements, NARROWED_TO[declaration.value].unit_roundoff
        if not isinstance(self.family, DotFamily):
            error, size = (np.nansum(np.abs(x)) for x in (elements.block.error, elements.reference))
            return bool(error < _AMPLIFIED * u * size)
        least, most = (bound * u for bound in self.family.roundings())
        ratios = (elements.block.error / bound for bound in (least, most + elements.half_step))
        low, high = (math.sqrt(np.nansum(x**2) / np.sum(~np.isnan(x))) for x in ratios)
        # Unlike an accumulator, rounded operands cost no more in a longer sum.
        return low > 0.1 and (low if declaration.kind == "inputs" else high) < 1.5

    def _sign_follows_argument(self) -> bool:
        """Whether neighbouring arguments err the same way, which shows through a 16-bit output's rounding."""
        op, x, elements = self.op_slice.op, self.op_slice.wide, self.op_slice.elements
        if not isinstance(op, Unary | Glu | Softmax | SoftMax):
            return False
        signs = np.sign(elements.actual - elements.reference)
        signs = signs * np.sign(self.op_slice.at_elements(x["b"])) if isinstance(op, Glu) else signs
        # A softmax's result says where its argument lies in the row.
        is_softmax = isinstance(op, Softmax | SoftMax)
        arguments = elements.reference if is_softmax else self.op_slice.at_elements(x[op.inputs[0]])
        erring = elements.block.error > elements.half_step
        _, first = np.unique(arguments[erring], return_index=True)
        return len(first) >= 8 and bool(np.mean(np.diff(signs[erring][first]) != 0) < 0.2)

    def _varies_within_tiles(self) -> bool:
        """Whether a convolution errs more at some places in each tile, as Winograd's larger tiles do."""
        elements = self.op_slice.failure.elements
        squares = np.nan_to_num(np.square(elements.block.error))
        for places in np.unravel_index(elements.numbers, self.op_slice.failure.shape)[1:3]:
            means = [np.bincount(places % x, squares) / np.bincount(places % x) for x in (4, 6)]
            if not any(x.max() > 2 * x.min() for x in means):
                return False
        return True

    def _rms(self, errors: Array) -> float:
        """In units of each element's present allowance."""
        return float(np.sqrt(np.mean(np.square(np.nan_to_num(errors / self.op_slice.elements.allowance)))))

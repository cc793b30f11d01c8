"""Arithmetic narrower than declared, and the declaration under which the output would pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulpwatch.diagnose.causes.values import factor_and_offset
from ulpwatch.diagnose.declarations import Declaration, declarations, named_in, sensitivity_cost
from ulpwatch.diagnose.failure import Elements, finite_median
from ulpwatch.diagnose.hypothesis import NARROW_FORMATS, Hypothesis, description_length, resembles
from ulpwatch.diagnose.op_causes.attention import AttentionFamily
from ulpwatch.diagnose.op_causes.dots import DotFamily
from ulpwatch.diagnose.op_causes.emulations import emulate
from ulpwatch.diagnose.op_causes.families import Family, intermediates_of, is_smooth
from ulpwatch.diagnose.op_causes.intermediates import Intermediate
from ulpwatch.diagnose.op_causes.norms import NormFamily, SoftmaxFamily
from ulpwatch.diagnose.op_slice import OpSlice
from ulpwatch.diagnose.wording import finding
from ulpwatch.error_model.hardware import MATRIX_UNITS
from ulpwatch.error_model.precision import OPERAND_FORMATS, Precision, rint_away
from ulpwatch.errors import InputError
from ulpwatch.ops import bind_op
from ulpwatch.ops.activations import Gelu, Glu
from ulpwatch.ops.attention import Attention
from ulpwatch.ops.convolution import Conv2d
from ulpwatch.ops.elementwise import Tanh, Unary
from ulpwatch.ops.gemm import Gemm
from ulpwatch.ops.matmul import RowProducts
from ulpwatch.ops.normalisation import SoftMax, Softmax
from ulpwatch.ops.scaled_matmul import ScaledMatmul
from ulpwatch.reference import OpCall, compute_reference
from ulpwatch.report.model import Finding, Report
from ulpwatch.rules.auto import Auto
from ulpwatch.rules.base import Rule
from ulpwatch.rules.matrix_unit import MatrixUnitBits
from ulpwatch.scan.judge import judge
from ulpwatch.scan.vacuous_pass import withhold_vacuous_pass
from ulpwatch.tensors.dtypes import DTYPES, FORMATS, Array, is_integer, widen
from ulpwatch.tensors.rounding import round_to, spacing

_OPERAND_FORMATS = {"tf32": OPERAND_FORMATS["tf32"]} | {
    name: FORMATS[DTYPES[name]] for name in NARROW_FORMATS
}
# A kernel whose errors come from a declaration uses at least this share of its allowance somewhere.
_LEAST_SHARE = 0.03
# Winograd's 2 x 2 tiles use less than this share of an allowance that is meant for larger ones.
_SMALLEST_TILE_SHARE = 0.08
# The fast forms of functions, other than the approximate tanh, err by less than this.
_FAST_FORMS = 2.0**-20
# How far an op other than a dot product may plausibly magnify one rounding.
_AMPLIFIED = 32
# A problem within these many values and multiplications is judged again whole.
_WHOLE_VALUES = 2**20
_WHOLE_PRODUCTS = 2**28


@dataclass(frozen=True)
class PrecisionAnalysis:
    """Tests whether a failure comes from narrow arithmetic, on a slice of the op."""

    op_slice: OpSlice
    family: Family | None
    op_call: OpCall

    def confirmed(self, clause: str) -> Finding:
        """The finding for a hypothesis that matched, with the declaration that passes if there is one."""
        emulated = [x for x, hypothesis in self._emulations if hypothesis.clause == clause]
        others = [x for x in self._declarations if "float8" not in x.value]
        tried = [*emulated, *named_in(clause, others), *others]
        for number, declaration in enumerate(tried):
            if declaration not in tried[:number] and (report := self._passing(declaration)):
                return self._finding(declaration, report, f": {clause}")
        return finding("low_precision", clause, self.op_slice.sample_size)

    @cached_property
    def intermediates(self) -> list[Intermediate]:
        return list(intermediates_of(self.op_slice, self.family))

    @cached_property
    def operands(self) -> list[Hypothesis]:
        """Hypotheses in which the inputs, and perhaps the results too, are narrowed."""
        hypotheses = list(_rounded_operands(self.op_slice))
        if (name := self._format_of_output) is None:
            return hypotheses
        return hypotheses + [
            x._replace(
                clause=x.clause.replace("inputs", "inputs and results"),
                prediction=widen(round_to(x.prediction, DTYPES[name])),
            )
            for x in hypotheses
            if x.clause.endswith(f"rounded to {name}")
        ]

    @cached_property
    def accumulators(self) -> list[Hypothesis]:
        """The sums repeated in each narrower format, and under the other declarations that change them."""
        emulated = [hypothesis for _, hypothesis in self._emulations]
        if not isinstance(self.family, DotFamily | SoftmaxFamily | NormFamily):
            return emulated
        return emulated + [
            Hypothesis("low_precision", f"the errors follow those of a {name} accumulator", result, 4)
            for name in (NARROW_FORMATS if self.op_slice.elements.dtype == np.float64 else NARROW_FORMATS[:2])
            for result in self.family.accumulated(name)
        ]

    @cached_property
    def _declarations(self) -> list[Declaration]:
        bound_op, op = self.op_call.bound_op, self.op_call.bound_op.op
        multiplies = isinstance(op, Attention) or (
            bool(bound_op.dot_length) and "x" not in self.op_slice.inputs
        )
        sums = isinstance(self.family, DotFamily | AttentionFamily) or multiplies
        # Winograd's algorithm needs windows that overlap.
        has_tiles = (
            isinstance(op, Conv2d) and op.stride == (1, 1) and max(bound_op.types["weight"].shape[1:3]) > 1
        )
        found = declarations(
            bound_op.precision, bound_op.operand_dtypes, self.op_slice.elements.dtype, multiplies, sums
        )
        return [x for x in found if x.kind != "algorithm" or has_tiles]

    @cached_property
    def _emulations(self) -> list[tuple[Declaration, Hypothesis]]:
        """What kernels give that compute as a declaration says."""
        bound_op, found = self.op_call.bound_op, []
        for declaration in self._declarations:
            declared = replace(bound_op, precision=declaration.applied_to(bound_op.precision))
            arithmetic = declared.arithmetic(self.op_slice.elements.dtype)
            for words, result in emulate(declaration, arithmetic, self.op_slice, self.family):
                clause = f"the errors follow those of {words}"
                found.append((declaration, Hypothesis("low_precision", clause, result, 4)))
        return found

    def emulated(self) -> Finding | None:
        """A finding if narrow inputs or a narrow accumulator come near to the output.

        Near is enough, as the kernel may order its sums otherwise, or round more than the inputs.
        """
        elements = self.op_slice.elements
        near = [x for x in self.operands + self.accumulators if resembles(elements, x.prediction)]
        if not near:
            return None
        clause = min(near, key=lambda x: description_length(elements, x)).clause
        return self.confirmed(clause.replace("the output matches", "the errors follow those of"))

    def cut_by_unit(self) -> Finding | None:
        """A finding if what looks like a factor or an offset is what a matrix unit cuts off."""
        elements = self.op_slice.elements
        errors = elements.actual - elements.reference

        def scatter(values: Array) -> float:
            slope = np.nansum(values * elements.reference) / np.nansum(np.square(elements.reference))
            return _rms(values - slope * elements.reference, elements)

        for declaration, hypothesis in self._emulations:
            if declaration.kind in ("hardware", "promote_every") or declaration.value == "3xtf32":
                own = hypothesis.prediction - elements.reference
                # A sum in order loses most. A true factor leaves no scatter, since it cuts nothing.
                is_like = (
                    0.05 < np.nansum(errors) / np.nansum(own) < 1.5 and scatter(errors) > scatter(own) / 16
                )
                if is_like and (report := self._passing(declaration)):
                    return self._finding(
                        declaration, report, ": the errors have the sign and size that this gives"
                    )
        return None

    def by_size(self) -> Finding | None:
        """A finding if the errors are everywhere, have a narrower format's size, and pass under it."""
        elements = self.op_slice.elements
        if is_integer(elements.dtype) or not elements.block.finite[elements.wrong].all() or len(elements) < 4:
            return None
        # A correct kernel's noise is everywhere too, so only errors comparable to the rejected ones count.
        share = np.mean(elements.excess > finite_median(elements.excess[elements.wrong]) / 32)
        if share < 0.2 or (
            not self._under_auto and self._passes_with(self.op_call.bound_op.precision, [Auto()])
        ):
            return None
        # Rounding errors look random. A systematic trend comes from no format.
        is_systematic = is_smooth(self.op_slice) or any(
            resembles(elements, x.prediction) for x in factor_and_offset(elements)
        )
        # Nor does a narrow format make every value larger.
        grown = (np.abs(elements.actual) > np.abs(elements.reference))[elements.wrong]
        is_systematic = is_systematic or (
            len(grown) >= 16 and grown.mean() > 0.95 and np.ptp(elements.reference) > 0
        )
        if is_systematic and (cut := self.cut_by_unit()):
            return cut
        is_systematic = is_systematic or self._sign_follows_argument()
        # A fast function's error may have a trend too, but only the approximate tanh's can be large.
        is_tiny = np.all(elements.excess <= _FAST_FORMS * np.fmax(np.abs(elements.reference), 1))
        may_be_fast = is_tiny or not isinstance(self.op_slice.op, Tanh | Gelu | Glu | Gemm)
        for declaration in self._declarations:
            if (
                (declaration.kind == "fast_math" and may_be_fast) or not is_systematic
            ) and self._is_plausible(declaration):
                report = self._passing(declaration)
                if report and self._is_typical(declaration, report):
                    return self._finding(declaration, report, "")
        return None

    def other_bits(self) -> Finding | None:
        """A finding for an output that is accurate enough, and failed only for the bits that it has."""
        checks, precision = self.op_slice.failure.report.checks, self.op_call.bound_op.precision
        if any(check.reason == "promotion" for check in checks):
            return self.confirmed("the output has the very bits of a sum with no promotion to float32")
        if [check.rule for check in checks if not check.passed] != [MatrixUnitBits.name]:
            return None
        changes: list[dict[str, str | int | None]] = [{"hardware": name} for name in MATRIX_UNITS]
        changes += [{"promote_every": span} for span in (None, 32, 64, 128, 256)]
        for change in changes:
            subject = (
                "no promotion to float32" if None in change.values() else f"another {next(iter(change))}"
            )
            declaration = Declaration(f"{subject} is", change)
            declared = declaration.applied_to(precision)
            if declared != precision and self._passes_with(declared, [MatrixUnitBits()], may_be_whole=False):
                return finding("rounding", declaration.clause(), self.op_slice.sample_size)
        if not self._passes_with(precision, [Auto()]):
            return None
        clause = "it passes auto, so it probably adds in another order, or without the matrix unit"
        return finding("rounding", clause)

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

    def _is_typical(self, declaration: Declaration, report: Report) -> bool:
        """Whether the errors use the share of a declaration's allowance that its own errors would."""
        if declaration.kind in ("fast_math", "accumulate"):
            return True
        share = next((check.value or 0 for check in report.checks if check.rule == Auto.name), 1)
        if declaration.kind == "algorithm":
            return share < _SMALLEST_TILE_SHARE or self._varies_within_tiles()
        return share > _LEAST_SHARE

    def _varies_within_tiles(self) -> bool:
        """Whether a convolution errs more at some places in each tile, as Winograd's larger tiles do."""
        elements = self.op_slice.failure.elements
        squares = np.nan_to_num(np.square(elements.block.error))
        for places in np.unravel_index(elements.numbers, self.op_slice.failure.shape)[1:3]:
            means = [np.bincount(places % x, squares) / np.bincount(places % x) for x in (4, 6)]
            if not any(x.max() > 2 * x.min() for x in means):
                return False
        return True

    def _is_plausible(self, declaration: Declaration) -> bool:
        """Whether the errors have the size that this declaration typically causes.

        A declaration allows far more than that, so passing under it proves little.
        """
        elements, name = self.op_slice.elements, declaration.value
        if declaration.kind in ("partials", "intermediates"):
            # Such a kernel stores values in the dtype that it gets or gives.
            dtypes = [x.name for x in (elements.dtype, *self.op_call.bound_op.operand_dtypes)]
            # Float8 allows so much that most wrong formulas would fit.
            if name not in dtypes or "float8" in name:
                return False
        elif (
            declaration.kind in ("inputs", "accumulate")
            and self._is_quantised
            and name != self._format_of_output
        ):
            # A wrong scale or nibble gives errors that look as random, and may have any size.
            return False
        elif declaration.kind == "inputs" and (name == "float16" or self._has_narrow_operands):
            # By size, float16 cannot be told from tf32. Few kernels narrow what already has 16 bits.
            return False
        if isinstance(self.family, DotFamily) and declaration.kind not in (
            "fast_math",
            "inputs",
            "accumulate",
            "algorithm",
        ):
            emulated = (x.prediction for own, x in self._emulations if own == declaration)
            sizes = [
                _rms(widen(round_to(x, elements.dtype)) - elements.reference, elements) for x in emulated
            ]
            size = _rms(elements.block.error, elements)
            return bool(sizes) and min(sizes) / 3 < size < 3 * max(sizes)
        if name not in _OPERAND_FORMATS:
            return True
        held = self._format_of_output
        if held and (name != held or declaration.kind == "inputs"):
            return False
        if not isinstance(self.family, DotFamily):
            # If more than a sum were narrow, the output would fit the format. A narrow sum is emulated.
            if declaration.kind == "accumulate" and name not in (held, elements.dtype.name):
                return False
            error, size = (np.nansum(np.abs(x)) for x in (elements.block.error, elements.reference))
            return bool(error < _AMPLIFIED * _OPERAND_FORMATS[name].unit_roundoff * size)
        least, most = (bound * _OPERAND_FORMATS[name].unit_roundoff for bound in self.family.roundings())
        ratios = (elements.block.error / bound for bound in (least, most + elements.half_step))
        low, high = (math.sqrt(np.nansum(x**2) / np.sum(~np.isnan(x))) for x in ratios)
        # Unlike an accumulator, rounded operands cost no more in a longer sum.
        return low > 0.1 and (low if declaration.kind == "inputs" else high) < 1.5

    @property
    def _is_quantised(self) -> bool:
        """ggml's products are given as dequantised values."""
        return isinstance(self.op_call.bound_op.op, ScaledMatmul | RowProducts)

    @property
    def _has_narrow_operands(self) -> bool:
        return all(x.itemsize <= 2 for x in self.op_call.bound_op.operand_dtypes)

    @cached_property
    def _format_of_output(self) -> str | None:
        """The narrower format that every value of the output fits, as if copied from such an accumulator."""
        elements = self.op_slice.elements
        for name in NARROW_FORMATS:
            fits = np.array_equal(widen(round_to(elements.actual, DTYPES[name])), elements.actual)
            if fits and DTYPES[name].itemsize < elements.dtype.itemsize:
                return name
        return None

    def _finding(self, declaration: Declaration, report: Report, reason: str) -> Finding:
        clause = declaration.clause("" if self._under_auto else " auto") + reason
        found = finding("low_precision", clause, None if self._rejudges_whole else self.op_slice.numbers.size)
        cost = sensitivity_cost(self.op_slice.failure.report.sensitivity, report.sensitivity)
        return replace(found, message=f"{found.message} {cost}")

    @cached_property
    def _under_auto(self) -> bool:
        """Whether only auto failed. Other rules do not loosen with the declared precision."""
        return all(check.passed or check.rule == Auto.name for check in self.op_slice.failure.report.checks)

    @cached_property
    def _rejudges_whole(self) -> bool:
        bound_op, inputs, size = self.op_call.bound_op, self.op_call.inputs, self.op_slice.failure.actual.size
        terms = bound_op.dot_length or 1
        if isinstance(bound_op.op, Attention):
            # Each score costs an exponential, as much as some hundreds of products.
            terms = inputs["k"].shape[-2] * 512 // inputs["v"].shape[-1]
        values = 4 * size + sum(x.size for x in inputs.values())
        return values <= _WHOLE_VALUES and size * terms <= _WHOLE_PRODUCTS

    def _passing(self, declaration: Declaration) -> Report | None:
        """The report under this declaration, if it is a pass."""
        rules = self.op_call.rules if self._under_auto else [Auto()]
        return self._passes_with(declaration.applied_to(self.op_call.bound_op.precision), rules)

    def _passes_with(
        self, precision: Precision, rules: Sequence[Rule], may_be_whole: bool = True
    ) -> Report | None:
        op_slice, op_call, whole = self.op_slice, self.op_call, may_be_whole and self._rejudges_whole
        op, inputs = call = op_slice.whole if whole else op_slice.call
        try:
            bound_op = bind_op(op, call.types, precision)
            request = replace(op_call.request, precision=bound_op.precision)
            reference = compute_reference(bound_op, inputs, rules, request)
        except InputError:
            # The op's own parameters rule this declaration out.
            return None
        actual: Array = (
            op_slice.failure.actual if whole else op_slice.raw_actual.reshape(bound_op.output_shape)
        )
        declared = OpCall(bound_op, inputs, rules, request)
        return withhold_vacuous_pass(judge(actual, *reference), reference, declared, None) or None


def _rms(errors: Array, elements: Elements) -> float:
    """In units of each element's present allowance."""
    return float(np.sqrt(np.mean(np.square(np.nan_to_num(errors / elements.allowance)))))


def _rounded_operands(op_slice: OpSlice) -> Iterator[Hypothesis]:
    ignored = op_slice.op.index_inputs + op_slice.op.side_inputs
    operands = {name: x for name, x in op_slice.wide.items() if name not in ignored}
    for name, form in _OPERAND_FORMATS.items():
        steps = {key: spacing(x, form) for key, x in operands.items()}
        inexact = {key: x / steps[key] for key, x in operands.items()}
        inexact = {key: x for key, x in inexact.items() if np.any(np.rint(x) != x)}
        ways = [("rounded", np.rint), ("truncated", np.trunc)] + [("rounded", rint_away)] * (name == "tf32")
        for verb, rounding in ways if inexact else ():
            changed = {key: rounding(x) * steps[key] for key, x in inexact.items()}
            clause = f"the output matches inputs {verb} to {name}"
            yield Hypothesis(
                "low_precision", clause, op_slice.predict(None, **changed), 1 + (name == "float16")
            )
